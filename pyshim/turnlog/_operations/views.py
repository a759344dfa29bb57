"""What the user sees, and the log itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from turnlog._operations.base import ALL, All, Base, narrowed, operation, read_events
from turnlog._operations.feeds import Request
from turnlog._operations.statement import Statement, many, query
from turnlog._shared.codec import decoder
from turnlog.models import (
    Changes,
    Event,
    Feed,
    Message,
    Reasoning,
    Task,
    ToolCall,
    Usage,
)


@dataclass(frozen=True, slots=True)
class _Change:
    next_seq: int
    removed: bool
    position: int


def _changes(rows: list[bytes], cursor: int) -> Changes:
    changes = list(map(decoder(_Change), rows))
    return Changes(
        redraw=[
            decoder(Message)(row)
            for row, change in zip(rows, changes, strict=True)
            if not change.removed
        ],
        remove=[change.position for change in changes if change.removed],
        cursor=changes[0].next_seq if changes else cursor,
    )


class Views(Base):
    @operation
    def messages(
        self,
        task_id: str,
        *,
        after: int | None = None,
        before: int | None = None,
        first: int | None = None,
        last: int | None = None,
    ) -> Statement[list[Message]]:
        """List messages, oldest first: all, or the `first` or `last` few between two positions."""
        page = {"after": after, "before": before, "first": first, "last": last}
        return many(Message, "list_messages", task_id=task_id, **page, tenant=self.tenant)

    @operation
    def changes(self, task_id: str, cursor: int = 0) -> Statement[Changes]:
        """Return what a live UI must redraw or remove since a cursor."""
        arguments = {"task_id": task_id, "after_seq": cursor, "tenant": self.tenant}
        return query("changes", arguments, lambda rows: _changes(rows, cursor))

    @operation
    def feed(
        self, task_id: str, cursor: int = 0, *, reasoning: bool = False, payloads: bool = False
    ) -> Statement[Feed]:
        """Return what is new since a cursor. Only a service may ask for reasoning or payloads."""
        return Request(task_id, cursor, self.tenant, reasoning, payloads).statement()

    @operation
    def tasks(
        self,
        owner: str | All = ALL,
        *,
        before: Task | None = None,
        max_rows: int | None = None,
        details: Any = None,
    ) -> Statement[list[Task]]:
        """List conversations, latest first. Pass the last of a page as `before` for the next.

        `details` keeps those that have these values, such as `{"archived": False}`.
        """
        page = {"before_at": before.updated_at, "before_task": before.task_id} if before else {}
        return many(
            Task,
            "list_tasks",
            owner=narrowed("owner", owner),
            **page,
            max_rows=max_rows,
            details=details,
            tenant=self.tenant,
        )

    @operation
    def tool_calls(self, task_id: str) -> Statement[list[ToolCall]]:
        """List each call's name and state."""
        return many(ToolCall, "list_tool_calls", task_id=task_id, tenant=self.tenant)

    @operation
    def reasoning(self, task_id: str) -> Statement[list[Reasoning]]:
        """List the readable reasoning."""
        return many(Reasoning, "list_reasoning", task_id=task_id, tenant=self.tenant)

    @operation
    def usage(self, task_id: str) -> Statement[list[Usage]]:
        """List the model and tokens of each response: the task's own, then its sub-agents'."""
        return many(Usage, "list_usage", task_id=task_id, tenant=self.tenant)

    @operation
    def history(self, task_id: str, last: int | None = None) -> Statement[list[Event]]:
        """List the messages that are not hidden, as appended: no gate and no repair."""
        return query(
            "history", {"task_id": task_id, "last": last, "tenant": self.tenant}, read_events
        )

    @operation
    def events(
        self, task_id: str, after_seq: int = 0, *, max_rows: int | None = None
    ) -> Statement[list[Event]]:
        """List the log itself."""
        arguments = {
            "task_id": task_id,
            "after_seq": after_seq,
            "max_rows": max_rows,
            "tenant": self.tenant,
        }
        return query("list_events", arguments, read_events)
