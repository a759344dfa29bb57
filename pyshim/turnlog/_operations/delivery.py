"""The queue, and a worker's claim on a turn."""

from __future__ import annotations

from typing import Any, Literal

from turnlog._operations.base import ALL, All, Base, Duration, narrowed, operation
from turnlog._operations.sdks import from_sdk
from turnlog._operations.statement import Json, Statement, many, query, write
from turnlog._operations.traces import current_traceparent
from turnlog._shared.codec import decoder
from turnlog.models import (
    Claim,
    Format,
    QueueEntry,
    Receipt,
)


class Delivery(Base):
    @operation
    def submit(
        self,
        task_id: str,
        message: Any,
        turn_id: str | None = None,
        *,
        format: Format | None = None,
        event_id: str | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
        if_busy: Literal["queue", "reject", "interrupt", "steer"] | None = None,
        traceparent: str | None = None,
    ) -> Statement[Receipt]:
        """Append a user message and queue it for a worker. `turn_id` makes it safe to retry."""
        return self._write(
            "submit",
            task_id=task_id,
            message="null" if message is None else from_sdk(message, format),
            turn_id=turn_id,
            format=format,
            event_id=event_id,
            meta=meta,
            expected_seq=expected_seq,
            if_busy=if_busy,
            traceparent=traceparent or current_traceparent(),
        )

    @operation
    def claim(
        self,
        worker: str,
        lease: Duration | None = None,
        *,
        max_attempts: int | None = None,
        task_id: str | All = ALL,
        any_tenant: bool = False,
    ) -> Statement[Claim | None]:
        """Take the turn that has waited longest, or None if there is no work."""
        arguments = {
            "worker": worker,
            "lease": lease,
            "max_attempts": max_attempts,
            "task_id": narrowed("task_id", task_id),
        }
        arguments |= {"any_tenant": any_tenant, "tenant": self.tenant}
        return query("claim", arguments, lambda rows: decoder(Claim)(rows[0]) if rows else None)

    @operation
    def renew(
        self, task_id: str, turn_id: str, attempt: int, lease: Duration | None = None
    ) -> Statement[Receipt]:
        """Restart the lease."""
        return self._write("renew", task_id=task_id, turn_id=turn_id, attempt=attempt, lease=lease)

    @operation
    def dispatch(
        self, task_id: str, turn_id: str, attempt: int, call: str | None = None
    ) -> Statement[Receipt]:
        """Say that effects which must not be repeated may now begin: one call's, or the turn's."""
        return self._write("dispatch", task_id=task_id, turn_id=turn_id, attempt=attempt, call=call)

    @operation
    def suspend(self, task_id: str, turn_id: str, attempt: int) -> Statement[Receipt]:
        """Park the turn, say for an approval, until it is requeued."""
        return self._write("suspend", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def requeue(self, task_id: str, turn_id: str, attempt: int | None = None) -> Statement[Receipt]:
        """Make a waiting or outcome_unknown turn pending again."""
        return self._write("requeue", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def complete(
        self, task_id: str, turn_id: str | None = None, attempt: int | None = None
    ) -> Statement[Receipt]:
        """End the turn well."""
        return self._write("complete", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def fail(
        self,
        task_id: str,
        turn_id: str | None = None,
        attempt: int | None = None,
        *,
        step: str | None = None,
        reason: str | None = None,
        detail: Any = None,
    ) -> Statement[Receipt]:
        """End the turn. The user gets a fixed notice, and the model `step` and `reason`."""
        return self._write(
            "fail_json",
            task_id=task_id,
            turn_id=turn_id,
            attempt=attempt,
            step=Json(step),
            reason=Json(reason),
            detail=Json(detail),
        )

    @operation
    def cancel(
        self, task_id: str, turn_id: str | None = None, attempt: int | None = None
    ) -> Statement[Receipt]:
        """End the turn and add no message. Its worker's next write raises `TurnEnded`."""
        return self._write("cancel", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def stop(self, task_id: str) -> Statement[int]:
        """Cancel every submitted turn of the task that has not ended, and return how many."""
        return write(int, "stop", {"task_id": task_id, "tenant": self.tenant})

    @operation
    def queue(
        self, task_id: str | All = ALL, *, max_rows: int | None = None
    ) -> Statement[list[QueueEntry]]:
        """List the turns that are scheduled, or submitted and not ended."""
        task = narrowed("task_id", task_id)
        return many(QueueEntry, "list_queue", task_id=task, max_rows=max_rows, tenant=self.tenant)
