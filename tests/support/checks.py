"""Assertions and steps that the example-based tests share."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import psycopg
import pytest

import turnlog
from tests.support.talk import FORMATS, TYPED_FORMATS, assistant, items, said, shown, story, user
from tests.support.wire import assert_valid

NOTICE = "Task execution failed."
PLACEHOLDER = "This message is not available."
INSTANT = 0.001
"""A lease, in seconds, that is over by the time `lapse` returns."""

every_format = pytest.mark.parametrize("format", FORMATS)
every_typed_format = pytest.mark.parametrize("format", TYPED_FORMATS)


def valid_context(store, format, task_id="t", **window):
    """The context, checked against the providers' rules."""
    context = store.context(task_id, format, **window)
    if items(context):
        assert_valid(format, context)
    return context


def assert_story(store, expected, task_id="t", formats=FORMATS, **window):
    """The model is told exactly this, validly, in each format."""
    for format in formats:
        assert story(valid_context(store, format, task_id, **window)) == expected, format


def assert_both_views(store, expected, task_id="t"):
    """The user and the model, in any format, have exactly these (role, text) pairs."""
    assert shown(store, task_id) == expected
    for format in FORMATS:
        assert said(valid_context(store, format, task_id)) == expected, format


def exchanges(*numbers):
    """What `chat` says in those turns."""
    return [line for n in numbers for line in (("user", f"q{n}"), ("assistant", f"a{n}"))]


def chat(store, *numbers, format=None, task_id="t"):
    """For each number n, a turn `n` that asks `qn` and answers `an`."""
    for n in numbers:
        store.append(task_id, [user(f"q{n}"), assistant(f"a{n}")], format, turn_id=str(n))


def held(claim):
    """The arguments by which a worker moves its claim."""
    return claim.task_id, claim.turn_id, claim.attempt


def lapse(store, claim):
    """Let a claim's lease run out."""
    store.renew(*held(claim), INSTANT)
    time.sleep(2 * INSTANT)


def at_once(dsn, work, count=8):
    """The results, or turnlog's errors, of `work(store, n)` on connections that start together."""
    start = Barrier(count)

    def run(n):
        with psycopg.connect(dsn, autocommit=True) as connection:
            start.wait(60)
            try:
                return work(turnlog.Store(connection), n)
            except turnlog.TurnlogError as error:
                return error

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def wait_until_blocked_by(db, connection):
    """Return once some statement waits for a lock that `connection` holds."""
    query = "SELECT FROM pg_locks WHERE NOT granted AND %s = ANY (pg_blocking_pids(pid))"
    for _ in range(6000):
        if db.execute(query, [connection.info.backend_pid]).fetchall():
            return
        time.sleep(0.01)
    raise AssertionError("nothing waits for that connection")
