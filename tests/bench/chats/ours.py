"""turnlog with its default settings, but for room to answer every chat at once."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import turnlog
from tests.bench.bulk import copy_task, write_turns
from tests.bench.chats import script
from tests.bench.timing import expect
from turnlog.ui import ai_sdk

NAME, MIGRATED = "turnlog", True


def prepare(database, turns, count):
    with turnlog.Store(database.service) as store:
        write_turns(store, "chat", turns)
        copy_task(database, "chat", count - 1)
        return database.service, [task.task_id for task in store.tasks(max_rows=count)]


def check(database, turns):
    """Every turn was completed, by the first claim on it."""
    count = "SELECT count(*) FROM turnlog.turns WHERE ending = 'completed' AND claims = 1"
    expect("the turns that were completed at once", database.execute(count), turns)


def handler_for(reply):
    def model(context):
        return reply() if context["messages"][-1]["role"] == "tool" else script.tool_call()

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            for call in calls:
                await turn.run(call, script.tool)

    return handler


async def work(dsn, chats, load, pipe):
    async with turnlog.AsyncStore(dsn) as store:
        handler = handler_for(partial(script.tokens, load.token_rate))
        worker = turnlog.Worker(store, handler, concurrency=len(chats))
        running = asyncio.create_task(worker.run())
        await script.told_to_stop(pipe)
        worker.stop()
        await running


async def _ask(store, chat, reader):
    receipt = await store.submit(chat, script.QUESTION)
    async for piece in ai_sdk.stream(store, chat, receipt):
        events = [json.loads(line[6:]) for line in piece.split(b"\n\n") if b'"text-delta"' in line]
        reader.take("".join(event["delta"] for event in events))


def _ask_blocking(store, chat, reader):
    receipt, held = store.submit(chat, script.QUESTION), 0
    with closing(store.follow(chat, receipt.seq)) as feed:
        for changes in feed:
            for row in changes.redraw:
                if row.role == "assistant":
                    reader.take(row.content[held:])
                    held = len(row.content)
            if any(row.turn_ending for row in changes.redraw):
                return


async def serve(dsn, chats, load, pipe):
    if load.sync_followers:
        with turnlog.Store(dsn) as store, ThreadPoolExecutor(len(chats)) as threads:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, threads)
            await script.converse(partial(in_thread, _ask_blocking, store), chats, load, pipe)
    else:
        async with turnlog.AsyncStore(dsn) as store:
            await script.converse(partial(_ask, store), chats, load, pipe)
