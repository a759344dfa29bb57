"""What a chat product adds to a conversation."""

from __future__ import annotations

from typing import Any

from turnlog.models import Format, Receipt, Version
from turnlog.operations.base import Base, operation
from turnlog.sdks import from_sdk
from turnlog.statement import Statement, many, write


class Chat(Base):
    @operation
    def regenerate(
        self,
        task_id: str,
        turn_id: str,
        message: Any = None,
        *,
        new_turn_id: str | None = None,
        format: Format | None = None,
        event_id: str | None = None,
        meta: Any = None,
    ) -> Statement[Receipt]:
        """Open a new version of a turn, with the same question or with `message`."""
        return self._write(
            "regenerate",
            task_id=task_id,
            turn_id=turn_id,
            message=from_sdk(message, format),
            new_turn_id=new_turn_id,
            format=format,
            event_id=event_id,
            meta=meta,
        )

    @operation
    def versions(self, task_id: str, turn_id: str) -> Statement[list[Version]]:
        """List the versions of a turn, oldest first."""
        return many(Version, "versions", task_id=task_id, turn_id=turn_id, tenant=self.tenant)

    @operation
    def switch(
        self, task_id: str, turn_id: str, *, event_id: str | None = None
    ) -> Statement[Receipt]:
        """Show a version again, with the turns that followed it."""
        return self._write("switch", task_id=task_id, turn_id=turn_id, event_id=event_id)

    @operation
    def delete(self, task_id: str) -> Statement[bool]:
        """Remove a conversation, and return whether there was one. Its id can start again."""
        return write(bool, "delete", {"task_id": task_id, "tenant": self.tenant})

    @operation
    def record_usage(
        self,
        task_id: str,
        response: Any,
        format: Format | None = None,
        *,
        turn_id: str | None = None,
        event_id: str | None = None,
        meta: Any = None,
    ) -> Statement[Receipt]:
        """Keep what a provider's response cost, and none of its text."""
        return self._write(
            "record_usage",
            task_id=task_id,
            response=response,
            format=format,
            turn_id=turn_id,
            event_id=event_id,
            meta=meta,
        )
