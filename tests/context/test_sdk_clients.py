"""The providers' real clients send the context as it is, and what they return goes back in."""

import json
from functools import partial

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseOutputItem

import turnlog
from tests.support.providers import (
    INPUT_TOKENS,
    MODEL,
    OUTPUT_TOKENS,
    REQUEST_TYPES,
    TEXT,
    Provider,
    misfits,
)
from tests.support.talk import (
    FORMATS,
    TYPED_FORMATS,
    items,
    result,
    said,
    shown,
    story,
    system,
    user,
)
from tests.support.wire import assert_valid


class Place(pydantic.BaseModel):
    city: str


class Chat:
    format = "openai_chat"

    def __init__(self, http_client):
        self.api = openai.OpenAI(api_key="unused", http_client=http_client).chat.completions
        self.options = {"model": MODEL}
        tool = openai.pydantic_function_tool(Place, name="weather")
        self.parsing = {"response_format": Place, "tools": [tool]}

    final = staticmethod(lambda stream: stream.get_final_completion())
    pieces = staticmethod(lambda stream: (e.delta for e in stream if e.type == "content.delta"))
    parsed = staticmethod(lambda response: response.choices[0].message.parsed)
    parts = staticmethod(lambda response: [response.choices[0].message])


class Responses:
    format = "openai_responses"

    def __init__(self, http_client):
        self.api = openai.OpenAI(api_key="unused", http_client=http_client).responses
        self.options = {"model": MODEL}
        tool = openai.pydantic_function_tool(Place, name="weather")
        self.parsing = {"text_format": Place, "tools": [tool]}

    final = staticmethod(lambda stream: stream.get_final_response())
    pieces = staticmethod(
        lambda stream: (e.delta for e in stream if e.type == "response.output_text.delta")
    )
    parsed = staticmethod(lambda response: response.output_parsed)
    parts = staticmethod(lambda response: response.output)


class Anthropic:
    format = "anthropic"

    def __init__(self, http_client):
        self.api = anthropic.Anthropic(api_key="unused", http_client=http_client).messages
        self.options = {"model": MODEL, "max_tokens": 100}
        self.parsing = {"output_format": Place}

    final = staticmethod(lambda stream: stream.get_final_message())
    pieces = staticmethod(lambda stream: stream.text_stream)
    parsed = staticmethod(lambda response: response.parsed_output)
    parts = staticmethod(lambda response: response.content)


APIS = [Chat, Responses, Anthropic]

FORMS = {
    "object": lambda value: value,
    "model_dump": lambda value: value.model_dump(warnings=False),
    "model_dump_json": lambda value: value.model_dump_json(warnings=False),
    "to_json": lambda value: value.to_json(warnings=False),
}


@pytest.fixture(autouse=True)
def default_endpoints(monkeypatch):
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def provider():
    provider = Provider()
    with provider.http_client:
        yield provider


@pytest.fixture(params=APIS)
def client(request, provider):
    return request.param(provider.http_client)


def ask(client, context, on_text=None, parse=False):
    options = client.options | (client.parsing if parse else {})
    if on_text is None:
        return (client.api.parse if parse else client.api.create)(**options, **context)
    with client.api.stream(**options, **context) as stream:
        for piece in client.pieces(stream):
            on_text(piece)
        return client.final(stream)


def append_parts(store, task, client, response, form):
    parts = [form(part) for part in client.parts(response)]
    if client.format == "anthropic":  # its parts are the blocks of one message
        as_text = isinstance(parts[0], str)
        message = {"role": "assistant", "content": parts}
        parts = [f'{{"role":"assistant","content":[{",".join(parts)}]}}' if as_text else message]
    for part in parts:
        store.append(task, part, client.format)


def replay(store, task, client, provider):
    """Send the context, see that it left unchanged and fits the SDK's types, and return it."""
    context = store.context(task, client.format)
    ask(client, context)
    sent = {key: value for key, value in provider.requests[-1].items() if key not in client.options}
    stored = json.loads(store.context_json(task, client.format))
    assert json.dumps(dict(sorted(sent.items()))) == json.dumps(dict(sorted(stored.items())))
    for key, value in sent.items():
        assert misfits(value, REQUEST_TYPES[client.format][key], key) == [], task
    return sent


def exchange(call):
    return [("user", "Weather?"), ("assistant", TEXT), ("call", call), ("result", call, "Rain")]


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "item by item"])
@pytest.mark.parametrize("parse", [False, True], ids=["plain", "parsed"])
@pytest.mark.parametrize("stream", [False, True], ids=["at once", "streamed"])
def test_a_response_replays_in_every_format(client, stream, parse, whole, provider, store, admin):
    requests = []
    for task, form in FORMS.items():
        store.append(task, [system("Be brief"), user("Weather?")], client.format)
        on_text = partial(store.delta, task) if stream else None
        response = ask(client, store.context(task, client.format), on_text, parse)
        call = f"call_{len(provider.requests)}"
        assert not parse or client.parsed(response) == Place(city="Tromsø")
        assert not stream or store.messages(task)[-1].content == TEXT

        if whole:
            store.append(task, form(response), client.format)
        else:
            append_parts(store, task, client, response, form)
        store.append(task, result(client.format, call, "Rain"), client.format)

        assert shown(store, task) == exchange(call)[:2]
        assert {message.status for message in store.messages(task)} == {"complete"}
        for api in APIS:
            sent = replay(store, task, api(provider.http_client), provider)
            assert [entry for entry in story(sent) if entry[0] != "system"] == exchange(call)
            # Signed reasoning goes back to its own provider alone.
            assert ('"seal"' in json.dumps(sent)) == (api is type(client) is not Chat)
            requests.append((api.format, sent))
    assert admin.verify() == []
    for format, sent in requests:
        assert_valid(format, sent, strict=format != client.format)


def test_the_http_body_goes_in_as_it_came(client, provider, store):
    store.append("t", user("Weather?"), client.format)
    raw = client.api.with_raw_response.create(**client.options, **store.context("t", client.format))
    body = raw.http_response.text
    store.append("t", [json.loads(body)], client.format, event_id="reply")
    store.append("u", user("Weather?"), client.format)
    store.append("u", body, client.format)
    for task in "tu":
        store.append(task, result(client.format, "call_1", "Rain"), client.format)
        assert story(replay(store, task, client, provider)) == exchange("call_1")
        assert store.events(task)[1].data == json.loads(body)


def test_one_conversation_visits_each_provider_and_its_usage_sums(provider, store, db):
    for api in APIS * 2:
        client = api(provider.http_client)
        store.append("t", user("Weather?"))
        on_text = partial(store.delta, "t") if len(provider.requests) >= 3 else None
        response = ask(client, store.context("t", client.format), on_text)
        store.append("t", response, client.format)  # its call is never answered
    summed = "SELECT model, sum(input_tokens), sum(output_tokens) FROM turnlog.usage GROUP BY model"
    assert db.execute(summed).fetchall() == [(MODEL, 6 * INPUT_TOKENS, 6 * OUTPUT_TOKENS)]
    requests = [replay(store, "t", api(provider.http_client), provider) for api in APIS]
    for format, sent in zip(TYPED_FORMATS, requests, strict=True):
        assert said(sent) == shown(store, "t") == [("user", "Weather?"), ("assistant", TEXT)] * 6
        assert_valid(format, sent)


def test_usage_given_as_meta_counts_once_for_a_list_of_items(provider, store):
    client = Responses(provider.http_client)
    store.append("t", user("Weather?"))
    response = ask(client, store.context("t", client.format))
    meta = {"model": response.model, "usage": response.usage}
    store.append("t", response.output, client.format, meta=meta)
    counted = [(row.model, row.input_tokens, row.output_tokens) for row in store.usage("t")]
    assert counted == [(MODEL, INPUT_TOKENS, OUTPUT_TOKENS)]


def test_a_response_in_the_wrong_format_is_refused(client, store):
    store.append("t", user("Weather?"))
    response = ask(client, store.context("t", client.format))
    for format in set(FORMATS) - {client.format}:
        with pytest.raises(turnlog.InvalidInput, match=client.format):
            store.append("t", response, format)
    assert len(store.events("t")) == 1


def test_a_dump_that_nobody_cleaned_would_not_fit_the_request_types(client, store):
    store.append("t", user("Weather?"))
    context = store.context("t", client.format)
    response = ask(client, context, parse=True)
    parts = [response] if client.format == "anthropic" else client.parts(response)
    dumps = [part.model_dump(warnings=False) for part in parts]
    (key,) = context
    assert misfits(items(context) + dumps, REQUEST_TYPES[client.format][key])


SCHEMA = {"type": "object", "default": None}
TOOLS = [
    {"type": "mcp", "server_label": "s", "allowed_tools": {"read_only": True}},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "function", "name": "f", "parameters": SCHEMA, "strict": None, "async": True},
]
FRAMES = {"frames": [{"timestamp_seconds": 1.0, "image_url": "https://example.com/1.png"}]}
DEEP_ITEMS = {
    "tool_search_output": {"execution": "server", "call_id": None, "tools": TOOLS},
    "additional_tools": {"role": "developer", "tools": TOOLS},
    "configuration_update": {
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        "tools": {"add": [{"definition": tool} for tool in TOOLS]},
    },
    "video_read_call_output": {"call_id": "c", "output": FRAMES},
    "computer_call_output": {"call_id": "c", "output": {"type": "computer_screenshot"}},
    "function_call_output": {"call_id": "c", "output": [{"type": "input_text", "text": "r"}]},
}


@pytest.mark.parametrize("kind", DEEP_ITEMS)
def test_a_dump_loses_the_nulls_deep_inside_it_but_not_a_schemas(store, db, kind):
    item = {"type": kind, "id": "i", **DEEP_ITEMS[kind]}
    dump = openai._models.construct_type(type_=ResponseOutputItem, value=item).model_dump()
    store.append("t", [user("q"), dump], "openai_responses")
    [wire] = db.execute("SELECT wire::json FROM turnlog.trace_events WHERE seq = 2").fetchone()
    assert dump != item
    assert {key: wire[key] for key in item} == item
