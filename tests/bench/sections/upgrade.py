"""How long an upgrade from revision 0002 holds up a writer, on a small and on a large database."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg

from tests.bench.bulk import copy_task
from tests.bench.lab import Database
from tests.bench.report import print_table
from tests.bench.text import flatten
from tests.bench.timing import expect
from tests.upgrade.old import connect, install
from turnlog import migrate

TURNS = 25
EVENTS_A_TASK = 4 * TURNS
APPEND = "SELECT turnlog.append(%s, %s, event_id => %s)"
QUESTION = json.dumps({"role": "user", "content": "Still there?"})


def _fill(lab, database, events):
    with connect(database.owner) as db:
        install(db, "0002")
        db.execute(APPEND, ["original", json.dumps(flatten(lab.author.turns(TURNS))), None])
    copy_task(database, "original", events // EVENTS_A_TASK - 1)
    database.settle()


def _longest_wait(database, started, done):
    """Appends until `done`, in milliseconds. A call that fails is retried, and its time runs on."""
    longest = stored = 0
    with connect(database.service) as db:
        while not done.is_set():
            began = time.perf_counter()
            arguments = [f"live-{stored // EVENTS_A_TASK}", QUESTION, str(stored)]
            try:
                db.execute(APPEND, arguments)
            except psycopg.Error:
                db.execute(APPEND, arguments)
            longest = max(longest, time.perf_counter() - began)
            stored += 1
            started.set()
            done.wait(0.02)
    return 1000 * longest


def _upgrade(database):
    """The writer's longest wait, and the seconds that it all took, the later work included."""
    database.execute("CHECKPOINT")
    started, done = Event(), Event()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(_longest_wait, database, started, done)
        try:
            started.wait(60)
            began = time.perf_counter()
            migrate.upgrade(database.owner)
            seconds = time.perf_counter() - began
        finally:
            done.set()
    expect("tasks left", database.execute("SELECT count(*) FROM turnlog.upgrade_progress"), 0)
    return writer.result(), seconds


def _measure(lab, events, rounds):
    runs = []
    with lab.cluster.database() as name:
        _fill(lab, Database(lab.cluster, name), events)
        for _ in range(rounds):
            with lab.cluster.database(name) as copy:
                runs.append(_upgrade(Database(lab.cluster, copy)))
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


async def run(lab):
    small, large = (lab.size(events, 2 * EVENTS_A_TASK) for events in (20_000, 2_000_000))
    few, many = _measure(lab, small, lab.rounds(3)), _measure(lab, large, lab.rounds(1))
    header = ["events", "a writer's longest wait, ms", "the whole upgrade, s"]
    note = f"Tasks of {TURNS} turns. The writer appends every 20 ms, also during the later work."
    print_table("Upgrading from 0002", header, [[f"{small:,}", *few], [f"{large:,}", *many]], note)
    what = f"a writer's longest wait in an upgrade, at {large:,} events"
    lab.report.compare(what, many[0], f"at {small:,}", few[0])
