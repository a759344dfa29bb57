"""A worker to be signalled. It prints a line for each model call and each run of a tool.

Usage: python -m tests.worker.process DSN LEASE GRACE

A question is the name of a tool, which the model calls once before it answers.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import turnlog
from tests.support.talk import calls, story


def report(*line):
    """One write to a file opened for appending, so a kill leaves whole lines."""
    os.write(1, json.dumps(line).encode() + b"\n")


async def answer(text):
    for piece in ("re ", text):
        yield piece
        await asyncio.sleep(0.01)


async def handler(turn):
    def model(context):
        kind, text, *_ = story(context)[-1]
        report("model", turn.claim.turn_id, kind)
        if kind == "user":
            return calls("openai_chat", turn.claim.turn_id, name=text, arguments="{}")
        return answer(turn.claim.turn_id)

    async def tool():
        report("tool", turn.claim.turn_id, turn.claim.attempt)
        await asyncio.sleep(0.02)
        while Path("hold", turn.claim.turn_id).exists():
            await asyncio.sleep(0.02)

    while made := await turn.step(model, "openai_chat", last_turns=2):
        for call in made:
            await turn.run(call, tool, ask=call.name == "ask", once=call.name == "once")


async def main(dsn, lease, grace):
    async with turnlog.AsyncStore(dsn) as store:
        options = {"lease": float(lease), "grace": float(grace), "max_attempts": 1000}
        await turnlog.Worker(store, handler, concurrency=4, poll=0.05, **options).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
