"""AG-UI's own client, against the service in the docs."""

import subprocess
import sys

import pytest

from tests.support.checks import chat, held
from tests.support.talk import assistant, calls, result, shown, user
from tests.ui.conftest import AWKWARD, PNG, hand_off, make_calls, reply
from turnlog import AsyncStore, InvalidInput
from turnlog.ui import ag_ui

CLIENT = "@ag-ui/client"
HISTORY = "await (await fetch(`${service}/agent/t`)).json()"


def load(page):
    page(f"""
        globalThis.agent?.abortRun();
        const initialMessages = {HISTORY};
        globalThis.agent = new HttpAgent(
            {{ url: `${{service}}/agent`, threadId: "t", initialMessages }});""")


def run(page, **parameters):
    page(
        """const events = (globalThis.events = []);
           globalThis.running = agent.runAgent(given, {
               onEvent: ({ event }) => void events.push(event) });
           running.catch(() => {});""",
        parameters,
    )
    page("await until(() => events.length > 1)")


def ask(page, claim, text="q"):
    load(page)
    page("agent.addMessage({ id: 'asked', role: 'user', content: given })", text)
    run(page)
    return claim()


def sees(page, text):
    page("await until(() => agent.messages.at(-1)?.content === given)", text)


def settled(page):
    """The run's last event, and the messages. They must equal a new page's."""
    last, messages = page("await running; return [events.at(-1), agent.messages]")
    assert messages == page(f"return {HISTORY}")
    return last, messages


def test_a_reply_streams_and_its_text_stays_text(page, store, claim):
    chat(store, 1)
    turn = ask(page, claim, AWKWARD)
    store.delta("t", AWKWARD + "\ud83d", attempt=turn.attempt)
    sees(page, AWKWARD)
    store.delta("t", "\ude00", attempt=turn.attempt)
    store.complete(*held(turn))
    last, messages = settled(page)
    assert [m["content"] for m in messages] == ["q1", "a1", AWKWARD, AWKWARD + "😀"]
    assert last["outcome"] == {"type": "success"}
    assert page("return events.filter((e) => e.type === 'MESSAGES_SNAPSHOT').length") == 1


def test_a_reload_resumes_the_running_turn(page, store, claim):
    turn = ask(page, claim)
    store.delta("t", "Hel", attempt=turn.attempt)
    load(page)
    run(page, forwardedProps={"reconnect": True})
    store.delta("t", "lo", attempt=turn.attempt)
    sees(page, "Hello")
    store.cancel("t", turn.turn_id)
    last, messages = settled(page)
    assert (last["outcome"], len(messages)) == ({"type": "cancelled"}, 2)


def use_a_tool(page, store, turn):
    store.delta("t", "Hm", kind="reasoning", attempt=turn.attempt)
    store.delta("t", "Looking", attempt=turn.attempt)
    sees(page, "Looking")
    [made] = calls("openai_chat", "a", text="Looking")
    store.append("t", made | {"reasoning_content": "Hm"}, attempt=turn.attempt)
    store.append(
        "t", [result("openai_chat", "a", "found"), assistant("Done")], attempt=turn.attempt
    )
    store.complete(*held(turn))
    return [
        (
            m["role"],
            m["toolCalls"][0]["function"]["arguments"] if "toolCalls" in m else m["content"],
        )
        for m in settled(page)[1][1:-1]
    ]


def test_a_call_shows_only_its_name_and_state(page, store, claim):
    shown = use_a_tool(page, store, ask(page, claim))
    assert shown == [("assistant", "Looking"), ("assistant", "{}"), ("tool", "")]


def test_reasoning_and_payloads_are_sent_when_asked_for(page, show_everything, store, claim):
    assert use_a_tool(page, store, ask(page, claim)) == [
        *(("reasoning", "Hm"), ("assistant", "Looking")),
        *(("assistant", '{"q": 1}'), ("tool", "found")),
    ]


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ({"status": "resolved", "payload": {"approved": True}}, "answered"),
        ({"status": "resolved", "payload": {"approved": False, "reason": "no"}}, "denied"),
        ({"status": "cancelled"}, "denied"),
    ],
)
def test_an_approval_is_an_interrupt(page, store, claim, answer, state):
    turn = ask(page, claim)
    store.append("t", calls("openai_chat", "a"), attempt=turn.attempt)
    page("await until(() => agent.messages.at(-1).toolCalls)")
    [call] = store.open_calls("t")
    store.request_approval(*held(turn), [call.call])
    assert settled(page)[1][-1]["toolCalls"][0]["function"]["arguments"] == '{"q": 1}'
    [interrupt] = page("return agent.pendingInterrupts")
    run(page, resume=[{"interruptId": interrupt["id"], **answer}])
    turn = claim()
    if state == "answered":
        store.answer("t", call.call, "sent")
    store.complete(*held(turn))
    assert settled(page)[1][-1]["metadata"] == {"state": state}


def test_retracted_text_leaves_the_page_and_a_failure_is_an_error(page, store, claim):
    turn = ask(page, claim)
    seq = store.delta("t", "secret", attempt=turn.attempt).seq
    sees(page, "secret")
    store.retract("t", seq)
    sees(page, "q")
    store.fail(*held(turn), reason="secret")
    last, messages = settled(page)
    assert (last["type"], last["message"]) == ("RUN_ERROR", "Task execution failed.")
    assert "secret" not in str(messages)


def test_redacted_reasoning_leaves_the_page(page, show_everything, admin, claim):
    turn = ask(page, claim)
    seq = admin.delta("t", "secret", kind="reasoning", attempt=turn.attempt).seq
    sees(page, "secret")
    admin.redact("t", seq)
    sees(page, "")


def answered(page, store, turn, text):
    reply(store, turn, text)
    return settled(page)[1]


def test_a_run_that_ends_in_a_stored_question_regenerates_or_edits_it(page, store, claim):
    answered(page, store, ask(page, claim), "one")
    for text in "q", "q", "edited":
        page("agent.setMessages([{ ...agent.messages[0], content: given }])", text)
        run(page)
        answered(page, store, turn := claim(), f"re {text}")
    assert shown(store, "t") == [("user", "edited"), ("assistant", "re edited")]
    assert len(store.versions("t", turn.turn_id)) == 4


@pytest.mark.parametrize(("ending", "says"), [("fail", False), ("cancel", False), ("cancel", True)])
def test_a_retry_takes_up_the_same_turn(page, store, claim, ending, says):
    turn = ask(page, claim)
    store.delta("t", "Hel", attempt=turn.attempt)
    getattr(store, ending)(*held(turn))
    settled(page)
    if not says:
        page("agent.setMessages(agent.messages.slice(0, 1))")
    run(page, forwardedProps={"retry": says})
    again = claim()
    assert again.turn_id == turn.turn_id
    assert [m["content"] for m in answered(page, store, again, "Done")] == ["q", "Done"]


def test_stop_withdraws_an_interrupt_and_regenerate_asks_again(page, store, claim):
    turn = ask(page, claim)
    store.request_approval(*held(turn), made := make_calls(store, turn, "a"))
    settled(page)
    page("await fetch('/api/chat/t/stop', { method: 'POST' })")
    run(page, resume=[{"interruptId": made[0], "status": "cancelled"}])
    last, messages = settled(page)
    assert (last["outcome"], messages[-1]["metadata"]) == (
        {"type": "cancelled"},
        {"state": "withdrawn"},
    )
    page("agent.setMessages(agent.messages.slice(0, 1))")
    run(page)
    assert store.proceed(*held(claim())).reason == "waiting"
    assert [asked["id"] for asked in settled(page)[0]["outcome"]["interrupts"]] == made


def test_a_refused_message_holds_up_no_later_one(page, store, claim):
    load(page)
    page("""agent.addMessage({ id: "blank", role: "user", content: "" });
        await agent.runAgent({}, { onRunFailed: () => ({ stopPropagation: true }) });
        agent.addMessage({ id: "next", role: "user", content: "q" })""")
    run(page)
    assert [m["content"] for m in answered(page, store, claim(), "one")] == ["q", "one"]


def test_files_are_stored_and_kept_through_an_edit(page, store, claim):
    source = {"type": "data", "value": PNG, "mimeType": "image/png"}
    image = {"type": "image", "source": source, "metadata": {"filename": "dot.png"}}
    answered(page, store, ask(page, claim, [image]), "one")
    page("""const [asked] = agent.messages;
        const content = [...asked.content, { type: "text", text: "See" }];
        agent.setMessages([{ ...asked, content }])""")
    run(page)
    file, text = answered(page, store, claim(), "two")[0]["content"]
    [stored] = store.messages("t")[0].attachments
    address = {"type": "url", "value": f"/files/t/{stored['handle']}", "mimeType": "image/png"}
    assert (file, text["text"]) == (image | {"source": address}, "See")
    assert PNG in store.context_json("t")


@pytest.mark.parametrize(
    ("outcome", "state"),
    [({"content": "here"}, "answered"), ({"content": "", "error": "here"}, "error")],
)
def test_a_browser_tools_result_answers_its_call(page, options, store, claim, outcome, state):
    options(browser_tools=["look_up"])
    turn = ask(page, claim)
    hand_off(store, turn, *(made := make_calls(store, turn, "a")))
    last, messages = settled(page)
    assert last["outcome"] == {"type": "success", "pendingToolCallIds": made}
    assert messages[-1]["toolCalls"][0]["function"]["arguments"] == '{"q": 1}'
    page("agent.addMessage(given)", {"id": "r", "role": "tool", "toolCallId": made[0], **outcome})
    run(page)
    said = answered(page, store, claim(), "Done")[-2]
    assert (said["content"], said["metadata"]) == ("here", {"state": state})
    assert shown(store, "t") == [("user", "q"), ("assistant", "Done")]


def test_a_cancelled_interrupt_and_a_question_go_together(page, store, claim):
    turn = ask(page, claim)
    store.request_approval(*held(turn), made := make_calls(store, turn, "a"))
    settled(page)
    page("agent.addMessage({ id: 'next', role: 'user', content: 'Never mind' })")
    run(page, resume=[{"interruptId": made[0], "status": "cancelled"}])
    reply(store, claim(), "one")
    messages = answered(page, store, claim(), "two")
    assert messages[2]["metadata"] == {"state": "denied"}
    assert [m["content"] for m in messages[3:]] == ["one", "Never mind", "two"]


def test_an_approval_interrupts_a_run_though_another_turn_is_queued_behind_it(page, store, claim):
    for text in "q", "queued":
        store.submit("t", user(text))
    load(page)
    run(page, forwardedProps={"reconnect": True})
    turn = claim()
    store.request_approval(*held(turn), made := make_calls(store, turn, "a"))
    page("await until(() => !agent.isRunning)")
    assert [interrupt["id"] for interrupt in page("return agent.pendingInterrupts")] == made


def test_a_run_follows_the_version_that_another_window_opens(page, store, claim):
    turn = ask(page, claim)
    store.regenerate("t", turn.turn_id, user("other"))
    assert [m["content"] for m in answered(page, store, claim(), "new")] == ["other", "new"]


def test_a_woken_turn_is_a_reply_with_no_question(page, store, claim):
    answered(page, store, ask(page, claim), "one")
    store.wake("t", "for the model alone")
    run(page)
    assert [m["content"] for m in answered(page, store, claim(), "two")] == ["q", "one", "two"]


@pytest.mark.anyio
async def test_the_ui_role_can_stream_and_an_unknown_turn_is_an_error(store, dsn_as):
    async def body(*turn):
        return b"".join([piece async for piece in ag_ui.stream(ui, "t", *turn, run_id="r")])

    async with AsyncStore(dsn_as("turnlog_ui")) as ui:
        assert b"RUN_FINISHED" in await body()
        chat(store, 1)
        assert b'"a1"' in await body()
        assert b"There is no such turn." in await body("2")


def test_what_is_not_a_decision_is_refused():
    with pytest.raises(InvalidInput, match="true or false"):
        ag_ui.decisions({"resume": [{"interruptId": "a", "payload": {"approved": "false"}}]})


def test_the_front_ends_load_only_when_asked_for():
    code = "import sys, turnlog; assert 'turnlog.ui' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
