"""Who in the SDK is calling a session. Its wrappers pass no sign of that, so the stack is asked."""

from __future__ import annotations

import inspect
import traceback
from dataclasses import dataclass
from typing import Any

from agents import OpenAIResponsesCompactionSession, RunContextWrapper
from agents.run_internal.session_persistence import prepare_input_with_session

# Named outright, so that an SDK without them fails on import, and no compaction deletes a history.
_REWRITERS = (
    OpenAIResponsesCompactionSession._replace_underlying_session_items.__code__,
    OpenAIResponsesCompactionSession._restore_underlying_session_items.__code__,
)


@dataclass
class Caller:
    compacts: bool = False
    """Under another wrapper, the SDK compacts by clearing and adding."""
    begins_run: bool = False
    run: RunContextWrapper[Any] | None = None
    run_reads: dict[str, int] | None = None
    """In a run: by session id, the seq at which the run read its history."""


def caller() -> Caller:
    found = Caller()
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        found.compacts |= frame.f_code in _REWRITERS
        found.begins_run |= frame.f_code is prepare_input_with_session.__code__
        if found.run_reads is None and frame.f_globals.get("__name__", "").startswith("agents."):
            run = frame.f_locals.get("wrapper")
            if isinstance(run, RunContextWrapper):
                found.run, found.run_reads = run, vars(run).setdefault("_turnlog_reads", {})
    return found
