"""Running adoption again: after an interruption, after the source has changed, after the switch."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.xagent import Xagent, event_count, sent, shown
from turnlog._tools.adopt import Source, adopt_tasks

pytestmark = pytest.mark.fresh_database


@pytest.fixture
def old(db, dsn):
    return Xagent(db, dsn)


def openers(store):
    lines = store.messages("1")
    return [(line.turn_id, line.delivery_status) for line in lines if line.role == "user"]


def test_a_turn_adopted_while_it_ran_is_finished_in_place(old, store):
    old.user("a", "t1", "pending")
    old.adopt()
    assert openers(store) == [("t1", "waiting")]
    old.settle("t1", "dispatched")
    old.tool("start", "f", turn_id="t1")
    old.adopt()
    assert openers(store) == [("t1", "outcome_unknown")]
    old.tool("end", "f", turn_id="t1", result=1)
    old.answer("see [b](file:1)", only="trace")
    old.adopt()
    old.answer("see b", only="chat")
    old.settle("t1", "completed")
    old.user("c", "t2")
    old.adopt()
    assert sent(store) == ["u:a", "call:f", "t:1", "a:see b", "u:c"]
    assert openers(store) == [("t1", "completed"), ("t2", "completed")]


def test_a_late_answer_to_an_ended_turn_is_picked_up_and_its_id_still_answers(old, store, db):
    old.user("a", "t1")
    old.adopt()
    old.answer("b")
    old.adopt()
    assert shown(store) == sent(store) == ["u:a", "a:b"]
    before = event_count(db)
    assert store.submit("1", {"role": "user", "content": "a"}, "t1").turn_id == "t1"
    old.adopt()
    assert event_count(db) == before


def test_a_twin_that_arrives_late_or_a_relabelling_changes_no_message(old, store, db):
    old.user("a", "t1")
    old.chat("assistant", "Sure?", "question")
    old.answer("b", only="trace")
    old.adopt()
    before = store.messages("1")
    old.answer("b", only="chat")
    db.execute("UPDATE task_chat_messages SET message_type = 'question_superseded' WHERE id = 2")
    assert "2 events added" in old.adopt().stdout
    assert store.messages("1") == before


def test_a_withdrawn_message_is_hidden_and_may_be_sent_again(old, store, db):
    old.user("a", "t1")
    old.user("oops", "t2", "pending", only="chat")
    old.adopt()
    db.execute("DELETE FROM task_chat_messages WHERE turn_id = 't2'")
    old.adopt()
    assert shown(store) == ["u:a"]
    old.user("better", "t2")
    old.adopt()
    assert shown(store) == ["u:a", "u:better"]


def test_traces_that_expire_between_runs_are_not_lost(old, store, db):
    old.user("a", "t1")
    old.exchange("f", 1, turn_id="t1")
    old.answer("b", only="trace")
    old.adopt()
    db.execute("DELETE FROM trace_events")
    old.user("c", "t2")
    old.adopt()
    assert sent(store) == ["u:a", "call:f", "t:1", "a:b", "u:c"]


def test_pruning_the_copies_causes_no_rewrite(old, store, db):
    old.user("a", "t1")
    old.answer("b", only="trace")
    old.adopt()
    db.execute("SELECT turnlog.prune(traces_older_than => '1 second')")
    assert "0 events added" in old.adopt().stdout
    db.execute("DELETE FROM trace_events")
    old.user("c", "t2")
    assert "gone from both" in old.adopt(exit_code=1).stderr
    assert shown(store) == ["u:a", "a:b"]


def test_a_summary_outlasts_a_change_under_it(old, store):
    old.user("a", "t1")
    old.answer("b")
    old.user("c", "t2")
    old.trace("action_end_compact", {"summary": "so far", "watermark_message_id": 2})
    old.adopt()
    before = sent(store)
    old.exchange("late", 1, turn_id="t1")
    old.adopt()
    assert sent(store) == before
    assert [call.name for call in store.tool_calls("1")] == ["late"]


def test_what_the_application_wrote_after_the_switch_is_never_hidden(old, store):
    old.user("a", "t1")
    old.adopt()
    store.append("1", {"role": "user", "content": "native"})
    old.answer("late")
    assert "task 1 was left as it was" in old.adopt(exit_code=1).stderr
    assert shown(store) == ["u:a", "u:native"]


def test_a_new_turn_is_appended_after_what_the_application_wrote(old, store):
    old.user("a", "t1")
    old.adopt()
    store.append("1", {"role": "user", "content": "native"})
    old.user("b", "t2")
    old.answer("c")
    old.adopt()
    assert shown(store) == ["u:a", "u:native", "u:b", "a:c"]


def test_a_turn_written_to_both_stores_is_not_doubled(old, store):
    old.user("a", "t1")
    old.adopt()
    store.append("1", {"role": "user", "content": "b"}, turn_id="t2")
    old.user("b", "t2")
    assert "both xagent and turnlog" in old.adopt(exit_code=1).stderr
    assert shown(store) == ["u:a", "u:b"]


def test_an_erased_task_stays_erased(old, store, admin):
    old.user("a", "t1")
    old.adopt()
    admin.erase("1")
    assert "1 erased" in old.adopt().stdout
    assert shown(store) == []


def test_an_interrupted_task_leaves_nothing_and_the_next_run_resumes(old, store, db):
    for old.task in (1, 2):
        old.user("a", "t1", "pending")
    db.execute(
        """ALTER TABLE turnlog.trace_events ADD CONSTRAINT interruption
           CHECK (task_id <> '2' OR event_type <> 'delivery_suspended')"""
    )
    old.adopt(exit_code=2)
    assert [task.task_id for task in store.tasks()] == ["1"]
    db.execute("ALTER TABLE turnlog.trace_events DROP CONSTRAINT interruption")
    assert "1 adopted, 1 unchanged" in old.adopt().stdout


def test_two_runs_at_once_adopt_each_task_once(old, dsn):
    for old.task in range(1, 21):
        old.user("a", "t1")
        old.answer("b")

    def run(_):
        with (
            psycopg.connect(dsn, autocommit=True) as source,
            psycopg.connect(dsn, autocommit=True) as target,
        ):
            return [result.state for result in adopt_tasks(Source(source), target)]

    with ThreadPoolExecutor(2) as pool:
        states = [sorted(pair) for pair in zip(*pool.map(run, range(2)), strict=True)]
    assert states == [["adopted", "unchanged"]] * 20


def play(old, chance, between):
    """Write a conversation that drifts at random, and return what really happened.

    Text repeats, so no two user messages in a row lose a copy: that could be one message.
    """
    truth = []
    lost = "nothing yet"
    for number in range(7):
        turn_id = f"{old.task}.{number}" if number >= 2 else None
        text = chance.choice(["again", f"q{number}"])
        lost = chance.choice([None, None, "chat", "trace"]) if not lost else None
        old.user(text, turn_id, "dispatched", only=lost)
        truth.append(f"u:{text}")
        between()
        old.trace("react_task_start")
        if chance.random() < 0.5:
            rows = old.exchange("f", number, "tool_call_0", turn_id=turn_id)
            truth += ["call:f", f"t:{number}"]
            if chance.random() < 0.3:
                old.duplicate(chance.choice(rows), chance.random() < 0.5)
            between()
        answer = chance.choice(["OK", f"a{number}"])
        old.answer(answer, only=chance.choice([None, None, "chat", "trace"]))
        truth.append(f"a:{answer}")
        between()
        old.settle(turn_id, chance.choice(["completed", "completed", "dispatched"]))
    return truth


@pytest.mark.seeded
@pytest.mark.slow
@pytest.mark.parametrize("catch_up", [0, 0.15])
def test_randomly_drifted_conversations_come_back_as_they_happened(old, store, catch_up):
    chance = random.Random(os.environ["TURNLOG_SEED"])

    def between():
        if chance.random() < catch_up:
            old.adopt()

    truths = {}
    for old.task in range(1, 11 if catch_up else 101):
        truths[str(old.task)] = play(old, chance, between)
    old.adopt()
    assert {task: sent(store, task) for task in truths} == truths
