"""Streams as other hosts of Chat send them, LiteLLM, and a Gemini SDK that runs tools itself."""

import json

import httpx2
import openai
import pytest
from google import genai

import turnlog
from tests.support.checks import valid_context
from tests.support.talk import shown, story, user
from tests.worker.scripts import agent, drain, states
from tests.worker.test_finish import streaming

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def question(store):
    store.submit("t", user("Weather?"), "q")


def chunks(*deltas, reason="stop", id="1"):
    chunk = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reason})
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
    return [*(chunk | {"choices": [c]} for c in choices), chunk | {"choices": [], "usage": usage}]


def call(arguments, name=None, **more):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"function": function, **more}]}


OSLO, ROME = '{"city":"Oslo"}', '{"city":"Rome"}'
ROLE = {"role": "assistant"}
ANSWER = chunks(ROLE | {"content": "Ha"}, ROLE | {"content": "Ha"}, id="2")
TWO_CALLS = {
    "all repeated": [
        ROLE | call(piece, "weather", index=index, id=id, type="function")
        for index, (id, whole) in enumerate({"a": OSLO, "b": ROME}.items())
        for piece in (whole[:5], whole[5:])
    ],
    "no role, no index": [
        *(call(OSLO[:5], "weather", id="a"), call(OSLO[5:])),
        *(call("", "weather", id="b"), call(ROME)),
    ],
    "one index": [call(OSLO, "weather", index=0, id="a"), call(ROME, "weather", index=0, id="b")],
    "once more, whole": [
        *(call(OSLO[:5], "weather", index=0, id="a"), call(OSLO[5:], index=0)),
        *(call(OSLO, "weather", index=0, id="a"), call(ROME, "weather", index=1, id="b")),
    ],
    "no ids": [call(OSLO, "weather", id=""), call(ROME, "weather", id="")],
    "interleaved, from 1": [
        *(call("", "weather", index=1, id="a"), call("", "weather", index=2, id="b")),
        *(call(ROME, index=2), call(OSLO, index=1, id="")),
    ],
}


def chat_model(way, *streams):
    sdk = openai.AsyncOpenAI(api_key="unused", http_client=streaming(*streams))
    if way == "helper":
        return lambda context: sdk.chat.completions.stream(model="m", **context)
    return lambda context: sdk.chat.completions.create(model="m", stream=True, **context)


async def assert_both_calls_run(store, async_store, model, format="openai_chat"):
    ran = []
    await drain(async_store, agent(model, lambda city: ran.append(city) or "Rain", format))
    assert (ran, states(store)) == (["Oslo", "Rome"], ["completed"])
    assert shown(store, "t")[1:] == [("assistant", "HaHa")]
    assert [(u.input_tokens, u.output_tokens) for u in store.usage("t")] == [(11, 7)] * 2
    valid_context(store, "openai_chat")


@pytest.mark.parametrize("way", ["helper", "raw"])
@pytest.mark.parametrize("habit", TWO_CALLS)
async def test_a_chat_stream_is_stored_however_its_host_labels_the_pieces(
    store, async_store, habit, way
):
    model = chat_model(way, chunks(*TWO_CALLS[habit], reason="tool_calls"), ANSWER)
    await assert_both_calls_run(store, async_store, model)


async def test_a_stream_that_finishes_with_an_error_postpones_the_turn(store, async_store):
    model = chat_model("raw", chunks({"content": "Half a sen"}, reason="error"))
    await drain(async_store, agent(model, None, "openai_chat"))
    assert ([e.waits_for for e in store.queue("t")], shown(store, "t")[1:]) == (["time"], [])


async def test_the_replies_to_openai_compatible_are_stored_as_chat_s(store, async_store):
    model = chat_model("raw", chunks(*TWO_CALLS["one index"], reason="tool_calls"), ANSWER)
    await assert_both_calls_run(store, async_store, model, "openai_compatible")
    assert {e.format for e in store.events("t") if e.event_type == "message"} == {"openai_chat"}
    assert len(store.seen("t", store.usage("t")[-1].seq)["messages"][-1]["tool_call_id"]) == 9


async def test_a_stream_of_litellm_s_is_stored(store, async_store, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it fetches prices
    import litellm

    first = chunks(*TWO_CALLS["all repeated"], reason="tool_calls")
    client = openai.AsyncOpenAI(api_key="unused", http_client=streaming(first, ANSWER))
    options = {"client": client, "stream": True, "stream_options": {"include_usage": True}}
    await assert_both_calls_run(
        store, async_store, lambda context: litellm.acompletion("openai/m", **options, **context)
    )


async def test_streamed_reasoning_details_are_as_a_whole_reply_has_them(store, async_store):
    def detail(kind, index, **fields):
        return {"type": f"reasoning.{kind}", "format": "v1", "index": index, **fields}

    pieces = [
        *(detail("text", 0, text="Hm", signature=""), detail("text", 0, text="Hm")),
        *(detail("text", 0, signature="seal"), detail("encrypted", 0, data="x", id="r1")),
        *(detail("summary", 1, summary="So"), detail("summary", 1, summary=" far")),
    ]
    deltas = [ROLE | {"content": "", "reasoning_details": [piece]} for piece in pieces]
    await drain(async_store, agent(chat_model("raw", chunks(*deltas, {"content": "Rain"}))))
    assert store.context("t")["messages"][1]["reasoning_details"] == [
        detail("text", 0, text="HmHm", signature="seal"),
        detail("encrypted", 0, data="x", id="r1"),
        detail("summary", 1, summary="So far"),
    ]


async def test_mistral_s_thoughts_and_answer_are_one_reply(store, async_store):
    def thought(words):
        return {"type": "thinking", "thinking": [{"type": "text", "text": words}]}

    contents = ["", [thought("H")], [thought("m")], "Ra", "in"]
    await drain(async_store, agent(chat_model("raw", chunks(*({"content": c} for c in contents)))))
    [_, reply] = store.context("t")["messages"]
    assert reply["content"] == [thought("Hm"), {"type": "text", "text": "Rain"}]


def gemini_that_calls(*cities):
    """Asks about each city in a reply of its own, and then answers."""
    calls = [{"functionCall": {"name": "weather", "args": {"city": city}}} for city in cities]
    replies = [*([{"text": "Looking."}, made] for made in calls), [{"text": "Ra"}, {"text": "in"}]]

    def response(*parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, **more}
        return {"candidates": [candidate], "responseId": str(len(replies))}

    def answer(request):
        first, last = replies.pop(0)
        if ":stream" not in request.url.path:
            return httpx2.Response(200, json=response(first, last, finishReason="STOP"))
        events = [response(first), response(last, finishReason="STOP")]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    return genai.Client(api_key="unused", http_options={"httpx_async_client": client})


@pytest.mark.parametrize(
    ("method", "settings", "output"),
    [
        ("generate_content", {}, "Wet"),
        ("generate_content", {"maximum_remote_calls": 2}, "Wet"),
        ("generate_content_stream", {}, "Wet"),
        ("generate_content_stream", {"maximum_remote_calls": 2}, "Wet"),
        ("generate_content_stream", {"ignore_call_history": True}, "has run"),
    ],
)
async def test_a_function_that_gemini_s_sdk_runs_is_run_once_and_is_in_the_history(
    store, async_store, method, settings, output
):
    ran, client = [], gemini_that_calls("Oslo", "Rome", "Oslo")

    def weather(city: str) -> str:
        ran.append(city)
        return "Wet"

    def model(context):
        config = {"tools": [weather], "automatic_function_calling": settings}
        arguments = turnlog.gemini_arguments(context, **config)
        return getattr(client.aio.models, method)(model="m", **arguments)

    await drain(async_store, agent(model, weather, "gemini"))
    assert (ran, states(store)) == (["Oslo", "Rome", "Oslo"], ["completed"])
    assert shown(store, "t")[1:] == [("assistant", "Looking.")] * 3 + [("assistant", "Rain")]
    valid_context(store, "gemini")
    told = story(valid_context(store, "anthropic"))[1:-1]
    assert [entry[0] for entry in told] == ["assistant", "call", "result"] * 3
    assert all(output in entry[2] for entry in told[2::3])
