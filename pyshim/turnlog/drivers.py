"""Runs a statement on what a `Store` was given. `async_drivers` is its twin for asyncio."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg.rows import scalar_row
from psycopg_pool import ConnectionPool, PoolTimeout

from turnlog import forks
from turnlog.errors import InvalidInput, Unavailable
from turnlog.lanes import CONNECTING, InLane
from turnlog.pools import Pools, connect, is_idle

if TYPE_CHECKING:
    import sqlalchemy
    import sqlalchemy.orm

Source: TypeAlias = (
    "str | psycopg.Connection[Any] | ConnectionPool[Any]"
    " | sqlalchemy.Connection | sqlalchemy.orm.Session | sqlalchemy.orm.scoped_session[Any]"
)
Values: TypeAlias = list[str | None]


def was_dropped(connection: psycopg.BaseConnection[Any]) -> bool:
    """Without a round trip: a server that has gone left its last words, then the end of file."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return True
    return False


def has_room(pool: Any) -> bool:
    """Whether a pool is short of its size, so that it lent nothing for want of a server."""
    return bool(pool.get_stats()["pool_size"] < pool.max_size)


def exhausted(seconds: float) -> Unavailable:
    """The error for a pool that lent nothing."""
    return Unavailable(f"the pool had no free connection within {seconds:g} seconds")


def ended() -> InvalidInput:
    """The error for a store that is used after its `transaction()` block."""
    return InvalidInput("this store's transaction has ended: use the store that began it")


def psycopg_rows(cursor: psycopg.RawCursor[Any] | psycopg.AsyncRawCursor[Any]) -> list[bytes]:
    """The one column of a result, in UTF-8. By way of `str`, JSON takes twice as long to read."""
    result: Any = cursor.pgresult
    rows = [result.get_value(number, 0) for number in range(result.ntuples)]
    connection = cursor.connection
    if connection.pgconn.parameter_status(b"client_encoding") in (b"UTF8", b"SQL_ASCII"):
        return rows
    encoding = connection.info.encoding
    return [row.decode(encoding).encode() for row in rows]


@cache
def _sqlalchemy_text(sql: str) -> sqlalchemy.TextClause:
    from sqlalchemy import text

    return text(sql)


def sqlalchemy_query(sql: str, values: Values) -> tuple[Any, dict[str, str | None]]:
    """The arguments of SQLAlchemy's `scalars`."""
    return _sqlalchemy_text(sql), {f"p{number}": value for number, value in enumerate(values, 1)}


def sqlalchemy_transaction(source: Any, raw: sqlalchemy.PoolProxiedConnection) -> Any:
    """A savepoint in the caller's transaction. Under AUTOCOMMIT only the driver can begin one."""
    if not getattr(raw.dbapi_connection, "autocommit", False):
        return source.begin_nested()
    if begin := getattr(raw.driver_connection, "transaction", None):
        return begin()
    raise InvalidInput("on an AUTOCOMMIT connection, transaction() needs psycopg 3 or asyncpg")


def _execute(connection: psycopg.Connection[Any], sql: str, values: Values) -> list[bytes]:
    cursor = psycopg.RawCursor(connection, row_factory=scalar_row).execute(sql, values)
    if cursor.pgresult is None:  # in a pipeline, only fetching waits for it
        cursor.fetchone()
    return psycopg_rows(cursor)


class BaseDriver:
    """What a store asks of its driver, blocking or not."""

    marker = "$"
    """What a parameter's number follows in the SQL."""
    dsn: str | None = None
    reconnects = False
    revision_checked = False


class Driver(BaseDriver, ABC):
    """One kind of source."""

    @abstractmethod
    def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        """Run a statement, which takes the lock of the task `locks`, and return its column."""

    @abstractmethod
    def begin(self, stack: ExitStack) -> Driver:
        """Return a driver whose statements are atomic together, until `stack` unwinds."""

    @contextmanager
    def transaction(self) -> Iterator[Driver]:
        """Yield a driver inside a transaction, or inside a savepoint if the caller commits."""
        process = os.getpid()
        with ExitStack() as stack:
            try:
                inside = self.begin(stack)
                inside.revision_checked = self.revision_checked
                yield inside
            finally:
                if os.getpid() != process:
                    forks.inherited.append(stack.pop_all())

    def close(self) -> None:
        """Close what the driver opened itself."""


class _OnConnection(Driver):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        forks.refuse_inherited(connection)
        self._connection = connection

    def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        forks.refuse_inherited(self._connection)
        return _execute(self._connection, sql, values)

    def begin(self, stack: ExitStack) -> Driver:
        connection = self._connection
        forks.refuse_inherited(connection)
        if is_idle(connection) and not connection.autocommit:
            connection.execute("SELECT")  # or transaction() would be the outermost, and commit
        stack.enter_context(connection.transaction())
        return self


class _OnSQLAlchemy(Driver):
    marker = ":p"

    def __init__(self, source: Any) -> None:
        self._source = source

    def _raw(self) -> sqlalchemy.PoolProxiedConnection:
        source = self._source
        connection = source.connection() if hasattr(source, "get_bind") else source
        raw: sqlalchemy.PoolProxiedConnection = connection.connection
        forks.refuse_inherited("turnlog.process", raw.info)
        return raw

    def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        self._raw()
        return [row.encode() for row in self._source.scalars(*sqlalchemy_query(sql, values)).all()]

    def begin(self, stack: ExitStack) -> Driver:
        stack.enter_context(sqlalchemy_transaction(self._source, self._raw()))
        return self


class _Pooled(Driver):
    """Commits each statement, on a connection borrowed for it."""

    reconnects = True

    @abstractmethod
    def pool(self) -> ConnectionPool[Any]:
        """Return the pool that this process may use."""

    def borrow(self, pool: ConnectionPool[Any]) -> psycopg.Connection[Any]:
        connection: psycopg.Connection[Any]
        try:
            while was_dropped(connection := pool.getconn()):
                connection.close()
                pool.putconn(connection)
        except PoolTimeout:
            raise exhausted(pool.timeout) from None
        return connection

    def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        pool = self.pool()
        with InLane(pool, locks):
            connection = self.borrow(pool)
            transactional = not connection.autocommit
            try:
                if transactional:
                    connection.autocommit = True
                return _execute(connection, sql, values)
            finally:
                if transactional and is_idle(connection):
                    connection.autocommit = False
                pool.putconn(connection)

    def begin(self, stack: ExitStack) -> Driver:
        return stack.enter_context(_PooledTransaction(self))


class _OnPool(_Pooled):
    def __init__(self, pool: ConnectionPool[Any]) -> None:
        self._pool = pool
        self.pool()

    def pool(self) -> ConnectionPool[Any]:
        if not self._pool.closed:  # each child may open a pool that its parent only made
            forks.refuse_inherited(self._pool)
        return self._pool


class _OnDsn(_Pooled):
    def __init__(self, dsn: str) -> None:
        self._pools = Pools(dsn)
        self.dsn = dsn

    def pool(self) -> ConnectionPool[Any]:
        return self._pools.current()

    def borrow(self, pool: ConnectionPool[Any]) -> psycopg.Connection[Any]:
        if pool.closed:
            self._open(pool)
        try:
            return super().borrow(pool)
        except Unavailable:
            if has_room(pool):
                with InLane(pool, CONNECTING):
                    self._probe()
            raise

    def _open(self, pool: ConnectionPool[Any]) -> None:
        with InLane(pool, CONNECTING):
            if pool.closed:
                self._probe()
                pool.open()

    def _probe(self) -> None:
        """The pool retries in silence, so only a connection outside it tells what is wrong."""
        connect(self._pools.dsn).close()

    def close(self) -> None:
        self._pools.close()


class _PooledTransaction(Driver, AbstractContextManager[Driver]):
    """Borrows at its first statement, so that it too waits in the task's lane empty-handed."""

    def __init__(self, lender: _Pooled) -> None:
        forks.refuse_inherited(self)
        self._lender = lender
        self._stack: ExitStack | None = ExitStack()
        self._begun: Driver | None = None
        self._one_at_a_time = threading.Lock()

    def _driver(self) -> Driver:
        if self._stack is None:
            raise ended()
        if self._begun is None:
            pool = self._lender.pool()
            connection = self._lender.borrow(pool)
            self._stack.callback(pool.putconn, connection)
            self._stack.enter_context(connection.transaction())
            self._begun = _OnConnection(connection)
        return self._begun

    def fetch(self, sql: str, values: Values, locks: str | None) -> list[bytes]:
        forks.refuse_inherited(self)
        with self._one_at_a_time, InLane(self._lender.pool(), None if self._begun else locks):
            return self._driver().fetch(sql, values, locks)

    def begin(self, stack: ExitStack) -> Driver:
        forks.refuse_inherited(self)
        with self._one_at_a_time:
            self._driver().begin(stack)
        return self

    def __exit__(self, *outcome: Any) -> bool | None:
        stack, self._stack = self._stack, None
        return stack.__exit__(*outcome) if stack else None


def driver_for(source: Source) -> Driver:
    """Choose by what the source is."""
    if isinstance(source, str):
        return _OnDsn(source)
    if isinstance(source, ConnectionPool):
        return _OnPool(source)
    if isinstance(source, psycopg.Connection):
        return _OnConnection(source)
    if hasattr(source, "scalars") and not hasattr(source, "stream_scalars"):
        return _OnSQLAlchemy(source)
    raise TypeError(
        f"Store takes a DSN, a connection, a pool or a session, not {type(source).__name__}"
    )
