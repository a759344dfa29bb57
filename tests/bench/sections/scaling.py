"""Whether the everyday calls slow down as a conversation, the queue and the log grow."""

import math
from dataclasses import dataclass
from functools import partial

import turnlog
from tests.bench.bulk import copy_task, write_turns
from tests.bench.report import print_table
from tests.bench.text import MESSAGES_A_TURN
from tests.bench.timing import expect, medians, timed
from tests.support.talk import items, user

SHORT_TURNS, FILLER_TURNS, WINDOW, PAGE, NEWS = 30, 25, 12, 50, 3
WARM_UP_ROUNDS = 8


@dataclass(frozen=True)
class Site:
    store: turnlog.Store
    task: str


async def _last_turns(site, _):
    elapsed, context = await timed(site.store.context, site.task, last_turns=WINDOW)
    expect("messages in the window", len(items(context)), WINDOW * MESSAGES_A_TURN)
    return elapsed


async def _page(site, _):
    elapsed, page = await timed(site.store.messages, site.task, last=PAGE)
    expect("messages in the page", len(page), PAGE)
    return elapsed


async def _changes(site, _):
    cursor = site.store.messages(site.task, last=2 * NEWS)[0].seq - 1
    elapsed, changes = await timed(site.store.changes, site.task, cursor)
    expect("rows to redraw", len(changes.redraw), 2 * NEWS)
    return elapsed


async def _append(site, turn):
    calls = [await timed(site.store.append, site.task, message) for message in turn.messages()]
    return sum(elapsed for elapsed, _ in calls) / len(calls)


async def _claim(site, turn, own):
    """Submits as much as it takes, so the queue keeps its length."""
    site.store.submit(site.task if own else turn.call_id + site.task, user(turn.question))
    task = site.task if own else turnlog.ALL
    elapsed, claim = await timed(site.store.claim, "worker", task_id=task)
    site.store.complete(claim.task_id, claim.turn_id, claim.attempt)
    return elapsed


# Reads come first, while the conversations are as they were built.
CALLS = {
    f"context, last {WINDOW} turns": _last_turns,
    f"a page of {PAGE} messages": _page,
    f"changes, {NEWS} turns behind": _changes,
    "append one message": _append,
    "claim": partial(_claim, own=False),
    "claim in that conversation": partial(_claim, own=True),
}


def _fill(lab, database, store, queued, events):
    store.submit("queued", user(lab.author.turn().question))
    write_turns(store, "filler", lab.author.turns(FILLER_TURNS, shrink=10))
    fillers = math.ceil(events / (FILLER_TURNS * MESSAGES_A_TURN))
    with turnlog.Store(database.admin) as admin:
        for task, copies in (("queued", queued), ("filler", fillers)):
            expect("differences in a copy", admin.verify(copy_task(database, task, copies)), [])
    database.settle()


async def _measure(lab, sites, call):
    turns = lab.author.turns(WARM_UP_ROUNDS + lab.rounds(100))
    for turn in turns[:WARM_UP_ROUNDS]:
        for site in sites:
            await call(site, turn)
    turns = turns[WARM_UP_ROUNDS:]
    return list((await medians(sites, len(turns), lambda site, n: call(site, turns[n]))).values())


async def run(lab):
    turns, queued, events = lab.size(10_000, SHORT_TURNS), lab.size(100_000), lab.size(2_000_000)
    with (
        lab.database() as small,
        lab.database() as large,
        turnlog.Store(small.service) as small_store,
        turnlog.Store(large.service) as large_store,
        # A connection for each site, or two would keep one backend warm for each other.
        turnlog.Store(large.service) as long_store,
    ):
        sites = [
            Site(small_store, "8short"),
            Site(large_store, "8short"),
            Site(long_store, "8long"),
        ]
        for site, length in zip(sites, (SHORT_TURNS, SHORT_TURNS, turns), strict=True):
            write_turns(site.store, site.task, lab.author.turns(length))
        _fill(lab, small, small_store, queued=10, events=100)
        _fill(lab, large, large_store, queued, events)
        large.execute("CHECKPOINT")
        rows = [[name, *await _measure(lab, sites, call)] for name, call in CALLS.items()]
    header = ["ms", "small", f"{queued:,} queued tasks, {events:,} events", f"and {turns:,} turns"]
    note = (
        f"Small is a conversation of {SHORT_TURNS} turns and a dozen other tasks. The measured "
        "conversations went through the trigger. The rest are copies of two real tasks (one "
        f"queued, one of {FILLER_TURNS} turns with texts a tenth the size), made by a superuser "
        "with triggers off; `verify` passes on a copy of each."
    )
    print_table("Scaling", header, rows, note)
    for name, base, *grown in rows:
        lab.report.compare(f"{name}, when large", max(grown), "small", base)
