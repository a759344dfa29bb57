"""The service of docs/front-end.md, and the real clients in Node."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import uvicorn
from fastapi import HTTPException

from tests.docs.test_docs import fences
from tests.support.checks import held
from tests.support.needs import npm_install
from tests.support.talk import assistant, calls
from turnlog.ui import ag_ui, ai_sdk, relay

AWKWARD = 'a\n\ndata: {"type":"error"}\r\n\r\n: \u2028\u2029 </script> \\n é😀 '
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def reply(store, turn, text):
    store.append("t", assistant(text), attempt=turn.attempt)
    store.complete(*held(turn))


def make_calls(store, turn, *ids):
    """The handles of a new reply's calls to look_up."""
    store.append("t", calls("openai_chat", *ids), attempt=turn.attempt)
    return [call.call for call in store.open_calls("t", turn.turn_id)]


def hand_off(store, turn, call):
    store.hand_off("t", call, turn.attempt)
    assert store.proceed(*held(turn)).action == "stop"


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    directory = tmp_path_factory.mktemp("npm")
    usual = f"ai@{os.environ.get('TURNLOG_TEST_AI', 6)}"
    npm_install(directory, usual, "ai6@npm:ai@6", "ai7@npm:ai@7", "@ag-ui/client@1")
    return shutil.copy(Path(__file__).with_name("page.mjs"), directory)


@pytest.fixture
def options(monkeypatch):
    """Adds keyword arguments to the routes' calls: to all, or to those of some functions."""

    def add(*names, **keywords):
        for module in ai_sdk, ag_ui:
            for name in names or ("respond", "stream", "history"):
                monkeypatch.setattr(module, name, partial(getattr(module, name), **keywords))

    return add


def check_owner(chat):
    if chat != "t":
        raise HTTPException(403)


@pytest.fixture
def service(dsn_as, monkeypatch, options):
    """Its address. It polls quickly, and sends a comment whenever it has nothing else."""
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0)
    options(poll=0.02)
    names = {"dsn": dsn_as("turnlog_service"), "check_owner": check_owner}
    exec("\n".join(fences("docs/front-end.md", "python")), names)
    config = uvicorn.Config(names["app"], log_level="warning", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def show_everything(options):
    options(reasoning=True, payloads=True)


@pytest.fixture
def page(script, service, request):
    """Runs JavaScript, in which `given` is the second argument, and returns its result.

    The exports of the test module's `CLIENT` package are its globals.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", script, request.module.CLIENT], **pipes) as node:

        def run(code, given=None):
            code = f"const given = {json.dumps(given)}; {code}"
            node.stdin.write(f"{json.dumps(code)}\n".encode())
            node.stdin.flush()
            answer = json.loads(node.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["value"]

        try:
            run("globalThis.service = given", service)
            yield run
        finally:
            node.kill()


@pytest.fixture
def claim(store):
    """Waits for the page's turn, as a worker does."""

    def claimed():
        for _ in range(3000):
            if found := store.claim("w"):
                return found
            time.sleep(0.01)
        pytest.fail("no turn was submitted")

    return claimed
