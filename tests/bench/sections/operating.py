"""Whether billing and retention slow down as the database grows, and what billing costs a write."""

import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psycopg

import turnlog
from tests.bench.bulk import copy_task
from tests.bench.lab import Database
from tests.bench.timing import expect, medians, timed
from tests.support.talk import FORMATS, response, user
from tests.upgrade.old import connect, install

FIRST_DAY = datetime(2020, 1, 1, 12, tzinfo=UTC)
RESPONSES_A_TASK, EXPIRED = 10, 100
CLAIM = "SELECT attempt FROM turnlog.claim('worker', task_id => %s)"
APPEND = "SELECT turnlog.append(%s, %s, %s, attempt => %s::int)"
ONE_DAY = "SELECT count(*), sum(input_tokens) FROM turnlog.all_usage WHERE day = %s"


def _chat(store, task, at, responses):
    for number in range(responses):
        store.append(task, user("Hi"), created_at=at)
        store.append(task, response("openai_chat", "Hello", id=str(number)), created_at=at)


async def usage_of_a_day(lab):
    tasks, days = lab.size(60), lab.size(100)
    with ExitStack() as stack:
        connections = []
        for count in (1, days):
            database = stack.enter_context(lab.database())
            with turnlog.Store(database.service) as store:
                for day in range(count):
                    _chat(store, f"day {day}:", FIRST_DAY + timedelta(days=day), RESPONSES_A_TASK)
                    copy_task(database, f"day {day}:", tasks - 1)
            database.settle()
            connections.append(
                stack.enter_context(psycopg.connect(database.admin, autocommit=True))
            )

        async def sample(connection, _):
            elapsed, cursor = await timed(connection.execute, ONE_DAY, [FIRST_DAY.date()])
            expect("responses", cursor.fetchone()[0], tasks * RESPONSES_A_TASK)
            return elapsed

        alone, among = (await medians(connections, lab.rounds(30), sample)).values()
    what = f"all_usage of one day of {tasks * RESPONSES_A_TASK:,} responses, among {days} days"
    lab.report.compare(what, among, "that day alone", alone)


async def expire(lab):
    counts = 1000, lab.size(100_000, 1000)
    with ExitStack() as stack:
        databases = [stack.enter_context(lab.database()) for _ in counts]
        for database, count in zip(databases, counts, strict=True):
            with turnlog.Store(database.service) as store:
                for task, at, copies in (
                    ("idle", FIRST_DAY, EXPIRED),
                    ("busy", None, count - EXPIRED),
                ):
                    _chat(store, task, at, 2)
                    copy_task(database, task, copies - 1)
            database.settle()
        connections = [stack.enter_context(psycopg.connect(each.admin)) for each in databases]

        async def sample(connection, _):
            elapsed, expired = await timed(turnlog.Store(connection).expire, timedelta(days=30))
            expect("chats expired", expired, EXPIRED)
            connection.rollback()
            return elapsed

        few, many = (await medians(connections, lab.rounds(9), sample)).values()
    lab.report.compare(f"expire {EXPIRED} chats among {counts[1]:,}", many, "among 1,000", few)


async def against_the_release(lab):
    """Through SQL, since today's client asks for today's schema."""
    with lab.database() as today, lab.cluster.database() as name, ExitStack() as stack:
        released = Database(lab.cluster, name)
        with connect(released.owner) as db:
            install(db, "0002")
        connections = [stack.enter_context(connect(each.service)) for each in (released, today)]
        turns = lab.author.turns(lab.rounds(300))

        async def sample(case, number):
            db, format = case
            task, turn = f"{format} {number // 10}", turns[number]
            question = json.dumps(user(turn.question, format))
            db.execute("SELECT turnlog.submit(%s, %s, format => %s)", [task, question, format])
            (attempt,) = db.execute(CLAIM, [task]).fetchone()
            reply = response(format, turn.reply, turn.call_id, fresh=200, cached=9000, output=150)
            elapsed, _ = await timed(db.execute, APPEND, [task, json.dumps(reply), format, attempt])
            db.execute("SELECT turnlog.complete(%s, attempt => %s)", [task, attempt])
            return elapsed

        cases = [(db, format) for format in FORMATS for db in connections]
        figures = await medians(cases, len(turns), sample)
    for format in FORMATS:
        before, now = (figures[db, format] for db in connections)
        lab.report.compare(f"append a whole {format} response", now, "release 0.2.0", before)
