"""Every move of a delivery claim from every state, and the fence around its worker."""

import pytest

from tests.support.checks import (
    NOTICE,
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
    held,
    lapse,
)
from tests.support.talk import assistant, calls, result, said, shown, user
from turnlog import InvalidInput, KeyConflict, StaleAttempt, TurnEnded, WrongState

ENDINGS = {"complete": "completed", "fail": "failed", "cancel": "cancelled"}
LEASED = {"suspend": "waiting", **ENDINGS}
EDGES = {
    "pending": ENDINGS,
    "claimed": {"renew": "claimed", "dispatch": "dispatched", **LEASED},
    "dispatched": {"renew": "dispatched", **LEASED},
    "waiting": {"requeue": "pending", **ENDINGS},
    "outcome_unknown": {"requeue": "pending", **ENDINGS},
    "completed": {},
    "failed": {},
    "cancelled": {},
}
MOVE_INTO = {"dispatched": "dispatch", "waiting": "suspend"} | {v: k for k, v in ENDINGS.items()}
MOVES = ["renew", "dispatch", "suspend", "requeue", *ENDINGS]


def statuses(store):
    return [m.delivery_status for m in store.messages("t") if m.role == "user"]


def submit(store, *numbers):
    for n in numbers:
        store.submit("t", user(f"q{n}"), str(n))


def reach(store, state):
    """Bring turn 1 to a state, and return its attempt."""
    submit(store, 1)
    if state == "pending":
        return None
    claim = store.claim("w")
    if state == "outcome_unknown":
        store.dispatch(*held(claim))
        lapse(store, claim)
        assert store.claim("w") is None
    elif state != "claimed":
        getattr(store, MOVE_INTO[state])(*held(claim))
    assert statuses(store) == [state]
    return claim.attempt


@pytest.mark.parametrize(
    ("state", "move", "after"), [(s, *edge) for s in EDGES for edge in EDGES[s].items()]
)
def test_each_move_is_one_event_and_leads_to_its_state(store, state, move, after):
    attempt = reach(store, state)
    before = len(store.events("t"))
    assert getattr(store, move)("t", "1", attempt).seq == before + 1
    assert statuses(store) == [after]
    unfinished = [] if after in ENDINGS.values() else [after]
    assert [entry.delivery_status for entry in store.queue()] == unfinished


@pytest.mark.parametrize("state", EDGES)
def test_any_other_move_is_refused(store, state):
    attempt = reach(store, state)
    log = store.events("t")
    repeats = {MOVE_INTO.get(state), "requeue" if state == "pending" else None}
    for move in set(MOVES) - set(EDGES[state]) - repeats:
        with pytest.raises((WrongState, StaleAttempt, TurnEnded, KeyConflict)):
            getattr(store, move)("t", "1", attempt)
    assert store.events("t") == log


@pytest.mark.parametrize("state", MOVE_INTO)
def test_a_move_whose_reply_was_lost_can_be_sent_again(store, state):
    attempt = reach(store, state)
    log = store.events("t")
    assert getattr(store, MOVE_INTO[state])("t", "1", attempt).seq == log[-1].seq
    assert store.events("t") == log


@pytest.mark.parametrize("state", EDGES)
def test_only_a_pending_or_leased_turn_holds_up_the_next(store, state):
    reach(store, state)
    submit(store, 2)
    claim = store.claim("other")
    expected = {"pending": "1", "claimed": None, "dispatched": None}.get(state, "2")
    assert (claim and claim.turn_id) == expected


@pytest.mark.parametrize("state", ["pending", "claimed", "dispatched", "waiting"])
def test_a_cancel_needs_no_attempt(store, state):
    attempt = reach(store, state)
    store.cancel("t", "1")
    assert statuses(store) == ["cancelled"]
    with pytest.raises(TurnEnded):
        store.delta("t", "more", turn_id="1", attempt=attempt)


@pytest.mark.parametrize("state", ["waiting", "outcome_unknown"])
def test_a_turn_cannot_be_requeued_once_a_later_one_was_claimed(store, state):
    reach(store, state)
    submit(store, 2)
    store.complete(*held(store.claim("w")))
    with pytest.raises(WrongState):
        store.requeue("t", "1")


@pytest.mark.parametrize("state", ["waiting", "outcome_unknown"])
def test_a_requeued_turn_goes_before_later_pending_ones(store, state):
    attempt = reach(store, state)
    submit(store, 2)
    store.requeue("t", "1")
    claim = store.claim("w")
    assert (claim.turn_id, claim.claims) == ("1", 2)
    assert claim.attempt > attempt


def test_a_late_ending_settles_an_unknown_outcome_while_a_later_turn_runs(store):
    attempt = reach(store, "outcome_unknown")
    submit(store, 2)
    store.claim("w")
    store.complete("t", "1", attempt)
    assert statuses(store) == ["completed", "claimed"]


def test_claim_records_the_expiry_that_it_finds(store):
    submit(store, 1)
    lapse(store, store.claim("first"))
    claim = store.claim("second")
    assert [e.event_type for e in store.events("t")][-2:] == [
        "delivery_expired",
        "delivery_claimed",
    ]
    [entry] = store.queue("t")
    assert (entry.worker, entry.attempt, entry.claims) == ("second", claim.attempt, 2)
    assert entry.lease_until == claim.lease_until


def test_renew_extends_the_lease(store):
    submit(store, 1)
    claim = store.claim("w", 60)
    store.renew(*held(claim), 3600)
    extended = store.queue()[0].lease_until - store.events("t")[-1].created_at
    assert round(extended.total_seconds() / 60) == 60


@pytest.mark.parametrize("successor", ["holds the turn", "holds the next turn"])
def test_a_worker_whose_lease_ran_out_is_refused_even_under_the_same_name(store, successor):
    submit(store, 1, 2)
    old = store.claim("w")
    lapse(store, old)
    new = store.claim("w")
    if successor == "holds the next turn":
        store.complete(*held(new))
        new = store.claim("w")
    log = store.events("t")
    for turn_id in {None, "1", new.turn_id}:
        with pytest.raises((StaleAttempt, TurnEnded)):
            store.append("t", assistant("zombie"), turn_id=turn_id, attempt=old.attempt)
        with pytest.raises((StaleAttempt, TurnEnded)):
            store.delta("t", "zombie", turn_id=turn_id, attempt=old.attempt)
        for move in (store.renew, store.dispatch, store.suspend, store.complete, store.fail):
            with pytest.raises((StaleAttempt, TurnEnded)):
                move("t", turn_id, old.attempt)
    assert store.events("t") == log


@pytest.mark.parametrize(
    "write",
    [
        lambda s: s.append("t", assistant("a")),
        lambda s: s.append("t", calls("openai_chat", "a")),
        lambda s: s.delta("t", "a"),
        lambda s: s.complete("t", "1"),
        lambda s: s.fail("t", "1"),
    ],
)
def test_a_write_to_a_claimed_turn_needs_the_attempt(store, write):
    reach(store, "claimed")
    with pytest.raises(StaleAttempt):
        write(store)


@every_format
def test_a_turn_submitted_meanwhile_leaves_the_running_one_untouched(store, format):
    store.submit("t", user("q1"), format=format)
    first = store.claim("w")
    before = store.context_json("t", format)
    store.submit("t", user("q2"), format=format)
    assert store.context_json("t", format) == before
    assert store.append("t", assistant("a1"), format, attempt=first.attempt).turn_id == "~1"
    assert_story(store, exchanges(1))
    store.complete(*held(first))
    store.claim("w")
    assert_both_views(store, [*exchanges(1), ("user", "q2")])


@pytest.mark.parametrize(("max_attempts", "claims"), [(1, 1), (3, 3), (None, 5)])
def test_a_turn_that_kills_every_worker_fails_and_the_next_runs(store, max_attempts, claims):
    submit(store, 1, 2)
    for count in range(1, claims + 1):
        claim = store.claim("w", max_attempts=max_attempts)
        assert (claim.turn_id, claim.claims) == ("1", count)
        lapse(store, claim)
    assert store.claim("w", max_attempts=max_attempts).turn_id == "2"
    assert statuses(store) == ["failed", "claimed"]
    assert shown(store, "t") == [("user", "q1"), ("assistant", NOTICE), ("user", "q2")]
    line = "Previous execution failed: step=delivery; reason=lease expired"
    assert_story(store, [("user", "q1"), ("user", line), ("user", "q2")])


def test_waiting_for_approvals_uses_up_no_attempts(store):
    submit(store, 1)
    for _ in range(3):
        store.suspend(*held(store.claim("w", max_attempts=2)))
        store.requeue("t", "1")
    lapse(store, store.claim("w", max_attempts=2))
    assert store.claim("w", max_attempts=2).claims == 5


@every_format
def test_the_next_attempt_keeps_complete_messages_and_drops_the_partial_one(store, format):
    submit(store, 1)
    claim = store.claim("w")
    store.append("t", calls(format, "a", text="Looking."), format, attempt=claim.attempt)
    store.append("t", result(format, "a", "r"), format)
    store.delta("t", "Hel", attempt=claim.attempt)
    lapse(store, claim)
    assert shown(store, "t")[-1] == said(store.context("t"))[-1] == ("assistant", "Hel")
    claim = store.claim("w")
    kept = [("user", "q1"), ("assistant", "Looking.")]
    assert_story(store, [*kept, ("call", "a"), ("result", "a", "r")])
    assert shown(store, "t") == kept
    store.delta("t", "Hello", attempt=claim.attempt)
    assert_both_views(store, [*kept, ("assistant", "Hello")])


@every_format
def test_imported_conversations_are_handed_to_no_worker(store, format):
    chat(store, 1, format=format)
    store.append("t", user("never answered"), format)
    assert statuses(store) == [None, None]
    assert (store.claim("w"), store.queue()) == (None, [])
    with pytest.raises(WrongState):
        store.requeue("t", "1")


def test_a_retried_submit_does_not_queue_its_turn_again(store):
    first = store.submit("t", user("q"), "1")
    store.complete(*held(store.claim("w")))
    assert store.submit("t", user("q"), "1") == first
    assert store.claim("w") is None


def test_claim_takes_the_task_that_has_waited_longest_or_the_one_named(store):
    for task in "cabd":
        store.submit(task, user("q"))
    assert store.claim("w", task_id="b").task_id == "b"
    assert [store.claim("w").task_id for _ in range(3)] == ["c", "a", "d"]


@pytest.mark.parametrize("terms", [{"lease": 0}, {"lease": -1}, {"max_attempts": 0}])
def test_a_claim_on_impossible_terms_is_refused(store, terms):
    submit(store, 1)
    with pytest.raises(InvalidInput, match=next(iter(terms))):
        store.claim("w", **terms)
    assert statuses(store) == ["pending"]


def test_submitting_an_imported_and_answered_turn_is_a_retry_and_queues_nothing(store):
    imported = store.append("t", user("q1"), turn_id="1")
    store.append("t", assistant("a1"))
    assert store.submit("t", user("q1"), "1") == imported
    assert store.claim("w") is None


def test_a_question_retracted_while_pending_is_handed_to_no_worker(store):
    submit(store, 1, 2)
    store.retract("t", 1)
    assert store.claim("w").turn_id == "2"
    assert_both_views(store, [("user", "q2")])


def test_a_lease_that_is_over_is_refused_before_any_claim_finds_it(store):
    submit(store, 1)
    claim = store.claim("w")
    lapse(store, claim)
    with pytest.raises(StaleAttempt):
        store.append("t", assistant("late"), attempt=claim.attempt)
    with pytest.raises(StaleAttempt):
        store.renew(*held(claim))
