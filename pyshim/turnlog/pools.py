"""The connections that turnlog opens from a DSN: a pool for each process and event loop."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed

from turnlog import forks
from turnlog.errors import InvalidInput, Unavailable

_CONNECT: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "UTF8",
    "prepare_threshold": None,
}
_POOL: dict[str, Any] = {
    "kwargs": _CONNECT,
    "min_size": 1,
    "max_size": 10,
    "timeout": 15,
    "reconnect_timeout": 1,  # then start over, or the pauses would grow with the outage
    "open": False,
}
_BACKEND_PID = "SELECT pg_catalog.pg_backend_pid()"


def checked_dsn(dsn: str, name: str = "DSN") -> str:
    """Refuse a malformed DSN without libpq's own message, which quotes it, password and all."""
    try:
        conninfo_to_dict(dsn)
    except (psycopg.ProgrammingError, UnicodeError):
        raise InvalidInput(
            f"the {name} is neither a URL (postgresql://user@host/database) nor key=value pairs"
        ) from None
    return dsn


def connect(dsn: str) -> psycopg.Connection[Any]:
    """Open a connection outside any pool."""
    try:
        connection = psycopg.connect(dsn, **_CONNECT)
    except psycopg.Error as error:
        raise Unavailable(f"cannot connect to PostgreSQL: {error}") from None
    forks.ours.add(connection)
    return connection


async def connect_async(dsn: str) -> psycopg.AsyncConnection[Any]:
    """`connect`, for asyncio."""
    try:
        connection = await psycopg.AsyncConnection.connect(dsn, **_CONNECT)
    except psycopg.Error as error:
        raise Unavailable(f"cannot connect to PostgreSQL: {error}") from None
    forks.ours.add(connection)
    return connection


def is_idle(connection: psycopg.BaseConnection[Any]) -> bool:
    """Whether no transaction is open."""
    return connection.pgconn.transaction_status == TransactionStatus.IDLE


def _adopt(connection: psycopg.BaseConnection[Any], backend: Any) -> None:
    forks.ours.add(connection)
    # A pooler answers with a process id of its own, and may not keep prepared statements.
    if backend == (connection.pgconn.backend_pid,):
        connection.prepare_threshold = 0


def _configure(connection: psycopg.Connection[Any]) -> None:
    _adopt(connection, connection.execute(_BACKEND_PID).fetchone())


async def _configure_async(connection: psycopg.AsyncConnection[Any]) -> None:
    _adopt(connection, await (await connection.execute(_BACKEND_PID)).fetchone())


def _try_again(pool: ConnectionPool[Any]) -> None:
    if pool.get_stats()["requests_waiting"]:
        pool.check()


async def _try_again_async(pool: AsyncConnectionPool[Any]) -> None:
    if pool.get_stats()["requests_waiting"]:
        await pool.check()


def _can_be_spare(pool: "_Pool | _AsyncPool", connection: psycopg.BaseConnection[Any]) -> bool:
    if pool.spare or pool.closed or not is_idle(connection):
        return False
    return not pool.get_stats()["requests_waiting"]


class _Pool(ConnectionPool[psycopg.Connection[Any]]):
    """Lends the connection that was last returned, if it can.

    psycopg_pool lends the one that has rested longest, whose backend is the slowest to answer.
    """

    def __init__(self, dsn: str) -> None:
        super().__init__(dsn, configure=_configure, reconnect_failed=_try_again, **_POOL)
        self.spare: list[psycopg.Connection[Any]] = []

    def getconn(self, timeout: float | None = None) -> psycopg.Connection[Any]:
        try:
            return self.spare.pop()
        except IndexError:
            pass
        return super().getconn(timeout)

    def putconn(self, conn: psycopg.Connection[Any]) -> None:
        if _can_be_spare(self, conn):
            self.spare.append(conn)
        else:
            super().putconn(conn)

    def close(self, timeout: float = 5.0) -> None:
        super().close(timeout)
        while self.spare:
            self.spare.pop().close()

    def __del__(self) -> None:
        """Do nothing: in a child, stopping the parent's threads could wait on their locks."""


class _AsyncPool(AsyncConnectionPool[psycopg.AsyncConnection[Any]]):
    """`_Pool`, for asyncio."""

    def __init__(self, dsn: str) -> None:
        super().__init__(
            dsn, configure=_configure_async, reconnect_failed=_try_again_async, **_POOL
        )
        self.spare: list[psycopg.AsyncConnection[Any]] = []

    async def getconn(self, timeout: float | None = None) -> psycopg.AsyncConnection[Any]:
        return self.spare.pop() if self.spare else await super().getconn(timeout)

    async def putconn(self, conn: psycopg.AsyncConnection[Any]) -> None:
        if _can_be_spare(self, conn):
            self.spare.append(conn)
        else:
            await super().putconn(conn)

    async def close(self, timeout: float = 5.0) -> None:
        while self.spare:
            await super().putconn(self.spare.pop())
        await super().close(timeout)


def _close_in_this_process(pools: dict[int, _Pool]) -> None:
    if pool := pools.pop(os.getpid(), None):
        pool.close()


class Pools:
    """One DSN's pools, one for each process."""

    def __init__(self, dsn: str) -> None:
        self.dsn = checked_dsn(dsn)
        self._by_process: dict[int, _Pool] = {}
        self.close = weakref.finalize(self, _close_in_this_process, self._by_process)

    def current(self) -> ConnectionPool[Any]:
        """Return this process's pool, which its first borrower opens."""
        return self._by_process.get(os.getpid()) or self._add()

    def _add(self) -> _Pool:
        if not self.close.alive:
            raise PoolClosed("the store is closed")
        return self._by_process.setdefault(os.getpid(), _Pool(self.dsn))


_Place = tuple[int, asyncio.AbstractEventLoop]


class AsyncPools:
    """One DSN's pools, one for each event loop, and closed with it."""

    def __init__(self, dsn: str) -> None:
        self.dsn = checked_dsn(dsn)
        self._closed = False
        self._pools: dict[_Place, tuple[_AsyncPool, AsyncGenerator[None, None]]] = {}

    async def current(self) -> AsyncConnectionPool[Any]:
        """Return the running loop's pool, which its first borrower opens."""
        here = (os.getpid(), asyncio.get_running_loop())
        if here not in self._pools:
            await self._add(here)
        return self._pools[here][0]

    async def _add(self, here: _Place) -> None:
        if self._closed:
            raise PoolClosed("the store is closed")
        for place in list(self._pools):
            if place[1].is_closed():
                self._pools.pop(place, None)
        pool = _AsyncPool(self.dsn)
        closer = self._close_with_loop(here, pool)
        self._pools[here] = (pool, closer)
        await anext(closer)

    async def _close_with_loop(self, place: _Place, pool: _AsyncPool) -> AsyncGenerator[None, None]:
        # Closing its open generators is the one hook that asyncio runs as a loop shuts down.
        try:
            yield
        finally:
            self._pools.pop(place, None)
            if place[0] == os.getpid():
                # By then the loop may have cancelled the pool's workers, which close() waits for.
                with suppress(asyncio.CancelledError):
                    await pool.close()

    async def close(self) -> None:
        """Close the running loop's pool, and open no more."""
        self._closed = True
        if opened := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            pool, closer = opened
            await pool.close()
            await closer.aclose()
