"""What the model says and the users do, whichever system is in between."""

import asyncio
import json
import random
import statistics
import time
import uuid
from dataclasses import dataclass
from typing import NamedTuple

from tests.bench.text import Author
from tests.bench.timing import expect

TOKENS = 100
EARLIER_TURNS = 20
LONGEST_PAUSE = 0.4
SAMPLE = Author("live").turn()
QUESTION = {"role": "user", "content": SAMPLE.question}


@dataclass(frozen=True)
class Load:
    """The options of the section."""

    chats: tuple = (40, 200)
    token_rate: float = 50
    workers: int = 1
    webs: int = 1
    sync_followers: bool = False


def tool_call():
    function = {"name": SAMPLE.tool, "arguments": json.dumps(SAMPLE.arguments)}
    call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


async def tool(**_):
    return SAMPLE.result


async def tokens(rate):
    """Each has its number and the time when it was due, as a model waits for no slow reader."""
    started = time.monotonic()
    for number in range(TOKENS):
        due = started + number / rate
        if (wait := due - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        yield f" {number}@{due:.4f}"


class Timing(NamedTuple):
    asked: float
    ended: float
    first_token: float
    lag: float


class Reader:
    """One reply, as it reaches the user."""

    def __init__(self):
        self._asked, self._pieces = time.monotonic(), []

    def take(self, text):
        if text:
            self._pieces.append((time.monotonic(), text))

    def timing(self):
        got = [(at, *token.split("@")) for at, text in self._pieces for token in text.split()]
        expect("the tokens", [int(number) for _, number, _ in got], list(range(TOKENS)))
        lag = statistics.fmean(at - float(due) for at, _, due in got)
        return Timing(self._asked, time.monotonic(), got[0][0] - self._asked, lag)


async def told_to_stop(pipe):
    """Tell the benchmark that this process is ready, and wait for its word."""
    pipe.send(None)
    await asyncio.to_thread(pipe.recv)


async def converse(ask, chats, load, pipe):
    """Keep each chat asking until told to stop, then send every turn's timing."""
    timings, stopping = [], asyncio.create_task(told_to_stop(pipe))

    async def user(chat):
        pick = random.Random(chat)
        await asyncio.sleep(pick.uniform(0, TOKENS / load.token_rate))
        while not stopping.done():
            await ask(chat, reader := Reader())
            timings.append(reader.timing())
            await asyncio.sleep(pick.uniform(0, LONGEST_PAUSE))

    await asyncio.gather(*map(user, chats))
    pipe.send(timings)
