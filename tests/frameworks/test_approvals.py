"""A framework's run that waits for approval shows as asked, and is decided in the framework."""

import pytest
from agents import Agent, Runner
from agents.testing import ScriptedModel, function_call
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import Command
from openai.types.responses import ResponseCompactionItem
from pydantic_ai import DeferredToolResults, RunContext, ToolReturn

import turnlog
from tests.frameworks.test_agents_session import refund, reply
from tests.frameworks.test_langgraph import T, agent_on, ask, shown
from tests.frameworks.test_langgraph_states import DURABILITIES, deep_agent_on
from tests.frameworks.test_pydantic_ai import clerk, talk
from tests.support.every_event import tables_holding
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


def test_a_deep_agent_closes_a_call_that_the_user_moved_on_from(store):
    agent = deep_agent_on(TurnlogSaver(store), interrupt_on={"look_up": True})
    ask(agent, 1, 2)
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


@pytest.mark.parametrize("user_writes", [False, True])
async def test_a_tool_s_content_is_for_the_model_alone_but_not_the_user_s(store, dsn, user_writes):
    def weather(context: RunContext, of: str):
        if user_writes:
            context.enqueue("And tomorrow?")
            return "Rain"
        return ToolReturn("Rain", content="A chart")

    agent = clerk()
    with agent.override(tools=[weather]):
        await talk(TurnlogConversationStore(dsn), "Weather?", agent=agent)
    assert shown(store)[:-1] == ["Weather?", *["And tomorrow?"] * user_writes]
    assert user_writes or "A chart" in str(store.context("t", "anthropic"))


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
