"""last_turns, step and max_bytes: a cut between whole turns, which instructions survive."""

import json

import pytest

from tests.support.checks import (
    assert_story,
    chat,
    every_format,
    exchanges,
    valid_context,
)
from tests.support.talk import (
    FORMATS,
    assistant,
    calls,
    items,
    preamble,
    result,
    said,
    spelled,
    system,
    untyped,
    user,
)
from turnlog import InvalidInput


def turn(format, n):
    output = json.dumps({"rows": ["é" * 10] * (n % 4)}, ensure_ascii=False)
    return [user(f"q{n}"), *calls(format, f"c{n}"), result(format, f"c{n}", output), assistant("a")]


def record(store, format, turns):
    store.append("t", [system("s"), *(m for n in range(turns) for m in turn(format, n))], format)


def size(text):
    return len(text.encode())


@every_format
def test_a_window_has_the_instructions_and_the_last_whole_turns(store, format):
    record(store, format, 4)
    for target in FORMATS:
        for last_turns in (1, 3, 4, 5, 2**31 - 1):
            context = valid_context(store, target, last_turns=last_turns)
            kept = [m for n in range(4)[-last_turns:] for m in turn(target, n)]
            if target == "anthropic":
                assert context == {"system": "s", "messages": kept}
            elif target in ("gemini", "bedrock"):
                assert items(context) == spelled(target, kept)
                assert '[{"text": "s"}]' in json.dumps(preamble(context))
            else:
                assert items(untyped(context)) == [system("s"), *kept]


@every_format
@pytest.mark.parametrize("target", FORMATS)
def test_a_budget_takes_the_most_whole_turns_that_fit(store, format, target):
    record(store, format, 20)
    for count in (2, 8, 9, 19, 20):
        window = store.context_json("t", target, count)
        assert store.context_json("t", target, max_bytes=size(window)) == window
        smaller = store.context_json("t", target, count - 1)
        assert store.context_json("t", target, max_bytes=size(window) - 1) == smaller


@every_format
def test_the_last_turn_is_whole_even_over_the_budget(store, format):
    record(store, format, 3)
    assert store.context("t", format, max_bytes=1) == store.context("t", format, 1)


def test_the_tighter_of_turns_and_bytes_decides(store):
    record(store, "openai_chat", 6)
    three = store.context_json("t", last_turns=3)
    assert store.context_json("t", last_turns=5, max_bytes=size(three)) == three
    assert store.context_json("t", last_turns=3, max_bytes=10**9) == three


@every_format
def test_a_stepped_cut_holds_the_prefix_for_several_turns(store, format):
    firsts = [1] * 6 + [4] * 3 + [7] * 3 + [10]
    for n, first in enumerate(firsts, 1):
        chat(store, n, format=format)
        assert said(store.context("t", format, 6, step=3)) == exchanges(*range(first, n + 1))


def test_a_stepped_budget_holds_the_prefix_and_is_never_exceeded(store):
    firsts = []
    for n in range(10, 30):
        chat(store, n)
        text = store.context_json("t", max_bytes=600, step=4)
        assert size(text) <= 600
        firsts.append(json.loads(text)["messages"][0]["content"])
    assert firsts == ["q10"] * 8 + ["q14"] * 4 + ["q18"] * 4 + ["q22"] * 4


def test_a_step_longer_than_the_window_still_gives_the_last_turn(store):
    for n in range(1, 8):
        chat(store, n)
        assert said(store.context("t", last_turns=2, step=5))[-2:] == exchanges(n)
        assert len(said(store.context("t", last_turns=2, step=5))) <= 4


def test_a_rewound_turn_takes_no_place_in_a_window(store):
    chat(store, 1, 2, 3, 4)
    store.rewind("t", "3")
    chat(store, 5)
    assert_story(store, exchanges(2, 5), last_turns=2)


def test_a_window_ends_at_the_claimed_turn(store):
    chat(store, 1, 2)
    for n in (3, 4, 5):
        store.submit("t", user(f"q{n}"))
    store.claim("w")
    assert_story(store, [*exchanges(2), ("user", "q3")], last_turns=2)


@pytest.mark.parametrize("argument", ["last_turns", "max_bytes", "step"])
@pytest.mark.parametrize("value", [0, -1])
def test_a_window_of_nothing_is_refused(store, argument, value):
    chat(store, 1)
    with pytest.raises(InvalidInput, match=argument):
        store.context("t", **{"last_turns": 1, argument: value})


def test_an_unknown_format_is_refused(store):
    chat(store, 1)
    with pytest.raises(InvalidInput, match="format"):
        store.context("t", "cohere")


def test_a_task_with_no_events_has_an_empty_context(store):
    assert [store.context("new", format, 3) for format in FORMATS] == [
        {"messages": []},
        {"input": []},
        {"messages": []},
        {"contents": []},
        {"messages": []},
    ]
