"""A reply says how it finished."""

import json
from typing import get_args

import botocore.session
import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from openai.types.chat.chat_completion import Choice
from openai.types.responses.response import IncompleteDetails

import turnlog
from tests.support.checks import NOTICE, assert_story, every_format, held, valid_context
from tests.support.finishes import stopped
from tests.support.talk import FORMATS, assistant, calls, items, result, shown, story, user

LIMIT = {
    "openai_chat": "length",
    "openai_responses": "max_output_tokens",
    "anthropic": "max_tokens",
    "gemini": "MAX_TOKENS",
    "bedrock": "max_tokens",
}
FILTER = {
    "openai_chat": "content_filter",
    "openai_responses": "content_filter",
    "anthropic": "refusal",
    "gemini": "SAFETY",
    "bedrock": "content_filtered",
}
END = {"openai_chat": "stop", "openai_responses": "completed", "gemini": "STOP"}
WHOLE = {"stop", "tool_calls", "function_call", "completed", "STOP", "end_turn", "tool_use"}
WHOLE |= {"stop_sequence", "pause_turn", "compaction", "server_timeout", "steered"}
CUT_OFF = "This tool call has not run, because the reply that made it was cut off at a limit on its length."  # noqa: E501
INSERT = "INSERT INTO turnlog.trace_events (task_id, event_type, format, data) VALUES "


def reasons_of(format):
    """Every stop reason in the installed SDK's types."""
    if format == "openai_chat":
        return get_args(Choice.model_fields["finish_reason"].annotation)
    if format == "openai_responses":
        reasons = get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0])
        return (*reasons, "completed", "failed", "cancelled", "in_progress")
    if format == "bedrock":
        service = botocore.session.get_session().get_service_model("bedrock-runtime")
        return service.shape_for("StopReason").enum
    return get_args(BetaStopReason) if format == "anthropic" else [r.value for r in FinishReason]


def insert(db, *messages, format):
    rows = ", ".join(["('t', 'message', %s, %s)"] * len(messages))
    db.execute(INSERT + rows, [value for m in messages for value in (format, json.dumps(m))])


def ending(store, task="t"):
    return store.messages(task)[0].turn_ending


@pytest.fixture
def claim(store):
    store.submit("t", user("Go"), "q")
    return store.claim("w")


@every_format
def test_only_a_whole_reply_has_its_calls_handed_out(store, format):
    reasons = reasons_of(format)
    assert len(reasons) > 4
    for reason in reasons:
        store.append(reason, [user("Go"), stopped(format, reason, call="a")], format)
        assert len(store.open_calls(reason)) == (reason in WHOLE), reason
        assert store.context(reason, format).awaits_reply


@every_format
def test_the_model_is_told_why_a_call_has_not_run_and_tries_again(store, db, format):
    insert(db, user("Go"), stopped(format, LIMIT[format], "Wait.", "a"), format=format)
    told = [("user", "Go"), ("assistant", "Wait."), ("call", "a"), ("result", "a", CUT_OFF)]
    assert_story(store, told)
    before = {f: store.context("t", f) for f in FORMATS}
    assert all(context.awaits_reply for context in before.values())

    again = store.append("t", calls(format, "b"), format)
    store.answer("t", store.open_calls("t")[0].call, "42")
    store.append("t", assistant("Done"))
    assert_story(store, [*told, ("call", "b"), ("result", "b", "42"), ("assistant", "Done")])
    for f, context in before.items():
        assert items(store.context("t", f))[: len(items(context))] == items(context)
        assert items(store.context("t", f, at_seq=2)) == items(context)
        assert not store.context("t", f).awaits_reply
    assert story(store.seen("t", again.seq)) == told
    assert [(c.state, c.result_seq) for c in store.tool_calls("t")] == [
        ("error", None),
        ("answered", 4),
    ]


def test_nothing_can_make_a_void_call_run(store, claim):
    store.append("t", stopped("anthropic", "refusal", call="a"), "anthropic", attempt=claim.attempt)
    (void,) = store.tool_calls("t")
    for move in (
        lambda: store.request_approval(*held(claim), [void.call]),
        lambda: store.dispatch(*held(claim), void.call),
        lambda: store.spawn("t", void.call, "child", user("Help")),
    ):
        with pytest.raises(turnlog.WrongState, match="must not run"):
            move()
    store.submit("t", user("Stop"), "next", if_busy="steer")
    assert store.advance(*held(claim)).turn_id == "next"


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
def test_arguments_that_were_cut_off_are_sent_as_json(store, format):
    cut = stopped(format, LIMIT[format], call="a", arguments='{"q": "1')
    store.append("t", [user("Go"), cut], format)
    for wanted in FORMATS:
        valid_context(store, wanted)
    (call,) = items(store.context("t", "openai_chat"))[1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"input": '{"q": "1'}


@every_format
def test_a_void_call_that_was_run_anyway_keeps_its_result(store, format):
    store.append("t", [user("Go"), stopped(format, LIMIT[format], call="a")], format)
    store.append("t", result(format, "a", "42"), format)
    assert_story(store, [("user", "Go"), ("call", "a"), ("result", "a", "42")])
    assert [call.state for call in store.tool_calls("t")] == ["answered"]


def test_an_incomplete_item_is_void_by_itself(store):
    (item,) = calls("openai_responses", "a")
    store.append("t", [user("Go"), item | {"status": "incomplete"}], "openai_responses")
    whole = stopped("openai_responses", "completed") | {"output": [item | {"status": "incomplete"}]}
    store.append("u", [user("Go"), whole], "openai_responses")
    assert store.open_calls("t") == store.open_calls("u") == []


FRAMEWORKS = {
    "langchain": {
        "type": "ai",
        "content": "",
        "tool_calls": [{"id": "a", "name": "look_up", "args": {}}],
        "response_metadata": {"stop_reason": "max_tokens"},
    },
    "pydantic_ai": {
        "kind": "response",
        "parts": [{"part_kind": "tool-call", "tool_name": "look_up", "tool_call_id": "a"}],
        "finish_reason": "length",
    },
}


@pytest.mark.parametrize("format", FRAMEWORKS)
def test_a_framework_may_have_run_its_void_call(store, format):
    store.append("t", user("Go"))
    store.append("t", FRAMEWORKS[format], format)
    assert store.open_calls("t") == []
    assert "it may have run" in story(valid_context(store, "anthropic"))[-1][2]
    store.append("t", result("openai_chat", "a", "42"))
    assert_story(store, [("user", "Go"), ("call", "a"), ("result", "a", "42")])


def test_chunks_that_end_with_no_stop_reason_are_cut_off(store):
    call = stopped("gemini", None, call="a")
    start = {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": "a", "name": "look_up"}}}
    streams = [
        ("gemini", [stopped("gemini", None, "Wait."), call]),
        ("gemini", [call]),
        ("bedrock", [{"messageStart": {"role": "assistant"}}, {"contentBlockStart": start}]),
        ("anthropic", stopped("anthropic", None, call="a")),
        ("openai_chat", stopped("openai_chat", None, call="a")),
    ]
    for task, (format, stream) in zip("abcde", streams, strict=True):
        store.append(task, user("Go"))
        store.append(task, stream, format)
        assert store.open_calls(task) == []
        assert story(valid_context(store, format, task))[-1][2].endswith(
            "broke off before its end."
        )


@every_format
def test_text_stands_and_says_how_it_finished(store, format):
    reasons = [LIMIT[format], FILTER[format], END.get(format, "end_turn")]
    for reason in reasons:
        store.append("t", user("Go"))
        store.append_event("t", "delta", {"text": "So"})
        store.append("t", stopped(format, reason, "So far"), format)
        assert not store.context("t", format).awaits_reply
    replies = [("So far", "length"), ("So far", "refusal"), ("So far", None)]
    assert [(m.content, m.finish) for m in store.messages("t")[1::2]] == replies
    assert store.changes("t").redraw == store.messages("t")


def test_a_refusal_in_words_is_marked(store):
    chat = stopped("openai_chat", "stop")
    chat["choices"][0]["message"]["refusal"] = "No."
    item = {"type": "message", "role": "assistant", "id": "msg_1", "status": "completed"}
    item["content"] = [{"type": "refusal", "refusal": "No."}]
    store.append("t", [user("Go"), chat])
    whole = stopped("openai_responses", "completed") | {"output": [item]}
    store.append("t", [user("Go"), whole], "openai_responses")
    assert [(m.content, m.finish) for m in store.messages("t")[1::2]] == [("No.", "refusal")] * 2


@pytest.mark.parametrize("reason", ["pause_turn", "compaction"])
def test_a_paused_reply_awaits_the_next(store, reason):
    store.append("t", [user("Go"), stopped("anthropic", reason, "Searching.")], "anthropic")
    assert all(valid_context(store, format).awaits_reply for format in FORMATS)
    store.append("t", stopped("anthropic", "end_turn", "Found."), "anthropic")
    assert not any(valid_context(store, format).awaits_reply for format in FORMATS)
    assert store.context("t", "anthropic", at_seq=2).awaits_reply


@every_format
def test_a_response_with_no_answer_fails_its_turn(store, db, format):
    cases = {
        END.get(format, "end_turn"): "empty",
        LIMIT[format]: "length",
        FILTER[format]: "refusal",
    }
    for reason, kind in cases.items():
        insert(db, user("Go"), format=format)
        insert(db, stopped(format, reason), format=format)
        for wanted in FORMATS:
            told = story(valid_context(store, wanted))[-1][1]
            assert f"Previous execution failed: step=model; reason={kind}" in told
    assert shown(store, "t") == [("user", "Go"), ("assistant", NOTICE)] * 3
    assert [usage.input_tokens for usage in store.usage("t")] == [7] * 3


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ({"prompt_feedback": {"block_reason": "SAFETY"}}, "refusal (SAFETY)"),
        ({"candidates": [{"finish_reason": "MAX_TOKENS"}]}, "length (MAX_TOKENS)"),
        (
            stopped("gemini", "MALFORMED_FUNCTION_CALL", "Let me look."),
            "malformed (MALFORMED_FUNCTION_CALL)",
        ),
    ],
)
def test_the_writer_of_such_a_response_may_still_end_its_turn(store, claim, reply, reason):
    receipt = store.append("t", reply, "gemini", event_id="r", attempt=claim.attempt)
    assert store.append("t", reply, "gemini", event_id="r", attempt=claim.attempt) == receipt
    assert store.complete(*held(claim)) == store.fail(*held(claim), reason="mine")
    assert (ending(store), store.queue()) == ("failed", [])
    assert story(store.context("t", "gemini"))[-1][1].endswith(f"reason={reason}")


def test_a_conversation_that_goes_on_after_no_answer_loads(store, db):
    empty, said = stopped("anthropic", "end_turn"), [("user", "Go"), ("assistant", "Done")]
    insert(db, user("Go"), empty, assistant("Done"), format="anthropic")
    store.append("batch", [user("Go"), empty, assistant("Done")], "anthropic")
    seq = store.append("import", [user("Go"), empty], "anthropic", expected_seq=0).seq
    store.append("import", assistant("Done"), expected_seq=seq)
    store.append("request", [user("Go"), {"role": "assistant", "content": []}], "anthropic")
    store.append("request", assistant("Done"))
    store.append("answered", [user("Go"), assistant("Done"), empty], "anthropic")
    for task in ("t", "batch", "import", "request", "answered"):
        assert (shown(store, task), ending(store, task)) == (said, None)


def test_forks_rebuilds_and_redactions_keep_each_finish(store, admin):
    store.append("t", [user("Go"), stopped("bedrock", "max_tokens", "Wait.", "a")], "bedrock")
    empty = store.append("t", stopped("bedrock", "content_filtered"), "bedrock")
    told, seen = story(store.context("t")), [(m.content, m.finish) for m in store.messages("t")]
    assert seen == [("Go", None), ("Wait.", "length"), (NOTICE, None)]
    store.fork("t", "copy")
    admin.rebuild("t")
    admin.prune("t")
    for task in ("t", "copy"):
        assert story(store.context(task)) == told
        assert [(m.content, m.finish) for m in store.messages(task)] == seen
        assert store.open_calls(task) == []
    admin.redact("t", empty.seq)
    admin.redact("t", 2)
    assert shown(store, "t") == [("user", "Go"), ("assistant", NOTICE)]
    assert admin.verify() == []


def ai_sdk_step(raw):
    call = {"type": "tool-call", "toolCallId": "a", "toolName": "refund", "input": {}}
    response = {"messages": [{"role": "assistant", "content": [call]}]}
    return {"finishReason": "other", "rawFinishReason": raw, "response": response}


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        *(
            ("openai_chat", stopped("openai_chat", reason, call="a"))
            for reason in ("abort", "insufficient_system_resource", "MAX_TOKENS", "refusal")
        ),
        ("ai_sdk", ai_sdk_step("model_context_window_exceeded")),
        ("openai_responses", calls("openai_responses", "a")[0] | {"status": "in_progress"}),
    ],
)
def test_a_call_is_void_whichever_host_s_word_says_that_it_broke_off(store, format, reply):
    store.append("t", user("Refund half"))
    store.append("t", reply, format)
    assert (store.open_calls("t"), [call.state for call in store.tool_calls("t")]) == (
        [],
        ["error"],
    )
