"""Tool calls, approvals and steering."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from turnlog._operations.base import Base, operation
from turnlog._operations.statement import Json, Statement, many, write
from turnlog.models import Claim, OpenCall, Receipt


class Agent(Base):
    @operation
    def open_calls(self, task_id: str, turn_id: str | None = None) -> Statement[list[OpenCall]]:
        """List the calls that have no result: of every turn, or of one."""
        return many(OpenCall, "open_calls", task_id=task_id, turn_id=turn_id, tenant=self.tenant)

    @operation
    def answer(
        self,
        task_id: str,
        call: str,
        output: Any,
        is_error: bool = False,
        *,
        in_claim: bool = False,
    ) -> Statement[Receipt]:
        """Store a call's result. The model gets a `str` as it is, and anything else as JSON.

        `in_claim` says that the caller holds the turn, so the nudge need wake no worker.
        """
        statement = self._write(
            "answer_json", task_id=task_id, call=call, output=Json(output), is_error=is_error
        )
        statement.in_claim = in_claim
        return statement

    @operation
    def request_approval(
        self, task_id: str, turn_id: str, attempt: int, calls: Iterable[str]
    ) -> Statement[Receipt]:
        """Park the turn until each of these calls has been decided."""
        return self._write(
            "request_approval",
            task_id=task_id,
            turn_id=turn_id,
            attempt=attempt,
            calls=[calls] if isinstance(calls, str) else list(calls),
        )

    @operation
    def decide(
        self, task_id: str, call: str, approved: bool, reason: str | None = None
    ) -> Statement[Receipt]:
        """Approve a waiting call, or deny it and tell the model the reason."""
        return self._write("decide", task_id=task_id, call=call, approved=approved, reason=reason)

    @operation
    def advance(self, task_id: str, turn_id: str, attempt: int) -> Statement[Claim]:
        """Between steps: return the claim to go on with, which is new if the user has steered."""
        arguments = {"task_id": task_id, "turn_id": turn_id, "attempt": attempt}
        return write(Claim, "advance", {**arguments, "tenant": self.tenant})
