from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.support.command import spawn
from turnlog._tools.inspector import Inspector

expect.set_options(timeout=30_000)


def row(page, text):
    return page.locator("div.row", has_text=text)


@pytest.fixture
def visit(page, inspect):
    """Opens a path. No page may load anything from elsewhere."""
    url, requested = inspect(), []
    origin = url.partition("/?")[0]
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    yield lambda path: page.goto(origin + path)
    assert [url for url in requested if not url.startswith(f"{origin}/")] == []


@pytest.fixture
def inspect(dsn_as):
    """Starts the command, and returns the address that it prints."""

    def start(*options):
        process = running.enter_context(
            spawn("inspect", "--dsn", dsn_as("turnlog_service"), *options, stderr=None, text=True)
        )
        running.callback(process.terminate)
        return process.stdout.readline().strip()

    with ExitStack() as running:
        yield start


@pytest.fixture
def inspector(dsn):
    with Inspector(dsn) as opened:
        yield opened


@pytest.fixture
def client(inspector):
    """Asks the application with no browser, once it has given the token."""
    client = inspector.app.test_client()
    client.get(f"/?{inspector.url.partition('?')[2]}")
    return client
