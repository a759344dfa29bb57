"""A sub-agent's task hangs under its call, and shares its parent's fate."""

import pytest

from tests.support.checks import at_once
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, calls, response, shown, user
from turnlog import InvalidInput, KeyConflict, NotFound, OtherTenant, TaskErased, TurnEnded


def call_in(store, task):
    """Claim the task's turn, and make a call."""
    claim = store.claim("w", task_id=task)
    store.append(task, calls("openai_chat", "c1"), attempt=claim.attempt)
    return store.open_calls(task)[-1].call


@pytest.fixture
def call(store):
    """The call of t that spawned a child, which is running, and has spawned a grandchild."""
    store.describe("t", owner="ann")
    store.submit("t", user("q"), "1")
    made = call_in(store, "t")
    store.spawn("t", made, "child", user("secret errand"))
    store.spawn("child", call_in(store, "child"), "grandchild", user("secret detail"))
    return made


def test_a_child_is_listed_under_its_call_and_not_in_the_sidebar(store, db, call):
    [listed], [made] = store.subtasks("t"), store.tool_calls("t")
    assert (listed.task_id, listed.call, listed.position) == ("child", call, made.position)
    assert [task.task_id for task in store.tasks() + store.tasks("ann")] == ["t", "t"]
    assert db.execute("SELECT task_id FROM turnlog.tasks").fetchall() == [("t",)]
    assert shown(store, "child") == [("user", "secret errand")]
    assert shown(store, "t") == [("user", "q")]
    assert store.claim("w").task_id == "grandchild"


def test_a_retry_returns_the_first_receipt_even_after_a_cancel(store, call):
    first = store.spawn("t", call, "second", user("go"))
    store.cancel("t", "1")
    assert store.spawn("t", call, "second", user("go")) == first
    with pytest.raises(KeyConflict):
        store.spawn("t", call, "second", user("something else"))
    with pytest.raises(TurnEnded):
        store.spawn("t", call, "third", user("go"))


def test_a_spawn_needs_a_call_a_new_task_and_a_question(store, admin, call):
    store.for_tenant("acme").append("theirs", user("q"))
    for error, arguments in (
        (NotFound, ("c1", "new", user("go"))),
        (KeyConflict, (call, "t", user("go"))),
        (KeyConflict, (call, "grandchild", user("go"))),
        (OtherTenant, (call, "theirs", user("go"))),
        (InvalidInput, (call, "new", assistant("go"))),
    ):
        with pytest.raises(error):
            store.spawn("t", *arguments)
    assert "new" not in admin.task_ids()


@pytest.mark.parametrize("how", ["cancel", "rewind", "regenerate", "interrupt"])
def test_cancelling_the_turn_reaches_all_below_it(store, call, how):
    store.spawn("t", call, "inline", user("go"), queued=False)
    if how == "interrupt":
        store.submit("t", user("stop"), if_busy="interrupt")
    else:
        getattr(store, how)("t", "1")
    for task in ("child", "grandchild", "inline"):
        assert (store.messages(task)[0].turn_ending, store.queue(task)) == ("cancelled", [])
    assert (store.subtasks("t") == []) == (how in ("rewind", "regenerate"))


def test_cancelling_another_turn_or_a_child_leaves_the_rest_running(store, call):
    store.cancel("t", store.submit("t", user("next")).turn_id)
    assert len(store.queue()) == 3
    store.cancel("child")
    assert [entry.task_id for entry in store.queue()] == ["t"]


def test_deleting_the_parent_deletes_all_below_it(store, db, call):
    store.delete("t")
    assert tables_holding(db, "secret") == store.subtasks("t") == store.queue() == []
    store.append("child", user("on its own"))
    assert [task.task_id for task in store.tasks()] == ["child"]


@pytest.mark.parametrize("max_rows", [None, 2])
def test_erasing_the_parent_erases_all_below_it(admin, db, call, max_rows):
    done = admin.erase("t", max_rows=max_rows)
    with pytest.raises(TaskErased):
        admin.append("grandchild", user("more"))
    while not done:
        done = admin.erase("t", max_rows=max_rows)
    assert tables_holding(db, "secret") == []


def test_usage_rolls_up(store, db, call):
    for task in ("t", "child", "grandchild"):
        store.record_usage(task, response("openai_chat", "a", id=task))
    assert [row.task_id for row in store.usage("t")] == ["t", "child", "grandchild"]
    assert [row.task_id for row in store.usage("child")] == ["child", "grandchild"]
    query = "SELECT root_task_id, owner, sum(input_tokens) FROM turnlog.usage GROUP BY 1, 2"
    assert db.execute(query).fetchall() == [("t", "ann", 21)]


def test_a_fork_of_a_child_stands_alone(store, call):
    store.fork("child", "copy")
    store.delete("t")
    assert [task.task_id for task in store.tasks("ann")] == ["copy"]


def test_no_child_escapes_a_delete_that_races_with_spawns(store, db, dsn_as, call):
    inner = store.open_calls("child")[0].call

    def work(own, n):
        if n < 2:
            return own.delete(("t", "child")[n])
        return own.spawn(*(("t", call), ("child", inner))[n % 2], f"late {n}", user("secret"))

    at_once(dsn_as("turnlog_service"), work)
    assert tables_holding(db, "secret") == []


def test_a_fork_does_not_wait_for_a_result_that_goes_to_its_source(store):
    store.submit("t", user("q"))
    claim = store.claim("worker")
    store.append("t", calls("openai_chat", "a"), attempt=claim.attempt)
    store.hand_off("t", store.open_calls("t")[0].call, claim.attempt)
    assert store.fork("t", "copy") == store.fork("t", "copy")
    assert "still running" in store.context("t")["messages"][-1]["content"]
    assert "will not come here" in store.context("copy")["messages"][-1]["content"]
    assert [call.state for call in store.tool_calls("copy")] == ["error"]
    assert store.queue("copy") == []


def test_a_call_whose_result_is_hidden_is_not_said_to_be_running(store):
    store.submit("t", user("q"))
    claim = store.claim("worker")
    store.append("t", calls("openai_chat", "a"), attempt=claim.attempt)
    (call,) = store.open_calls("t")
    store.hand_off("t", call.call, claim.attempt)
    store.retract("t", store.answer("t", call.call, "r").seq)
    assert "outcome is unknown" in store.context("t")["messages"][-1]["content"]
