"""A worker to be signalled. It prints a line for each model call and each run of a tool.

Usage: python -m tests.worker.process DSN OPTIONS

OPTIONS is JSON: `Worker`'s, and `trouble`, the share of model calls that are refused or hang.
A question is the name of a tool, which the model calls once before it answers.
"""

import asyncio
import json
import os
import random
import sys
import threading
from pathlib import Path

import httpx

import turnlog
from tests.support.talk import calls, story, user

SUB_AGENTS = {"grandparent": "parent", "parent": "once"}
GUARDED = {"once", "ask", "overdue"}
TIMEOUTS = {"hung": 0.2, "hung_thread": 0.2, "overdue": 0.05, "late_webhook": 0.2}


def report(*line):
    """One write to a file opened for appending, so a kill leaves whole lines."""
    os.write(1, json.dumps(line).encode() + b"\n")


def name_of(claim):
    """A sub-agent's task is named for its parent's turn."""
    return claim.task_id if "/" in claim.task_id else claim.turn_id


async def answer(text, hangs):
    for piece in ("re ", text):
        yield piece
        await asyncio.sleep(3600 if hangs else 0.01)


def model_for(turn, trouble):
    def model(context):
        kind, text, *_ = story(context)[-1]
        name = name_of(turn.claim)
        report("model", name, kind)
        luck = random.Random(f"{os.environ['TURNLOG_SEED']} {name} {turn.claim.claims} {kind}")
        if luck.random() < trouble:
            request = httpx.Request("POST", "http://127.0.0.1")
            httpx.Response(429, headers={"Retry-After": "0.05"}, request=request).raise_for_status()
        if kind == "user":
            return calls("openai_chat", name, name=text, arguments="{}")
        return answer(name, hangs=luck.random() < trouble / 10)

    return model


async def use(turn, call):
    name, timeout = name_of(turn.claim), TIMEOUTS.get(call.name)

    async def tool():
        report("tool", name, turn.claim.attempt)
        await asyncio.sleep({"hung": 3600, "overdue": 0.3}.get(call.name, 0.02))
        while Path("hold", name).exists():
            await asyncio.sleep(0.02)
        if call.name == "poison":
            os._exit(1)

    if call.name in SUB_AGENTS:
        await turn.spawn(call, f"{name}/sub", user(SUB_AGENTS[call.name]))
    elif call.name.endswith("webhook"):
        await turn.hand_off(call, timeout)
    elif call.name == "hung_thread":
        await turn.run(call, lambda: threading.Event().wait(), timeout=timeout)
    else:
        await turn.run(
            call, tool, ask=call.name == "ask", once=call.name in GUARDED, timeout=timeout
        )


async def main(dsn, trouble=0, concurrency=4, **options):
    async def handler(turn):
        model = model_for(turn, trouble)
        while made := await turn.step(model, "openai_chat", last_turns=2, timeout=1):
            for call in made:
                await use(turn, call)

    async with turnlog.AsyncStore(dsn) as store:
        await turnlog.Worker(store, handler, concurrency=concurrency, poll=0.05, **options).run()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], **json.loads(sys.argv[2])))
