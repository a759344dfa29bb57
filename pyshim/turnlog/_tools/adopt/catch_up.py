"""The events that take a conversation from what the log says to what the plan says.

A turn is added to or mended where its state allows. Otherwise it is rewound with all that follows,
and written again.
"""

from turnlog._tools.adopt.events import Events
from turnlog._tools.adopt.ledger import Ledger, Mark, WrittenTurn
from turnlog._tools.adopt.outcomes import Outcome
from turnlog._tools.adopt.plan import Plan, PlannedTurn
from turnlog._tools.adopt.rows import fingerprint
from turnlog._tools.adopt.steps import Step
from turnlog.errors import WrongState

_CLAIM = {"worker": "turnlog adopt", "lease": "1 day"}
_NOT_DELIVERED = {"step": "delivery", "reason": "message_delivery_failed"}


def catch_up(events: Events, plan: Plan, keep_because: str | None) -> None:
    """With `keep_because`, raise rather than hide anything that the log shows."""
    ledger = events.ledger
    last_claimed = max((n for n, turn in enumerate(ledger.turns) if turn.submitted), default=0)
    kept = 0
    for written, planned in zip(ledger.turns, plan.turns, strict=False):
        if not _can_mend(written, planned, kept >= last_claimed):
            break
        kept += 1
    mended = list(zip(ledger.turns[:kept], plan.turns, strict=False))
    if keep_because and (kept < len(ledger.turns) or any(_compare(*pair)[0] for pair in mended)):
        raise WrongState(f"the source has changed turns that are adopted, and {keep_because}")

    first_changed = kept
    if kept < len(ledger.turns):
        turn_id = ledger.turns[kept].turn_id
        events.add(Mark.REWIND, kept, "rewound", {"turn_id": turn_id}, None, turn_id)
    for number, (written, planned) in enumerate(mended):
        seq = ledger.seq
        _mend(events, written, planned, number >= last_claimed)
        first_changed = min(first_changed, number) if ledger.seq > seq else first_changed
    for planned in plan.turns[kept:]:
        _mend(events, _open(events, planned), planned, claimable=True)
    _summarise(events, plan, first_changed)


def _compare(written: WrittenTurn, planned: PlannedTurn) -> tuple[list[int], list[Step]]:
    """After the steps that both begin with: the seqs to hide, and the steps to add."""
    same = 0
    for version, step in zip(written.steps.values(), planned.steps, strict=False):
        if version != step.version:
            break
        same += 1
    return list(written.steps)[same:], planned.steps[same:]


def _needs_worker(steps: list[Step]) -> bool:
    return not all(step.is_result for step in steps)


def _can_mend(written: WrittenTurn, planned: PlannedTurn, claimable: bool) -> bool:
    """`claimable` is that no later turn has been claimed, which a requeue needs."""
    if written.version != (planned.opener.version if planned.opener else None):
        return False
    speaks = _needs_worker(_compare(written, planned)[1])
    if written.outcome.has_ended:
        return written.outcome is planned.outcome and not speaks
    return claimable or not (written.submitted and speaks)


def _open(events: Events, planned: PlannedTurn) -> WrittenTurn:
    step = planned.opener
    assert step
    events.add(
        Mark.OPEN,
        step.version,
        "message",
        step.data,
        step.at,
        _free_id(events.ledger, planned.turn_id),
        meta=step.meta,
        delivery="pending" if planned.submitted else None,
    )
    return events.ledger.turns[-1]


def _free_id(ledger: Ledger, turn_id: str) -> str:
    """A rewound turn keeps its id, and goes on answering retries under it."""
    if turn_id in ledger.named:
        return f"{turn_id}~{ledger.seq + 1}"
    if turn_id in ledger.own_turn_ids:
        raise WrongState(f"turn {turn_id} was written to both xagent and turnlog")
    return turn_id


def _mend(events: Events, written: WrittenTurn, planned: PlannedTurn, claimable: bool) -> None:
    stale, fresh = _compare(written, planned)
    for seq in stale:
        events.add(Mark.HIDE, seq, "retracted", {"seq": seq}, planned.ended_at, written.turn_id)
    moves = written.outcome is not planned.outcome
    attempt = None
    if planned.submitted and claimable and not written.outcome.has_ended:
        attempt = _claim(events, written, planned) if moves or _needs_worker(fresh) else None
    for step in fresh:
        events.add(
            Mark.STEP,
            step.version,
            "message",
            step.data,
            step.at,
            written.turn_id,
            meta=step.meta,
            format=step.format,
            attempt=attempt,
        )
    if attempt or (moves and planned.outcome.has_ended):
        _settle(events, written.turn_id, planned, attempt)


def _claim(events: Events, written: WrittenTurn, planned: PlannedTurn) -> int:
    at = planned.opener.at if planned.opener else None
    if written.submitted:
        events.add(Mark.MOVE, "", "delivery_requeued", {}, at, written.turn_id)
    return events.add(Mark.MOVE, "", "delivery_claimed", _CLAIM, at, written.turn_id)


def _settle(events: Events, turn_id: str, planned: PlannedTurn, attempt: int | None) -> None:
    outcome = planned.outcome
    at = planned.ended_at
    if outcome is Outcome.UNKNOWN:
        events.add(Mark.MOVE, "", "delivery_dispatched", {}, at, turn_id, attempt=attempt)
    event_type, data = {
        Outcome.COMPLETED: ("turn_completed", {}),
        Outcome.FAILED: ("turn_failed", planned.failure),
        Outcome.UNDELIVERED: ("turn_failed", _NOT_DELIVERED),
        Outcome.WAITING: ("delivery_suspended", {}),
        Outcome.UNKNOWN: ("delivery_expired", {}),
    }[outcome]
    seq = events.add(Mark.OUTCOME, outcome, event_type, data, at, turn_id, attempt=attempt)
    if outcome is Outcome.UNDELIVERED:  # xagent showed no notice for it
        events.add(Mark.HIDE, seq, "retracted", {"seq": seq}, at, turn_id)


def _summarise(events: Events, plan: Plan, first_changed: int) -> None:
    """A change to a covered turn voids or uncovers the summary, so then it is given again."""
    if not (summary := plan.summary):
        return
    turn_id = events.ledger.turns[summary.through].turn_id
    data = {"summary": summary.text, "through_turn": turn_id}
    version = fingerprint(data)
    # After the application's own events, an old summary could displace a newer or undo a redaction.
    stands = version == events.ledger.summary and first_changed > summary.through
    if not stands and not events.ledger.continued:
        events.add(Mark.SUMMARY, version, "compacted", data, summary.at, turn_id)
