"""A message that comes while its task is busy."""

import pytest

import turnlog
from tests.support.checks import assert_story, at_once, held
from tests.support.talk import assistant, calls, user


@pytest.fixture
def claim(store):
    store.submit("t", user("Go"), "first")
    return store.claim("worker", 600)


def states(store):
    return {m.turn_id: m.delivery_status for m in store.messages("t") if m.role == "user"}


def test_reject_stores_nothing_while_a_turn_is_claimed_or_pending(store):
    first = store.submit("t", user("Go"), "first", if_busy="reject")
    for _ in ("pending", "claimed"):
        with pytest.raises(turnlog.WrongState, match="busy"):
            store.submit("t", user("More"), if_busy="reject")
        assert store.submit("t", user("Go"), "first", if_busy="reject") == first
        store.claim("worker")
    store.cancel("t", "first")
    store.submit("t", user("More"), "second", if_busy="reject")
    assert states(store) == {"first": "cancelled", "second": "pending"}


def test_of_messages_that_reject_at_once_one_is_taken(store, dsn_as):
    at_once(dsn_as("turnlog_service"), lambda s, n: s.submit("t", user("Go"), if_busy="reject"))
    assert len(store.queue("t")) == 1


def test_interrupt_cancels_the_running_turn_and_its_retry_cancels_nothing(store, claim):
    store.delta("t", "Hal", attempt=claim.attempt)
    receipt = store.submit("t", user("Stop"), "second", if_busy="interrupt")
    with pytest.raises(turnlog.TurnEnded):
        store.advance(*held(claim))
    store.claim("worker")
    assert store.submit("t", user("Stop"), "second", if_busy="interrupt") == receipt
    assert states(store) == {"first": "cancelled", "second": "claimed"}
    assert store.messages("t")[1].status == "interrupted"


def test_an_unknown_policy_is_refused(store):
    with pytest.raises(turnlog.InvalidInput, match="if_busy must be"):
        store.submit("t", user("Go"), if_busy="wait")


def test_advance_passes_over_a_queued_message_and_writes_nothing(store, claim):
    store.submit("t", user("Later"))
    before = store.events("t")
    assert store.advance(*held(claim)) == claim
    assert store.events("t") == before
    with pytest.raises(turnlog.StaleAttempt):
        store.advance("t", "first", claim.attempt + 1)


def test_a_steering_message_stands_after_the_step_that_it_came_in(store, claim):
    receipt = store.submit("t", user("In French"), "second", if_busy="steer")
    store.append("t", calls("openai_chat", "a"), attempt=claim.attempt)
    assert store.advance(*held(claim)) == claim
    store.answer("t", store.open_calls("t")[0].call, "Sunny")
    step = [("user", "Go"), ("call", "a"), ("result", "a", "Sunny")]
    assert_story(store, step)

    steered = store.advance(*held(claim))
    assert states(store) == {"first": "completed", "second": "claimed"}
    assert store.queue("t")[0].worker == "worker"
    assert store.advance(*held(claim)) == store.advance(*held(steered)) == steered
    assert store.submit("t", user("In French"), "second", if_busy="steer") == receipt
    store.append("t", assistant("Beau"), attempt=steered.attempt)
    assert_story(store, [*step, ("user", "In French"), ("assistant", "Beau")])


def test_advance_takes_all_that_was_sent_up_to_the_last_steering_message(store, claim):
    for turn, if_busy in [("a", "steer"), ("b", "queue"), ("c", "steer"), ("d", "queue")]:
        store.submit("t", user(turn), turn, if_busy=if_busy)
    assert store.advance(*held(claim)).turn_id == "c"
    assert list(states(store).values()) == [*["completed"] * 3, "claimed", "pending"]
    assert_story(store, [("user", text) for text in ("Go", "a", "b", "c")])


def test_a_steering_message_that_is_never_taken_is_an_ordinary_turn(store, claim):
    store.submit("t", user("In French"), "second", if_busy="steer")
    store.complete(*held(claim))
    second = store.claim("worker")
    assert second.turn_id == "second"
    assert store.advance(*held(second)) == second


def test_a_steering_message_that_was_withdrawn_is_not_taken(store, claim):
    store.retract("t", store.submit("t", user("Oops"), if_busy="steer").seq)
    assert store.advance(*held(claim)) == claim
