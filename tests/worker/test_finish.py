"""Replies that are cut short, through the providers' clients, and tools that must not be."""

import asyncio
import json
import threading

import httpx2
import openai
import pytest

import turnlog
from tests.context.test_gemini_and_bedrock_sdks import bedrock_events, event_frame
from tests.support import providers
from tests.support.checks import NOTICE, valid_context
from tests.support.durable import PATIENCE_SECONDS
from tests.support.finishes import stopped
from tests.support.talk import calls, shown, story, user
from tests.worker.scripts import Script, agent, drain, states, until
from tests.worker.test_bedrock import Converse
from tests.worker.test_streams import model_of

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def question(store, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store.submit("t", user("Go"), "q")


def streaming(*streams):
    """An HTTP client that is answered with these lists of events, in order."""
    waiting = list(streams)

    def answer(request):
        text = "".join(
            (f"event: {event['type']}\n" if "type" in event else "")
            + f"data: {json.dumps(event)}\n\n"
            for event in waiting.pop(0)
        )
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    return httpx2.AsyncClient(transport=httpx2.MockTransport(answer))


def anthropic_events(reason, *content):
    reply = providers.anthropic_reply(1) | {"stop_reason": reason}
    return list(providers.anthropic_stream(reply | {"content": list(content)}))


def gemini_chunks(reason, **said):
    chunks = stopped("gemini", None, **said), stopped("gemini", reason)
    return [chunk | {"responseId": "one"} for chunk in chunks]


def cut_off(format):
    """A stream that reaches its limit within a call, or just after one."""
    if format == "anthropic":
        call = {"type": "tool_use", "id": "a", "name": "refund", "input": {}}
        events = anthropic_events("max_tokens", call)
        events[2]["delta"]["partial_json"] = '{"order": 7, "amount": "12.5'
        return events[:3] + events[4:]
    if format == "openai_chat":
        *events, _, last, usage = providers.chat_stream(providers.chat_reply(1))
        last["choices"][0]["finish_reason"] = "length"
        return [*events, last, usage]
    if format == "openai_responses":
        details = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        *events, last = providers.responses_stream(providers.responses_reply(1) | details)
        return [*events, last | {"type": "response.incomplete"}]
    return gemini_chunks("MAX_TOKENS", call="a")


async def assert_never_runs(store, async_store, first, format):
    ran, models = [], [first, lambda context: "Sorry."]
    handler = agent(lambda context: models.pop(0)(context), lambda **given: ran.append(1), format)
    await drain(async_store, handler)
    *_, told, last = story(valid_context(store, format))
    assert (ran, states(store), last) == ([], ["completed"], ("assistant", "Sorry."))
    assert "has not run, because the reply that made it was cut off" in told[2]


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses", "anthropic", "gemini"])
@pytest.mark.parametrize("way", ["helper", "raw"])
async def test_a_call_that_was_cut_off_does_not_run(store, async_store, format, way):
    await assert_never_runs(store, async_store, *model_of(format, way, streaming(cut_off(format))))


async def test_nor_does_one_for_a_strict_tool(store, async_store):
    sdk = openai.AsyncOpenAI(api_key="unused", http_client=streaming(cut_off("openai_chat")))
    tools = [{"type": "function", "function": {"name": "weather", "strict": True}}]

    def model(context):
        return sdk.chat.completions.stream(model="m", tools=tools, **context)

    await assert_never_runs(store, async_store, model, "openai_chat")


async def test_nor_does_one_from_bedrock(store, async_store):
    class CutOff(Converse):
        def stream(self):
            *events, _, _, _, cost = bedrock_events()
            for event in (*events, ("messageStop", {"stopReason": "max_tokens"}), cost):
                yield event_frame(*event)

    await assert_never_runs(store, async_store, CutOff(), "bedrock")


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "seal"}


@pytest.mark.parametrize(
    ("format", "events", "reason"),
    [
        ("gemini", [stopped("gemini", "MALFORMED_FUNCTION_CALL")], "MALFORMED_FUNCTION_CALL"),
        ("gemini", gemini_chunks("SAFETY"), "refusal (SAFETY)"),
        ("anthropic", anthropic_events("max_tokens", THOUGHT), "length (max_tokens)"),
        ("anthropic", anthropic_events("end_turn"), "empty"),
    ],
)
async def test_no_answer_fails_the_turn(store, async_store, caplog, format, events, reason):
    model, _ = model_of(format, "helper", streaming(events))
    await drain(async_store, agent(model, format=format))
    assert (states(store), shown(store, "t")[1:]) == (["failed"], [("assistant", NOTICE)])
    assert reason in story(valid_context(store, format))[-1][1]
    assert len(store.usage("t")) == 1
    assert "turnlog" not in {record.name.partition(".")[0] for record in caplog.records}


@pytest.mark.parametrize("blocks", [3, 4], ids=["after a result", "after text"])
async def test_the_model_goes_on_after_a_pause(store, async_store, blocks):
    paused = anthropic_events("pause_turn", *providers.anthropic_reply(1)["content"][:blocks])
    answer = anthropic_events("end_turn", {"type": "text", "text": "Rain.", "citations": []})
    model, format = model_of("anthropic", "helper", streaming(paused, answer))
    await drain(async_store, agent(model, format=format))
    assert (states(store), shown(store, "t")[-1]) == (["completed"], ("assistant", "Rain."))


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "blocking"])
@pytest.mark.parametrize("how", ["cancel", "interrupt", "stop"])
async def test_a_guarded_tool_runs_to_its_end(store, async_store, how, is_async):
    runs, left, go_on = [], [], threading.Event()

    def blocking(q):
        runs.append(q)
        go_on.wait(PATIENCE_SECONDS)
        return "Refunded"

    async def awaiting(q):
        runs.append(q)
        await until(go_on.is_set)
        return "Refunded"

    model = Script(calls("openai_chat", "a"), "Done")

    async def handler(turn):
        try:
            await agent(model, awaiting if is_async else blocking, once=True)(turn)
        finally:
            left.append(turn)

    worker = turnlog.Worker(async_store, handler, poll=0.02, grace=0, concurrency=1)
    async with asyncio.timeout(PATIENCE_SECONDS):
        running = asyncio.create_task(worker.run())
        await until(lambda: runs)
        if how == "cancel":
            store.cancel("t", "q")
        elif how == "interrupt":
            store.submit("t", user("Stop"), if_busy="interrupt")
        else:
            worker.stop()
        await until(lambda: left)
        worker.stop()
        assert not (await asyncio.wait([running], timeout=0.1))[0]
        go_on.set()
        await running
    assert (runs, story(store.context("t"))[2]) == ([1], ("result", "a", "Refunded"))
    assert states(store)[0] == ("pending" if how == "stop" else "cancelled")
