"""What a chat product adds to a conversation."""

from __future__ import annotations

import re
from typing import Any

from turnlog._operations.base import ALL, All, Base, Duration, narrowed, operation
from turnlog._operations.sdks import from_sdk
from turnlog._operations.statement import Statement, many, one, write
from turnlog._operations.traces import current_traceparent
from turnlog._shared.codec import decoder
from turnlog.models import Attachment, Format, Hit, Receipt, Subtask, Version

_ATTACHMENT = """SELECT CAST(json_build_object('name', name, 'media_type', media_type,
    'content', replace(encode(content, 'base64'), chr(10), ''))
    AS text) FROM turnlog.attachment({})"""
# What no text argument can hold. The transcript shows each of these as U+FFFD too.
_UNSENDABLE = re.compile(r"[\0\ud800-\udfff]")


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
    def delete_owner(self, owner: str) -> Statement[int]:
        """Remove all of an owner's conversations, and return how many there were."""
        return one(int, "delete_owner", owner="" if owner is None else owner, tenant=self.tenant)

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

    @operation
    def search(
        self, query: str, owner: str | All = ALL, *, max_rows: int | None = None
    ) -> Statement[list[Hit]]:
        """List the latest 50 messages that an owner can see and that have every word of `query`."""
        query = _UNSENDABLE.sub("\ufffd", query)
        return many(
            Hit,
            "search",
            query=query,
            owner=narrowed("owner", owner),
            max_rows=max_rows,
            tenant=self.tenant,
        )

    @operation
    def annotate(
        self, task_id: str, seq: int, data: Any, *, event_id: str | None = None
    ) -> Statement[Receipt]:
        """Add feedback to a message's `annotations`. The model never gets it."""
        data = "null" if data is None else data
        return self._write("annotate", task_id=task_id, seq=seq, data=data, event_id=event_id)

    @operation
    def attachment(self, task_id: str, handle: str) -> Statement[Attachment]:
        """Return the bytes behind a `handle` in a message's `attachments`."""
        arguments = {"task_id": task_id, "handle": handle, "tenant": self.tenant}
        return Statement(_ATTACHMENT, arguments, lambda rows: decoder(Attachment)(rows[0]))

    @operation
    def spawn(
        self,
        task_id: str,
        call: str,
        child_task_id: str,
        message: Any,
        *,
        format: Format | None = None,
        meta: Any = None,
        queued: bool = True,
        wait: bool = False,
        attempt: int | None = None,
        timeout: Duration | None = None,
        traceparent: str | None = None,
    ) -> Statement[Receipt]:
        """Start a sub-agent's task under a call, for a worker to claim unless `queued` is false.

        With `wait`, the call is handed off to it, and its last reply or its failure is the result.
        """
        return self._write(
            "spawn",
            task_id=task_id,
            call=call,
            child_task_id=child_task_id,
            message=message,
            format=format,
            meta=meta,
            queued=queued,
            wait=wait,
            attempt=attempt,
            timeout=timeout,
            traceparent=traceparent or current_traceparent(),
        )

    @operation
    def subtasks(self, task_id: str) -> Statement[list[Subtask]]:
        """List the tasks that a task's calls have spawned."""
        return many(Subtask, "subtasks", task_id=task_id, tenant=self.tenant)
