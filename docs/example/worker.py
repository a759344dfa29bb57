"""Claims a turn, streams its reply, and repeats. Run as many as you like, and kill any."""

import argparse
import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg

import turnlog
from turnlog.local import private_dsn

Model = Callable[[turnlog.Context], AsyncIterator[str]]

# Stopped, regenerated, erased, or given to another worker.
NO_LONGER_OURS = (turnlog.TurnEnded, turnlog.StaleAttempt, turnlog.TaskErased)


async def scripted_model(delay: float, context: turnlog.Context) -> AsyncIterator[str]:
    for word in re.findall(r"\S+\s*", f"You said: {context['messages'][-1]['content']}"):
        await asyncio.sleep(delay)
        yield word


async def openai_model(client: Any, name: str, context: turnlog.Context) -> AsyncIterator[str]:
    async with await client.chat.completions.create(model=name, stream=True, **context) as stream:
        async for chunk in stream:
            if chunk.choices and (text := chunk.choices[0].delta.content):
                yield text


async def reply(store: turnlog.AsyncStore, claim: turnlog.Claim, model: Model) -> None:
    context = await store.context(claim.task_id, "openai_chat")
    if context["messages"][-1]["role"] == "assistant":
        return  # an earlier attempt stored its reply, and died before it could complete
    pieces = []
    async for piece in model(context):
        pieces.append(piece)
        await store.delta(claim.task_id, piece, attempt=claim.attempt)
    message = {"role": "assistant", "content": "".join(pieces)}
    await store.append(claim.task_id, message, attempt=claim.attempt)


async def answer(
    store: turnlog.AsyncStore, claim: turnlog.Claim, model: Model, lease: float
) -> None:
    turn = (claim.task_id, claim.turn_id, claim.attempt)
    replying = asyncio.create_task(reply(store, claim, model))
    try:
        while not (await asyncio.wait([replying], timeout=lease / 3))[0]:
            await store.renew(*turn)
        replying.result()
    except (*NO_LONGER_OURS, turnlog.Unavailable, psycopg.OperationalError):
        raise  # not the turn's fault
    except Exception as error:
        logging.exception("turn %r of chat %r failed", claim.turn_id, claim.task_id)
        await store.fail(*turn, step="model", reason=type(error).__name__)
    else:
        await store.complete(*turn)
    finally:
        replying.cancel()


async def work(model: Model, lease: float) -> None:
    async with turnlog.AsyncStore(os.environ.get("TURNLOG_DSN") or private_dsn()) as store:
        while True:
            if claim := await store.claim(f"worker-{os.getpid()}", lease):
                with suppress(*NO_LONGER_OURS):
                    await answer(store, claim, model, lease)
            else:
                await asyncio.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lease", type=float, default=10, help="seconds until a takeover")
    parser.add_argument("--delay", type=float, default=0.3, help="seconds for a scripted word")
    parser.add_argument("--openai", metavar="MODEL", help="use this model, with OPENAI_API_KEY")
    options = parser.parse_args()
    model: Model = partial(scripted_model, options.delay)
    if options.openai:
        from openai import AsyncOpenAI

        model = partial(openai_model, AsyncOpenAI(), options.openai)
    with suppress(KeyboardInterrupt):
        asyncio.run(work(model, options.lease))
