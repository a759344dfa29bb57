"""Workers that are stopped, killed, or cut off from their database."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest

import turnlog
from tests.support.durable import dsn_of, durable_server, wait_until
from tests.support.needs import CHECKOUT
from tests.support.talk import shown, user
from tests.worker.scripts import states


class Fleet:
    """Starts workers, and reads what they have reported."""

    def __init__(self, directory):
        self.directory, self.started = directory, []
        (directory / "hold").mkdir()

    def start(self, dsn, lease=600, grace=600):
        command = [sys.executable, "-m", "tests.worker.process", dsn, str(lease), str(grace)]
        path = os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "pyshim")])
        with (self.directory / "reports").open("ab") as reports:
            options = {"cwd": self.directory, "env": os.environ | {"PYTHONPATH": path}}
            self.started.append(subprocess.Popen(command, stdout=reports, **options))
        return self.started[-1]

    def reports(self, kind):
        lines = map(json.loads, (self.directory / "reports").read_text().splitlines())
        return [line[1:] for line in lines if line[0] == kind]

    def runs(self):
        return Counter(turn for turn, _ in self.reports("tool"))

    def hold(self, turn):
        """The turn's tool goes on for as long as this file exists."""
        file = self.directory / "hold" / turn
        file.touch()
        return file


@pytest.fixture
def fleet(tmp_path):
    workers = Fleet(tmp_path)
    yield workers
    for process in workers.started:
        process.kill()
        process.wait()


def test_on_sigterm_a_worker_finishes_its_turns_and_claims_no_more(store, dsn_as, fleet):
    hold = fleet.hold("first")
    store.submit("t", user("free"), "first")
    store.submit("t", user("free"), "second")
    worker = fleet.start(dsn_as("turnlog_service"))
    wait_until(fleet.runs)
    worker.terminate()
    hold.unlink()
    assert worker.wait(60) == 0
    assert states(store) == ["completed", "pending"]


def test_on_sigterm_a_worker_gives_up_what_outlasts_its_grace_but_a_guarded_tool(
    store, dsn_as, fleet
):
    holds = {name: fleet.hold(name) for name in ("free", "once")}
    for name in holds:
        store.submit(name, user(name), name)
    worker = fleet.start(dsn_as("turnlog_service"), grace=0.1)
    wait_until(lambda: len(fleet.runs()) == 2)
    worker.terminate()
    wait_until(lambda: states(store, "free") == ["pending"])
    assert (states(store, "once"), worker.poll()) == (["claimed"], None)
    holds["once"].unlink()
    assert worker.wait(60) == 0
    assert states(store, "once") == ["pending"]
    assert [call.state for call in store.tool_calls("once")] == ["answered"]


@pytest.mark.sweep
@pytest.mark.not_on_citus("starts a server of its own")
@pytest.mark.parametrize(("lease", "outage", "claims"), [(600, 0.2, 1), (3, 3.2, 2)])
def test_a_result_that_comes_while_the_database_is_down_is_stored(fleet, lease, outage, claims):
    with durable_server() as server, turnlog.Store(dsn_of(server, "turnlog_service")) as store:
        hold = fleet.hold("before")
        store.submit("t", user("once"), "before")
        worker = fleet.start(dsn_of(server, "turnlog_service"), lease)
        wait_until(fleet.runs)
        server.stop("immediate")
        hold.unlink()
        time.sleep(outage)
        server.start()
        store.submit("other", user("once"), "after")
        wait_until(lambda: states(store) + states(store, "other") == ["completed"] * 2)
        assert shown(store, "t")[1:] == [("assistant", "re before")]
        assert [event.event_type for event in store.events("t")].count("delivery_claimed") == claims
        assert (fleet.runs(), worker.poll()) == ({"before": 1, "after": 1}, None)


def tend(store, denied):
    """As users and an operator would: decide what is asked, and answer what was lost."""
    for entry in store.queue():
        if entry.delivery_status in ("waiting", "outcome_unknown"):
            for call in store.open_calls(entry.task_id, entry.turn_id):
                if call.approval == "asked":
                    store.decide(entry.task_id, call.call, entry.turn_id not in denied)
                elif call.dispatched and entry.delivery_status == "outcome_unknown":
                    store.answer(entry.task_id, call.call, "Checked by hand")


@pytest.mark.seeded
@pytest.mark.sweep
def test_500_turns_are_each_answered_once_while_workers_are_killed(store, dsn_as, fleet):
    chance = random.Random(os.environ["TURNLOG_SEED"])
    tasks = {f"t{t}": [f"{t}.{n}" for n in range(10)] for t in range(50)}
    tools = {t: chance.choice(["free", "once", "ask"]) for turns in tasks.values() for t in turns}
    denied = {turn for turn, tool in tools.items() if tool == "ask" and chance.random() < 0.3}
    unsent = {task: list(turns) for task, turns in tasks.items()}
    dsn = dsn_as("turnlog_service")
    workers = [fleet.start(dsn, lease=2) for _ in range(2)]
    next_kill = 20

    def has_finished():
        nonlocal next_kill
        busy = {entry.task_id for entry in store.queue()}
        for task, turns in unsent.items():
            if turns and task not in busy:
                busy.add(task)
                store.submit(task, user(tools[turns[0]]), turns.pop(0))
        tend(store, denied)
        if (steps := len(fleet.reports("model"))) >= next_kill:
            workers.pop(0).kill()
            workers.append(fleet.start(dsn, lease=2))
            next_kill = steps + chance.randint(20, 70)
        time.sleep(0.05)
        return not busy

    wait_until(has_finished)

    runs, stored_at, lapses = fleet.runs(), {}, 0
    for task, turns in tasks.items():
        assert states(store, task) == ["completed"] * len(turns)
        assert [text for role, text in shown(store, task) if role == "assistant"] == [
            f"re {turn}" for turn in turns
        ]
        assert [call.turn_id for call in store.tool_calls(task)] == turns
        stored_at |= {call.turn_id: call.result_seq for call in store.tool_calls(task)}
        lapses += sum(event.event_type == "delivery_expired" for event in store.events(task))
    assert [turn for turn, tool in tools.items() if tool != "free" and runs[turn] > 1] == []
    assert [turn for turn, tool in tools.items() if tool == "free" and runs[turn] == 0] == []
    assert denied.isdisjoint(runs)
    assert all(attempt < stored_at[turn] for turn, attempt in fleet.reports("tool"))
    assert {last for _, last in fleet.reports("model")} == {"user", "result"}
    assert lapses >= 10
    print(f"{len(fleet.started) - 2} kills, {lapses} lapsed leases")
