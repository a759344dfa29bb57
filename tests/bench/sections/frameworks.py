"""Whole runs of two frameworks with a scripted model, on turnlog and on their own stores.

A run asks, calls a tool and replies. Only the time spent in the store's methods is counted.
"""

import time
import uuid
from copy import copy

from tests.bench.contenders import peer_class
from tests.bench.report import print_table
from tests.bench.sections.rivals import DATABASE_BYTES
from tests.bench.text import MESSAGES_A_TURN
from tests.bench.timing import expect, medians
from turnlog import AsyncStore


class Ours:
    name = "turnlog"
    migrated = True

    async def open(self, stack):
        self.pooled = await stack.enter_async_context(AsyncStore(self.database.service))


class Clock:
    """Adds up the milliseconds spent in some methods of an object."""

    def __init__(self, target, *methods):
        self.spent = 0
        for name in methods:
            setattr(target, name, self._timing(getattr(target, name)))

    def _timing(self, method):
        async def timed(*arguments, **keywords):
            started = time.perf_counter()
            result = await method(*arguments, **keywords)
            self.spent += (time.perf_counter() - started) * 1000
            return result

        return timed


async def _pydantic_run(contender, id):
    from pydantic_ai import Agent, Conversation, UsageLimits
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from turnlog.pydantic_ai import TurnlogConversationStore

    is_ours = isinstance(contender, Ours)
    store = TurnlogConversationStore(contender.pooled) if is_ours else copy(contender.store)
    clock = Clock(store, "load", "save")

    async def run(turn):
        replies = [ToolCallPart(turn.tool, turn.arguments, turn.call_id), TextPart(turn.reply)]

        async def model(messages, info):
            return ModelResponse([replies.pop(0)])

        async def tool(**arguments) -> str:
            return turn.result

        agent = Agent(FunctionModel(model))
        agent.tool_plain(name=turn.tool)(tool)
        conversation = await store.load(id) or Conversation(conversation_id=id)
        limits = UsageLimits(request_limit=None)
        result = await agent.run(turn.question, conversation=conversation, usage_limits=limits)
        await store.save(result)
        return len(result.all_messages())

    return run, clock


async def _agents_run(contender, id):
    from agents import Agent, FunctionTool, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    from turnlog.agents import TurnlogSession

    if isinstance(contender, Ours):
        session = TurnlogSession(id, contender.pooled)
    else:
        await contender.create(id)
        session = contender.sessions[id]
    clock = Clock(session, "get_items", "add_items")

    async def run(turn):
        async def tool(context, arguments):
            return turn.result

        call = function_call(
            turn.tool, turn.arguments, call_id=turn.call_id, item_id=f"fc_{turn.call_id}"
        )
        reply = assistant_message(turn.reply, item_id=f"msg_{turn.call_id}")
        model = ScriptedModel([[call], [reply]])
        tools = [FunctionTool(turn.tool, "", {"type": "object", "properties": {}}, tool)]
        await Runner.run(Agent("bench", model=model, tools=tools), turn.question, session=session)
        return len(model.calls[-1].input) + 1

    return run, clock


async def _measure(lab, peer, start):
    """One conversation grows to the stated length, and its last runs are timed."""
    length, rounds = lab.size(100, least=2), lab.size(20)
    turns = lab.author.turns(length + rounds // 2 + 1)
    rival = peer_class(peer)()
    async with lab.opened([Ours(), rival]) as (ours, _):
        empty = {each: each.database.execute(DATABASE_BYTES) for each in (ours, rival)}
        runs = {each: await start(each, str(uuid.uuid4())) for each in (ours, rival)}
        done = dict.fromkeys(runs, 0)

        async def sample(contender, number):
            run, clock = runs[contender]
            clock.spent = 0
            count = await run(turns[done[contender]])
            done[contender] += 1
            expect(f"messages in {contender.name}", count, done[contender] * MESSAGES_A_TURN)
            return clock.spent

        def bytes_a_turn(contender):
            contender.database.settle()
            return (contender.database.execute(DATABASE_BYTES) - empty[contender]) / done[contender]

        half = len(turns) // 2
        await medians(runs, half, sample)
        early = {each: bytes_a_turn(each) for each in runs}
        await medians(runs, max(len(turns) - half - rounds, 1), sample)
        spent = await medians(runs, min(rounds, len(turns) - done[ours]), sample)
        disk = {each: bytes_a_turn(each) for each in runs}

    title = f"a run of {rival.name} at {length} turns"
    lab.report.compare(
        f"{title}, in the store", spent[ours], rival.name, spent[rival], speedup=True
    )
    lab.report.compare(f"{title}, on disk a turn", disk[ours], rival.name, disk[rival], "bytes")
    header = ["", "ms a run", f"bytes a turn at {half} turns", f"at {done[ours]} turns"]
    rows = [[each.name, spent[each], early[each], disk[each]] for each in runs]
    print_table(
        f"Runs of {rival.name} at {length} turns",
        header,
        rows,
        "One process serves the whole conversation.",
    )


async def pydantic_ai(lab):
    await _measure(lab, "pydantic", _pydantic_run)


async def openai_agents(lab):
    await _measure(lab, "openai", _agents_run)
