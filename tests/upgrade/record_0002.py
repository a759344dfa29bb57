"""Writes 0002/: a database at revision 0002, and what its reads gave.

It runs the code of commit 959f82e, and no later code:

    mkdir released && git archive 959f82e | tar -x -C released
    PYTHONPATH=released/pyshim python -m tests.upgrade.record_0002
"""

import asyncio

from tests.upgrade import record_0001
from tests.upgrade.record_0001 import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    Recorder,
    assistant,
    calls,
    result,
    text,
    tool_use,
    user,
)

PAID = {"prompt_tokens": 30, "completion_tokens": 5}


def completion(id, message, finish_reason):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return {"id": id, "object": "chat.completion", "model": "m", "choices": [choice], "usage": PAID}


def cut_off(task):
    """Replies that ran out of tokens in the middle of a call, which is still open."""
    usage = {"input_tokens": 30, "output_tokens": 5}
    whole = {"model": "m", "usage": usage}
    (chat,) = calls(CHAT, "cut")
    chat["tool_calls"][0]["function"]["arguments"] = '{"q":'
    item = {**calls(RESPONSES, "cut")[0], "arguments": '{"q":', "status": "incomplete"}
    incomplete = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    blocks = assistant([text("Looking."), {**tool_use("cut"), "input": {}}])
    for format, reply in {
        CHAT: completion("cut", chat, "length"),
        RESPONSES: {"object": "response", "output": [item], **incomplete, **whole},
        ANTHROPIC: {"type": "message", **blocks, "stop_reason": "max_tokens", **whole},
    }.items():
        t = task(f"cut-{format}")
        t.append(user("Look it up"), format)
        t.append(reply, format)


def new_formats(task):
    t = task("gemini")
    t.append({"role": "user", "parts": [{"text": "Hi"}]}, "gemini")
    content = {"role": "model", "parts": [{"text": "Hello"}]}
    counts = {"promptTokenCount": 4, "candidatesTokenCount": 2}
    candidate = {"content": content, "finishReason": "STOP"}
    t.append({"candidates": [candidate], "usageMetadata": counts, "modelVersion": "g"}, "gemini")

    t = task("bedrock")
    t.append(user([{"text": "Hi"}]), "bedrock")
    output = {"message": assistant([{"text": "Hello"}])}
    counts = {"inputTokens": 4, "outputTokens": 2}
    t.append({"output": output, "stopReason": "end_turn", "usage": counts}, "bedrock")


def agent_loop(task):
    t = task("agent")
    t.configure(system="Be careful.")
    attempt = t.take("work")
    reply = completion("three", calls(CHAT, "yes", "no", "child")[0], "tool_calls")
    t.append(reply, attempt=attempt, seen=t.context().cursor)
    yes, no, child = (call.call for call in t.open_calls())
    t.request_approval("work", attempt, [yes, no])
    t.decide(yes, True)
    t.decide(no, False, reason="Too risky")
    attempt = t.claim()
    t.dispatch("work", attempt, call=yes)
    t.answer(yes, "Done")
    t.spawn(child, "agent-child", user("Look into it"), queued=False)
    task("agent-child").append(completion("child", assistant("Found"), "stop"))
    t.append(result(CHAT, "child", "Found"))
    t.submit(user("And hurry"), "hurry", if_busy="steer")
    t.record_usage(completion("aside", assistant("A title"), "stop"))


def chat_product(task):
    t = task("versions")
    t.describe(owner="bob", title="Versions")
    t.chat(1, 2)
    t.regenerate("2")
    t.append(completion("again", assistant("Another a2"), "stop"))
    t.switch("2")
    t.annotate(t.messages()[-1].seq, {"thumb": "up"})

    t = task("deleted")
    t.append([user("Gone"), completion("gone", assistant("Soon"), "stop")], turn_id="old")
    t.delete()
    t.chat(1)


def langgraph_thread(dsn):
    """Adds a turn, and returns the thread's length."""
    from langchain.agents import create_agent

    from tests.support.graphs import Scripted, look_up, looks_up_then_answers
    from turnlog import Store
    from turnlog.langgraph import TurnlogSaver

    with Store(dsn) as store:
        model = Scripted(script=looks_up_then_answers)
        agent = create_agent(model, [look_up], checkpointer=TurnlogSaver(store))
        question = f"Question {len(store.messages('langgraph'))}"
        state = agent.invoke({"messages": question}, {"configurable": {"thread_id": "langgraph"}})
    return len(state["messages"])


async def pydantic_conversation(store):
    from pydantic_ai import Agent, Conversation
    from pydantic_ai.models.test import TestModel

    from turnlog.pydantic_ai import TurnlogConversationStore

    conversations = TurnlogConversationStore(store)
    so_far = await conversations.load("pydantic") or Conversation(conversation_id="pydantic")
    agent = Agent(TestModel())
    agent.tool_plain(name="weather")(lambda: "Rain")
    run = await agent.run("Will it rain?", conversation=so_far)
    await conversations.save(run)
    return len(run.all_messages())


async def agents_session(store):
    from turnlog.agents import TurnlogSession

    session = TurnlogSession("agents", store)
    id = f"call_{len(await session.get_items())}"
    turn = [user("Hi"), *calls(RESPONSES, id), result(RESPONSES, id, "ok"), assistant("Hello")]
    await session.add_items([*turn, user("Taken back")])
    await session.pop_item()
    return len(await session.get_items())


def adapters(dsn):
    """Each framework adds a turn to its conversation. Returns how many messages each then has."""
    from turnlog import AsyncStore

    async def run():
        async with AsyncStore(dsn) as store:
            return [await pydantic_conversation(store), await agents_session(store)]

    return [langgraph_thread(dsn), *asyncio.run(run())]


def write(db, notes):
    def task(name, tenant=""):
        return Recorder(db, notes, name, tenant)

    record_0001.write(db, notes)
    for part in (cut_off, new_formats, agent_loop, chat_product):
        part(task)
    notes.append({"kind": "adapters", "lengths": adapters(db.info.dsn)})


def reads(db):
    yield from record_0001.reads(db)
    yield "all_usage", "", "SELECT * FROM turnlog.all_usage"
    yield "search", "", "SELECT * FROM turnlog.search('looking')"
    yield "versions", "", "SELECT * FROM turnlog.versions('versions', '2')"
    yield "subtasks", "", "SELECT * FROM turnlog.subtasks('agent')"
    yield "seen", "", "SELECT turnlog.seen('agent', 4)::text"
    for task in ("langgraph", "pydantic"):
        yield "records", "", f"SELECT seq, records FROM turnlog.records('{task}')"
    for task in ("agent", "gemini", "bedrock", "calls-openai_chat"):
        for format in ("gemini", "bedrock"):
            yield "context", "", f"SELECT turnlog.context('{task}', '{format}')::text"


if __name__ == "__main__":
    record_0001.record("0002", write, reads)
