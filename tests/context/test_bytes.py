"""Odd bytes, reasoning, cache marks and whole responses."""

import json

import pytest

from tests.support.checks import (
    PLACEHOLDER,
    assert_both_views,
    assert_story,
    chat,
    every_format,
    every_typed_format,
    valid_context,
)
from tests.support.talk import (
    DIALECTS,
    FORMATS,
    TYPED_FORMATS,
    assistant,
    calls,
    items,
    result,
    shown,
    spelled,
    story,
    system,
    untyped,
    user,
)
from turnlog import InvalidInput

MARK = {"cache_control": {"type": "ephemeral"}}
THINKING = {"type": "thinking", "thinking": "Hmm.", "signature": "OPAQUE"}
REDACTED = {"type": "redacted_thinking", "data": "OPAQUE"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "OPAQUE"}
OUTPUT = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "a", "annotations": []}],
}


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def thoughtful(words):
    return assistant([THINKING | {"signature": f"signs {words}"}, text(words)])


def signatures(store, **window):
    messages = valid_context(store, "anthropic", **window)["messages"]
    blocks = [b for m in messages if isinstance(m["content"], list) for b in m["content"]]
    return [block["signature"] for block in blocks if block["type"] == "thinking"]


@every_format
@pytest.mark.parametrize("odd", ["\0", "\ud800", "\udfff"], ids=["NUL", "high", "low"])
def test_an_odd_character_anywhere_is_stored_and_fails_no_read(store, format, odd):
    bad = f"x{odd}y"
    meta = {bad: bad, "attachments": [{"name": bad}], "model": bad, "usage": {"input_tokens": 1}}
    reply = calls(format, bad, text=bad, name=bad, arguments=json.dumps({bad: bad}))
    sent = [system(bad, format), user(bad, format) | {bad: bad}, *reply, result(format, bad, bad)]
    store.append("t", sent, format, meta=meta)
    store.delta("t", bad, kind="reasoning")
    store.delta("t", bad)
    store.fail("t", step=bad, reason=bad, detail=bad)
    store.describe("t", title=bad, note=bad)
    store.append("t", user("next", format), format)
    assert [(e.data, e.meta[bad]) for e in store.events("t")[: len(sent)]] == [
        (m, bad) for m in sent
    ]
    assert [m.content for m in store.messages("t")][:3] == ["x\ufffdy"] * 3
    for read in (store.tool_calls, store.reasoning, store.usage):
        assert len(read("t")) == 1
    assert store.changes("t").redraw == store.messages("t")
    assert store.tasks()[0].title == "x\ufffdy"
    for compacted in (False, True):
        for target in FORMATS:
            context = valid_context(store, target, max_bytes=10_000)
            assert store.snapshot("t", f"{target} {compacted}", target).context == context
            sendable = json.dumps(context, ensure_ascii=False)
            assert sendable.encode(errors="replace").decode() == sendable
        store.compact("t", bad, "~1")


@every_format
def test_json_comes_back_as_it_was_written(store, format):
    odd = (
        '{ "z": 1.0, "a": 1e23, "big": 123456789012345678901234567890, "huge": 1e999999,\n'
        ' "zero": -0, "null": null, "empty": "", "escaped": "\\u00e9\\/", "z": 2 }'
    )
    message = f'{{"content" : "caf\\u00e9", "extra": {odd}, "role":"user"}}'
    if format == "gemini":
        message = f'{{"parts" : [{{"text": "caf\\u00e9", "partMetadata": {odd}}}], "role":"user"}}'
    elif format == "bedrock":
        blocks = f'[{{"text": "caf\\u00e9"}}, {{"searchResult": {odd}}}]'
        message = f'{{"content" : {blocks}, "role":"user"}}'
    store.append("t", message, format)
    key = DIALECTS[format].list_key
    assert store.context_json("t", format) == f'{{"{key}":[{message}]}}'


@every_format
def test_python_values_come_back_with_their_types_and_order(store, format):
    arguments = json.dumps({"z": 1.0, "a": 1e23, "big": 10**30 + 1, "none": None, "empty": ""})
    empty = [] if format == "bedrock" else ""
    sent = [user("q", format), *calls(format, "a", arguments=arguments), result(format, "a", empty)]
    store.append("t", sent, format)
    assert repr(items(store.context("t", format))) == repr(sent)
    assert repr([e.data for e in store.events("t")]) == repr(sent)
    assert (
        json.dumps(store.context("t", "anthropic")["messages"][1]["content"][0]["input"])
        == arguments
    )


@every_format
def test_appending_leaves_the_earlier_bytes_as_they_were(store, format):
    before = dict.fromkeys(FORMATS, "")
    exchange = [*calls(format, "a", text="Looking."), result(format, "a", "r")]
    for batch in [[system("s"), user("q")], exchange, assistant("a"), user("r"), exchange]:
        store.append("t", batch, format)
        for target in FORMATS:
            now = store.context_json("t", target)
            assert now.startswith(before[target])
            before[target] = now.removesuffix("]}")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), b"bytes", {1}])
def test_a_value_that_json_cannot_hold_is_named_and_nothing_is_stored(store, value):
    with pytest.raises(InvalidInput, match=r"messages\[1\]\.content\[0\]\.score"):
        store.append("t", [user("q"), assistant([text("a", score=value)])])
    with pytest.raises(InvalidInput, match=r"meta\.score"):
        store.append("t", user("q"), meta={"score": value})
    assert store.tasks() == []


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("anthropic", [assistant([THINKING, REDACTED, text("a")])]),
        ("anthropic", [assistant([THINKING | {"thinking": ""}, text("a")])]),
        ("openai_responses", [REASONING, OUTPUT]),
        ("openai_chat", [assistant("a") | {"reasoning_details": [{"data": "OPAQUE"}]}]),
    ],
)
def test_reasoning_is_untouched_in_its_own_format_and_left_out_of_others(store, format, reply):
    sent = [user("q"), *reply, user("next")]
    store.append("t", sent, format)
    assert items(store.context("t", format)) == sent
    for target in set(FORMATS) - {format}:
        plain = [user("q"), assistant("a"), user("next")]
        assert items(untyped(store.context("t", target))) == spelled(target, plain)
    assert_both_views(store, [("user", "q"), ("assistant", "a"), ("user", "next")])


@pytest.mark.parametrize("later", [[], [user("next")]])
@pytest.mark.parametrize(
    ("format", "stranded"),
    [
        ("openai_responses", REASONING),
        ("anthropic", assistant([THINKING])),
        ("openai_chat", assistant(None)),
        ("openai_chat", assistant([])),
        ("openai_chat", assistant(None) | {"tool_calls": []}),
        ("anthropic", assistant(" \n")),
        ("anthropic", assistant([text("")])),
    ],
)
def test_stranded_reasoning_and_empty_replies_are_left_out(store, format, stranded, later):
    store.append("t", [user("q"), stranded, *later], format)
    for target in TYPED_FORMATS:
        assert items(valid_context(store, target)) == [user("q"), *later]
    assert_story(store, story({"messages": [user("q"), *later]}))


@every_format
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_message_never_reaches_anthropic(store, format, blank):
    store.append("t", [user("q"), assistant(blank), user(blank)], format)
    assert valid_context(store, "anthropic")["messages"] == [user("q"), user("(no text)")]


def test_an_empty_list_of_calls_is_left_out(store):
    store.append("t", [user("q"), assistant("a") | {"tool_calls": []}])
    assert valid_context(store, "openai_chat")["messages"] == [user("q"), assistant("a")]


def test_an_inline_system_message_becomes_user_text_before_a_user_message(store):
    answered = [user("q"), system("Be brief."), assistant("a"), user("r")]
    store.append("t", [*answered, system("Be kind.")], "anthropic")
    assert valid_context(store, "anthropic") == {"messages": [*answered, system("Be kind.")]}
    store.append("t", user("next"), "anthropic")
    assert valid_context(store, "anthropic").keys() == {"messages"}
    assert items(store.context("t"))[:4] == answered
    assert story(store.context("t"))[4:] == [("user", "Be kind."), ("user", "next")]


def test_reasoning_goes_with_the_responses_item_that_it_led_to(store):
    receipt = store.append("t", [user("q"), REASONING, OUTPUT], "openai_responses")
    store.retract("t", receipt.seq)
    store.append("t", user("next"), "openai_responses")
    assert valid_context(store, "openai_responses")["input"] == [user("q"), user("next")]


def test_a_repeated_responses_item_id_is_sent_once(store):
    store.append("t", [user("q"), REASONING, OUTPUT] * 2, "openai_responses")
    assert_both_views(store, [("user", "q"), ("assistant", "a")] * 2)
    ids = [item["id"] for item in store.context("t")["input"] if "id" in item]
    assert ids == ["rs_1", "msg_1"]


@pytest.fixture
def thinker(store):
    for n in "123":
        store.append("t", [user(f"q{n}"), thoughtful(n)], "anthropic", turn_id=n)
    return store


def test_a_window_leaves_out_the_thinking_that_was_signed_before_its_cut_moved(thinker):
    assert signatures(thinker, last_turns=3) == ["signs 1", "signs 2", "signs 3"]
    assert signatures(thinker, last_turns=2) == ["signs 3"]
    assert_story(thinker, [("user", "q3"), ("assistant", "3")], last_turns=1)


@pytest.mark.parametrize(
    ("change", "standing"),
    [
        (lambda s: s.compact("t", "So far.", "1"), []),
        (lambda s: s.retract("t", 3), ["signs 1"]),
        (
            lambda s: s.append("t", assistant("more"), "anthropic", turn_id="2"),
            ["signs 1", "signs 2"],
        ),
        (lambda s: s.rewind("t", "3"), ["signs 1", "signs 2"]),
    ],
    ids=["summary", "retraction", "late message", "rewind"],
)
def test_thinking_signed_before_a_change_is_left_out_and_later_thinking_stays(
    thinker, change, standing
):
    change(thinker)
    assert signatures(thinker) == standing
    thinker.append("t", [user("q4"), thoughtful("4")], "anthropic")
    assert signatures(thinker) == [*standing, "signs 4"]


def test_thinking_is_left_out_once_the_gate_changes_what_came_before(store, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    store.append("t", [user("q"), assistant("a")], "anthropic", meta={"message_type": "draft"})
    store.append("t", [user("r"), thoughtful("b")], "anthropic")
    assert signatures(store) == ["signs b"]
    db.execute("DELETE FROM turnlog.allowed_types")
    assert shown(store, "t")[1] == ("assistant", PLACEHOLDER)
    assert signatures(store) == []


def test_thinking_is_left_out_once_a_late_result_replaces_the_one_it_saw(store):
    store.append(
        "t", [user("q"), *calls("anthropic", "a"), user("r"), thoughtful("b")], "anthropic"
    )
    assert signatures(store) == ["signs b"]
    store.append("t", result("anthropic", "a", "late"), "anthropic")
    assert signatures(store) == []


@pytest.mark.parametrize("per_message", [1, 3, 6])
@pytest.mark.parametrize("prompt", [[], [system([text("s", **MARK)])]], ids=["bare", "prompted"])
def test_the_system_prompts_cache_mark_and_the_newest_others_stay_four_in_all(
    store, per_message, prompt
):
    blocks = [text(str(n), **MARK) for n in range(6)]
    messages = [user(blocks[n : n + per_message]) for n in range(0, 6, per_message)]
    store.append("t", prompt + messages, "anthropic")
    context = valid_context(store, "anthropic")
    unmarked = [text(str(n)) for n in range(2 + len(prompt))]
    sent = [b for m in context["messages"] for b in m["content"]]
    assert sent == unmarked + blocks[len(unmarked) :]
    assert context.get("system") == ([text("s", **MARK)] if prompt else None)


def test_a_tool_argument_named_cache_control_is_no_mark(store):
    for n in "abcde":
        reply = calls("anthropic", n, arguments=json.dumps(MARK))
        store.append("t", [user("q"), *reply, result("anthropic", n, "r")], "anthropic")
    assert store.context("t")["messages"] == [e.data for e in store.events("t")]


CHAT_REPLY = assistant("a") | {"refusal": None, "tool_calls": None, "parsed": None}
RESPONSES = {
    "openai_chat": {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "model": "m",
        "choices": [{"index": 0, "finish_reason": "stop", "message": CHAT_REPLY}],
        "usage": {"prompt_tokens": 7, "completion_tokens": 2},
    },
    "openai_responses": {
        "id": "resp_1",
        "object": "response",
        "model": "m",
        "output": [REASONING | {"status": None}, OUTPUT | {"status": None}],
        "usage": {"input_tokens": 7, "output_tokens": 2},
    },
    "anthropic": {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [text("a", citations=None, parsed_output=None)],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 7, "output_tokens": 2},
    },
}
REPLAYS = {
    "openai_chat": [assistant("a")],
    "openai_responses": [REASONING, OUTPUT],
    "anthropic": [assistant([text("a")])],
}


@every_typed_format
def test_a_whole_response_replays_as_a_request_message_and_its_usage_sums(store, db, format):
    store.append("t", [user("q"), RESPONSES[format], user("next")], format)
    assert items(valid_context(store, format)) == [user("q"), *REPLAYS[format], user("next")]
    assert store.events("t")[1].data == RESPONSES[format]
    meta = {"model": "m", "usage": {"input_tokens": 10, "output_tokens": 1}}
    store.append("t", [assistant("b"), assistant("c")], format, meta=meta)
    total = "SELECT model, sum(input_tokens), sum(output_tokens) FROM turnlog.usage GROUP BY 1"
    assert db.execute(total).fetchall() == [("m", 17, 3)]


@pytest.mark.parametrize(
    ("format", "refusal"),
    [
        ("openai_chat", assistant(None) | {"refusal": "No."}),
        ("openai_chat", assistant([{"type": "refusal", "refusal": "No."}])),
        ("openai_responses", OUTPUT | {"content": [{"type": "refusal", "refusal": "No."}]}),
    ],
)
def test_a_refusal_is_a_transcript_row(store, format, refusal):
    store.append("t", [user("q"), refusal], format)
    assert shown(store, "t") == [("user", "q"), ("assistant", "No.")]
    assert "No." in json.dumps(valid_context(store, format))
    assert_story(store, shown(store, "t"), formats=["anthropic"])


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("anthropic", calls("anthropic", "a")[0]),
        ("anthropic", result("anthropic", "a", "r")),
        ("anthropic", user([{"type": "image", "source": {"type": "url", "url": "u"}}])),
        ("anthropic", RESPONSES["anthropic"]),
        ("openai_responses", calls("openai_responses", "a")[0]),
        ("openai_responses", user([{"type": "input_text", "text": "q"}])),
        ("openai_responses", RESPONSES["openai_responses"]),
        ("openai_chat", calls("openai_chat", "a", text="Looking.")[0]),
        ("openai_chat", result("openai_chat", "a", "r")),
        ("openai_chat", RESPONSES["openai_chat"]),
    ],
)
def test_a_message_in_the_wrong_format_is_refused_naming_the_right_one(store, format, message):
    chat(store, 1)
    for wrong in {None, "openai_responses", "anthropic"} - {format}:
        if (wrong or "openai_chat") != format:
            with pytest.raises(InvalidInput, match=format):
                store.append("t", message, wrong)
    assert len(store.events("t")) == 2


@every_typed_format
def test_an_unknown_block_passes_through_its_own_format_only(store, format):
    kind = "input_text" if format == "openai_responses" else "text"
    message = user([{"type": "hologram", "depth": 3}, {"type": kind, "text": "q"}])
    store.append("t", message, format)
    assert items(store.context("t", format)) == [message]
    for target in set(FORMATS) - {format}:
        assert items(untyped(store.context("t", target))) == [user("q", target)]


def test_a_spoken_reply_is_a_row_with_its_transcript(store):
    audio = {"id": "audio_1", "data": "QUJD", "expires_at": 1, "transcript": "Hello."}
    store.append("t", [user("q"), assistant(None) | {"audio": audio}])
    assert shown(store, "t") == [("user", "q"), ("assistant", "Hello.")]
    assert valid_context(store, "openai_chat")["messages"][1]["audio"] == {"id": "audio_1"}
    assert_story(store, shown(store, "t"), formats=["openai_responses", "anthropic"])


def test_thinking_that_lost_its_signature_is_left_out(store):
    store.append(
        "t", [user("q"), assistant([THINKING | {"signature": ""}, text("a")])], "anthropic"
    )
    assert valid_context(store, "anthropic")["messages"] == [user("q"), assistant([text("a")])]
