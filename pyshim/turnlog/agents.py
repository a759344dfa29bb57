"""A `Session` for the OpenAI Agents SDK. Needs the `agents` extra."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, Self, TypeVar, cast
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
from turnlog.errors import InvalidInput, WrongState
from turnlog.lanes import InLane
from turnlog.statement import Statement
from turnlog.store import AsyncStore

T = TypeVar("T")

_ITEMS = """
SELECT CAST(json_build_array(h.seq, h.format, h.data) AS text) FROM turnlog.history({0}) AS h
"""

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
            await await_session_mutation(
                self._write(lambda store: store.append(self.session_id, items, "openai_responses"))
            )

    async def pop_item(self) -> TResponseInputItem | None:
        """Retract the latest item and return it. The log keeps it."""
        popped = await await_session_mutation(self._write(lambda store: store.pop(self.session_id)))
        return None if popped is None else cast(TResponseInputItem, popped.data)

    async def clear_session(self) -> None:
        """Hide every item from the model and the user. The log keeps them."""
        await await_session_mutation(self._write(lambda store: store.clear(self.session_id)))

    async def close(self) -> None:
        """Exists for code that closes its sessions. This one holds no connection of its own."""

    async def _write(self, call: Callable[[AsyncStore], Awaitable[T]]) -> T:
        async with self._store(locks=self.session_id) as store:
            return await call(store)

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
