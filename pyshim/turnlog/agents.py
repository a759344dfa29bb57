"""A `Session` for the OpenAI Agents SDK. Needs the `agents` extra."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, Self, cast
from urllib.parse import quote, urlencode

from agents import TResponseInputItem
from agents.memory.session import SessionABC, await_session_mutation
from agents.memory.session_settings import (
    SessionSettings,
    coerce_session_settings,
    resolve_session_limit,
)
from sqlalchemy import URL, make_url
from sqlalchemy.ext.asyncio import AsyncEngine

from turnlog import migrate
from turnlog.async_drivers import AsyncSource
from turnlog.codec import decoder
from turnlog.errors import InvalidInput, SeqMismatch, WrongState
from turnlog.lanes import InLane
from turnlog.statement import Statement
from turnlog.store import AsyncStore

_ITEMS = """
SELECT CAST(json_build_array(h.seq, h.format, h.data) AS text) FROM turnlog.history({0}) AS h
"""
# A pop or a clear is one statement, so it is atomic on a pool too. It reads the items and the last
# seq from one snapshot, and expected_seq refuses it if anything has been appended since.
# On Citus each call has a snapshot of its own, so the seq is read first: the items depend on it.
_SEEN = """
WITH seen AS MATERIALIZED (
    SELECT coalesce(max(e.seq), 0) AS seq
    FROM turnlog.history({0}, last => 1) AS h,
         turnlog.list_events({0}, after_seq => h.seq - 1) AS e)"""
_POP = (
    _SEEN
    + """
SELECT CAST(item.data AS text)
FROM seen, turnlog.history({0}, last => least(seen.seq, 1)) AS item,
     turnlog.append_event({0}, event_type => 'retracted',
         data => json_build_object('seq', item.seq),
         expected_seq => seen.seq)
"""
)
# Turn 0 cannot be rewound, so its items are retracted. One rewind covers the other turns.
# The earliest of them is found in the whole log, since its opener may have been popped.
_CLEAR = (
    _SEEN
    + """,
items AS (SELECT h.seq, h.turn_id FROM seen, turnlog.history({0}, last => seen.seq) AS h),
steps AS (
    SELECT 'retracted' AS type, json_build_object('seq', seq) AS data, seq
    FROM items WHERE turn_id = '~0'
    UNION ALL
    (SELECT 'rewound', json_build_object('turn_id', e.turn_id), e.seq
     FROM turnlog.list_events({0}) AS e
     WHERE e.event_type = 'message'
       AND e.turn_id IN (SELECT turn_id FROM items WHERE turn_id <> '~0')
     ORDER BY e.seq LIMIT 1)
    ORDER BY type, seq
)
SELECT CAST(to_json(turnlog.append_event({0}, event_type => type, data => data,
    expected_seq => CASE WHEN row_number() OVER () = 1 THEN (SELECT seq FROM seen) END)) AS text)
FROM steps
"""
)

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
def _shared_store(dsn: str) -> AsyncStore:
    """Return the one store that all sessions use for a DSN. Its pools end with their loops."""
    return AsyncStore(dsn)


@cache
def _upgrade_once(dsn: str) -> None:
    with _migrating:  # Alembic's context is global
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


def _item(seq: int, format: str, data: dict[str, Any]) -> Any:
    """Return an event's payload, unless another writer stored something that is no input item."""
    if format == "openai_responses":
        if data.get("object") != "response":
            return data
    elif data.keys() == {"role", "content"} and isinstance(data["content"], str):
        return data
    raise WrongState(
        f"the message at seq {seq} is not a Responses input item:"
        ' read this conversation with context(task_id, "openai_responses")'
    )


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
        self._dsn_to_upgrade = self._dsn() if create_tables else None

    @classmethod
    def from_url(cls, session_id: str, *, url: str | URL, **options: Any) -> Self:
        """Take a SQLAlchemy URL, whichever PostgreSQL driver it names."""
        return cls(session_id, _libpq_url(url), **options)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """Return the latest items, oldest first, as they were written."""
        limit = resolve_session_limit(limit, self.session_settings)
        last = None if limit is None else min(max(limit, 0), 2**31 - 1)
        async with self._store() as store:
            rows = await self._query(store, _ITEMS, last=last)
        return [_item(*row) for row in decoder(list[Any])(b"[%b]" % b",".join(rows))]

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append all of the items or none."""
        if items:
            await await_session_mutation(self._append(items))

    async def pop_item(self) -> TResponseInputItem | None:
        """Retract the latest item and return it. The log keeps it."""
        rows = await await_session_mutation(self._hide("pop_item", _POP))
        return cast(TResponseInputItem, decoder(dict[str, Any])(rows[0])) if rows else None

    async def clear_session(self) -> None:
        """Hide every item from the model and the user. The log keeps them."""
        await await_session_mutation(self._hide("clear_session", _CLEAR))

    async def close(self) -> None:
        """Exists for code that closes its sessions. This one holds no connection of its own."""

    async def _append(self, items: list[TResponseInputItem]) -> None:
        async with self._store(locks=self.session_id) as store:
            await store.append(self.session_id, items, "openai_responses")

    async def _hide(self, method: str, template: str) -> list[bytes]:
        async with self._store(locks=self.session_id) as store:
            if not await store.history(self.session_id, 1):
                return []
            # In a caller's transaction this takes the task's lock, so no SeqMismatch can abort it.
            await store.append_event(self.session_id, f"trace.agents.{method}")
            while True:
                with suppress(SeqMismatch):
                    return await self._query(store, template, locks=self.session_id)

    async def _query(
        self, store: AsyncStore, template: str, locks: str | None = None, **arguments: Any
    ) -> list[bytes]:
        arguments |= {"task_id": self.session_id, "tenant": store.tenant}
        return await store._run(Statement(template, arguments, list, locks))

    def _dsn(self) -> str:
        if isinstance(self._source, AsyncStore):
            raise TypeError('create_tables needs a DSN, a URL or an engine: run "turnlog migrate"')
        return self._source if isinstance(self._source, str) else _libpq_url(self._source.url)

    @asynccontextmanager
    async def _store(self, locks: str | None = None) -> AsyncIterator[AsyncStore]:
        if self._dsn_to_upgrade is not None:
            await asyncio.to_thread(_upgrade_once, self._dsn_to_upgrade)
            self._dsn_to_upgrade = None
        source = self._source
        if isinstance(source, AsyncEngine):
            async with InLane(source.pool, locks), source.connect() as connection:
                await connection.execution_options(isolation_level="AUTOCOMMIT")
                yield AsyncStore(connection, self._tenant)
        else:
            store = _shared_store(source) if isinstance(source, str) else source
            yield store if self._tenant is None else store.for_tenant(self._tenant)
