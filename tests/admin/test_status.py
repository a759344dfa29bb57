"""The view turnlog.status: backlog, leases and sizes of the whole database."""

import secrets
from dataclasses import asdict

import psycopg
import pytest

from tests.support.every_event import contents
from tests.support.talk import assistant, user
from turnlog import migrate

COUNTS = ("pending", "leased", "expired_leases", "waiting", "outcome_unknown")
AT_ONCE = 0.000001  # a lease that is over before the next statement


def counts(admin):
    """Those that are not zero."""
    return {name: n for name, n in asdict(admin.status()).items() if name in COUNTS and n}


def test_an_empty_database_has_one_row_and_no_backlog(admin):
    status = admin.status()
    assert (status.revision, status.oldest_pending_at) == (migrate.head(), None)
    assert [getattr(status, name) for name in COUNTS] == [0] * len(COUNTS)


def test_it_follows_a_turn_through_its_states(store, admin):
    store.append("imported", [user("Hi"), assistant("Hello")])
    assert counts(admin) == {}
    store.submit("t", user("Hi"), "turn")
    assert counts(admin) == {"pending": 1}
    attempt = store.claim("worker").attempt
    assert counts(admin) == {"leased": 1}
    store.suspend("t", "turn", attempt)
    assert counts(admin) == {"waiting": 1}
    store.requeue("t", "turn")
    assert counts(admin) == {"pending": 1}
    attempt = store.claim("worker").attempt
    store.dispatch("t", "turn", attempt)
    assert counts(admin) == {"leased": 1}
    store.renew("t", "turn", attempt, AT_ONCE)
    assert counts(admin) == {"leased": 1, "expired_leases": 1}
    assert store.claim("worker") is None
    assert counts(admin) == {"outcome_unknown": 1}
    store.complete("t", "turn", attempt)
    assert counts(admin) == {}


def test_the_oldest_pending_turn_is_that_of_any_tenant(store, admin):
    stores = [store.for_tenant("acme"), store, store.for_tenant("globex")]
    for number, tenant in enumerate(stores):
        tenant.submit(f"t{number}", user("Hi"))
    for number, tenant in enumerate(stores):
        status = admin.status()
        assert status.pending == len(stores) - number
        assert status.oldest_pending_at == tenant.queue()[0].pending_since
        tenant.claim("worker")
    assert admin.status().oldest_pending_at is None


def test_cancelled_and_rewound_turns_are_no_backlog(store, admin):
    for turn in ("one", "two", "three"):
        store.submit("t", user("Hi"), turn)
    store.cancel("t", "one")
    store.claim("worker")
    store.rewind("t", "two")
    assert counts(admin) == {}


@pytest.mark.tampers
def test_a_task_is_no_backlog_from_the_first_batch_of_its_erasure(store, admin):
    for _ in range(3):
        store.submit("t", user("Hi"))
    store.claim("worker", AT_ONCE)
    assert not admin.erase("t", max_rows=1)
    assert counts(admin) == {}


@pytest.mark.fresh_database
def test_sizes_grow_with_the_log_and_with_the_projections(store, admin):
    empty = admin.status()
    store.append_event("t", "trace.blob", {"blob": secrets.token_hex(500_000)})
    traced = admin.status()
    store.append("t", user(secrets.token_hex(500_000)))
    spoken = admin.status()
    assert traced.log_bytes - empty.log_bytes > 500_000
    assert traced.projection_bytes - empty.projection_bytes < 500_000
    assert spoken.projection_bytes - traced.projection_bytes > 500_000


def test_it_writes_nothing_and_waits_for_no_writer(db, dsn, dsn_as, store):
    store.submit("t", user("Hi"))
    store.claim("worker", AT_ONCE)
    before = contents(db)
    with psycopg.connect(dsn) as writer, psycopg.connect(dsn_as("turnlog_admin")) as watcher:
        writer.execute("SELECT turnlog.cancel('t')")
        watcher.execute("SET LOCAL transaction_read_only = on; SET LOCAL lock_timeout = '1s'")
        assert watcher.execute("SELECT expired_leases FROM turnlog.status").fetchall() == [(1,)]
        writer.rollback()
    assert contents(db) == before
