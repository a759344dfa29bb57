"""Adoption of an xagent database, whose conversations are in two tables that have drifted.

A task passes through `source` (read), `traces` (screen), `pairing` (match the two tables), `turns`
(order), `tools` and `plan` (what the log should say), `ledger` (what it says) and `catch_up` (the
events in between). Everything up to `plan` needs no turnlog schema, and is the dry run.

The frameworks' stores are adopted by `frameworks`, which shares only `report` with this.
"""

from turnlog._tools.adopt.report import Report, Result
from turnlog._tools.adopt.run import adopt_tasks, survey_tasks
from turnlog._tools.adopt.source import Source

__all__ = ["Report", "Result", "Source", "adopt_tasks", "survey_tasks"]
