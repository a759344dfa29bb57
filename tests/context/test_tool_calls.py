"""However a tool exchange was broken, the context pairs each call with one result."""

import json

import pytest

from tests.support.checks import (
    assert_story,
    every_format,
    held,
    valid_context,
)
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    blocks,
    calls,
    items,
    result,
    shown,
    story,
    system,
    user,
)
from turnlog import InvalidInput, Store

Q, NEXT = ("user", "q"), ("user", "next")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
SEARCHING = {"type": "text", "text": "Searching."}


def exchange(id, output):
    return [("call", id), ("result", id, output)]


def call_ids(context):
    return [entry[1] for entry in story(context) if entry[0] == "call"]


@every_format
def test_an_unanswered_call_has_an_unknown_outcome_until_its_result_arrives(store, format):
    store.append("t", [user("q"), *calls(format, "a")], format)
    assert_story(store, [Q, *exchange("a", UNKNOWN_OUTCOME)])
    store.append("t", user("next"), format)
    assert_story(store, [Q, *exchange("a", UNKNOWN_OUTCOME), NEXT])
    assert len(store.events("t")) == 3
    assert store.append("t", result(format, "a", "real"), format).turn_id == "~1"
    assert_story(store, [Q, *exchange("a", "real"), NEXT])
    assert shown(store, "t") == [Q, NEXT]


@every_format
def test_a_result_sits_by_its_call_when_the_assistant_spoke_between(store, format):
    sent = [user("q"), *calls(format, "a"), assistant("Wait."), result(format, "a", "r")]
    store.append("t", sent, format)
    assert_story(store, [Q, *exchange("a", "r"), ("assistant", "Wait.")], formats=["openai_chat"])
    for target in FORMATS:
        context = valid_context(store, target)
        assert sorted(story(context)) == sorted([Q, *exchange("a", "r"), ("assistant", "Wait.")])
    if format in ("openai_responses", "anthropic"):
        assert items(store.context("t", format)) == sent


@every_format
def test_parallel_calls_are_answered_together(store, format):
    answers = [result(format, "c", "rc"), result(format, "a", "ra")]
    store.append("t", [user("q"), *calls(format, *"abc"), *answers, user("next")], format)
    for target in FORMATS:
        told = story(valid_context(store, target))
        assert told[:4] + told[7:] == [Q, ("call", "a"), ("call", "b"), ("call", "c"), NEXT]
        assert sorted(told[4:7]) == [
            ("result", "a", "ra"),
            ("result", "b", UNKNOWN_OUTCOME),
            ("result", "c", "rc"),
        ]


@every_format
@pytest.mark.parametrize("count", [2, 8, 9, 40])
def test_many_parallel_calls_come_back_as_sent(store, format, count):
    ids = [f"c{n}" for n in range(count)]
    sent = [user("q"), *calls(format, *ids), *(result(format, id, id) for id in reversed(ids))]
    if format in ("gemini", "bedrock"):  # these take the results only as one message
        answers = [block for message in sent[2:] for block in blocks(message)]
        sent = [user("q", format), sent[1], user(answers, format)]
    store.append("t", sent, format)
    assert items(valid_context(store, format)) == sent


@every_format
def test_assistant_messages_in_a_row_before_their_results_are_grouped(store, format):
    replies = calls(format, "a", text="One.") + calls(format, "b", text="Two.")
    answers = [result(format, "b", "rb"), result(format, "a", "ra")]
    store.append("t", [user("q"), *replies, *answers], format)
    one = [("assistant", "One."), *exchange("a", "ra")]
    two = [("assistant", "Two."), *exchange("b", "rb")]
    assert_story(store, [Q, *one, *two], formats=["openai_chat"])
    for target in FORMATS:
        assert sorted(story(valid_context(store, target))) == sorted([Q, *one, *two])


@every_format
def test_an_instruction_between_a_call_and_its_result_does_not_part_them(store, format):
    sent = [user("q"), *calls(format, "a"), system("Hurry."), result(format, "a", "r")]
    store.append("t", [*sent, assistant("a")], format)
    for target in FORMATS:
        told = story(valid_context(store, target))
        assert [entry for entry in told if entry[0] in ("call", "result")] == exchange("a", "r")


@every_format
@pytest.mark.parametrize("between", [[], [user("next")]], ids=["one turn", "two turns"])
def test_a_reused_call_id_pairs_each_result_with_its_own_call(store, format, between):
    first, second = ([*calls(format, "a"), result(format, "a", out)] for out in ("r1", "r2"))
    store.append("t", [user("q"), *first, *between, *second], format)
    for target in FORMATS:
        context = valid_context(store, target)
        one, two = call_ids(context)
        assert one == "a"
        assert (two == "a") == (
            target == format and format not in ("openai_responses", "anthropic")
        )
        later = [NEXT] * len(between) + exchange(two, "r2")
        assert story(context) == [Q, *exchange("a", "r1"), *later]


@every_format
def test_an_id_used_twice_in_one_reply_is_told_apart(store, format):
    answers = [result(format, "a", "r1"), result(format, "a", "r2")]
    store.append("t", [user("q"), *calls(format, "a", "a"), *answers], format)
    for target in FORMATS:
        context = valid_context(store, target)
        one, two = call_ids(context)
        assert one != two
        assert story(context)[3:] == [("result", one, "r1"), ("result", two, "r2")]


@every_format
@pytest.mark.parametrize(
    ("id", "kept_by", "kept_by_own"),
    [
        ("x" * 40, FORMATS, []),
        ("x" * 5000, ["anthropic"], ["gemini"]),
        ("functions.look_up:0", ["openai_chat", "openai_responses"], ["gemini", "bedrock"]),
    ],
    ids=["ordinary", "5 KB", "punctuated"],
)
def test_an_id_is_rewritten_only_where_it_would_be_refused(store, format, id, kept_by, kept_by_own):
    for task in "tu":
        store.append(task, [user("q"), *calls(format, id), result(format, id, "r")], format)
    for target in FORMATS:
        context = valid_context(store, target)
        [sent] = call_ids(context)
        assert (sent == id) == (target in kept_by or target == format in kept_by_own)
        assert story(context) == [Q, *exchange(sent, "r")]
        assert store.context("u", target) == context


@every_format
def test_a_result_may_answer_the_id_that_the_model_was_given(store, format):
    store.append("t", [user("q"), *calls("anthropic", "x." * 100)], "anthropic")
    [alias] = call_ids(store.context("t", format))
    store.append("t", result(format, alias, "r"), format)
    assert_story(store, [Q, *exchange(alias, "r")])


@every_format
def test_a_stray_or_second_result_is_stored_and_left_out(store, format):
    answers = [result(format, id, out) for id, out in [("z", "stray"), ("a", "r"), ("a", "again")]]
    sent = [user("q"), *calls(format, "a"), *answers, user("next"), result(format, "y", "stray")]
    store.append("t", sent, format)
    assert [e.data for e in store.events("t")] == sent
    assert_story(store, [Q, *exchange("a", "r"), NEXT])


def test_text_beside_an_anthropic_result_opens_no_turn_and_follows_the_result(store):
    blocks = [{"type": "text", "text": "next"}, *result("anthropic", "a", "r")["content"]]
    receipt = store.append("t", [user("q"), *calls("anthropic", "a"), user(blocks)], "anthropic")
    assert receipt.turn_id == "~1"
    assert shown(store, "t") == [Q, NEXT]
    assert_story(store, [Q, *exchange("a", "r"), NEXT])


def test_results_for_two_turns_must_come_in_two_messages(store):
    sent = [user("q"), *calls("anthropic", "a"), user("next"), *calls("anthropic", "b")]
    store.append("t", sent, "anthropic")
    answers = [result("anthropic", id, f"r{id}") for id in "ab"]
    with pytest.raises(InvalidInput, match="append them separately"):
        store.append("t", user([answer["content"][0] for answer in answers]), "anthropic")
    store.append("t", answers, "anthropic")
    assert_story(store, [Q, *exchange("a", "ra"), NEXT, *exchange("b", "rb")])


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
@pytest.mark.parametrize(
    ("arguments", "input"),
    [('{"q": "Par', {"input": '{"q": "Par'}), ("", {}), ("[1]", {"input": "[1]"})],
)
def test_broken_arguments_are_kept_and_given_to_anthropic_as_an_object(
    store, format, arguments, input
):
    sent = [user("q"), *calls(format, "a", arguments=arguments), result(format, "a", "r")]
    store.append("t", sent, format)
    assert items(valid_context(store, format)) == sent
    assert valid_context(store, "anthropic")["messages"][1]["content"][0]["input"] == input


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("anthropic", [assistant([SEARCH, FOUND, SEARCHING])]),
        ("anthropic", [assistant([SEARCH]), assistant([FOUND, SEARCHING])]),
        (
            "openai_responses",
            [
                {"type": "web_search_call", "id": "ws_1", "status": "completed"},
                assistant("Searching."),
            ],
        ),
    ],
)
def test_a_tool_that_the_provider_ran_gets_no_result_from_the_client(store, format, reply):
    sent = [user("q"), *reply, user("next")]
    store.append("t", sent, format)
    assert items(store.context("t", format)) == sent
    assert_story(store, [Q, ("assistant", "Searching."), NEXT])


@pytest.mark.parametrize("kept", [[], [SEARCHING]])
@pytest.mark.parametrize("stranded", [SEARCH, SEARCH | {"type": "mcp_tool_use"}, FOUND])
def test_half_of_a_provider_tool_exchange_is_dropped(store, kept, stranded):
    store.append("t", [user("q"), assistant([*kept, stranded]), user("next")], "anthropic")
    reply = [assistant(kept)] if kept else []
    assert valid_context(store, "anthropic")["messages"] == [user("q"), *reply, user("next")]


def test_a_paused_provider_tool_stays_open_so_that_the_turn_can_go_on(store):
    sent = [user("q"), assistant([SEARCHING, SEARCH])]
    store.append("t", sent, "anthropic")
    assert valid_context(store, "anthropic")["messages"] == sent


def test_a_running_result_keeps_its_call_open_for_the_final_one(store):
    running = result("anthropic", "a", "started")
    running["content"][0]["status"] = "running"
    sent = [user("q"), *calls("anthropic", "a"), running, assistant("Wait.")]
    sent.append(result("anthropic", "a", "done"))
    store.append("t", sent, "anthropic")
    assert valid_context(store, "anthropic")["messages"] == sent
    results = [e for e in story(valid_context(store, "openai_chat")) if e[0] == "result"]
    assert results == [("result", "a", "done")]


@pytest.mark.parametrize(
    "call",
    [
        {"type": "custom_tool_call", "call_id": "a", "name": "sh", "input": "ls"},
        {"type": "apply_patch_call", "call_id": "a", "status": "completed", "operation": {}},
    ],
)
def test_an_unanswered_responses_call_gets_an_output_of_its_own_kind(store, call):
    store.append("t", [user("q"), call, user("next")], "openai_responses")
    _, sent, output, _ = valid_context(store, "openai_responses")["input"]
    assert sent == call
    assert (output["type"], output["output"]) == (call["type"] + "_output", UNKNOWN_OUTCOME)


@every_format
@pytest.mark.parametrize("ending", ["complete", "cancel"])
def test_an_ended_turn_still_takes_a_result(store, format, ending):
    store.append("t", [user("q"), *calls(format, "a")], format)
    getattr(store, ending)("t")
    store.append("t", result(format, "a", "r"), format)
    assert_story(store, [Q, *exchange("a", "r")])


@every_format
def test_a_failure_is_told_after_the_exchange_that_it_broke(store, format):
    store.append("t", [user("q"), *calls(format, "a")], format)
    store.fail("t", step="tool", reason="boom")
    line = ("user", "Previous execution failed: step=tool; reason=boom")
    assert_story(store, [Q, *exchange("a", UNKNOWN_OUTCOME), line])
    store.append("t", result(format, "a", "r"), format)
    assert_story(store, [Q, *exchange("a", "r"), line])


def await_approval(store, format):
    store.submit("t", user("q"), "1", format=format)
    claim = store.claim("w")
    store.append("t", calls(format, "a"), format, attempt=claim.attempt)
    store.suspend(*held(claim))


@every_format
def test_an_approved_turn_resumes_where_it_stopped(dsn, store, format):
    with Store(dsn) as before_the_restart:
        await_approval(before_the_restart, format)
    store.requeue("t", "1")
    claim = store.claim("another")
    assert [(call.name, call.state) for call in store.tool_calls("t")] == [("look_up", "open")]
    store.append("t", [result(format, "a", "r"), assistant("a")], format, attempt=claim.attempt)
    store.complete(*held(claim))
    assert_story(store, [Q, *exchange("a", "r"), ("assistant", "a")])


@every_format
def test_a_cancel_while_waiting_blocks_nothing(store, format):
    await_approval(store, format)
    store.cancel("t", "1")
    store.submit("t", user("next"), "2", format=format)
    assert store.claim("w").turn_id == "2"
    assert_story(store, [Q, *exchange("a", UNKNOWN_OUTCOME), NEXT])


@every_format
def test_the_transcript_holds_no_tool_payload(store, db, format):
    reply = calls(format, "PAYLOAD", text="Looking.", arguments=json.dumps({"q": "PAYLOAD"}))
    store.append("t", [user("q"), *reply, result(format, "PAYLOAD", "PAYLOAD")], format)
    rows = db.execute("SELECT content, t::text ~ 'PAYLOAD' FROM turnlog.transcript t ORDER BY seq")
    assert rows.fetchall() == [("q", False), ("Looking.", False)]


@every_format
def test_a_result_answers_the_latest_open_call_of_its_id_unless_it_names_a_turn(store, format):
    for question in "qrs":
        store.append("t", [user(question), *calls(format, "a")], format)
    store.append("t", result(format, "a", "first"), format, turn_id="~1")
    store.append("t", result(format, "a", "third"), format)
    for target in FORMATS:
        outputs = [e[2] for e in story(valid_context(store, target)) if e[0] == "result"]
        assert outputs == ["first", UNKNOWN_OUTCOME, "third"]


@every_format
@pytest.mark.parametrize(("output", "text"), [(None, ""), ({"x": 1}, '{"x":1}')])
def test_a_result_that_is_not_text_is_sent_as_text(store, format, output, text):
    store.append("t", [user("q"), *calls(format, "a"), result(format, "a", output)], format)
    assert_story(store, [Q, *exchange("a", text)])
