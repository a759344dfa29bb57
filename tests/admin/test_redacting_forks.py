"""`redact` reaches what forks have copied, and nothing that is a fork's own or its source's."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.checks import assert_both_views, chat, exchanges, wait_until_blocked_by
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, shown, user
from turnlog import Store

SECRET = "My card is 41x11"


def test_forks_at_any_depth_lose_the_message_and_what_they_made_of_it(admin, db):
    chat(admin, 1)
    seq = admin.append("t", user(SECRET)).seq
    admin.fork("t", "copy")
    admin.snapshot("copy", "its own")
    admin.fork("copy", "a copy of that")
    admin.redact("t", seq)
    assert tables_holding(db, "41x11") == []
    assert_both_views(admin, exchanges(1), "a copy of that")


def test_a_fork_is_found_after_a_prune_and_the_deletion_of_its_source(admin, db):
    admin.append("t", user(SECRET))
    admin.fork("t", "between")
    receipt = admin.fork("between", "last")
    admin.prune(traces_older_than=0)
    assert admin.fork("between", "last") == receipt
    admin.delete("between")
    admin.redact("t", 1)
    assert tables_holding(db, "41x11") == []


def test_a_fork_of_earlier_turns_loses_the_title_and_the_summary(admin, db):
    chat(admin, 1)
    seq = admin.append("t", user(SECRET)).seq
    admin.describe("t", title=SECRET)
    admin.compact("t", "They went on to give 41x11.", "1")
    admin.fork("t", "copy", "1")
    admin.redact("t", seq)
    assert tables_holding(db, "41x11") == []
    assert_both_views(admin, exchanges(1), "copy")


def test_a_fork_made_while_the_reply_streamed_loses_its_beginning(admin, db):
    admin.append("t", user("q"))
    admin.delta("t", SECRET)
    admin.fork("t", "copy")
    seq = admin.append("t", assistant(f"{SECRET}, you said.")).seq
    admin.complete("t")
    admin.redact("t", seq)
    assert tables_holding(db, "41x11") == []


def test_redacting_a_hidden_version_reaches_the_fork_of_the_shown_one(admin, db):
    admin.regenerate("t", admin.append("t", user(SECRET)).turn_id)
    admin.fork("t", "copy")
    admin.redact("t", 1)
    assert tables_holding(db, "41x11") == []


def test_a_forks_own_message_at_the_same_seq_stays(admin):
    chat(admin, 1)
    admin.fork("t", "copy")
    own = admin.append("copy", user("Its own")).seq
    admin.fork("copy", "a copy of that")
    admin.append_event("t", "trace.filler", {})
    assert admin.append("t", user(SECRET)).seq == own
    admin.redact("t", own)
    for fork in ("copy", "a copy of that"):
        assert shown(admin, fork) == [*exchanges(1), ("user", "Its own")]


def test_redacting_in_a_fork_leaves_its_source_and_its_siblings(admin):
    admin.append("t", user(SECRET))
    for source, fork in (("t", "to share"), ("t", "sibling"), ("to share", "shared")):
        admin.fork(source, fork)
    admin.redact("to share", 1)
    assert shown(admin, "t") == shown(admin, "sibling") == [("user", SECRET)]
    assert shown(admin, "shared") == []


@pytest.mark.not_on_citus("watches one node's locks")
def test_a_fork_that_was_made_while_it_waited_is_reached(admin, db, dsn):
    admin.append("t", user(SECRET))
    with psycopg.connect(dsn) as connection, ThreadPoolExecutor() as pool:
        Store(connection).fork("t", "copy")
        redacted = pool.submit(admin.redact, "t", 1)
        wait_until_blocked_by(db, connection)
        connection.commit()
        assert redacted.result() == 2
    assert tables_holding(db, "41x11") == []


def test_redacting_again_reaches_a_fork_that_an_earlier_release_left(admin, db):
    admin.append("t", user(SECRET))
    admin.fork("t", "copy")
    db.execute("SELECT turnlog._redact('t', 1, forks => '{}')")
    assert admin.redact("t", 1) == 1
    assert tables_holding(db, "41x11") == []
