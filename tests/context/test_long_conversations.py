"""The old turns of a long conversation follow whatever befalls them."""

import pytest

from tests.support.checks import (
    PLACEHOLDER,
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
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


def think(store, *numbers):
    for n in numbers:
        answer = assistant([THOUGHT, {"type": "text", "text": f"a{n}"}])
        store.append("t", [user(f"q{n}"), answer], "anthropic", turn_id=str(n))


def thinking_turns(store, **window):
    contents = [message["content"] for message in items(store.context("t", "anthropic", **window))]
    return [int(content[1]["text"][1:]) for content in contents if content[0] == THOUGHT]


@every_format
def test_many_plain_turns_read_whole_and_in_a_window(store, format):
    chat(store, *TURNS, format=format)
    assert_both_views(store, exchanges(*TURNS))
    assert_story(store, exchanges(*TURNS[-30:]), last_turns=30)


@every_format
def test_an_old_turn_is_repaired(store, format):
    chat(store, 1, format=format)
    store.append("t", calls(format, "a"), format)
    chat(store, *TURNS[1:], format=format)
    repaired = [("call", "a"), ("result", "a", UNKNOWN_OUTCOME)]
    assert_story(store, [*exchanges(1), *repaired, *exchanges(*TURNS[1:])])


@every_format
def test_old_turns_are_translated(store, format):
    store.append("t", [user("q1"), *calls(format, "a"), result(format, "a", "found")], format)
    chat(store, *TURNS[1:], format=format)
    made = [("user", "q1"), ("call", "a"), ("result", "a", "found")]
    assert_story(store, made + exchanges(*TURNS[1:]))
    for other in set(FORMATS) - {format, "bedrock"}:  # Bedrock has the next question there too
        assert items(store.context("t", other))[2] == result(other, "a", "found")


@every_format
def test_late_events_reach_old_turns(admin, format):
    chat(admin, *TURNS, format=format)
    admin.retract("t", 4)
    admin.delta("t", "More", turn_id="20")
    assert [event.seq for event in admin.history("t")] == [1, 2, 3, *range(5, 81)]
    expected = [*exchanges(1), ("user", "q2"), *exchanges(*TURNS[2:20]), ("assistant", "More")]
    assert_both_views(admin, expected + exchanges(*TURNS[20:]))


@every_format
def test_a_rewind_and_a_fork_cut_through_old_turns(store, format):
    chat(store, *TURNS, format=format)
    store.fork("t", "fork", "20")
    assert_both_views(store, exchanges(*TURNS[:20]), "fork")
    store.rewind("t", "10")
    chat(store, 41, format=format)
    assert_both_views(store, exchanges(*TURNS[:9], 41))
    assert len(store.history("t")) == 20


def test_an_edit_to_the_gate_reaches_old_turns(store, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    store.append("t", [user("q1"), assistant("a1")], meta={"message_type": "draft"})
    chat(store, *TURNS[1:])
    db.execute("DELETE FROM turnlog.allowed_types")
    assert_both_views(store, [("user", "q1"), ("assistant", PLACEHOLDER), *exchanges(*TURNS[1:])])


def test_old_thinking_stays_until_something_before_it_changes(store):
    store.append("t", system("Be brief."), "anthropic")
    think(store, *TURNS)
    assert thinking_turns(store) == list(TURNS)
    assert thinking_turns(store, last_turns=20) == [40]
    store.append("t", assistant("late"), "anthropic", turn_id="3")
    assert thinking_turns(store) == [1, 2, 3]


@pytest.mark.parametrize("thought_through", [15, 17])
def test_a_late_exchange_costs_only_the_thinking_written_before_it(store, thought_through):
    think(store, *TURNS[:thought_through])
    late = [*calls("anthropic", "a"), result("anthropic", "a", "found")]
    store.append("t", late, "anthropic", turn_id=str(thought_through - 2))
    think(store, *TURNS[thought_through:])
    assert set(TURNS) - set(thinking_turns(store)) == {thought_through - 1, thought_through}
