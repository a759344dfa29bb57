"""How each turn ended."""

from enum import StrEnum
from typing import Any

from turnlog._tools.adopt.messages import FAILURE_TYPE, Message
from turnlog._tools.adopt.rows import as_object, as_text
from turnlog._tools.adopt.traces import Trace
from turnlog._tools.adopt.turns import Turn

_ERRORS = {"task_error_general", "step_error_general"}
_RUN_ENDS = {"dag_execute_end", "react_task_end", "trace_error"}


class Outcome(StrEnum):
    """The state that a turn is left in. No worker can claim any of them."""

    OPEN = "open"  # never submitted
    COMPLETED = "completed"
    FAILED = "failed"
    UNDELIVERED = "undelivered"  # failed, with no notice
    WAITING = "waiting"
    UNKNOWN = "unknown"

    @property
    def has_ended(self) -> bool:
        return self in (Outcome.COMPLETED, Outcome.FAILED, Outcome.UNDELIVERED)


_BY_DELIVERY = {
    None: Outcome.OPEN,
    "completed": Outcome.COMPLETED,
    "failed": Outcome.UNDELIVERED,
    "pending": Outcome.WAITING,
}


def failure_row(turn: Turn) -> Message | None:
    """The row that becomes the turn's failure notice. Any other failure row is a gated message."""
    last = turn.replies[-1] if turn.opener and turn.replies else None
    return last if last and last.type == FAILURE_TYPE else None


def outcome_of(turn: Turn) -> Outcome:
    if failure_row(turn):
        return Outcome.FAILED
    return _BY_DELIVERY.get(turn.opener.delivery if turn.opener else None, Outcome.UNKNOWN)


def reports_failure(trace: Trace) -> bool:
    result = as_object(trace.data.get("result"))
    statuses = (trace.data.get("status"), result.get("status"))
    failed = any(status in ("failed", "error") for status in statuses)
    return trace.type in _ERRORS or (trace.type in _RUN_ENDS and failed)


def failure_details(turn: Turn) -> dict[str, Any]:
    """The step and the reason, from the newest trace of the turn that has each."""
    details = {}
    for trace in turn.traces:
        if trace.type in _ERRORS | _RUN_ENDS:
            fields = {**trace.data, **as_object(trace.data.get("result"))}
            for ours, theirs in (("step", "failed_step_id"), ("reason", "failure_reason")):
                if as_text(fields.get(theirs)):
                    details[ours] = fields[theirs]
    return details
