"""Traces, as OpenTelemetry's own SDK exports them."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.talk import FORMATS, response, user
from tests.worker.scripts import Script, agent, calling, drain
from turnlog.worker import spans

pytestmark = pytest.mark.anyio


@pytest.fixture
def exported(monkeypatch):
    """A process can set its global provider only once, so the worker is given this one's tracer."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(spans, "_tracer", provider.get_tracer("turnlog"))
    return exporter.get_finished_spans


def request():
    return spans._tracer.start_as_current_span("POST /chat")


async def test_a_trace_begun_at_submit_goes_on_in_the_worker(store, async_store, exported):
    def query(q):
        with spans._tracer.start_as_current_span("SELECT"):
            return "secret result"

    with request():
        store.submit("t", user("secret question"), "q")
    model = Script(calling("a", arguments='{"q": "secret"}'), response("openai_chat", "secret"))
    await drain(async_store, agent(model, query))
    names = {span.context.span_id: span.name for span in exported()}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in exported()] == [
        ("POST /chat", None),
        ("chat", "invoke_agent"),
        ("SELECT", "execute_tool look_up"),
        ("execute_tool look_up", "invoke_agent"),
        ("chat m", "invoke_agent"),
        ("invoke_agent", "POST /chat"),
    ]
    assert len({span.context.trace_id for span in exported()}) == 1
    assert exported()[3].attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.conversation.id": "t",
        "gen_ai.tool.name": "look_up",
        "gen_ai.tool.call.id": "a",
        "gen_ai.tool.type": "function",
    }
    assert "secret" not in "".join(span.to_json() for span in exported())


@pytest.mark.parametrize("format", FORMATS)
async def test_a_model_call_has_its_tokens(store, async_store, exported, question, format):
    whole = response(format, "Hi", fresh=7, cached=30, output=2)
    await drain(async_store, agent(Script(whole), format=format))
    call = exported()[0]
    counts = [call.attributes[f"gen_ai.usage.{side}_tokens"] for side in ("input", "output")]
    assert (call.kind, counts) == (SpanKind.CLIENT, [37, 2])
    assert call.attributes["gen_ai.provider.name"]


async def test_an_error_leaves_its_type_and_not_its_text(store, async_store, exported, question):
    def breaks(q=None):
        raise KeyError("secret")

    await drain(async_store, agent(Script(calling("a"), breaks), breaks))
    outcomes = [(s.status.status_code, s.attributes.get("error.type")) for s in exported()]
    assert outcomes == [(StatusCode.UNSET, None)] + [(StatusCode.ERROR, "KeyError")] * 3
    assert "secret" not in "".join(span.to_json() for span in exported())


async def test_a_sub_agent_and_a_woken_turn_stay_in_their_trace(store, async_store, exported):
    model = Script(calling("a"), "Found", "Done")

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            await turn.spawn(calls[0], "child", user("Look"))

    store.append("t", [user("Hi"), {"role": "assistant", "content": "Hello"}])
    with request():
        store.wake("t", "Follow up.")
    await drain(async_store, handler)
    turns = [span for span in exported() if span.name == "invoke_agent"]
    assert sorted(s.attributes["gen_ai.conversation.id"] for s in turns) == ["child", "t", "t"]
    assert len({span.context.trace_id for span in exported()}) == 1


def test_a_submit_that_is_retried_in_another_trace_is_still_a_retry(store, exported):
    receipts = []
    for _ in range(2):
        with request():
            receipts.append(store.submit("t", user("Go"), "q"))
    assert receipts[0] == receipts[1]
