"""The rows that the inspector and `turnlog show` both draw."""

import re
from typing import get_args

import pytest

from tests.docs.test_docs import fences, page
from tests.inspector.trip import plan_a_trip
from tests.support.command import runner
from tests.support.talk import FORMATS, assistant, calls, result, tools, user
from turnlog import Format
from turnlog._tools.comparison import View, compare

every_format = pytest.mark.parametrize("format", get_args(Format))
PNG = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"


def outline(store, task="t", **view):
    """Each row and step as the user's text or tool, how many pieces it has, and its reason."""
    rows = compare(store, task, View(**view))
    return [
        (r.message.content if r.message else r.call and r.call.name, len(r.pieces), r.reason)
        for row in rows
        for r in row.steps or [row]
    ]


@every_format
def test_each_difference_has_its_reason_in_every_format(format, store):
    plan_a_trip(store)
    rows = outline(store, "trip", format=format, last_turns=2)
    rows = [row for row in rows if (format, row[2]) != ("openai_compatible", "filler")]
    assert [(text and text[:10], *rest) for text, *rest in rows] == [
        (None, 1, "instructions"),
        ("I am plann", 0, "window"),
        ("Noted. Alf", 0, "window"),
        ("Book me th", 1, None),
        ("timetable", 2, None),
        ("book_train", 2, "no_result"),
        ("Task execu", 1, "failure"),
        ("Where shou", 1, None),
        ("research", 2, None),
        ("Try the st", 1, None),
    ]


@every_format
def test_repeated_words_are_paired_with_the_message_that_was_sent(format, store):
    store.append("t", [user("yes"), assistant("yes"), user("yes"), user("yes please")])
    assert outline(store, format=format, last_turns=2) == [
        *[("yes", 0, "window")] * 2,
        ("yes", 1, None),
        ("yes please", 1, None),
    ]


@every_format
def test_a_message_in_blocks_or_with_media_is_one_row(format, store):
    image = {"type": "image_url", "image_url": {"url": PNG}}
    first, second = ({"type": "text", "text": text} for text in ("What is", "this?"))
    store.append("t", [user([image, first, second]), assistant("A dot."), user([image])])
    assert [row[1:] for row in outline(store, format=format)] == [(3, None), (1, None), (1, None)]


@pytest.mark.parametrize("format", FORMATS)
def test_native_calls_are_each_beside_their_own_result(format, store):
    store.configure("t", tools=tools(format, "look_up"), format=format)
    store.append("t", [user("Go", format), *calls(format, "a", "b", text="Looking")], format)
    for id in "ba":
        store.append("t", result(format, id, f"found {id}"), format)
    defined, _, said, folded = compare(store, "t", View())
    assert (defined.reason, said.pieces[0].text) == ("tools", "Looking")
    for step, id in zip(folded.steps, "ab", strict=True):
        assert (step.call.name, step.pieces[0].label) == ("look_up", "look_up")
        assert f"found {id}" in step.pieces[1].text


@every_format
def test_a_first_message_with_no_words_is_found_after_the_instructions(format, store):
    store.configure("t", "Describe images.")
    store.append("t", [user([{"type": "image_url", "image_url": {"url": PNG}}]), user("(no text)")])
    assert outline(store, format=format)[1:] == [("", 1, None), ("(no text)", 1, None)]


def test_a_call_that_the_provider_ran_is_not_taken_for_one_of_ours(store):
    hosted = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    store.append(
        "t", [user("Go"), *calls("anthropic", "c"), result("anthropic", "c", "r")], "anthropic"
    )
    store.append("t", assistant([hosted, found]), "anthropic")
    assert outline(store)[1:] == [("look_up", 2, None), (None, 1, None), (None, 1, None)]


def test_a_summary_stands_after_what_it_replaces(store):
    store.append("t", [user("a"), *calls("openai_chat", "c"), result("openai_chat", "c", "r")])
    store.append("t", user("b"))
    store.compact("t", "They said a.", "~1")
    store.append("t", user("Be brief."), meta={"audience": "model"})
    assert outline(store) == [
        ("a", 0, "summarised"),
        ("look_up", 0, "summarised"),
        (None, 1, "summary"),
        ("b", 1, None),
        (None, 1, "model_only"),
    ]


def test_steps_that_gave_way_or_came_later_say_so(store):
    store.append("t", user("Go"))
    for n in range(40):
        step = [
            *calls("openai_chat", f"c{n}", name=f"f{n}"),
            result("openai_chat", f"c{n}", "x" * 900),
        ]
        last = store.append("t", step)
    _, *steps = outline(store, max_tokens=1500, at_seq=last.seq - 2)
    assert [name for name, *_ in steps] == [f"f{n}" for n in range(40)]
    reasons = list(dict.fromkeys(step[1:] for step in steps))
    assert reasons == [(0, "max_tokens"), (2, "result_left_out"), (2, None), (0, "later")]


def test_show_explains_the_past_and_a_replys_request(store, dsn):
    seq, show = plan_a_trip(store), runner(dsn)
    past = show("show", "trip", "--at", 4).stdout
    assert (past.count("I am vegan, by"), past.count("Book me the train")) == (2, 1)
    assert "[later] It was said after this point." in past
    seen = show("show", "trip", "--seen-by", seq).stdout
    assert "2 earlier messages" in seen and "[window] It is before the window." in seen
    assert "by the way" in show("show", "trip", "--seen-by", seq, "--full").stdout
    assert "--seen-by" in show("show", "trip").stdout and "whole context" not in seen
    assert "last_turns 2" in seen and "reconstruction" not in seen
    assert "reconstruction" in show("show", "trip", "--seen-by", 6).stdout
    assert "[reply]" in seen and "by the way" not in seen
    old = show("show", "trip", "--at", 11).stdout
    assert old.count("For lunch or for dinner?") == 2 and "dinner tonight" not in old
    assert "no reply at seq 3" in show("show", "trip", "--seen-by", 3, exit_code=2).stderr
    assert "--seen-by" in show("show", "trip", "--seen-by", seq, "--at", 4, exit_code=2).stderr


def test_the_guides_examples_run(store, dsn):
    exec("\n".join(fences("docs/debugging.md", "python")), {"store": store})
    commands = re.findall(r"^turnlog (show [^#]*)", page("docs/debugging.md"), re.M)
    past, seen = (runner(dsn)(*command.split()).stdout for command in commands)
    assert "[later]" in past and "[window]" in seen
