"""What a user feels of a live chat, what that costs, and what it costs when nobody speaks."""

import asyncio
import importlib
import multiprocessing
import statistics
import time
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial

import psutil

import turnlog
from tests.bench.bulk import copy_task
from tests.bench.chats import ours, script
from tests.bench.report import print_table
from tests.bench.timing import expect, medians

COLUMNS = ["first token", "lag", "CPU a turn", "server CPU", "worker CPU", "web CPU"]
RUNS = 5
SCHEMA_BYTES = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'"""


def _main(role, *arguments):
    asyncio.run(role(*arguments))


@contextmanager
def _process(role, *arguments):
    """A process that is ready, and the pipe to it."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_main, args=(role, *arguments, far), daemon=True)
    process.start()
    far.close()
    try:
        near.recv()
        yield psutil.Process(process.pid), near
        process.join(30)
    finally:
        process.kill()


def _cpu_seconds(process):
    """Its own, and that of its children, living or not."""
    for _ in range(100):
        try:
            return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children()])
        except psutil.NoSuchProcess:
            continue
    raise RuntimeError("a process of the benchmark has ended")


def _postmaster(database):
    checkpointer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
    return psutil.Process(database.execute(checkpointer)).parent()


def _measure(lab, system, count):
    """The figures of one run, in milliseconds. It is timed once every chat has had a turn."""
    load = lab.load
    turn_seconds = script.TOKENS / load.token_rate + script.LONGEST_PAUSE / 2
    with lab.database(system.MIGRATED) as database, ExitStack() as stack:
        dsn, chats = system.prepare(database, lab.author.turns(script.EARLIER_TURNS), count)
        database.settle()
        start = lambda role, chats: stack.enter_context(_process(role, dsn, chats, load))  # noqa: E731
        workers = [start(system.work, chats) for _ in range(load.workers)]
        webs = [start(system.serve, chats[n :: load.webs]) for n in range(min(load.webs, count))]
        groups = [[_postmaster(database)], *([each for each, _ in g] for g in (workers, webs))]
        marks = []
        for turns in 2, lab.rounds(5) + 1:
            time.sleep(turns * turn_seconds)
            marks.append([time.monotonic(), *(sum(map(_cpu_seconds, g)) for g in groups)])
        for _, pipe in webs:
            pipe.send(None)
        timings = [timing for _, pipe in webs for timing in pipe.recv()]
        for _, pipe in workers:
            pipe.send(None)
        stack.close()
        system.check(database, len(timings))
    return _figures(timings, *marks)


def _figures(timings, before, after):
    begin, end = before[0], after[0]
    timed = [t for t in timings if t.ended > begin and t.asked < end]
    turns = sum((min(t.ended, end) - max(t.asked, begin)) / (t.ended - t.asked) for t in timed)
    cpu = [(last - first) / turns for first, last in zip(before[1:], after[1:], strict=True)]
    first_token = statistics.median(t.first_token for t in timed)
    seconds = [first_token, statistics.fmean(t.lag for t in timed), sum(cpu), *cpu]
    return dict(zip(COLUMNS, [1000 * value for value in seconds], strict=True))


def _median_figures(runs):
    return {column: statistics.median(run[column] for run in runs) for column in COLUMNS}


async def live(lab):
    load, rows = lab.load, []
    peers = [importlib.import_module("tests.bench.chats.dbos")] if lab.with_dbos else []
    for count in map(lab.size, load.chats):

        async def sample(system, _, count=count):
            return _measure(lab, system, count)

        figures = await medians([ours, *peers], lab.rounds(RUNS), sample, _median_figures)
        rows += [[system.NAME, str(count), *found.values()] for system, found in figures.items()]
        for peer in peers:
            for column in COLUMNS[:4]:
                mine, theirs = figures[ours][column], figures[peer][column]
                what = f"{column}, {count} live chats"
                lab.report.compare(what, mine, peer.NAME, theirs, speedup=True)
    note = (
        f"A turn is a tool call, its result, and {script.TOKENS} tokens at {load.token_rate:g} a"
        " second. The first token is the median time from asking, and lag a token's mean age when"
        f" it arrives. Processes: {load.workers} to work and {load.webs} for the web"
        f"{', where turnlog follows with Store and threads' if load.sync_followers else ''}."
        f" Each figure is the median of {lab.rounds(RUNS)} runs."
    )
    print_table("Live chats", ["ms", "chats", *COLUMNS], rows, note)


async def _bytes_a_turn(lab, reply, count):
    with lab.database() as database:
        database.execute("VACUUM FULL")
        empty = database.execute(SCHEMA_BYTES)
        async with turnlog.AsyncStore(database.service) as store:
            for number in range(count):
                await store.submit(f"chat{number}", script.QUESTION)
            worker = turnlog.Worker(store, ours.handler_for(reply), concurrency=40)
            await worker.run(until_idle=True)
        ours.check(database, count)
        database.execute("VACUUM FULL")
        return (database.execute(SCHEMA_BYTES) - empty) / count


async def disk(lab):
    count, rate = lab.size(200), lab.load.token_rate
    whole = "".join([token async for token in script.tokens(1e9)])
    streamed = await _bytes_a_turn(lab, partial(script.tokens, rate), count) / 1000
    unstreamed = await _bytes_a_turn(lab, lambda: whole, count) / 1000
    note = f"Tables and indexes after {count} turns and VACUUM FULL, with no `prune`."
    header = ["KB a turn", "streamed", "unstreamed"]
    print_table("A streamed turn on disk", header, [["", streamed, unstreamed]], note)
    lab.report.compare("a streamed turn on disk", streamed, "unstreamed", unstreamed, "KB")


async def _statements_a_second(dsn, tasks, seconds, **options):
    statements = []

    class Counting(turnlog.AsyncStore):
        def _run(self, statement):
            statements.append(time.monotonic())
            return super()._run(statement)

    async def follow(feed):
        async with aclosing(feed):
            await anext(feed)

    async with Counting(dsn) as store:
        feeds = [store.follow(task, **options) for task in tasks]
        await asyncio.gather(*map(anext, feeds))
        worker = turnlog.Worker(store, ours.handler_for(str))
        idlers = [asyncio.create_task(job) for job in [worker.run(), *map(follow, feeds)]]
        await asyncio.sleep(1 + seconds)
        count = sum(at > time.monotonic() - seconds for at in statements)
        expect("those who found something to do", [job for job in idlers if job.done()], [])
        for job in idlers:
            job.cancel()
        await asyncio.wait(idlers)
    return count / seconds


async def idle(lab):
    count, seconds = lab.size(1000), lab.rounds(10)
    with lab.database() as database, turnlog.Store(database.service) as store:
        store.append("chat", script.QUESTION)
        copy_task(database, "chat", count - 1)
        tasks = [task.task_id for task in store.tasks(max_rows=count)]
        measure = partial(_statements_a_second, database.service, tasks, seconds)
        nudged, polling = await measure(), await measure(poll=0.2, listen=False)
    title = f"statements a second from an idle worker and {count:,} idle followers"
    rival = "followers that only poll, every 0.2 s"
    print_table(title.capitalize(), ["", "by default", rival], [["", nudged, polling]])
    lab.report.compare(title, nudged, rival, polling, "a second")
