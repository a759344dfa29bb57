"""Whether search and the conversation list slow down among other people's conversations."""

import math
from contextlib import ExitStack

import psycopg

import turnlog
from tests.bench.bulk import copy_task, write_turns
from tests.bench.report import print_table
from tests.bench.text import MESSAGES_A_TURN, flatten
from tests.bench.timing import expect, medians, timed
from tests.support.talk import user

TURNS_A_TASK, SHOWN_A_TURN, PAGE = 50, 2, 20
NEEDLE = "Does the warranty cover a technician for the zeppelin?"
QUERIES = {"a rare word": "zeppelin", "two ordinary words": "warranty technician"}
INDEX = """CREATE INDEX transcript_search ON turnlog.transcript
           USING gin (turnlog.search_keys(tenant, task_id, content)) WITH (fastupdate = off)"""
MAKE_TASKS = """
SELECT turnlog.append_event(md5(n::text), 'task_described', '{"owner": "ann"}'),
       turnlog.append(md5(n::text), '[{"role": "user", "content": "Hi"},
                                      {"role": "assistant", "content": "Hello"}]')
FROM generate_series(%s::int, %s::int) n"""


def _fill(lab, database, conversations, events):
    with turnlog.Store(database.service) as store:
        for number, messages in enumerate(conversations):
            store.describe(f"8own{number}", owner="ann")
            store.append(f"8own{number}", messages)
        if events:
            store.describe("filler", owner="bob")
            write_turns(store, "filler", lab.author.turns(TURNS_A_TASK, shrink=10))
            store.append("filler", user(NEEDLE))
            copy_task(database, "filler", math.ceil(events / (TURNS_A_TASK * MESSAGES_A_TURN)))


async def _search(lab, stores, query):
    wanted = [(hit.task_id, hit.position) for hit in stores[0].search(query, "ann")]
    expect("any hit", wanted != [], True)

    async def sample(store, _):
        elapsed, hits = await timed(store.search, query, "ann")
        expect("hits", [(hit.task_id, hit.position) for hit in hits], wanted)
        return elapsed

    return list((await medians(stores, lab.rounds(30), sample)).values())


async def search(lab):
    tasks, events = lab.size(10_000 / SHOWN_A_TURN / TURNS_A_TASK), lab.size(2_000_000)
    conversations = [flatten(lab.author.turns(TURNS_A_TASK)) for _ in range(tasks)]
    for messages in conversations[::20]:
        messages.append(user(NEEDLE))
    with ExitStack() as stack:
        databases = [stack.enter_context(lab.database()) for _ in range(3)]
        for database, others in zip(databases, (0, events, events), strict=True):
            _fill(lab, database, conversations, others)
        databases[-1].execute(INDEX)
        for database in databases:
            database.settle()
        stores = [stack.enter_context(turnlog.Store(database.service)) for database in databases]
        rows = [[name, *await _search(lab, stores, query)] for name, query in QUERIES.items()]
    print_table(
        f"Search over one owner's {tasks * TURNS_A_TASK * SHOWN_A_TURN:,} messages",
        ["ms", "alone", f"among {events:,} events", "with the index"],
        rows,
        "The other events are copies of one task of another owner, with texts a tenth the size. "
        "Each copy has a message that matches too.",
    )
    for name, alone, among, indexed in rows:
        lab.report.compare(f"search for {name}, among others", among, "alone", alone)
        lab.report.compare(f"search for {name}, indexed", indexed, "no index", among, speedup=True)


def _make_tasks(database, count):
    with psycopg.connect(database.service, autocommit=True) as connection:
        for first in range(0, count, 500):
            connection.execute(MAKE_TASKS, [first, min(first + 500, count) - 1])
    database.settle()


async def _page(lab, befores, owner):
    async def sample(store, _):
        elapsed, page = await timed(store.tasks, owner, before=befores[store], max_rows=PAGE)
        expect("tasks in the page", len(page), PAGE)
        return elapsed

    return list((await medians(befores, lab.rounds(200), sample)).values())


async def task_list(lab):
    counts = 100, lab.size(100_000, 100)
    with ExitStack() as stack:
        middles = {}
        for count in counts:
            database = stack.enter_context(lab.database())
            _make_tasks(database, count)
            store = stack.enter_context(turnlog.Store(database.service))
            middles[store] = store.tasks(max_rows=count // 2)[-1]
        rows = [
            [f"{whose} {which} page", *await _page(lab, befores, owner)]
            for whose, owner in (("an owner's", "ann"), ("a tenant's", turnlog.ALL))
            for which, befores in (("first", dict.fromkeys(middles)), ("middle", middles))
        ]
    header = ["ms", *(f"among {count:,}" for count in counts)]
    note = "One owner has them all, and they were written as fast as the trigger allows."
    print_table(f"A page of {PAGE} tasks", header, rows, note)
    for name, few, many in rows:
        lab.report.compare(f"{name} of tasks, among {counts[1]:,}", many, "among 100", few)
