"""What each unfinished turn is doing, in plain words, and whether someone has to step in."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from turnlog import ALL, QueueEntry
from turnlog._tools.inspector.reading import now, store

_UNCLAIMED_FOR = timedelta(minutes=1)
_STATES = {
    "running": "A worker is answering it.",
    "ready": "It is next in its conversation, and waits for a worker.",
    "queued": "It waits for an earlier turn to end.",
    "needs approval": "It waits for someone to approve or deny a call.",
    "handed off": "It waits for the result of a call that was handed off.",
    "postponed": "Its worker gave it back, to be tried again later.",
    "scheduled": "A timer will open this turn.",
}
_STUCK = {
    "lease lapsed": "Its worker has gone silent, and no other has taken over.",
    "unclaimed": "It has been due for over a minute, and no worker has claimed it.",
    "outcome unknown": "Its worker was lost mid-effect. Answer the call, requeue it or end it.",
    "suspended": "It waits for someone to requeue it.",
}
_WAITS_FOR = {
    "earlier_turn": "queued",
    "approval": "needs approval",
    "results": "handed off",
    "outcome": "outcome unknown",
    "requeue": "suspended",
}


@dataclass(frozen=True)
class Turn:
    entry: QueueEntry
    state: str
    seconds: int
    """Since it last moved."""

    @property
    def stuck(self) -> bool:
        return self.state in _STUCK

    @property
    def words(self) -> str:
        return (_STATES | _STUCK)[self.state]


def _state(entry: QueueEntry, at: datetime, is_behind: bool) -> str:
    if entry.lease_until:
        return "lease lapsed" if entry.lease_until <= at else "running"
    if entry.waits_for in _WAITS_FOR:
        return _WAITS_FOR[entry.waits_for]
    if is_behind and not entry.waits_for:
        return "queued"
    if at - (entry.due_at or entry.pending_since or at) > _UNCLAIMED_FOR:
        return "unclaimed"
    if entry.waits_for == "time":
        return "scheduled" if entry.delivery_status == "scheduled" else "postponed"
    return "ready"


def unfinished(task_id: str | None = None) -> list[Turn]:
    """Those of one task, or else of the tenant."""
    at, turns, with_pending = now(), [], set()
    for entry in store().queue(task_id or ALL):
        state = _state(entry, at, is_behind=entry.task_id in with_pending)
        turns.append(Turn(entry, state, max(int((at - entry.since).total_seconds()), 0)))
        if entry.delivery_status == "pending":
            with_pending.add(entry.task_id)
    return turns
