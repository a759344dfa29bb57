"""What a framework's adapter is built on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from turnlog._operations.base import Base, operation
from turnlog._operations.statement import Statement, one, write
from turnlog.models import Records


class Recording(Base):
    @operation
    def append_events(
        self, task_id: str, events: Any, *, expected_seq: int | None = None
    ) -> Statement[list[int]]:
        """Append events of any types, all or none, and return the seq of each."""
        arguments = {
            "task_id": task_id,
            "events": "null" if events is None else events,
            "expected_seq": expected_seq,
            "tenant": self.tenant,
        }
        return write(list[int], "append_events", arguments)

    @operation
    def branch(
        self, task_id: str, turn_id: str, through_seq: int, *, expected_seq: int | None = None
    ) -> Statement[int]:
        """Show the conversation as far as a seq of a turn, and return the task's last seq."""
        arguments = {
            "task_id": task_id,
            "turn_id": turn_id,
            "through_seq": through_seq,
            "expected_seq": expected_seq,
            "tenant": self.tenant,
        }
        return write(int, "branch", arguments)

    @operation
    def records(
        self,
        task_id: str,
        first_key: str | None = None,
        last_key: str | None = None,
        *,
        max_keys: int | None = None,
        seqs: Sequence[Sequence[int]] | None = None,
        cursor: str | None = None,
    ) -> Statement[Records]:
        """Read the records under the greatest keys in a range, and the events in spans of seqs."""
        return one(
            Records,
            "records",
            task_id=task_id,
            first_key=first_key,
            last_key=last_key,
            max_keys=max_keys,
            seqs=seqs,
            cursor=cursor,
            tenant=self.tenant,
        )
