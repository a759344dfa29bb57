"""`beat`: one statement for all the turns that a worker holds."""

import json

import pytest

import turnlog
from tests.support.checks import lapse
from tests.support.talk import shown, user


def claimed(store, task, lease=60):
    store.submit(task, user("Go"), "q")
    return store.claim("worker", lease, task_id=task)


def entry(claim, *texts, offset=None, **more):
    deltas = [{"text": text, "offset": offset} for text in texts]
    names = {"task_id": claim.task_id, "attempt": claim.attempt, "tenant": claim.tenant}
    return names | {"deltas": deltas} | more


def outcomes(setbacks):
    return {setback.task_id: setback.outcome for setback in setbacks}


def kinds(store, task):
    return [event.event_type for event in store.events(task)][2:]


def test_one_beat_carries_the_deltas_of_several_tenants(store):
    acme = store.for_tenant("acme")
    turns = [entry(claimed(store, "a"), "Hel", "lo"), entry(claimed(acme, "b"), "Hi")]
    assert store.beat(turns) == []
    assert shown(store, "a")[1:] + shown(acme, "b")[1:] == [
        ("assistant", "Hello"),
        ("assistant", "Hi"),
    ]


def test_a_turn_of_another_tenant_than_the_one_named_is_lost(store):
    claim = claimed(store.for_tenant("acme"), "t")
    assert outcomes(store.beat([entry(claim, "Hi", tenant=None)])) == {"t": "lost"}
    assert store.for_tenant("acme").beat([entry(claim, "Hi", tenant=None)]) == []


@pytest.mark.parametrize("text", ["a\0b", "\ud83d", "\ude00😀", "\\u0000 \\/u \\\\/ / é", '"\\'])
def test_any_text_is_stored_as_it_was_sent(store, db, text):
    turns = json.dumps([entry(claimed(store, "té"), text, meta={"note": text})])
    assert db.execute("SELECT * FROM turnlog.beat(%s::json)", [turns]).fetchall() == []
    delta = store.events("té")[-1]
    assert (delta.data["text"], delta.meta) == (text, {"note": text})


def test_a_lease_is_renewed_only_when_a_third_of_it_has_passed(store):
    fresh, due = claimed(store, "fresh", 60), claimed(store, "due", 39)
    assert store.beat([entry(fresh), entry(due)], 60) == []
    assert (kinds(store, "fresh"), kinds(store, "due")) == ([], ["delivery_renewed"])
    assert store.queue("due")[0].lease_until > fresh.lease_until


@pytest.mark.not_on_citus("the transaction's id is a worker node's")
def test_watching_takes_no_lock_and_writes_nothing(store, db):
    turns = [entry(claimed(store, "t"))]
    with db.transaction():
        assert turnlog.Store(db).beat(turns) == []
        assert db.execute("SELECT pg_current_xact_id_if_assigned()").fetchone() == (None,)


@pytest.mark.not_on_citus("the transaction's id is a worker node's")
def test_the_deltas_of_a_beat_share_one_subtransaction(store, db):
    store.beat([entry(claimed(store, f"t{n}"), "a", "b") for n in range(3)])
    writers = "SELECT count(DISTINCT xmin::text), count(*) FROM turnlog.trace_events"
    assert db.execute(f"{writers} WHERE event_type = 'delta'").fetchone() == (1, 6)


@pytest.mark.parametrize("texts", [[], ["Hi"]])
def test_the_turns_that_are_lost_are_returned(store, admin, texts):
    ways = ["cancel", "rewind", "erase", "delete"]
    claims = {task: claimed(store, task) for task in [*ways, "lapsed", "taken", "held"]}
    for way in ways:
        getattr(admin, way)(way, *(["q"] if way in ("cancel", "rewind") else []))
    lapse(store, claims["lapsed"])
    lapse(store, claims["taken"])
    store.claim("other", task_id="taken")
    turns = [entry(claim, *texts) for claim in claims.values()]
    lost = outcomes(store.beat([*turns, {"task_id": "none", "attempt": 2}]))
    assert lost == dict.fromkeys([*ways, "lapsed", "taken", "none"], "lost")
    assert kinds(store, "held") == ["delta"] * len(texts)


@pytest.mark.parametrize(
    ("flaw", "problem"),
    [
        ({"deltas": [{"text": "a"}, {"text": "b", "offset": 9}]}, "leaves a gap"),
        ({"deltas": [{"text": 1}]}, '"text" string'),
        ({"deltas": "Hi"}, "array"),
        ({"meta": [1]}, "meta must be a JSON object"),
    ],
)
def test_a_refused_delta_holds_up_neither_the_others_nor_its_own_lease(store, flaw, problem):
    turns = [entry(claimed(store, task, 30), "Hi") for task in "abc"]
    turns[1] |= flaw
    (setback,) = store.beat(turns, 60)
    assert (setback.task_id, setback.attempt, setback.outcome) == ("b", 2, "refused")
    assert problem in setback.problem
    assert kinds(store, "a") == kinds(store, "c") == ["delivery_renewed", "delta"]
    assert kinds(store, "b") == ["delivery_renewed"]


def test_a_locked_task_is_passed_over_and_can_still_be_watched(store):
    locked, free = claimed(store, "locked"), claimed(store, "free")
    with store.transaction() as other:
        other.append_event("locked", "trace.note")
        assert outcomes(store.beat([entry(locked, "a"), entry(free, "b")])) == {"locked": "locked"}
        assert store.beat([entry(locked)]) == []
    assert (kinds(store, "locked"), kinds(store, "free")) == (["trace.note"], ["delta"])


def test_a_beat_that_is_sent_again_adds_no_text(store):
    turns = [entry(claimed(store, "t"), "Hi", offset=0)]
    assert store.beat(turns) == store.beat(turns) == []
    assert shown(store, "t")[1:] == [("assistant", "Hi")]


def test_bad_input_is_named(store):
    problems = [s.problem for s in store.beat([1, {"task_id": "t", "attempt": "x"}])]
    assert ["task_id" in problems[0], "whole number" in problems[1]] == [True, True]
    with pytest.raises(turnlog.InvalidInput, match="positive lease"):
        store.beat([], 0)


def test_text_and_reasoning_each_name_the_request_with_their_first_delta(store, db):
    store.append("t", user("Earlier"))
    claim = claimed(store, "t")
    context = store.context("t", "anthropic", last_turns=1)
    starts = [("reasoning", 0), ("text", 0), ("reasoning", 2), ("text", 2)]
    deltas = [{"kind": kind, "text": "ab", "offset": offset} for kind, offset in starts]
    assert store.beat([entry(claim, deltas=deltas, seen=context.cursor)]) == []
    naming = db.execute("SELECT seq FROM turnlog.trace_events WHERE seen IS NOT NULL").fetchall()
    assert sorted(naming) == [(claim.attempt + 1,), (claim.attempt + 2,)]
    for (seq,) in naming:
        assert (store.seen("t", seq), store.seen("t", seq).exact) == (context, True)


@pytest.mark.parametrize("seen", ["no cursor", "{}"])
def test_a_seen_that_is_no_cursor_refuses_only_its_own_turn(store, seen):
    turns = [entry(claimed(store, "a"), "Hi", seen=seen), entry(claimed(store, "b"), "Hi")]
    assert outcomes(store.beat(turns)) == {"a": "refused"}
