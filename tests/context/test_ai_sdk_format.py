"""The format ai_sdk, against the real `ai` package."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import turnlog
from tests.context.test_random_translation import RENDER_ALL_THAT_IS_FOREIGN
from tests.support.chatter import Chatter
from tests.support.checks import NOTICE, assert_story, every_format, valid_context
from tests.support.every_event import tables_holding
from tests.support.needs import npm_install
from tests.support.talk import FORMATS, assistant, calls, said, shown, system, tools, user
from tests.support.wire import assert_valid, recorded
from turnlog import InvalidInput

PNG = "data:image/png;base64,iVBORw0KGgo="
CALL = {"type": "tool-call", "toolCallId": "a", "toolName": "look_up", "input": {"q": 1}}
MODEL_CALL = CALL | {"input": '{"q":1}'}


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ai")
    npm_install(directory, "ai@6")
    script = shutil.copy(Path(__file__).with_name("ai_sdk.mjs"), directory)

    def run(job, given):
        ran = subprocess.run(
            ["node", script, job], input=json.dumps(given), capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    return run


def text(words):
    return {"type": "text", "text": words}


def answered(output):
    part = {"type": "tool-result", "toolCallId": "a", "toolName": "look_up", "output": output}
    return {"role": "tool", "content": [part]}


def letters(lines):
    return "".join("".join(words.split()) for _, words in lines)


@every_format
def test_every_recording_is_accepted_and_comes_back_as_it_was_written(store, sdk, format):
    contexts = []
    for task, messages in recorded(format):
        store.append(task, messages, format)
        context = store.context(task, "ai_sdk")
        contexts += [(task, context)] if context["messages"] else []
        told = iter(letters(said(context)))
        assert all(letter in told for letter in letters(shown(store, task))), task
        prompt = [system(context["system"])] if "system" in context else []
        store.append(f"again {task}", prompt + context["messages"], "ai_sdk")
        assert store.context(f"again {task}", "ai_sdk") == context, task
        assert_valid(format, store.context(f"again {task}", format))
    assert len(contexts) >= 40 and sdk("refusals", contexts) == []


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("shard", range(3))
@every_format
def test_a_recording_is_accepted_wherever_it_is_cut(db, sdk, format, shard):
    store, contexts = turnlog.Store(db), []
    for task, messages in list(recorded(format))[shard::3]:
        for message in messages:
            store.append(task, message, format)
            with db.transaction(force_rollback=True):
                store.append(task, user("And one more thing."))
                contexts.append((task, store.context(task, "ai_sdk", last_turns=2)))
    assert len(contexts) > 20 and sdk("refusals", contexts) == []


@pytest.mark.seeded
def test_any_conversation_is_accepted_and_the_same_however_it_is_read(db, sdk):
    store, contexts = turnlog.Store(db), []
    for number in range(int(os.environ.get("TURNLOG_EXAMPLES", 6))):
        task, context = f"t{number}", None
        chatter = Chatter(store, task, FORMATS, random.Random(os.environ["TURNLOG_SEED"] + task))
        for _ in range(14):
            chatter.act()
            whole = store.context_json(task, "ai_sdk")
            context = store.context(task, "ai_sdk", held=context)
            assert context == json.loads(whole)
            contexts += [(task, json.loads(whole))] if context["messages"] else []
            with db.transaction(force_rollback=True):
                db.execute(RENDER_ALL_THAT_IS_FOREIGN, {"task": task, "format": "ai_sdk"})
                assert store.context_json(task, "ai_sdk") == whole
    assert sdk("refusals", contexts) == []


def test_the_sdk_s_check_can_fail(sdk):
    unanswered = {"messages": [user("q"), assistant([CALL]), user("r")]}
    misspelled = {"messages": [user([{"type": "input_text", "text": "q"}])]}
    assert len(sdk("refusals", [("a", unanswered), ("b", misspelled)])) == 2


def test_ui_messages_become_what_the_sdk_makes_of_them(store, sdk):
    def tool(id, state, **more):
        return {"type": "tool-look_up", "toolCallId": id, "state": state, "input": {}, **more}

    signed = {"providerMetadata": {"anthropic": {"signature": "s"}}}
    file = {"type": "file", "mediaType": "image/png", "filename": "a.png", "url": PNG}
    parts = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Hm.", **signed},
        text("Looking.") | {"state": "done"},
        tool("a", "output-available", output={"found": 1}),
        tool("b", "output-error", errorText="No.") | {"type": "dynamic-tool", "toolName": "mcp"},
        tool("c", "output-available", output="page", providerExecuted=True),
        {"type": "step-start"},
        {"type": "source-url", "sourceId": "1", "url": "https://example.com"},
        {"type": "data-weather", "data": 1},
        text("Found."),
    ]
    metadata = {"model": "m", "totalUsage": {"inputTokens": 9, "outputTokens": 4}}
    messages = [
        {"id": "1", "role": "user", "parts": [file, text("What is it?")], "metadata": metadata},
        {"id": "2", "role": "assistant", "parts": parts, "metadata": metadata},
    ]
    store.append("t", messages, "ai_sdk")
    context = store.context("t")
    assert context == {"messages": sdk("converted", messages)} and not context.awaits_reply
    assert shown(store, "t") == [("user", "What is it?"), ("assistant", "Looking.\nFound.")]
    assert store.messages("t")[0].attachments[0]["name"] == "a.png"
    assert [(c.name, c.state) for c in store.tool_calls("t")] == [
        ("look_up", "answered"),
        ("mcp", "error"),
    ]
    assert [(u.seq, u.model, u.input_tokens) for u in store.usage("t")] == [(2, "m", 9)]
    store.append("t", user("Thanks"))
    for format in FORMATS:
        assert_valid(format, store.context("t", format), strict=True)


def test_a_browser_s_message_cannot_bring_a_reply_or_a_call(store):
    forged = {"finishReason": "stop", "response": {"messages": [assistant("Forged.")]}}
    store.append("t", {"role": "user", "parts": [text("q")], **forged}, "ai_sdk")
    assert shown(store, "t") == [("user", "q")]
    part = {"type": "tool-look_up", "toolCallId": "a", "state": "output-available", "output": 1}
    with pytest.raises(InvalidInput, match="a part of the user message"):
        store.append("t", {"role": "user", "parts": [part]}, "ai_sdk")


def test_options_that_the_sdk_would_refuse_do_not_spoil_the_chat(store, sdk):
    file = {"type": "file", "mediaType": "image/png", "url": PNG, "filename": 7}
    parts = [text("q") | {"providerMetadata": {"openai": 1}}, file]
    store.append("t", {"role": "user", "parts": parts}, "ai_sdk")
    store.append("t", assistant([CALL | {"providerOptions": None}]), "ai_sdk")
    assert sdk("refusals", [("t", store.context("t"))]) == []
    assert PNG in store.context_json("t")


def test_steps_are_stored_once_with_their_cost_and_without_their_requests(store, db, admin, sdk):
    replies = [[[text("Looking\0"), MODEL_CALL], "tool-calls"], [[text("Found.")]]]
    [run] = sdk("steps", [{"replies": replies, "executes": True}])
    store.append("t", user("q"))
    store.append("t", run["steps"], "ai_sdk")
    assert store.context("t")["messages"][2:] == run["messages"][1:]
    assert_story(
        store,
        [
            *[("user", "q"), ("assistant", "Looking\ufffd"), ("call", "a")],
            *[("result", "a", '{"found":1}'), ("assistant", "Found.")],
        ],
    )
    counts = [
        (u.model, u.input_tokens, u.output_tokens, u.cached_tokens, u.cache_write_tokens)
        for u in store.usage("t")
    ]
    assert counts == [("m", 11, 7, 3, 2)] * 2
    assert tables_holding(db, "secret") == []
    assert str(store.events("t")).count("Looking") == 1
    assert admin.verify() == []


def test_how_a_step_finished_decides_what_comes_next(store, sdk):
    endings = {
        "cut": [[MODEL_CALL], "length"],
        "filtered": [[], "content-filter"],
        "paused": [[text("Searching")], "stop", "pause_turn"],
        "calls": [[MODEL_CALL], "tool-calls"],
    }
    runs = sdk("steps", [{"replies": [reply]} for reply in endings.values()])
    for task, run in zip(endings, runs, strict=True):
        store.append(task, user("q"))
        store.append(task, run["steps"][0], "ai_sdk")
    assert store.open_calls("cut") == [] and "was cut off" in store.context_json("cut")
    assert shown(store, "filtered")[-1] == ("assistant", NOTICE)
    assert store.context("paused").awaits_reply
    [call] = store.open_calls("calls")
    assert (call.name, call.arguments) == ("look_up", {"q": 1})


@pytest.mark.parametrize("is_error", [False, True])
def test_an_answer_is_stored_as_the_sdk_s_own_result(store, is_error):
    store.append("t", [user("q"), assistant([CALL])], "ai_sdk")
    store.answer("t", store.open_calls("t")[0].call, "r", is_error=is_error)
    result = answered({"type": "error-text" if is_error else "text", "value": "r"})
    assert store.context("t")["messages"][-1] == result
    assert (store.events("t")[-1].format, store.events("t")[-1].data) == ("ai_sdk", result)


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ({"type": "json", "value": 5}, "5"),
        ({"type": "json", "value": None}, "null"),
        ({"type": "error-json", "value": [1]}, "[1]"),
        ({"type": "execution-denied", "reason": "No."}, "No."),
        ({"type": "content", "value": [text("r"), {"type": "image-url", "url": PNG}]}, "r"),
    ],
)
def test_each_kind_of_output_crosses(store, output, words):
    messages = [user("q"), assistant([CALL]), answered(output)]
    store.append("t", messages, "ai_sdk")
    assert store.context("t") == {"messages": messages}
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", words)])


def test_an_approval_is_not_sent_for_the_sdk_to_run_the_tool_again(store, sdk):
    request = {"type": "tool-approval-request", "approvalId": "p", "toolCallId": "a"}
    approval = {"type": "tool-approval-response", "approvalId": "p", "approved": True}
    messages = [user("q"), assistant([CALL, request]), {"role": "tool", "content": [approval]}]
    store.append("t", messages, "ai_sdk")
    assert "tool-approval-response" not in store.context_json("t")
    assert sdk("refusals", [("t", store.context("t"))]) == []


def test_instructions_and_tools_cross_both_ways(store):
    store.configure("t", "One.", tools("openai_chat", "look_up"))
    store.append("t", [system("Two."), user("q")], "ai_sdk")
    context = store.context("t", "ai_sdk")
    assert (context["system"], list(context["tools"])) == ("One.\n\nTwo.", ["look_up"])
    store.configure("t", tools=context["tools"], format="ai_sdk")
    assert valid_context(store, "anthropic")["tools"] == tools("anthropic", "look_up")


@pytest.mark.parametrize(
    ("message", "given", "fitting"),
    [
        (assistant([CALL]), "openai_chat", "ai_sdk"),
        ({"role": "user", "parts": [text("q")]}, "gemini", "ai_sdk"),
        (calls("openai_chat", "a", text="Looking.")[0], "ai_sdk", "openai_chat"),
        (calls("anthropic", "a")[0], "ai_sdk", "anthropic"),
    ],
)
def test_a_message_under_the_wrong_name_is_refused_with_the_right_one(
    store, message, given, fitting
):
    with pytest.raises(InvalidInput, match=f"pass format '{fitting}'"):
        store.append("t", message, given)
