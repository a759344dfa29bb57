"""The programs that `test_forks` runs: `python -m tests.shim.forking DSN NAME [READER]`."""

import asyncio
import gc
import os
import signal
import sys
from contextlib import AsyncExitStack, ExitStack

import psycopg
import pytest
import sqlalchemy as sa
from psycopg_pool import ConnectionPool
from sqlalchemy.orm import scoped_session, sessionmaker

from tests.shim.sources import done, open_async_source, open_source, url
from tests.support.talk import user
from turnlog import AsyncStore, InvalidInput, Store

TENANTS = ["parent", "closes", "forgets", "exits", "grandchild"]


def fork(job, leave=sys.exit):
    if child := os.fork():
        return child
    signal.alarm(30)
    job()
    leave(0)


def join(*children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)


def backends(dsn):
    query = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
               AND application_name = 'before the fork'"""
    with psycopg.connect(dsn, application_name="observer") as connection:
        return set(connection.execute(query))


class Reader:
    """Reads a tenant's one message. Its event loop stays open, and so do its connections."""

    def __init__(self, dsn, kind):
        self.dsn, self.kind, self.loops = dsn, kind, {}
        self.store = (Store if kind == "store" else AsyncStore)(dsn)
        if kind == "session":
            from turnlog.agents import TurnlogSession

            self.sessions = {name: TurnlogSession(name, dsn, tenant=name) for name in TENANTS}

    def run(self, call):
        if os.getpid() not in self.loops:
            self.loops[os.getpid()] = asyncio.Runner()
        return self.loops[os.getpid()].run(done(call))

    def read(self, tenant):
        for _ in range(100):
            if self.kind == "session":
                items = self.run(self.sessions[tenant].get_items())
            else:
                items = self.run(self.store.for_tenant(tenant).context(tenant))["input"]
            assert items == [user(tenant)]


def read_apart(dsn, kind):
    reader = Reader(dsn, kind)
    os.environ["PGAPPNAME"] = "before the fork"
    reader.read("parent")
    del os.environ["PGAPPNAME"]
    before = backends(dsn)

    def closes():
        reader.read("closes")
        grandchild = fork(lambda: reader.read("grandchild"))
        reader.read("closes")
        join(grandchild)
        reader.run(reader.store.close())

    def forgets():
        reader.read("forgets")
        del reader.store
        gc.collect()

    children = [fork(job) for job in (closes, forgets, lambda: reader.read("exits"), lambda: None)]
    reader.read("parent")
    join(*children)
    reader.read("parent")
    assert before and before <= backends(dsn)
    reader.loops[os.getpid()].close()


def exit_inside_a_transaction(dsn):
    def write():
        with pytest.raises(InvalidInput, match="before a fork"):
            inside.append("t", user("from the child"))

    with Store(dsn) as store, store.transaction() as inside:
        inside.append("t", user("before"))
        join(fork(write))
        inside.append("t", user("after"))


def inherit_the_caller_s_sources(dsn):
    def refused(store, source):
        for call in (store.tasks, lambda: type(store)(source).tasks()):
            with pytest.raises(InvalidInput, match="before a fork"):
                asyncio.run(done(call()))

    async def use(store, source):
        assert await done(store.tasks()) == []
        join(fork(lambda: refused(store, source), os._exit))
        assert await done(store.tasks()) == []

    async def use_each():
        for kind in ("pool", "psycopg", "sqlalchemy connection", "sqlalchemy session"):
            with ExitStack() as stack:
                source = open_source(stack, kind, dsn)
                await use(Store(source), source)
            async with AsyncExitStack() as stack:
                source = await open_async_source(stack, f"async {kind}", dsn)
                await use(AsyncStore(source), source)

    asyncio.run(use_each())


def open_after_the_fork(dsn):
    pool, engine = ConnectionPool(dsn, open=False), sa.create_engine(url(dsn, "psycopg"))
    session = scoped_session(sessionmaker(engine))
    on_pool, on_session = Store(pool), Store(session)
    on_session.tasks()
    session.remove()

    def child():
        engine.dispose(close=False)
        with pool:
            assert on_pool.tasks() == on_session.tasks() == []

    join(fork(child), fork(child))


if __name__ == "__main__":
    globals()[sys.argv[2]](sys.argv[1], *sys.argv[3:])
    print("played")
