"""Pydantic AI's `PostgresConversationStore`. Each branch is saved again, the current one last."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from typing import Any, Self
from uuid import uuid4

import psycopg
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import ModelMessage
from pydantic_ai_harness.conversation_store import PostgresConversationStore

from turnlog import AsyncStore, NotFound
from turnlog._shared.held import original_time
from turnlog._tools.adopt.frameworks.source import Conversation, Source, require_same
from turnlog.pydantic_ai import TurnlogConversationStore

Line = list[ConversationEntry]
_IS_FORK = """record ~ '"forked_from": ?"'"""


@dataclass
class _Pool:
    """The store's protocols for a pool and a connection, within the source's read-only snapshot."""

    connection: psycopg.Connection[Any]

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Self]:
        yield self

    transaction = acquire

    async def fetch(self, query: str, *values: object) -> list[Any]:
        return psycopg.RawCursor(self.connection).execute(query, values).fetchall()

    execute = fetch

    async def fetchrow(self, query: str, *values: object) -> Any:
        return next(iter(await self.fetch(query, *values)), None)

    async def fetchval(self, query: str, *values: object) -> Any:
        row = await self.fetchrow(query, *values)
        return row and row[0]


class Reader(Source):
    name = "Pydantic AI"
    id_column = "conversation_id"
    # A new title makes no new revision.
    version_query = """
        SELECT revision, hashtextextended(ROW(title, metadata)::text, 0)
        FROM {table} WHERE conversation_id = %(id)s
    """

    def __init__(
        self, connection: psycopg.Connection[Any], dsn: str, schema: str | None, table: str
    ) -> None:
        super().__init__(connection, dsn, schema, f"{table}_conv_records")
        self._store = PostgresConversationStore(_Pool(connection), table=table)

    def ids(self, condition: str = "true") -> Iterator[str]:
        """Forks come last, so that what they were made from is there."""
        yield from super().ids(f"{condition} AND NOT {_IS_FORK}")
        yield from super().ids(f"{condition} AND {_IS_FORK}")

    async def read(self, id: str) -> Conversation:
        record = await self._store.read_record(id)
        if record is None:
            raise NotFound("it was deleted while being read")
        lines = [await self._store.read_history(tip) for tip in (*record.branches, record.head_id)]
        times = [_time(line[0].message) for line in lines if line]
        return _Tree(record, lines, min([record.updated_at, *filter(None, times)]))


def _time(message: ModelMessage) -> datetime | None:
    times = message.timestamp, *(getattr(part, "timestamp", None) for part in message.parts)
    return next((at.astimezone() for at in times if at), None)


def _tip(line: Line) -> str | None:
    return line[-1].id if line else None


def _is_rewritten(old: Line, new: Line) -> bool:
    """Whether a history was trimmed or summarised, and not branched. The store does not say.

    After a branch comes a new run. A rewritten history begins with what no new run has made.
    """
    earlier_runs = {entry.message.run_id for entry in old}
    if any(earlier_runs):
        return new[0].message.run_id in earlier_runs | {None}
    return any(entry.message == earlier.message for entry in new[:2] for earlier in old)


@dataclass
class _Tree(Conversation):
    record: ConversationRecord
    lines: list[Line]
    began: datetime

    def _lines_in(self, copied: ConversationRecord | None) -> list[Line]:
        """The source's lines up to each tip of the copy, with the copy's current line last."""
        places = {e.id: (line, n) for line in self.lines for n, e in enumerate(line, 1)}
        tips = [*copied.branches, copied.head_id] if copied else [None]
        return [places[tip][0][: places[tip][1]] if tip else [] for tip in tips]

    async def extends(self, store: AsyncStore) -> bool:
        copied = await TurnlogConversationStore(store).read_record(self.record.conversation_id)
        try:
            self._lines_in(copied)
        except KeyError:
            return False
        return True

    async def copy(self, store: AsyncStore) -> None:
        ours, record = TurnlogConversationStore(store), self.record
        id = record.conversation_id
        if record.forked_from and await self._at(ours) is None:
            await self._fork(ours, record.forked_from)
        *left, current = self._lines_in(await ours.read_record(id))
        known = {entry.id for line in (*left, current) for entry in line}
        with original_time(record.updated_at):
            for line in self.lines:
                new = [entry for entry in line if entry.id not in known]
                if not new and line is not self.lines[-1]:
                    continue
                kept = line[: len(line) - len(new)]
                if _tip(kept) != _tip(current):
                    left.append(current)
                    if not (new and _is_rewritten(current, new)):
                        await self._branch(ours, kept)
                tips = [tip for tip in map(_tip, left) if tip]
                # A first save that names its origin would look for it, and `_fork` found none.
                step = replace(record, head_id=_tip(line), branches=tips, forked_from=None)
                await self._write(ours, replace(step, revision=str(uuid4())), new)
                known.update(entry.id for entry in new)
                current = line
            await self._write(ours, record, [])
            await self._describe(ours)
        loaded = await ours.load(id)
        require_same(loaded is not None and loaded.messages == [e.message for e in self.lines[-1]])

    async def _fork(self, ours: TurnlogConversationStore, origin: str) -> None:
        """Begin as a fork of what both still have, so that its replies are not counted twice."""
        pairs = zip(await ours.load_entries(origin) or (), self.lines[0], strict=False)
        if shared := [entry for entry, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]:
            begun = replace(self.record, head_id=shared[-1].id, branches=[], revision=str(uuid4()))
            with original_time(_time(shared[-1].message) or self.began):
                await self._write(ours, begun, [])

    async def _write(
        self, ours: TurnlogConversationStore, record: ConversationRecord, new: Line
    ) -> None:
        if record.head_id != self.record.head_id:
            waiting = record.branch_deferred_tool_requests.get(record.head_id or "")
            record = replace(record, deferred_tool_requests=waiting)
        await ours.write_record(record, new_entries=new, expected_revision=await self._at(ours))

    async def _branch(self, ours: TurnlogConversationStore, kept: Line) -> None:
        where: dict[str, Any] = {"from_entry": _tip(kept)} if kept else {"at": 0}
        revision = await self._at(ours)
        await ours.branch(self.record.conversation_id, expected_revision=revision, **where)

    async def _at(self, ours: TurnlogConversationStore) -> str | None:
        copied = await ours.read_record(self.record.conversation_id)
        return copied.revision if copied else None

    async def _describe(self, ours: TurnlogConversationStore) -> None:
        """Only a first save sets the title and the metadata."""
        record, copied = self.record, await ours.read_record(self.record.conversation_id)
        if copied and (copied.title, copied.metadata) != (record.title, record.metadata):
            await ours.update(record.conversation_id, title=record.title, metadata=record.metadata)
