"""boto3's real client, whose calls and streams block."""

import threading

import boto3
import pytest
from botocore.awsrequest import AWSResponse

import turnlog
from tests.context.test_gemini_and_bedrock_sdks import BLOCKS, bedrock_events, event_frame
from tests.support.durable import PATIENCE_SECONDS
from tests.support.talk import shown, user
from tests.worker.scripts import drain, states, until, working

pytestmark = pytest.mark.anyio

TEXT = "Let me look."


class Converse:
    """A model whose stream stops short of its end until `go_on` is set, and for good if `cut`."""

    def __init__(self, cut=False):
        self.cut, self.go_on, self.closed = cut, threading.Event(), threading.Event()
        session = boto3.Session("unused", "unused", region_name="us-east-1")
        self.client = session.client("bedrock-runtime", endpoint_url="http://127.0.0.1")
        self.client.meta.events.register("before-send", self.answer)

    def __call__(self, context):
        assert threading.current_thread() is not threading.main_thread()
        return self.client.converse_stream(**turnlog.bedrock_arguments(context, modelId="m"))

    def answer(self, request, **_):
        return AWSResponse(request.url, 200, {}, self)

    def stream(self):
        frames = [event_frame(*event) for event in bedrock_events()]
        yield from frames[:-2]
        self.go_on.wait(PATIENCE_SECONDS)
        yield from [] if self.cut else frames[-2:]

    def close(self):
        self.closed.set()


@pytest.fixture(autouse=True)
def question(store, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store.submit("t", user("Weather?"), "q")


def one_step(model):
    async def handler(turn):
        for call in await turn.step(model, "bedrock"):
            await turn.run(call, lambda city: f"Rain in {city}")

    return handler


def is_streaming(store):
    last = store.messages("t")[-1]
    return (last.status, last.content) == ("streaming", TEXT)


def assert_stored_whole(store):
    _, reply, result = turnlog.bedrock_arguments(store.context("t", "bedrock"))["messages"]
    assert reply["content"] == BLOCKS
    assert result["content"][0]["toolResult"]["content"] == [{"text": "Rain in Tromsø"}]
    assert [(u.input_tokens, u.output_tokens) for u in store.usage("t")] == [(11, 7)]
    assert (shown(store, "t")[1:], states(store)) == ([("assistant", TEXT)], ["completed"])


@pytest.mark.parametrize("given", [lambda response: response, lambda response: response["stream"]])
async def test_a_reply_is_shown_as_it_streams_and_then_stored_whole(store, async_store, given):
    model = Converse()
    async with working(async_store, one_step(lambda context: given(model(context)))):
        await until(lambda: is_streaming(store))
        assert [row.content for row in store.reasoning("t")] == ["Hmm."]
        model.go_on.set()
    assert_stored_whole(store)


async def test_an_async_clients_stream_is_taken_too(store, async_store):
    blocking = Converse()
    blocking.go_on.set()

    async def model(context):
        async def events():
            for event in blocking.client.converse_stream(modelId="m", **context)["stream"]:
                yield event

        return {"stream": events()}

    await drain(async_store, one_step(model))
    assert_stored_whole(store)


async def test_a_stream_that_breaks_off_is_no_reply(store, async_store):
    model = Converse(cut=True)
    async with working(async_store, one_step(model)):
        await until(lambda: is_streaming(store))
        model.go_on.set()
    assert (store.messages("t")[1:], store.queue()[0].waits_for) == ([], "time")
    assert store.tool_calls("t") == []


async def test_a_cancel_does_not_wait_for_a_stalled_stream_and_closes_it(store, async_store):
    model = Converse()
    async with working(async_store, one_step(model), grace=PATIENCE_SECONDS):
        await until(lambda: is_streaming(store))
        store.cancel("t", "q")
    assert not model.closed.is_set()
    model.go_on.set()
    assert model.closed.wait(PATIENCE_SECONDS)
    assert states(store) == ["cancelled"]
