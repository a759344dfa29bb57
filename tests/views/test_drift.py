"""Whatever befalls a turn, the user and the model are left with one conversation."""

import signal
import subprocess
import sys

import pytest

from tests.support.checks import (
    NOTICE,
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
)
from tests.support.talk import FORMATS, assistant, said, shown, user
from turnlog import Store, TurnEnded

STREAMS_THEN_HANGS = """
import sys, psycopg, turnlog
connection = psycopg.connect(sys.argv[1])
store = turnlog.Store(connection)
store.delta("t", "Once upon")
store.delta("t", " a time")
connection.commit()
store.delta("t", ", never committed")
print("streaming", flush=True)
sys.stdin.read()
"""


@every_format
def test_a_window_leaves_no_trace(dsn, db, format):
    with Store(dsn) as before:
        chat(before, *range(50), format=format)
        assert said(before.context("t", format, 10)) == exchanges(*range(40, 50))
    with Store(dsn) as restarted:
        assert_both_views(restarted, exchanges(*range(50)))
        assert len(restarted.events("t")) == 100


@every_format
@pytest.mark.parametrize("pieces", [[], ["Hel", "lo"]])
def test_a_cancel_keeps_what_was_streamed_and_adds_nothing(store, format, pieces):
    store.append("t", user("q1"), format, turn_id="1")
    for piece in pieces:
        store.delta("t", piece)
    store.cancel("t")
    with pytest.raises(TurnEnded):
        store.delta("t", "more")
    store.append("t", user("q2"), format)
    with pytest.raises(TurnEnded):
        store.delta("t", "more", turn_id="1")
    partial = [("assistant", "Hello")] if pieces else []
    assert_both_views(store, [("user", "q1"), *partial, ("user", "q2")])


def test_a_killed_process_leaves_the_same_partial_text_in_both_views(dsn, store):
    store.append("t", user("q1"))
    command = [sys.executable, "-c", STREAMS_THEN_HANGS, dsn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"streaming\n"
        worker.kill()
    assert worker.returncode == -signal.SIGKILL
    partial = [("user", "q1"), ("assistant", "Once upon a time")]
    assert_both_views(store, partial)
    chat(store, 2)
    assert_both_views(store, partial + exchanges(2))


@every_format
def test_of_a_failure_the_user_gets_the_notice_and_the_model_the_step_and_reason(store, format):
    store.append("t", user("q1"), format, turn_id="1")
    for _ in range(2):
        store.fail("t", "1", step="search", reason="timeout", detail={"traceback": "line 7"})
    chat(store, 2, format=format)
    assert shown(store, "t") == [("user", "q1"), ("assistant", NOTICE), *exchanges(2)]
    line = ("user", "Previous execution failed: step=search; reason=timeout")
    assert_story(store, [("user", "q1"), line, *exchanges(2)])
    for target in FORMATS:
        assert "line 7" not in store.context_json("t", target)
        assert "system" not in store.context_json("t", target)


def test_a_failure_follows_the_text_that_was_streamed(store):
    store.append("t", user("q"))
    store.delta("t", "Hel")
    store.fail("t", step="s", reason="r")
    assert [(m.content, m.status) for m in store.messages("t")] == [
        ("q", "complete"),
        ("Hel", "interrupted"),
        (NOTICE, "notice"),
    ]
    line = ("user", "Previous execution failed: step=s; reason=r")
    assert_story(store, [("user", "q"), ("assistant", "Hel"), line])


@every_format
@pytest.mark.parametrize(("turn_ids", "rows"), [("ab", 2), ([None, None], 2), ("aa", 1)])
def test_equal_text_is_two_rows_in_two_turns_and_one_in_one(store, format, turn_ids, rows):
    for turn_id in turn_ids:
        store.append("t", user("continue"), format, turn_id=turn_id)
    assert_both_views(store, [("user", "continue")] * rows)


@every_format
def test_an_assistant_may_speak_several_times_in_a_turn(store, format):
    store.append("t", [user("q"), assistant("Done."), assistant("Done.")], format)
    assert_both_views(store, [("user", "q"), ("assistant", "Done."), ("assistant", "Done.")])
