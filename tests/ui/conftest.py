"""The service of docs/front-end.md, and the real clients in Node."""

import json
import shutil
import socket
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import uvicorn

from tests.docs.test_docs import fences
from tests.support.needs import npm_install
from turnlog.ui import ag_ui, ai_sdk, relay

AWKWARD = 'a\n\ndata: {"type":"error"}\r\n\r\n: \u2028\u2029 </script> \\n é😀 '


@pytest.fixture(scope="session")
def script(tmp_path_factory):
    directory = tmp_path_factory.mktemp("npm")
    npm_install(directory, "ai@6", "@ag-ui/client@1")
    return shutil.copy(Path(__file__).with_name("page.mjs"), directory)


@pytest.fixture
def service(dsn_as, monkeypatch):
    """Its address. It polls quickly, and sends a comment whenever it has nothing else."""
    monkeypatch.setattr(relay, "KEEP_ALIVE_SECONDS", 0)
    for module in ai_sdk, ag_ui:
        monkeypatch.setattr(module, "stream", partial(module.stream, poll=0.02))
    names = {"dsn": dsn_as("turnlog_service")}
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
def show_everything(monkeypatch):
    for module in ai_sdk, ag_ui:
        for name in "stream", "history":
            asking = partial(getattr(module, name), reasoning=True, payloads=True)
            monkeypatch.setattr(module, name, asking)


@pytest.fixture
def page(script, service):
    """Runs JavaScript, in which `given` is the second argument, and returns its result."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", script], **pipes) as node:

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
