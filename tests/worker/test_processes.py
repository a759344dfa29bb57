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
from tests.support.talk import shown, story, user
from tests.worker.process import GUARDED, SUB_AGENTS
from tests.worker.scripts import states


class Fleet:
    """Starts workers, and reads what they have reported."""

    def __init__(self, directory):
        self.directory, self.started = directory, []
        (directory / "hold").mkdir()

    def start(self, dsn, lease=600, grace=600, **settings):
        settings |= {"lease": lease, "grace": grace}
        command = [sys.executable, "-m", "tests.worker.process", dsn, json.dumps(settings)]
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


def test_a_thread_that_never_returns_does_not_keep_the_process_alive(store, dsn_as, fleet):
    store.submit("t", user("hung_thread"), "q")
    worker = fleet.start(dsn_as("turnlog_service"))
    wait_until(lambda: states(store) == ["completed"])
    worker.terminate()
    assert worker.wait(60) == 0


@pytest.mark.sweep
def test_a_turn_that_kills_its_workers_fails_alone(store, dsn_as, fleet):
    """The healthy tools run until the poison has struck twice, so they are always beside it."""
    tools = {"poison": "poison"} | {f"t{n}": "free" for n in range(9)}
    holds = {task: fleet.hold(task) for task in tools}
    for task, tool in tools.items():
        store.submit(task, user(tool), task)

    def start():
        return fleet.start(dsn_as("turnlog_service"), lease=2, concurrency=10)

    for deaths in (1, 2):
        holds["poison"].touch()
        worker = start()
        wait_until(lambda d=deaths: fleet.runs() == dict.fromkeys(tools, d))
        holds["poison"].unlink()
        worker.wait(60)
    for task in tools.keys() - {"poison"}:
        holds[task].unlink()
    wait_until(lambda: (fleet.started[-1].poll() and start(), not store.queue())[1])
    assert states(store, "poison") == ["failed"]
    assert [states(store, f"t{n}") for n in range(9)] == [["completed"]] * 9
    assert fleet.runs() == dict.fromkeys(tools, 3) | {"poison": 5}


class Users:
    """They ask, decide, send webhooks, and look up the outcome of what was lost."""

    def __init__(self, store, tasks, denied):
        self.store, self.denied = store, denied
        self.unsent = {task: list(turns.items()) for task, turns in tasks.items()}
        self.webhooks = {}

    def act(self):
        """Return the turns that have not ended, or None while there is more to send."""
        queue = self.store.queue()
        busy = {entry.task_id for entry in queue}
        idle = [task for task, turns in self.unsent.items() if turns and task not in busy]
        for task in idle:
            turn, tool = self.unsent[task].pop(0)
            self.store.submit(task, user(tool), turn)
        for entry in queue:
            if entry.waits_for in ("approval", "results", "outcome"):
                for call in self.store.open_calls(entry.task_id, entry.turn_id):
                    self.tend(entry, call)
        for (task, call), due in list(self.webhooks.items()):
            if due < time.monotonic():
                self.store.answer(task, call, "Delivered")
                del self.webhooks[task, call]
        return None if idle or self.webhooks else queue

    def tend(self, entry, call):
        if call.approval == "asked":
            self.store.decide(entry.task_id, call.call, entry.turn_id not in self.denied)
        elif call.name in ("webhook", "late_webhook"):
            self.webhooks.setdefault((entry.task_id, call.call), time.monotonic() + 1)
        elif call.dispatched and entry.waits_for == "outcome":
            self.store.answer(entry.task_id, call.call, "Checked by hand")


def plan(chance):
    """100 tasks of 10 turns. The first turns are all parents, on far fewer slots."""
    usual = ["free", "once", "ask"] * 3 + ["hung", "hung_thread", "overdue"]
    usual += ["webhook", "late_webhook", *SUB_AGENTS]
    tasks = {f"t{t}": {f"{t}.{n}": chance.choice(usual) for n in range(10)} for t in range(100)}
    for t in range(100):
        tasks[f"t{t}"][f"{t}.0"] = chance.choice(list(SUB_AGENTS))
    for t, last in enumerate(["poison"] + ["lost_webhook"] * 5):
        tasks[f"t{t}"][f"{t}.9"] = last
    return tasks


def suffer(server, fleet, users, chance):
    """Kill workers and crash the database until only the lost webhooks are waited for."""

    def start():
        return fleet.start(dsn_of(server, "turnlog_service"), lease=3, trouble=0.1, max_attempts=8)

    workers, blows, next_blow = [start(), start()], Counter(), 50
    deadline = time.monotonic() + 900
    while (queue := users.act()) is None or [e.waits_for for e in queue] != ["results"] * 5:
        assert time.monotonic() < deadline, queue
        if (steps := len(fleet.reports("model"))) >= next_blow:
            next_blow = steps + chance.randint(50, 150)
            if blows.total() % 6 == 5:
                blows["restarts"] += 1
                server.stop("immediate")
                server.start()
            else:
                blows["kills"] += 1
                chance.choice(workers).kill()
        workers = [worker if worker.poll() is None else start() for worker in workers]
        time.sleep(0.1)
    return blows, queue


@pytest.mark.seeded
@pytest.mark.sweep
@pytest.mark.not_on_citus("starts a server of its own")
def test_1000_turns_end_or_wait_for_a_cause_whatever_befalls_them(fleet):
    chance = random.Random(os.environ["TURNLOG_SEED"])
    tasks = plan(chance)
    tools = {turn: tool for turns in tasks.values() for turn, tool in turns.items()}
    denied = {turn for turn, tool in tools.items() if tool == "ask" and chance.random() < 0.3}
    with durable_server(fsync="off") as server, turnlog.Store(dsn_of(server)) as store:
        blows, waiting = suffer(server, fleet, Users(store, tasks, denied), chance)
        assert {tools[entry.turn_id] for entry in waiting} == {"lost_webhook"}
        parents = [turn for turn, tool in tools.items() if tool in SUB_AGENTS]
        for parent in parents:  # it grows
            tools[f"{parent}/sub"] = tool = SUB_AGENTS[tools[parent]]
            tasks[f"{parent}/sub"] = {f"{parent}/sub": tool}
            parents += [f"{parent}/sub"] if tool in SUB_AGENTS else []
        stored_at, moves = {}, Counter()
        for task, turns in tasks.items():
            stored_at |= assert_answered_once(store, task, turns)
            moves.update(event.event_type for event in store.events(task))
        assert store.verify() == []

    runs = fleet.runs()
    assert [turn for turn, tool in tools.items() if tool in GUARDED and runs[turn] > 1] == []
    assert [turn for turn, tool in tools.items() if tool == "free" and runs[turn] == 0] == []
    assert denied.isdisjoint(runs)
    assert all(attempt < (stored_at[turn] or 1e9) for turn, attempt in fleet.reports("tool"))
    assert {last for _, last in fleet.reports("model")} == {"user", "result"}
    assert min(blows["kills"], moves["delivery_expired"], moves["delivery_postponed"]) >= 10
    assert blows["restarts"] >= 3
    print(dict(blows), f"{len(tools)} turns", dict(moves))


def assert_answered_once(store, task, turns):
    """Return the seq of each turn's result."""
    unanswered = {"poison": "failed", "lost_webhook": "waiting"}
    assert states(store, task) == [unanswered.get(tool, "completed") for tool in turns.values()]
    said = [
        m.content for m in store.messages(task) if m.role == "assistant" and m.status != "notice"
    ]
    assert said == [f"re {turn}" for turn, tool in turns.items() if tool not in unanswered]
    results = {e[1]: e[2] for e in story(store.context(task)) if e[0] == "result"}
    for turn, tool in turns.items():
        assert tool not in SUB_AGENTS or results[turn] == f"re {turn}/sub"
    made = store.tool_calls(task)
    return {turn: call.result_seq for turn, call in zip(turns, made, strict=True)}
