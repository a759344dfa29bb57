"""Servers and workers that die, and the stores that outlive them."""

import itertools
import json
import random
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import psutil
import psycopg
import pytest
from psycopg import pq

import turnlog
from tests.support import mortal_worker
from tests.support.durable import dsn_of, durable_server, wait_until
from tests.support.needs import CHECKOUT
from tests.support.talk import said, shown, user
from turnlog.local import server_account

pytestmark = pytest.mark.not_on_citus("starts servers of its own")

ROUNDS = 20
WORKERS = 3
POOLED = 10  # all the connections that a Store opens


@pytest.fixture(scope="module")
def server():
    with durable_server() as running:
        yield running


def kill_server(server):
    """SIGKILL every process: one left over could wait for ever on a lock that a dead one held."""
    postmaster = psutil.Process(server.pid)
    postmaster.suspend()  # so that it forks no more
    wait_until(lambda: postmaster.status() == psutil.STATUS_STOPPED)
    for process in (*postmaster.children(), postmaster):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: server.pid is None)


def start_as_child(server):
    """A killed postmaster blocks the next until it is reaped, which init may take seconds to do."""
    settings = server.settings | {
        "listen_addresses": "",
        "unix_socket_directories": server.socket_directory,
    }
    options = [f"--{name}={value}" for name, value in settings.items()]
    command = [server.binaries / "postgres", "-D", server.data, *options]
    child = None

    def ready():
        nonlocal child
        # It exits while a process of the killed server still holds the shared memory.
        if child is None or child.poll() is not None:
            with server.log.open("ab") as log:
                child = subprocess.Popen(command, stderr=log, cwd="/", **server_account())
        return pq.PGconn.ping(server.dsn().encode()) == pq.Ping.OK

    wait_until(ready)
    return child


class Workers:
    def __init__(self, dsn, journal):
        self.dsn, self.journal, self.processes = dsn, journal, []
        self.names = (f"worker{number}" for number in itertools.count())

    def start_one(self):
        command = [sys.executable, "-m", mortal_worker.__name__, self.dsn, next(self.names)]
        with self.journal.open("ab") as journal:
            self.processes.append(subprocess.Popen(command, stdout=journal, cwd=CHECKOUT))

    def kill_oldest(self):
        process = self.processes.pop(0)
        process.kill()
        process.wait()

    def acknowledged(self):
        return self.journal.read_bytes().split(b"\n")[:-1]

    def let_write(self, count):
        target = len(self.acknowledged()) + count

        def written():
            assert all(process.poll() is None for process in self.processes), "a worker failed"
            return len(self.acknowledged()) >= target

        wait_until(written)


def run_and_kill(server, workers):
    chance = random.Random(0)
    server.stop()
    postmaster = start_as_child(server)
    try:
        for _ in range(WORKERS):
            workers.start_one()
        for _ in range(ROUNDS):
            workers.let_write(chance.randrange(10, 40))
            workers.kill_oldest()
            workers.let_write(chance.randrange(5, 20))
            kill_server(server)
            assert postmaster.wait() == -signal.SIGKILL
            workers.start_one()
            postmaster = start_as_child(server)
    finally:
        while workers.processes:
            workers.kill_oldest()
        postmaster.send_signal(signal.SIGINT)
        postmaster.wait()
        server.start()


def drained(store):
    mortal_worker.work(store, "last", report=lambda *_: None)
    return all(entry.delivery_status == "outcome_unknown" for entry in store.queue())


def assert_answered_once_and_in_order(store, task):
    events = store.events(task)
    opened = [e.turn_id for e in events if e.data.get("role") == "user"]
    replies = [(e.turn_id, e.data["content"]) for e in events if e.data.get("role") == "assistant"]
    completed = [e.turn_id for e in events if e.event_type == "turn_completed"]
    unknown = {entry.turn_id for entry in store.queue(task)}
    dispatches = Counter(e.turn_id for e in events if e.event_type == "delivery_dispatched")

    assert len(set(opened)) == len(opened)
    assert completed == [turn for turn in opened if turn not in unknown]
    answered = [turn for turn in opened if turn not in unknown or turn in dict(replies)]
    assert replies == [(turn, f"re {turn}") for turn in answered]
    assert dispatches == Counter(opened if task.startswith("payment") else [])
    assert unknown <= set(dispatches)
    assert said(store.context(task)) == shown(store, task)


@pytest.mark.sweep
def test_killing_the_server_and_workers_loses_nothing_and_repeats_nothing(server, tmp_path):
    workers = Workers(dsn_of(server, "turnlog_service"), tmp_path / "acknowledged")
    run_and_kill(server, workers)
    assert server.log.read_text().count("automatic recovery in progress") == ROUNDS

    with turnlog.Store(dsn_of(server, "turnlog_admin")) as store:
        wait_until(lambda: drained(store))
        log = {
            (task, e.seq): [e.turn_id, e.event_type, e.data]
            for task in mortal_worker.TASKS
            for e in store.events(task)
        }
        completed = {turn for turn, event_type, _ in log.values() if event_type == "turn_completed"}
        for task, seq, turn, event_type, data in map(json.loads, workers.acknowledged()):
            was_reclaimed = event_type == "delta" and turn in completed
            assert was_reclaimed or log.get((task, seq)) == [turn, event_type, data]
        assert any(event_type == "delivery_expired" for _, event_type, _ in log.values())
        for task in mortal_worker.TASKS:
            assert_answered_once_and_in_order(store, task)
        assert store.verify() == []


def restart(server, how):
    if how == "killed":
        kill_server(server)
    else:
        server.stop(how)
    server.start()


def waiting_for_locks(server):
    with psycopg.connect(server.dsn()) as connection:
        query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        return connection.execute(query).fetchone()[0]


def hold(server, *tasks):
    """A connection that holds the tasks' locks, so that the writer of each needs another."""
    holder = psycopg.connect(dsn_of(server))
    for task in tasks:
        turnlog.Store(holder).append_event(task, "trace.held")
    return holder


@pytest.mark.parametrize("how", ["fast", "killed"])
def test_a_pooled_store_carries_on_after_a_restart(server, how):
    tasks = [f"sync-{how}-{number}" for number in range(POOLED)]
    with turnlog.Store(dsn_of(server, "turnlog_service")) as store:
        store.tasks()
        with ThreadPoolExecutor(POOLED) as threads, hold(server, *tasks):
            for task in tasks:
                threads.submit(store.append, task, user("Before"))
            wait_until(lambda: waiting_for_locks(server) == POOLED)
        restart(server, how)
        for task in tasks:
            store.append(task, user("After"))
            assert shown(store, task) == [("user", "Before"), ("user", "After")]


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["fast", "killed"])
async def test_a_pooled_async_store_carries_on_after_a_restart(server, how):
    tasks = [f"async-{how}-{number}" for number in range(POOLED)]
    async with turnlog.AsyncStore(dsn_of(server, "turnlog_service")) as store:
        await store.tasks()
        async with anyio.create_task_group() as writers:
            with hold(server, *tasks):
                for task in tasks:
                    writers.start_soon(store.append, task, user("Before"))
                await anyio.to_thread.run_sync(
                    wait_until, lambda: waiting_for_locks(server) == POOLED
                )
        restart(server, how)
        for task in tasks:
            await store.append(task, user("After"))
            assert [m.content for m in await store.messages(task)] == ["Before", "After"]


def test_a_write_cut_off_by_a_crash_raises_and_its_retry_lands_once(server):
    with turnlog.Store(dsn_of(server, "turnlog_service")) as store, ThreadPoolExecutor() as threads:
        holder = hold(server, "cut")
        write = threads.submit(store.append, "cut", user("Hi"), event_id="key")
        wait_until(lambda: waiting_for_locks(server) == 1)
        restart(server, "immediate")
        holder.close()
        # Not Unavailable, which promises that nothing was sent.
        with pytest.raises(psycopg.OperationalError):
            write.result()
        for _ in range(2):
            assert store.append("cut", user("Hi"), event_id="key").seq == 1


def test_a_store_first_used_while_the_server_is_down_says_so_and_recovers(server):
    with turnlog.Store(dsn_of(server, "turnlog_service")) as store:
        server.stop()
        try:
            with pytest.raises(turnlog.Unavailable):
                store.append("down", user("Hi"))
        finally:
            server.start()
        assert store.append("down", user("Hi")).seq == 1
