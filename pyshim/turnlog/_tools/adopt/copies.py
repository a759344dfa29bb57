"""The log's copy of each source row: the losing text, the raw failure, and the account of it."""

import json
import re
from itertools import accumulate

from turnlog._tools.adopt.events import Events
from turnlog._tools.adopt.ledger import Mark
from turnlog._tools.adopt.rows import Row, Table, Task, fingerprint, parse_rows

_MAX_DEPTH = 200
_BRACKETS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|([\[{])|([\]}])')
_READ = """
    SELECT event_type, data::text FROM turnlog.trace_events
    WHERE task_id = %s AND seq = ANY (%s) AND data::text <> '{}' ORDER BY seq"""
_TYPE = "trace.xagent."


def uncopied(events: Events, task: Task) -> list[Row]:
    """Rows that are new, or have changed since they were copied."""
    copied = events.ledger.rows
    return [row for row in task.rows if copied.get(row.name, [None])[0] != fingerprint(row.text)]


def vanished(events: Events, task: Task) -> tuple[list[str], list[str]]:
    """Copied rows that the source no longer has: withdrawn chat rows, and expired traces."""
    names = sorted(events.ledger.rows.keys() - {row.name for row in task.rows})
    withdrawn = {name for name in names if name.startswith(Table.CHAT)}
    return sorted(withdrawn), [name for name in names if name not in withdrawn]


def recall(events: Events, task: Task, names: list[str]) -> list[Row]:
    """The rows as they were copied, but for those that `prune` or `redact` has scrubbed."""
    if not names:
        return []
    seqs = [events.ledger.rows[name][1] for name in names]
    found = events.connection.execute(_READ, [events.task_id, seqs])
    texts = [
        (Table(event_type.removeprefix(_TYPE)), json.loads(text) if text[0] == '"' else text)
        for event_type, text in found
    ]
    return parse_rows(texts, task.created_at)


def copy_rows(events: Events, rows: list[Row], withdrawn: list[str]) -> None:
    """In the order of time, because a task's last event gives its `updated_at`."""
    for name in withdrawn:
        events.add(Mark.GONE, name, f"{_TYPE}deleted", {"row": name}, None)
    for row in sorted(rows, key=lambda row: row.at):
        events.add(
            Mark.ROW,
            f"{row.name}@{fingerprint(row.text)}",
            f"{_TYPE}{row.table}",
            json.dumps(row.text) if _nests_too_deep(row.text) else row.text,
            row.at,
            events.ledger.turns[row.turn].turn_id,
            meta={"fate": row.fate, "drift": sorted(drift.name.lower() for drift in row.drift)},
        )


def _nests_too_deep(text: str) -> bool:
    """The log refuses such a payload, and takes it as a string."""
    if text.count("[") + text.count("{") < _MAX_DEPTH:
        return False
    moves = (bool(opens) - bool(closes) for opens, closes in _BRACKETS.findall(text))
    return max(accumulate(moves)) >= _MAX_DEPTH
