"""Servers with fsync on, for tests that break or copy them."""

import time
from contextlib import contextmanager

from tests.support.cluster import OWNER, Cluster, login_for
from turnlog.local import LocalServer

DATABASE = "app"
NEVER = 600
"""A poll so slow that only a nudge can end the wait."""
PATIENCE_SECONDS = 120


def dsn_of(server, role=None):
    """The database that has turnlog, as a member of `role` or as its owner."""
    return server.dsn(DATABASE, login_for(role) if role else OWNER)


@contextmanager
def durable_server(**settings):
    # fsync starts with the restart: there is nothing to learn from a durable initdb.
    with LocalServer.temporary({"fsync": "off"}) as server:
        cluster = Cluster(str(server.socket_directory))
        cluster.execute("CREATE ROLE {} LOGIN CREATEROLE", OWNER)
        cluster.execute("CREATE DATABASE {}", DATABASE)
        cluster.install(DATABASE)
        server.stop()
        server.settings = {"fsync": "on", "synchronous_commit": "on"} | settings
        server.start()
        yield server


def wait_until(condition):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
