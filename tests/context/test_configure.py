"""The instructions and tools in force."""

import json

import pytest

import turnlog
from tests.support.checks import chat, every_format, valid_context
from tests.support.every_event import tables_holding
from tests.support.talk import (
    DIALECTS,
    assistant,
    calls,
    items,
    preamble,
    result,
    shown,
    story,
    system,
    tools,
    user,
)

POINT = {"cachePoint": {"type": "default"}}


def instructions(context):
    """The texts of a context's system prompt, wherever its format has that."""
    prompt = preamble(context)
    if prompt is None:
        return [text for role, text, *_ in story(context) if role == "system"]
    blocks = prompt["parts"] if isinstance(prompt, dict) else prompt
    return [prompt] if isinstance(prompt, str) else [block["text"] for block in blocks]


def offered(store, format, task="t", **options):
    return store.context(task, format, **options).get(DIALECTS[format].tools_key)


@every_format
def test_instructions_and_tools_take_each_format_s_own_form_in_any_window(store, format):
    store.configure("t", "Be brief.", tools(format, "a", "b"), format)
    chat(store, 1, 2, 3)
    for target in DIALECTS:
        context = valid_context(store, target, last_turns=1)
        assert instructions(context) == ["Be brief."]
        assert context[DIALECTS[target].tools_key] == tools(target, "a", "b")
        assert context == json.loads(store.context_json("t", target, 1))
    assert len(shown(store, "t")) == 6


@every_format
def test_its_own_format_gets_the_tools_byte_for_byte(store, format):
    given = json.dumps(tools(format, "a"), indent=1).replace('"Finds."', '"F\\u0069nds.", "x": 1.0')
    store.configure("t", None, given, format)
    assert given in store.context_json("t", format)


@every_format
def test_it_comes_before_the_system_messages_of_turn_0(store, format):
    store.append("t", [system("Stored."), user("q")], format)
    store.configure("t", "Configured.")
    assert instructions(valid_context(store, format)) == ["Configured.", "Stored."]


def test_a_repeat_stores_nothing_and_a_change_replaces_both(store):
    first = store.configure("t", "One.", tools("openai_chat", "a"))
    chat(store, 1)
    assert store.configure("t", "One.", tools("openai_chat", "a")) == first
    assert len(store.events("t")) == 3
    store.configure("t", "Two.")
    assert store.context("t") == {"messages": [system("Two."), user("q1"), assistant("a1")]}
    assert store.configure("t", "One.", tools("openai_chat", "a")).seq == 5
    store.configure("t")
    assert store.context("t") == {"messages": [user("q1"), assistant("a1")]}


@every_format
@pytest.mark.parametrize("name", ["files/read it", "x" * 300])
def test_a_tool_and_its_calls_get_the_same_valid_name(store, format, name):
    store.configure("t", None, tools("anthropic", name), "anthropic")
    store.append("t", [user("q"), *calls("openai_chat", "a", name=name)])
    context = valid_context(store, format)
    mended = json.dumps(context[DIALECTS[format].tools_key]).split('"name": ')[1].split(",")[0]
    assert name not in json.dumps(context)
    assert f'"name": {mended}' in json.dumps(items(context))


@pytest.mark.parametrize(
    ("format", "hosted"),
    [
        ("openai_responses", [{"type": "web_search"}]),
        ("anthropic", [{"type": "web_search_20250305", "name": "web_search"}]),
        ("gemini", [{"googleSearch": {}}]),
        ("bedrock", {"tools": [{"systemTool": {"name": "nova_grounding"}}]}),
    ],
)
def test_a_provider_s_own_tool_stays_with_it(store, format, hosted):
    store.configure("t", None, hosted, format)
    assert {target: offered(store, target) for target in DIALECTS} == {
        **dict.fromkeys(DIALECTS),
        format: hosted,
    }


def test_gemini_s_own_schema_becomes_json_schema(store):
    tags = {"type": "ARRAY", "items": {"type": "STRING"}, "max_items": "3", "nullable": True}
    schema = {"type": "OBJECT", "properties": {"my_tags": tags}, "propertyOrdering": ["my_tags"]}
    declared = [{"name": "a", "parameters": schema, "description": None}, {"name": "b"}]
    store.configure("t", None, [{"function_declarations": declared}], "gemini")
    tags = {"type": ["array", "null"], "items": {"type": "string"}, "maxItems": 3}
    assert offered(store, "anthropic") == [
        {"name": "a", "input_schema": {"type": "object", "properties": {"my_tags": tags}}},
        {"name": "b", "input_schema": {"type": "object", "properties": {}}},
    ]


def test_a_free_text_tool_takes_its_text_where_its_calls_put_it(store):
    store.configure("t", None, [{"type": "custom", "name": "run"}], "openai_responses")
    assert offered(store, "openai_chat") == [{"type": "custom", "custom": {"name": "run"}}]
    assert offered(store, "anthropic")[0]["input_schema"]["required"] == ["input"]


@every_format
def test_tools_in_another_format_s_shape_are_refused(store, format):
    for other in set(DIALECTS) - {format}:
        with pytest.raises(turnlog.InvalidInput, match=f"not tools in format {format}"):
            store.configure("t", None, tools(other, "a"), format)
    assert store.events("t") == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None, tools("openai_chat", "a.b", "a_b")), "one name"),
        ((7, None), "system"),
        (("s", None, "cohere"), "unknown format"),
        (([{"type": "image_url", "image_url": {"url": "https://example.com"}}],), "system"),
    ],
)
def test_what_no_request_could_hold_is_refused(store, arguments, cause):
    with pytest.raises(turnlog.InvalidInput, match=cause):
        store.configure("t", *arguments)


@every_format
def test_a_held_context_is_sent_the_configuration_only_when_it_changes(store, db, format):
    store.configure("t", "One.", tools(format, "a"), format)
    chat(store, 1)
    held = store.context("t", format)
    chat(store, 2)
    since = "SELECT context::text FROM turnlog.context_since('t', %s, %s)"
    (sent,) = db.execute(since, [held.cursor, format]).fetchone()
    assert "q2" in sent and "One." not in sent and "Finds." not in sent
    held = store.context("t", format, held=held)
    assert held == store.context("t", format)
    store.configure("t", "Two.")
    assert store.context("t", format, held=held) == store.context("t", format) != held


def test_the_past_a_snapshot_and_a_fork_keep_what_was_in_force(store):
    chat(store, 1)
    store.configure("t", "One.", tools("openai_chat", "a"))
    then = store.context("t", "anthropic")
    store.snapshot("t", "then", "anthropic")
    store.fork("t", "copy", "1")
    store.configure("t", "Two.")
    assert store.context("t", "anthropic", at_seq=2) == {"messages": then["messages"]}
    assert store.context("t", "anthropic", at_seq=then.seq) == then
    assert store.load_snapshot("t", "then").context == store.context("copy", "anthropic") == then


def test_it_outlasts_a_rewind_and_a_summary(store):
    chat(store, 1, 2)
    store.configure("t", "One.")
    store.rewind("t", "2")
    store.compact("t", "So far.", "1")
    assert instructions(valid_context(store, "bedrock")) == ["One."]


@every_format
def test_it_counts_towards_max_bytes(store, format):
    store.configure("t", "s" * 500, tools(format, "a"), format)
    chat(store, 1, 2, 3)
    size = len(store.context_json("t", format, 2))
    assert store.context("t", format, max_bytes=size) == store.context("t", format, 2)
    assert store.context("t", format, max_bytes=size - 1) == store.context("t", format, 1)


def test_redacting_it_removes_it_everywhere_until_it_is_given_again(admin, db):
    receipt = admin.configure("t", "the secret", tools("openai_chat", "a"))
    chat(admin, 1)
    admin.snapshot("t", "s")
    held = admin.context("t")
    admin.redact("t", receipt.seq)
    assert tables_holding(db, "the secret") == []
    bare = {"messages": [user("q1"), assistant("a1")]}
    assert admin.context("t", held=held) == admin.context("t", at_seq=held.seq) == bare
    admin.configure("t", "Anew.")
    assert instructions(admin.context("t")) == ["Anew."]


@pytest.mark.parametrize(
    ("format", "thought"),
    [
        ("anthropic", {"type": "thinking", "thinking": "hm", "signature": "seal"}),
        ("bedrock", {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "seal"}}}),
    ],
)
def test_a_change_drops_the_thinking_that_was_signed_before_it(store, format, thought):
    def think(id):
        [reply] = calls(format, id)
        reply["content"].insert(0, thought)
        store.append("t", reply, format, seen=store.context("t", format))
        store.append("t", result(format, id, "r"), format)
        return json.dumps(valid_context(store, format)).count("seal")

    store.append("t", user("q"), format)
    store.configure("t", "One.")
    assert think("a") == 1
    store.configure("t", "One.")
    assert think("b") == 2
    store.configure("t", "Two.")
    assert think("c") == 1


def test_its_cache_points_count_first_and_none_outlives_one_before_it(store):
    hour = {"cachePoint": {"type": "default", "ttl": "1h"}}
    config = {"tools": [*tools("bedrock", "a")["tools"], POINT], "toolChoice": {"auto": {}}}
    store.configure("t", [{"text": "s"}, hour], config, "bedrock")
    for n in range(4):
        store.append("t", [user([{"text": f"q{n}"}, POINT]), assistant("a", "bedrock")], "bedrock")
    context = valid_context(store, "bedrock")
    assert (context["toolConfig"], context["system"]) == (config, [{"text": "s"}, POINT])
    assert [POINT in m["content"] for m in context["messages"][::2]] == [False, False, True, True]
    assert "cache" not in store.context_json("t", "anthropic")
