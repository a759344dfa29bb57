"""A LangChain agent's whole run on TurnlogSaver and on LangGraph's own PostgresSaver."""

import json
import time
from contextlib import ExitStack
from functools import wraps

from tests.bench.report import print_table
from tests.bench.sections.rivals import DATABASE_BYTES

OURS, THEIRS, FLOOR = "TurnlogSaver", "PostgresSaver", "InMemorySaver"
CONFIG = {"configurable": {"thread_id": "0b8e6f3c-5d0a-4c8e-9a57-3f1d2c4b6a70"}}


class Run:
    """One agent on one saver. Each of the saver's calls is timed."""

    def __init__(self, saver, database, create_agent):
        from langchain_core.tools import StructuredTool

        from tests.support.graphs import Scripted

        self.database, self.empty = database, database.execute(DATABASE_BYTES)
        self.calls, self.store, self.whole, self.disk = [], [], [], []
        for name in ("get_tuple", "put", "put_writes", "get_delta_channel_history"):
            setattr(saver, name, self._timed(getattr(saver, name)))
        schema = {"type": "object", "properties": {}}
        tool = StructuredTool(
            name="look_up", description="Finds.", args_schema=schema, func=self._result
        )
        self.agent = create_agent(Scripted(script=self._reply), [tool], checkpointer=saver)

    def _timed(self, method):
        @wraps(method)
        def timed(*arguments, **keywords):
            start = time.perf_counter()
            try:
                return method(*arguments, **keywords)
            finally:
                self.calls.append((start, time.perf_counter()))

        return timed

    def _result(self, **_):
        return self.script[2]["content"]

    def _reply(self, messages):
        from langchain_core.messages import AIMessage

        if messages[-1].type == "tool":
            return AIMessage(self.script[3]["content"])
        (call,) = self.script[1]["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        return AIMessage("", tool_calls=[{"name": "look_up", "args": arguments, "id": call["id"]}])

    def turn(self, script, durability):
        self.script, self.calls = script, []
        start = time.perf_counter()
        state = self.agent.invoke({"messages": [script[0]]}, CONFIG, durability=durability)
        self.whole.append(time.perf_counter() - start)
        self.store.append(_covered(self.calls))
        assert len(state["messages"]) == 4 * len(self.whole)

    def weigh(self):
        self.database.settle()
        self.disk.append((self.database.execute(DATABASE_BYTES) - self.empty) / 1000)


def _covered(spans):
    """The time during which at least one call was under way."""
    total, until = 0, 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, until))
        until = max(until, end)
    return total


def _runs(lab, stack, create):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.checkpoint.postgres import PostgresSaver

    from turnlog.langgraph import TurnlogSaver

    ours, theirs = (stack.enter_context(lab.database(migrated)) for migrated in (True, False))
    rival = stack.enter_context(PostgresSaver.from_conn_string(theirs.owner))
    rival.setup()
    saver = stack.enter_context(TurnlogSaver(ours.service))
    return Run(saver, ours, create), Run(rival, theirs, create), Run(InMemorySaver(), ours, create)


async def run(lab):
    from deepagents import create_deep_agent
    from langchain.agents import create_agent

    turns = lab.size(100, least=2)
    scripts = [turn.messages() for turn in lab.author.turns(turns)]
    last = max(1, turns // 10)
    rows = []
    for name, create, durability in (
        ("LangGraph, async durability", create_agent, "async"),
        ("LangGraph, sync durability", create_agent, "sync"),
        ("deepagents", create_deep_agent, "async"),
    ):
        with ExitStack() as stack:
            ours, theirs, _ = runs = _runs(lab, stack, create)
            for number, script in enumerate(scripts, 1):
                for each in runs:
                    each.turn(script, durability)
                if number in (turns // 2, turns):
                    ours.weigh()
                    theirs.weigh()
        for title, first in ((f"{turns} turns", 0), (f"the last {last} of them", turns - last)):
            store, whole = (
                [1000 * sum(getattr(each, kind)[first:]) / (turns - first) for each in runs]
                for kind in ("store", "whole")
            )
            what = f"{name}, {title}: ms a turn"
            lab.report.compare(f"{what} in the saver", store[0], THEIRS, store[1], speedup=True)
            rows += [[f"{what} in the saver", *store], [f"{what} in all", *whole]]
        for at, mine, rival in zip((turns // 2, turns), ours.disk, theirs.disk, strict=True):
            rows.append([f"{name}: kB on disk at {at} turns", mine, rival, 0])
        lab.report.compare(rows[-1][0], ours.disk[-1], THEIRS, theirs.disk[-1], "kB")
    note = (
        "create_agent, or create_deep_agent, with a scripted model and one tool call a turn. "
        "The savers take turns. InMemorySaver shows what LangGraph costs with no database. "
        "Under async durability, the default, the saver shares the GIL with the graph."
    )
    print_table("Under LangGraph", ["", OURS, THEIRS, FLOOR], rows, note)
