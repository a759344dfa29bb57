"""open_calls, answer, approvals, and the guard on one call."""

import json

import pytest

import turnlog
from tests.support.checks import assert_story, at_once, every_format, held, lapse, valid_context
from tests.support.talk import (
    DIALECTS,
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    items,
    result,
    story,
    user,
)

ASKED = "This tool call has not run. It needs approval, which has not been given."
APPROVED = "This tool call has not run. It was approved, but has not been started."


def calling(store, *ids, format="openai_chat", **options):
    """A claim on a turn whose reply has made these calls, and the calls' handles."""
    store.submit("t", user("Go", format), "q", format=format)
    claim = store.claim("worker", 600)
    store.append("t", calls(format, *ids, **options), format, attempt=claim.attempt)
    return claim, *(call.call for call in store.open_calls("t"))


def waiting(store, *ids):
    claim, *handles = calling(store, *ids)
    store.request_approval(*held(claim), handles)
    return claim, *handles


def approved(store):
    _, call = waiting(store, "a")
    store.decide("t", call, True)
    return store.claim("worker", 600), call


def status(store):
    return store.messages("t")[0].delivery_status


def results(store, task="t", **window):
    """What each format tells the model that the calls returned."""
    told = [
        [entry[2] for entry in story(valid_context(store, f, task, **window)) if len(entry) == 3]
        for f in FORMATS
    ]
    assert all(sorted(one) == sorted(told[0]) for one in told)
    return told[0]


@every_format
def test_a_call_in_any_format_is_listed_and_answered_for_every_format(store, format):
    _, first, second = calling(store, "a", "b", format=format)
    assert store.open_calls("t")[0] == turnlog.OpenCall(
        first, "q", "look_up", {"q": 1}, None, False, "a"
    )
    store.answer("t", second, {"degrees": 21})
    assert [call.call for call in store.open_calls("t", "q")] == [first]
    store.answer("t", first, "No such city", is_error=True)
    assert sorted(results(store)) == ["No such city", '{"degrees":21}']
    assert [(c.call, c.state) for c in store.tool_calls("t")] == [
        (first, "error"),
        (second, "answered"),
    ]
    assert store.open_calls("t") == []
    assert store.context("t") == store.context("t", format)


def test_calls_that_share_an_id_are_told_apart_also_after_an_export(store, db):
    store.append_event("t", "trace.note")
    _, _, second = calling(store, "a", "a")
    store.answer("t", second, "two")
    assert store.open_calls("t")[0].call != second
    db.execute("SELECT turnlog.append('copy', data, format) FROM turnlog.export('t')")
    assert [call.state for call in store.tool_calls("copy")] == ["open", "answered"]


@pytest.mark.parametrize(("written", "given"), [("", {}), ('{"q": ', '{"q": '), ("[1]", "[1]")])
def test_arguments_that_are_no_object_are_given_as_text(store, written, given):
    calling(store, "a", arguments=written)
    assert store.open_calls("t")[0].arguments == given


@pytest.mark.parametrize(("output", "told"), [(None, ""), ("a\0b", "a\ufffdb"), ("{}", "{}")])
def test_any_output_can_be_stored(store, output, told):
    _, call = calling(store, "a")
    store.answer("t", call, output)
    assert results(store) == [told]


def test_the_first_answer_stands_until_it_is_retracted(store, db):
    claim, call = calling(store, "a")
    first = store.answer("t", call, "sunny")
    store.cancel(*held(claim))
    query = "SELECT seq FROM turnlog.answer('t', %s, 'sunny')"
    assert db.execute(query, [call]).fetchone() == (first.seq,)
    assert store.answer("t", call, "rainy") == first
    assert results(store) == ["sunny"]
    store.retract("t", first.seq)
    store.answer("t", call, "rainy")
    assert results(store) == ["rainy"]


def test_a_handle_that_names_no_standing_call_is_not_found(store):
    _, call = calling(store, "a")
    for wrong in ("a", "", call[:7] + "0" * 16 + call[23:]):
        with pytest.raises(turnlog.NotFound, match="has no call"):
            store.answer("t", wrong, "x")
    store.rewind("t", "q")
    assert store.open_calls("t") == []
    with pytest.raises(turnlog.NotFound):
        store.answer("t", call, "x")


def test_a_retracted_denial_leaves_the_outcome_unknown(store):
    _, call = waiting(store, "a")
    store.retract("t", store.decide("t", call, False, "Too dear").seq)
    assert list(results(store)) == [UNKNOWN_OUTCOME]


def test_the_last_decision_requeues_the_turn_and_a_denial_answers_its_call(store):
    claim, yes, no = waiting(store, "a", "b")
    assert (status(store), store.claim("worker")) == ("waiting", None)
    with pytest.raises(turnlog.StaleAttempt):
        store.append("t", assistant("Done"), attempt=claim.attempt)
    store.decide("t", yes, True)
    assert status(store) == "waiting"
    store.decide("t", no, False, "Too dear")
    assert status(store) == "pending"
    assert [(call.call, call.approval) for call in store.open_calls("t")] == [(yes, "approved")]
    assert [call.approval for call in store.tool_calls("t")] == ["approved", "denied"]
    assert set(results(store)) == {
        APPROVED,
        "This tool call was denied, and has not run. Reason: Too dear",
    }
    assert store.claim("worker").turn_id == "q"


def test_a_result_in_a_providers_format_settles_a_waiting_call_too(store):
    waiting(store, "a")
    both = result("anthropic", "a", "From the browser")
    both["content"].append({"type": "text", "text": "Here"})
    store.append("t", both, "anthropic")
    assert [m.delivery_status for m in store.messages("t")] == ["pending", None]


def test_the_model_is_told_that_a_call_has_not_run_until_it_is_dispatched(store):
    claim, call = calling(store, "a")
    contexts = {format: store.context("t", format) for format in FORMATS}
    past = {contexts["anthropic"].seq: UNKNOWN_OUTCOME}

    def now_told(expected):
        assert results(store) == [expected]
        for format, before in contexts.items():
            contexts[format] = store.context("t", format, held=before)
            assert contexts[format] == store.context("t", format)
        past[contexts["anthropic"].seq] = expected
        store.fork("t", f"fork {len(past)}")
        assert results(store, f"fork {len(past)}") == [expected]

    store.request_approval(*held(claim), [call])
    now_told(ASKED)
    store.submit("t", user("And?"))
    now_told(ASKED)
    store.decide("t", call, True)
    now_told(APPROVED)
    store.dispatch(*held(store.claim("worker", 600)), call)
    now_told(UNKNOWN_OUTCOME)
    store.answer("t", call, "Sent")
    now_told("Sent")
    assert {seq: results(store, at_seq=seq)[0] for seq in past} == past


def test_dispatching_the_whole_turn_dispatches_what_was_approved(store):
    claim, _ = approved(store)
    store.dispatch(*held(claim))
    store.fork("t", "fork")
    assert results(store) == results(store, "fork") == [UNKNOWN_OUTCOME]
    assert store.open_calls("t")[0].dispatched


def test_a_later_turns_claim_cancels_a_turn_that_waits_for_approval(store):
    _, call = waiting(store, "a")
    store.submit("t", user("Never mind"), "later")
    with pytest.raises(turnlog.WrongState, match="waits for its calls"):
        store.append_event("t", "delivery_claimed", {"worker": "by hand", "lease": 60})
    assert status(store) == "waiting"
    assert store.claim("worker").turn_id == "later"
    assert status(store) == "cancelled"
    assert_story(
        store, [("user", "Go"), ("call", "a"), ("result", "a", ASKED), ("user", "Never mind")]
    )
    for verdict in (True, False):
        with pytest.raises(turnlog.WrongState, match="its turn has ended"):
            store.decide("t", call, verdict)


def test_a_plain_suspend_is_neither_cancelled_by_a_later_turn_nor_requeued_by_a_result(store):
    claim, call = approved(store)
    store.suspend(*held(claim))
    store.answer("t", call, "x")
    store.submit("t", user("Next"), "later")
    assert store.claim("worker").turn_id == "later"
    assert status(store) == "waiting"


@pytest.mark.parametrize("verdict", [True, False])
def test_a_decision_can_be_retried_but_not_changed(store, verdict):
    claim, call = calling(store, "a")
    with pytest.raises(turnlog.WrongState, match="not waiting for a decision"):
        store.decide("t", call, verdict)
    request = store.request_approval(*held(claim), [call])
    decision = store.decide("t", call, verdict, "Why")
    store.complete(*held(store.claim("worker")))
    before = store.events("t")
    assert store.request_approval(*held(claim), [call]) == request
    assert store.decide("t", call, verdict, "Why") == decision
    with pytest.raises(turnlog.KeyConflict, match="decided otherwise"):
        store.decide("t", call, not verdict, "Why")
    assert store.events("t") == before


def test_of_opposite_decisions_at_once_one_holds(store, dsn_as):
    _, call = waiting(store, "a")
    outcomes = at_once(dsn_as("turnlog_service"), lambda s, n: s.decide("t", call, n % 2 == 0))
    assert len({o for o in outcomes if isinstance(o, turnlog.Receipt)}) == 1
    assert sum(isinstance(o, turnlog.KeyConflict) for o in outcomes) == 4


def test_a_request_names_open_calls_of_one_reply_of_its_own_turn(store):
    claim, first, answered = calling(store, "a", "b")
    store.answer("t", answered, "x")
    store.append("t", calls("openai_chat", "c"), attempt=claim.attempt)
    later = store.open_calls("t")[-1].call
    for named, error in [
        ([], turnlog.InvalidInput),
        ([first, later], turnlog.InvalidInput),
        ([answered], turnlog.WrongState),
        (['x","y'], turnlog.NotFound),
    ]:
        with pytest.raises(error):
            store.request_approval(*held(claim), named)
    store.complete(*held(claim))
    store.submit("t", user("Next"))
    with pytest.raises(turnlog.InvalidInput, match="was not made in turn"):
        store.request_approval(*held(store.claim("worker")), [later])


def test_a_call_that_awaits_its_decision_cannot_be_dispatched_and_can_be_asked_about_again(store):
    _, call = waiting(store, "a")
    store.requeue("t", "q")
    claim = store.claim("worker")
    with pytest.raises(turnlog.WrongState, match="waiting for a decision"):
        store.dispatch(*held(claim), call)
    store.request_approval(*held(claim), [call])
    store.decide("t", call, True)
    assert status(store) == "pending"


def test_a_turn_is_redelivered_once_its_dispatched_call_has_a_result(store):
    claim, call = calling(store, "a")
    assert store.dispatch(*held(claim), call) == store.dispatch(*held(claim), call)
    store.answer("t", call, "Sent")
    lapse(store, claim)
    assert store.claim("worker").claims == 2


def test_a_turn_lost_during_dispatched_calls_waits_for_their_results(store):
    claim, *handles = calling(store, "a", "b")
    for call in handles:
        store.dispatch(*held(claim), call)
    lapse(store, claim)
    for call in handles:
        assert (store.claim("worker"), status(store)) == (None, "outcome_unknown")
        store.answer("t", call, "Sent")
    assert store.claim("worker").turn_id == "q"


@pytest.mark.parametrize("why", ["the whole turn was dispatched", "a later turn was claimed"])
def test_a_late_result_does_not_requeue_if(store, why):
    claim, call = calling(store, "a")
    store.dispatch(*held(claim), call)
    if "whole" in why:
        store.dispatch(*held(claim))
    else:
        store.submit("t", user("Next"))
    lapse(store, claim)
    store.claim("worker")
    store.answer("t", call, "Sent")
    assert status(store) == ("outcome_unknown" if "whole" in why else "completed")


def test_no_later_attempt_can_dispatch_a_call_again(store):
    claim, call = calling(store, "a")
    store.dispatch(*held(claim), call)
    lapse(store, claim)
    store.claim("worker")
    store.requeue("t", "q")
    with pytest.raises(turnlog.WrongState, match="may have run"):
        store.dispatch(*held(store.claim("worker")), call)


def test_the_ui_sees_each_calls_handle_and_approval_and_no_payload(store, dsn_as):
    _, call = waiting(store, "a")
    with turnlog.Store(dsn_as("turnlog_ui")) as ui:
        assert [(c.call, c.approval, c.dispatched) for c in ui.tool_calls("t")] == [
            (call, "asked", False)
        ]
        with pytest.raises(turnlog.PermissionDenied):
            ui.open_calls("t")


def test_a_calls_state_survives_the_redaction_of_its_moves_and_a_rebuild(store, admin):
    _, call = waiting(store, "a")
    decision = store.decide("t", call, True, "secret")
    admin.redact("t", decision.seq)
    admin.rebuild("t")
    assert results(store) == [APPROVED]
    assert "secret" not in json.dumps([event.data for event in store.events("t")])


@pytest.mark.parametrize("format", DIALECTS)
def test_an_answer_is_stored_as_its_call_s_format_would_send_it(store, format):
    store.append("t", [user("q", format), *calls(format, "a")], format)
    [call] = store.open_calls("t")
    receipt = store.answer("t", call.call, "Sunny")
    assert store.answer("t", call.call, "Sunny") == receipt
    stored = store.events("t")[-1]
    assert (stored.format, stored.data) == (format, items(store.context("t", format))[-1])
