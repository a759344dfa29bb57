"""Old turns are not judged one by one, and still follow whatever befalls them."""

import pytest

from tests.support.checks import (
    PLACEHOLDER,
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
    projections_match_the_log,  # noqa: F401
)
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    items,
    result,
    system,
    user,
)

TURNS = range(1, 41)
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "signed"}


def settled(db, task="t"):
    query = "SELECT settled::text FROM turnlog.task_heads WHERE task_id = %s"
    return db.execute(query, [task]).fetchone()[0]


def think(store, *numbers):
    for n in numbers:
        answer = assistant([THOUGHT, {"type": "text", "text": f"a{n}"}])
        store.append("t", [user(f"q{n}"), answer], "anthropic", turn_id=str(n))


def thinking_turns(store, **window):
    contents = [message["content"] for message in items(store.context("t", "anthropic", **window))]
    return [int(content[1]["text"][1:]) for content in contents if content[0] == THOUGHT]


@every_format
def test_whole_blocks_of_plain_turns_settle(store, db, format):
    chat(store, *TURNS[:17], format=format)
    assert settled(db) is None
    chat(store, *TURNS[17:], format=format)
    assert settled(db) == "11"
    assert_both_views(store, exchanges(*TURNS))
    assert_story(store, exchanges(*TURNS[-30:]), last_turns=30)


@pytest.mark.not_on_citus("reads one node's statistics")
def test_the_events_of_a_settled_turn_are_read_only_once(store, db):
    chat(store, *range(1, 200))
    rows_read = "SELECT pg_stat_get_xact_tuples_returned('turnlog.events_in_context'::regclass)"
    with db.transaction():
        (before,) = db.execute(rows_read).fetchone()
        db.execute("SELECT turnlog.context('t')")
        assert 398 <= db.execute(rows_read).fetchone()[0] - before < 440


@every_format
def test_a_block_with_a_turn_to_repair_does_not_settle(store, db, format):
    chat(store, 1, format=format)
    store.append("t", calls(format, "a"), format)
    chat(store, *TURNS[1:], format=format)
    assert settled(db) == "01"
    repaired = [("call", "a"), ("result", "a", UNKNOWN_OUTCOME)]
    assert_story(store, [*exchanges(1), *repaired, *exchanges(*TURNS[1:])])


@every_format
def test_turns_that_settled_in_one_format_are_translated_for_another(store, db, format):
    store.append("t", [user("q1"), *calls(format, "a"), result(format, "a", "found")], format)
    chat(store, *TURNS[1:], format=format)
    assert settled(db) == "11"
    made = [("user", "q1"), ("call", "a"), ("result", "a", "found")]
    assert_story(store, made + exchanges(*TURNS[1:]))
    for other in set(FORMATS) - {format}:
        assert items(store.context("t", other))[2] == result(other, "a", "found")


@every_format
def test_late_events_reach_settled_turns(admin, db, format):
    chat(admin, *TURNS, format=format)
    admin.retract("t", 4)
    admin.delta("t", "More", turn_id="20")
    assert settled(db) == "00"
    assert [event.seq for event in admin.history("t")] == [1, 2, 3, *range(5, 81)]
    expected = [*exchanges(1), ("user", "q2"), *exchanges(*TURNS[2:20]), ("assistant", "More")]
    assert_both_views(admin, expected + exchanges(*TURNS[20:]))


@every_format
def test_a_rewind_and_a_fork_cut_through_settled_turns(store, db, format):
    chat(store, *TURNS, format=format)
    store.fork("t", "fork", "20")
    assert settled(db, "fork") == "1"
    assert_both_views(store, exchanges(*TURNS[:20]), "fork")
    store.rewind("t", "10")
    chat(store, 41, format=format)
    assert_both_views(store, exchanges(*TURNS[:9], 41))
    assert len(store.history("t")) == 20


def test_an_edit_to_the_gate_reaches_settled_turns(store, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    store.append("t", [user("q1"), assistant("a1")], meta={"message_type": "draft"})
    chat(store, *TURNS[1:])
    assert settled(db) == "11"
    db.execute("DELETE FROM turnlog.allowed_types")
    assert_both_views(store, [("user", "q1"), ("assistant", PLACEHOLDER), *exchanges(*TURNS[1:])])


@pytest.mark.parametrize(
    ("edit", "reply"),
    [
        ("UPDATE turnlog.transcript SET content = 'x'", [("assistant", "x")]),
        ("DELETE FROM turnlog.transcript", []),
    ],
)
def test_the_context_follows_a_settled_row_that_was_edited_by_hand(admin, db, edit, reply):
    chat(admin, *TURNS)
    db.execute(f"{edit} WHERE task_id = 't' AND seq = 2")
    assert_both_views(admin, [("user", "q1"), *reply, *exchanges(*TURNS[1:])])
    assert [found.projection for found in admin.verify()] == ["transcript"]
    admin.rebuild("t")
    assert_both_views(admin, exchanges(*TURNS))


def test_a_block_that_settled_over_a_hand_edit_follows_the_rebuilt_transcript(admin, db):
    admin.append("t", [user("q1"), assistant("secret")], meta={"message_type": "draft"})
    db.execute("UPDATE turnlog.transcript SET message_type = NULL WHERE task_id = 't'")
    chat(admin, *TURNS[1:])
    admin.rebuild("t")
    assert settled(db) == "11"
    assert_both_views(admin, [("user", "q1"), ("assistant", PLACEHOLDER), *exchanges(*TURNS[1:])])


def test_settled_thinking_stays_until_something_before_it_changes(store, db):
    store.append("t", system("Be brief."), "anthropic")
    think(store, *TURNS)
    assert settled(db) == "01"
    assert thinking_turns(store) == list(TURNS)
    assert thinking_turns(store, last_turns=20) == []
    store.append("t", assistant("late"), "anthropic", turn_id="3")
    assert settled(db) == "01"
    assert thinking_turns(store) == [1, 2, 3]


@pytest.mark.parametrize("thought_through", [15, 17])
def test_a_block_that_disturbed_thinking_does_not_settle(store, db, thought_through):
    think(store, *TURNS[:thought_through])
    late = [*calls("anthropic", "a"), result("anthropic", "a", "found")]
    store.append("t", late, "anthropic", turn_id=str(thought_through - 2))
    think(store, *TURNS[thought_through:])
    assert settled(db) == "01"
    assert set(TURNS) - set(thinking_turns(store)) == {thought_through - 1, thought_through}
