"""What following a stream costs: its writers, the follower, and whoever reads the task later."""

import asyncio
import multiprocessing
import statistics
from contextlib import aclosing, contextmanager

import psycopg

import turnlog
from tests.bench.bulk import copy_task
from tests.bench.report import print_table
from tests.bench.timing import expect, medians, timed
from tests.support.talk import assistant, said, user

WORD, LAST_WORD = " word", " end"
DELTAS_A_SECOND = 400


def _stream(database, store, task, deltas):
    store.append(task, user("Go on."))
    with psycopg.connect(database.service) as connection:
        connection.execute(
            "SELECT turnlog.append_event(%s, 'delta', json_build_object('text', %s::text))"
            " FROM generate_series(1, %s)",
            [task, WORD, deltas],
        )


def _follow_to_the_last_word(dsn, tasks, pipe):
    """Says when every follower has its first rows, then sends the lengths that they end with."""

    async def main():
        async with turnlog.AsyncStore(dsn) as store:
            feeds = [store.follow(task) for task in tasks]
            await asyncio.gather(*map(anext, feeds))
            pipe.send(None)
            pipe.send(await asyncio.gather(*map(last_length, feeds)))

    async def last_length(feed):
        async with aclosing(feed):
            async for changes in feed:
                if (content := changes.redraw[-1].content).endswith(LAST_WORD):
                    return len(content)

    asyncio.run(main())


@contextmanager
def _followed(database, store, tasks, each):
    """The followers have a process of their own, and must end with the whole text."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = (database.service, tasks * each, theirs)
    process = context.Process(target=_follow_to_the_last_word, args=arguments, daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    yield
    for task in tasks:
        store.delta(task, LAST_WORD)
    lengths = [len(store.messages(task)[-1].content) for task in tasks]
    expect("the followers' texts", ours.recv(), lengths * each)
    process.join()


async def followers(lab):
    streams, each, rounds = lab.size(20, least=2), 10, lab.rounds(5)
    short, long = lab.size(500), lab.size(5000)
    with lab.database() as database, turnlog.Store(database.service) as store:
        tasks = {}
        for length in short, long:
            _stream(database, store, str(length), length)
            copy_task(database, str(length), streams - 1)
            found = store.tasks()
            tasks[length] = [task.task_id for task in found if task.last_seq == length + 1]
        database.settle()

        async def sample(length, _):
            times = []
            with _followed(database, store, tasks[length], each):
                for task in tasks[length] * lab.size(30):
                    times.append((await timed(store.delta, task, WORD))[0])
                    await asyncio.sleep(1 / DELTAS_A_SECOND - times[-1] / 1000)
            return statistics.mean(times)

        commit = await medians(tasks, rounds, sample)
    title = f"{streams * each} followers of {streams} streams"
    note = f"The mean at {DELTAS_A_SECOND} deltas a second, as the median of {rounds} runs."
    header = ["ms", *(f"{length:,} deltas long" for length in commit)]
    print_table(title, header, [["a delta's commit", *commit.values()]], note)
    lab.report.compare(
        f"a delta's commit under {title}, {long:,} long", commit[long], f"{short}", commit[short]
    )


async def follower_bytes(lab):
    pieces = [f"{number:05}{WORD * 20}"[:100] for number in range(lab.size(200, least=2))]
    reply = "".join(pieces)
    received = []

    class Metered(turnlog.Store):
        def _run(self, statement):
            read = statement.read
            statement.read = lambda rows: received.extend(rows) or read(rows)
            return super()._run(statement)

    with (
        lab.database() as database,
        turnlog.Store(database.service) as store,
        Metered(database.service) as follower,
    ):
        store.append("t", user("Go on."))
        feed = follower.follow("t", poll=0)
        next(feed)
        for piece in pieces:
            store.delta("t", piece)
            next(feed)
        store.append("t", assistant(reply))
        expect("the reply", next(feed).redraw[0].content, reply)
        feed.close()
    sent, said_kb = sum(map(len, received)) / 1000, len(reply) / 1000
    title = f"bytes to a follower of a reply in {len(pieces)} deltas"
    note = "The rows that the server sends, with a poll after every delta."
    print_table(title.capitalize(), ["KB", "the reply", "sent"], [["", said_kb, sent]], note)
    lab.report.compare(title, sent, "the reply", said_kb, "KB")


async def cancelled(lab):
    deltas = lab.size(15000)
    text = WORD * deltas
    tasks = ("cancelled stream", "one message")
    with lab.database() as database, turnlog.Store(database.service) as store:
        _stream(database, store, tasks[0], deltas)
        store.cancel(tasks[0])
        store.append(tasks[1], [user("Go on."), assistant(text)])
        for task in tasks:
            store.append(task, user("And then?"))
        database.settle()
        reads = {
            "context": (store.context, lambda context: said(context)[1][1]),
            "messages": (store.messages, lambda rows: rows[1].content),
            "feed": (store.feed, lambda feed: feed.parts[1].data.content),
        }
        times = {}
        for name, (read, reply_in) in reads.items():

            async def sample(task, _, read=read, reply_in=reply_in):
                elapsed, result = await timed(read, task)
                expect(f"the reply in {task}", reply_in(result).strip(), text.strip())
                return elapsed

            times[name] = await medians(tasks, lab.rounds(200), sample)
    rows = [[name, *taken.values()] for name, taken in times.items()]
    print_table(f"A reply of {deltas:,} deltas, cancelled", ["ms", *tasks], rows)
    for name, taken in times.items():
        what = f"{name} with a cancelled stream of {deltas:,} deltas"
        lab.report.compare(what, taken[tasks[0]], tasks[1], taken[tasks[1]])
