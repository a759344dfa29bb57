import pytest

import turnlog
from tests.support.talk import user


@pytest.fixture
async def async_store(dsn_as):
    async with turnlog.AsyncStore(dsn_as("turnlog_service")) as opened:
        yield opened


@pytest.fixture
def question(store):
    store.submit("t", user("Go"), "q")
