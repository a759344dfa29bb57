"""The examples of docs/worker.md, and the README's agent."""

import asyncio
import json
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import anthropic
import httpx2
import pytest

import turnlog
from tests.docs.test_docs import fences, page, psql  # noqa: F401
from tests.support.durable import PATIENCE_SECONDS
from tests.support.providers import MODEL, anthropic_reply, anthropic_stream
from tests.support.talk import assistant, shown, story, user
from tests.worker.scripts import Script, agent, calling, drain, outputs, states, until, working


def example(heading):
    """The first Python under a heading."""
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", page("docs/worker.md"), re.S)[1]


def claude(request):
    """Asks for a refund, and then repeats its result."""
    last = json.loads(request.content)["messages"][-1]["content"]
    if isinstance(last, str):
        block = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {"order": 7}}
    else:
        block = {"type": "text", "text": last[0]["content"], "citations": []}
    events = anthropic_stream(anthropic_reply(1) | {"content": [block]})
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


@pytest.fixture
def mocked_claude(monkeypatch):
    http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(claude))
    client = partial(anthropic.AsyncAnthropic, api_key="unused", http_client=http_client)
    monkeypatch.setattr(anthropic, "AsyncAnthropic", client)


@pytest.mark.parametrize(("typed", "printed"), [("y", "Refunded order 7."), ("n", "was denied")])
def test_the_readme_agent_does_as_it_is_told(
    mocked_claude, dsn, monkeypatch, capsys, typed, printed
):
    monkeypatch.setenv("TURNLOG_DSN", dsn)
    exec(*fences("README.md", "python"), {"input": lambda question: typed})
    assert printed in capsys.readouterr().out


@pytest.mark.anyio
async def test_the_handler_asks_before_a_refund(mocked_claude, store, dsn_as):
    names = {"DSN": dsn_as("turnlog_service"), "MODEL": MODEL, "TOOL_SCHEMAS": []}
    names["TOOLS"] = {"refund": lambda order: f"Refunded order {order}"}
    exec(example("The worker"), names)
    store.submit("chat-1", user("Refund order 7"))

    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as group:
        running = group.create_task(names["main"]())
        await until(lambda: states(store, "chat-1") == ["waiting"])
        exec(example("Approvals"), {"store": store})
        await until(lambda: states(store, "chat-1") == ["completed"])
        running.cancel()
    assert shown(store, "chat-1")[1:] == [("assistant", "Refunded order 7")]


def test_the_loop_in_sql_ends_with_both_turns_answered(store, psql):  # noqa: F811
    psql(*fences("docs/worker.md", "sql"))
    assert states(store, "chat-2") == ["completed"] * 2
    assert story(store.context("chat-2"))[2:] == [
        ("result", "c1", "Refunded 20 EUR"),
        ("user", "In French"),
        ("assistant", "Remboursé."),
    ]


@pytest.fixture
def recipe(store):
    """Runs a recipe with these names, and returns all its names. "chat-1" has a question."""

    def run(heading, **names):
        names |= {"turnlog": turnlog, "store": store, "TOOLS": {}}
        exec(example(heading), names)
        return SimpleNamespace(**names)

    store.submit("chat-1", user("Go"))
    return run


def said(store):
    return [text for _, text in shown(store, "chat-1")]


@pytest.mark.anyio
async def test_a_rate_limit(store, async_store, recipe):
    waits = [0, 0.01, 0.01]
    search = recipe("A rate limit", QUOTA=SimpleNamespace(seconds_until_free=waits.pop)).search
    model = Script(calling("a", arguments='{"query": "tea"}'), "Done")
    async with working(async_store, agent(model, search)):
        await until(lambda: not store.queue())
    assert (waits, outputs(store, "chat-1")) == ([], ["3 pages mention tea"])


@pytest.mark.anyio
async def test_retry(store, async_store, recipe):
    ran = []
    handler = agent(Script(calling("a"), lambda: 1 / 0, "Done"), lambda q: ran.append(q))
    await drain(async_store, handler)
    assert states(store, "chat-1") == ["failed"]
    recipe("Retry")
    await drain(async_store, handler)
    assert (ran, said(store)) == ([1], ["Go", "Done"])


@pytest.mark.anyio
@pytest.mark.parametrize("is_early", [False, True], ids=["late", "before the hand-off"])
async def test_a_webhook_tool(store, async_store, recipe, is_early):
    jobs, model = [], Script(calling("a"), "Done")

    async def start_export(task_id, call, q):
        jobs.append((task_id, call))
        if is_early:
            names.on_webhook(task_id, call, "/7.csv")

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            await names.export(turn, calls[0])

    names = recipe("A webhook tool", start_export=start_export)
    await drain(async_store, handler)
    assert [entry.waits_for for entry in store.queue()] == ([] if is_early else ["results"])
    names.on_webhook(*jobs.pop(), "/7.csv")
    await drain(async_store, handler)
    assert (jobs, outputs(store, "chat-1")) == ([], ["The export is at /7.csv"])
    assert said(store) == ["Go", "Done"]


@pytest.mark.anyio
async def test_a_sub_agent(store, async_store, recipe):
    lead = Script(calling("a", name="research", arguments='{"question": "Why?"}'), "Done")
    researcher = Script("Because.")
    handler = recipe("A sub-agent", lead=lead, researcher=researcher).handler
    await drain(async_store, handler, concurrency=1)
    assert (researcher.told, outputs(store, "chat-1")) == ([[("user", "Why?")]], ["Because."])
    assert said(store) == ["Go", "Done"]


@pytest.mark.anyio
async def test_a_scheduled_follow_up(store, async_store, recipe):
    model, soon = Script("Sent", "Has it come?"), datetime.now(UTC) + timedelta(seconds=0.3)
    recipe("A scheduled follow-up", in_three_days=soon)
    async with working(async_store, agent(model)):
        await until(lambda: not store.queue())
    assert model.told[-1][-1] == ("user", "Ask whether the parcel has arrived.")
    assert said(store) == ["Go", "Sent", "Has it come?"]
    assert store.messages("chat-1")[-1].created_at >= soon


@pytest.mark.anyio
async def test_a_human_taking_over(store, async_store, recipe):
    model = Script("Back")
    recipe("A human taking over")
    store.append("chat-1", [user("Hi Sam"), assistant("Fixed it.")])
    await drain(async_store, agent(model))
    assert model.told == []
    store.submit("chat-1", user("Thanks"))
    await drain(async_store, agent(model))
    assert said(store) == ["Go", "Hi, this is Sam.", "Hi Sam", "Fixed it.", "Thanks", "Back"]
    assert ("assistant", "Hi, this is Sam.") in model.told[0]


@pytest.mark.anyio
async def test_an_automatic_summary(store, async_store, recipe):
    async def summarise(messages):
        return f"{len(messages)} messages were exchanged."

    store.cancel("chat-1")
    store.append("chat-1", [user("Hi"), assistant("Hello")] * 50)
    model = Script("One", "Two")
    handler = recipe("An automatic summary", model=model, summarise=summarise).handler
    for question in ("First", "Second"):
        store.submit("chat-1", user(question))
        await drain(async_store, handler)
    assert len(model.told[1]) <= 4
    assert "103 messages were exchanged." in model.told[1][0][1]
    assert len(said(store)) == 105
