"""The disagreements that show only once a task's messages are paired and in turns."""

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.messages import FAILURE_TYPE, QUESTION_TYPES, Message
from turnlog._tools.adopt.outcomes import Outcome, outcome_of, reports_failure
from turnlog._tools.adopt.rows import Fate
from turnlog._tools.adopt.turns import Turn

_FAILURE_TYPES = (FAILURE_TYPE, "client_safe_failure")


def note_findings(turns: list[Turn], has_traces: bool) -> None:
    first_turn: dict[tuple[str, str], int] = {}
    previous: Message | None = None
    for number, turn in enumerate(turns):
        for message in turn.messages:
            message.row.fate = Fate.ADOPTED
            found = _of_message(message, previous, has_traces)
            is_repeat = first_turn.setdefault(message.wording, number) != number
            found[Drift.REPEATED_TEXT] = is_repeat and not found[Drift.DUPLICATE_CHAT]
            message.row.drift.update(drift for drift, holds in found.items() if holds)
            previous = message
        if turn.opener and outcome_of(turn) in (Outcome.WAITING, Outcome.UNKNOWN):
            turn.opener.row.drift.add(Drift.UNSETTLED)
        _compare_outcomes(turn)


def _of_message(message: Message, previous: Message | None, has_traces: bool) -> dict[Drift, bool]:
    traced = message.traced
    source_id = message.row.columns.get("source_event_id")
    is_linked = traced and source_id and source_id in (traced.event_id, traced.data.get("event_id"))
    return {
        Drift.TRACE_ONLY: bool(message.trace),
        # A failure has no message in the trace: its counterpart is an error row.
        Drift.CHAT_ONLY: not traced and has_traces and message.type not in _FAILURE_TYPES,
        Drift.TRACES_PURGED: not has_traces,
        Drift.NO_TURN_ID: message.role == "user"
        and not (message.turn_id and (message.twin or message).turn_id),
        Drift.DUPLICATE_CHAT: not (traced or message.turn_id)
        and previous is not None
        and previous.wording == message.wording,
        Drift.GATED: message.is_gated and message.type != FAILURE_TYPE,
        Drift.QUESTION_UNLINKED: message.type in QUESTION_TYPES
        and not (message.trace or is_linked),
    }


def _compare_outcomes(turn: Turn) -> None:
    errors = [trace for trace in turn.traces if reports_failure(trace)]
    for reply in turn.replies:
        if reply.type in _FAILURE_TYPES and (reply.twin or (turn.traces and not errors)):
            reply.row.drift.add(Drift.OUTCOME_DIFFERS)
    # A run may recover from an error, so one counts only if no answer follows it.
    if errors and not any(
        reply.is_gated
        or reply.type in _FAILURE_TYPES
        or (reply.traced and reply.traced.place > errors[-1].place)
        for reply in turn.replies
    ):
        errors[-1].row.drift.add(Drift.OUTCOME_DIFFERS)
