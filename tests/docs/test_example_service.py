"""The chat service of docs/example, as real processes on the loopback interface."""

import asyncio
import json
import os
import re
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import httpx
import httpx2
import openai
import pytest

import turnlog
from tests.support.needs import CHECKOUT
from tests.support.talk import assistant, said, shown, user

EXAMPLE = CHECKOUT / "docs/example"
LONG = " ".join(f"w{n}" for n in range(300))


@pytest.fixture
def start(dsn_as):
    """Starts one of the example's programs, and kills it after the test."""
    env = os.environ | {"TURNLOG_DSN": dsn_as("turnlog_service")}
    with ExitStack() as stack:

        def started(program, *arguments, **streams):
            command = [sys.executable, EXAMPLE / program, *arguments]
            process = stack.enter_context(subprocess.Popen(command, env=env, **streams))
            stack.callback(process.kill)
            return process

        yield started


@pytest.fixture
def serve(start, tmp_path):
    """Starts a service, and returns its process and a client."""
    with ExitStack() as stack:

        def serving():
            log = tmp_path / "service.log"
            with log.open("w") as output:
                process = start("service.py", "--port=0", stdout=output, stderr=output)
            while not (address := re.search(r"http://127\.0\.0\.1:\d+ ", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            client = httpx.Client(base_url=address[0].strip(), timeout=60, trust_env=False)
            return process, stack.enter_context(client)

        yield serving


@pytest.fixture
def web(serve):
    return serve()[1]


class Browser:
    """Keeps what the page keeps: rows by position, and the last event's id."""

    def __init__(self):
        self.rows, self.headers, self.redrawn = {}, {}, []

    @property
    def messages(self):
        return [row for _, row in sorted(self.rows.items())]

    @property
    def lines(self):
        return [(row["role"], row["content"]) for row in self.messages]

    def watch(self, web, until):
        """Connects, applies events until the rows satisfy `until`, and hangs up."""
        self.redrawn, fields = [], {}
        with web.stream("GET", "/chats/c/events", headers=self.headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            give_up = time.monotonic() + 90
            for line in response.iter_lines():
                assert time.monotonic() < give_up, self.messages
                if line:
                    name, _, value = line.partition(": ")
                    assert name in {"", "id", "data"} - fields.keys()
                    fields[name] = value
                    continue
                event, fields = fields, {}
                if "data" in event:
                    self.apply(event["id"], **json.loads(event["data"]))
                    if until(self.messages):
                        return
        pytest.fail("the stream ended")

    def apply(self, id, redraw, remove):
        self.headers = {"Last-Event-ID": id}
        self.redrawn += redraw
        self.rows = {at: row for at, row in self.rows.items() if at not in remove}
        self.rows |= {row["position"]: row for row in redraw}


def streaming(rows):
    return rows[-1]["status"] == "streaming"


def ended(turn_id):
    return lambda rows: any(row["turn_id"] == turn_id and row["turn_ending"] for row in rows)


def post(web, turn_id, text, path=""):
    return web.post(f"/chats/c/turns{path}", json={"turn_id": turn_id, "text": text})


def exchange(text):
    return [("user", text), ("assistant", f"You said: {text}")]


def test_a_worker_killed_mid_stream_is_replaced_and_a_client_catches_up(serve, start, store, admin):
    service, web = serve()
    browser = Browser()
    doomed = start("worker.py", "--lease=3", "--delay=0.2")
    post(web, "1", "Hi")
    browser.watch(web, ended("1"))
    post(web, "2", LONG)
    browser.watch(web, streaming)
    doomed.kill()
    service.kill()
    partial_reply = browser.messages[-1]
    assert f"You said: {LONG}".startswith(partial_reply["content"])

    start("worker.py", "--delay=0")
    browser.watch(serve()[1], ended("2"))

    assert browser.lines == exchange("Hi") + exchange(LONG)
    assert partial_reply["position"] not in browser.rows
    assert {row["turn_id"] for row in browser.redrawn} == {"2"}
    assert browser.lines == shown(store, "c") == said(store.context("c"))
    assert "delivery_expired" in [event.event_type for event in store.events("c")]
    assert admin.verify() == []


def test_stop_keeps_the_partial_reply_and_regenerate_replaces_it(web, start, store, admin):
    browser = Browser()
    start("worker.py", "--delay=0.2")
    post(web, "1", LONG)
    browser.watch(web, streaming)
    stops = [web.post("/chats/c/turns/1/stop") for _ in range(2)]
    assert [stop.status_code for stop in stops] == [200, 200]
    browser.watch(web, ended("1"))
    assert [row["status"] for row in browser.messages] == ["complete", "interrupted"]
    assert browser.lines == said(store.context("c"))

    receipt = post(web, "2", "Shorter", "/1/regenerate").json()
    browser.watch(web, ended("2"))
    assert post(web, "2", "Shorter", "/1/regenerate").json() == receipt
    assert browser.lines == exchange("Shorter") == shown(store, "c")
    assert web.post("/chats/c/turns/2/stop").status_code == 409
    assert admin.verify() == []


def test_a_retry_adds_nothing_and_a_refusal_changes_nothing(web, store):
    first, again = post(web, "1", "Hi"), post(web, "1", "Hi")
    assert (again.status_code, again.json()) == (202, first.json())
    refusals = [
        (post(web, "1", "Other words"), 409),
        (post(web, "", "Hi"), 422),
        (post(web, "a\0", "Hi"), 422),
        (post(web, "x" * 600, "Hi"), 413),
        (post(web, "1", "Hi", "/1/regenerate"), 409),
        (post(web, "", "Hi", "/1/regenerate"), 422),
        (post(web, "2", "Hi", "/9/regenerate"), 404),
        (web.post("/chats/c/turns/9/stop"), 404),
        (web.get("/chats/c/events", headers={"Last-Event-ID": "x"}), 422),
        (web.get("/", headers={"Host": "elsewhere.invalid"}), 400),
    ]
    assert [got.status_code for got, _ in refusals] == [status for _, status in refusals]
    assert len(store.events("c")) == 1


def test_users_text_stays_text_in_the_stream(web, start):
    text = "<img src=x onerror=alert(1)>\n\nid: 99\r\nevent: x\rdata: {}\n\n\u2028é😀"
    browser = Browser()
    start("worker.py", "--delay=0")
    post(web, "1", text)
    browser.watch(web, ended("1"))
    assert browser.lines == exchange(text)
    page = web.get("/").text
    assert "textContent: content" in page
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", page)


@pytest.fixture(scope="module")
def worker():
    return runpy.run_path(str(EXAMPLE / "worker.py"))


@pytest.fixture
def answer(worker, store, dsn_as):
    """Has the worker's code answer one submitted turn with a model, renewing all the while."""
    store.submit("c", user("Hi"), "1")
    claim = store.claim("w")

    async def answering(model):
        async with turnlog.AsyncStore(dsn_as("turnlog_service")) as opened:
            await asyncio.wait_for(worker["answer"](opened, claim, model, 0.03), 60)

    return lambda model: asyncio.run(answering(model))


def test_a_silent_model_keeps_its_lease(answer, store):
    granted = store.queue()[0].lease_until

    async def thinking(context):
        while store.queue()[0].lease_until <= granted:
            await asyncio.sleep(0.01)
        yield "At last"

    answer(thinking)
    assert shown(store, "c")[-1] == ("assistant", "At last")


def test_a_stop_reaches_a_silent_model(answer, store):
    async def stuck(context):
        store.cancel("c")
        yield await asyncio.Future()

    with pytest.raises(turnlog.TurnEnded):
        answer(stuck)


def test_a_models_error_fails_the_turn_and_its_words_reach_nobody(answer, store):
    async def broken(context):
        yield "Well"
        raise RuntimeError("key sk-secret")

    answer(broken)
    assert [text for _, text in shown(store, "c")] == ["Hi", "Well", "Task execution failed."]
    assert "reason=RuntimeError" in store.context_json("c")
    assert "sk-secret" not in str(store.events("c"))


def test_a_reply_that_was_stored_is_not_asked_for_again(answer, worker, store):
    store.append("c", assistant("Stored"), attempt=store.queue()[0].attempt)
    answer(partial(worker["scripted_model"], 0))
    assert shown(store, "c") == [("user", "Hi"), ("assistant", "Stored")]
    assert store.messages("c")[0].turn_ending == "completed"


def test_the_openai_model_streams(answer, worker, store):
    def provider(request):
        assert json.loads(request.content)["messages"] == [user("Hi")]
        deltas = [{"role": "assistant"}, {"content": "Hel"}, {"content": "lo"}]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": []})
        return httpx2.Response(200, text="".join(f"data: {json.dumps(c)}\n\n" for c in chunks))

    transport = httpx2.AsyncClient(transport=httpx2.MockTransport(provider))
    client = openai.AsyncOpenAI(api_key="unused", http_client=transport)
    answer(partial(worker["openai_model"], client, "any"))
    assert shown(store, "c") == [("user", "Hi"), ("assistant", "Hello")]
