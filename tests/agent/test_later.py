"""postpone, retry and wake, and what a version says of hidden effects."""

from datetime import UTC, datetime, timedelta

import pytest

import turnlog
from tests.agent.steps import answered, asked, called, causes, insert, states, told
from tests.agent.test_finish import LIMIT
from tests.support.checks import NOTICE, PLACEHOLDER, assert_both_views, every_format, held
from tests.support.every_event import tables_holding
from tests.support.finishes import stopped
from tests.support.screen import Screen
from tests.support.talk import assistant, shown, user

PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)


def refunded(store, format="openai_chat"):
    """A claim on a turn that has run a guarded call."""
    claim = asked(store, format=format)
    [call] = called(store, claim, "a", format=format)
    store.dispatch(*held(claim), call)
    return claim, store.answer("t", call, "Refunded 7")


def test_a_postponed_turn_keeps_its_place_and_shows_only_in_queue_feed_and_status(store, db):
    claim, screen = asked(store), Screen("t")
    store.submit("t", user("More"), "next")
    store.delta("t", "Let me", attempt=claim.attempt)
    screen.catch_up(store)
    assert store.postpone(*held(claim), 3600) == store.postpone(*held(claim), 3600)
    assert store.claim("worker") is None
    assert causes(store) == [("q", "time"), ("next", "earlier_turn")]
    assert_both_views(store, [("user", "Go"), ("user", "More")])
    screen.assert_is_current(store)
    turns = [(turn.waits_for, turn.due_at) for turn in screen.rows("turn")]
    assert turns == [(entry.waits_for, entry.due_at) for entry in store.queue("t")]
    assert db.execute("SELECT postponed, leased FROM turnlog.status").fetchone() == (1, 0)
    with pytest.raises(turnlog.StaleAttempt):
        store.delta("t", " see", attempt=claim.attempt)
    store.requeue("t", "q")
    assert store.claim("worker").turn_id == "q"


def test_a_postponement_is_no_lapse_also_by_a_plain_insert(store, db):
    store.submit("t", user("Go"))
    for _ in range(4):
        claim = store.claim("worker", max_attempts=2)
        assert not claim.alone
        insert(db, "delivery_postponed", {"delay": 0}, claim.attempt)
    answered(store, store.claim("worker"))


def test_failed_tries_back_off_and_only_those_in_a_row_fail_the_turn(store):
    claim, delays = asked(store), []
    for number in range(5):
        if number == 3:
            store.answer("t", *called(store, claim, "a"), "Sunny")
        store.postpone(*held(claim), reason="429", max_tries=4)
        if entry := next((e for e in store.queue("t") if e.due_at), None):
            delays.append((entry.due_at - entry.since).total_seconds())
        store.requeue("t", "q")
        claim = store.claim("worker")
    assert delays == pytest.approx([1, 2, 4, 1, 2], rel=0.35)
    store.postpone(*held(claim), reason="429", max_tries=3)
    assert told(store)[-1] == "Previous execution failed: step=model; reason=429"


@pytest.mark.parametrize("delay", [-1, "soon", 1e30, [1]])
def test_a_delay_that_is_no_time_is_refused(store, delay):
    claim = asked(store)
    with pytest.raises(turnlog.InvalidInput, match="delay"):
        store.append_event("t", "delivery_postponed", {"delay": delay}, attempt=claim.attempt)


@every_format
@pytest.mark.parametrize("ending", ["fail", "cancel"])
def test_a_retry_keeps_the_results_and_takes_away_what_the_end_left(store, format, ending):
    (claim, _), screen = refunded(store, format), Screen("t")
    before = store.context("t", format)
    store.delta("t", "I have ref", attempt=claim.attempt)
    getattr(store, ending)(*held(claim))
    screen.catch_up(store)
    ended = store.context("t", format)
    assert store.retry("t") == store.retry("t")
    assert (shown(store, "t"), told(store)) == ([("user", "Go")], ["Go", "Refunded 7"])
    screen.assert_is_current(store)
    todo = store.proceed(*held(store.claim("worker")), format, held=ended)
    assert (todo.action, todo.context) == ("reply", before)
    assert store.context("t", format, at_seq=ended.seq) == ended
    with pytest.raises(turnlog.StaleAttempt):
        store.complete(*held(claim))


@every_format
def test_a_retry_asks_again_after_a_reply_that_was_no_answer(store, format):
    claim = asked(store, format=format)
    store.append("t", stopped(format, LIMIT[format]), format, attempt=claim.attempt)
    assert shown(store, "t")[-1][1] == NOTICE
    store.retry("t")
    claim = store.claim("worker")
    assert store.proceed(*held(claim), format).action == "reply"
    answered(store, claim)
    assert_both_views(store, [("user", "Go"), ("assistant", "Done")])


def test_a_retry_asks_again_for_an_approval_that_a_cancel_withdrew(store):
    claim = asked(store)
    store.request_approval(*held(claim), called(store, claim, "a"))
    store.cancel("t")
    assert states(store) == ["withdrawn"]
    store.retry("t")
    assert store.proceed(*held(store.claim("worker"))).reason == "waiting"
    assert causes(store) == [("q", "approval")]


def test_only_a_last_turn_that_ended_badly_and_has_its_question_is_retried(store):
    with pytest.raises(turnlog.NotFound):
        store.retry("t")
    store.fail(*held(asked(store)))
    claim = asked(store, "More", "next")
    for move in (lambda: None, lambda: store.cancel("t") and store.retract("t", claim.attempt - 1)):
        move()
        with pytest.raises(turnlog.WrongState):
            store.retry("t")


def test_a_fork_and_a_rebuild_keep_what_was_postponed_retried_and_woken(store, admin):
    claim = asked(store)
    store.delta("t", "Let me", attempt=claim.attempt)
    store.postpone(*held(claim), 0)
    store.fail(*held(store.claim("worker")))
    store.retry("t")
    answered(store, store.claim("worker"))
    store.wake("t", "Follow up", turn_id="woken")
    store.postpone(*held(store.claim("worker")), 3600)
    store.wake("t", "Once more", FUTURE)
    queue = store.queue("t")
    store.fork("t", "copy")
    admin.rebuild("t")
    assert (store.queue("t"), store.queue("copy")) == (queue, [])
    assert told(store, "copy") == told(store) == ["Go", "Done", "Follow up"]
    assert shown(store, "copy") == shown(store, "t") == [("user", "Go"), ("assistant", "Done")]


@pytest.mark.parametrize("at", [None, PAST])
def test_only_the_model_gets_the_note_of_a_woken_turn(store, at):
    answered(store, asked(store))
    wake = "t", "Ask about the parcel", at, "woken"
    first = store.wake(*wake, meta={"kind": "follow-up"})
    claim = store.claim("worker")
    assert (claim.turn_id, claim.meta["kind"]) == ("woken", "follow-up")
    assert store.proceed(*held(claim)).action == "reply"
    answered(store, claim, "Has it come?")
    assert store.wake(*wake, meta={"kind": "follow-up"}) == first
    assert told(store) == ["Go", "Done", "Ask about the parcel", "Has it come?"]
    assert [text for _, text in shown(store, "t")] == ["Go", "Done", "Has it come?"]
    assert "parcel" not in str([store.feed("t"), store.search("parcel")])
    assert store.claim("worker") is None


def test_a_scheduled_turn_holds_up_nothing_and_can_be_withdrawn(store, db):
    store.wake("t", "Ask about the parcel", FUTURE, "later")
    [entry] = store.queue("t")
    assert (entry.delivery_status, entry.waits_for, entry.due_at) == ("scheduled", "time", FUTURE)
    assert db.execute("SELECT scheduled, pending FROM turnlog.status").fetchone() == (1, 0)
    answered(store, asked(store))
    assert told(store) == ["Go", "Done"]
    assert store.cancel("t", "later") == store.cancel("t", "later")
    assert (store.queue("t"), tables_holding(db, "parcel")) == ([], [])


def test_a_scheduled_turn_opens_only_for_its_own_tenants_workers(store):
    store.for_tenant("acme").wake("t", "Now", PAST)
    assert store.claim("worker") is None
    assert store.claim("worker", any_tenant=True).tenant == "acme"


@pytest.mark.parametrize("how", ["redact", "redact when open", "delete", "erase"])
def test_a_note_that_is_removed_leaves_no_copy_and_wakes_nobody(store, admin, db, how):
    seq = store.wake("t", "Ask about the parcel", PAST).seq
    if how == "redact when open":
        store.postpone(*held(store.claim("worker")), 0)
        seq = next(event.seq for event in store.events("t") if "parcel" in str(event.data))
    admin.redact("t", seq) if how.startswith("redact") else getattr(admin, how)("t")
    assert store.claim("worker") is None
    assert (store.queue(), tables_holding(db, "parcel")) == ([], [])


def test_an_operator_replies_in_a_turn_that_no_worker_gets_and_through_the_gate(store):
    answered(store, asked(store))
    turn = store.wake("t", "An operator writes", queued=False).turn_id
    assert store.claim("worker") is None
    store.append("t", assistant("Secret"), turn_id=turn, meta={"message_type": "draft"})
    assert shown(store, "t")[-1][1] == told(store)[-1] == PLACEHOLDER


def test_a_note_does_not_withdraw_an_approval(store):
    claim = asked(store)
    store.request_approval(*held(claim), called(store, claim, "a"))
    store.wake("t", "Follow up", claim.lease_until - timedelta(days=1), "woken")
    assert store.claim("worker") is None
    assert causes(store) == [("q", "approval"), ("woken", "earlier_turn")]


@every_format
@pytest.mark.parametrize("how", ["regenerate", "rewind"])
def test_a_version_is_told_once_of_the_guarded_calls_that_it_hides(store, format, how):
    claim, _ = refunded(store, format)
    store.answer("t", *called(store, claim, "b", format=format), "Harmless")
    answered(store, claim)
    getattr(store, how)("t", "q")
    if how == "rewind":
        store.submit("t", user("Go"))
    store.postpone(*held(store.claim("worker")), 0)
    assert store.proceed(*held(store.claim("worker")), format).action == "reply"
    question, note = told(store)
    assert (question, shown(store, "t")) == ("Go", [("user", "Go")])
    assert note.endswith('\n- look_up with {"q":1}: it returned "Refunded 7"')
    assert note.count("look_up") == 1


def test_redacting_a_result_takes_it_from_what_each_version_was_told(store, admin, db):
    claim, result = refunded(store)
    answered(store, claim)
    store.regenerate("t", store.regenerate("t", "q").turn_id)
    admin.redact("t", result.seq)
    assert tables_holding(db, "Refunded") == []


@pytest.mark.parametrize("ending", ["fail", "cancel"])
def test_a_retry_hands_out_no_call_of_a_turn_that_was_dispatched_whole(store, ending):
    claim = asked(store)
    called(store, claim, "a")
    store.dispatch(*held(claim))
    getattr(store, ending)(*held(claim))
    store.retry("t")
    assert store.proceed(*held(store.claim("worker"))).action == "reply"
    assert told(store)[-1].endswith("It may have run.")


def test_stop_cancels_each_unfinished_turn_with_its_sub_agents_but_no_scheduled_one(store):
    claim = asked(store)
    [call] = called(store, claim, "a")
    store.spawn("t", call, "child", user("Help"), wait=True)
    store.submit("t", user("And this"), "next")
    store.wake("t", "Follow up", datetime.now(UTC) + timedelta(days=1), "later")
    assert store.for_tenant("other").stop("t") == store.stop("unknown") == 0
    assert (store.stop("t"), store.stop("t")) == (2, 0)
    assert [m.turn_ending for m in store.messages("t")] == ["cancelled"] * 2
    assert (causes(store), store.claim("worker")) == ([("later", "time")], None)


@pytest.mark.parametrize("hide", ["retract", "redact"])
@pytest.mark.parametrize("cause", ["approval", "results", "outcome"])
def test_hiding_the_reply_that_a_turn_waits_on_cancels_the_turn(store, admin, db, cause, hide):
    claim = asked(store)
    [call] = called(store, claim, "a")
    if cause == "approval":
        store.request_approval(*held(claim), [call])
    elif cause == "results":
        store.hand_off("t", call, claim.attempt)
        store.proceed(*held(claim))
    else:
        store.dispatch(*held(claim), call)
        insert(db, "delivery_expired", {}, claim.attempt)
    assert causes(store) == [("q", cause)]
    getattr(admin, hide)("t", store.tool_calls("t")[0].seq)
    assert (causes(store), store.messages("t")[0].turn_ending) == ([], "cancelled")
    store.retry("t")
    assert store.proceed(*held(store.claim("worker"))).action == "reply"


@pytest.mark.parametrize("is_worker_lost", [False, True])
def test_a_retry_waits_for_the_guarded_tool_that_a_stop_left_running(store, db, is_worker_lost):
    claim, screen = asked(store), Screen("t")
    [call] = called(store, claim, "a")
    store.dispatch(*held(claim), call)
    if is_worker_lost:
        insert(db, "delivery_expired", {}, claim.attempt)
    store.stop("t")
    store.retry("t")
    screen.assert_is_current(store)
    if not is_worker_lost:
        [entry] = store.queue("t")
        assert (entry.waits_for, store.claim("worker")) == ("time", None)
        assert timedelta(minutes=4) < entry.due_at - entry.since < timedelta(minutes=6)
        store.answer("t", call, "Refunded")
    assert store.proceed(*held(store.claim("worker"))).action == "reply"
    assert told(store)[-1].endswith("It may have run." if is_worker_lost else "Refunded")


def test_a_turn_that_was_withdrawn_is_not_scheduled_again_in_name_only(store):
    at = datetime.now(UTC) + timedelta(days=1)
    store.wake("t", "Follow up", at, "later")
    store.cancel("t", "later")
    with pytest.raises(turnlog.KeyConflict, match="was withdrawn"):
        store.wake("t", "Follow up", at + timedelta(days=1), "later")


def test_a_claimed_turn_whose_question_is_retracted_runs_no_call(store):
    claim = asked(store)
    called(store, claim, "a")
    store.retract("t", 1)
    assert store.proceed(*held(claim)).reason == "cancelled"
