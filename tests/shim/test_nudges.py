"""A nudge brings news at once, and tells a listener no id."""

import asyncio

import pytest

from tests.shim.sources import done
from tests.support.talk import user
from turnlog import AsyncStore, Store

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_a_worker_wakes_for_work(dsn, kind):
    writer = kind(dsn)
    async with AsyncStore(dsn) as store, store.work_signal() as signal:
        assert await signal.wait(60)  # it has begun to listen
        await done(writer.submit("t", user("q")))
        assert await signal.wait(60)
        await done(writer.delta("u", "a"))
        await done(writer.close())
        assert not await signal.wait(0.2)
        await asyncio.sleep(0)
