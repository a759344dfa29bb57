"""compact with only a through_seq: the running turn keeps its question, and goes on."""

import pytest

from tests.support.checks import assert_story, chat, every_format, held
from tests.support.talk import assistant, calls, result, said, story, user
from turnlog import InvalidInput, WrongState

SUMMARY = ("user", "Summary of the earlier conversation:\ngist")
QUESTION = ("user", "question")


def work(store, format, *ids, **arguments):
    for id in ids:
        store.append("t", [*calls(format, id), result(format, id, "r")], format, **arguments)


def steps(*ids):
    return [entry for id in ids for entry in (("call", id), ("result", id, "r"))]


def summarise(store, context=None):
    store.compact("t", "gist", through_seq=(context or store.context("t")).seq)


@every_format
def test_the_question_stays_and_the_summary_holds_as_the_turn_goes_on(store, format):
    chat(store, 1, 2, format=format)
    store.append("t", user("question", format), format)
    work(store, format, "a", "b")
    summarise(store)
    assert_story(store, [SUMMARY, QUESTION])
    assert store.context("t").awaits_reply
    work(store, format, "c")
    store.append("t", [assistant("done", format), user("next", format)], format)
    rest = [*steps("c"), ("assistant", "done"), ("user", "next")]
    assert_story(store, [SUMMARY, QUESTION, *rest])
    assert [m.summarised for m in store.messages("t")] == [True] * 4 + [False] * 3


@every_format
def test_steps_that_the_summariser_did_not_see_whole_stay(store, format):
    store.append("t", user("question", format), format)
    work(store, format, "a")
    store.append("t", calls(format, "b"), format)
    summarised = store.context("t")
    store.append("t", result(format, "b", "r"), format)
    work(store, format, "c")
    summarise(store, summarised)
    assert_story(store, [SUMMARY, QUESTION, *steps("b", "c")])


def test_a_call_that_is_open_stays_for_its_result(store):
    store.append("t", [user("question"), *calls("openai_chat", "slow")])
    work(store, "openai_chat", "a")
    summarise(store)
    store.append("t", result("openai_chat", "slow", "r"))
    assert ("result", "slow", "r") in story(store.context("t"))


def test_it_outlasts_a_redelivery_and_leaves_the_queued_turn_alone(store):
    store.submit("t", user("question"), turn_id="1")
    claim = store.claim("w")
    store.submit("t", user("next"), turn_id="2")
    work(store, "openai_chat", "a", turn_id="1", attempt=claim.attempt)
    summarise(store)
    store.suspend(*held(claim))
    store.requeue("t", "1")
    claim = store.claim("w")
    assert_story(store, [SUMMARY, QUESTION])
    store.append("t", assistant("done"), attempt=claim.attempt)
    store.complete(*held(claim))
    assert_story(store, [SUMMARY, QUESTION, ("assistant", "done"), ("user", "next")])


def test_a_second_summary_replaces_the_first(store):
    store.append("t", user("question"))
    work(store, "openai_chat", "a")
    store.compact("t", "earlier", through_seq=store.context("t").seq)
    work(store, "openai_chat", "b")
    summarise(store)
    work(store, "openai_chat", "c")
    assert_story(store, [SUMMARY, QUESTION, *steps("c")])


def test_a_finished_turn_goes_whole(store):
    chat(store, 1, 2)
    summarise(store)
    store.append("t", user("question"))
    assert_story(store, [SUMMARY, QUESTION])


def test_hiding_a_step_that_it_covers_voids_it(store):
    store.append("t", user("question"))
    call = store.append("t", calls("openai_chat", "a"))
    store.append("t", result("openai_chat", "a", "r"))
    work(store, "openai_chat", "b")
    summarised = store.context("t")
    summarise(store, summarised)
    store.retract("t", call.seq)
    assert_story(store, [QUESTION, *steps("b")])
    with pytest.raises(WrongState, match="summarise again"):
        summarise(store, summarised)


@pytest.mark.parametrize("through_seq", [None, 0])
def test_a_summary_of_nothing_is_refused(store, through_seq):
    chat(store, 1)
    with pytest.raises(InvalidInput):
        store.compact("t", "gist", through_seq=through_seq)


def test_a_reply_that_took_over_a_stream_is_summarised_only_while_its_step_is(store):
    format = "openai_responses"
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    store.submit("t", user("question"), format=format)
    fence = {"attempt": store.claim("w").attempt}
    store.delta("t", "So", **fence)
    work(store, format, "a", **fence)
    store.append("t", [thought, assistant("So far") | {"id": "msg_1"}], format, **fence)
    summarise(store)
    assert [message.summarised for message in store.messages("t")] == [True, True]
    work(store, format, "b", **fence)
    assert ("assistant", "So far") in said(store.context("t"))
    assert [message.summarised for message in store.messages("t")] == [False, False]
