"""Runs a statement on what an `AsyncStore` was given: `drivers`, class for class."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import psycopg
from psycopg.rows import scalar_row
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from turnlog import forks
from turnlog.drivers import (
    BaseDriver,
    Values,
    ended,
    exhausted,
    has_room,
    psycopg_rows,
    sqlalchemy_query,
    sqlalchemy_transaction,
    was_dropped,
)
from turnlog.errors import Unavailable
from turnlog.lanes import CONNECTING, InLane
from turnlog.pools import AsyncPools, connect_async, is_idle

if TYPE_CHECKING:
    import sqlalchemy
    import sqlalchemy.ext.asyncio

AsyncSource: TypeAlias = (
    "str | psycopg.AsyncConnection[Any] | AsyncConnectionPool[Any]"
    " | sqlalchemy.ext.asyncio.AsyncConnection | sqlalchemy.ext.asyncio.AsyncSession"
    " | sqlalchemy.ext.asyncio.async_scoped_session[Any]"
)


class HeedingCancellation:
    """Raises a cancellation that was swallowed inside the block.

    Python 3.11's `wait_for`, which psycopg and its pool use, drops one that comes with the result.
    """

    __slots__ = ("_before", "_task")

    def __enter__(self) -> None:
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._before = self._task.cancelling()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        went_on = error is None or isinstance(error, Exception)
        if went_on and self._task.cancelling() > self._before:
            raise asyncio.CancelledError


async def _execute(
    connection: psycopg.AsyncConnection[Any], sql: str, values: Values
) -> list[bytes]:
    cursor = await psycopg.AsyncRawCursor(connection, row_factory=scalar_row).execute(sql, values)
    if cursor.pgresult is None:  # in a pipeline, only fetching waits for it
        await cursor.fetchone()
    return psycopg_rows(cursor)


class AsyncDriver(BaseDriver, ABC):
    """One kind of source."""

    @abstractmethod
    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        """Run a statement, which takes the lock of the task `locks`, and return its column."""

    @abstractmethod
    async def begin(self, stack: AsyncExitStack) -> AsyncDriver:
        """Return a driver whose statements are atomic together, until `stack` unwinds."""

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncDriver]:
        """Yield a driver inside a transaction, or inside a savepoint if the caller commits."""
        process = os.getpid()
        async with AsyncExitStack() as stack:
            try:
                inside = await self.begin(stack)
                inside.revision_checked = self.revision_checked
                yield inside
            finally:
                if os.getpid() != process:
                    forks.inherited.append(stack.pop_all())

    async def close(self) -> None:
        """Close what the driver opened itself."""


class _OnConnection(AsyncDriver):
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        forks.refuse_inherited(connection)
        self._connection = connection

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        forks.refuse_inherited(self._connection)
        return await _execute(self._connection, sql, values)

    async def begin(self, stack: AsyncExitStack) -> AsyncDriver:
        connection = self._connection
        forks.refuse_inherited(connection)
        if is_idle(connection) and not connection.autocommit:
            await connection.execute(
                "SELECT"
            )  # or transaction() would be the outermost, and commit
        await stack.enter_async_context(connection.transaction())
        return self


class _OnSQLAlchemy(AsyncDriver):
    marker = ":p"

    def __init__(self, source: Any) -> None:
        self._source = source

    async def _raw(self) -> sqlalchemy.PoolProxiedConnection:
        source = self._source
        connection = await source.connection() if hasattr(source, "get_bind") else source
        raw: sqlalchemy.PoolProxiedConnection = await connection.get_raw_connection()
        forks.refuse_inherited("turnlog.process", raw.info)
        return raw

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        await self._raw()
        rows = await self._source.scalars(*sqlalchemy_query(sql, values))
        return [row.encode() for row in rows.all()]

    async def begin(self, stack: AsyncExitStack) -> AsyncDriver:
        await stack.enter_async_context(sqlalchemy_transaction(self._source, await self._raw()))
        return self


class _Pooled(AsyncDriver):
    """Commits each statement, on a connection borrowed for it."""

    reconnects = True

    @abstractmethod
    async def pool(self) -> AsyncConnectionPool[Any]:
        """Return the pool that this process may use."""

    async def borrow(self, pool: AsyncConnectionPool[Any]) -> psycopg.AsyncConnection[Any]:
        connection: psycopg.AsyncConnection[Any]
        try:
            while was_dropped(connection := await pool.getconn()):
                await connection.close()
                await pool.putconn(connection)
        except PoolTimeout:
            raise exhausted(pool.timeout) from None
        return connection

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        pool = await self.pool()
        async with InLane(pool, locks):
            connection = await self.borrow(pool)
            transactional = not connection.autocommit
            try:
                if transactional:
                    await connection.set_autocommit(True)
                return await _execute(connection, sql, values)
            finally:
                if transactional and is_idle(connection):
                    await connection.set_autocommit(False)
                await pool.putconn(connection)

    async def begin(self, stack: AsyncExitStack) -> AsyncDriver:
        return await stack.enter_async_context(_PooledTransaction(self))


class _OnPool(_Pooled):
    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        self._pool = pool
        if not pool.closed:
            forks.refuse_inherited(pool)

    async def pool(self) -> AsyncConnectionPool[Any]:
        if not self._pool.closed:  # each child may open a pool that its parent only made
            forks.refuse_inherited(self._pool)
        return self._pool


class _OnDsn(_Pooled):
    def __init__(self, dsn: str) -> None:
        self._pools = AsyncPools(dsn)
        self.dsn = dsn

    async def pool(self) -> AsyncConnectionPool[Any]:
        return await self._pools.current()

    async def borrow(self, pool: AsyncConnectionPool[Any]) -> psycopg.AsyncConnection[Any]:
        if pool.closed:
            await self._open(pool)
        try:
            return await super().borrow(pool)
        except Unavailable:
            if has_room(pool):
                async with InLane(pool, CONNECTING):
                    await self._probe()
            raise

    async def _open(self, pool: AsyncConnectionPool[Any]) -> None:
        async with InLane(pool, CONNECTING):
            if pool.closed:
                await self._probe()
                await pool.open()

    async def _probe(self) -> None:
        """The pool retries in silence, so only a connection outside it tells what is wrong."""
        await (await connect_async(self._pools.dsn)).close()

    async def close(self) -> None:
        await self._pools.close()


class _PooledTransaction(AsyncDriver, AbstractAsyncContextManager[AsyncDriver]):
    """Borrows at its first statement, so that it too waits in the task's lane empty-handed."""

    def __init__(self, lender: _Pooled) -> None:
        forks.refuse_inherited(self)
        self._lender = lender
        self._stack: AsyncExitStack | None = AsyncExitStack()
        self._begun: AsyncDriver | None = None
        self._one_at_a_time = asyncio.Lock()

    async def _driver(self) -> AsyncDriver:
        if self._stack is None:
            raise ended()
        if self._begun is None:
            pool = await self._lender.pool()
            connection = await self._lender.borrow(pool)
            self._stack.push_async_callback(pool.putconn, connection)
            await self._stack.enter_async_context(connection.transaction())
            self._begun = _OnConnection(connection)
        return self._begun

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        forks.refuse_inherited(self)
        async with (
            self._one_at_a_time,
            InLane(await self._lender.pool(), None if self._begun else locks),
        ):
            return await (await self._driver()).fetch(sql, values, locks)

    async def begin(self, stack: AsyncExitStack) -> AsyncDriver:
        forks.refuse_inherited(self)
        async with self._one_at_a_time:
            await (await self._driver()).begin(stack)
        return self

    async def __aexit__(self, *outcome: Any) -> bool | None:
        stack, self._stack = self._stack, None
        return await stack.__aexit__(*outcome) if stack else None


def async_driver_for(source: AsyncSource) -> AsyncDriver:
    """Choose by what the source is."""
    if isinstance(source, str):
        return _OnDsn(source)
    if isinstance(source, AsyncConnectionPool):
        return _OnPool(source)
    if isinstance(source, psycopg.AsyncConnection):
        return _OnConnection(source)
    if hasattr(source, "stream_scalars"):
        return _OnSQLAlchemy(source)
    raise TypeError(
        f"AsyncStore takes a DSN or an async connection, pool or session: {type(source)}"
    )
