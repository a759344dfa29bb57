"""A framework's run that waits for approval shows as asked, and is decided in the framework."""

from contextlib import suppress
from datetime import timedelta

import pytest
from agents import Agent, Runner
from agents.testing import ScriptedModel, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import ToolException, tool
from langgraph.types import Command
from openai.types.responses import ResponseCompactionItem
from pydantic_ai import (
    CallToolsNode,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
    ToolFailed,
    ToolReturn,
)

import turnlog
from tests.frameworks.test_agents_session import refund, reply
from tests.frameworks.test_langgraph import T, agent_on, ask, shown
from tests.frameworks.test_langgraph_states import DURABILITIES, deep_agent_on
from tests.frameworks.test_pydantic_ai import clerk, talk
from tests.support.every_event import tables_holding
from tests.support.graphs import Scripted, looks_up_then_answers
from turnlog.agents import TurnlogSession
from turnlog.langgraph import TurnlogSaver
from turnlog.pydantic_ai import TurnlogConversationStore

pytestmark = pytest.mark.anyio


def approvals(store):
    return [call.approval for call in store.tool_calls("t")]


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(("decision", "shows"), [("approve", "approved"), ("reject", "denied")])
def test_a_graph_s(store, durability, mode, decision, shows):
    options = {"interrupt_mode": mode} if mode == "per_call" else {}
    agent = agent_on(TurnlogSaver(store), HumanInTheLoopMiddleware({"look_up": True}, **options))
    agent.invoke({"messages": "Ask 1"}, T, durability=durability)
    assert approvals(store) == ["asked"] and store.queue() == []
    with pytest.raises(turnlog.WrongState, match="framework"):
        store.decide("t", store.tool_calls("t")[0].call, True)
    answer = {"type": decision} if options else {"decisions": [{"type": decision}]}
    agent.invoke(Command(resume=answer), T, durability=durability)
    assert approvals(store) == [shows] and shown(store) == ["Ask 1", "Answer 1"]


def failing_agent_on(saver, error, **options):
    @tool
    def look_up(n: str) -> str:
        """Fails."""
        raise error("Down")

    look_up.handle_tool_error = True
    middleware = [HumanInTheLoopMiddleware({"look_up": True}, **options)]
    model = Scripted(script=looks_up_then_answers)
    return create_agent(model, [look_up], middleware=middleware, checkpointer=saver)


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(
    ("error", "durability"), [(ToolException, "async"), (ToolException, "exit"), (OSError, "async")]
)
def test_a_graph_s_tool_that_raises_was_still_approved(store, mode, error, durability):
    agent = failing_agent_on(TurnlogSaver(store), error, interrupt_mode=mode)
    ask(agent, 1)
    answer = {"type": "approve"} if mode == "per_call" else {"decisions": [{"type": "approve"}]}
    with suppress(OSError):
        agent.invoke(Command(resume=answer), T, durability=durability)
    assert approvals(store) == ["approved"]
    agent.checkpointer.copy_thread("t", "copy")
    assert durability == "exit" or [c.approval for c in store.tool_calls("copy")] == ["approved"]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_deep_agent_closes_a_call_that_the_user_moved_on_from(store, durability):
    agent = deep_agent_on(TurnlogSaver(store), interrupt_on={"look_up": True})
    for number in (1, 2):
        agent.invoke({"messages": f"Ask {number}"}, T, durability=durability)
    assert approvals(store) == ["denied", "asked"]
    assert len(store.versions("t", store.messages("t")[-1].turn_id)) == 1


@pytest.mark.parametrize(("decision", "shows"), [("approve", "approved"), ("reject", "denied")])
async def test_the_agents_sdk_s(store, dsn, decision, shows):
    model = ScriptedModel([[function_call("refund", {"order": 1}, call_id="c")], reply("Done")])
    agent, session = Agent("clerk", model=model, tools=[refund]), TurnlogSession("t", dsn)
    state = (await Runner.run(agent, "Refund?", session=session)).to_state()
    assert approvals(store) == ["asked"]
    getattr(state, decision)(state.get_interruptions()[0])
    await Runner.run(agent, state, session=session)
    assert approvals(store) == [shows]


@pytest.mark.parametrize(("decision", "shows"), [(True, "approved"), (False, "denied")])
async def test_pydantic_ai_s(store, dsn, decision, shows):
    conversations = TurnlogConversationStore(dsn)
    paused = await talk(conversations, "Refund?")
    assert approvals(store) == ["asked"]
    results = DeferredToolResults(approvals={"c1": decision})
    run = await clerk().run("Thanks", conversation=paused, deferred_tool_results=results)
    await conversations.save(run)
    assert approvals(store) == [shows] and "Thanks" in shown(store)


@pytest.mark.parametrize("enqueues", [False, True])
async def test_what_a_tool_adds_is_for_the_model_alone_however_slow_it_was(store, dsn, enqueues):
    def weather(context: RunContext, of: str):
        if enqueues:
            context.enqueue("A hint")
        return ToolReturn("Rain", content="A chart")

    agent = clerk()
    with agent.override(tools=[weather]):
        run = await agent.run("Weather?", conversation_id="t")
    run.all_messages()[2].parts[-1].timestamp += timedelta(minutes=1)
    await TurnlogConversationStore(dsn).save(run)
    assert shown(store) == ["Weather?", "Reply 3"]
    assert "A chart" in str(store.context("t", "anthropic"))
    for _ in range(2):
        store.append("imported", run.all_messages_json().decode(), "pydantic_ai", event_id="once")
    assert [message.content for message in store.messages("imported")] == shown(store)


async def test_what_a_user_enqueues_while_a_tool_runs_is_shown(store, dsn):
    async with clerk().iter("Weather?", conversation_id="t") as run:
        async for node in run:
            if len(run.all_messages()) == 2 and isinstance(node, CallToolsNode):
                run.enqueue("And tomorrow?")
    await TurnlogConversationStore(dsn).save(run.result)
    assert shown(store)[:-1] == ["Weather?", "And tomorrow?"]


@pytest.mark.parametrize("error", [ModelRetry, ToolFailed])
async def test_pydantic_ai_s_tool_that_fails_was_still_approved(store, dsn, error):
    def refund(of: str):
        raise error("No such order")

    conversations, agent = TurnlogConversationStore(dsn), clerk()
    await talk(conversations, "Refund?")
    with agent.override(tools=[Tool(refund, requires_approval=True)]):
        results = DeferredToolResults(approvals={"c1": True})
        await talk(conversations, None, agent=agent, deferred_tool_results=results)
    assert approvals(store) == ["approved"]


async def test_a_branch_that_was_left_while_paused_waits_again(store, dsn):
    conversations = TurnlogConversationStore(dsn)
    paused = await talk(conversations, "Hi", "Refund?")
    waiting = paused.deferred_tool_requests
    await conversations.branch("t", at=2, expected_revision=paused.revision)
    other = await talk(conversations, "Never mind")
    (listed,) = await conversations.list_conversations()
    (tip,) = listed.branches
    assert listed.branch_deferred_tool_requests == {tip: waiting}
    fork = await conversations.fork("t", from_entry=tip)
    back = await conversations.branch("t", from_entry=tip, expected_revision=other.revision)
    assert fork.deferred_tool_requests == back.deferred_tool_requests == waiting
    assert approvals(store) == ["asked"]
    results = DeferredToolResults(approvals={"c3": True})
    await talk(conversations, None, deferred_tool_results=results)
    assert approvals(store) == ["approved"]
    assert (await conversations.read_record("t")).branch_deferred_tool_requests == {}


async def test_the_sdk_s_summary_of_what_is_redacted_during_the_run_is_not_stored(admin, db, dsn):

    class Redacting(ScriptedModel):
        async def get_response(self, *arguments, **options):
            admin.redact("t", 1)
            return await super().get_response(*arguments, **options)

    session = TurnlogSession("t", dsn)
    await session.add_items([{"role": "user", "content": "My address"}])
    summary = ResponseCompactionItem(id="s", type="compaction", encrypted_content="The gist")
    agent = Agent("clerk", model=Redacting([[summary, *reply("Done")]]))
    await Runner.run(agent, "Go on", session=session)
    assert shown(admin) == ["Go on", "Done"] and not tables_holding(db, "The gist")
