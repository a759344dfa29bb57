"""A forked process never speaks on its parent's connections."""

import subprocess
import sys

import pytest

from tests.shim import forking
from tests.support.needs import CHECKOUT
from tests.support.talk import shown, user

pytestmark = pytest.mark.not_on_citus("counts the server's connections")


def play(dsn, *arguments):
    """In an interpreter of its own, so that a child's exit is a whole one."""
    command = [sys.executable, "-m", forking.__name__, dsn, *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "played\n"), done.stderr


@pytest.mark.parametrize("reader", ["store", "async_store", "session"])
@pytest.mark.sweep(sample=1)
def test_each_process_reads_its_own_tenant_and_leaves_the_parent_connected(dsn, store, reader):
    for tenant in forking.TENANTS:
        store.for_tenant(tenant).append(tenant, user(tenant), "openai_responses")
    play(dsn, "read_apart", reader)


def test_a_child_that_exits_inside_the_parent_s_transaction_does_not_end_it(dsn, store):
    play(dsn, "exit_inside_a_transaction")
    assert shown(store, "t") == [("user", "before"), ("user", "after")]


def test_a_caller_s_connection_or_pool_from_before_the_fork_is_refused(dsn):
    play(dsn, "inherit_the_caller_s_sources")


def test_a_pool_or_scoped_session_that_each_child_opens_works(dsn):
    play(dsn, "open_after_the_fork")
