"""Scripted models and handlers, and ways to run a worker within a test."""

import asyncio
from contextlib import asynccontextmanager

import turnlog
from tests.support.durable import PATIENCE_SECONDS
from tests.support.talk import calls, story


class Script:
    """A model that gives these replies in order, and keeps what it was told."""

    def __init__(self, *replies):
        self.replies, self.told = list(replies), []

    def __call__(self, context):
        self.told.append(story(context))
        reply = self.replies.pop(0)
        return reply() if callable(reply) else reply


def agent(model, tool=None, format="openai_chat", window=None, **guards):
    async def handler(turn):
        while calls := await turn.step(model, format, **window or {}):
            for call in calls:
                await turn.run(call, tool, **guards)

    return handler


async def drain(store, handler, **options):
    async with asyncio.timeout(PATIENCE_SECONDS):
        await turnlog.Worker(store, handler, **options).run(until_idle=True)


@asynccontextmanager
async def working(store, handler, **options):
    """A worker that runs during the block, and is then stopped."""
    worker = turnlog.Worker(store, handler, **{"poll": 0.02} | options)
    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as group:
        group.create_task(worker.run())
        yield worker
        worker.stop()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def states(store, task="t"):
    return [message.delivery_status for message in store.messages(task) if message.role == "user"]


def calling(*ids, **options):
    return calls("openai_chat", *ids, **options)


def outputs(store, task="t"):
    return [entry[2] for entry in story(store.context(task)) if entry[0] == "result"]


def events(store, event_type, task="t"):
    return [event for event in store.events(task) if event.event_type == event_type]
