"""`follow` stops when it is cancelled, and only then."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest

import turnlog
from tests.shim.sources import done, transaction
from tests.support.durable import dsn_of, durable_server
from tests.support.talk import user
from turnlog import AsyncStore, Store

pytestmark = pytest.mark.anyio


async def test_2000_cancelled_followers_all_stop_and_return_their_connections(dsn):
    async def follow():
        async for _ in store.follow("t", poll=0):
            started.release()

    async with AsyncStore(dsn) as store:
        await store.append("t", user("Hi"))
        started = asyncio.Semaphore(0)
        followers = [asyncio.create_task(follow()) for _ in range(2000)]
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
