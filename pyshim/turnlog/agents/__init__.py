"""A `Session` for the OpenAI Agents SDK. Needs the `agents` extra."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote, urlencode

from agents import TResponseInputItem
from agents.memory.session import SessionABC, _CompactionSnapshot, await_session_mutation
from agents.memory.session_settings import (
    SessionSettings,
    coerce_session_settings,
    resolve_session_limit,
)
from sqlalchemy import URL, make_url
from sqlalchemy.ext.asyncio import AsyncEngine

from turnlog import AsyncSource, AsyncStore, InvalidInput, SeqMismatch, TurnEnded, migrate
from turnlog._shared.held import (
    END_OF_LOG,
    approval,
    dated,
    forget,
    last_view,
    read_view,
    shared_store,
)
from turnlog._shared.lanes import InLane
from turnlog.agents.callers import Caller, caller
from turnlog.agents.items import FORMAT, KEY, Event, Items, unpaired_calls

T = TypeVar("T")

_ITEMS_FIRST_READ = 4  # times the limit, since other events lie among the items

_migrating = threading.Lock()
# SQLAlchemy's and asyncpg's settings for their own statement caches, which libpq would refuse.
_NOT_FOR_LIBPQ = frozenset(
    [
        "prepared_statement_cache_size",
        "prepared_statement_name_func",
        "statement_cache_size",
        "max_cached_statement_lifetime",
        "max_cacheable_statement_size",
        "prepare_threshold",
        "async_fallback",
    ]
)


@cache
def _install_once(dsn: str) -> None:
    """An upgrade cannot be undone, so an older schema is left for the store to refuse."""
    with _migrating:
        if migrate.current(dsn) is None:
            migrate.upgrade(dsn)


def _libpq_url(url: str | URL) -> str:
    parsed = make_url(url)
    if parsed.get_backend_name() != "postgresql":
        raise InvalidInput(f"turnlog needs PostgreSQL, not {parsed.get_backend_name()}")
    # asyncpg's ssl is libpq's sslmode.
    query = {
        "sslmode" if key == "ssl" else key: value
        for key, value in parsed.query.items()
        if key not in _NOT_FOR_LIBPQ
    }
    address = parsed.set(drivername="postgresql", query={}).render_as_string(hide_password=False)
    return f"{address}?{urlencode(query, doseq=True, quote_via=quote)}" if query else address


class TurnlogSession(SessionABC):
    """The task `session_id`, as the SDK's history. Cheap to make, and needs no closing."""

    def __init__(
        self,
        session_id: str,
        source: AsyncStore | AsyncSource | AsyncEngine | None = None,
        *,
        engine: AsyncEngine | None = None,
        tenant: str | None = None,
        create_tables: bool = False,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        if (source is None) == (engine is None):
            raise TypeError("TurnlogSession takes either a source or an engine")
        self.session_id = session_id
        self.session_settings = coerce_session_settings(session_settings or SessionSettings())
        self._tenant = tenant
        self._source: AsyncStore | AsyncEngine | str
        source = engine if source is None else source
        if isinstance(source, AsyncStore | AsyncEngine | str):
            self._source = source
        else:
            self._source = AsyncStore(cast(AsyncSource, source))
        self._dsn_to_install = self._dsn() if create_tables else None
        self._read_seq: int | None = None
        """As of the first read, or the latest run's start or append. A compaction rests on it."""

    @classmethod
    def from_url(cls, session_id: str, *, url: str | URL, **options: Any) -> Self:
        """Take a SQLAlchemy URL, whichever PostgreSQL driver it names."""
        return cls(session_id, _libpq_url(url), **options)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """Return the latest items, oldest first, as they were written."""
        window = self._take_history_window()
        limit = resolve_session_limit(limit, self.session_settings)
        if limit is not None and limit < 0:  # as in the SDK's SQLiteSession
            limit = None
        if window is not None:  # so that the Runner drops a result whose call the limit cut off
            window.limit = limit
        async with self._store() as store:
            view, seq = await self._read(store, limit)
        self._note_read(seq)
        return [item.copy() for item in view.latest(limit)]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append all of the items or none."""
        by = caller()
        if items and by.compacts:
            await self._rewrite(lambda view: view.replaced(len(view.items), items))
        elif items:
            rests_on, ran = self._rests_on(by), []
            is_restored = by.run_reads == {}  # a run from a stored RunState, which read nothing
            asked, resumed = unpaired_calls(items) if by.run else ([], [])
            if by.run and resumed:
                names = await self._names_of(resumed)
                ran = [c for c in names if by.run.is_tool_approved(names[c], c) is not False]
                if is_restored and names.keys() != set(resumed):
                    rests_on = {"read_seq": 0}  # any delete may have taken its calls
            event = {"event_type": "message", "format": FORMAT, "data": items}
            events = [
                *approval("call_approved", ran),
                dated(event | {"seen": rests_on["read_seq"]}),
            ]
            events[0] |= rests_on
            events += approval("approval_requested", asked)
            await self._write(lambda store: self._append(store, events, is_restored))

    async def pop_item(self) -> TResponseInputItem | None:
        """Retract the latest item and return it. The log keeps it."""
        return await self._pop_item_with_validation()

    async def clear_session(self) -> None:
        """Delete the conversation for good. The id can be used again."""
        if caller().compacts:
            await self._rewrite(lambda view: view.replaced(0, []))
        else:
            await self._write(self._delete)

    async def close(self) -> None:
        """Exists for code that closes its sessions. This one holds no connection of its own."""

    # What the SDK's Runner and wrappers look for in its own sessions.
    _windowed_get_items = get_items
    _validatable_pop = pop_item
    _preserves_history_on_append = True

    async def _pop_item_with_validation(
        self, validate: Callable[[TResponseInputItem], None] | None = None
    ) -> TResponseInputItem | None:
        rests_on = self._rests_on(caller())

        async def pop(store: AsyncStore) -> Any:
            while True:
                view, seq = await self._read(store, 1)
                if not view.items:
                    return None
                item = view.items[-1].copy()
                if validate is not None:
                    validate(item)
                elif view.record is None and rests_on["read_seq"] is None:
                    # The database picks the item, so no pop has to retry.
                    popped = await store.pop(self.session_id)
                    return popped and popped.data
                with suppress(SeqMismatch):
                    event = view.popped() | rests_on
                    await store.append_events(self.session_id, [event], expected_seq=seq)
                    return item

        return cast(TResponseInputItem | None, await self._write(pop))

    def _is_plain(self) -> bool:
        """A subclass may transform what it stores, so compaction must go through its methods."""
        return type(self).add_items is TurnlogSession.add_items

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        return self._is_plain() and await self._rewrite(lambda view: view.replaced(0, items))

    async def _get_compaction_snapshot(
        self, limit: int, *, prune_prefix: Callable[[TResponseInputItem], bool] | None = None
    ) -> _CompactionSnapshot | None:
        if not self._is_plain():
            return None
        async with self._store() as store:
            seen, seq = await read_view(store, self.session_id, Items)
        self._note_read(seq)
        latest = seen.latest(limit)

        async def replace_suffix(start: int, output: list[TResponseInputItem]) -> bool:
            def replace(view: Items) -> Event | None:
                if not view.ends_with(latest[start:]):
                    return None
                return view.replaced(len(view.items) - len(latest[start:]), output, prune_prefix)

            return start < len(latest) and await self._rewrite(replace)

        items = [item.copy() for item in latest]
        return _CompactionSnapshot(items, len(latest) == len(seen.items), replace_suffix)

    async def _read(self, store: AsyncStore, limit: int | None) -> tuple[Items, int]:
        """Return at least the latest `limit` items. A few cost no read of a long conversation."""
        if limit is not None and not last_view(store, self.session_id, Items)[1]:
            found = await store.records(self.session_id, KEY)
            last, count = found.seq, max(limit, 1) * _ITEMS_FIRST_READ
            while count < last and not found.records:
                span = (last - count, END_OF_LOG)
                found = await store.records(self.session_id, KEY, seqs=[span])
                view = Items().extended(found.events, [])
                if len(view.items) >= limit and not found.records:
                    return view, found.seq
                count *= 4
        return await read_view(store, self.session_id, Items)

    async def _append(self, store: AsyncStore, events: list[Event], may_be_late: bool) -> None:
        """A reply may follow a clear or a rewind. expected_seq tells that it is not late."""
        expected = None
        while True:
            try:
                seqs = await store.append_events(self.session_id, events, expected_seq=expected)
                self._read_seq = seqs[-1]
                return
            except (TurnEnded, SeqMismatch) as error:
                if isinstance(error, TurnEnded) and (may_be_late or expected is not None):
                    raise
            expected = (await store.records(self.session_id)).seq

    async def _names_of(self, call_ids: list[str]) -> dict[str, str]:
        """Return the tool of each of these calls that the session has."""
        async with self._store() as store:
            view, _ = await read_view(store, self.session_id, Items)
        calls = (i.value for i in view.messages.values() if i.value.get("type") == "function_call")
        return {call["call_id"]: call["name"] for call in calls if call["call_id"] in call_ids}

    def _note_read(self, seq: int) -> None:
        by = caller()
        if by.begins_run or self._read_seq is None:
            self._read_seq = seq
        if by.begins_run and by.run_reads is not None:
            by.run_reads[self.session_id] = seq

    def _rests_on(self, by: Caller, compacts: bool = False) -> Event:
        """Name the read that a run's or a compaction's write rests on, for `delete` to refuse."""
        own = self._read_seq if compacts or by.compacts else None
        return {"read_seq": (by.run_reads or {}).get(self.session_id, own)}

    async def _delete(self, store: AsyncStore) -> None:
        await store.delete(self.session_id)
        forget(store, self.session_id, Items)

    async def _rewrite(self, change: Callable[[Items], Event | None]) -> bool:
        """Store the event that `change` makes of the present items, if it makes one."""
        rests_on = self._rests_on(caller(), compacts=True)

        async def rewrite(store: AsyncStore) -> bool:
            while True:
                view, seq = await read_view(store, self.session_id, Items)
                if (event := change(view)) is None:
                    return False
                with suppress(SeqMismatch):
                    await store.append_events(self.session_id, [event | rests_on], expected_seq=seq)
                    return True

        return await self._write(rewrite)

    async def _write(self, call: Callable[[AsyncStore], Awaitable[T]]) -> T:
        async def write() -> T:
            async with self._store(locks=self.session_id) as store:
                return await call(store)

        return await await_session_mutation(write())

    def _dsn(self) -> str:
        if isinstance(self._source, AsyncStore):
            raise TypeError('create_tables needs a DSN, a URL or an engine: run "turnlog migrate"')
        return self._source if isinstance(self._source, str) else _libpq_url(self._source.url)

    @asynccontextmanager
    async def _store(self, locks: str | None = None) -> AsyncIterator[AsyncStore]:
        if self._dsn_to_install is not None:
            await asyncio.to_thread(_install_once, self._dsn_to_install)
            self._dsn_to_install = None
        source = self._source
        if isinstance(source, AsyncEngine):
            async with InLane(source.pool, locks), source.connect() as connection:
                await connection.execution_options(isolation_level="AUTOCOMMIT")
                yield AsyncStore(connection, self._tenant)
        else:
            store = shared_store(source) if isinstance(source, str) else source
            yield store if self._tenant is None else store.for_tenant(self._tenant)
