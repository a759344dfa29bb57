"""The AI SDK's own chat client, against the service in the docs."""

import pytest

from tests.docs.test_docs import fences
from tests.support.checks import held, lapse
from tests.support.talk import assistant, calls, result, user
from tests.ui.conftest import AWKWARD
from turnlog import InvalidInput
from turnlog.ui import ai_sdk

[OPTIONS] = fences("docs/front-end.md", "js")
HISTORY = "await (await fetch(`${service}/api/chat/t`)).json()"
ANSWER = "chat.lastMessage.parts.map((part) => part.text).join('|')"


def load(page, resume=False):
    page(f"""
        await globalThis.chat?.stop();
        {OPTIONS}
        const messages = {HISTORY};
        if (messages.length) await validateUIMessages({{ messages }});
        const transport = new DefaultChatTransport({{ api: `${{service}}/api/chat` }});
        globalThis.chat = new Chat({{ id: "t", messages, transport, ...options }});
        if ({str(resume).lower()}) chat.resumeStream();""")


def ask(page, claim, text="q"):
    load(page)
    page("chat.sendMessage({ text: given })", text)
    return claim()


def sees(page, text):
    page(f"await until(() => {ANSWER} === given)", text)


def gist(messages):
    keys = ("type", "text", "input", "output", "errorText")
    return [
        (
            message["id"],
            message.get("metadata"),
            [
                {key: part[key] for key in keys if key in part}
                | {"state": part.get("state", "done")}
                for part in message["parts"]
            ],
        )
        for message in messages
    ]


def settled(page, status):
    """The reply's parts once its stream has ended. The page must equal a new one."""
    page(
        "await until(() => chat.lastMessage.metadata?.status === given"
        " && ['ready', 'error'].includes(chat.status))",
        status,
    )
    shown = gist(page("return chat.messages"))
    assert shown == gist(page(f"return {HISTORY}"))
    return shown[-1][2]


def test_a_reply_streams_and_its_text_stays_text(page, store, claim):
    turn = ask(page, claim, AWKWARD)
    store.delta("t", AWKWARD + "\ud83d", attempt=turn.attempt)
    sees(page, AWKWARD)
    store.delta("t", "\ude00", attempt=turn.attempt)
    sees(page, AWKWARD + "😀")
    page("chat.setMessages = () => { globalThis.redrawn = true }")
    store.append("t", assistant(AWKWARD + "😀!"), attempt=turn.attempt)
    store.complete(*held(turn))
    assert settled(page, "completed") == [
        {"type": "text", "text": AWKWARD + "😀!", "state": "done"}
    ]
    assert page("return [chat.status, globalThis.redrawn]") == ["ready", None]
    assert store.messages("t")[0].content == AWKWARD


def test_a_reload_resumes_the_running_turn_and_then_the_queued_one(page, store, claim):
    turn = ask(page, claim)
    store.delta("t", "Hel", attempt=turn.attempt)
    load(page, resume=True)
    sees(page, "Hel")
    store.delta("t", "lo", attempt=turn.attempt)
    sees(page, "Hello")
    store.submit("t", user("more"), "2")
    load(page, resume=True)
    page("await until(() => chat.status === 'streaming')")
    with store.transaction() as at_once:  # so that no poll sees the second turn running
        at_once.complete(*held(turn))
        turn = at_once.claim("worker")
        at_once.append("t", assistant("Yes"), attempt=turn.attempt)
        at_once.complete(*held(turn))
    settled(page, "completed")
    texts = page("return chat.messages.map((m) => m.parts.map((part) => part.text))")
    assert texts == [["q"], ["Hello"], ["more"], ["Yes"]]


def use_a_tool(page, store, turn):
    store.delta("t", "Hm", kind="reasoning", attempt=turn.attempt)
    store.delta("t", "Looking", attempt=turn.attempt)
    page("await until(() => chat.lastMessage.parts.some((part) => part.text === 'Looking'))")
    [made] = calls("openai_chat", "a", text="Looking", arguments='{"film": "Infinity War"}')
    store.append("t", made | {"reasoning_content": "Hm"}, attempt=turn.attempt)
    page("await until(() => chat.lastMessage.parts.at(-1).state === 'input-available')")
    store.append(
        "t", [result("openai_chat", "a", "found"), assistant("Done")], attempt=turn.attempt
    )
    store.complete(*held(turn))
    return settled(page, "completed")


def test_a_call_shows_only_its_name_and_state(page, store, claim):
    assert use_a_tool(page, store, ask(page, claim)) == [
        {"type": "text", "text": "Looking", "state": "done"},
        {"type": "tool-look_up", "input": {}, "output": None, "state": "output-available"},
        {"type": "text", "text": "Done", "state": "done"},
    ]


def test_reasoning_and_payloads_are_sent_when_asked_for(page, show_everything, store, claim):
    thought, _, call, _ = use_a_tool(page, store, ask(page, claim))
    assert thought == {"type": "reasoning", "text": "Hm", "state": "done"}
    assert (call["input"], call["output"]) == ({"film": "Infinity War"}, "found")


@pytest.mark.parametrize(
    ("approved", "arguments", "shown"),
    [(True, '{"to": "ann"}', {"to": "ann"}), (False, '{"__proto__": 1}', '{"__proto__": 1}')],
)
@pytest.mark.parametrize("reloads", [False, True])
def test_an_approval_continues_the_same_message(
    page, store, claim, approved, arguments, shown, reloads
):
    turn = ask(page, claim)
    made = calls("openai_chat", "a", text="May I?", arguments=arguments)
    store.append("t", made, attempt=turn.attempt)
    sees(page, "May I?|")
    [call] = store.open_calls("t")
    store.request_approval(*held(turn), [call.call])
    asked = {"type": "tool-look_up", "input": shown, "state": "approval-requested"}
    assert settled(page, "waiting")[1] == asked
    if reloads:
        load(page)
    answer = {"id": call.call, "approved": approved, "reason": "because"}
    page("await chat.addToolApprovalResponse(given)", answer)
    turn = claim()
    if approved:
        store.answer("t", call.call, "sent")
    store.append("t", assistant("Done"), attempt=turn.attempt)
    store.complete(*held(turn))
    sees(page, "May I?||Done")
    state = page(
        "await until(() => chat.status === 'ready'); return chat.lastMessage.parts[1].state"
    )
    assert state == ("output-available" if approved else "output-denied")
    assert store.tool_calls("t")[0].approval == ("approved" if approved else "denied")
    load(page)


def test_a_failure_is_an_error_without_its_reason(page, store, claim):
    turn = ask(page, claim)
    store.append("t", calls("openai_chat", "a"), attempt=turn.attempt)
    store.fail(*held(turn), reason="secret")
    call, notice = settled(page, "failed")
    assert call["state"] == "output-error"
    assert page("return chat.error.message") == notice["text"] == "Task execution failed."


def test_a_cancelled_reply_keeps_what_it_said(page, store, claim):
    turn = ask(page, claim)
    store.delta("t", "Hel", attempt=turn.attempt)
    sees(page, "Hel")
    store.cancel("t", turn.turn_id)
    assert settled(page, "cancelled") == [{"type": "text", "text": "Hel", "state": "done"}]


@pytest.mark.parametrize("how", ["retracted", "discarded"])
def test_text_that_is_taken_back_leaves_the_page(page, store, claim, how):
    turn = ask(page, claim)
    seq = store.delta("t", "secret", attempt=turn.attempt).seq
    sees(page, "secret")
    if how == "retracted":
        store.retract("t", seq)
    else:
        lapse(store, turn)
        turn = claim()
    sees(page, "")
    store.append("t", assistant("Sorry"), attempt=turn.attempt)
    store.complete(*held(turn))
    assert [part["text"] for part in settled(page, "completed")] == ["Sorry"]


def test_a_deleted_conversation_leaves_the_page(page, store, claim):
    store.delta("t", "secret", attempt=ask(page, claim).attempt)
    sees(page, "secret")
    store.delete("t")
    page("await until(() => chat.messages.length === 0)")


def test_what_is_not_a_decision_or_a_reply_is_refused():
    part = {"state": "approval-responded", "approval": {"id": "a", "approved": "false"}}
    with pytest.raises(InvalidInput, match="true or false"):
        ai_sdk.decisions({"parts": [part]})
    with pytest.raises(InvalidInput, match="metadata"):
        ai_sdk.stream(None, "t", continues={"parts": []})
