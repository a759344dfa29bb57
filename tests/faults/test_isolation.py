"""Callers at REPEATABLE READ and SERIALIZABLE get only errors that they can retry."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from psycopg import IsolationLevel
from psycopg.errors import DeadlockDetected, SerializationFailure

import turnlog
from tests.support.durable import dsn_of, durable_server
from tests.support.talk import assistant, calls, result, said, shown, user

pytestmark = pytest.mark.not_on_citus("starts servers of its own")

_numbers = itertools.count()


@pytest.fixture(scope="module")
def server():
    with durable_server() as running:
        yield running


@pytest.fixture
def task():
    return f"task{next(_numbers)}"


@pytest.fixture
def rival(server, task):
    """A READ COMMITTED store. Each test has a tenant of its own, and so a queue of its own."""
    with turnlog.Store(dsn_of(server, "turnlog_admin"), task) as store:
        yield store
        assert store.verify(task) == []


@pytest.fixture(params=["REPEATABLE_READ", "SERIALIZABLE"])
def connect(request, server):
    def connect():
        connection = psycopg.connect(dsn_of(server, "turnlog_admin"), autocommit=True)
        connection.isolation_level = IsolationLevel[request.param]
        return connection

    return connect


def nothing(store, task):
    pass


def ask(store, task):
    return store.append(task, user("Hi"), turn_id="one")


def submit(store, task):
    return store.submit(task, user("Hi"), "one")


def claim(store, task):
    return store.claim("worker", 3600, task_id=task)


def claimed(store, task):
    submit(store, task)
    return claim(store, task)


def call(store, task):
    return store.append(task, calls("openai_chat", "a"))


def reply(store, task):
    return store.append(task, [assistant("Hello"), assistant("Again")], event_id="key")


def streamed(store, task):
    ask(store, task)
    for piece in "Hello":
        store.delta(task, piece)
    return reply(store, task)


# The state before, what a rival commits after the caller's snapshot, and what the caller does.
RACES = {
    "a new task": (nothing, call, ask),
    "the same opener": (nothing, ask, ask),
    "the same batch": (ask, reply, reply),
    "the next seq": (ask, call, reply),
    "expected_seq": (ask, call, lambda s, t: s.append(t, user("Hi"), expected_seq=2)),
    "a result of an unseen call": (
        ask,
        call,
        lambda s, t: s.append(t, result("openai_chat", "a", "1")),
    ),
    "a delta's offset": (
        ask,
        lambda s, t: s.delta(t, "He"),
        lambda s, t: s.delta(t, "y", offset=2),
    ),
    "one turn, two claims": (submit, claim, claim),
    "an unseen claim": (submit, claim, lambda s, t: s.complete(t, "one", 2)),
    "a renewal": (claimed, lambda s, t: s.renew(t, "one", 2), lambda s, t: s.dispatch(t, "one", 2)),
    "the same ending": (ask, lambda s, t: s.cancel(t), lambda s, t: s.cancel(t)),
    "the same snapshot": (ask, lambda s, t: s.snapshot(t, "n"), lambda s, t: s.snapshot(t, "n")),
    "the same fork": (ask, lambda s, t: s.fork(t, f"{t}+"), lambda s, t: s.fork(t, f"{t}+")),
    "erase": (ask, reply, lambda s, t: s.erase(t)),
    "redact": (ask, lambda s, t: s.snapshot(t, "n"), lambda s, t: s.redact(t, 1)),
    "rebuild": (ask, reply, lambda s, t: s.rebuild(t)),
    "prune": (streamed, lambda s, t: s.prune(t), lambda s, t: s.prune(t)),
    "a write after a rebuild": (ask, lambda s, t: s.rebuild(t), reply),
}


@pytest.mark.parametrize("race", RACES)
def test_a_caller_with_a_stale_snapshot_is_told_to_retry_and_then_succeeds(
    connect, rival, task, race
):
    before, meanwhile, write = RACES[race]
    before(rival, task)
    with connect() as connection:
        caller = turnlog.Store(connection, task)
        with pytest.raises(SerializationFailure), connection.transaction():
            caller.messages(task)
            meanwhile(rival, task)
            write(caller, task)
        with connection.transaction():
            write(caller, task)


def retried(connection, write):
    while True:
        try:
            with connection.transaction():
                return write()
        except (SerializationFailure, DeadlockDetected):
            continue


def test_callers_that_retry_answer_every_turn_once(connect, rival, task):
    tasks, callers, turns = [task, f"{task}b"], 4, 10

    def answer(store, claim):
        store.append(claim.task_id, assistant(claim.turn_id), attempt=claim.attempt)
        store.complete(claim.task_id, claim.turn_id, claim.attempt)

    def work(number):
        with connect() as connection:
            store = turnlog.Store(connection, task)
            for n in range(turns):
                turn = f"{number}.{n}"
                retried(connection, partial(store.submit, tasks[n % 2], user(turn), turn))
            while claim := retried(connection, partial(store.claim, "worker", 3600)):
                retried(connection, partial(answer, store, claim))

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(work, range(callers)))

    asked = []
    for each in tasks:
        questions = [text for role, text in shown(rival, each) if role == "user"]
        exchanges = [(role, text) for text in questions for role in ("user", "assistant")]
        assert said(rival.context(each)) == shown(rival, each) == exchanges
        assert rival.verify(each) == []
        asked += questions
    assert len(set(asked)) == len(asked) == callers * turns
