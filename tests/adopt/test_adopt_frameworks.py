"""`turnlog adopt` of the three frameworks, from databases that their own stores have written."""

import asyncio
import re
import shlex
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from typing import Annotated, TypedDict

import asyncpg
import psycopg
import pytest
from agents import Agent, RunConfig, Runner, RunState, function_tool
from agents.extensions.memory import SQLAlchemySession
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from psycopg.conninfo import conninfo_to_dict
from pydantic_ai import Conversation, DeferredToolResults
from pydantic_ai.messages import BinaryContent
from pydantic_ai_harness.conversation_store import PostgresConversationStore
from sqlalchemy.ext.asyncio import create_async_engine

import turnlog
from tests.frameworks.test_pydantic_ai import ask, clerk, say, talk, texts
from tests.support.command import invoke
from tests.support.graphs import Scripted, look_up, looks_up_then_answers
from tests.support.needs import CHECKOUT
from tests.support.talk import assistant, user
from turnlog.agents import TurnlogSession
from turnlog.langgraph import TurnlogSaver
from turnlog.pydantic_ai import TurnlogConversationStore


def on(thread):
    return {"configurable": {"thread_id": thread}}


def echo(saver, state=MessagesState):
    graph = StateGraph(state)
    graph.add_node("reply", lambda s: {"messages": [AIMessage(f"Re: {s['messages'][-1].text}")]})
    return graph.add_edge(START, "reply").compile(saver)


@dataclass
class Side:
    """A framework on its own store, or on turnlog. Each turn is a question and "Re: " and that."""

    dsn: str
    is_ours: bool


class Graphs(Side):
    command = "langgraph"
    corrupt = "UPDATE checkpoint_blobs SET blob = '\\xc1' WHERE thread_id = 'bad'"

    def saver(self):
        return TurnlogSaver(self.dsn) if self.is_ours else PostgresSaver.from_conn_string(self.dsn)

    def say(self, id, *questions):
        with self.saver() as saver:
            if not self.is_ours:
                saver.setup()
            for question in questions:
                echo(saver).invoke({"messages": [HumanMessage(question)]}, on(id))

    def loads(self, id):
        with self.saver() as saver:
            return [m.text for m in echo(saver).get_state(on(id)).values.get("messages", [])]

    def delete(self, id):
        with self.saver() as saver:
            saver.delete_thread(id)


class Sessions(Side):
    command = "openai-agents"
    corrupt = "UPDATE agent_messages SET message_data = '{' WHERE session_id = 'bad'"

    def run(self, id, job):
        async def run():
            engine = create_async_engine(
                "postgresql+psycopg://",
                async_creator=lambda: psycopg.AsyncConnection.connect(self.dsn),
            )
            kind = TurnlogSession if self.is_ours else SQLAlchemySession
            try:
                return await job(kind(id, engine=engine, create_tables=not self.is_ours))
            finally:
                await engine.dispose()

        return asyncio.run(run())

    def say(self, id, *questions):
        for question in questions:
            turn = [user(question), assistant(f"Re: {question}")]
            self.run(id, lambda session, turn=turn: session.add_items(turn))

    def loads(self, id):
        return [item["content"] for item in self.run(id, lambda session: session.get_items())]

    def delete(self, id):
        self.run(id, lambda session: session.clear_session())


class Conversations(Side):
    command = "pydantic-ai"
    corrupt = "UPDATE step_persistence_conv_messages SET message = '{' WHERE message ~ 'Broken'"

    @asynccontextmanager
    async def opened(self):
        if self.is_ours:
            async with turnlog.AsyncStore(self.dsn) as store:
                yield TurnlogConversationStore(store)
        else:
            parts = conninfo_to_dict(self.dsn)
            parts["database"] = parts.pop("dbname")
            async with asyncpg.create_pool(**parts, min_size=1) as pool:
                yield PostgresConversationStore(pool, media_threshold_bytes=100)

    def run(self, job):
        async def run():
            async with self.opened() as store:
                return await job(store)

        return asyncio.run(run())

    def say(self, id, *questions):
        async def add(store):
            for question in questions:
                conversation = await store.load(id) or Conversation(conversation_id=id)
                conversation.messages.extend([ask(question), say(f"Re: {question}")])
                await store.save(conversation)

        self.run(add)

    def loads(self, id):
        loaded = self.run(lambda store: store.load(id))
        return [message.parts[0].content for message in loaded.messages] if loaded else []

    def delete(self, id):
        self.run(lambda store: store.delete(id))


@dataclass
class Move:
    old: Side
    new: Side

    def adopt(self, *flags, **options):
        dsns = "--source-dsn", self.old.dsn, "--dsn", self.new.dsn
        return invoke("adopt", self.old.command, *dsns, *flags, **options)


@pytest.fixture
def moving(empty_dsn, dsn_as):
    return lambda kind: Move(kind(empty_dsn, False), kind(dsn_as("turnlog_service"), True))


@pytest.fixture(params=[Graphs, Sessions, Conversations])
def move(request, moving):
    return moving(request.param)


def turns(*questions):
    return [text for question in questions for text in (question, f"Re: {question}")]


def test_a_team_copies_switches_and_copies_again(move, store, admin):
    for id in ("grown", "continued", "both", "deleted", "reused", "erased", "redacted"):
        move.old.say(id, "One")
    assert "7 tasks: 7 adopted." in move.adopt().stdout
    assert "7 unchanged. 0 events added." in move.adopt().stdout
    for id in ("grown", "both", "deleted", "reused", "erased", "redacted", "late"):
        move.old.say(id, "Old")
    store.append_event("grown", "task_described", {"details": {"pinned": True}})
    move.new.delete("deleted")
    move.new.delete("reused")
    admin.erase("erased")
    admin.redact("redacted", store.history("redacted")[0].seq)
    for id in ("continued", "both", "reused"):
        move.new.say(id, "New")

    again = move.adopt(exit_code=1)
    assert "8 tasks: 2 adopted, 2 deleted, 1 erased, 2 refused, 1 unchanged." in again.stdout
    assert re.findall(r"task (\w+) .* in both stores", again.stderr) == ["both", "redacted"]
    for id, expected in {
        "grown": turns("One", "Old"),
        "late": turns("Old"),
        "continued": turns("One", "New"),
        "both": turns("One", "New"),
        "reused": turns("New"),
        "deleted": [],
        "erased": [],
    }.items():
        assert texts(store, id) == move.new.loads(id) == expected
    assert "One" not in move.new.loads("redacted")


def test_messages_keep_their_times(move, store):
    moments = [datetime.now(UTC)]
    for question in ("One", "Two"):
        move.old.say("t", question)
        moments.append(datetime.now(UTC))
    move.adopt()
    times = [message.created_at for message in store.messages("t")]
    assert moments[0] < times[0] <= times[1] < moments[1] < times[2] <= times[3] < moments[2]
    (task,) = store.tasks()
    assert moments[0] < task.created_at < moments[1] < task.updated_at < moments[2]


def test_what_cannot_be_read_or_has_a_taken_id_is_named_and_stops_nothing(move, store):
    move.old.say("bad", "Broken")
    move.old.say("good", "One")
    move.old.say("taken", "One")
    store.append("taken", user("Mine"))
    with psycopg.connect(move.old.dsn) as source:
        source.execute(move.old.corrupt)
    for flags in (["--dry-run"], []):
        assert [task.task_id for task in store.tasks()] == ["taken"]
        done = move.adopt(*flags, exit_code=1)
        assert "1 adopted, 2 refused" in done.stdout
        assert re.findall(r"task (\w+) was left", done.stderr) == ["bad", "taken"]
    assert [texts(store, id) for id in ("bad", "good", "taken")] == [[], turns("One"), ["Mine"]]
    without_turnlog = ("adopt", move.old.command, "--dry-run", "--dsn", move.old.dsn)
    assert "1 refused, 2 surveyed. Nothing" in invoke(*without_turnlog, exit_code=1).stdout


def test_what_the_source_deletes_or_starts_again_is_followed(move, store):
    for id in ("again", "gone", "kept"):
        move.old.say(id, "One")
    move.adopt()
    store.append_event("again", "task_described", {"owner": "ann"})
    for id in ("again", "gone", "kept"):
        move.old.delete(id)
    move.old.say("again", "Two")
    move.new.say("kept", "New")
    assert re.findall(r"task (\w+) .* no longer has it", move.adopt().stderr) == ["gone"]
    assert texts(store, "again") == move.new.loads("again") == turns("Two")
    assert [task.task_id for task in store.tasks("ann")] == ["again"]
    move.adopt("--delete-missing", "--dry-run")
    assert texts(store, "gone") == turns("One")
    move.adopt("--delete-missing")
    assert {task.task_id for task in store.tasks()} == {"again", "kept"}


def test_another_source_replaces_and_deletes_nothing(move, cluster, store):
    move.old.say("t", "One")
    move.old.say("u", "One")
    move.adopt()
    with cluster.database() as name:
        move.old.dsn = cluster.dsn(name)
        move.old.say("t", "Other")
        assert "another conversation" in move.adopt("--delete-missing", exit_code=1).stderr
    assert texts(store, "t") == texts(store, "u") == turns("One")


def test_a_source_in_a_schema_is_read_in_read_only_transactions_into_a_tenant(move, store):
    move.old.say("t", "One")
    with psycopg.connect(move.old.dsn) as source:
        tables = source.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        source.execute('CREATE SCHEMA "Old"')
        for (table,) in tables.fetchall():
            source.execute(
                f"""CREATE VIEW "Old".{table} AS SELECT * FROM {table}
                    WHERE current_setting('transaction_read_only')::boolean;
                    ALTER TABLE {table} RENAME TO was_{table}"""
            )
    assert "does not exist" in move.adopt(exit_code=2).stderr
    move.adopt("--source-schema", "Old", "--tenant", "acme")
    assert (texts(store), texts(store.for_tenant("acme"))) == ([], turns("One"))


def test_the_docs_example_runs(moving, dsn, store):
    old = moving(Graphs).old
    old.say("t", "One")
    example = (CHECKOUT / "docs/adopting.md").read_text().split("```")[1]
    for line in example.replace("$OLD_DSN", old.dsn).splitlines()[1:]:
        invoke("--dsn", dsn, *shlex.split(line)[1:])
    assert texts(store) == turns("One")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "turnlog._tools.adopt.frameworks.langgraph", None)
    assert "langgraph-checkpoint-postgres" in invoke("adopt", "langgraph", exit_code=2).stderr


@dataclass
class Order:
    number: int


class Desk(TypedDict):
    messages: Annotated[list, add_messages]
    order: Order


def desk(saver):
    """An agent with a tool, and then a subgraph that asks before it refunds."""

    def refund(state):
        if any(message.text == "Refund 9" for message in state["messages"][-4:]):
            return {"messages": [AIMessage(f"Refunded: {interrupt('Sure?')}", id="refund")]}
        return {"order": Order(len(state["messages"]))}

    inner = StateGraph(Desk).add_node(refund).add_edge(START, "refund").compile()
    agent = create_agent(Scripted(script=looks_up_then_answers), [look_up])
    graph = StateGraph(Desk).add_sequence([("agent", agent), ("inner", inner)])
    return graph.add_edge(START, "agent").compile(saver)


def summarising(saver):
    summary = Scripted(script=lambda _: AIMessage("Gist"))
    middleware = SummarizationMiddleware(summary, trigger=("messages", 7), keep=("messages", 2))
    model = Scripted(script=looks_up_then_answers)
    return create_agent(model, [look_up], middleware=[middleware], checkpointer=saver)


def history(graph):
    return [
        (s.values, s.next, s.interrupts, s.metadata, s.created_at, s.config, s.parent_config)
        for s in graph.get_state_history(on("t"))
    ]


def words_in(state):
    return [message.text for message in state["messages"]]


@pytest.mark.parametrize("resumed_in_source", [False, True])
def test_a_graph_that_waits_in_a_subgraph_goes_on(moving, store, resumed_in_source):
    move = moving(Graphs)
    move.old.say("t")
    with move.old.saver() as theirs, move.new.saver() as ours:
        for question in ("Find 1", "Refund 9"):
            desk(theirs).invoke({"messages": [("user", question)]}, on("t"))
        move.adopt()
        assert history(desk(ours)) == history(desk(theirs))
        assert [asked.value for asked in desk(ours).get_state(on("t")).interrupts] == ["Sure?"]
        expected = desk(theirs).invoke(Command(resume="yes"), on("t"))
        if resumed_in_source:
            move.adopt()
            assert history(desk(ours)) == history(desk(theirs))
        else:
            assert desk(ours).invoke(Command(resume="yes"), on("t")) == expected
    assert texts(store) == ["Find 1", "Answer 1", "Refund 9", "Answer 9", "Refunded: yes"]


def test_a_graph_that_was_edited_and_summarised_goes_on(moving, store):
    move = moving(Graphs)
    move.old.say("t")
    with move.old.saver() as theirs, move.new.saver() as ours:
        old, new = summarising(theirs), summarising(ours)
        old.invoke({"messages": [("user", "Find 1")]}, on("t"))
        first = old.get_state(on("t")).config
        for question, config in (("Find 0", first), ("Find 2", first), ("Find 3", on("t"))):
            old.invoke({"messages": [("user", question)]}, config)
        move.adopt()
        assert history(new) == history(old)
        one, other = (g.invoke({"messages": [("user", "Find 4")]}, on("t")) for g in (old, new))
    assert words_in(one) == words_in(other) and "Gist" in words_in(one)[0]
    assert texts(store) == [f"{word} {n}" for n in (1, 2, 3, 4) for word in ("Find", "Answer")]


@pytest.mark.parametrize("snapshot_frequency", [3, 1000])
def test_a_graph_whose_messages_are_a_delta_channel_goes_on(moving, store, snapshot_frequency):
    def add_all(state, writes):
        return reduce(add_messages, writes, state)

    class Deltas(TypedDict):
        messages: Annotated[list, DeltaChannel(add_all, snapshot_frequency=snapshot_frequency)]

    move = moving(Graphs)
    move.old.say("t")
    with move.old.saver() as theirs, move.new.saver() as ours:
        old, new = echo(theirs, Deltas), echo(ours, Deltas)
        for questions in (["One", "Two"], ["Three"]):
            for question in questions:
                old.invoke({"messages": [HumanMessage(question)]}, on("t"))
            move.adopt()
        assert history(new) == history(old)
        state = new.invoke({"messages": [HumanMessage("Four")]}, on("t"))
    assert texts(store) == words_in(state) == turns("One", "Two", "Three", "Four")


def test_a_state_whose_class_cannot_be_imported_is_not_flattened(moving, monkeypatch, store):
    move = moving(Graphs)
    move.old.say("t")
    with move.old.saver() as theirs:
        desk(theirs).invoke({"messages": [("user", "Find 1")]}, on("t"))
    monkeypatch.delattr(sys.modules[__name__], "Order")
    assert "Order, which cannot be imported" in move.adopt(exit_code=1).stderr
    assert store.tasks() == []


def test_a_session_that_was_compacted_and_waits_for_approval_goes_on(moving, store):
    move = moving(Sessions)

    @function_tool(needs_approval=True)
    def refund() -> str:
        return "Refunded"

    call = function_call("refund", {}, call_id="c")
    model = ScriptedModel([[call], [assistant_message("Done")]])
    agent = Agent(name="Clerk", model=model, tools=[refund])
    options = {"run_config": RunConfig(tracing_disabled=True)}
    compacted = [user("One"), {"type": "compaction", "id": "cmp_1", "encrypted_content": "abc"}]
    move.old.run("t", lambda session: session.add_items(compacted))
    paused = move.old.run("t", lambda s: Runner.run(agent, "Refund?", session=s, **options))
    move.adopt()
    items = move.old.run("t", lambda session: session.get_items())
    assert move.new.run("t", lambda session: session.get_items()) == items

    async def resume(session):
        state = await RunState.from_json(agent, paused.to_state().to_json())
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state, session=session, **options)
        return await session.get_items()

    *before, output, _ = move.new.run("t", resume)
    assert (before, output["output"]) == (items, "Refunded")
    assert texts(store) == ["One", "Refund?", "Done"]


@pytest.mark.parametrize("copies_meanwhile", [False, True])
def test_a_conversation_with_a_branch_a_summary_and_an_approval_goes_on(
    moving, store, copies_meanwhile
):
    move = moving(Conversations)

    async def edit(theirs):
        revision = (await theirs.load("t")).revision
        await theirs.branch("t", at=4, expected_revision=revision)
        await talk(theirs, ["Edited", BinaryContent(b"x" * 500, media_type="image/png")])

    async def summarise(theirs):
        conversation = await theirs.load("t")
        conversation.messages[:4] = [ask("Gist")]
        await theirs.save(conversation)
        await theirs.update("t", title="Oslo")

    for job in (
        lambda theirs: talk(theirs, "Weather?", "Typo"),
        edit,
        summarise,
        lambda theirs: theirs.fork("t", new_conversation_id="a fork"),
        lambda theirs: talk(theirs, "Refund?"),
    ):
        move.old.run(job)
        if copies_meanwhile:
            move.adopt()
    move.adopt()

    async def state(conversations):
        return [
            (await conversations.load_entries(id), await conversations.read_record(id))
            for id in ("t", "a fork")
        ]

    assert move.new.run(state) == move.old.run(state)
    assert store.usage("t") and not store.usage("a fork")

    async def approve(ours):
        conversation = await ours.load("t")
        (call,) = conversation.deferred_tool_requests.approvals
        results = DeferredToolResults(approvals={call.tool_call_id: True})
        await ours.save(await clerk().run(conversation=conversation, deferred_tool_results=results))

    move.new.run(approve)
    assert texts(store) == ["Weather?", "Reply 3", "Edited", "Reply 5", "Refund?", "Reply 5"]
    assert store.tasks()[0].title == "Oslo"
