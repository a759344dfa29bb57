"""Appending events, and editing a conversation."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from turnlog._operations.base import Base, operation, read_events
from turnlog._operations.sdks import from_sdk
from turnlog._operations.statement import Json, Statement, query, write
from turnlog.models import (
    Context,
    Event,
    Format,
    Receipt,
    StoredFormat,
)


class Writing(Base):
    @operation
    def append(
        self,
        task_id: str,
        messages: Any,
        format: StoredFormat | None = None,
        *,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
        created_at: datetime | None = None,
        seen: Context | str | None = None,
    ) -> Statement[Receipt]:
        """Append one message, a list of them, or an SDK's response, atomically.

        With a reply, give as `seen` the context that it was made from, or that context's cursor.
        """
        return self._write(
            "append",
            task_id=task_id,
            messages="null" if messages is None else from_sdk(messages, format),
            format=format,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
            expected_seq=expected_seq,
            created_at=created_at,
            seen=seen.cursor if isinstance(seen, Context) else seen,
        )

    @operation
    def append_event(
        self,
        task_id: str,
        event_type: str,
        data: Any = None,
        *,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
        created_at: datetime | None = None,
    ) -> Statement[Receipt]:
        """Append one event of any type, such as a `trace.*` of your own."""
        return self._write(
            "append_event",
            task_id=task_id,
            event_type=event_type,
            data=data,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
            expected_seq=expected_seq,
            created_at=created_at,
        )

    @operation
    def delta(
        self,
        task_id: str,
        text: str,
        *,
        offset: int | None = None,
        kind: Literal["text", "reasoning"] | None = None,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
        seen: Context | str | None = None,
    ) -> Statement[Receipt]:
        """Stream a piece of the reply. `offset=0` starts it over. The first should have `seen`."""
        data = {
            key: value
            for key, value in (("text", text), ("offset", offset), ("kind", kind))
            if value is not None
        }
        return self._write(
            "append_event",
            task_id=task_id,
            event_type="delta",
            data=data,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
            seen=seen.cursor if isinstance(seen, Context) else seen,
        )

    @operation
    def configure(
        self, task_id: str, system: Any = None, tools: Any = None, format: Format | None = None
    ) -> Statement[Receipt]:
        """Set the instructions and tools that every context has. A repeat stores nothing."""
        return self._write(
            "configure", task_id=task_id, system=Json(system), tools=tools, format=format
        )

    @operation
    def describe(self, /, task_id: str, **details: Any) -> Statement[Receipt]:
        """Set `owner`, `title` or anything else for the conversation list."""
        return self._write(
            "append_event", task_id=task_id, event_type="task_described", data=details
        )

    @operation
    def retract(self, task_id: str, seq: int) -> Statement[Receipt]:
        """Hide one message from the user and the model."""
        return self._write("retract", task_id=task_id, seq=seq)

    @operation
    def rewind(self, task_id: str, turn_id: str) -> Statement[Receipt]:
        """Hide a turn and all later ones. To edit or regenerate, append a new turn next."""
        return self._write("rewind", task_id=task_id, turn_id=turn_id)

    @operation
    def compact(
        self,
        task_id: str,
        summary: str,
        through_turn: str | None = None,
        *,
        through_seq: int | None = None,
        event_id: str | None = None,
    ) -> Statement[Receipt]:
        """Replace those turns, for the model. `through_seq` is the summarised context's `seq`.

        With only `through_seq`, the running turn's steps so far are replaced too.
        """
        return self._write(
            "compact_json",
            task_id=task_id,
            summary=Json(summary),
            through_turn=through_turn,
            through_seq=through_seq,
            event_id=event_id,
        )

    @operation
    def pop(self, task_id: str) -> Statement[Event | None]:
        """Retract the last message of `history` and return it, or None if there is none."""
        arguments = {"task_id": task_id, "tenant": self.tenant}
        return query("pop", arguments, lambda rows: next(iter(read_events(rows)), None), task_id)

    @operation
    def clear(self, task_id: str) -> Statement[bool]:
        """Hide every message, and return whether there was any. The log keeps them."""
        return write(bool, "clear", {"task_id": task_id, "tenant": self.tenant})

    @operation
    def fork(
        self, task_id: str, new_task_id: str, through_turn: str | None = None
    ) -> Statement[Receipt]:
        """Copy a conversation, or its turns through one, without its claims."""
        return self._write(
            "fork", task_id=task_id, new_task_id=new_task_id, through_turn=through_turn
        )
