"""proceed says what a worker does next."""

import pytest

import turnlog
from tests.agent.steps import answered, asked, called, causes, states, told
from tests.support.checks import NOTICE, every_format, held, lapse
from tests.support.talk import assistant, said, shown, story, user


@every_format
def test_a_turn_goes_from_reply_to_run_to_reply_to_complete(store, format):
    claim = asked(store, format=format)
    first = store.proceed(*held(claim), format)
    assert (first.action, first.claim, first.context) == (
        "reply",
        claim,
        store.context("t", format),
    )
    [call] = called(store, claim, "a", format=format)
    todo = store.proceed(*held(claim), format, held=first.context)
    assert (todo.action, todo.calls, todo.context) == ("run", store.open_calls("t"), None)
    store.answer("t", call, "Sunny")
    todo = store.proceed(*held(claim), format, held=first.context)
    assert (todo.action, todo.context) == ("reply", store.context("t", format))
    store.append("t", assistant("Done", format), format, attempt=claim.attempt)
    before = store.events("t")
    assert store.proceed(*held(claim), format, held=todo.context).action == "complete"
    assert store.events("t") == before
    for _ in range(2):
        assert store.proceed(*held(claim), done=True).reason == "completed"


def test_its_context_has_the_estimate_and_keeps_to_the_limits(store):
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    store.append("t", [{"role": "user", "content": [picture]}, assistant("A cat")] * 2)
    claim = asked(store)
    window = {"max_tokens": 50_000, "limits": {"images": 1}}
    context = store.proceed(*held(claim), "openai_chat", **window).context
    cold = store.context("t", "openai_chat", **window)
    assert context == cold != store.context("t", "openai_chat", max_tokens=50_000)
    assert (context.tokens, context.exact) == (cold.tokens, True)
    assert context.tokens > 0
    assert store.proceed(*held(claim)).context.tokens is None


def test_a_model_that_repeats_a_call_is_stopped_and_a_retry_starts_the_count_again(store):
    claim = asked(store)
    for id in "abc":
        assert store.proceed(*held(claim), max_steps=3).action == "reply"
        store.answer("t", *called(store, claim, id), "Again")
    assert store.proceed(*held(claim), max_steps=3).reason == "failed"
    assert told(store)[-1] == "Previous execution failed: step=model; reason=max_steps"
    store.retry("t")
    assert store.proceed(*held(store.claim("worker")), max_steps=3).action == "reply"


def test_a_handler_that_returns_with_a_call_open_fails_its_turn(store):
    claim = asked(store)
    called(store, claim, "a")
    assert store.proceed(*held(claim), done=True).reason == "failed"
    assert (shown(store, "t")[-1][1], states(store)) == (NOTICE, ["stopped"])


def test_a_suspended_turn_stays_so_when_its_handler_returns(store):
    claim = asked(store)
    store.suspend(*held(claim))
    assert store.proceed(*held(claim), done=True).reason == "waiting"
    assert causes(store) == [("q", "requeue")]


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize("reason", ["cancelled", "lost", "deleted"])
def test_a_worker_that_no_longer_has_its_turn_is_told_why_and_writes_nothing(store, reason, done):
    claim = asked(store)
    if reason == "lost":
        lapse(store, claim)
    else:
        (store.cancel if reason == "cancelled" else store.delete)("t")
    before = store.events("t")
    assert store.proceed(*held(claim), done=done) == turnlog.Next("stop", reason, None, [], None)
    assert store.events("t") == before


def test_it_takes_a_steering_message_once_even_if_its_answer_was_lost(store):
    claim = asked(store)
    [call] = called(store, claim, "a")
    store.submit("t", user("In French"), "steer", if_busy="steer", meta={"by": "ann"})
    assert store.proceed(*held(claim)).claim == claim
    store.answer("t", call, "Sunny")
    todo = store.proceed(*held(claim))
    assert (todo.claim.turn_id, todo.claim.meta) == ("steer", {"by": "ann"})
    assert said(todo.context)[-1] == ("user", "In French")
    assert store.proceed(*held(claim)) == todo


def test_a_guarded_call_whose_result_was_lost_is_never_handed_out_again(store):
    claim = asked(store)
    store.dispatch(*held(claim), *called(store, claim, "a"))
    lapse(store, claim)
    assert store.claim("worker") is None
    assert (causes(store), states(store)) == ([("q", "outcome")], ["unknown"])
    store.requeue("t", "q")
    todo = store.proceed(*held(store.claim("worker")))
    assert todo.action == "reply"
    assert "It may have run" in story(todo.context)[-1][-1]


def test_the_result_of_a_stalled_worker_stands_and_its_successor_goes_on(store):
    stalled = asked(store)
    [call] = called(store, stalled, "a")
    lapse(store, stalled)
    claim = store.claim("other")
    assert store.answer("t", call, "First") == store.answer("t", call, "Second")
    answered(store, claim)
    assert told(store) == ["Go", "First", "Done"]


def test_a_question_sent_before_an_approval_was_asked_waits_for_the_decision(store):
    claim = asked(store, "Refund order 7")
    store.submit("t", user("thanks"), "thanks")
    [call] = called(store, claim, "a")
    store.request_approval(*held(claim), [call])
    assert store.claim("worker") is None
    assert causes(store) == [("q", "approval"), ("thanks", "earlier_turn")]
    store.decide("t", call, True)
    claim = store.claim("worker")
    store.answer("t", store.proceed(*held(claim)).calls[0].call, "Refunded")
    answered(store, claim)
    assert store.claim("worker").turn_id == "thanks"


def test_a_question_sent_after_it_withdraws_the_call_and_only_the_live_one_is_listed(store):
    claim = asked(store)
    [old] = called(store, claim, "a")
    store.request_approval(*held(claim), [old])
    claim = asked(store, "Make it order 8", "next")
    [live] = called(store, claim, "b")
    store.request_approval(*held(claim), [live])
    assert [call.call for call in store.open_calls("t")] == [live]
    assert states(store) == ["withdrawn", "open"]
    with pytest.raises(turnlog.WrongState):
        store.decide("t", old, True)


@pytest.mark.parametrize("why", ["it was suspended since", "its question is gone"])
def test_a_turn_that_no_decision_will_requeue_holds_up_no_other(store, why):
    claim = asked(store)
    store.submit("t", user("thanks"), "thanks")
    [call] = called(store, claim, "a")
    if why == "its question is gone":
        store.retract("t", 1)
    store.request_approval(*held(claim), [call])
    if why == "it was suspended since":
        store.requeue("t", "q")
        store.suspend(*held(store.claim("worker")))
    store.answer("t", call, "Done by hand")
    assert store.claim("worker").turn_id == "thanks"


def test_a_cancel_just_after_a_submit_cancels_the_new_turn(store):
    answered(store, asked(store))
    store.submit("t", user("More"), "new")
    assert store.cancel("t").turn_id == "new"
    assert store.claim("worker") is None


def test_another_tenant_can_make_none_of_the_moves(store):
    claim = asked(store)
    [call] = called(store, claim, "a")
    store.wake("t", "Later", turn_id="later", at=claim.lease_until)
    other, before = store.for_tenant("other"), store.events("t")
    for move in (
        lambda: other.proceed(*held(claim)),
        lambda: other.proceed(*held(claim), done=True),
        lambda: other.postpone(*held(claim)),
        lambda: other.retry("t"),
        lambda: other.wake("t", "Now"),
        lambda: other.cancel("t", "later"),
        lambda: other.hand_off("t", call, claim.attempt),
        lambda: other.spawn("t", call, "child", user("Help"), wait=True),
    ):
        with pytest.raises((turnlog.OtherTenant, turnlog.NotFound)):
            move()
    assert (store.events("t"), other.queue()) == (before, [])
