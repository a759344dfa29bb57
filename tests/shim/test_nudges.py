"""A nudge brings news at once and tells a listener no id. Without one, the poll brings it."""

import asyncio
import hashlib
import json
import multiprocessing
import subprocess
import sys
import time
from contextlib import closing

import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from tests.shim.sources import done, transaction
from tests.shim.test_follow import counting, end, step
from tests.support.checks import held
from tests.support.durable import NEVER
from tests.support.talk import assistant, calls, user
from turnlog import AsyncStore, Store

pytestmark = pytest.mark.anyio

BOTH = pytest.mark.parametrize("kind", [Store, AsyncStore])
LISTENERS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND query ^@ 'LISTEN turnlog_'"
)


def hashed(*task_ids):
    return {hashlib.sha256(id.encode()).hexdigest()[:4] for id in task_ids}


@pytest.fixture
def heard(dsn_as):
    """Gives the payloads of the nudges since it was last called, as the least of logins hears."""
    with psycopg.connect(dsn_as("turnlog_ui"), autocommit=True) as connection:
        connection.execute("LISTEN turnlog_nudge")
        notices = []
        connection.add_notify_handler(notices.append)

        def heard():
            connection.execute("NOTIFY turnlog_nudge, 'null'")
            payloads = [json.loads(notices.pop(0).payload) for _ in list(notices)]
            return [payload for payload in payloads if payload]

        yield heard


def tasks_in(payloads):
    return {task for payload in payloads for task in payload["tasks"]}


async def listeners(db, count):
    async with asyncio.timeout(60):
        while db.execute(f"SELECT count(*) {LISTENERS} AND state = 'idle'").fetchone() != (count,):
            await asyncio.sleep(0.01)


async def next_text(feed):
    return (await asyncio.wait_for(step(feed), 60)).redraw[-1].content


@BOTH
async def test_a_nudge_holds_short_hashes_and_no_id(dsn, heard, kind):
    tasks = ["alice@example.com", 'a "b" \\ {c},\n', "NULL", "会话"]
    store = kind(dsn, "acme")
    for task in tasks:
        await done(store.submit(task, user("q"), "first-turn"))
    store.nudge_soon(["no\0task\ud800"])
    await done(store.close())
    payloads = heard()
    assert tasks_in(payloads) == hashed(*tasks, "notask?")
    assert {(*payload, type(payload["sender"])) for payload in payloads} == {
        ("tasks", "work", "sender", int)
    }


def test_sql_splits_a_nudge_that_is_too_long_for_notify(dsn_as, heard):
    tasks = [f"task{number}" for number in range(5000)]
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as service:
        service.execute("SELECT turnlog.nudge(NULL), turnlog.nudge('{}'), turnlog.nudge('{NULL}')")
        assert heard() == []
        service.execute("SELECT turnlog.nudge(%s)", [tasks])
    payloads = heard()
    assert (len(payloads), tasks_in(payloads)) == (5, hashed(*tasks))


@BOTH
async def test_sustained_writes_share_their_nudges(dsn, heard, kind):
    store, started = kind(dsn), time.monotonic()
    for number in range(200):
        await done(store.append(f"t{number}", user("q")))
    await done(store.close())
    payloads = heard()
    assert len(payloads) <= 3 + (time.monotonic() - started) / 0.05
    assert tasks_in(payloads) == hashed(*(f"t{number}" for number in range(200)))


@BOTH
async def test_a_transaction_nudges_only_once_it_has_committed(dsn, heard, kind):
    store = kind(dsn)
    with pytest.raises(ZeroDivisionError):
        async with transaction(store) as inside:
            await done(inside.append("undone", user("q")))
            raise ZeroDivisionError
    async with transaction(store) as inside:
        await done(inside.append("done", user("q")))
        await asyncio.sleep(0.05)
        assert heard() == []
    await done(store.close())
    assert tasks_in(heard()) == hashed("done")


def test_nothing_is_notified_in_the_caller_s_transaction(dsn, heard):
    with psycopg.connect(dsn) as connection, Store(connection) as store:
        store.submit("t", user("q"))
        store.nudge_soon(["t"])
    assert heard() == []


@pytest.mark.parametrize("call", ["Store(dsn).{}", "asyncio.run(AsyncStore(dsn).{})"])
def test_a_program_that_never_closes_its_store_still_nudges(dsn, heard, call):
    write = call.format("submit('t', {'role': 'user', 'content': 'q'})")
    code = f"import asyncio; from turnlog import Store, AsyncStore; dsn = {dsn!r}; {write}"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert tasks_in(heard()) == hashed("t")


async def test_a_worker_wakes_for_work_and_not_for_deltas_or_replies(dsn):
    async with AsyncStore(dsn) as store, store.work_signal() as signal:
        assert await signal.wait(60)  # what came before it listened is unknown
        with Store(dsn) as web:
            web.submit("t", user("q"))
        assert await signal.wait(60)
        with Store(dsn) as other:
            claim = other.claim("worker")
            other.delta("t", "a", attempt=claim.attempt)
            other.append("t", assistant("a"), attempt=claim.attempt)
        assert not await signal.wait(0.1)
        await store.complete("t", claim.turn_id, claim.attempt)
        assert await signal.wait(0)
        assert not await signal.wait(0.1)  # it does not hear its own nudge again


@pytest.mark.parametrize("is_followed", [False, True])
async def test_a_turn_s_end_wakes_workers_only_if_another_waited_for_it(dsn, is_followed):
    with Store(dsn) as store:
        for _ in range(1 + is_followed):
            store.submit("t", user("q"))
        claim = store.claim("worker")
    async with AsyncStore(dsn) as watching, watching.work_signal() as signal:
        assert await signal.wait(60)
        with Store(dsn) as other:
            other.append("t", calls("openai_chat", "a"), attempt=claim.attempt)
            other.answer("t", other.proceed(*held(claim)).calls[0].call, "1", in_claim=True)
            assert other.proceed(*held(claim), done=True).more == is_followed
        assert await signal.wait(60 if is_followed else 0.2) == is_followed


async def test_a_lease_that_is_given_up_wakes_workers(dsn):
    async with AsyncStore(dsn) as store:
        await store.submit("t", user("q"))
        claim = await store.claim("worker")
        async with store.work_signal() as signal:
            assert await signal.wait(60)
            await store.append_event("t", "delivery_expired", attempt=claim.attempt)
            assert await signal.wait(0)


@BOTH
async def test_only_the_nudged_are_read_and_one_connection_listens(dsn, db, store, kind):
    statements, tasks = [], ["a", "b", "c"]
    shared = counting(kind, statements)(dsn)
    await done(shared.tasks())
    await listeners(db, 0)
    feeds = [shared.watch(task, poll=NEVER) for task in tasks]
    other = shared.watch("d", poll=NEVER + 1)
    for feed in other, other, *feeds:  # its second read is because the listener has connected
        await step(feed)
    await listeners(db, 1)
    statements.clear()
    waiting = [asyncio.ensure_future(step(feed)) for feed in feeds]
    for task, feed in zip(tasks, waiting, strict=True):
        store.append(task, user(task))
        assert (await asyncio.wait_for(feed, 60)).parts[0].data.content == task
    assert statements == [1, 1, 1]
    await end(shared, other, *feeds)
    await listeners(db, 0)


@BOTH
async def test_stores_on_the_caller_s_pool_nudge_and_share_a_listener(dsn, db, store, kind):
    pool = (ConnectionPool if kind is Store else AsyncConnectionPool)(dsn, min_size=1, open=False)
    await done(pool.open())
    feeds = [kind(pool).follow("t", poll=NEVER) for _ in range(2)] + [store.follow("t", poll=NEVER)]
    for text in "123":
        await done(kind(pool).append("t", user(text)))
        assert [await next_text(feed) for feed in feeds] == [text] * 3
    await listeners(db, 1)  # of this login
    await end(pool, *feeds)


@BOTH
async def test_a_cut_listener_comes_back_and_reads_what_it_missed(dsn, db, store, kind):
    shared = kind(dsn)
    feed = shared.follow("t", poll=NEVER)
    for text in "12":
        store.append("t", user(text))
        assert await next_text(feed) == text
    await listeners(db, 1)
    db.execute(f"SELECT pg_terminate_backend(pid, 60000) {LISTENERS}")
    for text in "34":
        store.append("t", user(text))
        assert await next_text(feed) == text
    await end(shared, feed)


@BOTH
async def test_news_with_no_nudge_is_found_by_the_next_poll(dsn, db, kind):
    statements, silent = [], Store(db)
    shared = counting(kind, statements)(dsn)
    feed, idle = shared.follow("t"), shared.watch("idle")
    silent.append("t", user("q"))
    await asyncio.gather(step(feed), step(idle))
    await listeners(db, 1)
    for junk in "", "[]", '{"sender": 1, "tasks": [[]]}', "[" * 7000:
        db.execute("SELECT pg_notify('turnlog_nudge', %s)", [junk])
    await step(idle)
    for text in "ab":
        silent.append("t", user(text))
        statements.clear()
        assert (await next_text(feed), statements) == (text, [1])
    # From now on it is polled for between the others' polls too.
    statements.clear()
    waiting = asyncio.ensure_future(step(feed))
    await step(idle)
    await step(idle)
    assert statements.count(1) >= 4
    silent.append("t", user("c"))
    await waiting
    await end(shared, feed, idle)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_both_processes_nudge_and_listen_after_a_fork(store):
    def answer():
        for text in "35":
            store.append("t", user(text))
            while next(feed).redraw[-1].content == text:
                pass

    with closing(store.follow("t", poll=NEVER)) as feed:
        for text in "12":
            store.append("t", user(text))
            next(feed)
        child = multiprocessing.get_context("fork").Process(target=answer, daemon=True)
        child.start()
        for theirs, ours in "34", "56":
            while next(feed).redraw[-1].content != theirs:
                pass
            store.append("t", user(ours))
        child.join(60)
        assert child.exitcode == 0
