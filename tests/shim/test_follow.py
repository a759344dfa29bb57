"""Followers share one poll, and each stops when it is cancelled, and only then."""

import asyncio
import multiprocessing
import threading
import uuid
from contextlib import AsyncExitStack, aclosing, closing

import pytest

import turnlog
from tests.shim.sources import done, transaction
from tests.support.durable import dsn_of, durable_server
from tests.support.talk import user
from turnlog import AsyncStore, Store

pytestmark = pytest.mark.anyio


@pytest.mark.not_on_citus("2,000 first reads at once outlast the wait for a connection")
async def test_2000_cancelled_followers_all_stop_and_return_their_connections(dsn):
    async def follow():
        async for _ in store.follow("t", poll=0):
            started.release()

    async with AsyncStore(dsn) as store:
        await store.append("t", user("Hi"))
        started = asyncio.Semaphore(0)
        followers = [asyncio.create_task(follow()) for _ in range(2000)]
        async with asyncio.timeout(120):
            for _ in followers:
                await started.acquire()
        for number, follower in enumerate(followers):
            follower.cancel()
            if number % 100 == 0:
                await asyncio.sleep(0)
        _, running = await asyncio.wait(followers, timeout=20)
        assert not running
        assert all(follower.cancelled() for follower in followers)
        async with AsyncExitStack() as stack:
            for _ in range(10):
                await (await stack.enter_async_context(transaction(store))).tasks()


@pytest.fixture(scope="module")
def server():
    with durable_server() as running:
        yield running


@pytest.mark.not_on_citus("starts a server of its own")
@pytest.mark.parametrize("listen", [False, True], ids=["polling", "listening"])
@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_following_resumes_after_a_restart(server, kind, listen):
    task, dsn = f"{kind.__name__}{listen}", dsn_of(server)
    follower = kind(dsn)
    feed = follower.follow(task, poll=0.05, listen=listen)

    async def next_texts():
        changes = await (asyncio.to_thread(next, feed) if kind is Store else anext(feed))
        return [message.content for message in changes.redraw]

    def say(text):
        with Store(dsn) as store:
            store.append(task, user(text))

    say("before")
    assert await next_texts() == ["before"]
    waiting = asyncio.create_task(next_texts())
    await asyncio.sleep(0.1)
    await asyncio.to_thread(server.stop, "fast" if listen else "immediate")
    await asyncio.sleep(0.2)
    await asyncio.to_thread(server.start)
    say("after")
    texts = await waiting
    assert texts[-1] == "after"
    await done(follower.close())
    with pytest.raises(Exception, match="the store is closed"):
        await next_texts()


@pytest.mark.parametrize("listen", [False, True])
async def test_following_a_server_that_never_answered_is_an_error(tmp_path, listen):
    with pytest.raises(turnlog.Unavailable, match="cannot connect"):
        next(Store(f"host={tmp_path}").follow("t", listen=listen))
    async with aclosing(AsyncStore(f"host={tmp_path}").follow("t", listen=listen)) as feed:
        with pytest.raises(turnlog.Unavailable, match="cannot connect"):
            await anext(feed)


def test_one_async_store_serves_one_event_loop_after_another(dsn):
    async def read_at_once():
        return await asyncio.gather(*(store.tasks() for _ in range(300)))

    store = AsyncStore(dsn)
    for _ in range(3):
        assert asyncio.run(read_at_once()) == [[]] * 300


def counting(kind, statements):
    """A kind of store that notes how many requests each of its polls is for."""

    class Counting(kind):
        def _run(self, statement):
            if "feed(" in statement.template:
                shared = statement.arguments.get("")
                statements.append(len(shared.value) if shared else 1)
            return super()._run(statement)

    return Counting


def step(feed):
    return asyncio.to_thread(next, feed) if hasattr(feed, "send") else anext(feed)


async def end(store, *feeds):
    for feed in feeds:
        await done(feed.close() if hasattr(feed, "send") else feed.aclose())
    await done(store.close())


@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_followers_of_any_tenant_share_one_statement(dsn, store, kind):
    statements = []
    shared = counting(kind, statements)(dsn)
    tenants = {"a": None, "b": "acme", "c": uuid.uuid4()}
    for task, tenant in tenants.items():
        store.for_tenant(tenant).append(task, user("q"))
    feeds = [
        shared.for_tenant(tenant).follow(task, poll=1, listen=False)
        for task, tenant in tenants.items()
    ]
    feeds.append(shared.watch("b", poll=1, listen=False))
    await asyncio.gather(*map(step, feeds))
    statements.clear()
    for task, tenant in tenants.items():
        store.for_tenant(tenant).delta(task, task)
    *found, outsider = await asyncio.gather(*map(step, feeds))
    assert [changes.redraw[0].content for changes in found] == ["a", "b", "c"]
    assert outsider.parts == []
    assert statements == [4]
    await end(shared, *feeds)


@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_an_erased_task_or_a_slow_consumer_hurts_no_other_follower(dsn, store, admin, kind):
    shared = kind(dsn)
    for task in ("erased", "t"):
        store.append(task, user("q"))
    erased, slow, quick = (shared.follow(task, poll=0.05) for task in ("erased", "t", "t"))
    await asyncio.gather(*map(step, (erased, slow, quick)))
    admin.erase("erased")
    store.delta("t", "Hel")
    error, changes = await asyncio.gather(step(erased), step(quick), return_exceptions=True)
    assert isinstance(error, turnlog.TaskErased)
    assert changes.redraw[0].content == "Hel"
    store.delta("t", "lo")
    assert await step(quick) == await step(slow) == store.changes("t", changes.cursor)
    await end(shared, slow, quick)


@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_a_follower_that_starts_within_a_stream_yields_whole_rows(dsn, store, kind):
    store.append("t", user("q"))
    cursor = store.delta("t", "a").seq
    shared = kind(dsn)
    feed = shared.follow("t", cursor, poll=0.01)
    for piece in ("\ud83d", "\ude00", "b"):
        store.delta("t", piece)
        changes = await step(feed)
        assert changes == store.changes("t", cursor)
    assert changes.redraw[0].content == "a😀b"
    await end(shared, feed)


@pytest.mark.not_on_citus("NOTIFY stays on the worker")
@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_a_busy_listener_keeps_its_notification(dsn, db, store, kind):
    db.execute("ALTER TABLE turnlog.trace_events ENABLE TRIGGER notify")
    shared = kind(dsn)
    busy, other = (shared.follow("t", poll=600, listen=True) for _ in range(2))
    for text in ("1", "2", "3"):
        store.append("t", user(text))
        for feed in other, busy:
            assert (await asyncio.wait_for(step(feed), 60)).redraw[0].content == text
    await end(shared, busy, other)


def test_the_polling_thread_ends_with_its_last_follower(store):
    before = set(threading.enumerate())
    with closing(store.watch("t", poll=0.01, listen=True)) as feed:
        assert [next(feed).parts, next(feed).parts] == [[], []]
        [thread] = [t for t in set(threading.enumerate()) - before if t.name == "turnlog-follow"]
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_follower_goes_on_in_both_processes_after_a_fork(store):
    def hears_the_news():
        assert next(feed).redraw[0].content == "3"

    with closing(store.follow("t", poll=0.01)) as feed:
        for text in ("1", "2"):
            store.append("t", user(text))
            next(feed)
        store.append("t", user("3"))
        child = multiprocessing.get_context("fork").Process(target=hears_the_news, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        hears_the_news()
