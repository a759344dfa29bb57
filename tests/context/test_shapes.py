"""What tools, bridges and other SDKs produce is understood or refused, and never lost."""

import json
import re

import pytest

from tests.support.checks import assert_story, every_typed_format, valid_context
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    items,
    response,
    result,
    shown,
    story,
    user,
)
from turnlog import InvalidInput

CHAT = "openai_chat"
HELLO = {"type": "text", "text": "Hello"}
RECORDS = {
    "unknown type": [{"type": "dir", "name": "src"}],
    "file": [{"type": "file", "name": "a.py", "size": 3}],
    "text": [{"type": "text", "name": "notes", "lines": 3}],
    "image": [{"type": "image", "name": "cat.png", "width": 3}],
    "mixed": [{"type": "text", "text": "one"}, {"type": "dir", "name": "src"}],
    "no type": [{"name": "src"}],
    "numeric type": [{"type": 3, "name": "src"}],
    "scalars": [1, "two", None],
    "one record": {"type": "dir", "name": "src"},
}


def result_text(store, target):
    [text] = [entry[2] for entry in story(valid_context(store, target)) if entry[0] == "result"]
    return text


def refusal(store, message, format):
    """The error's text, or None once the message is stored."""
    try:
        store.append("t", message, format)
    except InvalidInput as error:
        return str(error)
    return None


@every_typed_format
@pytest.mark.parametrize("records", RECORDS.values(), ids=RECORDS)
def test_records_that_a_tool_returns_are_sent_as_their_json_text(store, format, records):
    store.append("t", [user("q"), *calls(format, "a"), result(format, "a", records)], format)
    for target in FORMATS:
        assert json.loads(result_text(store, target)) == records, target


@pytest.mark.parametrize("beside", [[], [HELLO]], ids=["alone", "beside text"])
def test_a_search_result_inside_a_result_is_translated_as_its_text(store, beside):
    passages = [{"type": "text", "text": text} for text in ("First passage.", "Second passage.")]
    found = {"type": "search_result", "source": "wiki", "title": "Page", "content": passages}
    sent = [user("q"), *calls("anthropic", "a"), result("anthropic", "a", [*beside, found])]
    store.append("t", sent, "anthropic")
    assert items(valid_context(store, "anthropic")) == sent
    for target in set(FORMATS) - {"anthropic"}:
        assert all(block["text"] in result_text(store, target) for block in beside + passages)


@every_typed_format
@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    ("field", "value"), [("text", "Hello"), ("message", "Hello"), ("parts", [HELLO])]
)
def test_text_under_another_key_is_in_both_views_or_refused(store, format, role, field, value):
    store.append("t", user("q"), format)
    if error := refusal(store, {"role": role, field: value}, format):
        assert field in error or "content" in error
    else:
        assert shown(store, "t")[1:] == [(role, "Hello")]
        assert_story(store, [("user", "q"), (role, "Hello")])


@every_typed_format
def test_the_ai_sdks_tool_call_part_is_a_call_or_refused(store, format):
    part = {"type": "tool-call", "toolCallId": "a", "toolName": "look_up", "input": {}}
    store.append("t", user("q"), format)
    if error := refusal(store, assistant([part]), format):
        assert "tool-call" in error
    else:
        assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", UNKNOWN_OUTCOME)])


@every_typed_format
@pytest.mark.parametrize("role", ["tool", "assistant"])
def test_the_ai_sdks_tool_result_part_is_a_result_or_refused(store, format, role):
    output = {"type": "text", "value": "found"}
    part = {"type": "tool-result", "toolCallId": "a", "toolName": "look_up", "output": output}
    store.append("t", [user("q"), *calls(format, "a")], format)
    if error := refusal(store, {"role": role, "content": [part]}, format):
        assert re.search("tool|role|openai_chat", error)
    else:
        assert all("found" in result_text(store, target) for target in FORMATS)


@every_typed_format
def test_ollamas_images_are_in_both_views_or_refused(store, format):
    png = "iVBORw0KGgoAAAANSUhEUg=="
    if error := refusal(store, user("What is this?") | {"images": [png]}, format):
        assert "images" in error
    else:
        assert len(store.messages("t")[0].attachments or []) == 1
        assert all(png in str(valid_context(store, target)) for target in FORMATS)


@every_typed_format
@pytest.mark.parametrize("name", ["", None])
@pytest.mark.parametrize("id", ["b", "", None])
def test_a_nameless_call_is_left_out_and_the_rest_of_its_reply_stays(store, format, name, id):
    reply = calls(format, "a", text="Looking.")
    [nameless] = calls(format, id, name=name, arguments="{}")
    if format == "openai_responses":
        reply.append(nameless)
    else:
        key = "tool_calls" if format == CHAT else "content"
        reply[0][key] += nameless[key]
    store.append("t", [user("q"), *reply, result(format, "a", "r")], format)
    assert_story(
        store, [("user", "q"), ("assistant", "Looking."), ("call", "a"), ("result", "a", "r")]
    )
    assert [call.name for call in store.tool_calls("t")] == ["look_up"]


THOUGHTS = {
    "Mistral": {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]},
    "LangChain": {"type": "thinking", "thinking": "Hmm.", "signature": "OPAQUE"},
}


@pytest.mark.parametrize("thought", THOUGHTS.values(), ids=THOUGHTS)
@pytest.mark.parametrize("calling", [False, True])
def test_thinking_inside_chat_content_is_stored_as_chat_and_comes_back(store, thought, calling):
    reply = [assistant([thought, HELLO])]
    if calling:
        reply = [*calls(CHAT, "a", text=[thought, HELLO]), result(CHAT, "a", "r")]
    sent = [user("q"), *reply, user("next")]
    store.append("t", sent, CHAT)
    assert items(valid_context(store, CHAT)) == sent
    assert shown(store, "t") == [("user", "q"), ("assistant", "Hello"), ("user", "next")]
    assert [entry.content for entry in store.reasoning("t")] == ["Hmm."]
    for target in set(FORMATS) - {CHAT}:
        assert "Hmm." not in str(valid_context(store, target))


TOOL_USE = calls("anthropic", "b")[0]["content"][0]
HYBRIDS = {
    "thinking and tool_calls": calls(CHAT, "a", text=[THOUGHTS["LangChain"], HELLO])[0],
    "redacted thinking and tool_calls": calls(
        CHAT, "a", text=[{"type": "redacted_thinking", "data": "x"}]
    )[0],
    "tool_use and tool_calls": calls(CHAT, "a", text=[TOOL_USE])[0],
    "output_text and tool_calls": calls(CHAT, "a", text=[{"type": "output_text", "text": "a"}])[0],
    "tool_result in a tool message": result(CHAT, "a", result("anthropic", "a", "r")["content"]),
    "two kinds of image": user(
        [
            {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
            {"type": "image", "source": {"type": "url", "url": "https://example.com/b.png"}},
        ]
    ),
}


@every_typed_format
@pytest.mark.parametrize("message", HYBRIDS.values(), ids=HYBRIDS)
def test_following_an_errors_advice_on_the_format_never_leads_in_a_circle(store, format, message):
    store.append("t", user("q"))
    tried = [format]
    while error := refusal(store, message, tried[-1]):
        advised = [other for other in FORMATS if other in error and other != tried[-1]]
        if len(advised) != 1:
            break
        assert advised[0] not in tried, error
        tried += advised


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm.", "signature": "s"}]},
        {
            "reasoning_details": [
                {"type": "reasoning.summary", "summary": "Hmm."},
                {"type": "reasoning.encrypted", "data": "OPAQUE"},
            ]
        },
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}], "reasoning": "Hmm."},
    ],
    ids=["text", "summary", "given twice"],
)
@pytest.mark.parametrize("whole", [False, True], ids=["message", "response"])
def test_openrouters_reasoning_details_are_shown_once(store, fields, whole):
    reply = response(CHAT, "a")
    reply["choices"][0]["message"] |= fields
    store.append("t", [user("q"), reply if whole else reply["choices"][0]["message"]], CHAT)
    assert [entry.content for entry in store.reasoning("t")] == ["Hmm."]


@pytest.mark.parametrize(("status", "state"), [("failed", "error"), ("completed", "answered")])
@pytest.mark.parametrize("kind", ["anthropic", "function", "patch"])
def test_a_result_with_the_status_failed_is_an_error(store, kind, status, state):
    format = "anthropic" if kind == "anthropic" else "openai_responses"
    [call], answer = calls(format, "a"), result(format, "a", "r")
    if kind == "patch":
        call = {"type": "apply_patch_call", "call_id": "a", "status": "completed", "operation": {}}
        answer["type"] = "apply_patch_call_output"
    (answer["content"][0] if kind == "anthropic" else answer)["status"] = status
    store.append("t", [user("q"), call, answer], format)
    assert [call.state for call in store.tool_calls("t")] == [state]


@every_typed_format
def test_a_refusal_names_the_message_and_the_field_and_quotes_nothing(store, format):
    batch = [user("q"), assistant("a"), user("SECRET") | {"images": ["SECRET"]}]
    error = refusal(store, batch, format)
    assert "index 2" in error
    assert '"images"' in error
    assert "SECRET" not in error
    assert store.events("t") == []


@every_typed_format
def test_an_unknown_block_with_words_is_refused_and_its_type_quoted_only_if_it_is_one(
    store, format
):
    error = refusal(store, user([{"type": "my SECRET", "text": "SECRET"}]), format)
    assert '"type"' in error
    assert "SECRET" not in error


@every_typed_format
def test_records_that_look_like_text_blocks_keep_their_other_fields(store, format):
    records = [{"type": "text", "text": "one", "page": 3}]
    store.append("t", [user("q"), *calls(format, "a"), result(format, "a", records)], format)
    assert all(json.loads(result_text(store, target)) == records for target in FORMATS)


def test_a_search_result_in_a_question_is_translated_as_its_text(store):
    found = {"type": "search_result", "source": "wiki", "title": "Page", "content": [HELLO]}
    store.append("t", user([found, {"type": "text", "text": "So?"}]), "anthropic")
    assert shown(store, "t") == [("user", "So?")]
    assert all(
        "Hello" in str(valid_context(store, target)) for target in (CHAT, "openai_responses")
    )


def test_reasoning_details_change_no_alias(store):
    [reply] = calls(CHAT, "not.valid")
    store.append("t", [user("q"), reply], CHAT)
    store.append("u", [user("q"), reply | {"reasoning_details": [{"text": "Hmm."}]}], CHAT)
    assert store.context("t", "anthropic") == store.context("u", "anthropic")


@pytest.mark.parametrize(
    "fields", [{"role": " user "}, {"role": "assis tant"}, {"ro le": "user"}], ids=str
)
def test_a_role_with_a_space_in_it_is_refused(store, fields):
    assert '"role" must be' in refusal(store, fields | {"content": "Hello"}, CHAT)
