"""Deltas: one growing row, which the finished message replaces."""

import pytest

from tests.support.checks import (
    assert_both_views,
    assert_story,
    every_format,
    valid_context,
)
from tests.support.talk import assistant, calls, result, shown, user
from turnlog import InvalidInput, WrongState


@pytest.fixture(autouse=True)
def question(store):
    store.append("t", user("q"), turn_id="1")


def replies(store):
    return [(m.content, m.status) for m in store.messages("t") if m.role == "assistant"]


@every_format
def test_the_finished_message_completes_the_streaming_row(store, format):
    store.delta("t", "Hel")
    store.delta("t", "lo")
    assert replies(store) == [("Hello", "streaming")]
    assert_both_views(store, [("user", "q"), ("assistant", "Hello")])
    position = store.messages("t")[1].position
    store.append("t", assistant("Hello there"), format)
    assert replies(store) == [("Hello there", "complete")]
    assert store.messages("t")[1].position == position
    assert_both_views(store, [("user", "q"), ("assistant", "Hello there")])


@pytest.mark.parametrize(
    ("deltas", "text"),
    [
        ([("Hel", None), ("Hel", 0), ("lo", None)], "Hello"),
        ([("A long first try", 0), ("Hello", 0)], "Hello"),
        ([("Hel", 0), ("lo", 3), ("lo", 3)], "Hello"),
        ([("Help", 0), ("lo", 3)], "Hello"),
        ([("né", 0), ("e", 2)], "née"),
        ([("a", None), ("", None), (" ", None), ("a", None)], "a a"),
        ([("Hi \ud83d", None), ("\ude00!", None)], "Hi 😀!"),
        ([("Hi \ud83d", None)], "Hi \ufffd"),
        ([("a\0b", None), ("\\u0000", None)], "a\ufffdb\\u0000"),
    ],
)
def test_deltas_are_joined_by_offset_and_then_sanitised(store, deltas, text):
    for piece, offset in deltas:
        store.delta("t", piece, offset=offset)
    assert_both_views(store, [("user", "q"), ("assistant", text)])


@pytest.mark.parametrize(("offset", "error"), [(4, WrongState), (-1, InvalidInput)])
def test_an_offset_outside_the_stream_is_refused(store, offset, error):
    store.delta("t", "Hel")
    with pytest.raises(error):
        store.delta("t", "o", offset=offset)
    assert replies(store) == [("Hel", "streaming")]


def test_a_delta_retried_under_its_key_is_added_once(store):
    assert store.delta("t", "ha", event_id="k") == store.delta("t", "ha", event_id="k")
    assert replies(store) == [("ha", "streaming")]


@pytest.mark.parametrize(
    ("ending", "status"), [("cancel", "interrupted"), ("complete", "complete")]
)
def test_an_ending_settles_the_stream(store, ending, status):
    store.delta("t", "Hel")
    getattr(store, ending)("t")
    assert replies(store) == [("Hel", status)]
    assert_both_views(store, [("user", "q"), ("assistant", "Hel")])


@every_format
def test_each_reply_of_a_turn_streams_into_its_own_row(store, format):
    store.delta("t", "Look")
    store.append("t", [*calls(format, "a", text="Looking."), result(format, "a", "r")], format)
    store.delta("t", "Fou", offset=0)
    assert replies(store) == [("Looking.", "complete"), ("Fou", "streaming")]
    exchange = [("assistant", "Looking."), ("call", "a"), ("result", "a", "r")]
    assert_story(store, [("user", "q"), *exchange, ("assistant", "Fou")])


def test_two_turns_stream_apart(store):
    store.delta("t", "one ")
    store.append("t", user("r"))
    store.delta("t", "two")
    store.delta("t", "more", turn_id="1")
    expected = [("user", "q"), ("assistant", "one more"), ("user", "r"), ("assistant", "two")]
    assert_both_views(store, expected)


def test_streamed_reasoning_is_in_neither_view(store):
    store.delta("t", "Hmm", kind="reasoning")
    store.delta("t", "Hi")
    store.delta("t", "...", kind="reasoning")
    assert_both_views(store, [("user", "q"), ("assistant", "Hi")])
    assert [(r.content, r.streamed) for r in store.reasoning("t")] == [("Hmm...", True)]


@pytest.mark.parametrize(("text", "told"), [("Well, ", [assistant("Well,")]), (" \n", [])])
def test_a_stream_that_stops_at_whitespace_is_a_valid_prefill(store, text, told):
    store.delta("t", text)
    assert valid_context(store, "anthropic")["messages"] == [user("q"), *told]
    assert shown(store, "t")[0] == ("user", "q")
