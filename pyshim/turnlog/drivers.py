"""Runs a statement on what the caller has: a DSN, a psycopg connection or pool, or SQLAlchemy's."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import scalar_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from turnlog.errors import InvalidInput, Unavailable

if TYPE_CHECKING:
    import sqlalchemy
    import sqlalchemy.ext.asyncio
    import sqlalchemy.orm

Source: TypeAlias = (
    "str | psycopg.Connection[Any] | ConnectionPool[Any]"
    " | sqlalchemy.Connection | sqlalchemy.orm.Session"
)
AsyncSource: TypeAlias = (
    "str | psycopg.AsyncConnection[Any] | AsyncConnectionPool[Any]"
    " | sqlalchemy.ext.asyncio.AsyncConnection | sqlalchemy.ext.asyncio.AsyncSession"
)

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


def _prepare_if_direct(connection: psycopg.BaseConnection[Any], backend: Any) -> None:
    # A pooler answers with a process id of its own, and may not keep prepared statements.
    if backend == (connection.info.backend_pid,):
        connection.prepare_threshold = 0


def _was_dropped(connection: psycopg.BaseConnection[Any]) -> bool:
    # Without a round trip: a server that has gone left its last words, and then the end of file.
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        return True
    return False


def _is_idle(connection: psycopg.BaseConnection[Any]) -> bool:
    return connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


def _begin(source: Any) -> Any:
    if isinstance(source, psycopg.BaseConnection):
        return source.transaction()  # type: ignore[attr-defined]
    return source.begin_nested() if source.in_transaction() else source.begin()


def _unavailable(error: Exception) -> Unavailable:
    return Unavailable(f"cannot connect to PostgreSQL: {error}")


def _rows(cursor: psycopg.RawCursor[Any] | psycopg.AsyncRawCursor[Any]) -> list[bytes]:
    """The one column of a result, in UTF-8. By way of `str`, JSON takes twice as long to read."""
    result: Any = cursor.pgresult
    rows = [result.get_value(number, 0) for number in range(result.ntuples)]
    encoding = cursor.connection.info.encoding
    if encoding in ("utf-8", "ascii"):  # SQL_ASCII converts nothing
        return rows
    return [row.decode(encoding).encode() for row in rows]


def _sqlalchemy_rows(result: sqlalchemy.ScalarResult[str]) -> list[bytes]:
    return [row.encode() for row in result.all()]


@cache
def _sqlalchemy_text(sql: str) -> sqlalchemy.TextClause:
    from sqlalchemy import text

    return text(sql)


def _sqlalchemy_query(sql: str, values: list[str | None]) -> tuple[Any, dict[str, str | None]]:
    return _sqlalchemy_text(sql), {f"p{number}": value for number, value in enumerate(values, 1)}


class Driver:
    """A connection or session joins its transaction. A pool's connection commits each statement."""

    def __init__(self, source: Source, revision_checked: bool = False) -> None:
        self.dsn = checked_dsn(source) if isinstance(source, str) else None
        self.revision_checked = revision_checked
        self.marker = "$"
        if isinstance(source, str):
            source = ConnectionPool(source, configure=self._configure, **_POOL)
            weakref.finalize(self, source.close)
        self._source: Any = source
        self.fetch: Callable[[str, list[str | None]], list[bytes]]
        if isinstance(source, ConnectionPool):
            self.fetch = self._from_pool
        elif isinstance(source, psycopg.Connection):
            self.fetch = lambda sql, values: self._from_connection(source, sql, values)
        elif hasattr(source, "scalars") and not hasattr(source, "stream_scalars"):
            self.marker = ":p"
            self.fetch = lambda sql, values: _sqlalchemy_rows(
                self._source.scalars(*_sqlalchemy_query(sql, values))
            )
        else:
            raise TypeError(
                f"Store takes a DSN, a connection, a pool or a session, not {type(source).__name__}"
            )

    @staticmethod
    def _configure(connection: psycopg.Connection[Any]) -> None:
        _prepare_if_direct(connection, connection.execute(_BACKEND_PID).fetchone())

    @staticmethod
    def _from_connection(
        connection: psycopg.Connection[Any], sql: str, values: list[str | None]
    ) -> list[bytes]:
        cursor = psycopg.RawCursor(connection, row_factory=scalar_row).execute(sql, values)
        if cursor.pgresult is None:  # in a pipeline, only fetching waits for it
            cursor.fetchone()
        return _rows(cursor)

    def connect(self) -> psycopg.Connection[Any]:
        """Open a connection outside the pool."""
        if self.dsn is None:
            raise ValueError("listen=True needs a store that was made from a DSN")
        try:
            return psycopg.connect(self.dsn, **_CONNECT)
        except psycopg.Error as error:
            raise _unavailable(error) from None

    def _borrow(self) -> psycopg.Connection[Any]:
        pool: ConnectionPool[psycopg.Connection[Any]] = self._source
        if self.dsn is not None and pool.closed:
            self.connect().close()  # the pool would retry in silence until its timeout
            pool.open()
        try:
            while _was_dropped(connection := pool.getconn()):
                connection.close()
                pool.putconn(connection)
        except PoolTimeout as error:
            raise _unavailable(error) from None
        return connection

    def _from_pool(self, sql: str, values: list[str | None]) -> list[bytes]:
        connection = self._borrow()
        transactional = not connection.autocommit
        try:
            if transactional:
                connection.autocommit = True
            return self._from_connection(connection, sql, values)
        finally:
            if transactional and _is_idle(connection):
                connection.autocommit = False
            self._source.putconn(connection)

    @contextmanager
    def transaction(self) -> Iterator[Driver]:
        """Yield a driver inside a transaction, or inside a savepoint if one is open."""
        with ExitStack() as stack:
            source = self._source
            if isinstance(source, ConnectionPool):
                source = self._borrow()
                stack.callback(self._source.putconn, source)
            stack.enter_context(_begin(source))
            yield Driver(source, self.revision_checked)

    def close(self) -> None:
        """Close the pool, if it is this driver's own."""
        if self.dsn is not None:
            self._source.close()


class AsyncDriver:
    """`Driver`, for asyncio."""

    def __init__(self, source: AsyncSource, revision_checked: bool = False) -> None:
        self.dsn = checked_dsn(source) if isinstance(source, str) else None
        self.revision_checked = revision_checked
        self.marker = "$"
        if isinstance(source, str):
            source = AsyncConnectionPool(source, configure=self._configure, **_POOL)
        self._source: Any = source
        self.fetch: Callable[[str, list[str | None]], Awaitable[list[bytes]]]
        if isinstance(source, AsyncConnectionPool):
            self.fetch = self._from_pool
        elif isinstance(source, psycopg.AsyncConnection):
            self.fetch = lambda sql, values: self._from_connection(source, sql, values)
        elif hasattr(source, "stream_scalars"):
            self.marker = ":p"
            self.fetch = self._from_sqlalchemy
        else:
            raise TypeError(
                f"AsyncStore takes a DSN or an async connection, pool or session: {type(source)}"
            )

    @staticmethod
    async def _configure(connection: psycopg.AsyncConnection[Any]) -> None:
        _prepare_if_direct(connection, await (await connection.execute(_BACKEND_PID)).fetchone())

    @staticmethod
    async def _from_connection(
        connection: psycopg.AsyncConnection[Any], sql: str, values: list[str | None]
    ) -> list[bytes]:
        cursor = psycopg.AsyncRawCursor(connection, row_factory=scalar_row)
        if (await cursor.execute(sql, values)).pgresult is None:
            await cursor.fetchone()
        return _rows(cursor)

    async def _from_sqlalchemy(self, sql: str, values: list[str | None]) -> list[bytes]:
        return _sqlalchemy_rows(await self._source.scalars(*_sqlalchemy_query(sql, values)))

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """Open a connection outside the pool."""
        if self.dsn is None:
            raise ValueError("listen=True needs a store that was made from a DSN")
        try:
            return await psycopg.AsyncConnection.connect(self.dsn, **_CONNECT)
        except psycopg.Error as error:
            raise _unavailable(error) from None

    async def _borrow(self) -> psycopg.AsyncConnection[Any]:
        pool: AsyncConnectionPool[psycopg.AsyncConnection[Any]] = self._source
        if self.dsn is not None and pool.closed:
            await (await self.connect()).close()
            await pool.open()
        try:
            while _was_dropped(connection := await pool.getconn()):
                await connection.close()
                await pool.putconn(connection)
        except PoolTimeout as error:
            raise _unavailable(error) from None
        return connection

    async def _from_pool(self, sql: str, values: list[str | None]) -> list[bytes]:
        connection = await self._borrow()
        transactional = not connection.autocommit
        try:
            if transactional:
                await connection.set_autocommit(True)
            return await self._from_connection(connection, sql, values)
        finally:
            if transactional and _is_idle(connection):
                await connection.set_autocommit(False)
            await self._source.putconn(connection)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncDriver]:
        """Yield a driver inside a transaction, or inside a savepoint if one is open."""
        async with AsyncExitStack() as stack:
            source = self._source
            if isinstance(source, AsyncConnectionPool):
                source = await self._borrow()
                stack.push_async_callback(self._source.putconn, source)
            await stack.enter_async_context(_begin(source))
            yield AsyncDriver(source, self.revision_checked)

    async def close(self) -> None:
        """Close the pool, if it is this driver's own."""
        if self.dsn is not None:
            await self._source.close()
