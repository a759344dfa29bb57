"""TurnlogSaver under real graphs and agents."""

import dataclasses
import datetime
import gc
import itertools
import json
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypedDict

import psycopg
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    message_to_dict,
)
from langchain_core.tools import tool
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import turnlog
from tests.docs.test_docs import fences
from tests.support.checks import FORMATS, PLACEHOLDER, valid_context
from tests.support.every_event import tables_holding
from tests.support.graphs import Scripted, look_up, looks_up_then_answers
from turnlog.langgraph import TurnlogSaver
from turnlog.langgraph.thread import Thread

T = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def saver(store):
    return TurnlogSaver(store)


def agent_on(saver, *middleware):
    model = Scripted(script=looks_up_then_answers)
    return create_agent(model, [look_up], middleware=middleware, checkpointer=saver)


def graph_on(saver, *nodes, state=MessagesState):
    builder = StateGraph(state).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(checkpointer=saver)


def ask(graph, *numbers, config=T):
    for number in numbers:
        state = graph.invoke({"messages": [{"role": "user", "content": f"Ask {number}"}]}, config)
    return state


def echo(state):
    return {"messages": [AIMessage(f"Answer {state['messages'][-1].text.split()[-1]}")]}


def texts(state):
    return [message.text for message in state["messages"] if message.text]


def shown(store):
    return [message.content for message in store.messages("t")]


def exchanges(*numbers, of=("Ask", "Answer")):
    return [f"{kind} {number}" for number in numbers for kind in of]


def copies(db, text):
    """How often the log has this text."""
    rows = db.execute("SELECT concat(data, meta, wire) FROM turnlog.trace_events").fetchall()
    return sum(row.count(text) for (row,) in rows)


def seq_of(store, text):
    return next(e.seq for e in store.history("t") if e.data["content"] == text)


def sent(store, format="anthropic"):
    return json.dumps(dict(valid_context(store, format)))


@pytest.mark.anyio
async def test_the_conformance_suite_passes(dsn_as):
    @checkpointer_test(name="turnlog")
    async def factory():
        async with TurnlogSaver(dsn_as("turnlog_service")) as saver:
            yield saver

    report = await validate(factory)
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()
    assert sum(result.tests_passed for result in report.results.values()) >= 81


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_every_message_is_stored_once(saver, store, db, durability):
    agent = agent_on(saver)
    for number in (1, 2, 3):
        agent.invoke({"messages": f"Ask {number}"}, T, durability=durability)
    said = exchanges(1, 2, 3, of=("Ask", "Result", "Answer"))
    assert [copies(db, text) for text in said] == [1] * 9
    assert shown(store) == exchanges(1, 2, 3)
    assert texts(agent_on(TurnlogSaver(store)).get_state(T).values) == said


@pytest.mark.anyio
@pytest.mark.parametrize("source", ["dsn", "blocking", "async"])
async def test_an_async_run_takes_any_source(source, dsn_as, store):
    dsn = dsn_as("turnlog_service")
    async with (
        await psycopg.AsyncConnection.connect(dsn, autocommit=True) as connection,
        TurnlogSaver({"dsn": dsn, "blocking": store, "async": connection}[source]) as saver,
    ):
        for number in (1, 2):
            await agent_on(saver).ainvoke({"messages": [("user", f"Ask {number}")]}, T)
    assert shown(store) == exchanges(1, 2)


def test_checkpoints_do_not_grow_when_savers_take_turns(store, db):
    agents = [agent_on(TurnlogSaver(store)) for _ in range(2)]
    for number in range(6):
        ask(agent_on(TurnlogSaver(store)) if number == 3 else agents[number % 2], number)
    (latest, *_) = store.records("t", "c", "d", max_keys=1).records
    assert len(latest.meta["values"]["messages"]["at"]) == 1
    assert texts(agents[0].get_state(T).values)[::3] == exchanges(*range(6), of=["Ask"])


def test_nor_do_they_when_each_message_comes_from_a_new_saver(store):
    for text in "abc":
        graph_on(TurnlogSaver(store), echo).update_state(T, {"messages": text}, as_node="n0")
    (latest, *_) = store.records("t", "c", "d", max_keys=1).records
    assert len(latest.meta["values"]["messages"]["at"]) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_the_conversation_continues_with_any_provider(saver, store, format):
    ask(agent_on(saver), 1, 2)
    request = sent(store, format)
    places = [request.index(text) for text in exchanges(1, 2, of=("Ask", "Result", "Answer"))]
    assert places == sorted(places) and request.count("look_up") >= 2


def test_after_a_summary_the_user_sees_everything_and_the_model_the_summary(saver, store, db):
    model = Scripted(script=lambda messages: AIMessage("The gist"))
    agent = agent_on(
        saver, SummarizationMiddleware(model, trigger=("messages", 9), keep=("messages", 1))
    )
    state = ask(agent, 1, 2, 3)
    assert "The gist" in texts(state)[0] and "Ask 1" not in texts(state)
    assert agent_on(TurnlogSaver(store)).get_state(T).values == state
    assert shown(store) == exchanges(1, 2, 3)
    assert "The gist" in sent(store) and "Ask 3" in sent(store) and "Ask 2" not in sent(store)
    assert copies(db, "The gist") == copies(db, "Ask 3") == 1


def test_redacting_what_was_summarised_removes_the_summary(saver, admin, db):
    model = Scripted(script=lambda messages: AIMessage("The gist"))
    agent = agent_on(
        saver, SummarizationMiddleware(model, trigger=("messages", 9), keep=("messages", 1))
    )
    ask(agent, 1, 2, 3)
    admin.redact("t", seq_of(admin, "Ask 1"))
    assert texts(agent.get_state(T).values) == ["Ask 3", "Result 3", "Answer 3"]
    assert not tables_holding(db, "The gist")


def test_a_block_made_of_a_messages_text_is_shown_and_sent(saver, store):
    def repeat(state):
        return {"messages": [AIMessage([{"type": "text", "text": state["messages"][-1].text}])]}

    ask(graph_on(saver, repeat), 1)
    assert shown(store) == ["Ask 1", "Ask 1"] and sent(store).count("Ask 1") == 2


COMPACTION = {"type": "compaction", "content": "The gist"}


@pytest.mark.parametrize("block", [COMPACTION, {"type": "non_standard", "value": COMPACTION}])
def test_a_redaction_removes_a_providers_own_summary(saver, admin, db, block):
    def answer(state):
        (message,) = echo(state)["messages"]
        blocks = [block] if message.text == "Answer 2" else []
        return {"messages": [AIMessage([*blocks, {"type": "text", "text": message.text}])]}

    graph = graph_on(saver, answer)
    assert "The gist" in str(ask(graph, 1, 2))
    admin.redact("t", seq_of(admin, "Ask 1"))
    state = ask(graph, 3)
    assert texts(state) == exchanges(1, 2, 3)[1:] and "The gist" not in str(state)
    assert not tables_holding(db, "The gist")


def test_so_does_one_during_the_run_that_makes_it(saver, admin, db):
    def answer(state):
        if state["messages"][-1].text == "Ask 1":
            return echo(state)
        admin.redact("t", seq_of(admin, "Ask 1"))
        return {"messages": [AIMessage([COMPACTION, {"type": "text", "text": "Answer 2"}])]}

    graph = graph_on(saver, answer, lambda state: {})
    for question in ("Ask 1", "Ask 2"):
        graph.invoke({"messages": [HumanMessage(question)]}, T, durability="sync")
    assert texts(graph.get_state(T).values) == exchanges(1, 2)[1:]
    assert not tables_holding(db, "The gist")


def test_trimming_changes_only_what_the_model_gets(saver, store):
    def trim(state):
        return {"messages": [RemoveMessage(id=m.id) for m in state["messages"][:-2]]}

    assert texts(ask(graph_on(saver, echo, trim), 1, 2, 3)) == exchanges(3)
    assert shown(store) == exchanges(1, 2, 3)
    assert "Ask 3" in sent(store) and "Answer 2" not in sent(store)


@pytest.mark.parametrize("text", ["Ask 1", "", "Result 1", "Answer 1"])
def test_redacted_text_is_gone_from_what_the_framework_loads(saver, store, admin, db, text):
    agent = agent_on(saver)
    ask(agent, 1, 2)
    admin.redact("t", seq_of(admin, text))
    secret = text or "'n': '1'"
    for reader in (agent, agent_on(TurnlogSaver(store))):
        assert secret not in repr(list(reader.checkpointer.list(T)))
    messages = ask(agent, 3)["messages"]
    called = [call["id"] for m in messages if m.type == "ai" for call in m.tool_calls]
    assert called == [m.tool_call_id for m in messages if m.type == "tool"]
    assert agent_on(TurnlogSaver(store)).get_state(T).values["messages"] == messages
    assert shown(store) == [said for said in exchanges(1, 2, 3) if said != text]
    assert not tables_holding(db, text or '"n":"1"')


class Noted(MessagesState):
    note: Any
    count: Annotated[int, operator.add]


@dataclasses.dataclass
class Box:
    inside: Any


@pytest.mark.parametrize("wrap", [str, Box, lambda text: {1: {text}}])
def test_redaction_reaches_state_that_repeats_the_text(saver, admin, db, wrap):
    def note(state):
        return {"note": wrap(state["messages"][0].text), "count": 1}

    graph = graph_on(saver, echo, note, state=Noted)
    ask(graph, 1)
    admin.redact("t", seq_of(admin, "Ask 1"))
    assert not tables_holding(db, "Ask 1")
    assert graph.get_state(T).values.keys() == {"messages", "count"}
    assert ask(graph, 2)["count"] == 2


@pytest.mark.parametrize("other_threads", [0, 3])
def test_a_run_that_is_under_way_does_not_store_redacted_text_again(
    store, admin, db, other_threads
):
    saver = TurnlogSaver(store, threads_held=2)

    def redact(state):
        if len(state["messages"]) == 3:
            admin.redact("t", seq_of(admin, "Ask 1"))
            for number in range(other_threads):
                saver.get_tuple({"configurable": {"thread_id": number}})
        return {"messages": state["messages"]}

    graph = graph_on(saver, redact, echo)
    ask(graph, 1, 2)
    assert not tables_holding(db, "Ask 1")
    assert texts(graph.get_state(T).values) == shown(admin) == exchanges(1, 2)[1:]


def test_a_saver_lets_go_of_the_threads_that_nobody_has_messages_of(store):
    def threads_in_memory():
        gc.collect()
        gc.collect()  # the first may only have freed the messages that kept a thread
        return {each.task_id for each in gc.get_objects() if type(each) is Thread}

    graph = graph_on(TurnlogSaver(store, threads_held=1), echo)
    states = {
        name: graph.invoke({"messages": "Hi"}, {"configurable": {"thread_id": name}})
        for name in ("kept", "dropped", "last")
    }
    del states["dropped"]
    assert threads_in_memory() & {"kept", "dropped", "last"} == {"kept", "last"}


def test_the_gate_reaches_what_the_framework_loads(saver, db):
    def reply(state):
        return {"messages": AIMessage("Inner", additional_kwargs={"message_type": "inner"})}

    graph = graph_on(saver, reply)
    ask(graph, 1)
    assert texts(ask(graph, 2))[1] == PLACEHOLDER
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('inner')")
    assert texts(graph.get_state(T).values) == ["Ask 1", "Inner", "Ask 2", "Inner"]


def test_an_approval_is_resumed_by_another_saver_after_prune(store, admin, db):
    def agent():
        return agent_on(TurnlogSaver(store), HumanInTheLoopMiddleware({"look_up": True}))

    assert ask(agent(), 1)["__interrupt__"]
    assert [call.name for call in store.open_calls("t")] == ["look_up"]
    admin.prune("t", traces_older_than=0)
    state = agent().invoke(Command(resume={"decisions": [{"type": "approve"}]}), T)
    assert texts(state) == ["Ask 1", "Result 1", "Answer 1"]
    assert shown(store) == exchanges(1) and copies(db, "Ask 1") == 1
    assert len(store.history("t")) == 4 and "Result 1" in sent(store)


def test_time_travel_makes_a_version_of_the_turn(saver, store, admin, db):
    agent = agent_on(saver)
    ask(agent, 1, 2, 3)
    history = list(agent.get_state_history(T))
    within = next(s for s in history if texts(s.values)[-1:] == ["Result 2"])
    agent.invoke(None, within.config)
    assert shown(store) == exchanges(1, 2) and sent(store).count("Result 2") == 1
    turn_id = store.messages("t")[-1].turn_id
    assert [version.current for version in store.versions("t", turn_id)] == [False, True]
    assert copies(db, "Result 2") == 2 and copies(db, "Ask 1") == 1
    admin.redact("t", seq_of(admin, "Result 2"))
    assert not tables_holding(db, "Result 2")
    ask(agent, 4, config=history[0].config)
    assert shown(store) == exchanges(1, 2, 3, 4)


def test_another_question_from_an_earlier_checkpoint_repeats_nothing(saver, store, db):
    graph = graph_on(saver, echo)
    ask(graph, 1)
    after_first = graph.get_state(T).config
    ask(graph, 2)
    ask(graph, 3, config=after_first)
    assert shown(store) == exchanges(1, 3)
    assert [copies(db, text) for text in exchanges(1, 2, 3)] == [1] * 6


def test_messages_are_replaced_and_removed_by_id(saver, store):
    graph = graph_on(saver, echo)
    messages = ask(graph, 1, 2)["messages"]
    before = graph.get_state(T).config
    messages[1].content = "Better"
    graph.update_state(T, {"messages": [messages[1], RemoveMessage(id=messages[3].id)]})
    assert shown(store) == texts(graph.get_state(T).values) == ["Ask 1", "Better", "Ask 2"]
    graph.update_state(T, {"messages": [HumanMessage("Edited", id=messages[2].id)]})
    assert shown(store) == texts(graph.get_state(T).values) == ["Ask 1", "Better", "Edited"]
    assert texts(graph_on(TurnlogSaver(store), echo).get_state(before).values) == exchanges(1, 2)


def test_a_message_that_turnlog_retracts_is_not_loaded(saver, store):
    graph = graph_on(saver, echo)
    ask(graph, 1)
    store.retract("t", seq_of(store, "Answer 1"))
    assert texts(ask(graph, 2)) == shown(store) == ["Ask 1", *exchanges(2)]


def test_a_subgraph_shares_messages_and_keeps_its_own_out_of_sight(store, db):
    def wait(state):
        return {"messages": [AIMessage(interrupt("Go on?"))]}

    def consult(state):
        graph_on(None, echo).invoke({"messages": [HumanMessage("Private 9")]})

    def graph():
        return graph_on(TurnlogSaver(store), consult, graph_on(None, echo, wait))

    ask(graph(), 1)
    graph().invoke(Command(resume="Resumed"), T)
    assert shown(store) == ["Ask 1", "Answer 1", "Resumed"]
    assert [copies(db, text) for text in ("Ask 1", "Answer 1", "Private 9")] == [1, 1, 1]
    assert "Private" not in sent(store)
    inner = [c for c in TurnlogSaver(store).list(T) if c.config["configurable"]["checkpoint_ns"]]
    assert texts(inner[0].checkpoint["channel_values"]) == shown(store)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_deleted_thread_is_gone_and_its_id_can_start_again(saver, store, db, elsewhere):
    graph = graph_on(saver, echo)
    question = {"messages": [HumanMessage("Ask 1", id="same")]}
    graph.invoke(question, T)
    (TurnlogSaver(store) if elsewhere else saver).delete_thread("t")
    assert not tables_holding(db, "Ask 1")
    assert texts(graph.invoke(question, T)) == shown(store) == exchanges(1)


def test_a_run_after_clear_shows_the_graph_s_line_again(saver, store):
    graph = graph_on(saver, echo)
    ask(graph, 1)
    store.clear("t")
    assert texts(ask(graph, 2)) == shown(store) == exchanges(1, 2)


def test_a_run_that_was_rolled_back_is_forgotten(dsn_as, store):
    with psycopg.connect(dsn_as("turnlog_service")) as connection:
        graph = graph_on(TurnlogSaver(connection), echo)
        ask(graph, 1)
        connection.commit()
        ask(graph, 2)
        connection.rollback()
        ask(graph_on(TurnlogSaver(store), echo), 3, 4)
        assert texts(graph.get_state(T).values) == exchanges(1, 3, 4)


def test_a_change_to_what_was_loaded_changes_nothing_held(saver):
    agent = agent_on(saver)
    messages = ask(agent, 1)["messages"]
    call = agent.get_state(T).values["messages"][1]
    call.tool_calls[0]["args"]["n"] = call.additional_kwargs["n"] = call.extra = call.name = "2"
    assert agent.get_state(T).values["messages"] == messages


def test_a_tenant_loads_only_its_own_threads(store):
    ask(graph_on(TurnlogSaver(store, "acme"), echo), 1)
    assert TurnlogSaver(store).get_tuple(T) is None
    assert len(list(TurnlogSaver(store, "acme").list(None))) == 3


def test_values_come_back_as_the_reference_gives_them(store):
    odd = [
        AIMessage(
            [{"type": "text", "text": "\0 é"}], name="a", extra=1, additional_kwargs={"$": 1}
        ),
        ToolMessage(
            "x", tool_call_id="c", artifact={"at": datetime.date(2020, 1, 2), "b": b"\xff"}
        ),
        SystemMessage("Be brief."),
    ]
    note = {"a": (1, {2}), "inf": float("inf"), 3: Box(odd[0]), "at": [[1, 2]], "m": [odd[1], 0]}

    def loaded(saver, reader):
        ids = [m.model_copy(update={"id": str(n)}) for n, m in enumerate(odd)]
        graph_on(saver, lambda _: {}, state=Noted).invoke({"messages": ids, "note": note}, T)
        return reader.get_tuple(T).checkpoint["channel_values"]

    reference = InMemorySaver()
    assert loaded(TurnlogSaver(store), TurnlogSaver(store)) == loaded(reference, reference)


def test_equal_messages_without_ids_are_each_kept(saver, store):
    class Plain(TypedDict):
        messages: Annotated[list, operator.add]

    graph = graph_on(saver, lambda state: {"messages": [AIMessage("OK")]}, state=Plain)
    for _ in range(2):
        state = graph.invoke({"messages": [HumanMessage("Yes")]}, T)
    assert texts(state) == shown(store) == ["Yes", "OK", "Yes", "OK"]


@pytest.mark.parametrize("dump", [lambda m: m.model_dump(), message_to_dict, dumpd])
def test_the_format_reads_each_of_langchain_s_dumps(store, dump):
    image = {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"}
    usage = {"input_tokens": 9, "output_tokens": 2, "total_tokens": 11}
    messages = [
        SystemMessage("Be brief."),
        HumanMessage([{"type": "text", "text": "Look"}, image]),
        AIMessage(
            [{"type": "thinking", "thinking": "Hmm", "signature": "s"}, {"type": "tool_use"}],
            tool_calls=[{"name": "look_up", "args": {"n": 1}, "id": "c"}],
        ),
        ToolMessage([{"type": "text", "text": "Found"}], tool_call_id="c", status="error"),
        AIMessage("Done", usage_metadata=usage | {"input_token_details": {"cache_read": 4}}),
    ]
    store.append("t", [dump(message) for message in messages], "langchain")
    assert [event.data for event in store.history("t")] == [dump(m) for m in messages]
    assert shown(store) == ["Look", "Done"]
    assert [(u.input_tokens, u.cached_tokens) for u in store.usage("t")] == [(9, 4)]
    for format in FORMATS:
        request = sent(store, format)
        assert all(text in request for text in ("Be brief.", "iVBORw0KGgo=", "Found", "Done"))
        assert "Hmm" not in request
    with pytest.raises(turnlog.InvalidInput, match="type"):
        store.append("t", {"content": ["Hi"]}, "langchain")


def random_run(seed, savers, check):
    """Yield a thread's whole history after each of some random operations."""
    rng = random.Random(seed)

    def reply(state):
        name = f"{state['note']}.{len(state['messages'])}.{state['count']}"
        return {"messages": [AIMessage(f"Reply {name}", id=name)], "count": 1}

    def pause(state):
        return {"count": interrupt("More?") if state["note"] % 3 == 0 else 1}

    for step in range(1, 15):
        graph = graph_on(
            rng.choice(savers), reply, graph_on(None, pause, reply, state=Noted), state=Noted
        )
        history = list(graph.get_state_history(T))
        state = rng.choice(history[:1] * len(history) * 2 + history) if history else None
        messages = state.values["messages"] if state else []
        operation = rng.choice(
            ["ask"] * 4 + ["replay", "replace", "remove", "delete"][: 3 + step // 12]
        )
        if state and state is history[0] and state.interrupts:
            graph.invoke(Command(resume=2), T)
        elif operation == "ask" or not messages:
            question = HumanMessage(f"Ask {step}", id=f"q{step}")
            graph.invoke({"messages": [question], "note": step}, state.config if state else T)
        elif operation == "replay":
            graph.invoke(None, state.config)
        elif operation == "delete":
            graph.checkpointer.delete_thread("t")
        else:
            old = rng.choice(messages)
            new = old.model_copy(update={"content": f"Edit {step}"})
            update = new if operation == "replace" else RemoveMessage(id=old.id)
            graph.update_state(state.config, {"messages": [update]}, as_node="n1")
        check(operation if messages else "ask", graph.get_state(T).values)
        saved = sorted(graph.checkpointer.list(T), key=lambda c: c.checkpoint["id"])
        yield [without_ids(checkpoint) for checkpoint in saved]


def without_ids(saved):
    writes = [
        (channel, value[0].value if channel == "__interrupt__" else value)
        for _, channel, value in sorted(saved.pending_writes, key=lambda write: write[1])
    ]
    metadata = saved.metadata
    return saved.checkpoint["channel_values"], metadata["step"], metadata["source"], writes


@pytest.mark.parametrize("seed", range(6))
def test_random_operations_give_what_the_reference_saver_gives(store, seed):
    edits = []

    def ui_follows(operation, values):
        edits.extend({operation} & {"replace", "remove"})
        if values and not edits:
            assert shown(store) == texts(values)
        valid_context(store, "anthropic")

    reference = InMemorySaver()
    ours = random_run(seed, [TurnlogSaver(store), TurnlogSaver(store)], ui_follows)
    for got, expected in zip(ours, random_run(seed, [reference] * 2, lambda *_: None), strict=True):
        assert got == expected


def test_the_page_s_examples_run(dsn_as, store):
    names = {"dsn": dsn_as("turnlog_service"), "create_agent": create_agent, "store": store}
    names |= {"model": Scripted(script=looks_up_then_answers), "tools": [look_up]}
    exec("\n".join(fences("docs/langgraph.md", "python")), names)
    names["checkpointer"].close()
    assert [message.role for message in store.messages("trip")] == ["user", "assistant"]


def test_a_kept_thread_is_loaded_in_one_round_trip_without_its_messages(store, monkeypatch):
    agent = agent_on(TurnlogSaver(store))
    ask(agent, 1, 2, 3)
    reads, records = [], turnlog.Store.records
    monkeypatch.setattr(
        turnlog.Store, "records", lambda *a, **k: reads.append(records(*a, **k)) or reads[-1]
    )
    assert len(agent.get_state(T).values["messages"]) == 12
    assert len(reads) == 1 and "Ask" not in repr(reads)


def test_runs_that_overlap_on_one_thread_all_keep_their_checkpoints(store):
    ask(graph_on(TurnlogSaver(store), echo), 0)
    with ThreadPoolExecutor() as pool:
        graphs = [graph_on(TurnlogSaver(store), echo) for _ in range(4)]
        states = list(pool.map(ask, graphs, range(1, 5)))
    assert [texts(state)[-2:] for state in states] == [exchanges(n) for n in range(1, 5)]
    saved = [s.values for s in graphs[0].get_state_history(T)]
    assert all(state in saved for state in states)
    assert texts(ask(graphs[0], 5)) == shown(store)


def test_a_line_that_is_shown_again_while_a_run_branches_off_it_is_hidden_again(store, monkeypatch):
    graph = graph_on(TurnlogSaver(store), echo)
    ask(graph, 1)
    after_first = graph.get_state(T).config
    ask(graph, 2)
    overtaken, records = [store.messages("t")[-1].turn_id], turnlog.Store.records

    def switch_back_once(self, *args, **options):
        if overtaken and store.events("t")[-1].event_type == "rewound":
            store.switch("t", overtaken.pop())
        return records(self, *args, **options)

    monkeypatch.setattr(turnlog.Store, "records", switch_back_once)
    assert texts(ask(graph, 3, config=after_first)) == shown(store) == exchanges(1, 3)
    assert not overtaken


def test_parallel_calls_and_a_failing_tool_are_resumed(store, db):
    failures = ["Down"]

    @tool
    def flaky(n: str) -> str:
        """Fails once."""
        if n == "b" and failures:
            raise OSError(failures.pop())
        return f"Result {n}"

    def script(messages):
        made = [{"name": "flaky", "args": {"n": n}, "id": n} for n in "abc"]
        return AIMessage("Done") if messages[-1].type == "tool" else AIMessage("", tool_calls=made)

    def agent():
        return create_agent(Scripted(script=script), [flaky], checkpointer=TurnlogSaver(store))

    with pytest.raises(OSError, match="Down"):
        ask(agent(), 1)
    results = exchanges(*"abc", of=["Result"])
    assert texts(agent().invoke(None, T)) == ["Ask 1", *results, "Done"]
    assert [copies(db, text) for text in results] == [1, 1, 1]
    assert all(text in sent(store) for text in results) and store.open_calls("t") == []


def test_summaries_follow_one_another_and_may_cut_a_turn(saver, store):
    gists = (AIMessage(f"Gist {n}.") for n in itertools.count())
    middleware = SummarizationMiddleware(
        Scripted(script=lambda _: next(gists)), trigger=("messages", 6), keep=("messages", 2)
    )
    agent = agent_on(saver, middleware)
    for number in range(1, 6):
        state = ask(agent, number)
        assert agent_on(TurnlogSaver(store)).get_state(T).values == state
        assert all(json.dumps(text)[1:-1] in sent(store) for text in texts(state))
    assert "Gist" in texts(state)[0] and "Result 3" not in sent(store)
    assert shown(store) == exchanges(1, 2, 3, 4, 5)


class Urgent(HumanMessage):
    level: int = 0


class Form(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]
    topic: str = ""


def test_a_model_as_state_and_a_subclass_of_message_are_pointed_at_too(store, db):
    def graph():
        return graph_on(TurnlogSaver(store), lambda form: echo(dict(form)), state=Form)

    graph().invoke(Form(messages=[Urgent("Ask 1", level=2)], topic="x"), T)
    *later, first = TurnlogSaver(store).list(T)
    question = later[0].checkpoint["channel_values"]["messages"][0]
    assert (type(question), question.level) == (Urgent, 2)
    assert first.checkpoint["channel_values"]["__start__"] == Form(messages=[question], topic="x")
    assert shown(store) == exchanges(1) and copies(db, "Ask 1") == 1
