"""However a graph keeps and changes its messages, the conversation is the same as its state."""

import operator
import random
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    RemoveMessage,
    convert_to_messages,
    message_to_dict,
)
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.graph.message import _messages_delta_reducer

import turnlog
from tests.frameworks.test_langgraph import (
    COMPACTION,
    T,
    agent_on,
    ask,
    copies,
    echo,
    exchanges,
    graph_on,
    sent,
    seq_of,
    shown,
    texts,
)
from tests.support.checks import PLACEHOLDER, valid_context
from tests.support.every_event import tables_holding
from tests.support.graphs import Scripted, look_up, looks_up_then_answers
from tests.support.talk import assistant, calls, result, user
from turnlog.langgraph import TurnlogSaver

CHAT = "openai_chat"
DURABILITIES = ["sync", "async", "exit"]


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer, snapshot_frequency=5)]


class Transcript(TypedDict):
    messages: Annotated[list, TranscriptChannel]


class Plain(TypedDict):
    messages: Annotated[list, operator.add]


def deep_agent_on(saver, script=looks_up_then_answers, **options):
    return create_deep_agent(Scripted(script=script), [look_up], checkpointer=saver, **options)


@pytest.mark.parametrize("durability", DURABILITIES)
def test_a_deep_agent_s_whole_conversation_is_stored_once(store, db, durability):
    agent, numbers = deep_agent_on(TurnlogSaver(store)), range(100, 114)  # past a snapshot
    for number in numbers:
        agent.invoke({"messages": f"Ask {number}"}, T, durability=durability)
    said = exchanges(*numbers, of=("Ask", "Result", "Answer"))
    assert shown(store) == exchanges(*numbers)
    assert {copies(db, text) for text in said} == {1}
    assert texts(deep_agent_on(TurnlogSaver(store)).get_state(T).values) == said


def test_a_deep_agent_s_run_reads_a_kept_thread_once(store, monkeypatch):
    agent = deep_agent_on(TurnlogSaver(store))
    ask(agent, 1, 2, 3)
    reads, records = [], turnlog.Store.records
    monkeypatch.setattr(
        turnlog.Store, "records", lambda *a, **k: reads.append(a) or records(*a, **k)
    )
    assert len(ask(agent, 4)["messages"]) == 16 and len(reads) == 1


def test_a_deep_agent_s_files_outlive_a_prune_and_a_copy(store):
    def script(messages):
        if messages[-1].text != "Ask 1":
            return AIMessage("Done")
        arguments = {"file_path": "/a.txt", "content": "Kept"}
        return AIMessage("", tool_calls=[{"name": "write_file", "args": arguments, "id": "w"}])

    saver, other = TurnlogSaver(store), {"configurable": {"thread_id": "u"}}
    state = ask(deep_agent_on(saver, script), 1, 2, 3, 4)
    assert "Kept" in str(state["files"])
    saver.copy_thread("t", "u")
    saver.prune(["t"])
    for config in (T, other):
        assert deep_agent_on(TurnlogSaver(store), script).get_state(config).values == state
    assert [message.content for message in store.messages("u")] == shown(store)


@pytest.mark.parametrize("text", ["Ask 1", "Result 1", ""])
def test_a_redaction_reaches_a_delta_channel(store, admin, db, text):
    agent = deep_agent_on(TurnlogSaver(store))
    ask(agent, 1, 2)
    admin.redact("t", seq_of(admin, text))
    state = ask(agent, 3, 4)
    assert state["messages"] == deep_agent_on(TurnlogSaver(store)).get_state(T).values["messages"]
    called = [call["id"] for m in state["messages"] if m.type == "ai" for call in m.tool_calls]
    assert called == [m.tool_call_id for m in state["messages"] if m.type == "tool"]
    assert shown(store) == [said for said in exchanges(1, 2, 3, 4) if said != text]
    assert not tables_holding(db, text or '"n":"1"')


def test_a_delta_channel_keeps_its_own_reducer(store):
    def last_three(state, writes):
        return (state + [m for write in writes for m in convert_to_messages(write)])[-3:]

    class Short(TypedDict):
        messages: Annotated[list, DeltaChannel(last_three, snapshot_frequency=5)]

    state = ask(graph_on(TurnlogSaver(store), echo, state=Short), 1, 2, 3, 4)
    assert texts(state) == exchanges(3, 4)[1:]
    assert shown(store) == exchanges(1, 2, 3, 4)


@pytest.mark.parametrize(
    "shape",
    [
        lambda role, text: {"role": role, "content": text},
        lambda role, text: {"role": role, "content": text, "id": text, "mood": "calm"},
        lambda role, text: (role, text),
        lambda role, text: text if role == "user" else AIMessage(text, id=text),
    ],
)
def test_messages_that_are_dicts_pairs_or_strings_are_the_conversation(store, shape):
    def reply(state):
        return {"messages": [shape("assistant", f"Answer {len(state['messages']) // 2}")]}

    def talk(make_saver):
        for n in range(3):
            graph = graph_on(make_saver(), reply, state=Plain)
            graph.invoke({"messages": [shape("user", f"Ask {n}")]}, T)
        return graph.get_state(T).values

    reference = InMemorySaver()
    assert talk(lambda: TurnlogSaver(store)) == talk(lambda: reference)
    assert shown(store) == exchanges(0, 1, 2)


def test_messages_that_are_no_conversation_are_refused(store):
    graph = graph_on(TurnlogSaver(store), lambda _: {}, state=Plain)
    with pytest.raises(turnlog.InvalidInput, match="another key"):
        graph.invoke({"messages": [{"to": "warehouse"}]}, T)


def test_a_transcript_under_another_key_is_loaded_and_out_of_sight(store):
    class Notes(MessagesState):
        notes: Annotated[list, TranscriptChannel]

    def note(state):
        return {"notes": [AIMessage(f"Note {len(state['notes'])}")]}

    for number in (1, 2):
        state = ask(graph_on(TurnlogSaver(store), note, echo, note, state=Notes), number)
    assert [m.text for m in state["notes"]] == [f"Note {n}" for n in range(4)]
    assert shown(store) == exchanges(1, 2)


@pytest.mark.parametrize("state", [MessagesState, Delta, Transcript])
@pytest.mark.parametrize("dump", [lambda m: m.model_dump(), message_to_dict, dumpd])
def test_a_graph_goes_on_from_an_imported_history(store, db, state, dump):
    store.append("t", [dump(HumanMessage("Ask 1")), dump(AIMessage("Answer 1"))], "langchain")
    assert texts(graph_on(TurnlogSaver(store), echo, state=state).get_state(T).values) == shown(
        store
    )
    for number in (2, 3):
        got = ask(graph_on(TurnlogSaver(store), echo, state=state), number)
    assert texts(got) == shown(store) == exchanges(1, 2, 3)
    assert copies(db, "Ask 1") == 1


@pytest.mark.parametrize("build", [agent_on, deep_agent_on])
def test_a_graph_loads_what_others_append_between_its_runs(store, build):
    agent = build(TurnlogSaver(store))
    ask(agent, 1)
    store.append(
        "t",
        [user("Ask 2"), *calls(CHAT, "c"), result(CHAT, "c", "Result 2"), assistant("Answer 2")],
    )
    assert texts(ask(agent, 3, 4)) == exchanges(1, 2, 3, 4, of=("Ask", "Result", "Answer"))
    assert shown(store) == exchanges(1, 2, 3, 4)


@pytest.mark.parametrize("state", [MessagesState, Delta])
@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize(("said", "runs_before"), [(user, 0), (user, 1), (assistant, 1)])
def test_the_next_run_loads_what_others_append_during_one(
    store, db, state, durability, said, runs_before
):
    def answer_slowly(state):
        store.append("t", said("Meanwhile"))
        return echo(state)

    saver = TurnlogSaver(store)
    for _ in range(runs_before):
        ask(graph_on(saver, echo, state=state), 0)
    graph = graph_on(saver, answer_slowly, lambda _: {}, state=state)
    graph.invoke({"messages": [HumanMessage("Ask 1")]}, T, durability=durability)
    graph = graph_on(TurnlogSaver(store), echo, state=state)
    assert texts(graph.get_state(T).values) == shown(store)
    for number, each in enumerate([graph_on(saver, echo, state=state), graph], 2):
        assert texts(ask(each, number)) == shown(store)
    assert sorted(shown(store)) == sorted([*exchanges(*range(1 - runs_before, 4)), "Meanwhile"])
    assert copies(db, "Meanwhile") == 1 and "Meanwhile" in sent(store)


def test_a_run_is_refused_if_the_graph_would_not_get_a_message(store):
    store.append("t", {"role": "user", "content": [{"type": "text", "text": "Hi"}]}, "anthropic")
    with pytest.raises(turnlog.WrongState, match="seq 1"):
        ask(agent_on(TurnlogSaver(store)), 1)


@pytest.mark.parametrize("build", [agent_on, deep_agent_on])
@pytest.mark.parametrize("place", [0, 1, 2, 4, 5, 7])
def test_a_message_is_replaced_where_it_stands(store, build, place):
    agent = build(TurnlogSaver(store))
    old = ask(agent, 1, 2)["messages"][place]
    asked_at = store.messages("t")[0].created_at
    agent.update_state(T, {"messages": [old.model_copy(update={"content": "Scrubbed"})]})
    messages = ask(build(TurnlogSaver(store)), 3)["messages"]
    assert messages[place].text == "Scrubbed"
    assert shown(store) == [m.text for m in messages if m.type != "tool" and m.text]
    places = [sent(store).index(m.text) for m in messages if m.text]
    assert places == sorted(places) and not (old.text and old.text in sent(store))
    assert store.open_calls("t") == []
    assert (store.messages("t")[0].created_at == asked_at) is (place != 0)


def test_a_gated_reply_stays_gated_when_an_earlier_question_is_replaced(store):
    def reply(state):
        return {"messages": AIMessage("Inner", additional_kwargs={"message_type": "inner"})}

    graph = graph_on(TurnlogSaver(store), reply)
    first = ask(graph, 1, 2)["messages"][0]
    graph.update_state(T, {"messages": [HumanMessage("Scrubbed", id=first.id)]})
    expected = ["Scrubbed", PLACEHOLDER, "Ask 2", PLACEHOLDER]
    assert texts(graph.get_state(T).values) == shown(store) == expected


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("by", ["provider", "middleware"])
def test_a_summary_of_what_is_redacted_during_the_run_is_not_stored(
    store, admin, db, durability, by
):
    def summarise(state):
        admin.redact("t", seq_of(admin, "Ask 1"))
        if by == "provider":
            return {"messages": [AIMessage([COMPACTION, {"type": "text", "text": "Answer 2"}])]}
        summary = HumanMessage("The gist", additional_kwargs={"lc_source": "summarization"})
        return {"messages": [RemoveMessage("__remove_all__"), summary, state["messages"][-1]]}

    saver = TurnlogSaver(store)
    ask(graph_on(saver, echo), 1)
    graph_on(saver, summarise).invoke({"messages": "Ask 2"}, T, durability=durability)
    assert not tables_holding(db, "The gist")
    assert texts(ask(graph_on(saver, echo), 3))[-2:] == shown(store)[-2:] == exchanges(3)


def test_deleting_the_last_run_takes_the_conversation_back(store):
    graph = graph_on(TurnlogSaver(store), echo)
    for number in (1, 2):
        ask(graph, number, config=T | {"metadata": {"run_id": f"run {number}"}})
    graph.checkpointer.delete_for_runs(["run 2"])
    assert shown(store) == exchanges(1)
    assert texts(ask(graph, 3)) == shown(store) == exchanges(1, 3)


def says(messages):
    """Replies whose ids are the same under any saver."""
    reply = looks_up_then_answers(messages)
    reply.id = f"{reply.text or 'Call'} {len(messages)} {messages[-1].text}"
    return reply


def reply_to(state):
    last = state["messages"][-1].text if state["messages"] else "nothing"
    text = f"Reply {len(state['messages'])} to {last[:12]}"
    return {"messages": [AIMessage(text, id=text)]}


GRAPHS = {
    "deep agent": (lambda saver: deep_agent_on(saver, says), "model"),
    **{
        state.__name__: (lambda saver, state=state: graph_on(saver, reply_to, state=state), "n0")
        for state in (MessagesState, Delta, Transcript)
    },
}


def random_states(seed, kind, savers):
    """Yield the messages after each of some random operations."""
    rng, (build, node) = random.Random(seed), GRAPHS[kind]
    graphs, ends = [build(saver) for saver in savers], []
    for step in range(16):
        graph, durability = rng.choice(graphs), rng.choice(DURABILITIES)
        config = rng.choice(ends) if ends and rng.random() < 0.25 else T
        messages = graph.get_state(config).values.get("messages", [])
        spoken = [m for m in messages if m.type != "tool"]
        operation = rng.choice(["ask", "ask", "ask", "replace", "replace", "tag", "remove"])
        if operation == "ask" or len(spoken) < 2:
            question = HumanMessage(f"Ask {step}", id=f"q{step}")
            graph.invoke({"messages": [question]}, config, durability=durability)
        else:
            old = rng.choice(messages if operation != "remove" else spoken[1:])
            change = {"content": f"Edit {step}"} if operation == "replace" else {"name": f"n{step}"}
            is_removed = operation == "remove" and not getattr(old, "tool_calls", None)
            new = RemoveMessage(old.id) if is_removed else old.model_copy(update=change)
            graph.update_state(config, {"messages": [new]}, as_node=node)
        state = rng.choice(graphs).get_state(T)
        ends.append(state.config)
        yield [(m.type, m.text, m.name) for m in state.values["messages"]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", GRAPHS)
def test_the_state_and_the_conversation_are_those_of_the_reference(store, kind, seed):
    ours = random_states(seed, kind, [TurnlogSaver(store), TurnlogSaver(store)])
    for got, expected in zip(ours, random_states(seed, kind, [InMemorySaver()] * 2), strict=True):
        assert got == expected
        assert shown(store) == [text for kind, text, _ in expected if kind != "tool" and text]
        request = str(valid_context(store, "anthropic"))
        assert all(text in request for _, text, _ in expected)
        assert store.open_calls("t") == []
