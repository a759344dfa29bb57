from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, MessagesState, StateGraph

from tests.bench.contenders.base import Contender
from tests.bench.contenders.langchain import langchain_messages

STEPS = ("call", "tool", "reply")


def _thread(conversation):
    return {"configurable": {"thread_id": conversation}}


class LangGraph(Contender):
    name = "LangGraph"
    usage = (
        "`PostgresSaver` under `MessagesState`: `get_state`, `update_state`. An agent turn is one "
        '`invoke` of three scripted nodes with `durability="sync"`, so it loads only once'
    )
    holding = "loads everything again: `invoke` always starts from the stored checkpoint"
    packages = ("langgraph", "langgraph-checkpoint-postgres")
    schema = MessagesState
    native = staticmethod(langchain_messages)

    async def open(self, stack):
        saver = stack.enter_context(PostgresSaver.from_conn_string(self.database.owner))
        saver.setup()
        graph = StateGraph(self.schema).add_sequence([(step, self._speak) for step in STEPS])
        self.graph = graph.add_edge(START, STEPS[0]).compile(checkpointer=saver)

    def _speak(self, state):
        return {"messages": [next(self.script)]}

    async def load(self, conversation):
        return self.graph.get_state(_thread(conversation)).values["messages"]

    async def append(self, conversation, state, messages):
        self.graph.update_state(_thread(conversation), {"messages": messages}, as_node=STEPS[-1])

    async def turn(self, conversation, held, messages):
        self.script = iter(messages[1:])
        state = self.graph.invoke(
            {"messages": messages[:1]}, _thread(conversation), durability="sync"
        )["messages"]
        return len(state) - len(messages), state


def _concatenate(state, writes):
    return [*state, *(message for write in writes for message in write)]


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(_concatenate)]


class LangGraphDelta(LangGraph):
    name = "LangGraph, DeltaChannel"
    usage = "the same with the beta `DeltaChannel`, which stores only each step's new messages"
    schema = DeltaState
