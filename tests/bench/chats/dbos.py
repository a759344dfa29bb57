"""DBOS, tuned: a faster queue, a client that listens, and the history in a bare table."""

import asyncio
import time

import psycopg
from dbos import DBOS, DBOSClient
from psycopg.types.json import Json
from psycopg_pool import AsyncConnectionPool

from tests.bench.chats import script
from tests.bench.contenders.base import sqlalchemy_url
from tests.bench.text import flatten
from tests.bench.timing import expect

NAME, MIGRATED = "DBOS", False
QUEUE_SECONDS, STREAM_SECONDS = 0.2, 0.25
INSERT = "INSERT INTO history (chat, message) VALUES (%s, %s)"


def _url(dsn):
    return sqlalchemy_url(dsn, "psycopg").render_as_string()


def _configure(dsn):
    DBOS(
        config={
            "name": "bench",
            "application_version": "1",
            "executor_id": f"worker-{time.monotonic_ns()}",
            "system_database_url": _url(dsn),
            "log_level": "ERROR",
        }
    )


def prepare(database, turns, count):
    chats = [f"chat{number}" for number in range(count)]
    with psycopg.connect(database.superuser) as connection:
        connection.execute(
            "CREATE TABLE history (chat text, id bigserial, message json, PRIMARY KEY (chat, id))"
        )
        rows = [(chat, Json(message)) for chat in chats for message in flatten(turns)]
        connection.cursor().executemany(INSERT, rows)
    return database.superuser, chats


def check(database, turns):
    questions = "SELECT count(*) FROM history WHERE message ->> 'content' = %s"
    expect("the questions", database.execute(questions, [script.QUESTION["content"]]), turns)


def _define_workflow(pool, load):
    async def store(chat, message):
        async with pool.connection() as connection:
            await connection.execute(INSERT, [chat, Json(message)])
        return message

    @DBOS.step()
    async def call_model(chat, question):
        await store(chat, question)
        async with pool.connection() as connection:
            history = "SELECT message FROM history WHERE chat = %s ORDER BY id"
            await (await connection.execute(history, [chat])).fetchall()
        return await store(chat, script.tool_call())

    @DBOS.step()
    async def run_tool(chat, call):
        output = await script.tool()
        await store(chat, {"role": "tool", "tool_call_id": call["id"], "content": output})

    @DBOS.step()
    async def stream_reply(chat):
        text, sent, sent_at = "", 0, 0
        async for token in script.tokens(load.token_rate):
            text += token
            if time.monotonic() - sent_at >= STREAM_SECONDS:
                sent_at = time.monotonic()
                await DBOS.write_stream_async("reply", text[sent:])
                sent = len(text)
        if text[sent:]:
            await DBOS.write_stream_async("reply", text[sent:])
        await store(chat, {"role": "assistant", "content": text})

    @DBOS.workflow(name="turn")
    async def turn(chat, question):
        reply = await call_model(chat, question)
        await run_tool(chat, reply["tool_calls"][0])
        await stream_reply(chat)
        await DBOS.close_stream_async("reply")


async def work(dsn, chats, load, pipe):
    options = {"kwargs": {"autocommit": True}, "min_size": 1, "max_size": 10, "open": False}
    async with AsyncConnectionPool(dsn, **options) as pool:
        _configure(dsn)
        _define_workflow(pool, load)
        DBOS.launch()
        await DBOS.register_queue_async("turns", polling_interval_sec=QUEUE_SECONDS)
        await script.told_to_stop(pipe)
        await asyncio.to_thread(DBOS.destroy)


async def serve(dsn, chats, load, pipe):
    client = DBOSClient(system_database_url=_url(dsn), use_listen_notify=True)

    async def ask(chat, reader):
        options = {"queue_name": "turns", "workflow_name": "turn"}
        handle = await client.enqueue_async(options, chat, script.QUESTION)
        async for text in client.read_stream_async(handle.workflow_id, "reply"):
            reader.take(text)

    await script.converse(ask, chats, load, pipe)
    client.destroy()
