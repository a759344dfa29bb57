"""A transaction left open on one task holds up that task's writers, and nobody else."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import create_async_engine

import turnlog
from tests.shim.sources import COMMITTING, done, transaction, url
from tests.support.checks import wait_until_blocked_by
from tests.support.talk import shown, user
from turnlog import AsyncStore, Store
from turnlog.agents import TurnlogSession

pytestmark = pytest.mark.anyio

WRITERS = 25


@pytest.fixture
def holder(dsn, store):
    store.append("locked", user("first"))
    with psycopg.connect(dsn) as connection:
        Store(connection).append("locked", user("uncommitted"))
        yield connection


@pytest.fixture
def start():
    """Starts `job(store)`: on a thread of its own if the store blocks."""
    with ThreadPoolExecutor(WRITERS) as threads:

        def start(job, store):
            if isinstance(store, Store):
                return asyncio.wrap_future(threads.submit(asyncio.run, job(store)))
            return asyncio.create_task(job(store))

        yield start


async def alone(store):
    await done(store.append("locked", user("late")))


async def in_a_transaction(store):
    async with transaction(store) as inside:
        await alone(inside)


async def assert_all_name_the_lock(writers):
    for outcome in await asyncio.gather(*writers, return_exceptions=True):
        assert isinstance(outcome, turnlog.TaskLocked)
        assert 'task "locked" is locked' in str(outcome)


@pytest.mark.sweep(sample=1)
@pytest.mark.not_on_citus("the writer waits on a worker")
@pytest.mark.parametrize("kind", COMMITTING)
async def test_writers_of_a_locked_task_fail_and_others_go_on(connect, dsn, holder, db, start):
    caller = await connect(dsn)
    writers = [start((alone, in_a_transaction)[n % 2], caller.store) for n in range(WRITERS)]
    await asyncio.to_thread(wait_until_blocked_by, db, holder)
    for _ in range(20):
        await caller.append("other", user("Hi"))
        assert len(await caller.messages("locked")) == 1
    await asyncio.sleep(0.01)  # for news from the threads
    assert not any(writer.done() for writer in writers)
    await asyncio.wait(writers, return_when=asyncio.FIRST_COMPLETED)
    holder.rollback()  # those that were queued fail with the first, and do not each wait again
    await assert_all_name_the_lock(writers)
    assert (await caller.append("locked", user("second"))).seq == 2


@pytest.mark.slow
@pytest.mark.not_on_citus("the writer waits on a worker")
async def test_sessions_of_a_locked_task_leave_their_engine_to_others(dsn, holder, db):
    engine = create_async_engine(url(dsn, "psycopg"), pool_size=2, max_overflow=0)
    locked, other = TurnlogSession("locked", engine), TurnlogSession("other", engine)
    writers = [asyncio.create_task(locked.add_items([user("late")])) for _ in range(WRITERS)]
    await asyncio.to_thread(wait_until_blocked_by, db, holder)
    await other.add_items([user("Hi")])
    assert not any(writer.done() for writer in writers)
    await assert_all_name_the_lock(writers)
    await engine.dispose()


@pytest.mark.slow
@pytest.mark.not_on_citus("the writer waits on a worker")
@pytest.mark.parametrize("kind", COMMITTING)
async def test_the_lock_s_holder_writes_on_while_others_wait_for_it(caller, store, start):
    async with transaction(caller.store) as inside:
        await done(inside.append("locked", user("one")))
        writers = [start(alone, caller.store) for _ in range(WRITERS)]
        await asyncio.sleep(0.1)
        await done(inside.append("locked", user("two")))
    await asyncio.gather(*writers)
    assert [text for _, text in shown(store, "locked")] == ["one", "two"] + ["late"] * WRITERS


async def test_a_pool_with_every_connection_lent_says_so(dsn):
    busy = pytest.raises(turnlog.Unavailable, match=r"^the pool had no free connection")
    with ConnectionPool(dsn, min_size=1, open=False) as pool, pool.connection(), busy:
        pool.timeout = 0.05
        Store(pool).tasks()
    async with AsyncConnectionPool(dsn, min_size=1, open=False) as pool, pool.connection():
        pool.timeout = 0.05
        with busy:
            await AsyncStore(pool).tasks()
