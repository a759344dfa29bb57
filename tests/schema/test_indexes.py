"""The hot statements read a bounded number of rows, with plans made while the tables were empty."""

from functools import partial

import psycopg
import pytest

from tests.support.every_event import relations
from tests.support.rows import rows_read
from tests.support.talk import FORMATS, assistant, calls, result, user
from turnlog import Store

pytestmark = [pytest.mark.fresh_database, pytest.mark.not_on_citus("reads one node's statistics")]

TURNS = 300
PAGE = "SELECT * FROM turnlog.messages WHERE task_id = %s ORDER BY position DESC LIMIT 5"


def exchange(number):
    id = f"call_{number}"
    made = calls("openai_chat", id)
    return [user("question"), *made, result("openai_chat", id, "found"), assistant("answer")]


def moves_of_a_turn(store, task):
    """A turn that waits for everything that it can, fails, is retried and is asked again."""
    question = store.submit(task, user("go"), "moved")

    def claimed():
        return task, "moved", store.claim("worker", task_id=task).attempt

    yield "postpone", partial(store.postpone, *claimed(), 0)
    held = claimed()
    store.append(task, calls("openai_chat", "slow"), attempt=held[2])
    yield "open calls", partial(store.open_calls, task)
    call = store.open_calls(task)[0].call
    yield "ask", partial(store.request_approval, *held, [call])
    yield "decide", partial(store.decide, task, call, True)
    held = claimed()
    yield "dispatch", partial(store.dispatch, *held, call)
    yield "hand off", partial(store.hand_off, task, call, held[2])
    yield "suspend", partial(store.proceed, *held, last_turns=2)
    yield "answer", partial(store.answer, task, call, "done")
    yield "fail", partial(store.fail, *claimed())
    yield "try again", partial(store.retry, task)
    yield "stop", partial(store.stop, task)
    yield "annotate", partial(store.annotate, task, question.seq, {"good": True})
    yield "regenerate", partial(store.regenerate, task, "moved")
    yield "versions", partial(store.versions, task, "moved")
    yield "stop the version", partial(store.stop, task)
    yield "switch", partial(store.switch, task, "moved")
    yield "wake", partial(store.wake, task, "Follow up")
    yield "stop the woken", partial(store.stop, task)


def hot_statements(connection, task):
    """Each statement by name, once the one before it has run."""
    store = Store(connection)
    held, budgeted = store.context(task), store.context(task, max_tokens=100)
    shown = store.feed(task)
    for number, message in enumerate(exchange("hot")):
        yield f"append {number}", lambda message=message: store.append(task, message)
    yield "held context", lambda: store.context(task, held=held)
    yield "changes", lambda: store.changes(task, held.seq)
    for format in FORMATS:
        yield f"window {format}", lambda format=format: store.context(task, format, 2)
    yield "budget", lambda: store.context(task, max_tokens=100, held=budgeted)
    yield "page", lambda: store.messages(task, last=5)
    yield "page of the view", lambda: connection.execute(PAGE, [task])
    for name in ("submit", "retry"):
        yield name, lambda: store.submit(task, user("next"), "next", event_id="key")
    yield "claim", lambda: store.claim("worker", task_id=task)
    (claim,) = store.queue(task)
    yield "proceed", lambda: store.proceed(task, "next", claim.attempt, last_turns=2)
    yield "delta", lambda: store.delta(task, "Hel", attempt=claim.attempt)
    turn = {"task_id": task, "attempt": claim.attempt}
    yield "idle beat", lambda: store.beat([turn])
    yield "beat that renews", lambda: store.beat([{**turn, "deltas": [{"text": "lo"}]}], 3600)
    yield "feed", lambda: store.feed(task, shown.cursor)
    yield "reply", lambda: store.append(task, assistant("Hello"), attempt=claim.attempt)
    yield "complete", lambda: store.complete(task, "next", claim.attempt)
    yield from moves_of_a_turn(store, task)
    yield "claim of any task", lambda: store.claim("worker")
    yield "describe", lambda: store.describe(task, owner=task)
    yield "an owner's tasks", lambda: store.tasks(task)
    more = store.submit(task, user("more"))
    yield "a task's queue", lambda: store.queue(task)
    yield "latest history", lambda: store.history(task, 3)
    yield "latest events", lambda: store.events(task, held.seq)
    yield "snapshot", lambda: store.snapshot(task, "name", last_turns=1)
    yield "load snapshot", lambda: store.load_snapshot(task, "name")
    yield "retract", lambda: store.retract(task, held.seq + 4)
    yield "repair", lambda: store.context(task, last_turns=3)
    yield "cancel", lambda: store.cancel(task, more.turn_id)
    yield "compact", lambda: store.compact(task, "So far.", "next")
    yield "summarised context", lambda: store.context(task)
    other = store.for_tenant("other")
    other.submit(f"{task} elsewhere", user("behind the first tenant's backlog"))
    yield "claim for another tenant", lambda: other.claim("worker")
    yield "claim for any tenant", lambda: store.claim("worker", any_tenant=True)


@pytest.mark.parametrize("statistics", ["none", "none, uneven indexes", "of empty tables", "fresh"])
def test_no_hot_statement_reads_more_as_the_tables_grow(dsn_as, store, db, statistics):
    tables = ", ".join(f"turnlog.{name}" for name in relations(db, "rp"))
    if statistics == "of empty tables":
        db.execute(f"VACUUM ANALYZE {tables}")
    elif statistics == "none, uneven indexes":
        # The log's primary key still fits one page, and so looks cheaper than its wider indexes.
        for number in range(330):
            store.append("t", user("q"), event_id=f"{number:040}")
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection:
        for warm_up in range(6):
            for _, statement in hot_statements(connection, f"small {warm_up}"):
                statement()
        store.append("long", [message for n in range(TURNS) for message in exchange(n)])
        for number in range(TURNS):
            store.submit(f"queued {number}", user("waiting"))
        if statistics == "fresh":
            db.execute(f"ANALYZE {tables}")

        statements = hot_statements(connection, "long")
        costs = {name: rows_read(connection, statement) for name, statement in statements}
    assert min(costs.values()) > 0
    assert costs.pop("budget") < 2 * TURNS  # it measures several times, and the task has 4 * TURNS
    assert costs.pop("switch") < 3 * TURNS  # it walks the branch
    assert costs.pop("regenerate") < 10 * TURNS  # one pass over the log for its guarded call
    assert {name: rows for name, rows in costs.items() if rows > TURNS / 2} == {}
