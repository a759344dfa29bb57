"""A reply's request is exact, or it says that it is not."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from playwright.sync_api import expect

import turnlog
from tests.inspector.conftest import row
from tests.inspector.trip import plan_a_trip
from tests.support.talk import assistant, calls, response, result, user

CHAT = "openai_chat"


def test_a_stream_that_runs_or_broke_off_has_the_request_that_it_named(page, visit, store):
    for task in ("streaming", "cancel", "fail", "unnamed"):
        store.append(task, [user("I am vegan."), assistant("Noted."), user("Dinner?")])
        seen = store.context(task, last_turns=1)
        store.delta(task, "Ste", seen=None if task == "unnamed" else seen)
        store.delta(task, "ak")
        if task in ("cancel", "fail"):
            getattr(store, task)(task)
        visit(f"/task?id={task}")
        row(page, "Steak").get_by_text("its request").click()
        expect(page.locator(".focus")).to_have_attribute("data-reason", "reply")
        if task == "unnamed":
            expect(page.get_by_role("note")).to_contain_text("This is a reconstruction")
            expect(page.locator(".headings")).not_to_contain_text("The request behind")
            page.get_by_role("link", name="JSON").click()
            expect(page.get_by_role("note")).to_contain_text("This is a reconstruction")
        else:
            expect(row(page, "I am vegan.")).to_have_attribute("data-reason", "window")
            expect(page.locator("main")).not_to_contain_text("reconstruction")


def langgraph(dsn):
    from langchain.agents import create_agent

    from tests.support.graphs import Scripted, look_up, looks_up_then_answers
    from turnlog.langgraph import TurnlogSaver

    with turnlog.Store(dsn) as store:
        model = Scripted(script=looks_up_then_answers)
        agent = create_agent(model, [look_up], checkpointer=TurnlogSaver(store))
        agent.invoke({"messages": [user("Ask 1")]}, {"configurable": {"thread_id": "t"}})


async def pydantic_ai(store):
    from pydantic_ai import Agent, Conversation
    from pydantic_ai.models.test import TestModel

    from turnlog.pydantic_ai import TurnlogConversationStore

    agent = Agent(TestModel())
    agent.tool_plain(name="look_up")(lambda: "found")
    ran = await agent.run("Ask 1", conversation=Conversation(conversation_id="t"))
    await TurnlogConversationStore(store).save(ran)


async def openai_agents(store):
    from agents import Agent, RunConfig, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from turnlog.agents import TurnlogSession

    tool = function_tool(lambda: "found", name_override="look_up")
    script = [[function_call("look_up", {}, call_id="c")], [assistant_message("Answer 1")]]
    agent = Agent("clerk", model=ScriptedModel(script), tools=[tool])
    untraced = RunConfig(tracing_disabled=True)
    await Runner.run(agent, "Ask 1", session=TurnlogSession("t", store), run_config=untraced)


def in_a_loop(run, dsn):
    async def main():
        async with turnlog.AsyncStore(dsn) as store:
            await run(store)

    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("run", [langgraph, pydantic_ai, openai_agents])
def test_a_frameworks_reply_is_marked_as_a_reconstruction(run, page, visit, dsn):
    with ThreadPoolExecutor() as thread:  # Playwright holds this one's event loop.
        thread.submit(run if run is langgraph else partial(in_a_loop, run), dsn).result()
    visit("/task?id=t")
    expect(page.locator(".outcome").last).not_to_contain_text("took")
    page.get_by_text("its request, reconstructed").last.click()
    expect(page.get_by_role("note")).to_contain_text("This is a reconstruction")
    expect(row(page, "Ask 1").first.locator(".model-side")).to_contain_text("Ask 1")
    page.get_by_text("1 tool call").click()
    expect(page.locator(".steps .model-side .bubble")).to_have_count(2)
    page.locator(".steps").get_by_text("its request, reconstructed").click()
    expect(page.locator(".steps .focus")).to_have_attribute("data-reason", "reply")
    expect(page.locator(".steps .model-side .bubble")).to_have_count(0)


def test_a_reply_shows_its_model_tokens_time_and_finish(page, visit, store):
    asked = datetime(2026, 5, 1, 12, tzinfo=UTC)
    store.append("t", user("Hi"), created_at=asked)
    seen = store.context("t")
    store.delta("t", "Hel", seen=seen)
    whole = response(CHAT, "Hello", fresh=200, cached=1000, output=30) | {"model": "big"}
    whole["choices"][0]["finish_reason"] = "length"
    store.append("t", whole, created_at=asked + timedelta(seconds=2.5), seen=seen)
    store.append("t", user("Go on"))
    store.append("t", assistant("Done"), seen=store.context("t"))
    store.append("t", [user("Thanks"), response(CHAT, "Bye", id="2")])
    visit("/task?id=t")
    expect(row(page, "Hello").locator(".outcome span")).to_have_text(
        [
            *("big", "1,200 in (1,000 cached)", "30 out", "took 2.5 s"),
            *("2026-05-01 12:00:02 UTC", "finish: length", "cut off at a limit"),
        ]
    )
    expect(row(page, "Done").locator(".outcome")).not_to_contain_text("finish")
    expect(row(page, "Bye").locator(".outcome")).to_contain_text("finished normally")
    row(page, "Done").get_by_text("its request").click()
    expect(page.get_by_role("note")).to_contain_text("It shares 1 of 3 items")
    expect(page.get_by_role("note")).to_contain_text("Nothing broke the prefix.")
    page.get_by_text("The request before", exact=True).click()
    expect(page.get_by_role("note")).to_contain_text("No request came before it.")


def test_a_result_that_quotes_turnlog_is_not_taken_for_a_repair(page, visit, store):
    store.append("t", [user("Go"), *calls(CHAT, "a", name="unanswered")])
    quoted = store.context("t")["messages"][-1]["content"]
    store.append("t", [user("Again"), *calls(CHAT, "b", name="quoting"), result(CHAT, "b", quoted)])
    visit("/task?id=t")
    for fold in page.get_by_text("1 tool call").all():
        fold.click()
    expect(row(page, "call unanswered")).to_have_attribute("data-reason", "no_result")
    expect(row(page, "call quoting")).to_contain_text(quoted)
    expect(row(page, "call quoting")).to_have_attribute("data-reason", "")


def test_steps_that_were_left_out_have_the_real_reason_and_the_budget(page, visit, store):
    for turn, steps in (("old", 1), ("new", 40)):
        store.append("t", user("Go"), turn_id=turn)
        ids = [f"{turn}{n}" for n in range(steps)]
        store.append(
            "t", [m for id in ids for m in (*calls(CHAT, id), result(CHAT, id, "x" * 900))]
        )
    store.compact("t", "They looked.", "old")
    seen = store.context("t", "anthropic", max_tokens=1500)
    reply = store.append("t", assistant("Done"), seen=seen)
    visit(f"/task?id=t&seen_by={reply.seq}")
    summarised, cut = page.locator(".steps > summary").all()
    expect(summarised).to_contain_text("The model gets a summary in its place.")
    expect(cut).to_contain_text("It gave way to fit max_tokens.")
    expect(page.get_by_role("note")).to_contain_text("format anthropic, max_tokens 1500")


def test_an_old_version_is_on_both_sides_with_its_replys_request(page, visit, store):
    store.append("t", [user("First"), assistant("One")])
    store.append(
        "t", [user("Old question"), *calls(CHAT, "c"), result(CHAT, "c", "r")], turn_id="q"
    )
    store.append("t", assistant("Old answer"), seen=store.context("t", last_turns=1))
    store.append("t", user("Old follow-up"))
    store.regenerate("t", "q", user("New question"))
    visit("/task?id=t")
    expect(page.locator("b.version")).to_have_text("2")
    page.locator("a.version").click()
    expect(page.locator("b.version")).to_have_text("1")
    said = ["First", "One", "Old question", "Old answer"]
    expect(page.locator(".user-side .text")).to_have_text([*said, "Old follow-up"])
    expect(page.locator(".model-side .text")).to_have_text(said)
    expect(row(page, "Old follow-up")).to_have_attribute("data-reason", "later")
    expect(page.locator(".steps > summary")).to_contain_text("1 tool call")
    row(page, "Old answer").get_by_text("its request").click()
    expect(page.locator(".focus")).to_contain_text("Old answer")
    expect(row(page, "First")).to_have_attribute("data-reason", "window")
    page.locator("a.version").click()
    expect(page.locator(".user-side .text")).to_have_text(["First", "One", "New question"])


def test_an_old_version_keeps_to_todays_redactions(client, admin):
    secret = admin.append("t", user("My secret"), turn_id="q")
    last = admin.append("t", assistant("Old answer"))
    admin.regenerate("t", "q", user("New question"))
    path = f"/task?id=t&at_seq={last.seq}"
    assert "My secret" in client.get(path).text
    admin.redact("t", secret.seq)
    text = client.get(path).text
    assert "Old answer" in text and "My secret" not in text


def test_json_is_indented_and_can_be_copied(page, visit, store):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    seq = plan_a_trip(store)

    def copied(within):
        within.get_by_role("button", name="Copy").first.click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        return page.evaluate("navigator.clipboard.readText()")

    visit(f"/task?id=trip&seen_by={seq}")
    page.get_by_text("2 tool calls").click()
    assert copied(row(page, "call book_train")) == '{\n  "departs": "09:11"\n}'
    page.get_by_role("link", name="JSON").click()
    assert copied(page.locator(".card")) == json.dumps(store.seen("trip", seq), indent=2)


@pytest.mark.parametrize("format", ["ai_sdk", "openai_compatible"])
def test_a_reply_in_a_newer_format_has_its_request(format, client, store):
    store.append("other", [user("Go"), *calls(CHAT, "c"), result(CHAT, "c", "found it")])
    store.append("t", store.context("other", format)["messages"], format)
    reply = store.append("t", assistant("Done"), format, seen=store.context("t", format))
    text = client.get(f"/task?id=t&seen_by={reply.seq}").text
    assert f"Read with format {format}: 3 items" in text
    steps = re.search(r'data-source="(/task/steps[^"]*)', text)[1].replace("&amp;", "&")
    assert "found it" in client.get(steps).text
