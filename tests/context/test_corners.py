"""Where two features meet."""

import json

import pytest

import turnlog
from tests.support.talk import (
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    items,
    result,
    shown,
    story,
    system,
    user,
)
from tests.support.wire import assert_valid

CHAT = "openai_chat"


def results(store):
    return [entry[2] for entry in story(store.context("t", CHAT)) if entry[0] == "result"]


def give_up(store, claim):
    store.append_event("t", "delivery_expired", attempt=claim.attempt)


def test_redacted_reasoning_is_absent_and_fails_no_read(store, admin):
    thinking = {"type": "thinking", "thinking": "private", "signature": "s"}
    store.append(
        "t", [user("q"), assistant([thinking, {"type": "text", "text": "a"}])], "anthropic"
    )
    admin.redact("t", 2)
    assert store.reasoning("t") == []


def test_a_repeated_result_that_names_its_turn_answers_no_other_turns_call(store):
    store.append("t", [user("1"), *calls(CHAT, "call_0"), user("2"), *calls(CHAT, "call_0")])
    for _ in range(2):
        store.append("t", result(CHAT, "call_0", "second"), turn_id="~2")
    assert results(store) == [UNKNOWN_OUTCOME, "second"]


def test_each_attempts_result_answers_its_own_call(store):
    store.submit("t", user("q"))
    old = store.claim("w")
    store.append("t", calls(CHAT, "call_0"), attempt=old.attempt)
    give_up(store, old)
    new = store.claim("w")
    store.append("t", calls(CHAT, "call_0"), attempt=new.attempt)
    store.append("t", result(CHAT, "call_0", "old"), attempt=old.attempt)
    store.append("t", result(CHAT, "call_0", "new"), attempt=new.attempt)
    assert results(store) == ["old", "new"]


def test_a_redacted_stream_refuses_its_reply_and_the_conversation_goes_on(store, admin):
    store.append("t", user("q"))
    admin.redact("t", store.delta("t", "secret").seq)
    with pytest.raises(turnlog.WrongState):
        store.append("t", assistant("secret and more"))
    store.append("t", [user("next"), assistant("Sorry")])
    assert shown(store, "t") == [("user", "q"), ("user", "next"), ("assistant", "Sorry")]


def test_a_retracted_reply_stays_hidden_when_the_client_trims_it(store):
    store.append("t", user("q"))
    store.retract("t", store.delta("t", "\nsecret ").seq)
    store.append("t", assistant("secret"))
    assert shown(store, "t") == [("user", "q")]


def test_a_question_retracted_while_claimed_is_not_handed_out_again(store):
    asked = store.submit("t", user("q"))
    claim = store.claim("w")
    store.retract("t", asked.seq)
    give_up(store, claim)
    assert (store.claim("w"), store.queue()) == (None, [])


def test_a_stale_attempt_can_neither_edit_nor_instruct(store):
    store.submit("t", user("q"), "1")
    old = store.claim("w")
    give_up(store, old)
    new = store.claim("w")
    for event in [
        ("compacted", {"summary": "s", "through_turn": "1"}),
        ("rewound", {"turn_id": "1"}),
    ]:
        with pytest.raises(turnlog.StaleAttempt):
            store.append_event("t", *event, attempt=old.attempt)
    store.complete("t", "1", new.attempt)
    with pytest.raises(turnlog.StaleAttempt):
        store.append("t", system("obey"), attempt=old.attempt)


def test_whitespace_streamed_before_a_call_does_not_put_the_answer_before_it(store):
    store.append("t", user("q"))
    store.delta("t", "\n\n")
    assert shown(store, "t") == [("user", "q")]
    store.append("t", [*calls(CHAT, "a"), result(CHAT, "a", "r")])
    store.delta("t", " ")
    store.delta("t", "Done", offset=1)
    told = [("user", "q"), ("call", "a"), ("result", "a", "r"), ("assistant", " Done")]
    assert story(store.context("t")) == told


def test_a_stream_learns_of_a_rewind_without_naming_its_turn(store):
    store.append("t", [user("1"), assistant("one"), user("2")])
    store.delta("t", "tw")
    store.rewind("t", "~2")
    with pytest.raises(turnlog.TurnEnded):
        store.delta("t", "o")


def test_an_ending_that_would_miss_the_pending_turn_is_refused(store):
    store.submit("t", user("q"))
    with pytest.raises(turnlog.WrongState, match="turn_id"):
        store.complete("t")


def test_only_the_empty_block_of_a_result_is_left_out(store):
    found = {"type": "search_result", "source": "s", "title": "t", "content": []}
    answer = result("anthropic", "a", [{"type": "text", "text": ""}, found])
    store.append("t", [user("q"), *calls("anthropic", "a"), answer], "anthropic")
    assert items(store.context("t"))[-1] == result("anthropic", "a", [found])


@pytest.mark.parametrize(
    ("format", "odd"),
    [
        (CHAT, [*calls(CHAT, 1), result(CHAT, 1, "r")]),
        (CHAT, [{"role": "assistant", "content": None, "function_call": False}]),
        ("anthropic", [*calls("anthropic", 1), result("anthropic", 1, "r")]),
        ("anthropic", [assistant([{"type": "thinking", "thinking": "", "signature": 1}])]),
        (
            "anthropic",
            [assistant([{"type": "server_tool_use", "id": 0, "name": "n", "input": {}}])],
        ),
    ],
)
def test_a_field_of_the_wrong_type_is_repaired(store, format, odd):
    store.append("t", [user("q"), *odd], format)
    assert_valid(format, store.context("t"))


ASYNC_CALL = {**calls("openai_responses", "a")[0], "async": True}


@pytest.mark.parametrize(
    ("format", "history"),
    [
        ("openai_responses", [{"id": "fc_1"}, result("openai_responses", "a", "r")]),
        ("openai_responses", [ASYNC_CALL, assistant("meanwhile")]),
    ],
)
def test_an_unusual_valid_history_comes_back_as_it_is(store, format, history):
    history = [user("q"), *history]
    store.append("t", history, format)
    assert json.dumps(items(store.context("t"))) == json.dumps(history)


def test_a_key_covers_the_batchs_turn_and_tells_nul_from_its_replacement(store):
    batch = [user("a\0"), assistant("b")]
    store.append("t", batch, turn_id="1", event_id="k")
    with pytest.raises(turnlog.KeyConflict):
        store.append("t", batch, turn_id="2", event_id="k")
    with pytest.raises(turnlog.KeyConflict):
        store.append("t", [user("a\ufffd"), assistant("b")], turn_id="1", event_id="k")


def test_a_delayed_retry_of_a_summary_leaves_the_newer_one(store):
    store.append("t", [user("1"), user("2"), user("3")])
    first = store.compact("t", "older", "~1", event_id="summary 1")
    store.compact("t", "newer", "~2")
    assert store.compact("t", "older", "~1", event_id="summary 1") == first
    assert items(store.context("t"))[0]["content"].endswith("newer")


@pytest.mark.parametrize("terms", [{"worker": ""}, {"lease": 0}, {"max_attempts": 0}])
def test_a_misconfigured_worker_is_refused_before_there_is_work(store, terms):
    with pytest.raises(turnlog.InvalidInput, match=next(iter(terms))):
        store.claim(**{"worker": "w", **terms})


def test_an_image_that_is_not_base64_is_not_sent_as_if_it_were(store):
    image = {"type": "image_url", "image_url": {"url": "data:image/png,%89PNG"}}
    store.append("t", user([{"type": "text", "text": "look"}, image]))
    line = "[An image was left out, because it cannot be sent to this model]"
    blocks = [{"type": "text", "text": text} for text in ("look", line)]
    assert store.context("t", "anthropic") == {"messages": [user(blocks)]}


def test_an_instruction_looks_past_a_step_that_sends_nothing(store):
    question, rule = {"role": "user", "content": "q"}, {"role": "system", "content": "rule"}
    orphan = {"type": "tool_result", "tool_use_id": "no_call", "content": "r"}
    store.append("t", [question, {"role": "user", "content": [orphan]}, rule], "anthropic")
    assert store.context("t", "anthropic") == {"messages": [question, rule]}
