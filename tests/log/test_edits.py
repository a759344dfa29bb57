"""Edit, regenerate, retract and fork."""

import pytest

from tests.support.checks import (
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
    held,
    valid_context,
)
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    result,
    said,
    shown,
    system,
    user,
)
from turnlog import KeyConflict, NotFound, TurnEnded


@every_format
@pytest.mark.parametrize("question", ["q2", "edited"], ids=["regenerate", "edit"])
def test_a_rewind_and_a_new_turn_replace_that_turn_and_all_later_ones(store, format, question):
    chat(store, 1, 2, 3, format=format)
    log = store.events("t")
    store.rewind("t", "2")
    assert_both_views(store, exchanges(1))
    store.append("t", [user(question), assistant("anew")], format)
    assert_both_views(store, [*exchanges(1), ("user", question), ("assistant", "anew")])
    assert store.events("t")[:6] == log


def test_rewinding_the_first_turn_keeps_the_instructions(store):
    store.append("t", system("s"))
    chat(store, 1)
    store.rewind("t", "1")
    assert (store.context("t"), store.messages("t")) == ({"messages": [system("s")]}, [])


def test_a_rewind_cancels_unfinished_turns(store):
    for n in "12":
        store.submit("t", user(f"q{n}"), n)
    claim = store.claim("w")
    store.delta("t", "Hel", attempt=claim.attempt)
    store.rewind("t", "1")
    assert store.queue() == []
    for turn_id in (None, "1"):
        with pytest.raises(TurnEnded):
            store.delta("t", "lo", turn_id=turn_id, attempt=claim.attempt)
    store.submit("t", user("edited"), "3")
    assert store.claim("w").turn_id == "3"
    assert_both_views(store, [("user", "edited")])


def test_a_retry_does_not_bring_back_a_rewound_turn(store):
    chat(store, 1, 2)
    store.rewind("t", "2")
    chat(store, 2)
    assert_both_views(store, exchanges(1))


def test_a_retried_rewind_spares_the_turn_that_replaced_it(store):
    chat(store, 1, 2)
    store.rewind("t", "2")
    chat(store, 3)
    store.rewind("t", "2")
    assert_both_views(store, exchanges(1, 3))


@every_format
def test_a_late_result_for_a_rewound_call_is_in_no_view(store, format):
    store.append("t", [user("q"), *calls(format, "a")], format, turn_id="1")
    store.rewind("t", "1")
    chat(store, 2)
    store.append("t", result(format, "a", "late"), format)
    assert_story(store, exchanges(2))
    assert store.tool_calls("t") == []


@every_format
def test_a_reply_retracted_after_its_tool_ran_is_in_neither_view(store, format):
    store.append("t", user("q"), format)
    reply = store.append("t", calls(format, "a", text="unsafe"), format)
    store.append("t", [result(format, "a", "r"), assistant("a"), user("next")], format)
    store.retract("t", reply.first_seq)
    assert_both_views(store, [("user", "q"), ("assistant", "a"), ("user", "next")])


@every_format
def test_a_retracted_result_leaves_its_call_with_an_unknown_outcome(store, format):
    receipt = store.append("t", [user("q"), *calls(format, "a"), result(format, "a", "r")], format)
    store.retract("t", receipt.seq)
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", UNKNOWN_OUTCOME)])
    store.append("t", result(format, "a", "cleaned"), format)
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", "cleaned")])


@every_format
def test_retracting_a_question_keeps_its_answer(store, format):
    chat(store, 1, 2, format=format)
    store.retract("t", 3)
    assert_both_views(store, [*exchanges(1), ("assistant", "a2")])


@pytest.mark.parametrize("named_by", ["its row", "its message"])
def test_a_retracted_reply_does_not_come_back_as_its_deltas(store, named_by):
    store.append("t", user("q"))
    store.delta("t", "unsafe")
    receipt = store.append("t", assistant("unsafe"))
    store.retract("t", store.messages("t")[1].seq if named_by == "its row" else receipt.seq)
    assert_both_views(store, [("user", "q")])


@pytest.mark.parametrize(
    "finish",
    [lambda s: s.cancel("t"), lambda s: s.append("t", assistant("unsafe words"))],
    ids=["cancelled", "finished"],
)
def test_a_reply_retracted_mid_stream_stays_hidden(store, finish):
    store.append("t", user("q"))
    store.retract("t", store.delta("t", "unsafe").seq)
    store.delta("t", " words")
    assert_both_views(store, [("user", "q")])
    finish(store)
    assert_both_views(store, [("user", "q")])


def test_a_retracted_instruction_is_not_sent(store):
    store.append("t", [system("old"), system("new"), user("q")])
    store.retract("t", 1)
    assert valid_context(store, "anthropic") == {"system": "new", "messages": [user("q")]}


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s.retract("t", 9),
        lambda s: s.retract("u", 1),
        lambda s: s.rewind("t", "9"),
        lambda s: s.fork("u", "v"),
        lambda s: s.fork("t", "v", "9"),
    ],
)
def test_an_edit_of_what_does_not_exist_is_refused(store, edit):
    chat(store, 1)
    with pytest.raises(NotFound):
        edit(store)
    assert [(task.task_id, task.last_seq) for task in store.tasks()] == [("t", 2)]


@every_format
def test_a_fork_has_the_same_bytes_and_then_goes_its_own_way(store, format):
    exchange = [*calls(format, "x." * 50), result(format, "x." * 50, "r")]
    store.append("t", [system("s"), user("q"), *exchange], format)
    store.delta("t", "Hel")
    store.fail("t", step="s", reason="r")
    chat(store, 2, 3, format=format)
    store.rewind("t", "3")
    store.fork("t", "u")
    for target in FORMATS:
        assert store.context_json("u", target) == store.context_json("t", target)
    common = shown(store, "t")
    chat(store, 4)
    chat(store, 5, task_id="u")
    assert (shown(store, "t"), shown(store, "u")) == (common + exchanges(4), common + exchanges(5))


def test_a_fork_through_a_turn_has_nothing_of_later_ones(store):
    chat(store, 1, 2, 3)
    store.retract("t", 2)
    store.compact("t", "All three.", "3")
    store.fork("t", "u", "2")
    assert_both_views(store, [("user", "q1"), *exchanges(2)], "u")


def test_a_fork_keeps_the_summary_of_its_turns(store):
    chat(store, 1, 2)
    store.compact("t", "So far.", "1")
    store.fork("t", "u")
    assert said(store.context("u")) == said(store.context("t")) != exchanges(1, 2)


def test_a_fork_has_no_claims(store):
    for n in "12":
        store.submit("t", user(f"q{n}"), n)
    claim = store.claim("w")
    store.fork("t", "u")
    assert [m.delivery_status for m in store.messages("u")] == [None, None]
    assert (store.queue("u"), store.claim("w")) == ([], None)
    store.complete(*held(claim))


def test_a_fork_s_usage_is_not_counted_twice(store, db):
    meta = {"usage": {"input_tokens": 7}}
    store.append("t", [user("q"), assistant("a")], meta=meta)
    store.fork("t", "u")
    store.append("u", assistant("b"), meta=meta)
    rows = db.execute("SELECT task_id, sum(input_tokens) FROM turnlog.usage GROUP BY 1 ORDER BY 1")
    assert rows.fetchall() == [("t", 7), ("u", 7)]


def test_a_fork_can_be_retried_and_overwrites_nothing(store):
    chat(store, 1, 2)
    chat(store, 3, task_id="taken")
    assert store.fork("t", "u") == store.fork("t", "u")
    for arguments in [("t", "taken"), ("t", "t"), ("taken", "u"), ("t", "u", "1")]:
        with pytest.raises(KeyConflict):
            store.fork(*arguments)
    assert (shown(store, "u"), shown(store, "taken")) == (exchanges(1, 2), exchanges(3))
