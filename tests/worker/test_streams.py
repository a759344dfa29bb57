"""The providers' real clients, on transports that answer in process."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from tests.support.checks import valid_context
from tests.support.providers import INPUT_TOKENS, MODEL, OUTPUT_TOKENS, TEXT, Provider, halves
from tests.support.talk import shown, user
from tests.worker.scripts import drain, states, until

pytestmark = pytest.mark.anyio


def gemini_answer(is_streamed):
    def response(*parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, **more}
        usage = {"promptTokenCount": INPUT_TOKENS}
        usage |= {"candidatesTokenCount": OUTPUT_TOKENS} if more else {}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": MODEL}

    call = {"functionCall": {"name": "weather", "args": json.loads(TEXT)}}
    parts = [{"text": "Look it up.", "thought": True}, *({"text": half} for half in halves(TEXT))]
    parts.append(call | {"thoughtSignature": "seal"})
    if not is_streamed:
        return httpx2.Response(200, json=response(*parts, finishReason="STOP"))
    chunks = [*map(response, parts), response({"text": ""}, finishReason="STOP")]
    text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


class Trickle(Provider):
    """Holds back a stream's last events until `may_finish()`, and for good if it is `cut`."""

    def __init__(self, may_finish, cut=False):
        super().__init__()
        self.may_finish, self.cut, self.closed = may_finish, cut, asyncio.Event()
        self.http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(self.trickle))

    def answer(self, request):
        if "enerateContent" not in request.url.path:
            return super().answer(request)
        self.requests.append(json.loads(request.content))
        return gemini_answer(":stream" in request.url.path)

    def trickle(self, request):
        whole = self.answer(request)
        if "event-stream" not in whole.headers["content-type"]:
            return whole
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, stream=Body(self, whole.text)
        )


class Body(httpx2.AsyncByteStream):
    def __init__(self, provider, text):
        self.provider, self.events = (
            provider,
            [f"{e}\n\n".encode() for e in text.split("\n\n") if e],
        )

    async def __aiter__(self):
        yield b"".join(self.events[:-2])
        await until(self.provider.may_finish)
        if not self.provider.cut:
            yield b"".join(self.events[-2:])

    async def aclose(self):
        self.provider.closed.set()


def model_of(client, way, http_client):
    """A model function, and its format."""
    options = {"model": MODEL}
    if client == "gemini":
        sdk = genai.Client(api_key="unused", http_options={"httpx_async_client": http_client}).aio
        name = "generate_content" if way == "whole" else "generate_content_stream"
        return lambda context: getattr(sdk.models, name)(**options, **context), client
    if client.startswith("anthropic"):
        sdk = anthropic.AsyncAnthropic(api_key="unused", http_client=http_client)
        api = sdk.beta.messages if client.endswith("beta") else sdk.messages
        options["max_tokens"] = 100
    else:
        sdk = openai.AsyncOpenAI(api_key="unused", http_client=http_client)
        api = sdk.responses if client == "openai_responses" else sdk.chat.completions
    method = api.stream if way == "helper" else api.create
    options |= {"stream": True} if way == "raw" else {}
    return lambda context: method(**options, **context), client.removesuffix(" beta")


every_client = pytest.mark.parametrize(
    "client", ["openai_chat", "openai_responses", "anthropic", "anthropic beta", "gemini"]
)
every_stream = pytest.mark.parametrize("way", ["helper", "raw"])


@pytest.fixture(autouse=True)
def question(store):
    store.submit("t", user("Weather?"), "q")


def is_streaming(store):
    last = store.messages("t")[-1]
    return (last.status, last.content) == ("streaming", TEXT)


def steps(count, model, format):
    async def handler(turn):
        for _ in range(count):
            for call in await turn.step(model, format):
                await turn.run(call, lambda city: f"Rain in {city}")

    return handler


@every_client
@pytest.mark.parametrize("way", ["helper", "raw", "whole"])
async def test_a_reply_is_shown_as_it_streams_and_then_stored_whole(
    store, async_store, client, way
):
    provider = Trickle(lambda: is_streaming(store))
    model, format = model_of(client, way, provider.http_client)
    await drain(async_store, steps(2, model, format))

    assert states(store) == ["completed"]
    assert shown(store, "t")[1:] == [("assistant", TEXT)] * 2
    paid = [(u.model, u.input_tokens, u.output_tokens) for u in store.usage("t")]
    assert paid == [(MODEL, INPUT_TOKENS, OUTPUT_TOKENS)] * 2
    valid_context(store, format)
    second = json.dumps(provider.requests[1], ensure_ascii=False)
    assert "Rain in Tromsø" in second
    assert "seal" in second or format == "openai_chat"


@every_client
@every_stream
async def test_a_stream_that_breaks_off_is_no_reply(store, async_store, client, way):
    provider = Trickle(lambda: is_streaming(store), cut=True)
    await drain(async_store, steps(1, *model_of(client, way, provider.http_client)))
    assert (store.messages("t")[1:], store.queue()[0].waits_for) == ([], "time")
    assert store.tool_calls("t") == []


@pytest.mark.sweep(sample=2)
@every_client
@every_stream
async def test_a_cancel_closes_the_stream_and_keeps_the_cost_so_far(
    store, async_store, client, way
):
    def cancel_and_stall():
        if is_streaming(store):
            store.cancel("t", "q")

    provider = Trickle(cancel_and_stall)
    await drain(async_store, steps(1, *model_of(client, way, provider.http_client)))
    assert provider.closed.is_set()
    assert states(store) == ["cancelled"]
    reported = [INPUT_TOKENS] if not client.startswith("openai") else []
    assert [usage.input_tokens for usage in store.usage("t")] == reported
