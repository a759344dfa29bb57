"""Whether billing and retention slow down as the database grows."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psycopg

import turnlog
from tests.bench.bulk import copy_task
from tests.bench.timing import expect, medians, timed
from tests.support.talk import response, user

FIRST_DAY = datetime(2020, 1, 1, 12, tzinfo=UTC)
RESPONSES_A_TASK, EXPIRED = 10, 100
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
