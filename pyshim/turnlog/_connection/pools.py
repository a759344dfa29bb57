"""Lends connections: from the caller's pool, or from a DSN's, one for each process and loop."""

import asyncio
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from turnlog._connection import forks
from turnlog._connection.modes import ASYNCIO, BLOCKING, Connection, Mode, done, finish
from turnlog._connection.nudges import Nudges, is_direct
from turnlog._shared.dsn import checked_dsn
from turnlog._shared.lanes import CONNECTING, InLane
from turnlog.errors import Unavailable

Values: TypeAlias = list[str | None]

_CONNECT = {"autocommit": True, "client_encoding": "UTF8", "prepare_threshold": None}
_POOL = {
    "kwargs": _CONNECT,
    "min_size": 1,
    "max_size": 10,
    "timeout": 15,
    "reconnect_timeout": 1,  # then start over, or the pauses would grow with the outage
    "open": False,
}


def is_idle(connection: Connection) -> bool:
    """Whether no transaction is open."""
    return connection.pgconn.transaction_status == TransactionStatus.IDLE


async def execute(connection: Connection, mode: Mode, sql: str, values: Values) -> list[bytes]:
    """The one column of a result, in UTF-8. By way of `str`, JSON takes twice as long to read."""
    cursor = mode.cursor(connection, row_factory=tuple_row)
    if (sending := cursor.execute(sql, values)) is not cursor:  # `done`, without its cost
        await sending
    if cursor.pgresult is None:  # in a pipeline, only fetching waits for it
        await done(cursor.fetchone())
    result = cursor.pgresult
    rows: list[bytes] = [result.get_value(number, 0) for number in range(result.ntuples)]
    if connection.pgconn.parameter_status(b"client_encoding") in (b"UTF8", b"SQL_ASCII"):
        return rows
    encoding = connection.info.encoding
    return [row.decode(encoding).encode() for row in rows]


def _was_dropped(connection: Connection) -> bool:
    """Without a round trip: a server that has gone left its last words, then the end of file."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return True
    return False


async def close_if_read_only(connection: Connection, error: BaseException | None) -> None:
    """After a failover, only a new connection reaches the new primary."""
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        await done(connection.close())


class Lender:
    """Lends a pool's connections, but none that the server has dropped."""

    def __init__(self, pool: Any, mode: Mode) -> None:
        self.pool, self.mode = pool, mode
        self.nudges = Nudges(self)

    async def connect(self) -> Connection:
        """Open a connection as the pool would, but outside it."""
        dsn, options = [
            await done(setting() if callable(setting) else setting)
            for setting in (self.pool.conninfo, self.pool.kwargs)
        ]
        options = (options or {}) | _CONNECT | {"row_factory": tuple_row}
        try:
            connection: Connection = await done(self.pool.connection_class.connect(dsn, **options))
        except psycopg.Error as error:
            raise Unavailable(f"cannot connect to PostgreSQL: {error}") from None
        forks.ours.add(connection)
        return connection

    async def commit(self, sql: str, values: Values) -> list[bytes]:
        """Run one statement as a transaction."""
        connection = await self.borrow()
        transactional = not connection.autocommit
        try:
            if transactional:
                await done(connection.set_autocommit(True))
            return await execute(connection, self.mode, sql, values)
        except Exception as error:
            await close_if_read_only(connection, error)
            raise
        finally:
            if transactional and is_idle(connection):
                await done(connection.set_autocommit(False))
            await self.give_back(connection)

    async def borrow(self) -> Connection:
        connection: Connection
        try:
            while _was_dropped(connection := await done(self.pool.getconn())):
                await self._discard(connection)
        except PoolTimeout:
            message = f"the pool had no free connection within {self.pool.timeout:g} seconds"
            raise Unavailable(message) from None
        return connection

    async def give_back(self, connection: Connection) -> None:
        await done(self.pool.putconn(connection))

    async def _discard(self, connection: Connection) -> None:
        await done(connection.close())
        await self.give_back(connection)


async def _configure(connection: Any) -> None:
    forks.ours.add(connection)
    if await is_direct(connection):  # a pooler may not keep prepared statements
        connection.prepare_threshold = 0


async def _try_again(pool: Any) -> None:
    if pool.get_stats()["requests_waiting"]:
        await done(pool.check())


class _ForkSafePool(ConnectionPool[Any]):
    def __del__(self) -> None:
        """Do nothing: in a child, stopping the parent's threads could wait on their locks."""


class _OwnLender(Lender):
    """Opens its pool for the first borrower, and lends the connection that was last returned.

    psycopg_pool lends the one that has rested longest, whose backend is the slowest to answer.
    """

    def __init__(self, dsn: str, mode: Mode, pool_class: Any) -> None:
        configure, try_again = mode.callback(_configure), mode.callback(_try_again)
        pool = pool_class(dsn, configure=configure, reconnect_failed=try_again, **_POOL)
        super().__init__(pool, mode)
        self._spare: list[Connection] = []
        self._waiting: set[object] = set()

    async def borrow(self) -> Connection:
        try:
            spare = self._spare.pop()
        except IndexError:  # asking first would race with other threads
            return await self._borrow_from_pool()
        if not _was_dropped(spare):
            return spare
        await self._discard(spare)
        return await self._borrow_from_pool()

    async def _borrow_from_pool(self) -> Connection:
        pool = self.pool
        if pool.closed:
            async with InLane(pool, CONNECTING, self.mode.lock):
                if pool.closed:
                    await self._probe()
                    await done(pool.open())
        self._waiting.add(borrower := object())
        try:
            return await super().borrow()
        except Unavailable:
            if pool.get_stats()["pool_size"] < pool.max_size:  # so it lacked a server, not room
                async with InLane(pool, CONNECTING, self.mode.lock):
                    await self._probe()
            raise
        finally:
            self._waiting.remove(borrower)

    async def _probe(self) -> None:
        """The pool retries in silence, so only a connection outside it tells what is wrong."""
        await done((await self.connect()).close())

    async def give_back(self, connection: Connection) -> None:
        if not (self._spare or self._waiting or self.pool.closed) and is_idle(connection):
            self._spare.append(connection)
        else:
            await super().give_back(connection)

    async def close(self) -> None:
        try:
            await self.nudges.close()
        finally:
            await self._close_connections()

    async def _close_connections(self) -> None:
        try:
            await done(self.pool.close())
        finally:
            while self._spare:
                await done(self._spare.pop().close())


class Pools(ABC):
    """Where a store's connections come from."""

    @abstractmethod
    def current(self) -> Lender:
        """Return the lender that this process and event loop may use."""

    async def close(self) -> None:  # noqa: B027
        """Close the pool here, if turnlog opened it, and open no more."""


_callers_lenders: weakref.WeakValueDictionary[int, Lender] = weakref.WeakValueDictionary()


class CallersPool(Pools):
    """The caller's own, which stays open. All the stores on it share its nudges."""

    def __init__(self, pool: Any, mode: Mode) -> None:
        self._lender = _callers_lenders.get(id(pool)) or Lender(pool, mode)
        _callers_lenders[id(pool)] = self._lender
        self.current()

    async def close(self) -> None:
        if not self._lender.pool.closed:
            await self._lender.nudges.flush()

    def current(self) -> Lender:
        if not self._lender.pool.closed:  # each child may open a pool that its parent only made
            forks.refuse_inherited(self._lender.pool)
        return self._lender


def _close_in_this_process(lenders: dict[int, _OwnLender]) -> None:
    if lender := lenders.pop(os.getpid(), None):
        finish(lender.close())


class ProcessPools(Pools):
    """One for each process, closed at its exit or when the store is collected."""

    def __init__(self, dsn: str) -> None:
        self._dsn = checked_dsn(dsn)
        self._lenders: dict[int, _OwnLender] = {}
        self._closer = weakref.finalize(self, _close_in_this_process, self._lenders)

    def current(self) -> Lender:
        return self._lenders.get(os.getpid()) or self._add()

    def _add(self) -> Lender:
        if not self._closer.alive:
            raise PoolClosed("the store is closed")
        return self._lenders.setdefault(os.getpid(), _OwnLender(self._dsn, BLOCKING, _ForkSafePool))

    async def close(self) -> None:
        self._closer()


_Place = tuple[int, asyncio.AbstractEventLoop]


class LoopPools(Pools):
    """One for each event loop, and closed with it."""

    def __init__(self, dsn: str) -> None:
        self._dsn = checked_dsn(dsn)
        self._closed = False
        self._lenders: dict[_Place, tuple[_OwnLender, AsyncGenerator[None, None]]] = {}

    def current(self) -> Lender:
        here = (os.getpid(), asyncio.get_running_loop())
        if here not in self._lenders:
            self._add(here)
        return self._lenders[here][0]

    def _add(self, here: _Place) -> None:
        if self._closed:
            raise PoolClosed("the store is closed")
        for place in list(self._lenders):
            if place[1].is_closed():
                self._lenders.pop(place, None)
        lender = _OwnLender(self._dsn, ASYNCIO, ASYNCIO.pool)
        closer = self._close_with_loop(here, lender)
        self._lenders[here] = (lender, closer)
        finish(closer.asend(None))

    async def _close_with_loop(self, place: _Place, lender: _OwnLender) -> AsyncGenerator[None]:
        # Closing its open generators is the one hook that asyncio runs as a loop shuts down.
        try:
            yield
        finally:
            self._lenders.pop(place, None)
            if place[0] == os.getpid():
                # By then the loop may have cancelled the pool's workers, which close() waits for.
                with suppress(asyncio.CancelledError):
                    await lender.close()

    async def close(self) -> None:
        self._closed = True
        if opened := self._lenders.pop((os.getpid(), asyncio.get_running_loop()), None):
            lender, closer = opened
            await lender.close()
            await closer.aclose()
