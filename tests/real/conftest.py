"""`make real` runs these. They download a server and a model, so nothing else collects them."""

import os

import pytest

from tests.worker.conftest import async_store  # noqa: F401

collect_ignore_glob = [] if os.environ.get("TURNLOG_REAL") else ["test_*"]


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    from tests.real.server import running

    with running(tmp_path_factory.mktemp("llama") / "server.log") as address:
        yield address
