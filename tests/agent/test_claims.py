"""claim is fair, misses nothing, and costs the same whatever lies behind it."""

import time
from datetime import UTC, datetime

import psycopg
import pytest

import turnlog
from tests.agent.steps import answered, asked
from tests.support.checks import held, lapse
from tests.support.talk import user

BLOCKS_READ = """SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
                 WHERE relnamespace = 'turnlog'::regnamespace"""
HORIZON = "SELECT (current_setting('turnlog.claim_memory')::json ->> 'since')::timestamptz > %s"
SUBMIT = """SELECT count(turnlog.submit(%s || n %% %s, '{"role":"user","content":"Go"}'))
            FROM generate_series(1, %s) n"""
counts_blocks = pytest.mark.not_on_citus("the blocks are read on the workers")


@pytest.fixture
def session(dsn_as):
    """One connection, since that is what remembers where its last claim looked."""
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection:
        yield connection


@pytest.fixture(params=[False, True], ids=["one tenant", "any tenant"])
def poll(request, session):
    """Claims often enough for the horizon to move as far as it may."""

    def claims():
        made = [turnlog.Store(session).claim("w", 600, any_tenant=request.param) for _ in range(4)]
        return [(claim.task_id, claim.turn_id) for claim in made if claim]

    return claims


def blocks(connection, work):
    with connection.transaction():
        [before] = connection.execute(BLOCKS_READ).fetchone()
        work()
        return connection.execute(BLOCKS_READ).fetchone()[0] - before


def test_a_quiet_tenant_is_served_among_the_first(store, session):
    session.execute(SUBMIT, ["busy", 30, 30])
    for tenant in ("acme", "zeta"):
        store.for_tenant(tenant).submit(tenant, user("Go"))
    claims = [turnlog.Store(session).claim("worker", any_tenant=True) for _ in range(32)]
    assert {"acme", "zeta"} < {claim.tenant for claim in claims[:3]}
    assert len({claim.task_id for claim in claims}) == 32


@pytest.mark.parametrize(
    ("losses", "max_attempts", "alone"),
    [
        ("lapse", 5, False),
        ("lapse lapse", 5, True),
        ("lapse", 2, True),
        ("release release release release", 5, False),
        ("release", 2, False),
        ("lapse release", 5, False),
        ("lapse release", 3, True),
        ("lapse lapse release", 5, True),
    ],
)
def test_only_leases_that_lapsed_make_a_turn_run_alone(store, losses, max_attempts, alone):
    store.submit("t", user("Go"))
    claim = store.claim("worker", max_attempts=max_attempts)
    for loss in losses.split():
        if loss == "lapse":
            lapse(store, claim)
        else:
            store.append_event("t", "delivery_expired", attempt=claim.attempt)
        claim = store.claim("worker", max_attempts=max_attempts)
    assert claim.alone == store.proceed(*held(claim)).claim.alone == alone


@pytest.mark.parametrize("move", ["submit", "wake", "postpone", "complete"])
def test_work_that_a_long_transaction_commits_is_found(store, db, poll, move):
    claim = asked(store) if move in ("postpone", "complete") else None
    if move == "complete":
        store.submit("t", user("More"), "next")
    assert poll() == []
    inside = turnlog.Store(db)
    with db.transaction():
        if move == "submit":
            inside.submit("t", user("Go"), "q")
        elif move == "wake":
            inside.wake("t", "Go", datetime(2020, 1, 1, tzinfo=UTC), "q")
        else:
            getattr(inside, move)(*held(claim), *[0.001][: move == "postpone"])
        answered(store, asked(store, task="other"))
        assert poll() == []
    assert poll() == [("t", "next" if move == "complete" else "q")]


def test_work_is_found_if_its_transaction_began_long_before_it_wrote(store, db, poll):
    with db.transaction():
        db.execute("SELECT now()")
        assert poll() == []
        turnlog.Store(db).submit("t", user("Go"), "q", meta={"old": True})
    assert poll() == [("t", "q")]


@pytest.mark.not_on_citus("claim keeps no horizon there")
@pytest.mark.parametrize("move", ["complete", "cancel", "suspend", "lapse"])
def test_a_turn_queued_long_ago_behind_another_is_found(store, session, poll, move):
    claim = asked(store)
    store.submit("t", user("More"), "next")
    assert poll() == []
    assert session.execute(HORIZON, [store.queue("t")[1].pending_since]).fetchone() == (True,)
    lapse(store, claim) if move == "lapse" else getattr(store, move)(*held(claim))
    assert poll() == [("t", "q" if move == "lapse" else "next")]


def test_a_timer_is_found_when_its_time_comes_or_has_passed(store, poll):
    store.postpone(*held(asked(store)), 0.3)
    early = poll()
    store.wake("old", "Go", datetime(2020, 1, 1, tzinfo=UTC), "q")
    time.sleep(0.3)
    assert sorted(early + poll()) == [("old", "q"), ("t", "q")]


@pytest.mark.parametrize("work", ["turn", "timer"])
def test_work_that_was_locked_when_a_claim_passed_is_found(store, db, poll, work):
    at = datetime(2020, 1, 1, tzinfo=UTC) if work == "timer" else None
    store.wake("t", "Go", at, "q")
    with db.transaction():
        turnlog.Store(db).append_event("t", "trace.note", {})
        assert poll() == []
    assert poll() == [("t", "q")]


def test_a_claim_that_was_rolled_back_is_made_again(store, session, poll):
    store.submit("t", user("Go"), "q")
    with session.transaction(force_rollback=True):
        assert poll() == [("t", "q")]
    assert poll() == [("t", "q")]


@counts_blocks
@pytest.mark.fresh_database
def test_an_idle_claim_does_not_read_what_an_old_snapshot_keeps(db, dsn, poll, session):
    with psycopg.connect(dsn) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        db.execute(SUBMIT, ["t", 300, 300])
        db.execute("SELECT count(turnlog.cancel('t' || n)) FROM generate_series(0, 299) n")
        first, later = blocks(session, poll), blocks(session, poll)
    assert later <= 4 * 6 < first


@counts_blocks
@pytest.mark.fresh_database
@pytest.mark.parametrize("move", ["advance", "proceed"])
def test_the_next_step_does_not_read_the_turns_that_are_queued(db, session, move):
    store = turnlog.Store(session)
    claim = asked(store, task="t0")

    def step():
        getattr(store, move)(*held(claim))

    *_, few = (blocks(session, step) for _ in range(7))
    db.execute(SUBMIT, ["t", 1, 500])
    step()
    assert blocks(session, step) <= 3 * few
