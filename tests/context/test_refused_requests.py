"""Stored histories that a provider would refuse if they were replayed as they are."""

import base64

import pytest

from tests.support.checks import assert_story, every_format, every_typed_format, valid_context
from tests.support.talk import (
    FORMATS,
    assistant,
    calls,
    items,
    response,
    result,
    said,
    shown,
    story,
    system,
    user,
)
from tests.support.wire import assert_valid

CHAT, RESPONSES = "openai_chat", "openai_responses"
Q, NEXT = user("q"), user("next")


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def objects(value):
    """Every JSON object inside a value, in order."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from objects(inner)


def types(context):
    return [inner["type"] for inner in objects(context) if "type" in inner]


def contexts(store, stored_as):
    """The context in each format: valid, and strictly so where it was translated."""
    for target in FORMATS:
        context = store.context("t", target)
        assert_valid(target, context, strict=target != stored_as)
        yield target, context


@every_typed_format
@pytest.mark.parametrize(
    "name", ["files.read", "n" * 300, "two words", "天気", "."], ids=lambda name: name[:10]
)
def test_a_call_gets_a_valid_name_that_is_the_same_on_every_read(store, format, name):
    for id in "ab":
        store.append("t", [Q, *calls(format, id, name=name), result(format, id, "r")], format)
    for target, context in contexts(store, format):
        names = [inner["name"] for inner in objects(context) if "name" in inner]
        assert names == names[:1] * (4 if target == "gemini" else 2)  # its results have one too
        assert items(store.context("t", target, last_turns=1))[-2:] == items(context)[-2:]
    assert [call.name for call in store.tool_calls("t")] == [name[:256]] * 2


# OpenAI Responses


def reasoning(n):
    return {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "OPAQUE"}


def output_message(n):
    return response(RESPONSES, f"a{n}", id=n)["output"][0]


def function_call(n):
    return calls(RESPONSES, f"c{n}")[0] | {"id": f"fc_{n}"}


def item_ids(store):
    return [item["id"] for item in items(valid_context(store, RESPONSES)) if "id" in item]


OPEN_SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "in_progress"}
MADE_WITH_REASONING = {
    "parallel calls": [
        function_call(1),
        function_call(2),
        result(RESPONSES, "c1", "r"),
        result(RESPONSES, "c2", "r"),
    ],
    "message": [output_message(1)],
    "message and call": [output_message(1), function_call(1), result(RESPONSES, "c1", "r")],
    "open hosted call": [OPEN_SEARCH, output_message(1)],
}
LATER = [NEXT, reasoning(9), output_message(9)]


@pytest.mark.parametrize("made", MADE_WITH_REASONING.values(), ids=MADE_WITH_REASONING)
@pytest.mark.parametrize("hide", ["retract", "redact"])
def test_items_lose_their_ids_with_the_reasoning_that_they_were_made_with(admin, made, hide):
    admin.append("t", [Q, reasoning(1), *made, *LATER], RESPONSES)
    before = story(admin.context("t"))
    getattr(admin, hide)("t", 2)
    assert item_ids(admin) == ["rs_9", "msg_9"]
    assert story(admin.context("t")) == before


@pytest.mark.parametrize("made", MADE_WITH_REASONING.values(), ids=MADE_WITH_REASONING)
def test_no_item_keeps_its_id_when_a_repair_leaves_its_reasoning_out(store, made):
    store.append("t", [Q, reasoning(1), *made, *LATER], RESPONSES)
    assert item_ids(store)[0] in ("rs_1", "rs_9")
    store.retract("t", 3)
    assert item_ids(store)[0] in ("rs_1", "rs_9")


@pytest.mark.parametrize(
    "id", ["__fake_id__", "chatcmpl-1", "", "msg_" + "x" * 70], ids=lambda id: id[:12]
)
@pytest.mark.parametrize("whole", [False, True], ids=["items", "response"])
def test_item_ids_that_a_bridge_made_up_are_left_out(store, id, whole):
    made = [output_message(1) | {"id": id}, function_call(1) | {"id": id}]
    reply = [response(RESPONSES, "") | {"output": made}] if whole else made
    store.append("t", [Q, *reply, result(RESPONSES, "c1", "r")], RESPONSES)
    assert item_ids(store) == []
    assert_story(store, [("user", "q"), ("assistant", "a1"), ("call", "c1"), ("result", "c1", "r")])


def test_the_status_of_reasoning_in_a_whole_response_is_left_out(store):
    made = [reasoning(1) | {"status": "completed"}, output_message(1)]
    store.append("t", [Q, response(RESPONSES, "") | {"output": made}], RESPONSES)
    assert items(store.context("t")) == [Q, reasoning(1), output_message(1)]


@pytest.mark.parametrize("later", [[], [NEXT]])
@pytest.mark.parametrize(
    "call",
    [
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
        {
            "type": "local_shell_call",
            "id": "lsh_1",
            "call_id": "a",
            "status": "completed",
            "action": {"type": "exec", "command": ["ls"], "env": {}},
        },
    ],
    ids=lambda call: call["type"],
)
def test_an_open_shell_call_is_answered_as_unknown(store, call, later):
    store.append("t", [Q, call, *later], RESPONSES)
    context = dict(contexts(store, RESPONSES))[RESPONSES]
    assert items(context)[1] == call
    assert "outcome is unknown" in str(items(context)[2])


def test_an_abandoned_program_is_answered_or_left_out(store):
    program = {"type": "program", "id": "cm_1", "call_id": "p", "code": "1", "fingerprint": "f"}
    store.append("t", [Q, program, NEXT], RESPONSES)
    kinds = types(dict(contexts(store, RESPONSES))[RESPONSES])
    assert ("program" in kinds) == ("program_output" in kinds)


def test_a_program_keeps_its_calls_while_it_can_resume_and_once_it_has_its_output(store):
    program = {"type": "program", "id": "cm_1", "call_id": "p", "code": "1", "fingerprint": "f"}
    made = function_call(1) | {"caller": {"type": "program", "caller_id": "p"}}
    sent = [Q, program, made, result(RESPONSES, "c1", "r")]
    store.append("t", sent, RESPONSES)
    assert items(valid_context(store, RESPONSES)) == sent
    store.append("abandoned", [*sent, NEXT], RESPONSES)
    assert items(store.context("abandoned")) == [Q, NEXT]
    output = {"type": "program_output", "id": "cmo_1", "call_id": "p", "result": "1"}
    store.append("t", [output, NEXT], RESPONSES)
    assert items(valid_context(store, RESPONSES)) == [*sent, output, NEXT]


def test_a_hosted_shells_output_in_a_whole_response_answers_its_call(store):
    call = {"type": "shell_call", "id": "sh_1", "call_id": "a", "action": {"commands": ["ls"]}}
    output = {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "src"}]}
    made = [call, output, output_message(1)]
    store.append("t", [Q, response(RESPONSES, "") | {"output": made}, NEXT], RESPONSES)
    assert items(dict(contexts(store, RESPONSES))[RESPONSES]) == [Q, *made, NEXT]
    assert [call.state for call in store.tool_calls("t")] == ["answered"]


@pytest.mark.parametrize("later", [NEXT, assistant("a")], ids=["question", "reply"])
def test_a_compaction_trigger_is_left_out_once_anything_follows_it(store, later):
    store.append("t", [Q, {"type": "compaction_trigger"}], RESPONSES)
    held = store.context("t")
    store.append("t", later, RESPONSES)
    assert store.context("t", held=held) == valid_context(store, RESPONSES) == {"input": [Q, later]}


def test_reasoning_in_a_response_is_left_out_if_its_message_has_no_id(store):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    whole = response(RESPONSES, "") | {"output": [reasoning, assistant("a")]}
    store.append("t", [Q, whole], RESPONSES)
    assert items(valid_context(store, RESPONSES)) == [Q, assistant("a")]


def test_a_compacted_response_is_stored_and_replayed(store):
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "OPAQUE"}
    kept = {"type": "message", "id": "msg_0", **user([{"type": "input_text", "text": "q"}])}
    compacted = response(RESPONSES, "") | {"object": "response.compaction", "output": [kept, item]}
    store.append("t", [Q, assistant("a"), compacted, NEXT], RESPONSES)
    assert store.events("t")[2].data == compacted
    assert items(dict(contexts(store, RESPONSES))[RESPONSES])[-2:] == [item, NEXT]
    assert shown(store, "t") == [("user", "q"), ("assistant", "a"), ("user", "next")]
    assert [paid.input_tokens for paid in store.usage("t")] == [7]


# Media

PDF, PNG, CSV = (
    base64.b64encode(data).decode()
    for data in (b"%PDF-1.4\n", b"\x89PNG\r\n\x1a\n", b"city,people")
)


def image(format, media_type, data):
    url = f"data:{media_type};base64,{data}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        "anthropic": {
            "type": "image",
            "source": {"type": "base64", "media_type": media_type, "data": data},
        },
    }[format]


def file(format, name, data):
    fields = {"filename": name, "file_data": data}
    return {"type": "file", "file": fields} if format == CHAT else {"type": "input_file", **fields}


@every_typed_format
@pytest.mark.parametrize("in_result", [False, True])
def test_a_pdf_in_an_image_block_is_sent_as_a_document(store, format, in_result):
    block = image(format, "application/pdf", PDF)
    sent = [Q, *calls(format, "a"), result(format, "a", [block])] if in_result else [user([block])]
    store.append("t", sent, format)
    for target, context in contexts(store, format):
        assert PDF in str(context), target
        assert not {"image", "image_url", "input_image"} & set(types(context)), target


@pytest.mark.parametrize("format", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", f"data:text/csv;base64,{CSV}"),
        ("a.md", f"data:text/markdown;base64,{CSV}"),
        ("a.csv", CSV),
        ("a.txt", CSV),
    ],
    ids=["CSV", "Markdown", "bare CSV", "bare text"],
)
def test_a_text_file_reaches_every_format_and_is_never_called_a_pdf(store, format, name, data):
    store.append("t", user([file(format, name, data)]), format)
    for target, context in contexts(store, format):
        assert CSV in str(context) or "city,people" in str(context), target
        assert "application/pdf" not in str(context), target


@every_typed_format
def test_a_placeholder_for_an_images_bytes_is_not_sent(store, format):
    store.append("t", user([image(format, "image/png", "<omitted>")]), format)
    assert all("omitted" not in str(context) for _, context in contexts(store, format))


@every_typed_format
def test_an_image_is_labelled_by_its_bytes(store, format):
    store.append("t", user([image(format, "image/jpeg", PNG)]), format)
    for target, context in contexts(store, format):
        assert PNG in str(context), target
        assert "jpeg" not in str(context), target


@pytest.mark.parametrize("format", [CHAT, RESPONSES])
def test_bare_base64_named_as_a_pdf_is_sent_as_one(store, format):
    store.append("t", user([file(format, "a.pdf", PDF)]), format)
    assert all(PDF in str(context) for _, context in contexts(store, format))


@pytest.mark.parametrize(
    ("format", "flag"),
    [(CHAT, {}), ("anthropic", {"is_error": True}), ("anthropic", {"status": "failed"})],
)
@pytest.mark.parametrize("words", [[], [text("r")]], ids=["alone", "with text"])
def test_an_image_that_its_result_cannot_hold_follows_all_the_results(store, format, flag, words):
    picture = image(format, "image/png", PNG)
    first = result(format, "a", [*words, picture])
    first["content"][0] |= flag
    store.append("t", [Q, *calls(format, "a", "b"), first, result(format, "b", "LAST")], format)
    assert all(str(context).count(PNG) == 1 for _, context in contexts(store, format))
    context = store.context("t", format)
    assert_valid(format, context, strict=True)
    assert picture in items(context)[-1]["content"]
    assert str(context).index("LAST") < str(context).index(PNG)


# Anthropic


def mark(ttl=None):
    return {"cache_control": {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})}


def marks(value):
    return [inner["cache_control"] for inner in objects(value) if "cache_control" in inner]


@pytest.mark.parametrize("short", [None, "5m"])
@pytest.mark.parametrize("place", ["system", "greeting", "earlier turn", "same message", "result"])
def test_a_long_cache_mark_never_follows_a_short_one(store, short, place):
    early, late = text("early", **mark(short)), text("late", **mark("1h"))
    sent = {
        "system": [system([early]), user([late])],
        "greeting": [assistant([late]), system([early]), user("q")],
        "earlier turn": [user([early]), assistant("a"), user([late])],
        "same message": [user([early, late])],
        "result": [user([early]), *calls("anthropic", "a"), result("anthropic", "a", [late])],
    }[place]
    held = None
    for message in sent:
        store.append("t", message, "anthropic")
        held = store.context("t", "anthropic", held=held)
    assert held == valid_context(store, "anthropic")
    assert marks(held) != []
    assert place != "system" or marks(held["system"]) != []


def test_cache_marks_in_a_valid_order_come_back_as_they_are(store):
    sent = [user([text("q", **mark("1h"))]), assistant("a"), user([text("r", **mark())])]
    store.append("t", sent, "anthropic")
    assert items(valid_context(store, "anthropic")) == sent


def test_a_cache_mark_on_the_tools_counts_towards_the_four(store):
    tools = [{"name": "look_up", "input_schema": {"type": "object"}, **mark()}]
    store.configure("t", [text("s", **mark())], tools, "anthropic")
    store.append("t", [user([text(str(n), **mark())]) for n in range(4)], "anthropic")
    context = valid_context(store, "anthropic")
    assert [len(marks(context[key])) for key in ("tools", "system", "messages")] == [1, 1, 2]


@every_format
def test_an_image_in_a_system_prompt_is_sent_only_where_a_prompt_can_have_one(store, format):
    blocks = [{"type": "input_text", "text": "rules"}, image(RESPONSES, "image/png", PNG)]
    store.append("t", [system(blocks), Q], RESPONSES)
    assert "rules" in str(valid_context(store, format))


def test_a_last_reply_is_trimmed_though_media_that_cannot_be_sent_follows_its_text(store):
    blocks = [{"type": "output_text", "text": "a "}, image(RESPONSES, "image/png", PNG)]
    store.append("t", [Q, assistant(blocks)], RESPONSES)
    assert items(valid_context(store, "anthropic")) == [Q, assistant("a")]


@pytest.mark.parametrize("later", [[], [NEXT]])
def test_the_stand_in_result_repeats_its_calls_toolset_name(store, later):
    [reply] = calls("anthropic", "a", "b")
    reply["content"][0]["toolset_name"] = "browser"
    store.append("t", [Q, reply, *later], "anthropic")
    context = dict(contexts(store, "anthropic"))["anthropic"]
    results = [inner for inner in objects(context) if inner.get("type") == "tool_result"]
    assert [block.get("toolset_name") for block in results] == ["browser", None]


def test_a_call_is_left_out_with_the_hosted_call_that_made_it(store):
    hosted = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}
    [call] = calls("anthropic", "a")[0]["content"]
    call["caller"] = {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}
    sent = [Q, assistant([text("Running."), hosted, call]), result("anthropic", "a", "r")]
    store.append("t", sent, "anthropic")
    assert items(valid_context(store, "anthropic")) == sent
    store.append("t", NEXT, "anthropic")
    assert items(valid_context(store, "anthropic")) == [Q, assistant([text("Running.")]), NEXT]


def compaction(n):
    return {"type": "compaction", "content": f"Summary {n}", "signature": f"signed {n}"}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("rest", [[], [text("Noted.")]], ids=["alone", "with text"])
def test_the_latest_signed_compaction_block_comes_first_in_place_of_what_it_covers(
    store, count, rest
):
    store.append("t", system("s"), "anthropic")
    for n in range(count):
        store.append("t", [user(f"covered {n}"), assistant("covered")], "anthropic")
        held = store.context("t")
        seq = store.append("t", assistant([compaction(n), *rest]), "anthropic").seq
    store.append("t", NEXT, "anthropic")
    expected = {"system": "s", "messages": [assistant([compaction(count - 1), *rest]), NEXT]}
    assert store.context("t", held=held) == valid_context(store, "anthropic") == expected
    assert ("user", "covered 0") in shown(store, "t")
    assert said(valid_context(store, CHAT)) == shown(store, "t")
    store.retract("t", seq)
    assert f"covered {count - 1}" in str(valid_context(store, "anthropic"))


def test_an_unsigned_compaction_block_after_a_signed_one_takes_its_place(store):
    later = assistant([{"type": "compaction", "content": "Later"}, text("a")])
    store.append("t", [assistant("Welcome"), Q, assistant([compaction(0)]), NEXT], "anthropic")
    assert items(valid_context(store, "anthropic")) == [assistant([compaction(0)]), NEXT]
    store.append("t", [later, NEXT], "anthropic")
    assert items(valid_context(store, "anthropic")) == [later, NEXT]
    assert items(store.context("t", "anthropic", at_seq=2)) == [assistant("Welcome"), Q]


def test_an_unsigned_compaction_block_stays_where_it_came(store):
    sent = [Q, assistant([{"type": "compaction", "content": "Summary"}, text("a")]), NEXT]
    store.append("t", sent, "anthropic")
    assert items(valid_context(store, "anthropic")) == sent


@pytest.mark.parametrize("hops", [1, 2])
def test_thinking_and_calls_before_the_last_fallback_block_are_left_out(store, hops):
    fallback = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "n"}}
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "s"}
    *declined, call = calls("anthropic", *"xy"[:hops], "a")[0]["content"]
    blocks = [block for made in declined for block in (thought, made, fallback)]
    answer = result("anthropic", "a", "r")
    store.append("t", [Q, assistant([*blocks, call]), answer], "anthropic")
    assert items(store.context("t")) == [Q, assistant([*[fallback] * hops, call]), answer]
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", "r")])
