"""A model's passing errors postpone the turn. They come through the providers' real clients."""

import asyncio
import json
import struct
import zlib
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import anthropic
import boto3
import httpx
import httpx2
import openai
import pytest
import urllib3
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from google import genai

import turnlog
from tests.support import providers
from tests.support.talk import shown
from tests.worker.scripts import Script, agent, calling, drain, outputs, states, until, working

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("question")]

FORMATS = ["openai_chat", "openai_responses", "anthropic", "gemini"]


def model_of(format, answer):
    """A streaming model whose HTTP request gets `answer(request)`, with the SDK's retries off."""
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    options = {"api_key": "unused", "http_client": http, "max_retries": 0}
    if format == "gemini":
        sdk = genai.Client(api_key="unused", http_options={"httpx_async_client": http}).aio
        return lambda context: sdk.models.generate_content_stream(model="m", **context)
    if format == "anthropic":
        sdk = anthropic.AsyncAnthropic(**options)
        return lambda context: sdk.messages.stream(model="m", max_tokens=9, **context)
    sdk = openai.AsyncOpenAI(**options)
    api = sdk.responses if format == "openai_responses" else sdk.chat.completions
    return lambda context: api.create(model="m", stream=True, **context)


def status(code, headers=None, **error):
    body = {"error": {"code": code, "message": "No."} | error}
    return lambda request: httpx2.Response(code, headers=headers, json=body)


def stream(*events, then=None):
    async def body():
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            yield f"{name}data: {json.dumps(event)}\n\n".encode()
            await asyncio.sleep(0)
        if then:
            raise then

    headers = {"content-type": "text/event-stream"}
    return lambda request: httpx2.Response(200, headers=headers, content=body())


def refused(request):
    raise httpx2.ConnectError("refused")


async def outcome(store, async_store, model, format="openai_chat", **window):
    """The turn's state, or the seconds for which it is postponed."""
    began = datetime.now(UTC)
    await drain(async_store, agent(model, format=format, window=window), concurrency=1)
    waiting = [entry for entry in store.queue() if entry.waits_for == "time"]
    return (waiting[0].due_at - began).total_seconds() if waiting else states(store)[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "answer",
    [*map(status, (408, 429, 500, 529)), refused, stream(then=httpx2.ReadError("")), stream()],
    ids=["408", "429", "500", "529", "refused", "reset", "closed"],
)
@pytest.mark.sweep(sample=8)
async def test_a_passing_error_postpones_the_turn(store, async_store, format, answer):
    assert await outcome(store, async_store, model_of(format, answer), format) > 0
    assert shown(store, "t") == [("user", "Go")]


@pytest.mark.parametrize("format", FORMATS)
async def test_a_bad_request_fails_the_turn(store, async_store, format):
    assert await outcome(store, async_store, model_of(format, status(400)), format) == "failed"


def failed_response(code):
    response = providers.responses_reply(1) | {"error": {"code": code, "message": "No."}}
    return {"type": "response.failed", "response": response}


@pytest.mark.parametrize(
    ("format", "event", "passes"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, True),
        ("anthropic", {"type": "error", "error": {"type": "invalid_request_error"}}, False),
        ("openai_chat", {"error": {"type": "server_error", "message": "No."}}, True),
        ("openai_chat", {"error": {"code": 502, "message": "No."}}, True),
        ("openai_chat", {"error": {"type": "invalid_request_error", "message": "No."}}, False),
        ("openai_responses", failed_response("rate_limit_exceeded"), True),
        ("openai_responses", failed_response("invalid_prompt"), False),
        ("gemini", {"error": {"code": 503, "status": "UNAVAILABLE"}}, True),
    ],
)
async def test_an_error_within_a_stream_goes_by_its_name(store, async_store, format, event, passes):
    ended = await outcome(store, async_store, model_of(format, stream(event)), format)
    assert ended > 0 if passes else ended == "failed"


RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "900s"}


@pytest.mark.parametrize(
    ("format", "answer"),
    [
        ("anthropic", lambda: status(429, {"Retry-After": "900"})),
        ("openai_chat", lambda: status(429, {"retry-after-ms": "900000", "retry-after": "1"})),
        ("openai_chat", lambda: status(503, {"Retry-After": in_seconds(901)})),
        ("gemini", lambda: status(429, details=[RETRY_INFO])),
    ],
)
async def test_retry_after_is_honoured(store, async_store, format, answer):
    assert 899 < await outcome(store, async_store, model_of(format, answer()), format) < 930


def in_seconds(seconds):
    return format_datetime(datetime.now(UTC) + timedelta(seconds=seconds), usegmt=True)


@pytest.mark.parametrize("said", ["soon", "-5", "nan", "0"])
async def test_a_retry_after_that_makes_no_sense_is_passed_over(store, async_store, said):
    model = model_of("openai_chat", status(429, {"Retry-After": said}))
    assert 0 < await outcome(store, async_store, model) < 60


def exception_frame(name):
    headers = b"".join(
        struct.pack(f"!B{len(key)}sBH", len(key), key, 7, len(value)) + value
        for key, value in ((b":message-type", b"exception"), (b":exception-type", name.encode()))
    )
    frame = struct.pack("!II", len(headers) + 18, len(headers))
    frame += struct.pack("!I", zlib.crc32(frame)) + headers + b"{}"
    return frame + struct.pack("!I", zlib.crc32(frame))


@pytest.mark.parametrize(
    ("code", "body", "least"),
    [
        (429, b"{}", 899),
        (400, b"{}", None),
        (200, exception_frame("throttlingException"), 0),
        (200, exception_frame("validationException"), None),
        (200, urllib3.exceptions.ProtocolError("Connection broken"), 0),
    ],
    ids=["429", "400", "throttled within", "invalid within", "reset"],
)
async def test_bedrocks_errors(store, async_store, monkeypatch, code, body, least):
    class Raw:
        def stream(self):
            if isinstance(body, Exception):
                raise body
            yield body

        def close(self):
            pass

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = boto3.Session("unused", "unused", region_name="us-east-1").client(
        "bedrock-runtime",
        endpoint_url="http://127.0.0.1",
        config=Config(retries={"max_attempts": 0}),
    )
    client.meta.events.register(
        "before-send",
        lambda request, **_: AWSResponse(request.url, code, {"Retry-After": "900"}, Raw()),
    )

    def model(context):
        return client.converse_stream(**turnlog.bedrock_arguments(context, modelId="m"))

    ended = await outcome(store, async_store, model, "bedrock")
    assert ended == "failed" if least is None else ended > least


def rate_limited(seconds="0.01"):
    request = httpx.Request("POST", "http://127.0.0.1")
    httpx.Response(429, headers={"Retry-After": seconds}, request=request).raise_for_status()


async def test_a_refund_before_a_rate_limit_is_made_once_even_after_a_retry(store, async_store):
    refunds, model = [], Script(calling("a"), *[rate_limited] * 10, "Done")
    async with working(async_store, agent(model, lambda q: refunds.append(q), once=True)):
        await until(lambda: states(store) == ["failed"])
        assert model.replies == ["Done"]
        store.retry("t")
        await until(lambda: states(store) == ["completed"])
    assert (refunds, shown(store, "t")[1:]) == ([1], [("assistant", "Done")])


async def test_a_turn_that_is_dispatched_as_a_whole_is_not_tried_again(store, async_store):
    async def handler(turn):
        await turn.store.dispatch("t", "q", turn.claim.attempt)
        await turn.step(Script(rate_limited), "openai_chat")

    await drain(async_store, handler)
    assert states(store) == ["failed"]


async def test_a_handler_may_catch_the_error_and_ask_another_model(store, async_store):
    async def handler(turn):
        with pytest.raises(httpx.HTTPStatusError):
            await turn.step(Script(rate_limited), "openai_chat")
        await turn.step(Script("From the other"), "openai_chat")

    await drain(async_store, handler)
    assert states(store) == ["completed"]


async def test_the_same_error_from_the_handlers_own_code_fails_the_turn(store, async_store):
    async def handler(turn):
        rate_limited()

    await drain(async_store, handler)
    assert states(store) == ["failed"]


async def test_a_silent_model_is_closed_and_its_turn_postponed(store, async_store):
    closed = []

    async def hangs(context):
        try:
            yield "Hel"
            await asyncio.Future()
        finally:
            closed.append(True)

    assert await outcome(store, async_store, hangs, timeout=0.2) > 0
    assert (closed, shown(store, "t")) == ([True], [("user", "Go")])


async def test_a_model_that_sends_anything_is_not_silent(store, async_store):
    async def slow(context):
        for piece in [""] * 8 + ["Done"]:
            await asyncio.sleep(0.1)
            yield piece

    assert await outcome(store, async_store, slow, timeout=0.6) == "completed"


@pytest.mark.parametrize("together", [False, True], ids=["alone", "in a task group"])
async def test_a_tool_may_ask_to_be_run_later_as_often_as_it_likes(store, async_store, together):
    tries, model = [], Script(calling("a"), "Done")

    def tool(q):
        tries.append(q)
        if len(tries) <= 11:
            raise turnlog.Later(timedelta(milliseconds=1))
        return "Ready"

    async def grouped(turn):
        while calls := await turn.step(model, "openai_chat"):
            async with asyncio.TaskGroup() as group:
                group.create_task(turn.run(calls[0], tool))

    async with working(async_store, grouped if together else agent(model, tool)):
        await until(lambda: not store.queue())
    assert (outputs(store), states(store)) == (["Ready"], ["completed"])
