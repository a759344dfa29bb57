"""Files that are not in turnlog's own shape: requests, bare lists and frameworks' dumps."""

import asyncio
import json
from collections import Counter

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

from tests.frameworks.test_pydantic_ai import clerk, talk, words
from tests.support.command import runner
from tests.support.talk import FORMATS, assistant, calls, result, shown, story, system, user
from turnlog import InvalidInput
from turnlog._tools.files.shapes import Fit
from turnlog.pydantic_ai import TurnlogConversationStore

SAID = [("user", "Hi"), ("assistant", "Hello")]
PLAIN = [user("Hi"), assistant("Hello")]


def with_a_call(format):
    said = [user("Hi", format), *calls(format, "c"), result(format, "c", "out")]
    return [*said, assistant("Hello", format)]


LANGCHAIN = [
    HumanMessage("Hi"),
    AIMessage("", tool_calls=[{"id": "c", "name": "f", "args": {}}]),
    ToolMessage("out", tool_call_id="c"),
    AIMessage("Hello"),
]
CHAT = {"model": "m", "messages": with_a_call("openai_chat")}
FILES = {
    "a bare list": with_a_call("openai_chat"),
    "a list of lists": [with_a_call("openai_chat")],
    "the Agents SDK's items": with_a_call("openai_responses"),
    "messages_to_dict": messages_to_dict(LANGCHAIN),
    "dumpd": dumpd(LANGCHAIN),
    "an empty id": CHAT | {"id": ""},
    "a Responses body": {"model": "m", "input": with_a_call("openai_responses")},
    "an Anthropic body": {"model": "m", "messages": with_a_call("anthropic")},
    "a Bedrock body": {"modelId": "m", "messages": with_a_call("bedrock")},
    "a batch file's line": {"custom_id": "1", "body": CHAT},
    "a body logged as a string": {"level": "info", "request": json.dumps(CHAT)},
}


@pytest.fixture
def cli(dsn_as):
    return runner(dsn_as("turnlog_service"))


@pytest.fixture
def load(cli, store):
    """Import a text twice, and return the ids of the tasks."""

    def run(text, *flags):
        cli("import", "-", *flags, input=text)
        assert cli("import", "-", *flags, input=text).stdout.startswith("Imported 0 messages")
        return [task.task_id for task in store.tasks() if task.task_id.startswith("import-")]

    return run


@pytest.mark.parametrize("name", FILES)
def test_each_shape_is_one_conversation(name, load, store):
    (task,) = load(json.dumps(FILES[name], indent=1))
    assert shown(store, task) == SAID
    assert ("result", "c", "out") in story(store.context(task, "anthropic"))


@pytest.mark.parametrize("format", FORMATS)
def test_what_context_prints_is_imported(format, cli, load, store):
    store.append("t", [system("Be brief."), *with_a_call("openai_chat")])
    printed = cli("context", "t", "--format", format).stdout
    (task,) = load(printed)
    assert store.context(task, format) == json.loads(printed)


def test_a_responses_body_may_have_instructions_and_a_string(load, store):
    (task,) = load(json.dumps({"model": "m", "instructions": "Be brief.", "input": "Hi"}))
    assert store.context(task) == {"input": [system("Be brief."), user("Hi")]}


def test_each_line_may_be_a_list(load, store):
    tasks = load(f"{json.dumps(PLAIN)}\n{json.dumps(PLAIN[:1])}\n")
    assert sorted(shown(store, task) for task in tasks) == [SAID[:1], SAID]


@pytest.mark.parametrize("cut", [-1, -9])
def test_a_list_that_is_cut_short_stores_nothing(cut, cli, store):
    failed = cli("import", "-", input=json.dumps(PLAIN)[:cut], exit_code=1)
    assert len(failed.stderr.splitlines()) == 1 and store.tasks() == []


def test_pydantic_ais_dump_is_imported_and_goes_on(cli, store, dsn_as):
    dump = clerk(system_prompt="Be brief.").run_sync("Weather?").all_messages_json().decode()
    cli("import", "-", input=f'{{"id": "t", "messages": {dump}}}')
    assert cli("import", "-", input=dump).stdout.startswith("Imported 5 messages")
    assert shown(store, "t") == [("user", "Weather?"), ("assistant", "Reply 3")]
    assert "Be brief." in str(store.context("t", "anthropic")["system"])
    continued = asyncio.run(talk(TurnlogConversationStore(dsn_as("turnlog_service")), "Sure?"))
    assert words(continued)[:5] == ["Be brief.", "Weather?", "call", "Rain in Oslo", "Reply 3"]
    assert [text for _, text in shown(store, "t")][:3] == ["Weather?", "Reply 3", "Sure?"]
    assert "0 refused" in cli("import", "-", input=cli("export").stdout).stdout


@pytest.mark.parametrize(
    ("records", "key"),
    [
        ([{"id": "a", "conversations": [{"from": "human", "value": "Hi"}]}], "conversations"),
        ([{"title": "Hi", "mapping": {}}], "mapping"),
        (
            [{"type": "summary", "leafUuid": "1"}, {"type": "user", "message": user("Hi")}],
            "message",
        ),
        ([{"instruction": "Add", "input": "1, 2", "output": "3"}], "instruction"),
    ],
)
def test_a_file_of_another_kind_gets_one_message(records, key, cli):
    for text in (json.dumps(records * 250), "\n".join(map(json.dumps, records * 250))):
        (error,) = cli("import", "-", input=text, exit_code=1).stderr.splitlines()
        assert f'"{key}"' in error and '{"messages": [' in error
        assert f"the next {len(records) * 250 - 1} records" in error


def as_lines(**conversations):
    return "".join(f"{json.dumps({'id': id, 'messages': m})}\n" for id, m in conversations.items())


def formats_of(store, *tasks):
    return [store.history(task)[0].format for task in tasks]


@pytest.mark.parametrize("format", FORMATS)
def test_a_later_conversation_tells_the_format_of_plain_ones(format, load, store):
    load(as_lines(first=PLAIN, telling=with_a_call(format), last=PLAIN))
    assert formats_of(store, "first", "telling", "last") == [format] * 3
    assert [task.task_id for task in store.tasks()] == ["last", "telling", "first"]


def test_each_conversation_of_a_mixed_file_keeps_what_is_its_own(load, store):
    thought = {"type": "thinking", "thinking": "Hm", "signature": "c2ln"}
    mixed = {format: with_a_call(format) for format in FORMATS}
    load(
        as_lines(
            **mixed,
            more=with_a_call("anthropic"),
            reasons=[user("Hi"), assistant("Hello") | {"reasoning_content": "Hm"}],
        )
        + as_lines(
            chat=with_a_call("openai_chat"),
            chat_too=with_a_call("openai_chat"),
            thinks=[user("Hi"), assistant([thought, {"type": "text", "text": "Hello"}])],
        )
    )
    assert formats_of(store, *FORMATS) == list(FORMATS)
    assert formats_of(store, "reasons", "thinks") == ["openai_chat", "anthropic"]


def test_only_a_tie_that_the_file_does_not_break_is_asked_about():
    tie = Fit(("anthropic", "openai_chat"))
    assert tie.among(Counter(anthropic=1, gemini=5)).choose() == "anthropic"
    with pytest.raises(InvalidInput, match="anthropic or openai_chat: say which with --format"):
        tie.among(Counter(gemini=5)).choose()


CALLS = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]


@pytest.mark.parametrize(
    ("reply", "place"),
    [
        (assistant("") | {"additional_kwargs": {"tool_calls": CALLS}}, "additional_kwargs.tool_"),
        (assistant(None) | {"additional_kwargs": {"function_call": CALLS[0]}}, "function_call"),
        (assistant("On it") | {"toolCalls": CALLS}, "toolCalls"),
        (assistant("On it") | {"toolInvocations": CALLS}, "toolInvocations"),
        ({"role": "assistant", "blocks": [{"block_type": "text", "text": "Hi"}]}, "blocks"),
        (
            {"type": "ai", "data": {"content": "", "additional_kwargs": {"tool_calls": CALLS}}},
            "additional_kwargs.tool_calls",
        ),
    ],
)
def test_calls_that_no_reader_would_find_are_refused_with_their_place(reply, place, cli, store):
    assert place in cli("import", "-", input=as_lines(t=[user("Hi"), reply]), exit_code=1).stderr
    for format in FORMATS:
        with pytest.raises(InvalidInput):
            store.append("t", [user("Hi"), reply], format)
    assert store.tasks() == []


def test_calls_that_are_only_repeated_elsewhere_are_stored(load, store):
    said = with_a_call("openai_chat")
    said[1] |= {"additional_kwargs": {"tool_calls": said[1]["tool_calls"]}}
    said[-1] |= {"additional_kwargs": {"tool_calls": []}, "toolCalls": None}
    (task,) = load(json.dumps(said))
    assert ("result", "c", "out") in story(store.context(task, "anthropic"))


GEMINI = {"model": "m", "contents": [user("Hi", "gemini")]}


@pytest.mark.parametrize(
    "body",
    [
        GEMINI | {"config": {"system_instruction": "Be brief.", "temperature": 0}},
        GEMINI | {"config": {"systemInstruction": {"parts": [{"text": "Be brief."}]}}},
        GEMINI | {"system_instruction": {"parts": [{"text": "Be brief."}]}},
        {"model": "m", "contents": "Hi", "config": {"system_instruction": "Be brief."}},
        {"messages": [user("Hi")], "instructions": "Be brief."},
        {"system_prompt": "Be brief.", "request": {"messages": [user("Hi")]}},
    ],
)
def test_instructions_are_read_wherever_a_request_has_them(body, load, store):
    (task,) = load(json.dumps(body))
    assert store.context(task, "openai_chat") == {"messages": [system("Be brief."), user("Hi")]}


def test_two_sets_of_instructions_are_refused(cli):
    body = {"system": "Be brief.", "instructions": "Be kind.", "input": [user("Hi")]}
    error = cli("import", "-", input=json.dumps(body), exit_code=1).stderr
    assert '"system" and "instructions"' in error


def test_whatever_else_the_model_got_is_named_however_many_keys_there_are(cli):
    body = GEMINI | dict.fromkeys("abcdefghijkl", 1)
    body["config"] = {"tools": [{"google_search": {}}], "cached_content": "cachedContents/1"}
    warnings = cli("import", "-", input=json.dumps(body)).stderr
    assert '"tools"' in warnings and '"cached_content"' in warnings
