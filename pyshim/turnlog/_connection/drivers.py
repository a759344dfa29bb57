"""Runs a statement on what a store was given, blocking or not: see `modes`."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from psycopg_pool import PoolClosed

from turnlog._connection import forks
from turnlog._connection.modes import ASYNCIO, Connection, Mode, done, enter, finish
from turnlog._connection.nudges import Nudges
from turnlog._connection.pools import (
    CallersPool,
    LoopPools,
    Pools,
    ProcessPools,
    Values,
    close_if_read_only,
    execute,
    is_idle,
)
from turnlog._operations.news import News, news_of
from turnlog._operations.statement import Statement
from turnlog._shared.lanes import InLane
from turnlog.errors import InvalidInput, translated

if TYPE_CHECKING:
    import psycopg
    import sqlalchemy
    import sqlalchemy.ext.asyncio
    import sqlalchemy.orm
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

T = TypeVar("T")

Source: TypeAlias = (
    "str | psycopg.Connection[Any] | ConnectionPool[Any]"
    " | sqlalchemy.Connection | sqlalchemy.orm.Session | sqlalchemy.orm.scoped_session[Any]"
)
AsyncSource: TypeAlias = (
    "str | psycopg.AsyncConnection[Any] | AsyncConnectionPool[Any]"
    " | sqlalchemy.ext.asyncio.AsyncConnection | sqlalchemy.ext.asyncio.AsyncSession"
    " | sqlalchemy.ext.asyncio.async_scoped_session[Any]"
)


class Driver(ABC):
    """One kind of source."""

    mode: Mode
    marker = "$"
    """What a parameter's number follows in the SQL."""
    reconnects = False
    revision_checked = False

    async def run(self, statement: Statement[T]) -> T:
        """Send a statement, and read its answer or raise turnlog's error for it."""
        sql, values = statement.bind(self.marker, not self.revision_checked)
        try:
            rows = await self.fetch(sql, values, statement.locks)
        except Exception as error:
            if ours := translated(error, statement.locks):
                raise ours from None
            raise
        self.revision_checked = True
        answer = statement.read(rows)
        if news := news_of(statement, answer):
            self.tell(news)
        return answer

    def nudges(self) -> Nudges | None:
        """A caller's connection has none: when it commits, and what runs on it, are theirs."""
        return None

    def tell(self, news: News) -> None:  # noqa: B027
        """Nudge, once what has been written so far is committed."""

    @abstractmethod
    def fetch(self, sql: str, values: Values, locks: str | None) -> Awaitable[list[bytes]]:
        """Run SQL, which takes the lock of the task `locks`, and return its one column."""

    @abstractmethod
    async def begin(self, stack: AsyncExitStack) -> Driver:
        """Return a driver whose statements are atomic together, until `stack` unwinds."""

    async def close(self) -> None:  # noqa: B027
        """Close what the driver opened itself."""


class Transaction:
    """Gives a driver inside a transaction, or inside a savepoint if the caller commits."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._stack, self._process = driver, AsyncExitStack(), os.getpid()

    async def __aenter__(self) -> Driver:
        inside = await self._driver.begin(self._stack)
        inside.revision_checked = self._driver.revision_checked
        return inside

    async def __aexit__(self, *outcome: Any) -> bool | None:
        if os.getpid() != self._process:
            forks.inherited.append(self._stack.pop_all())
        return await self._stack.__aexit__(*outcome)

    def __enter__(self) -> Driver:
        return finish(self.__aenter__())

    def __exit__(self, *outcome: Any) -> bool | None:
        return finish(self.__aexit__(*outcome))


class _OnConnection(Driver):
    def __init__(self, connection: Connection, mode: Mode) -> None:
        forks.refuse_inherited(connection)
        self._connection, self.mode = connection, mode

    def fetch(self, sql: str, values: Values, locks: str | None) -> Awaitable[list[bytes]]:
        forks.refuse_inherited(self._connection)
        return execute(self._connection, self.mode, sql, values)

    async def begin(self, stack: AsyncExitStack) -> Driver:
        connection: Any = self._connection
        forks.refuse_inherited(connection)
        if is_idle(connection) and not connection.autocommit:
            await done(connection.execute("SELECT"))  # or transaction() is outermost, and commits
        await enter(stack, connection.transaction())
        return self


@cache
def _sqlalchemy_text(sql: str) -> sqlalchemy.TextClause:
    from sqlalchemy import text

    return text(sql)


class _OnSQLAlchemy(Driver):
    marker = ":p"

    def __init__(self, source: Any, mode: Mode) -> None:
        self._source, self.mode = source, mode

    async def _raw(self) -> Any:
        source = self._source
        connection = await done(source.connection()) if hasattr(source, "get_bind") else source
        is_async = self.mode is ASYNCIO
        raw = await connection.get_raw_connection() if is_async else connection.connection
        forks.refuse_inherited("turnlog.process", raw.info)
        return raw

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        await self._raw()
        parameters = {f"p{number}": value for number, value in enumerate(values, 1)}
        rows = await done(self._source.scalars(_sqlalchemy_text(sql), parameters))
        return [row.encode() for row in rows.all()]

    async def begin(self, stack: AsyncExitStack) -> Driver:
        """A savepoint in the caller's transaction. Under AUTOCOMMIT only the driver can begin."""
        raw = await self._raw()
        if not getattr(raw.dbapi_connection, "autocommit", False):
            await enter(stack, self._source.begin_nested())
        elif hasattr(raw.driver_connection, "transaction"):
            await enter(stack, raw.driver_connection.transaction())
        else:
            message = "on an AUTOCOMMIT connection, transaction() needs psycopg 3 or asyncpg"
            raise InvalidInput(message)
        return self


class _Pooled(Driver):
    """Commits each statement, on a connection borrowed for it."""

    reconnects = True

    def __init__(self, pools: Pools, mode: Mode) -> None:
        self._pools, self.mode = pools, mode

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        lender = self._pools.current()
        if locks is None:
            return await lender.commit(sql, values)
        async with InLane(lender.pool, locks, self.mode.lock):
            return await lender.commit(sql, values)

    def nudges(self) -> Nudges:
        return self._pools.current().nudges

    def tell(self, news: News) -> None:
        with suppress(PoolClosed):  # since the write, which stands
            self.nudges().tell(news)

    async def begin(self, stack: AsyncExitStack) -> Driver:
        inside = _PooledTransaction(self._pools, self.mode, self.tell)
        stack.push_async_exit(inside.end)
        return inside

    async def close(self) -> None:
        await self._pools.close()


class _PooledTransaction(Driver):
    """Borrows at its first statement, so that it too waits in the task's lane empty-handed."""

    def __init__(self, pools: Pools, mode: Mode, tell: Callable[[News], None]) -> None:
        forks.refuse_inherited(self)
        self._pools, self.mode, self._tell = pools, mode, tell
        self._untold: list[News] = []
        self._stack: AsyncExitStack | None = AsyncExitStack()
        self._begun: Driver | None = None
        self._one_at_a_time = mode.lock()

    async def _driver(self) -> Driver:
        if self._stack is None:
            raise InvalidInput("this store's transaction has ended: use the store that began it")
        if self._begun is None:
            lender = self._pools.current()
            connection = await lender.borrow()
            self._stack.push_async_callback(lender.give_back, connection)
            self._stack.push_async_exit(lambda _, error, __: close_if_read_only(connection, error))
            await enter(self._stack, connection.transaction())
            self._begun = _OnConnection(connection, self.mode)
        return self._begun

    async def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        forks.refuse_inherited(self)
        await done(self._one_at_a_time.acquire())
        try:
            lane = None if self._begun else locks
            async with InLane(self._pools.current().pool, lane, self.mode.lock):
                return await (await self._driver()).fetch(sql, values, locks)
        finally:
            self._one_at_a_time.release()

    async def begin(self, stack: AsyncExitStack) -> Driver:
        forks.refuse_inherited(self)
        await done(self._one_at_a_time.acquire())
        try:
            await (await self._driver()).begin(stack)
        finally:
            self._one_at_a_time.release()
        return self

    def tell(self, news: News) -> None:
        self._untold.append(news)

    async def end(self, *outcome: Any) -> bool | None:
        stack, self._stack = self._stack, None
        swallowed = await stack.__aexit__(*outcome) if stack else None
        for news in self._untold if outcome[0] is None else ():
            self._tell(news)
        return swallowed


def driver_for(source: Source | AsyncSource, mode: Mode) -> Driver:
    """Choose by what the source is."""
    is_async = mode is ASYNCIO
    if isinstance(source, str):
        return _Pooled(LoopPools(source) if is_async else ProcessPools(source), mode)
    if isinstance(source, mode.pool):
        return _Pooled(CallersPool(source, mode), mode)
    if isinstance(source, mode.connection):
        return _OnConnection(source, mode)
    if hasattr(source, "scalars") and hasattr(source, "stream_scalars") == is_async:
        return _OnSQLAlchemy(source, mode)
    takes = "AsyncStore takes a DSN or an async" if is_async else "Store takes a DSN or a"
    raise TypeError(f"{takes} connection, pool or session, not {type(source).__name__}")
