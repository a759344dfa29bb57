"""A task as Pydantic AI's tree of entries.

Each save is a record that lists its new entries. An entry points at a message of the log. Only what
was written for the model alone, such as a summary, is held by the record itself.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from pydantic_ai import DeferredToolRequests
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessage

from turnlog import Stored
from turnlog._shared.held import copier, stands
from turnlog.pydantic_ai import codec

DETAILS_KEY = "pydantic_ai/details"  # It sorts after the key of every save.


def save_key(seq: int) -> str:
    return f"pydantic_ai/{seq:010}"


@dataclass
class Entry:
    """`source` is the message in the log, and `data` stands for it where there is none."""

    id: str
    parent_id: str | None
    source: Stored | None
    data: dict[str, Any] | None = None

    @cached_property
    def message(self) -> ModelMessage:
        if self.source is None:
            return codec.load_message(self.data or {})
        return codec.stored_message(self.source)

    @cached_property
    def copy(self) -> Callable[[], ConversationEntry]:
        """Make a copy for the caller, who may change it."""
        return copier(ConversationEntry(id=self.id, parent_id=self.parent_id, message=self.message))


def as_entries(line: list[Entry], limit: int | None = None) -> list[ConversationEntry]:
    """Each follows the one before it, even where an entry between them is gone."""
    first = 0 if limit is None else max(len(line) - limit, 0)
    parent_id = line[first - 1].id if first else None
    entries = []
    for entry in line[first:]:
        copy = entry.copy()
        entries.append(copy if entry.parent_id == parent_id else replace(copy, parent_id=parent_id))
        parent_id = entry.id
    return entries


def _head(meta: dict[str, Any]) -> str | None:
    """A save's history ends with its last entry or, if it has none, with `after`."""
    head_id: str | None = next(reversed(meta.get("entries", {})), meta.get("after"))
    return head_id


def as_record(task_id: str, save: Stored | None, details: Stored | None) -> ConversationRecord:
    """The record as it was saved, but for its deferred calls."""
    record = ConversationRecord(
        conversation_id=task_id, head_id=None, revision="unsaved", updated_at=codec.NEVER
    )
    if save is not None:
        meta = save.meta
        record.head_id, record.revision = _head(meta), meta["revision"]
        record.usage = codec.load_usage(meta.get("run_usage", {}))
        record.scope, record.branches = meta.get("scope"), list(meta.get("branches", ()))
        record.forked_from, record.forked_at = meta.get("forked_from"), meta.get("forked_at")
        record.updated_at = datetime.fromisoformat(meta["updated_at"])
    if details is not None and details.data is not None:
        record.title, record.metadata = details.data["title"], deepcopy(details.data["metadata"])
    return record


@dataclass(frozen=True)
class Tree:
    """See `turnlog._shared.held.View`."""

    messages: dict[int, Stored] = field(default_factory=dict)
    shown: list[Stored] = field(default_factory=list)
    gone: frozenset[int] = frozenset()
    """The seqs of the messages that someone has redacted or retracted."""
    entries: dict[str, Entry] = field(default_factory=dict)
    save: Stored | None = None
    details: Stored | None = None
    paused: dict[str | None, Stored] = field(default_factory=dict)
    """By the entry that a history ends with: its last save, if that had deferred calls."""

    def keys(self, after_seq: int) -> tuple[str, str]:
        return save_key(after_seq + 1), DETAILS_KEY

    def extended(self, messages: list[Stored], records: list[Stored]) -> Self:
        by_seq = self.messages | {message.seq: message for message in messages}
        redacted = [m.seq for m in messages if m.data is None and m.placeholder is None]
        retracted = [
            (m.meta or {}).get("origin", m.seq)
            for m in messages
            if m.retraction and "branched" not in m.retraction
        ]
        entries, save, details = dict(self.entries), self.save, self.details
        paused = dict(self.paused)
        for record in reversed(records):
            if record.key == DETAILS_KEY:
                details = record
                continue
            save, parent_id = record, record.meta.get("after")
            for id, seq in record.meta.get("entries", {}).items():
                data = (record.data or {}).get("messages", {}).get(id)
                entries[id] = Entry(id, parent_id, by_seq.get(seq), data)
                parent_id = id
            paused.pop(parent_id, None)
            if "deferred" in (record.data or {}):
                paused[parent_id] = record
        shown = self.shown + [message for message in messages if stands(message)]
        gone = self.gone.union(redacted, retracted)
        return type(self)(by_seq, shown, gone, entries, save, details, paused)

    def path(self, head_id: str | None) -> list[Entry]:
        """The entries up to one, less those whose message is gone."""
        path = []
        while head_id is not None:
            entry = self.entries[head_id]
            if entry.data if entry.source is None else entry.source.seq not in self.gone:
                path.append(entry)
            head_id = entry.parent_id
        return path[::-1]

    def line_to(self, head_id: str | None) -> list[Entry]:
        """`path`, also for an entry that no save has listed yet."""
        for place in reversed(range(len(self.line))):
            if self.line[place].id == head_id:
                return self.line[: place + 1]
        return self.path(head_id)

    @cached_property
    def line(self) -> list[Entry]:
        """The history: as last saved, and what others have added since.

        If someone else has rewound the task or switched its version, it is what the user sees.
        """
        meta = self.save.meta if self.save else {}
        last = meta.get("last_shown", 0)
        if last and self.messages[last].rewound:
            line, added = [], self.shown
        else:
            line = self.path(_head(meta))
            added = [message for message in self.shown if message.seq > last]
        for message in added:
            id = f"{meta.get('revision', 'unsaved')}/{message.seq}"
            line.append(Entry(id, line[-1].id if line else None, message))
        return line

    def record(self, task_id: str) -> ConversationRecord | None:
        """A change that another writer has made to the history makes another revision."""
        if self.save is None and not self.shown:
            return None
        record = as_record(task_id, self.save, self.details)
        if len(self.gone) > (self.save.meta.get("gone", 0) if self.save else 0):
            record.revision += f"-{len(self.gone)}"  # Or a run would save its summary of them.
        head_id = self.line[-1].id if self.line else None
        if head_id != record.head_id:
            record.head_id, record.revision = head_id, f"{record.revision}+{head_id}"
        else:
            record.deferred_tool_requests = self._deferred_at(head_id)
        waiting = ((tip, self._deferred_at(tip)) for tip in record.branches)
        record.branch_deferred_tool_requests = {tip: calls for tip, calls in waiting if calls}
        return record

    def _deferred_at(self, head_id: str | None) -> DeferredToolRequests | None:
        if (save := self.paused.get(head_id)) is None:
            return None
        reply = self.entries.get(save.meta.get("reply"))
        if reply and reply.source and (reply.source.data is None or reply.source.seq in self.gone):
            return None
        return codec.load_deferred(save.data["deferred"], reply.message if reply else None)
