"""A call whose result comes from outside: a webhook, or a sub-agent."""

import time

import pytest

import turnlog
from tests.agent.steps import answered, asked, called, causes, insert, parked, states, told
from tests.support.checks import INSTANT, PLACEHOLDER, at_once, every_format, held
from tests.support.every_event import tables_holding
from tests.support.finishes import stopped
from tests.support.screen import Screen
from tests.support.talk import result, shown, user

RUNNING = "This tool call is still running. Its result will come later."
TIMED_OUT = "This tool call timed out. No result has come, and it may have run."


def delegated(store, claim, child="child", **options):
    [call] = called(store, claim, "a")
    store.spawn(claim.task_id, call, child, user("Help"), wait=True, **options)
    assert store.proceed(*held(claim)).reason == "waiting"


@every_format
def test_the_last_result_requeues_the_turn(store, format):
    claim, screen = asked(store, format=format), Screen("t")
    first, second = called(store, claim, "a", "b", format=format)
    assert store.hand_off("t", first, claim.attempt) == store.hand_off("t", first, claim.attempt)
    assert [call.call for call in store.proceed(*held(claim)).calls] == [second]
    store.hand_off("t", second, claim.attempt)
    assert store.proceed(*held(claim)).reason == "waiting"
    store.answer("t", first, "One")
    screen.assert_is_current(store)
    assert [turn.waits_for for turn in screen.rows("turn")] == ["results"]
    assert (store.claim("worker"), causes(store)) == (None, [("q", "results")])
    store.answer("t", second, "Two")
    screen.assert_is_current(store)
    assert store.proceed(*held(store.claim("worker")), format).action == "reply"
    assert told(store) == ["Go", "One", "Two"]


def test_a_result_that_comes_before_the_turn_is_parked_is_not_waited_for(store):
    claim = asked(store)
    [call] = called(store, claim, "a")
    store.hand_off("t", call, claim.attempt)
    store.answer("t", call, "Early")
    assert store.proceed(*held(claim)).action == "reply"


def test_nor_is_it_by_a_worker_that_parks_the_turn_itself(store, db):
    claim = asked(store)
    [call] = called(store, claim, "a")
    store.hand_off("t", call, claim.attempt)
    store.answer("t", call, "Early")
    insert(db, "delivery_parked", {}, claim.attempt)
    assert store.claim("worker").turn_id == "q"


def test_a_result_that_races_with_the_parking_never_leaves_the_turn_waiting(store, dsn_as):
    for task in "abcde":
        claim = asked(store, task=task)
        [call] = called(store, claim, "a")
        store.hand_off(task, call, claim.attempt)

        def race(own, n, claim=claim, call=call):
            return own.answer(claim.task_id, call, "Now") if n else own.proceed(*held(claim))

        at_once(dsn_as("turnlog_service"), race, 2)
        assert causes(store, task) == [("q", None)]


@pytest.mark.parametrize("way", ["function", "insert"])
def test_a_timeout_is_an_error_result_that_stands(store, db, way):
    claim = asked(store)
    [call] = called(store, claim, "a")
    if way == "function":
        store.hand_off("t", call, claim.attempt, INSTANT)
    else:
        insert(db, "call_handed_off", {"call": call, "timeout": INSTANT}, claim.attempt)
        insert(db, "delivery_parked", {}, claim.attempt)
    time.sleep(2 * INSTANT)
    store.claim("worker")
    store.answer("t", call, "Too late")
    assert (told(store), states(store)) == (["Go", TIMED_OUT], ["error"])
    assert causes(store) == [("q", None)]


@every_format
@pytest.mark.parametrize("way", ["function", "insert"])
def test_the_user_is_answered_meanwhile_and_the_result_then_wakes_the_task(store, db, format, way):
    call = parked(store, format=format)
    claim = asked(store, "Any news?", "next")
    assert told(store) == ["Go", RUNNING, "Any news?"]
    answered(store, claim, "Not yet")
    assert (store.claim("worker"), states(store)) == (None, ["open"])
    if way == "function":
        store.answer("t", call, "Shipped")
    else:
        insert(db, "message", result("openai_chat", "a", "Shipped"))
    claim = store.claim("worker")
    assert store.proceed(*held(claim), format).action == "reply"
    assert told(store)[:4] == ["Go", "Shipped", "Any news?", "Not yet"]
    answered(store, claim, "It has shipped")
    assert [text for _, text in shown(store, "t")][-2:] == ["Not yet", "It has shipped"]
    assert store.claim("worker") is None


def test_a_result_wakes_the_task_though_an_approval_beside_it_was_withdrawn(store):
    claim = asked(store)
    webhook, refund = called(store, claim, "a", "b")
    store.hand_off("t", webhook, claim.attempt)
    store.request_approval(*held(claim), [refund])
    answered(store, asked(store, "No refund", "next"))
    assert states(store) == ["open", "withdrawn"]
    store.answer("t", webhook, "Shipped")
    assert store.proceed(*held(store.claim("worker"))).action == "reply"


@pytest.mark.parametrize("how", ["cancel", "rewind", "delete"])
def test_a_turn_that_was_given_up_is_not_woken_by_its_timeout(store, how):
    parked(store, INSTANT * 200)
    getattr(store, how)("t", *["q"][: how != "delete"])
    time.sleep(INSTANT * 200)
    assert (store.claim("worker"), store.queue()) == (None, [])


def test_a_sub_agents_last_reply_answers_the_call_through_every_level(store):
    delegated(store, asked(store))
    delegated(store, store.claim("worker"), "grandchild")
    assert (causes(store), causes(store, "child")) == ([("q", "results")], [("~1", "results")])
    for task in ("grandchild", "child", "t"):
        claim = store.claim("worker")
        assert claim.task_id == task
        answered(store, claim, f"From {task}")
    assert told(store, "child") == ["Help", "From grandchild", "From child"]
    assert told(store) == ["Go", "From child", "From t"]


def test_a_sub_agents_reply_reaches_its_parent_through_the_gate(store):
    delegated(store, asked(store))
    answered(store, store.claim("worker"), "Secret", meta={"message_type": "draft"})
    assert told(store) == ["Go", PLACEHOLDER]


ENDS = {
    "failed: step=tool; reason=boom": lambda store, db, claim: store.fail(
        *held(claim), step="tool", reason="boom", detail="Secret"
    ),
    "failed: step=model; reason=length": lambda store, db, claim: store.append(
        "child", stopped("openai_chat", "length"), attempt=claim.attempt
    ),
    "failed: step=unknown; reason=unknown": lambda store, db, claim: insert(
        db, "turn_failed", {}, claim.attempt, "child"
    ),
    "failed: step=model; reason=429": lambda store, db, claim: store.postpone(
        *held(claim), reason="429", max_tries=1
    ),
    "was cancelled.": lambda store, db, claim: store.rewind("child", claim.turn_id),
    "was deleted.": lambda store, db, claim: store.delete("child"),
    "was deleted": lambda store, db, claim: store.erase("child"),
}


@pytest.mark.parametrize("end", ENDS)
def test_however_a_sub_agent_ends_its_parent_goes_on(admin, db, end):
    delegated(admin, asked(admin))
    ENDS[end](admin, db, admin.claim("worker"))
    assert admin.claim("worker").task_id == "t"
    assert states(admin) == ["error"]
    assert told(admin)[-1].rstrip(".") == f"The sub-agent {end}".rstrip(".")


def test_a_sub_agent_that_ends_while_its_parent_is_locked_reports_afterwards(store, db):
    delegated(store, asked(store))
    claim = store.claim("worker")
    with db.transaction():
        turnlog.Store(db).append_event("t", "trace.note", {})
        answered(store, claim)
        assert store.claim("worker") is None
    assert store.claim("worker").task_id == "t"
    assert told(store) == ["Go", "Done"]


@pytest.mark.parametrize("timeout", [0, 50 * INSTANT])
def test_a_sub_agent_that_runs_out_of_time_is_cancelled(store, timeout):
    claim = asked(store)
    store.spawn("t", *called(store, claim, "a"), "child", user("Help"), wait=True, timeout=timeout)
    time.sleep(timeout)
    assert store.claim("worker") is None
    assert (told(store), store.queue("child")) == (["Go", TIMED_OUT], [])


def test_a_sub_agent_reports_only_when_its_own_calls_have_come_back(store):
    delegated(store, asked(store))
    delegated(store, store.claim("worker"), "grandchild")
    grandchild = store.claim("worker")
    answered(store, asked(store, "Any news?", "next", task="child"), "Not yet")
    assert causes(store) == [("q", "results")]
    answered(store, grandchild)
    answered(store, store.claim("worker"), "All done")
    assert told(store) == ["Go", "All done"]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_redacting_a_sub_agents_reply_takes_it_from_its_parent(store, admin, db, is_hidden):
    delegated(store, asked(store))
    answered(store, store.claim("worker"), "The card is 4111 1111")
    if is_hidden:
        store.regenerate("t", "q")
    admin.redact("child", store.messages("child")[-1].seq)
    assert tables_holding(db, "4111 1111") == []


@pytest.mark.parametrize("seq", [1, 3], ids=["question", "reply"])
def test_retracting_what_a_sub_agent_works_for_cancels_it(store, seq):
    delegated(store, asked(store))
    store.retract("t", seq)
    assert store.queue() == []


def moved_on(store):
    answered(store, asked(store, "Well?", "next"), "Soon")


@pytest.mark.parametrize("how", ["handed off", "handed off, then failed", "overdue"])
def test_a_late_result_reaches_the_model_under_a_window_until_it_is_redacted(store, admin, db, how):
    claim = asked(store)
    [call] = called(store, claim, "a")
    if how == "overdue":
        store.dispatch(*held(claim), call)
        insert(db, "delivery_expired", {}, claim.attempt)
    else:
        store.hand_off("t", call, claim.attempt)
        (store.fail if "failed" in how else store.proceed)(*held(claim))
    moved_on(store)
    late = store.answer("t", call, "Ready at shelf 41")
    [woken] = store.queue("t")
    assert woken.turn_id != "q"
    assert "Ready at shelf 41" in store.context_json("t", last_turns=1)
    admin.redact("t", late.seq)
    assert not tables_holding(db, "shelf 41")


@pytest.mark.parametrize("is_error", [False, True], ids=["in its format", "neutral"])
def test_the_result_of_a_call_that_a_version_hid_is_there_after_switching_back(store, is_error):
    call = parked(store)
    store.regenerate("t", "q")
    answered(store, store.claim("worker"))
    store.answer("t", call, "Exported", is_error)
    assert (store.queue("t"), "Exported" in store.context_json("t")) == ([], False)
    store.switch("t", "q")
    assert told(store)[1].endswith("Exported")


def test_stop_reaches_a_sub_agent_that_the_user_has_moved_on_from_and_nobody_speaks(store):
    delegated(store, asked(store))
    asked(store, "Forget it", "next")
    assert store.stop("t") == 1
    assert (store.claim("worker"), store.queue(), states(store)) == (None, [], ["error"])
