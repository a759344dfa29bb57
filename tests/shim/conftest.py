from contextlib import AsyncExitStack

import pytest

from tests.shim.sources import Caller, open_async_source, open_source
from turnlog import AsyncStore, Store


@pytest.fixture
async def connect(kind):
    async with AsyncExitStack() as stack:

        async def connect(dsn):
            if kind.startswith("async"):
                source = await open_async_source(stack, kind, dsn)
                return Caller(kind, source, await stack.enter_async_context(AsyncStore(source)))
            source = open_source(stack, kind, dsn)
            return Caller(kind, source, stack.enter_context(Store(source)))

        yield connect


@pytest.fixture
async def caller(connect, dsn_as):
    return await connect(dsn_as("turnlog_admin"))
