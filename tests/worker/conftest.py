import pytest

import turnlog


@pytest.fixture
async def async_store(dsn_as):
    async with turnlog.AsyncStore(dsn_as("turnlog_service")) as opened:
        yield opened
