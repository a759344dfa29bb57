"""What only these two formats require."""

import json

import pytest

import turnlog
from tests.support.checks import assert_story, valid_context
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    items,
    result,
    said,
    shown,
    story,
    system,
    user,
)
from tests.support.wire import assert_valid

both = pytest.mark.parametrize("format", ["gemini", "bedrock"])


def asks(*names):
    return assistant([{"functionCall": {"name": name, "args": {}}} for name in names], "gemini")


def answers(*pairs):
    made = [{"name": name, "response": {"output": output}} for name, output in pairs]
    return user([{"function_response": one} for one in made], "gemini")


def outputs(store, format):
    """What each call returned, in the order of the calls."""
    told = story(valid_context(store, format))
    returned = {entry[1]: entry[2] for entry in told if entry[0] == "result"}
    return [returned[entry[1]] for entry in told if entry[0] == "call"]


def document(name):
    return {"document": {"format": "txt", "name": name, "source": {"bytes": "aGk="}}}


def test_results_without_ids_pair_by_name_and_then_in_order(store):
    sent = [user("q", "gemini"), asks("a", "b", "a"), answers(("b", "2"), ("a", "1"), ("a", "3"))]
    store.append("t", sent, "gemini")
    assert items(valid_context(store, "gemini")) == sent
    for format in set(FORMATS) - {"gemini"}:
        assert outputs(store, format) == ["1", "2", "3"]


def test_calls_without_ids_get_their_results_in_call_order_however_they_are_answered(store):
    store.append("t", [user("q"), asks("a", "a", "a")], "gemini")
    first, _, third = store.open_calls("t")
    store.answer("t", third.call, "3")
    store.answer("t", first.call, "1")
    *_, last = items(valid_context(store, "gemini"))
    assert [part["functionResponse"] for part in last["parts"]] == [
        {"name": "a", "response": response}
        for response in ({"output": "1"}, {"error": UNKNOWN_OUTCOME}, {"output": "3"})
    ]


def test_a_result_without_an_id_gets_that_of_another_model_s_call(store):
    store.append("t", [user("q"), *calls("anthropic", "x", "y")], "anthropic")
    store.append("t", answers(("look_up", "1"), ("look_up", "2")), "gemini")
    assert_valid("gemini", store.context("t", "gemini"), strict=True)
    assert outputs(store, "gemini") == outputs(store, "anthropic") == ["1", "2"]


@both
def test_results_appended_one_by_one_become_one_message(store, format):
    returned = [result(format, id, id) for id in "ba"]
    store.append("t", [user("q"), *calls(format, "a", "b"), *returned], format)
    assert len(items(valid_context(store, format))) == 3
    assert outputs(store, format) == ["a", "b"]


def test_a_renamed_call_keeps_its_signature(store):
    call = {"function_call": {"name": "a b", "args": {}}, "thought_signature": "c2VhbA=="}
    store.append("t", [user("q"), assistant([call], "gemini"), answers(("a b", "r"))], "gemini")
    context = store.context("t", "gemini")
    assert_valid("gemini", context, strict=True)
    assert context["contents"][1]["parts"] == [
        {"thought_signature": "c2VhbA==", "functionCall": {"name": "a_b", "args": {}}}
    ]


def test_a_blocked_reply_is_kept_in_the_log_and_says_nothing(store):
    blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
    store.append("t", [user("q"), blocked, user("r")], "gemini")
    assert store.events("t")[1].data == blocked
    assert_story(store, [("user", "q"), ("user", "r")])


@both
def test_a_translated_context_is_strictly_valid_whatever_stands_side_by_side(store, format):
    turns = [user("q"), assistant(" "), user("r"), system("In French."), user("s")]
    store.append("t", [assistant("Hello."), *turns, assistant("a"), *calls("openai_chat", "a.b")])
    store.append("t", user("next"))
    context = store.context("t", format)
    assert_valid(format, context, strict=True)
    spoken = ["(no text)", "Hello.", "q", "r", "In French.", "s", "a", "next"]
    assert [text for _, text in said(context)] == spoken


def test_each_document_gets_a_name_of_its_own_that_never_changes(store):
    file = {"filename": "my.report.txt", "file_data": "data:text/plain;base64,aGk="}
    first = user([{"text": "q"}, document("notes")])
    store.append(
        "t", [first, assistant("a"), user([document("notes"), document("a.b")])], "bedrock"
    )
    before = items(valid_context(store, "bedrock"))
    store.append("t", [assistant("b"), user([{"type": "file", "file": file}] * 2)])
    after = items(valid_context(store, "bedrock"))
    assert (after[0], after[:3]) == (first, before)
    assert json.dumps(after).count('"document"') == 5


@pytest.mark.parametrize("name", ["a", "b"])
def test_any_of_a_results_documents_may_have_the_name_of_another(store, name):
    found = result("bedrock", "c", [document("a"), document("b")])
    asked = user([{"text": "q"}, document(name)])
    store.append("t", [asked, *calls("bedrock", "c"), found, assistant("a"), asked], "bedrock")
    assert json.dumps(valid_context(store, "bedrock")).count('"document"') == 4


def test_a_cache_point_goes_with_the_reasoning_that_it_followed(store):
    thought = {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "seal"}}}
    reply = assistant([thought, {"cachePoint": {"type": "default"}}, {"text": "a"}])
    store.append("t", [user("q"), reply], "bedrock")
    assert items(valid_context(store, "bedrock"))[1] == assistant([thought, {"text": "a"}])


def test_records_in_a_bedrock_result_are_sent_as_their_json_text(store):
    records = [{"text": "hit", "score": 1}]
    store.append(
        "t", [user("q"), *calls("bedrock", "a"), result("bedrock", "a", records)], "bedrock"
    )
    assert all(json.loads(outputs(store, format)[0]) == records for format in FORMATS)


@pytest.mark.parametrize(
    ("format", "message", "field"),
    [
        ("gemini", {"role": "assistant", "parts": [{"text": "a"}]}, "role"),
        ("gemini", user([{"text": "q", "inlineData": {}}], "gemini"), "one kind"),
        ("gemini", user([{"inlineData": {"data": "aGk="}}], "gemini"), "mimeType"),
        ("gemini", assistant([{"text": "a", "thoughtSignature": "b'\\x00'"}], "gemini"), "base64"),
        ("gemini", calls("anthropic", "a")[0], "pass format 'anthropic'"),
        ("bedrock", user([{"text": "q", "image": {}}]), "one key"),
        ("bedrock", user([{"image": {"format": "png", "source": {"url": "x"}}}]), "source"),
        ("gemini", calls("gemini", "a", name=7)[0], "name"),
        ("bedrock", calls("bedrock", "a", name=7)[0], "name"),
        ("bedrock", {"output": {"message": []}}, "role"),
        ("bedrock", calls("gemini", "a")[0], "pass format 'gemini'"),
        ("anthropic", calls("bedrock", "a")[0], "pass format 'bedrock'"),
    ],
)
def test_a_message_in_no_known_shape_is_refused_by_its_field(store, format, message, field):
    with pytest.raises(turnlog.InvalidInput, match=field):
        store.append("t", message, format)
    assert shown(store, "t") == []


@pytest.mark.parametrize("format", ["anthropic", "gemini", "bedrock"])
def test_a_held_context_keeps_the_message_that_stands_before_its_first_reply(store, format):
    store.append("t", [user("q"), assistant("a")])
    store.retract("t", 1)
    held = store.context("t", format)
    store.append("t", user("r"))
    assert store.context("t", format, held=held) == store.context("t", format)


@both
def test_a_call_after_an_unfinished_stream_is_of_one_message_with_it(store, format):
    store.append("t", user("q"))
    store.delta("t", "Let me")
    store.append("t", [*calls(format, "a"), result(format, "a", "found")], format)
    assert_valid(format, store.context("t", format), strict=True)
    assert len(items(store.context("t", format))) == 3


def test_results_join_the_next_question_though_their_step_ends_in_a_retracted_reply(store):
    store.append("t", [user("q"), *calls("openai_chat", "a"), assistant("hidden"), user("r")])
    store.retract("t", 3)
    assert_valid("bedrock", store.context("t", "bedrock"), strict=True)


def test_an_instruction_joins_the_question_once_the_stream_between_them_is_completed(store):
    store.append("t", user("q"))
    store.delta("t", "Bon")
    store.append("t", system("In French."))
    held = store.context("t", "bedrock")
    store.append("t", assistant("Bonjour."))
    assert store.context("t", "bedrock", held=held) == store.context("t", "bedrock")


@both
def test_a_held_context_joins_a_stream_and_a_hidden_call_as_a_cold_one_does(store, format):
    store.append("t", user("q"))
    store.delta("t", "partial")
    held = store.context("t", format)
    store.append("t", calls(format, "a"), format, meta={"audience": "model"})
    held = store.context("t", format, held=held)
    store.append("t", result(format, "a", "found"), format)
    assert store.context("t", format, held=held) == store.context("t", format)
