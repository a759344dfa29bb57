"""Screens trace rows down to those that can bear on the conversation, each once."""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.rows import Fate, Row, Table, Task, as_object, as_text, fingerprint

RUN_STARTS = {"react_task_start", "dag_execute_start"}
REPLIES = {"ai_message", "agent_message"}
_KNOWN_TYPE = re.compile(
    r"(user|ai|agent)_message|agent_progress|task_completion|dag_execution|trace_error"
    r"|(tool_execution|llm_call)_(start|end|failed)|action_(start|end)_compact"
    r"|(react_task|dag_execute|dag_step|dag_plan|skill_select)_(start|end)"
    r"|(task|step)_error_general|(task|system)_update_general"
)
DOUBLE_WRITE = timedelta(seconds=1)


@dataclass(eq=False)
class Trace:
    """An event of the task's own agent. `place` is its position in the order of writing."""

    row: Row
    type: str
    event_id: str | None
    step: str | None
    data: dict[str, Any]
    place: int = 0

    @property
    def at(self) -> datetime:
        return self.row.at

    @property
    def turn_id(self) -> str | None:
        return as_text(self.data.get("turn_id"))

    @property
    def text(self) -> str:
        return as_text(self.data.get("message")) or as_text(self.data.get("content")) or ""


def by_time(traces: list[Trace]) -> list[Trace]:
    """A duplicate may be written much later than its original, but it has about the same time."""
    return sorted(traces, key=lambda trace: (trace.at, trace.place))


def screened(task: Task) -> list[Trace]:
    """The task's readable root traces in the order of writing, without duplicates."""
    traces = [trace for row, fields in _in_order(task) if (trace := _read(row, fields))]
    for place, trace in enumerate(traces):
        trace.place = place
    _mark_copies(traces)
    _mark_repeated_messages([trace for trace in traces if trace.row.fate is not Fate.DUPLICATE])
    return [trace for trace in traces if trace.row.fate is not Fate.DUPLICATE]


def mark_duplicate(trace: Trace) -> None:
    trace.row.fate = Fate.DUPLICATE
    trace.row.drift.add(Drift.DUPLICATE_TRACE)


def _in_order(task: Task) -> list[tuple[Row, dict[str, Any]]]:
    """Trace rows by id. Those that only the third table has follow the event before them there."""
    rows = task.rows_of(Table.TRACE)
    twins = {row.columns["event_id"]: row for row in reversed(rows)}
    following: dict[Row | None, list[tuple[Row, dict[str, Any]]]] = defaultdict(list)
    previous = None
    for event in sorted(task.rows_of(Table.EXECUTION), key=lambda row: row.columns["sequence"]):
        payload = as_object(event.columns["payload"])
        event_id = as_text(payload.get("protocol_event_id"))
        if event_id in twins:
            previous = twins[event_id]
            event.fate = Fate.MERGED
        elif event_id and event.columns["kind"] != "recovery_state":
            event.drift.add(Drift.EXECUTION_ONLY)
            scope = event.columns["scope_id"]
            fields = {"event_id": event_id, "build_id": None if scope == "root" else scope}
            following[previous].append(
                (event, {**payload, **fields, "event_type": event.columns["kind"]})
            )
    return following[None] + [
        entry for row in rows for entry in [(row, row.columns), *following[row]]
    ]


def _read(row: Row, fields: dict[str, Any]) -> Trace | None:
    data = fields.get("data")
    if fields.get("build_id") is not None:
        row.drift.add(Drift.SUB_AGENT)
    elif not isinstance(data, dict) or "_serialization_error" in data:
        row.drift.add(Drift.UNREADABLE)
    elif data.get("__audit_only__"):
        row.drift.add(Drift.AUDIT_ONLY)
    elif not _KNOWN_TYPE.fullmatch(fields["event_type"]):
        row.drift.add(Drift.UNKNOWN_TYPE)
    else:
        step = as_text(fields.get("step_id"))
        return Trace(row, fields["event_type"], fields["event_id"], step, data)
    return None


def _mark_copies(traces: list[Trace]) -> None:
    """The same content with the same event_id or time, or a user message with a used turn_id."""
    seen: set[tuple[object, ...]] = set()
    for trace in traces:
        content = fingerprint(trace.type, trace.step, trace.data)
        keys: set[tuple[object, ...]] = {(content, trace.event_id), (content, trace.at)}
        if trace.type == "user_message" and trace.turn_id:
            keys.add((trace.turn_id,))
        if keys & seen:
            mark_duplicate(trace)
        seen |= keys


def _mark_repeated_messages(traces: list[Trace]) -> None:
    """A reply given twice in one run, or a user message written twice in a row within a moment."""
    replies: set[str] = set()
    previous: Trace | None = None
    for trace in by_time(traces):
        if trace.type == "user_message" and previous and _is_double_write(previous, trace):
            mark_duplicate(trace)
        elif trace.type == "user_message" or trace.type in RUN_STARTS:
            replies.clear()
        elif trace.type in REPLIES and is_shown(trace):
            if trace.text in replies:
                mark_duplicate(trace)
            replies.add(trace.text)
        previous = trace


def _is_double_write(first: Trace, second: Trace) -> bool:
    same = (first.type, first.data) == (second.type, second.data)
    return same and second.at - first.at < DOUBLE_WRITE


def is_shown(trace: Trace) -> bool:
    """Whether xagent's UI shows the row as a message."""
    if trace.type == "agent_message":
        return trace.data.get("visible") is not False and trace.data.get("display") != "timeline"
    return trace.type in ("user_message", "ai_message")
