"""Everything that a store can be made from, behind one awaitable face."""

import inspect
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

COMMITTING = ["dsn", "pool", "async dsn", "async pool"]
JOINING = [
    "psycopg",
    "sqlalchemy connection",
    "sqlalchemy session",
    "async psycopg",
    "async sqlalchemy connection",
    "async sqlalchemy session",
    "async sqlalchemy connection on asyncpg",
    "async sqlalchemy session on asyncpg",
    "sqlalchemy scoped session",
    "async sqlalchemy scoped session",
]
AUTOCOMMIT = [f"{kind} in autocommit" for kind in JOINING if "scoped" not in kind]
every_source = pytest.mark.parametrize("kind", COMMITTING + JOINING)


async def done(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


def url(dsn, driver):
    parts = conninfo_to_dict(dsn)
    return sa.URL.create(
        f"postgresql+{driver}",
        username=parts.pop("user"),
        password=parts.pop("password", None),
        database=parts.pop("dbname"),
        query=parts,
    )


def psycopg_options(kind):
    return {"row_factory": dict_row, "autocommit": "autocommit" in kind}


def engine_options(kind):
    level = "AUTOCOMMIT" if "autocommit" in kind else "READ COMMITTED"
    return {"poolclass": sa.NullPool, "isolation_level": level}


def open_source(stack, kind, dsn):
    if kind == "dsn":
        return dsn
    if kind == "pool":
        return stack.enter_context(ConnectionPool(dsn, min_size=1, max_size=2, open=False))
    if kind.startswith("psycopg"):
        return stack.enter_context(psycopg.connect(dsn, **psycopg_options(kind)))
    engine = sa.create_engine(url(dsn, "psycopg"), **engine_options(kind))
    if "scoped" in kind:
        source = scoped_session(sessionmaker(engine))
        stack.callback(source.remove)
        return source
    return stack.enter_context(Session(engine) if "session" in kind else engine.connect())


async def open_async_source(stack, kind, dsn):
    if kind == "async dsn":
        return dsn
    if kind == "async pool":
        source = AsyncConnectionPool(dsn, min_size=1, max_size=2, open=False)
    elif kind.startswith("async psycopg"):
        source = await psycopg.AsyncConnection.connect(dsn, **psycopg_options(kind))
    else:
        driver = "asyncpg" if "asyncpg" in kind else "psycopg"
        engine = create_async_engine(url(dsn, driver), **engine_options(kind))
        if "scoped" in kind:
            source = async_scoped_session(async_sessionmaker(engine), lambda: "one scope")
            stack.push_async_callback(source.remove)
            return source
        source = AsyncSession(engine) if "session" in kind else engine.connect()
    return await stack.enter_async_context(source)


@asynccontextmanager
async def transaction(store):
    async with AsyncExitStack() as stack:
        block = store.transaction()
        enter = stack.enter_async_context if hasattr(block, "__aenter__") else stack.enter_context
        yield await done(enter(block))


@dataclass
class Caller:
    """An application with a store, whose every call is awaited, blocking or not."""

    kind: str
    source: object
    store: object

    def __getattr__(self, method):
        return lambda *args, **kwargs: done(getattr(self.store, method)(*args, **kwargs))

    async def execute(self, statement):
        await done(
            self.source.execute(sa.text(statement) if "sqlalchemy" in self.kind else statement)
        )

    async def end(self, how):
        if self.kind in JOINING:
            await done(getattr(self.source, how)())
