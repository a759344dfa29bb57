"""Goes through a framework's store. Each conversation is one transaction.

A copy ends with a mark: a record of where it came from, and of which version. Whatever follows the
mark in the log was written in turnlog, and adoption never undoes that.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import psycopg

from turnlog import AsyncStore, Stored, errors
from turnlog._tools.adopt.frameworks.source import Source
from turnlog._tools.adopt.report import Result

_MARK = "adopted"
_PAGE = 500
# What may be written to a copy without making it another conversation than the source's.
_ASIDE = ("task_described", "annotated", "configured", "trace.")
# No other conversation would fare better.
_FATAL = (errors.SchemaError, errors.PermissionDenied, errors.Unavailable)
_ANOTHER = "turnlog has another conversation with this id"


class _Target(AsyncStore):
    """An adapter may try again after a refusal, which must not end the whole transaction."""

    async def append_events(self, *arguments: Any, **options: Any) -> list[int]:
        async with self.transaction():
            return await super().append_events(*arguments, **options)


async def _is_continued(store: AsyncStore, id: str, mark: Stored) -> bool:
    seq = mark.seq
    while page := await store.events(id, seq, max_rows=_PAGE):
        if any(not event.event_type.startswith(_ASIDE) for event in page):
            return True
        seq = page[-1].seq
    return False


async def _delete_but_for_details(store: AsyncStore, id: str) -> None:
    """The owner and the title may have been given in turnlog."""
    details = [event for event in await store.events(id) if event.event_type == "task_described"]
    await store.delete(id)
    for event in details:
        seq = (await store.records(id)).seq
        await store.append_event(
            id, event.event_type, event.data, expected_seq=seq, created_at=event.created_at
        )


def _reason(error: Exception) -> str:
    """Only a first line, since the rest of a framework's error may quote a message."""
    if isinstance(error, errors.TurnlogError):
        return str(error)
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


@dataclass
class Adoption:
    source: Source
    tenant: str | None
    dry_run: bool
    delete_missing: bool

    def results(self, dsn: str | None) -> Iterator[Result]:
        """With no `dsn`, only read the source. A dry run does everything, and rolls it back."""
        with asyncio.Runner() as runner:
            try:
                if dsn is None:
                    yield from (runner.run(self._survey(id)) for id in self.source.ids())
                else:
                    yield from self._adopt_all(runner, dsn)
            finally:
                runner.run(self.source.close())

    def _adopt_all(self, runner: asyncio.Runner, dsn: str) -> Iterator[Result]:
        options: dict[str, Any] = {"client_encoding": "UTF8", "prepare_threshold": None}
        connection = runner.run(psycopg.AsyncConnection.connect(dsn, autocommit=True, **options))
        store = _Target(connection, self.tenant)

        async def attempt(
            job: Callable[[AsyncStore, str], Awaitable[Result | None]], id: str
        ) -> Result | None:
            try:
                async with connection.transaction(force_rollback=self.dry_run):
                    return await job(store, id)
            except Exception as error:
                if connection.closed:
                    raise
                return self._failed(id, error)

        try:
            runner.run(connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED))
            yield from filter(
                None, (runner.run(attempt(self._adopt, i)) for i in self.source.ids())
            )
            last = None
            while page := runner.run(store.tasks(before=last, max_rows=_PAGE)):
                lacking, last = self.source.lacks([task.task_id for task in page]), page[-1]
                yield from filter(None, (runner.run(attempt(self._miss, id)) for id in lacking))
        finally:
            runner.run(connection.close())

    def _failed(self, id: str, error: Exception) -> Result:
        if isinstance(error, _FATAL) or self.source.connection.closed:
            raise error
        if isinstance(error, errors.TaskErased):
            return Result(id, "erased")
        if isinstance(error, errors.SeqMismatch):
            return Result(id, "refused", reason="someone wrote to it meanwhile: run this again")
        return Result(id, "refused", reason=_reason(error))

    async def _survey(self, id: str) -> Result:
        try:
            with self.source.snapshot():
                (await self.source.read(id)).survey()
        except Exception as error:
            return self._failed(id, error)
        return Result(id, "surveyed")

    def _origin(self, id: str) -> str:
        """With the id, because a fork repeats the mark of the task that it was made from."""
        return hashlib.sha256(f"{self.source.identity} {id}".encode()).hexdigest()[:24]

    async def _mark(
        self, store: AsyncStore, id: str, version: str, at: datetime | None, seq: int | None = None
    ) -> int:
        meta = {"key": _MARK, "replace": True, "origin": self._origin(id), "version": version}
        marked = await store.append_event(id, "record", meta=meta, expected_seq=seq, created_at=at)
        return marked.seq

    async def _adopt(self, store: AsyncStore, id: str) -> Result | None:
        found = await store.records(id, _MARK)
        mark = found.records[-1] if found.records else None
        if mark is None and found.seq:
            if [event.seq for event in await store.events(id, max_rows=1)] == [1]:
                raise errors.WrongState(_ANOTHER)
            return Result(id, "deleted")  # Only a deletion takes away the start of a log.
        with self.source.snapshot():
            version = self.source.version(id)
            if mark and mark.meta["version"] == version:
                return Result(id, "unchanged")
            if mark and await _is_continued(store, id, mark):
                raise errors.WrongState("since the last copy it has changed in both stores")
            if self.source.lacks([id]):  # It was deleted since it was listed.
                return None
            conversation = await self.source.read(id)
            # This takes the task's lock, and fails if what was just read no longer holds.
            await self._mark(store, id, version, conversation.began, found.seq)
            if mark and not await conversation.extends(store):
                if mark.meta["origin"] != self._origin(id):
                    raise errors.WrongState(_ANOTHER)
                await _delete_but_for_details(store, id)
            await conversation.copy(store)
        seq = (await store.records(id)).seq
        seq = await self._mark(store, id, version, conversation.began, seq)
        return Result(id, "adopted", events=seq - found.seq)

    async def _miss(self, store: AsyncStore, id: str) -> Result | None:
        """Deleting is asked for, because a source that was emptied after the switch lacks all."""
        found = await store.records(id, _MARK)
        mark = found.records[-1] if found.records else None
        if not mark or mark.meta["origin"] != self._origin(id):
            return None
        if await _is_continued(store, id, mark):
            return None
        if not self.delete_missing:
            reason = "the source no longer has it, and --delete-missing would delete it"
            return Result(id, "missing", reason=reason)
        await self._mark(store, id, "", None, found.seq)
        await store.delete(id)
        return Result(id, "deleted")
