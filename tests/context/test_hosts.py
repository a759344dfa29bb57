"""What particular hosts send, and what they insist on."""

import json

import psycopg
import pytest
from botocore.session import get_session
from botocore.validate import validate_parameters
from google.genai import types

import turnlog
from tests.support.checks import assert_story, valid_context
from tests.support.finishes import stopped
from tests.support.needs import require
from tests.support.talk import (
    FORMATS,
    assistant,
    calls,
    items,
    response,
    result,
    said,
    story,
    system,
    text_block,
    user,
)
from turnlog import InvalidInput, migrate

EVERY_FORMAT = [*FORMATS, "openai_compatible", "ai_sdk"]


@pytest.mark.parametrize("format", [f for f in FORMATS if f != "openai_responses"])
def test_a_message_that_is_written_for_responses_has_its_type(store, format):
    store.configure("t", "Be brief.")
    store.append("t", [user([text_block(format, "q")], format), response(format, "a")], format)
    store.append("t", ' \n{"content": "plain", "role": "assistant"}', format)
    store.append("t", assistant("Unshown"), format, meta={"audience": "model"})
    store.delta("t", "Stream")
    store.fail("t")
    context = store.context("t", "openai_responses")
    assert [item["type"] for item in context["input"]] == ["message"] * 7
    assert store.context("t", "openai_responses", max_bytes=10_000) == context


def test_a_plain_reply_has_a_type_for_responses_unless_it_was_stored_as_that(store):
    for format in "openai_chat", "openai_responses":
        store.append("t", [user("q"), assistant("a")], format)
    typed = {"type": "message", **assistant("a")}
    assert store.context("t")["input"] == [user("q"), typed, user("q"), assistant("a")]


LINK = "https://example.com/report.pdf"
LEFT_OUT = f"[A file was left out, because it cannot be sent to this model: report.pdf, {LINK}]"


@pytest.mark.parametrize("target", EVERY_FORMAT)
def test_a_file_by_url_is_carried_or_named_in_a_question_and_in_a_result(store, target):
    file = {"type": "input_file", "file_url": LINK, "filename": "report.pdf"}
    answer = result("openai_responses", "a", [text_block("openai_responses", "Here."), file])
    store.append("t", [user([file]), *calls("openai_responses", "a"), answer], "openai_responses")
    context = store.context_json("t", target)
    is_carried = target not in ("openai_chat", "openai_compatible", "bedrock")
    assert (context.count(f'"{LINK}"'), context.count(LEFT_OUT)) == (
        (2, 0) if is_carried else (0, 2)
    )


def gemini_result(store, output, **more):
    answer = result("gemini", "a", output)
    answer["parts"][0]["functionResponse"] |= more
    store.append("t", [user("q", "gemini"), *calls("gemini", "a"), answer], "gemini")
    return answer, items(valid_context(store, "gemini"))[2]


@pytest.mark.parametrize(
    "output", [{"$ref": "#/a"}, {"output": {"items": [{"n": 1, "$ref": {"odd": 1}}]}}]
)
def test_a_gemini_result_with_a_ref_goes_as_json_text(store, output):
    _, sent = gemini_result(store, output)
    assert json.loads(sent["parts"][0]["functionResponse"]["response"]["output"]) == output


@pytest.mark.parametrize(
    "output", [{"output": {"$ref": "cat"}}, {"text": 'see {"$ref": "x"}', "key": "$ref"}]
)
def test_a_ref_to_one_of_its_parts_or_within_a_text_stays(store, output):
    picture = {"mimeType": "image/png", "data": "iVBORw0KGgo=", "displayName": "cat"}
    stored, sent = gemini_result(store, output, parts=[{"inlineData": picture}])
    assert sent == stored


def test_a_gemini_result_may_have_the_role_tool(store):
    answer = types.Part.from_function_response(name="look_up", response={"output": "r"})
    store.append("t", [user("q", "gemini"), *calls("gemini", "a")], "gemini")
    store.append("t", types.Content(role="tool", parts=[answer]), "gemini")
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", "r")], formats=FORMATS[:3])
    assert items(valid_context(store, "gemini"))[-1]["role"] == "user"
    assert store.open_calls("t") == []


@pytest.mark.parametrize("change", ["toolAddition", "toolRemoval"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_change_of_bedrock_s_tools_stays_a_system_message_in_the_list(store, change, place):
    note = system([{"text": "Use it."}, {change: {"tool": {"name": "look_up"}}}], "bedrock")
    messages = [user("q", "bedrock"), assistant("a", "bedrock"), user("r", "bedrock")]
    messages.insert(place, note)
    store.append("t", messages, "bedrock")
    context = valid_context(store, "bedrock")
    assert context == {"messages": messages}
    converse = get_session().get_service_model("bedrock-runtime").operation_model("Converse")
    validate_parameters({"modelId": "m", **context}, converse.input_shape)
    assert system("Use it.") in items(store.context("t", "openai_chat"))
    assert ("user", "r") in said(valid_context(store, "anthropic"))
    with pytest.raises(InvalidInput, match="system must be a text"):
        store.configure("t", note["content"], format="bedrock")


def test_the_tools_in_a_namespace_cross_under_the_names_that_their_calls_have(store):
    def namespace(name, *tools):
        inside = [{"type": "function", "name": tool, "description": "Finds."} for tool in tools]
        return {"type": "namespace", "name": name, "description": f"The {name}.", "tools": inside}

    tools = [namespace("crm", "look_up", "list"), namespace("shop", "list")]
    store.configure("t", tools=tools, format="openai_responses")
    [call] = calls("openai_responses", "a")
    store.append("t", [user("q"), call | {"namespace": "crm"}], "openai_responses")
    assert store.context("t", "openai_responses")["tools"] == tools
    context = valid_context(store, "anthropic")
    assert [(tool["name"], tool["description"]) for tool in context["tools"]] == [
        ("look_up", "The crm.\nFinds."),
        ("crm_list", "The crm.\nFinds."),
        ("shop_list", "The shop.\nFinds."),
    ]
    assert context["messages"][1]["content"][0]["name"] == "look_up"
    assert all("shop_list" in store.context_json("t", format) for format in EVERY_FORMAT[2:])


def test_gemini_s_enums_become_values_of_their_type(store):
    properties = {
        "room": {"type": "INTEGER", "enum": ["101"]},
        "size": {"type": "NUMBER", "enum": ["1.5"], "nullable": True},
        "code": {"type": "STRING", "enum": ["101"]},
        "any": {"type": "TYPE_UNSPECIFIED"},
    }
    declared = {"name": "book", "parameters": {"type": "OBJECT", "properties": properties}}
    store.configure("t", tools=[{"functionDeclarations": [declared]}], format="gemini")
    assert store.context("t", "anthropic")["tools"][0]["input_schema"]["properties"] == {
        "room": {"type": "integer", "enum": [101]},
        "size": {"type": ["number", "null"], "enum": [1.5, None]},
        "code": {"type": "string", "enum": ["101"]},
        "any": {},
    }


@pytest.mark.not_on_citus("makes a database of its own")
def test_capitals_are_read_alike_in_a_turkish_database(cluster):

    with psycopg.connect(cluster.dsn("postgres"), autocommit=True) as server:
        icu = server.execute("SELECT FROM pg_collation WHERE collname = 'tr-x-icu'").fetchall()
        require(icu, "this PostgreSQL has no ICU")
        server.execute(
            "CREATE DATABASE turkish TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'tr'"
        )
        try:
            migrate.upgrade(cluster.dsn("turkish"))
            with psycopg.connect(cluster.dsn("turkish"), autocommit=True) as db:
                assert db.execute("SELECT lower('I')").fetchone() == ("ı",)
                store = turnlog.Store(db)
                schema = {"type": "OBJECT", "properties": {"q": {"type": "STRING"}}}
                tools = [{"functionDeclarations": [{"name": "f", "parameters": schema}]}]
                store.configure("t", tools=tools, format="gemini")
                picture = {"inlineData": {"mimeType": "IMAGE/GIF", "data": "QUJD"}}
                store.append("t", user([picture], "gemini"), "gemini")
                store.append("t", {"type": "AIMessageChunk", "content": "a"}, "langchain")
                context = store.context("t", "anthropic")
        finally:
            server.execute("DROP DATABASE turkish WITH (FORCE)")
    assert context["tools"][0]["input_schema"]["properties"] == {"q": {"type": "string"}}
    assert context["messages"][0]["content"][0]["source"]["media_type"] == "image/gif"
    assert story(context) == [("assistant", "a")]


def test_what_anthropic_s_advisor_cost_is_counted(store):
    reply = response("anthropic", "a", fresh=10, output=5)
    reply["usage"]["iterations"] = [
        {"type": "message", "input_tokens": 10, "output_tokens": 5},
        {"type": "advisor_message", "input_tokens": 800, "output_tokens": 1600},
    ]
    store.append("t", [user("q"), reply], "anthropic")
    assert [(u.input_tokens, u.output_tokens) for u in store.usage("t")] == [(810, 1605)]


def test_a_call_that_breaks_off_in_a_completed_response_is_not_handed_out_or_sent_as_it_is(store):
    reply = stopped("openai_responses", "completed", call="a", arguments='{"q":')
    store.append("t", [user("q"), reply], "openai_responses")
    assert store.open_calls("t") == []
    _, call, answer = items(valid_context(store, "openai_responses"))
    assert json.loads(call["arguments"]) == {"input": '{"q":'}
    assert "has not run" in answer["output"]
