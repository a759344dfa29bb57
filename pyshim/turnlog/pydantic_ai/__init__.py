"""A `ConversationStore` for Pydantic AI. Needs the `pydantic-ai` extra."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pydantic_ai import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.exceptions import UserError

from turnlog import ALL, AsyncSource, AsyncStore, OtherTenant, SeqMismatch, TaskErased, TurnEnded
from turnlog._shared.held import forget, last_view, read_view, shared_store
from turnlog.pydantic_ai.saving import Save, details_events, instructions, repetition, show_only
from turnlog.pydantic_ai.tree import DETAILS_KEY, Entry, Tree, as_entries, as_record, save_key

__all__ = ["TurnlogConversationStore"]

# `branch` and the save of a shortened history write the same record. Only the first is the user's.
_is_branching = ContextVar("is_branching", default=False)
# A new conversation has no revision to say what its run had read, so the caller's context keeps it.
_missing_at: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("missing_at", default=())
_MISSING_KEPT = 128


def _note_missing(task_id: str, seq: int | None) -> None:
    others = [noted for noted in _missing_at.get()[-_MISSING_KEPT:] if noted[0] != task_id]
    _missing_at.set((*others, (task_id, seq)) if seq is not None else tuple(others))


def _require(tree: Tree, task_id: str, revision: str | None) -> ConversationRecord | None:
    record = tree.record(task_id)
    if (record and record.revision) != revision:
        raise ConversationConflict(task_id)
    return record


def _line_to(tree: Tree, head_id: str | None, task_id: str) -> list[Entry]:
    try:
        return tree.line_to(head_id)
    except KeyError:
        raise ConversationConflict(task_id) from None


class TurnlogConversationStore(ConversationStore):
    """Keeps each conversation as the task of the same id. Cheap to make, and needs no closing."""

    def __init__(self, source: AsyncStore | AsyncSource, tenant: str | None = None) -> None:
        if isinstance(source, str):
            source = shared_store(source)
        store = source if isinstance(source, AsyncStore) else AsyncStore(source)
        self._store = store if tenant is None else store.for_tenant(tenant)

    async def branch(self, conversation_id: str, **options: Any) -> Conversation:
        """As the base class's. The user's view moves to the branch too."""
        token = _is_branching.set(True)
        try:
            return await super().branch(conversation_id, **options)
        finally:
            _is_branching.reset(token)

    async def delete(self, conversation_id: str, *, scope: str | None = None) -> None:
        """As the base class's. If there is none yet, a first run that is under way cannot save."""
        tree, seq = await read_view(self._store, conversation_id, Tree)
        if tree.record(conversation_id) is None:
            with suppress(ConversationConflict, OtherTenant, TaskErased):
                return await self._delete(conversation_id, seq)
        await super().delete(conversation_id, scope=scope)

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        return (await self._tree(conversation_id)).record(conversation_id)

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        """With a limit, those in which something was last said, as `tasks` lists them."""
        records: list[ConversationRecord] = []
        page = await self._store.tasks(scope or ALL, max_rows=limit)
        while page and len(records) != limit:
            for task in page:
                record = await self._listed(task.task_id)
                if record is not None and scope in (None, record.scope) and len(records) != limit:
                    records.append(record)
            if len(page) != limit:
                break
            page = await self._store.tasks(scope or ALL, before=page[-1], max_rows=limit)
        return sorted(records, key=lambda record: record.updated_at, reverse=True)

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        """An id does not name its conversation, so this searches the tenant's, latest first."""
        if head_id is None:
            return []
        for task in await self._store.tasks():
            if await self._listed(task.task_id) is not None:
                tree = await self._tree(task.task_id)
                if head_id in tree.entries or any(entry.id == head_id for entry in tree.line):
                    return as_entries(tree.line_to(head_id), limit)
        raise KeyError(head_id)

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        for entry in await self.read_history(entry_id, limit=1):
            if entry.id == entry_id:
                return entry
        raise KeyError(entry_id)

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        task_id = record.conversation_id
        # Whoever writes has just read, and the database refuses the write if that read is old.
        tree, seq = last_view(self._store, task_id, Tree)
        held = tree.record(task_id)
        if held is None or held.revision != expected_revision:
            tree, seq = await read_view(self._store, task_id, Tree)
        while True:
            _require(tree, task_id, expected_revision)
            try:
                await self._save(tree, seq, record, new_entries)
                return _note_missing(task_id, None)
            except TurnEnded:
                raise ConversationConflict(task_id) from None
            except SeqMismatch:
                tree, seq = await read_view(self._store, task_id, Tree)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        tree, seq = await read_view(self._store, conversation_id, Tree)
        record = _require(tree, conversation_id, expected_revision)
        if record is None or any(getattr(record, k) != v for k, v in (expected or {}).items()):
            raise ConversationConflict(conversation_id)
        record = replace(record, **details)
        try:
            events = details_events(record)
            await self._store.append_events(conversation_id, events, expected_seq=seq)
        except SeqMismatch:
            raise ConversationConflict(conversation_id) from None
        return record

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Remove the conversation's messages for good. A fork keeps its own."""
        tree, seq = await read_view(self._store, conversation_id, Tree)
        _require(tree, conversation_id, expected_revision)
        await self._delete(conversation_id, seq)

    async def _delete(self, conversation_id: str, seq: int) -> None:
        try:
            async with self._store.transaction() as store:
                await store.append_event(conversation_id, "trace.deleting", expected_seq=seq)
                await store.delete(conversation_id)
        except SeqMismatch:
            raise ConversationConflict(conversation_id) from None
        forget(self._store, conversation_id, Tree)

    async def _read(
        self, conversation_id: str, *, limit: int | None = None, scope: str | None = None
    ) -> tuple[ConversationRecord, list[ConversationEntry]] | None:
        """The record and its history, in one round trip."""
        if limit is not None and limit < 0:
            raise UserError("`limit` must not be negative.")
        tree, seq = await read_view(self._store, conversation_id, Tree)
        record = tree.record(conversation_id)
        _note_missing(conversation_id, None if record else seq)
        if record is None or scope not in (None, record.scope):
            return None
        return record, as_entries(tree.line, limit)

    async def _history_of(
        self, record: ConversationRecord, *, limit: int | None = None, up_to: str | None = None
    ) -> list[ConversationEntry] | None:
        """`read_history`, where the conversation is known. None if it has changed."""
        tree = await self._tree(record.conversation_id)
        current = tree.record(record.conversation_id)
        if current is None or current.revision != record.revision:
            return None
        return as_entries(tree.line if up_to is None else tree.line_to(up_to), limit)

    async def _tree(self, task_id: str) -> Tree:
        return (await read_view(self._store, task_id, Tree))[0]

    async def _listed(self, task_id: str) -> ConversationRecord | None:
        """The last record saved. Only one with deferred calls needs the messages too."""
        found = await self._store.records(task_id, save_key(0), DETAILS_KEY, max_keys=2)
        save = next((record for record in found.records if record.key != DETAILS_KEY), None)
        if save is None:
            return None
        if "deferred" in (save.data or {}) or "paused" in save.meta:
            return await self.read_record(task_id)
        details = found.records[0] if found.records[0].key == DETAILS_KEY else None
        return as_record(task_id, save, details)

    async def _save(
        self, tree: Tree, seq: int, record: ConversationRecord, new: Sequence[ConversationEntry]
    ) -> None:
        task_id = record.conversation_id
        parent_id = new[0].parent_id if new else record.head_id
        is_fork = tree.save is None and record.forked_from is not None
        if is_fork:
            source_id = str(record.forked_from)
            kept = _line_to(await self._tree(source_id), parent_id, task_id)
            save = await self._forked(Save(tree, seq, kept), source_id)
        else:
            kept = _line_to(tree, parent_id, task_id)
            save = Save(tree, seq, kept)
        is_cut = parent_id != (tree.line[-1].id if tree.line else None) and not is_fork
        if is_cut and new:
            save.rewrite(new)
        else:
            for entry in new:
                save.add(entry)
        if is_cut and _is_branching.get():
            await self._branch(save, record)
        else:
            events = save.finish(record, new)
            if tree.save is None and not is_fork:
                events[0]["read_seq"] = dict(_missing_at.get()).get(task_id)
            await self._store.append_events(task_id, events, expected_seq=seq)
        # So that `context` has them for another provider.
        told = instructions([entry.message for entry in kept] + [entry.message for entry in new])
        if told != instructions([entry.message for entry in tree.line]):
            event = {"event_type": "configured", "data": {"system": told or None}, "read_seq": seq}
            with suppress(TurnEnded):  # it was saved, and then deleted
                await self._store.append_events(task_id, [event])

    async def _forked(self, save: Save, source_id: str) -> Save:
        """A task's log is its own, so a fork repeats the messages that it keeps."""
        save.after = None
        for entry in save.kept:
            if entry.source is None:
                save.hold(entry.id, entry.data)
            else:
                save.log(entry.id, await repetition(self._store, source_id, entry.source))
        return save

    async def _branch(self, save: Save, record: ConversationRecord) -> None:
        task_id = record.conversation_id
        async with self._store.transaction() as store:
            # This takes the task's lock, and lists the branch that is left.
            await store.append_events(task_id, save.finish(record, ()), expected_seq=save.seq)
            await show_only(store, task_id, save.tree, save.kept)
            tree, seq = await read_view(store, task_id, Tree)
            events = Save(tree, seq, save.kept).finish(record, ())
            await store.append_events(task_id, events, expected_seq=seq)
