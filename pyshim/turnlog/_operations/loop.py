"""A turn's life: what its worker does next, and how it waits, wakes and is tried again."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from turnlog._operations.base import Base, Duration, operation
from turnlog._operations.context import Trailer, assembled
from turnlog._operations.statement import Statement, query
from turnlog._operations.traces import current_traceparent
from turnlog._shared.codec import decoder
from turnlog.models import Action, Claim, Context, Format, Limits, Next, OpenCall, Receipt


@dataclass(frozen=True, slots=True)
class _Row:
    action: Action
    reason: str | None
    task_id: str
    turn_id: str
    attempt: int
    tenant: str
    claims: int | None
    lease_until: datetime | None
    meta: Any
    traceparent: str | None
    alone: bool | None
    more: bool | None
    calls: list[OpenCall] | None
    context: dict[str, Any] | None
    replaces: int | None
    next_cursor: str | None
    seq: int | None
    tokens: int | None


def _context(row: _Row, fragment: dict[str, Any], held: Context | None) -> Context:
    *_, key = fragment  # the list comes last
    trailer = Trailer(
        key,
        row.seq or 0,
        awaits_reply=row.action == "reply",
        replaces=row.replaces,
        cursor=row.next_cursor,
        tokens=row.tokens,
    )
    return assembled(fragment, fragment[key], trailer, held)


def _next(text: bytes, held: Context | None) -> Next:
    row = decoder(_Row)(text)
    if row.claims is None or row.lease_until is None:
        return Next("stop", row.reason, None, [], None, bool(row.more))
    fence = row.task_id, row.turn_id, row.attempt, row.tenant
    claim = Claim(*fence, row.claims, row.lease_until, row.meta, row.traceparent, bool(row.alone))
    context = None if row.context is None else _context(row, row.context, held)
    return Next(row.action, None, claim, row.calls or [], context)


class Loop(Base):
    @operation
    def proceed(
        self,
        task_id: str,
        turn_id: str,
        attempt: int,
        format: Format | None = None,
        *,
        held: Context | None = None,
        last_turns: int | None = None,
        max_bytes: int | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
        max_steps: int | None = None,
        done: bool = False,
    ) -> Statement[Next]:
        """Say what to do next in a claimed turn. With `done`, end it as its state demands."""
        arguments = {
            "task_id": task_id,
            "turn_id": turn_id,
            "attempt": attempt,
            "format": format,
            "cursor": None if held is None else held.cursor,
            "last_turns": last_turns,
            "max_bytes": max_bytes,
            "step": step,
            "max_tokens": max_tokens,
            "bytes_per_token": bytes_per_token,
            "limits": limits,
            "max_steps": max_steps,
            "done": done,
            "tenant": self.tenant,
        }
        return query("proceed", arguments, lambda rows: _next(rows[0], held), locks=task_id)

    @operation
    def postpone(
        self,
        task_id: str,
        turn_id: str,
        attempt: int,
        delay: Duration | None = None,
        *,
        reason: str | None = None,
        max_tries: int | None = None,
    ) -> Statement[Receipt]:
        """Give the turn back until `delay` has passed. With a `reason`, that is a failed try."""
        return self._write(
            "postpone",
            task_id=task_id,
            turn_id=turn_id,
            attempt=attempt,
            delay=delay,
            reason=reason,
            max_tries=max_tries,
        )

    @operation
    def retry(self, task_id: str) -> Statement[Receipt]:
        """Take up the last turn where it stopped, if it failed or was cancelled."""
        return self._write("retry", task_id=task_id)

    @operation
    def wake(
        self,
        task_id: str,
        note: str,
        at: datetime | None = None,
        turn_id: str | None = None,
        *,
        queued: bool = True,
        meta: Any = None,
        traceparent: str | None = None,
    ) -> Statement[Receipt]:
        """Open a turn that has no question, now or `at` a time. Only the model gets the note."""
        return self._write(
            "wake",
            task_id=task_id,
            note=note or "",
            at=at,
            turn_id=turn_id,
            queued=queued,
            meta=meta,
            traceparent=traceparent or current_traceparent(),
        )

    @operation
    def hand_off(
        self, task_id: str, call: str, attempt: int | None = None, timeout: Duration | None = None
    ) -> Statement[Receipt]:
        """Say that a call's result will come from outside, by `answer`."""
        return self._write("hand_off", task_id=task_id, call=call, attempt=attempt, timeout=timeout)
