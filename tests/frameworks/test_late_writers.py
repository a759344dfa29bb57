"""A framework that is still at work when its conversation is deleted brings none of it back."""

import asyncio
import uuid

import pytest
from agents import Agent, Runner, RunState, function_tool
from agents.extensions.memory import EncryptedSession
from agents.testing import ScriptedModel, function_call
from langchain_core.messages import AIMessage
from pydantic_ai.conversation_store import ConversationConflict

import turnlog
from tests.frameworks.test_agents_session import Logged, compacting, refund, reply
from tests.frameworks.test_langgraph import T, ask, echo, exchanges, graph_on
from tests.frameworks.test_pydantic_ai import clerk, talk
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, user
from turnlog.agents import TurnlogSession
from turnlog.langgraph import TurnlogSaver
from turnlog.pydantic_ai import TurnlogConversationStore

pytestmark = pytest.mark.anyio
DURABILITIES = ["sync", "async", "exit"]
SECRET = {"messages": [{"role": "user", "content": "Ask secret"}]}


@pytest.fixture
async def pooled(dsn_as):
    async with turnlog.AsyncStore(dsn_as("turnlog_service")) as opened:
        yield opened


@pytest.fixture
def assert_left(store, admin, db):
    def check(contents, task="t"):
        assert tables_holding(db, "secret") == []
        assert [message.content for message in store.messages(task)] == contents
        assert len(store.tasks()) == bool(contents)
        assert contents or store.events(task) == []
        assert admin.verify(task) == []

    return check


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize(
    ("elsewhere", "restarted", "first_run"),
    [(False, False, False), (False, True, True), (True, False, True), (True, True, False)],
)
def test_a_graph_raises(store, assert_left, durability, elsewhere, restarted, first_run):
    saver = TurnlogSaver(store)
    other = TurnlogSaver(store) if elsewhere else saver
    task = uuid.uuid4()  # for which LangGraph copies a run's config before it loads
    config = {"configurable": {"thread_id": task}}

    def deletes(state):
        while not store.events(str(task)):  # the first checkpoint is saved in the background
            pass
        other.delete_thread(task)
        if restarted:
            ask(graph_on(other, echo), 2, config=config)

    if not first_run:
        graph_on(saver, echo).invoke(SECRET, config)
    inner = graph_on(True, echo, echo)  # which saves in every mode
    with pytest.raises(turnlog.TurnEnded, match="deleted"):
        graph_on(saver, deletes, inner).invoke(SECRET, config, durability=durability)
    assert_left(exchanges(2) * restarted, str(task))
    graph_on(saver, inner).invoke({"messages": "Ask 3"}, config, durability=durability)
    assert_left([*exchanges(2) * restarted, *exchanges(3), "Answer 3"], str(task))


@pytest.mark.parametrize("durability", DURABILITIES)
async def test_an_async_graph_raises_from_within_a_subgraph(pooled, assert_left, durability):
    async def deletes(state):
        await pooled.delete("t")
        return {"messages": [AIMessage("a secret")]}

    saver = TurnlogSaver(pooled)
    await graph_on(saver, echo).ainvoke(SECRET, T)
    with pytest.raises(turnlog.TurnEnded):
        graph = graph_on(saver, graph_on(None, echo, deletes, echo))
        await graph.ainvoke(SECRET, T, durability=durability)
    assert_left([])


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_run_from_an_earlier_checkpoint_raises(store, assert_left, durability):
    saver = TurnlogSaver(store)
    graph = graph_on(saver, echo, echo)
    graph.invoke(SECRET, T)
    earlier = next(state for state in graph.get_state_history(T) if state.next == ("n0",))
    graph = graph_on(saver, lambda _: store.delete("t") and None, graph_on(True, echo))
    with pytest.raises(turnlog.TurnEnded):
        graph.invoke(None, earlier.config, durability=durability)
    assert_left([])


def test_a_graph_whose_thread_is_erased_raises(store, admin, db):
    graph = graph_on(TurnlogSaver(store), lambda _: admin.erase("t") and None, echo)
    with pytest.raises(turnlog.TaskErased):
        graph.invoke(SECRET, T, durability="sync")
    assert tables_holding(db, "secret") == store.tasks() == []


@pytest.mark.parametrize("restarted", [False, True])
def test_a_checkpoint_loaded_before_cannot_be_continued_outside_a_run(
    store, assert_left, restarted
):
    saver = TurnlogSaver(store)
    graph = graph_on(saver, echo)
    graph.invoke(SECRET, T)
    old = saver.get_tuple(T)
    store.delete("t")
    if restarted:
        ask(graph, 2)
    with pytest.raises(turnlog.TurnEnded):
        saver.put(old.config, old.checkpoint | {"id": "z"}, old.metadata, {})
    with pytest.raises(turnlog.TurnEnded):
        saver.put_writes(old.config, [("note", "secret")], "task")
    assert_left(exchanges(2) * restarted)
    for _ in range(2):
        graph.update_state(T, {"messages": [AIMessage("Hello")]}, as_node="n0")
    assert_left([*exchanges(2) * restarted, "Hello", "Hello"])


def answering(*texts):
    return Agent("clerk", model=ScriptedModel([reply(text) for text in texts]))


async def run(agent, question, session, streamed=False):
    if not streamed:
        return await Runner.run(agent, question, session=session)
    async for _ in Runner.run_streamed(agent, question, session=session).stream_events():
        pass


@pytest.mark.parametrize("wrap", [lambda session: session, Logged, compacting])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("restarted", [False, True])
async def test_an_agent_s_run_raises(pooled, assert_left, wrap, streamed, restarted):
    session = wrap(TurnlogSession("t", pooled))

    @function_tool
    async def deletes() -> str:
        await session.clear_session()
        if restarted:
            await run(answering("Hello"), "Hi", session)
        return "a secret"

    model = ScriptedModel([[function_call("deletes", {}, call_id="c")], reply("secret")])
    with pytest.raises(turnlog.TurnEnded):
        await run(Agent("clerk", model=model, tools=[deletes]), "My secret", session, streamed)
    assert_left(["Hi", "Hello"] * restarted)
    await run(answering("Yes"), "Again?", session, streamed)
    assert_left([*["Hi", "Hello"] * restarted, "Again?", "Yes"])


@pytest.mark.parametrize("encrypted", [False, True])
async def test_a_run_s_question_is_refused_if_its_history_was_deleted(
    pooled, store, assert_left, encrypted
):
    class Deleted(TurnlogSession):
        async def get_items(self, limit=None):
            items = await super().get_items(limit)
            await pooled.delete("t")
            return items

    session = Deleted("t", pooled)
    session = EncryptedSession("t", session, "key") if encrypted else session
    await session.add_items([user("An older secret")])
    with pytest.raises(turnlog.TurnEnded):
        await run(answering("secret"), "My secret", session)
    assert_left([])
    await session.add_items([user("Hi")])
    assert len(store.events("t")) == 1


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("restarted", [False, True])
async def test_a_paused_run_cannot_be_resumed(pooled, assert_left, stored, restarted):
    model = ScriptedModel([[function_call("refund", {"order": 1}, call_id="c")], reply("secret")])
    agent = Agent("clerk", model=model, tools=[refund])
    state = (await run(agent, "My secret", TurnlogSession("t", pooled))).to_state()
    state = await RunState.from_json(agent, state.to_json()) if stored else state
    state.approve(state.get_interruptions()[0])
    await pooled.delete("t")
    if restarted:
        await run(answering("Hello"), "Hi", TurnlogSession("t", pooled))
    with pytest.raises(turnlog.TurnEnded):
        await run(agent, state, TurnlogSession("t", pooled))
    assert_left(["Hi", "Hello"] * restarted)


@pytest.mark.parametrize("wrap", [lambda session: session, Logged])
@pytest.mark.parametrize("restarted", [False, True])
async def test_a_compaction_stores_nothing(pooled, assert_left, wrap, restarted):
    moments = []

    class Deleted(TurnlogSession):
        async def get_items(self, limit=None):
            items = await super().get_items(limit)
            if moments == ["summarised"]:  # this was the SDK's own last look at the history
                moments.append("deleted")
                await pooled.delete("t")
                if restarted:
                    await TurnlogSession("t", pooled).add_items([user("Hi")])
            return items

    await TurnlogSession("t", pooled).add_items([user("My secret"), assistant("Safe")])
    session = compacting(wrap(Deleted("t", pooled)))
    compact = session.client.responses.compact
    session.client.responses.compact = lambda **kw: moments.append("summarised") or compact(**kw)
    with pytest.raises(turnlog.TurnEnded):
        await session.run_compaction({"force": True})
    assert_left(["Hi"] * restarted)


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_conversation_loaded_before_cannot_be_saved(pooled, assert_left, restarted):
    conversations = TurnlogConversationStore(pooled)
    old = await talk(conversations, "My secret")
    result = await clerk().run("Another secret", conversation=old)
    await pooled.delete("t")
    if restarted:
        await talk(conversations, "Hi")
    with pytest.raises(ConversationConflict):
        await conversations.save(result)
    assert_left(["Hi", "Reply 1"] * restarted)


@pytest.mark.parametrize("deleted_before", [False, True])
async def test_a_conversation_that_is_deleted_during_its_first_run_cannot_be_saved(
    pooled, assert_left, deleted_before
):
    conversations = TurnlogConversationStore(pooled)
    if deleted_before:
        await talk(conversations, "Hi")
        await conversations.delete("t")
    assert await conversations.load("t") is None
    result = await clerk().run("My secret", conversation_id="t")
    await asyncio.create_task(TurnlogConversationStore(pooled).delete("t"))
    await asyncio.create_task(conversations.load("t"))  # another request's
    with pytest.raises(ConversationConflict):
        await conversations.save(result)
    assert_left([])
    await talk(conversations, "Hi")
    await TurnlogConversationStore(pooled, "another tenant").delete("t")
    assert_left(["Hi", "Reply 1"])


async def test_a_save_s_instructions_do_not_outlive_a_delete(pooled, assert_left):
    class Deleted(TurnlogConversationStore):
        async def _save(self, *arguments):
            append = self._store.append_events

            async def then_delete(*args, **options):
                await append(*args, **options)
                await pooled.delete("t")

            self._store.append_events = then_delete
            await super()._save(*arguments)

    await talk(Deleted(pooled), "Hi", agent=clerk(instructions="Keep a secret"))
    assert_left([])
