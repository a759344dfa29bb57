"""A shop's agent, which asks before it refunds. Run as many as you like, and kill any."""

import argparse
import asyncio
import itertools
import os
import re
from contextlib import suppress

import turnlog
from turnlog.local import private_dsn


async def look_up(order: int) -> str:
    await asyncio.sleep(10 * options.delay)  # time enough to steer
    return f"Order {order} can be refunded."


async def refund(order: int) -> str:
    return f"Refunded order {order}."


TOOLS = {"look_up": look_up, "refund": refund}
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
SCHEMAS = [{"type": "function", "function": {"name": name, "parameters": ORDER}} for name in TOOLS]
FAILS = itertools.cycle([True, False])


async def handler(turn: turnlog.Turn) -> None:
    model = openai_model if options.openai else scripted_model
    await turn.store.configure(turn.claim.task_id, "You work in a shop.", SCHEMAS, "openai_chat")
    while calls := await turn.step(model, "openai_chat", max_tokens=100_000):
        for call in calls:
            await turn.run(call, TOOLS.get(call.name), ask=call.name == "refund")


def openai_model(context: turnlog.Context):
    return chat.create(model=options.openai, stream=True, **context)


def scripted_model(context: turnlog.Context):
    last = context["messages"][-1]
    said = last["content"]
    if isinstance(said, list):  # it came with files
        said = " ".join(block.get("text") or f"[{block['type']}]" for block in said)
    if order := re.fullmatch(r"(?i)refund order (\d{1,9})", said):
        return call_of("look_up", int(order[1]))
    if order := re.fullmatch(r"Order (\d{1,9}) can be refunded.", said):
        return call_of("refund", int(order[1]))
    if said.lower() == "fail" and next(FAILS):
        raise RuntimeError("the script says so")
    return slowly(said if last["role"] == "tool" else f"You said: {said}")


def call_of(name: str, order: int):
    function = {"name": name, "arguments": f'{{"order": {order}}}'}
    call = {"id": f"{name}_{order}", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


async def slowly(text: str):
    for word in re.findall(r"\S+\s*", text):
        await asyncio.sleep(options.delay)
        yield word


async def main() -> None:
    async with turnlog.AsyncStore(os.environ.get("TURNLOG_DSN") or private_dsn()) as store:
        await turnlog.Worker(store, handler, lease=options.lease).run()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lease", type=float, default=10, help="seconds until a takeover")
parser.add_argument("--delay", type=float, default=0.3, help="seconds for a scripted word")
parser.add_argument("--openai", metavar="MODEL", help="use this model, with OPENAI_API_KEY")
options = parser.parse_args()
if options.openai:
    from openai import AsyncOpenAI

    chat = AsyncOpenAI().chat.completions
with suppress(KeyboardInterrupt):
    asyncio.run(main())
