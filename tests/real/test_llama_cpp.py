"""Worker and the real SDKs, against a real model on each of llama.cpp's APIs."""

import itertools
import os
import re
import subprocess
import sys

import anthropic
import httpx2
import openai
import pytest

from tests.docs.test_docs import fences
from tests.real.server import CONTEXT_TOKENS
from tests.support.checks import NOTICE
from tests.support.talk import assistant, shown, user
from tests.worker.scripts import agent, drain, states, until, working

pytestmark = pytest.mark.anyio

FORMATS = ["openai_chat", "openai_responses", "anthropic", "openai_compatible"]
every_api = pytest.mark.parametrize("format", FORMATS)
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
WITHIN_THE_ARGUMENTS = 19
"""So many tokens of a call end just before its first value."""


class Desk:
    """A refund desk on one task. It notes what it has refunded, and each request's status."""

    def __init__(self, url, store, async_store):
        self.store, self.async_store = store, async_store
        self.refunded, self.statuses = [], []
        http = httpx2.AsyncClient(event_hooks={"response": [self.note]}, trust_env=False)
        options = {"api_key": "none", "http_client": http, "max_retries": 0}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        store.configure("t", tools=[{"name": "refund", "input_schema": SCHEMA}], format="anthropic")

    async def note(self, response):
        self.statuses.append(response.status_code)

    def refund(self, order):
        self.refunded.append(order)
        return f"Refunded order {order}."

    def model(self, format, first_limit=40):
        limits = itertools.chain([first_limit], itertools.repeat(40))

        def ask(context):
            request = {"model": "m", **context}
            if format == "anthropic":
                return self.anthropic.messages.stream(max_tokens=next(limits), **request)
            if format == "openai_responses":  # this server's events are too few for .stream()
                create = self.openai.responses.create
                return create(max_output_tokens=next(limits), stream=True, **request)
            return self.openai.chat.completions.stream(
                max_tokens=next(limits), stream_options={"include_usage": True}, **request
            )

        return ask

    async def ask(self, question, format, first_limit=40, **window):
        self.store.submit("t", user(question))
        handler = agent(self.model(format, first_limit), self.refund, format, window)
        await drain(self.async_store, handler)

    def assert_cache_hits(self, since=0):
        """Each prompt begins with all of the one before it."""
        paid = self.store.usage("t")[since:]
        assert len(paid) > 1
        for before, after in itertools.pairwise(paid):
            assert after.cached_tokens >= before.input_tokens > 0


@pytest.fixture
async def desk(url, store, async_store, admin):
    made = Desk(url, store, async_store)
    yield made
    await made.openai.close()
    assert set(made.statuses) == {200}
    assert admin.verify() == []


@every_api
async def test_a_tool_runs_once_in_each_turn_and_the_cache_hits(desk, store, format):
    await desk.ask("Refund order 7", format)
    await desk.ask("Refund order 8", format)
    assert (desk.refunded, states(store)) == ([7, 8], ["completed"] * 2)
    assert shown(store, "t")[-1] == ("assistant", "Order 8 is refunded.")
    desk.assert_cache_hits()


async def test_a_conversation_changes_format_and_keeps_its_cache(desk, store):
    for order, format in enumerate([*FORMATS, "openai_responses"], 4):
        await desk.ask(f"Refund order {order}", format)
    assert (desk.refunded, states(store)) == ([4, 5, 6, 7, 8], ["completed"] * 5)
    desk.assert_cache_hits()


@every_api
async def test_a_cancel_keeps_the_words_so_far_and_the_chat_goes_on(desk, store, format):
    store.configure("t", "You are a storyteller.")
    store.submit("t", user("Tell a long story about a whale."), "story")
    async with working(desk.async_store, agent(desk.model(format, 1500), None, format)):
        await until(lambda: store.messages("t")[-1].status == "streaming")
        store.cancel("t", "story")
    stopped = store.messages("t")[-1]
    assert (stopped.status, bool(stopped.content)) == ("interrupted", True)
    await desk.ask("What is two and two?", format)
    assert states(store) == ["cancelled", "completed"]
    assert stopped.content.strip() in str(store.seen("t", store.usage("t")[-1].seq))


@every_api
async def test_a_call_that_is_cut_off_does_not_run_and_can_be_sent_back(desk, store, format):
    await desk.ask("Refund order 7", format, first_limit=WITHIN_THE_ARGUMENTS)
    first, *later = store.tool_calls("t")
    assert (first.name, first.state) == ("refund", "error")
    assert desk.refunded == [7] * len(later)
    assert (states(store), len(desk.statuses)) == (["completed"], 2 + len(later))


@every_api
async def test_the_chat_goes_on_after_a_failure_with_a_call_open(desk, store, format):
    async def crash(turn):
        assert await turn.step(desk.model(format), format)
        raise ZeroDivisionError

    store.submit("t", user("Refund order 7"))
    await drain(desk.async_store, crash)
    assert shown(store, "t")[-1] == ("assistant", NOTICE)
    await desk.ask("Refund order 8", format)
    assert states(store) == ["failed", "completed"]
    assert "reason=ZeroDivisionError" in str(store.seen("t", store.usage("t")[-1].seq))
    desk.assert_cache_hits()


@every_api
async def test_a_budget_fits_a_history_that_the_server_would_refuse(desk, store, format):
    store.configure("t", "Be brief.")
    for n in range(100):
        store.append("t", [user(f"Where is parcel {n}?"), assistant("It is on its way to you.")])
    whole = {"model": "m", "max_tokens": 1, **store.context("t", "openai_chat")}
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT_TOKENS)):
        await desk.openai.chat.completions.create(**whole)
    desk.statuses.clear()
    for question in "And mine?", "And hers?", "And his?":
        await desk.ask(question, format, max_tokens=1000)
    assert states(store)[-3:] == ["completed"] * 3
    assert all(paid.input_tokens <= 1000 for paid in store.usage("t"))
    desk.assert_cache_hits(since=1)  # the first count that is reported may move the cut


def test_the_readme_s_agent_runs_with_no_key(url, dsn_as, store, tmp_path):
    [commands] = [fence for fence in fences("README.md", "sh") if "llama-server" in fence]
    variables = dict(re.findall(r"(\w+)=(\S+)", commands.replace("http://127.0.0.1:8080", url)))
    (tmp_path / "agent.py").write_text(fences("README.md", "python")[0])
    env = os.environ | variables | {"TURNLOG_DSN": dsn_as("turnlog_service")}
    ran = subprocess.run(
        [sys.executable, tmp_path / "agent.py"], input=b"y\n", env=env, capture_output=True
    )
    assert ran.stdout == b"refund {'order': 7}? Order 7 is refunded.\n", ran.stderr
    assert [call.state for call in store.tool_calls("chat-1")] == ["answered"]
