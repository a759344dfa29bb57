"""Workers that race, on connections of their own."""

import random
import time
from contextlib import suppress

import psycopg
import pytest

from tests.support.checks import (
    at_once,
    exchanges,
    held,
    lapse,
)
from tests.support.talk import assistant, said, shown, user
from turnlog import Receipt, StaleAttempt, Store, TurnEnded


def test_one_of_eight_workers_gets_a_task(dsn, store):
    for n in range(8):
        store.submit("t", user("q"), str(n))
    claims = at_once(dsn, lambda mine, n: mine.claim(f"w{n}"))
    assert [claim.turn_id for claim in claims if claim] == ["0"]


def test_eight_workers_get_eight_different_tasks(dsn, store):
    for task in "abcdefgh":
        store.submit(task, user("q"))
    claims = at_once(dsn, lambda mine, n: mine.claim(f"w{n}"))
    assert sorted(claim.task_id for claim in claims) == list("abcdefgh")


def test_claim_skips_a_locked_task(dsn, db, store):
    for task in "ab":
        store.submit(task, user("q"))
    db.execute("SET lock_timeout = '10s'")
    with psycopg.connect(dsn) as writer:
        Store(writer).append_event("a", "trace.note", {})
        assert Store(db).claim("w").task_id == "b"
        assert Store(db).claim("w") is None
    assert store.claim("w").task_id == "a"


def test_a_claim_that_is_rolled_back_was_never_made(db, store):
    store.submit("t", user("q"))
    with db.transaction(force_rollback=True):
        Store(db).claim("w")
    assert store.claim("w").claims == 1


def test_of_a_completion_and_a_cancel_that_race_one_wins(dsn, store):
    for task in "abcde":
        store.submit(task, user("q"))
        turn = held(store.claim("w"))
        outcomes = at_once(dsn, lambda s, n, turn=turn: (s.complete, s.cancel)[n](*turn), 2)
        assert {type(outcome) for outcome in outcomes} == {Receipt, TurnEnded}
        winner = "completed" if isinstance(outcomes[0], Receipt) else "cancelled"
        assert store.messages(task)[0].delivery_status == winner


@pytest.mark.slow
@pytest.mark.sweep
def test_eight_workers_with_lapsing_leases_answer_a_thousand_turns_once_each_in_order(dsn, db):
    tasks, turns = [f"task{n}" for n in range(40)], range(25)
    store = Store(db)
    for turn in turns:
        for task in tasks:
            store.submit(task, user(f"q{turn}"), str(turn))
    everything = sorted((task, turn) for task in tasks for turn in turns)
    stalling, answered = set(random.Random(1).sample(everything, 200)), []

    def answer(connection, claim):
        mine = Store(connection)
        with suppress(StaleAttempt, TurnEnded):
            with connection.transaction():
                mine.append(claim.task_id, assistant(f"a{claim.turn_id}"), attempt=claim.attempt)
                mine.complete(*held(claim))
            answered.append((claim.task_id, int(claim.turn_id)))

    def work(mine, n):
        """A worker that stalls loses its lease, and tries to answer all the same after its next."""
        stalled = []
        with psycopg.connect(dsn, autocommit=True) as connection:
            while mine.queue(max_rows=1):
                claim = mine.claim("same name", 120)
                if claim is None:
                    time.sleep(0.01)
                elif claim.claims < 3 and (claim.task_id, int(claim.turn_id)) in stalling:
                    mine.delta(claim.task_id, "partial", attempt=claim.attempt)
                    lapse(mine, claim)
                    stalled.append(claim)
                else:
                    answer(connection, claim)
                    while stalled:
                        answer(connection, stalled.pop())

    assert at_once(dsn, work) == [None] * 8
    assert sorted(answered) == everything
    expiries = 0
    for task in tasks:
        assert shown(store, task) == said(store.context(task)) == exchanges(*turns)
        log = store.events(task)
        assert [int(e.turn_id) for e in log if e.event_type == "turn_completed"] == list(turns)
        expiries += sum(e.event_type == "delivery_expired" for e in log)
    assert expiries == 2 * len(stalling)
