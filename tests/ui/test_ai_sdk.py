"""The AI SDK's own chat client, against the service in the docs."""

import re

import httpx
import pytest

from tests.docs.test_docs import fences
from tests.support.checks import held, lapse
from tests.support.talk import assistant, calls, result, shown, user
from tests.ui.conftest import AWKWARD, PNG, hand_off, make_calls, reply
from turnlog import InvalidInput
from turnlog.ui import ai_sdk

CLIENT = "ai"
[SNIPPET] = fences("docs/front-end.md", "js")
OPTIONS = re.sub(r'import (.*) from (".*");', r"const \1 = await import(\2);", SNIPPET)
HISTORY = "await (await fetch(`${service}/api/chat/t`)).json()"
ANSWER = "chat.lastMessage.parts.map((part) => part.text).join('|')"


def load(page, resume=False, more=""):
    page(f"""
        await globalThis.chat?.stop();
        const id = "t";
        {OPTIONS}
        globalThis.pressStop = stop;
        const messages = {HISTORY};
        if (messages.length) await validateUIMessages({{ messages }});
        const transport = new DefaultChatTransport({{ api: `${{service}}/api/chat` }});
        globalThis.chat = new Chat({{ id, messages, transport, ...options, {more} }});
        if ({str(resume).lower()}) chat.resumeStream();""")


def ask(page, claim, text="q", **loading):
    load(page, **loading)
    page("chat.sendMessage({ text: given })", text)
    return claim()


def sees(page, text):
    page(f"await until(() => {ANSWER} === given)", text)


def gist(messages):
    keys = ("type", "text", "input", "output", "errorText")
    return [
        (
            message["role"] == "user" or message["id"],  # a question's may be any version's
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
    messages = gist(page("return chat.messages"))
    assert messages == gist(page(f"return {HISTORY}"))
    return messages[-1][2]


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


@pytest.mark.parametrize("kind", ["text", "reasoning"])
def test_each_piece_arrives_once_whatever_it_ends_in(page, show_everything, store, claim, kind):
    turn = ask(page, claim)
    page("chat.setMessages = () => { globalThis.redrawn = true }")
    whole = "abc😀d\ufffdef"
    for piece, end in {"a": 1, "b": 2, "c\ud83d": 3, "\ude00d\ufffd": 5, "e": 7, "f": 8}.items():
        store.delta("t", piece, kind=kind, attempt=turn.attempt)
        sees(page, whole[:end])
    store.cancel("t")
    assert settled(page, "cancelled") == [{"type": kind, "text": whole, "state": "done"}]
    assert page("return globalThis.redrawn") is None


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
    ("approved", "arguments", "given"),
    [(True, '{"to": "ann"}', {"to": "ann"}), (False, '{"__proto__": 1}', '{"__proto__": 1}')],
)
@pytest.mark.parametrize("reloads", [False, True])
def test_an_approval_continues_the_same_message(
    page, store, claim, approved, arguments, given, reloads
):
    turn = ask(page, claim)
    made = calls("openai_chat", "a", text="May I?", arguments=arguments)
    store.append("t", made, attempt=turn.attempt)
    sees(page, "May I?|")
    [call] = store.open_calls("t")
    store.request_approval(*held(turn), [call.call])
    asked = {"type": "tool-look_up", "input": given, "state": "approval-requested"}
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
    assert call["errorText"] == "The turn ended before the tool had finished."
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


def answered(page, store, turn, text):
    reply(store, turn, text)
    sees(page, text)
    settled(page, "completed")


@pytest.mark.parametrize(
    "which", ["", "{ messageId: chat.messages[0].id }", "{ messageId: chat.messages[1].id }"]
)
def test_regenerate_makes_a_new_version_each_time(page, store, claim, which):
    answered(page, store, ask(page, claim), "one")
    for text in "two", "three":
        page(f"chat.regenerate({which})")
        answered(page, store, turn := claim(), text)
    assert shown(store, "t") == [("user", "q"), ("assistant", "three")]
    assert len(store.versions("t", turn.turn_id)) == 3


def test_an_earlier_question_can_be_edited_back_and_forth(page, store, claim):
    answered(page, store, ask(page, claim, "A"), "one")
    answered(page, store, ask(page, claim, "later"), "two")
    for text in "BAB":
        page("chat.sendMessage({ text: given, messageId: chat.messages[0].id })", text)
        answered(page, store, turn := claim(), f"re {text}")
        assert shown(store, "t") == [("user", text), ("assistant", f"re {text}")]
    assert len(store.versions("t", turn.turn_id)) == 4


@pytest.mark.parametrize(
    ("is_woken", "ending"), [(False, "failed"), (True, "failed"), (False, "cancelled")]
)
def test_regenerate_after_a_failure_or_stop_retries_the_turn_and_keeps_its_results(
    page, store, claim, is_woken, ending
):
    turn = ask(page, claim)
    if is_woken:
        answered(page, store, turn, "one")
        store.wake("t", "for the model alone")
        turn = claim()
        load(page, resume=True)
    store.answer("t", *make_calls(store, turn, "a"), "found")
    store.delta("t", "Fou", attempt=turn.attempt)
    store.fail(*held(turn)) if ending == "failed" else page("await pressStop()")
    settled(page, ending)
    page("chat.regenerate()")
    again = claim()
    assert again.turn_id == turn.turn_id
    reply(store, again, "Done")
    assert [part["state"] for part in settled(page, "completed")] == ["output-available", "done"]


def ask_approval(page, store, turn):
    store.request_approval(*held(turn), made := make_calls(store, turn, "a"))
    settled(page, "waiting")
    return made[0]


def test_stop_ends_the_running_turn_and_the_queued_one(page, store, claim):
    store.delta("t", "Hel", attempt=ask(page, claim).attempt)
    sees(page, "Hel")
    page("chat.sendMessage({ text: 'more' }); await until(() => chat.messages.length === 4)")
    page("await pressStop()")
    page("await until(() => chat.messages[1].metadata.status === 'cancelled')")
    assert (settled(page, "cancelled"), store.queue()) == ([], [])


def test_two_messages_sent_at_once_each_stand_before_their_reply(page, store, claim):
    load(page)
    page("chat.sendMessage({ text: 'q' }); chat.sendMessage({ text: 'more' })")
    reply(store, claim(), "one")
    answered(page, store, claim(), "two")


def test_stop_withdraws_an_approval_and_retry_asks_again_and_the_status_keeps_up(
    page, store, claim
):
    call = ask_approval(page, store, ask(page, claim))
    page("await pressStop()")
    assert [part["state"] for part in settled(page, "cancelled")] == ["output-denied"]
    page("chat.regenerate()")
    assert store.proceed(*held(claim())).reason == "waiting"
    assert [part["state"] for part in settled(page, "waiting")] == ["approval-requested"]

    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    page("await until(() => chat.lastMessage.metadata.status === 'pending')")
    turn = claim()
    store.answer("t", call, "sent")
    store.delta("t", "Do", attempt=turn.attempt)
    sees(page, "|Do")
    page("await until(() => chat.lastMessage.metadata.calls[given] === 'answered')", call)
    assert page("return chat.lastMessage.metadata.status") == "claimed"


@pytest.mark.parametrize("beside", ["a webhook's call", "a queued question"])
def test_a_decision_is_posted_whatever_else_waits(page, store, claim, beside):
    turn = ask(page, claim)
    other, call = make_calls(store, turn, "a", "b")
    sees(page, "|")
    if beside == "a webhook's call":
        store.hand_off("t", other, turn.attempt)
    else:
        store.answer("t", other, "found")
        page("chat.sendMessage({ text: 'more' }); await until(() => chat.messages.length === 4)")
    store.request_approval(*held(turn), [call])
    page("await until(() => chat.messages[1].metadata.through && chat.status === 'ready')")
    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    page("await until(() => chat.messages[1].metadata.calls[given] === 'running')", call)
    assert store.tool_calls("t")[1].approval == "approved"


def test_a_turn_that_the_page_has_missed_comes_with_its_next_question(page, store, claim):
    answered(page, store, ask(page, claim), "one")
    page("chat.sendMessage({ text: 'next' }); chat.setMessages = () => { globalThis.redrawn = 1 }")
    answered(page, store, claim(), "two")
    assert page("delete chat.setMessages; return globalThis.redrawn") is None
    store.wake("t", "for the model alone")
    reply(store, claim(), "Has it arrived?")
    page("chat.sendMessage({ text: 'Yes' })")
    answered(page, store, claim(), "Good")


@pytest.mark.parametrize("version", [6, 7])
def test_a_page_with_no_options_never_adds_to_text_that_was_taken_back(page, store, claim, version):
    page(f"""const Stock = chatOf(await import("ai{version}"));
        globalThis.chat = new Stock({{ id: "t", messages: [] }});
        chat.sendMessage({{ text: "q" }})""")
    turn = claim()
    seq = store.delta("t", "secret", attempt=turn.attempt).seq
    sees(page, "secret")
    store.retract("t", seq)
    reply(store, turn, "Sorry")
    page("await until(() => chat.status !== 'streaming')")
    expected = ["ready", "Sorry"] if version == 7 else ["error", "secret"]
    assert page(f"return [chat.status, {ANSWER}]") == expected


def test_a_page_with_no_ondata_gets_a_withdrawal_as_a_denial(page, store, claim):
    call = ask_approval(page, store, ask(page, claim, more="onData: undefined"))
    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    page("await until(() => chat.lastMessage.metadata.status === 'pending')")
    store.stop("t")
    page("await until(() => chat.lastMessage.parts[0].state === 'output-denied')")
    assert page("return chat.error") is None


LOSE_NEXT_REQUEST = """const real = fetch;
    globalThis.fetch = async () => { globalThis.fetch = real; throw new TypeError("fetch failed") };
"""


def test_a_message_that_never_arrived_goes_with_the_next_request(page, store, claim):
    load(page)
    page(LOSE_NEXT_REQUEST + "await chat.sendMessage({ text: 'lost' }); chat.regenerate()")
    answered(page, store, claim(), "one")
    page(LOSE_NEXT_REQUEST + "await chat.sendMessage({ text: 'lost too' })")
    page("chat.sendMessage({ text: 'next' })")
    reply(store, claim(), "two")
    answered(page, store, claim(), "three")
    assert [text for _, text in shown(store, "t")][2:] == ["lost too", "two", "next", "three"]


def test_files_are_stored_shown_and_kept_through_regenerate_and_edit(page, store, claim, service):
    files = [
        {"filename": "dot.png", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"},
        {"filename": "a.html", "mediaType": "text/html", "url": "data:text/html;base64,PGI+aGk="},
    ]
    load(page)
    page("chat.sendMessage({ files: given })", [{"type": "file", **file} for file in files])
    answered(page, store, claim(), "one")
    page("chat.regenerate()")
    answered(page, store, claim(), "two")
    load(page)
    page(
        "const [{ id, parts }] = chat.messages;"
        "chat.sendMessage({ text: 'See', files: parts, messageId: id })"
    )
    answered(page, store, claim(), "three")

    *parts, text = page(f"return {HISTORY}")[0]["parts"]
    assert [(p["filename"], p["mediaType"]) for p in parts] == [
        (file["filename"], file["mediaType"]) for file in files
    ]
    served = httpx.get(service + parts[1]["url"], trust_env=False)
    assert (text["text"], served.content) == ("See", b"<b>hi")
    assert served.headers["content-disposition"] == "attachment"
    for format in "openai_chat", "openai_responses", "anthropic", "gemini", "bedrock":
        assert PNG in store.context_json("t", format)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        ("output: { at: toolCall.input.q }", "answered"),
        ("state: 'output-error', errorText: 'no'", "error"),
    ],
)
def test_a_browser_tools_result_answers_its_call_once(
    page, options, store, claim, outcome, state, reloads
):
    options(browser_tools=["look_up"])
    runs = f"""onToolCall({{ toolCall }}) {{
        globalThis.ran = (globalThis.ran ?? 0) + 1;
        chat.addToolOutput({{ toolCallId: toolCall.toolCallId, {outcome} }}) }}"""
    turn = ask(page, claim, more="" if reloads else runs)
    [call] = make_calls(store, turn, "a")
    page("await until(() => chat.lastMessage.parts[0]?.state === 'input-available')")
    hand_off(store, turn, call)
    if reloads:
        settled(page, "waiting")
        load(page, resume=True, more=runs)
    reply(store, claim(), "Done")
    page("await until(() => chat.lastMessage.parts[1]?.text && chat.status === 'ready')")
    assert page("return [ran, chat.lastMessage.metadata.calls]") == [1, {call: state}]
    assert page("return chat.sendAutomaticallyWhen(chat)") is False
    said = store.context("t")["messages"][2]["content"]
    assert said.replace(" ", "") == ('{"at":1}' if state == "answered" else "no")


def test_a_stream_stays_open_while_an_approved_call_is_with_a_webhook(page, store, claim):
    turn = ask(page, claim, more="onToolCall() { globalThis.ran = true }")
    [call] = make_calls(store, turn, "a")
    store.request_approval(*held(turn), [call])
    settled(page, "waiting")
    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    hand_off(store, claim(), call)
    page("await until(() => chat.lastMessage.parts[0].state === 'input-available')")
    store.answer("t", call, "paid")
    reply(store, claim(), "Done")
    settled(page, "completed")
    assert page("return globalThis.ran") is None


def test_a_decision_and_a_question_go_together(page, store, claim):
    turn = ask(page, claim, more="sendAutomaticallyWhen: undefined")
    [call] = make_calls(store, turn, "a")
    store.request_approval(*held(turn), [call])
    settled(page, "waiting")
    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    page("chat.sendMessage({ text: 'And then?' })")
    turn = claim()
    store.answer("t", call, "sent")
    reply(store, turn, "one")
    answered(page, store, claim(), "two")
    assert store.tool_calls("t")[0].approval == "approved"


def test_a_call_that_is_withdrawn_or_has_an_unknown_outcome_says_so(page, store, claim):
    turn = ask(page, claim)
    [asked] = make_calls(store, turn, "a")
    store.request_approval(*held(turn), [asked])
    settled(page, "waiting")
    page("chat.sendMessage({ text: 'Never mind' })")
    turn = claim()
    [begun] = make_calls(store, turn, "b")
    store.dispatch(*held(turn), begun)
    lapse(store, turn)
    assert store.claim("w") is None
    settled(page, "outcome_unknown")
    states = page(
        "return [chat.messages[1], chat.lastMessage]"
        ".map((m) => [m.metadata.calls, m.parts[0].state])"
    )
    assert states == [[{asked: "withdrawn"}, "output-denied"], [{begun: "unknown"}, "output-error"]]
    load(page)


def test_a_stream_follows_the_version_that_another_window_opens(page, store, claim):
    answered(page, store, ask(page, claim), "one")
    turn = ask(page, claim, "next")
    store.delta("t", "old", attempt=turn.attempt)
    sees(page, "old")
    store.regenerate("t", turn.turn_id)
    answered(page, store, claim(), "new")


def test_an_earlier_reply_that_is_retracted_leaves_the_page(page, store, claim):
    answered(page, store, ask(page, claim), "secret")
    turn = ask(page, claim, "next")
    store.delta("t", "Hel", attempt=turn.attempt)
    sees(page, "Hel")
    store.retract("t", store.messages("t")[1].seq)
    answered(page, store, turn, "Hello")
    assert "secret" not in str(page("return chat.messages"))


def test_a_postponed_turn_loses_its_text_and_keeps_its_stream(page, store, claim):
    turn = ask(page, claim)
    store.delta("t", "Hel", attempt=turn.attempt)
    sees(page, "Hel")
    store.postpone(*held(turn), 0.5)
    sees(page, "")
    answered(page, store, claim(), "Again")


@pytest.mark.parametrize("more", ["", "onError: undefined"])
def test_a_refusal_reaches_the_page_in_plain_words_and_holds_up_nothing(page, store, claim, more):
    load(page, more=more)
    page("await chat.sendMessage({ text: ' ' })")
    words = "That cannot be sent: a message needs some text or a file."
    assert page("return chat.error.message") == words
    page("await until(() => chat.messages.length === given)", len(more) and 1)
    page("chat.sendMessage({ text: 'q' })")
    answered(page, store, claim(), "one")


def test_a_refused_decision_leaves_the_page_and_holds_up_nothing(page, store, claim):
    call = ask_approval(page, store, ask(page, claim))
    store.stop("t")
    page("await chat.addToolApprovalResponse({ id: given, approved: true })", call)
    assert [part["state"] for part in settled(page, "cancelled")] == ["output-denied"]
    page("chat.sendMessage({ text: 'next' })")
    answered(page, store, claim(), "one")


def test_what_is_not_a_decision_or_a_reply_is_refused():
    part = {"state": "approval-responded", "approval": {"id": "a", "approved": "false"}}
    with pytest.raises(InvalidInput, match="true or false"):
        ai_sdk.decisions({"parts": [part]})
    with pytest.raises(InvalidInput, match="metadata"):
        ai_sdk.stream(None, "t", continues={"parts": []})
