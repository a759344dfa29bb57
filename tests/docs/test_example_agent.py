"""docs/example/agent.mjs, in Node, with the real `pg` and `ai` and a scripted model."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.durable import PATIENCE_SECONDS
from tests.support.needs import CHECKOUT, npm_install
from tests.support.talk import shown, user
from tests.worker.scripts import states

SEVEN = '{"order": 7}'


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("agent")
    npm_install(directory, "pg@8", "ai@6")
    shutil.copy(CHECKOUT / "docs/example/agent.mjs", directory)
    shutil.copy(Path(__file__).with_name("scripted_model.mjs"), directory)
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def worker(project, dsn_as, output, admin):
    """A worker's process, whose model gives these replies. It is killed after the block."""
    server = conninfo_to_dict(dsn_as("turnlog_service"))
    server["database"] = server.pop("dbname")
    env = os.environ | {f"PG{key.upper()}": value for key, value in server.items()}

    @contextmanager
    def started(*replies, lease=60):
        command = ["node", "--import", "./scripted_model.mjs", "agent.mjs"]
        given = env | {"REPLIES": json.dumps(replies), "LEASE_SECONDS": str(lease)}
        with (
            output.open("a") as file,
            subprocess.Popen(command, cwd=project, env=given, stdout=file, stderr=file) as node,
        ):
            try:
                yield
            finally:
                node.kill()

    yield started
    print(output.read_text())
    assert admin.verify() == []


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_streaming(store, text):
    return [(m.status, m.content) for m in store.messages("t")][-1] == ("streaming", text)


def test_it_asks_streams_and_goes_on_after_a_crash_without_refunding_again(store, worker, output):
    store.submit("t", user("Refund order 7"))
    with worker({"text": "Checking.", "calls": [["refund", SEVEN], ["look_up", SEVEN]]}):
        wait_for(lambda: states(store) == ["waiting"])
    [call] = store.open_calls("t")
    assert (call.name, call.arguments, call.approval) == ("refund", {"order": 7}, "asked")
    assert "refunding" not in output.read_text()

    store.decide("t", call.call, True)
    with worker({"text": "It is", "hangs": True}, lease=2):
        wait_for(lambda: is_streaming(store, "It is"))
    with worker({"text": "Refunded."}):
        wait_for(lambda: states(store) == ["completed"])

    assert shown(store, "t")[1:] == [("assistant", "Checking."), ("assistant", "Refunded.")]
    assert output.read_text().count("refunding order 7") == 1
    last_prompt = output.read_text().rpartition("prompt ")[2]
    assert "Refunded order 7." in last_prompt and "lost" in last_prompt
    assert [(u.input_tokens, u.output_tokens) for u in store.usage("t")] == [(11, 7)] * 2


def test_a_call_that_is_cut_off_is_not_run_and_an_overloaded_model_is_asked_again(store, worker):
    store.submit("t", user("Refund order 7"))
    cut = {"calls": [["look_up", SEVEN], ["refund", '{"order": 7']], "finish": "length"}
    with worker(cut, {"status": 529}, {"text": "Sorry."}):
        wait_for(lambda: states(store) == ["completed"])
    assert [call.state for call in store.tool_calls("t")] == ["error", "error"]
    assert shown(store, "t")[1:] == [("assistant", "Sorry.")]


def test_it_goes_on_to_the_next_turn_after_a_cancel_and_after_a_refused_request(store, worker):
    for question in "One", "Two", "Three":
        store.submit("t", user(question), question)
    with worker({"text": "Once", "hangs": True}, {"status": 400}, {"text": "Done."}, lease=3):
        wait_for(lambda: any(m.status == "streaming" for m in store.messages("t")))
        store.cancel("t", "One")
        wait_for(lambda: states(store) == ["cancelled", "failed", "completed"])
