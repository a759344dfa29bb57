"""The requests that the service of docs/example answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import pytest

from tests.support.checks import NOTICE
from tests.support.providers import TEXT, chat_reply, chat_stream
from tests.support.talk import shown, user


def send(web, chat="c", **body):
    """The response, of which only a refusal is read."""
    body = {"threadId": "ignored", "runId": uuid4().hex, "messages": []} | body
    with web.stream("POST", f"/chats/{chat}", json=body) as response:
        if response.is_error:
            response.read()
        return response


def post(web, id, text, **more):
    return send(web, messages=[{"id": id, **user(text)}], **more)


def decide(web, call, approved, chat="c"):
    entry = {"interruptId": call, "status": "resolved", "payload": {"approved": approved}}
    return send(web, chat, resume=[entry])


def run(web):
    """The events until the agent is at rest."""
    response = web.post("/chats/c", json={"threadId": "c", "runId": "r", "messages": []})
    assert response.headers["content-type"].startswith("text/event-stream")
    frames = [frame for frame in response.text.split("\n\n") if frame and frame[0] != ":"]
    assert all(len(frame.splitlines()) == 1 for frame in frames)
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def test_a_retry_adds_nothing_and_a_refusal_changes_nothing(web, store):
    assert [post(web, "1", "Hi", runId="a").status_code for _ in range(2)] == [200, 200]
    refusals = [
        (post(web, "2", "Other words", runId="a"), 409),
        (post(web, "", "Hi"), 422),
        (post(web, "2", " "), 422),
        (post(web, "a\0", "Hi"), 422),
        (post(web, "x" * 600, "Hi"), 413),
        (send(web, forwardedProps={"retry": True}), 409),
        (decide(web, "9.1", True), 404),
        (decide(web, "9.1", "perhaps"), 422),
        (web.post("/chats/c/switch", json={"turn": "9"}), 404),
        (web.get("/chats/c/files/1.1"), 404),
        (web.get("/", headers={"Host": "elsewhere.invalid"}), 400),
    ]
    assert [got.status_code for got, _ in refusals] == [status for _, status in refusals]
    assert len(store.events("c")) == 1


def test_stop_ends_every_turn_of_its_chat_and_no_other(web, store):
    store.submit("other", user("Hi"))
    for turn_id in "12":
        post(web, turn_id, "Hi")
    assert [web.post("/chats/c/stop").status_code for _ in range(2)] == [200, 200]
    assert [message.turn_ending for message in store.messages("c")] == ["cancelled"] * 2
    assert [entry.task_id for entry in store.queue()] == ["other"]


def test_a_call_is_decided_once_and_only_from_its_own_chat(web, start, store):
    start("worker.py", "--delay=0")
    post(web, "1", "Refund order 7")
    (asked,) = run(web)[-1]["outcome"]["interrupts"]
    store.append("other", user("Hi"))
    assert decide(web, asked["id"], True, "other").status_code == 404
    answers = [decide(web, asked["id"], approved) for approved in (True, True, False)]
    assert [answer.status_code for answer in answers] == [200, 200, 409]
    run(web)
    assert shown(store, "c")[-1] == ("assistant", "Refunded order 7.")


def test_users_text_stays_text_in_the_stream(web, start):
    text = "<img src=x onerror=alert(1)>\n\nid: 99\r\nevent: x\rdata: {}\n\n\u2028é😀"
    start("worker.py", "--delay=0")
    post(web, "1", text)
    run(web)
    _, snapshot, _ = run(web)
    assert [message["content"] for message in snapshot["messages"]] == [text, f"You said: {text}"]


@pytest.fixture
def openai_requests(monkeypatch):
    """OpenAI's place is taken by a server that streams one reply, and refuses the next."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            is_first = len(requests) == 1
            self.send_response(200 if is_first else 401)
            self.end_headers()
            chunks = "".join(f"data: {json.dumps(c)}\n\n" for c in chat_stream(chat_reply(1)))
            self.wfile.write(chunks.encode() if is_first else b"key sk-secret")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield requests
        server.shutdown()


def test_the_openai_model_streams_and_its_error_reaches_nobody(web, start, store, openai_requests):
    start("worker.py", "--openai=any")
    post(web, "1", "Hi")
    assert run(web)[-1] == {"type": "RUN_ERROR", "message": NOTICE}
    first, second = openai_requests
    assert first["messages"] == [{"role": "system", "content": "You work in a shop."}, user("Hi")]
    assert [tool["function"]["name"] for tool in first["tools"]] == ["look_up", "refund"]
    assert "There is no tool named weather" in second["messages"][-1]["content"]
    assert [text for _, text in shown(store, "c")] == ["Hi", TEXT, NOTICE]
    assert "sk-secret" not in str(store.events("c"))
