"""The examples of docs/worker.md, and the README's agent."""

import asyncio
import json
from functools import partial

import anthropic
import httpx2
import pytest

from tests.docs.test_docs import fences, psql  # noqa: F401
from tests.support.durable import PATIENCE_SECONDS
from tests.support.providers import MODEL, anthropic_reply, anthropic_stream
from tests.support.talk import shown, story, user
from tests.worker.scripts import states, until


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
    worker, approval = fences("docs/worker.md", "python")
    exec(worker, names)
    store.submit("chat-1", user("Refund order 7"))

    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as group:
        running = group.create_task(names["main"]())
        await until(lambda: states(store, "chat-1") == ["waiting"])
        exec(approval, {"store": store})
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
