"""Work on a whole task reads rows in proportion to the task, whatever the planner knows."""

from functools import partial

import pytest

from tests.support.every_event import relations
from tests.support.rows import rows_read
from tests.support.talk import assistant, calls, result, system, user
from turnlog import Store

pytestmark = [pytest.mark.fresh_database, pytest.mark.not_on_citus("reads one node's statistics")]

FEW, MANY = 20, 200


def long_chat(store, task, turns):
    """Each turn has a call, a streamed reply that was retracted, and an annotated reply."""
    for number in range(turns):
        id = f"call_{number}"
        made = calls("openai_chat", id)
        store.append(task, [user(f"question {number}"), *made, result("openai_chat", id, "found")])
        store.delta(task, "dra")
        store.retract(task, store.append(task, assistant("draft")).seq)
        store.annotate(task, store.append(task, assistant("answer")).seq, {"good": True})


def many_versions(store, task, versions):
    turn = store.append(task, user("the same question")).turn_id
    for _ in range(versions - 1):
        store.append(task, assistant("answer"))
        turn = store.regenerate(task, turn).turn_id


def late_results(store, task, turns):
    """Each result comes after a later step, with words of the user's, so reading must move it."""
    for number in range(turns):
        id = f"call_{number}"
        store.append(task, [user("question"), *calls("anthropic", id)], "anthropic")
        store.append(task, system("Be brief."))
        parts = [*result("anthropic", id, "found")["content"], {"type": "text", "text": "Go on"}]
        store.append(task, user(parts), "anthropic")
        store.append(task, assistant("answer"), "anthropic")


def whole_task_work(connection, task):
    store = Store(connection)
    for name in (
        *("messages", "feed", "events", "history", "tool_calls", "usage", "reasoning", "context"),
        *("explain", "explain_request", "verify", "rebuild"),
    ):
        yield name, partial(getattr(store, name), task)
    yield "translation", partial(store.context, task, "gemini")
    yield "search", partial(store.search, "question", task)
    yield "versions", partial(store.versions, task, store.messages(task)[-1].turn_id)
    yield "fork", partial(store.fork, task, f"fork of {task}")
    yield "redact", partial(store.redact, task, 2)
    yield "prune", partial(store.prune, task)
    yield "delete", partial(store.delete, task)
    yield "delete_owner", partial(store.delete_owner, task)


@pytest.mark.parametrize("analysed", [False, True], ids=["no statistics", "statistics"])
@pytest.mark.parametrize("fill", [long_chat, many_versions, late_results])
def test_ten_times_the_turns_cost_about_ten_times_the_rows(store, db, fill, analysed):
    costs = {}
    for size in (FEW, MANY):
        task = f"t{size}"
        store.describe(task, owner=task)
        fill(store, task, size)
        if analysed:
            db.execute("ANALYZE " + ", ".join(f"turnlog.{name}" for name in relations(db, "rp")))
        costs[size] = {name: rows_read(db, work) for name, work in whole_task_work(db, task)}
    growth = {name: (few, costs[MANY][name]) for name, few in costs[FEW].items()}
    assert min(costs[MANY]["redact"], costs[MANY]["fork"], costs[MANY]["verify"]) > MANY
    assert {name: rows for name, rows in growth.items() if rows[1] > 15 * max(rows[0], FEW)} == {}
