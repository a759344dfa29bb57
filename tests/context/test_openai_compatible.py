"""openai_compatible, by Mistral's own validators and chat template."""

import json
import os
import random
from functools import cache

import jinja2.sandbox
import pytest
from mistral_common.integrations.chat_templates.template_generator import (
    TemplateConfig,
    build_chat_template,
)
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.base import TokenizerVersion

import turnlog
from tests.context.test_random_translation import RENDER_ALL_THAT_IS_FOREIGN
from tests.support.chatter import Chatter
from tests.support.checks import chat, every_format, held
from tests.support.talk import (
    FORMATS,
    assistant,
    calls,
    response,
    result,
    said,
    system,
    tools,
    user,
)
from tests.support.wire import assert_valid, recorded

FORMAT = "openai_compatible"
VERSIONS = [version for version in TokenizerVersion if int(version.value[1:]) >= 11]
KEYS = {"role", "content", "tool_calls", "tool_call_id"}


@cache
def template():
    def refuse(reason):
        raise AssertionError(reason)

    environment = jinja2.sandbox.SandboxedEnvironment()
    environment.globals["raise_exception"] = refuse
    config = TemplateConfig(version=TokenizerVersion.v13, image_support=True)
    return environment.from_string(build_chat_template(config))


def assert_accepted(context):
    messages = context["messages"]
    assert_valid("openai_chat", context, strict=True)
    assert all(message.keys() <= KEYS for message in messages)
    assert "system" not in [message["role"] for message in messages[1:]]
    sides = [m["role"] for m in messages if m["role"] in ("user", "assistant")]
    counted = [m["role"] for m in messages if m["role"] in sides and "tool_calls" not in m]
    assert sides[0] == "user" and counted == (["user", "assistant"] * len(counted))[: len(counted)]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        assert isinstance(json.loads(call["function"]["arguments"]), dict)
    if '"type": "file"' not in json.dumps(messages):  # Mistral's models read no PDF
        request = ChatCompletionRequest.from_openai(**context, model="m")
        for version in VERSIONS:
            get_validator(version, ValidationMode.serving).validate_request(request)
        template().render(**context)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("shard", range(6))
@every_format
def test_a_recording_is_accepted_wherever_it_is_cut(db, format, shard, record_property):
    store, checked = turnlog.Store(db), 0
    for task, messages in list(recorded(format))[shard::6]:
        for message in messages:
            store.append(task, message, format)
            context = store.context(task, FORMAT)
            if context.awaits_reply and said(context):
                assert_accepted(context)
            with db.transaction(force_rollback=True):
                store.append(task, user("And one more thing."))
                assert_accepted(store.context(task, FORMAT))
                assert_accepted(store.context(task, FORMAT, last_turns=2))
            checked += 1
    record_property("cuts", checked)
    assert checked > 10


@pytest.mark.seeded
def test_any_conversation_is_accepted_and_the_same_however_it_is_read(db):
    store = turnlog.Store(db)
    for number in range(int(os.environ.get("TURNLOG_EXAMPLES", 6))):
        task, context = f"t{number}", None
        chatter = Chatter(store, task, FORMATS, random.Random(os.environ["TURNLOG_SEED"] + task))
        for _ in range(14):
            chatter.act()
            whole = store.context_json(task, FORMAT)
            context = store.context(task, FORMAT, held=context)
            assert context == json.loads(whole)
            if context.awaits_reply and said(context):
                assert_accepted(context)
            with db.transaction(force_rollback=True):
                db.execute(RENDER_ALL_THAT_IS_FOREIGN, {"task": task, "format": FORMAT})
                assert store.context_json(task, FORMAT) == whole
                store.append(task, user("And then?"))
                assert_accepted(store.context(task, FORMAT))
                assert_accepted(store.context(task, FORMAT, max_tokens=2500))


def test_a_failure_joins_the_next_question_and_the_model_speaks_after_a_result(store):
    store.append("t", [user("q"), *calls("openai_chat", "a", arguments='{"cut')])
    store.fail("t", step="tool", reason="timeout")
    store.append("t", user("Again"))
    context = store.context("t", FORMAT)
    assert_accepted(context)
    assert context["messages"][3:] == [
        assistant("(no text)"),
        user("Previous execution failed: step=tool; reason=timeout\n\nAgain"),
    ]


def test_configured_and_stored_instructions_are_one_message_before_a_summary(store):
    store.configure("t", "One.", tools("anthropic", "look_up"), "anthropic")
    store.append("t", [system("Two."), assistant("Welcome."), system("Three.")])
    chat(store, 1, 2)
    store.compact("t", "So far.", "1")
    store.append("t", [system("In French."), user("q3")])
    context = store.context("t", FORMAT)
    assert_accepted(context)
    assert context == {
        "tools": tools("openai_chat", "look_up"),
        "messages": [
            system("One.\n\nTwo.\n\nThree."),
            user("(no text)"),
            assistant("Welcome."),
            user("Summary of the earlier conversation:\nSo far.\n\nq2"),
            assistant("a2"),
            user("In French.\n\nq3"),
        ],
    }
    size = len(store.context_json("t", FORMAT, last_turns=2))
    assert store.context("t", FORMAT, max_bytes=size) == context
    assert store.context("t", FORMAT, max_bytes=size - 1) == store.context("t", FORMAT, 1)


def test_steering_after_a_result_is_accepted(store):
    store.submit("t", user("q"))
    claim = store.claim("w")
    made = [*calls("openai_chat", "a"), result("openai_chat", "a", "r")]
    store.append("t", made, attempt=claim.attempt)
    store.submit("t", user("No, the other"), if_busy="steer")
    store.advance(*held(claim))
    context = store.context("t", FORMAT)
    assert_accepted(context)
    assert said(context)[-1] == ("user", "No, the other")


def test_what_is_appended_under_its_name_is_chat_s_and_loses_its_host_s_keys(store):
    reply = response("openai_chat", "a")
    reply["choices"][0]["message"] |= {"reasoning_content": "Hm.", "provider": "x"}
    store.append("t", [user("q"), reply], FORMAT)
    store.append("t", calls("openai_chat", "abcDEF123")[0], FORMAT)
    assert {event.format for event in store.events("t")} == {"openai_chat"}
    context = store.context("t", FORMAT)
    assert_accepted(context)
    assert context["messages"][-1]["tool_call_id"] == "abcDEF123"
    assert len(store.usage("t")) == 1
