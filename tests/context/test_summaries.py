"""Compaction: the model gets a summary, and the user keeps everything."""

import pytest

from tests.support.checks import (
    assert_both_views,
    assert_story,
    chat,
    every_format,
    exchanges,
    valid_context,
)
from tests.support.talk import assistant, calls, result, said, shown, story, system, user
from turnlog import InvalidInput, NotFound, WrongState


def summary(text):
    return ("user", f"Summary of the earlier conversation:\n{text}")


def summarised(store):
    return sorted({m.turn_id for m in store.messages("t") if m.summarised})


@every_format
def test_the_model_gets_the_summary_and_the_user_the_turns_marked(store, format):
    store.append("t", system("s"), format)
    chat(store, 1, 2, 3, format=format)
    store.compact("t", "So far.", "2")
    told = [summary("So far."), *exchanges(3)]
    assert_story(store, [("system", "s"), *told], formats=["openai_chat", "openai_responses"])
    context = valid_context(store, "anthropic")
    assert (context["system"], story(context)) == ("s", told)
    assert shown(store, "t") == exchanges(1, 2, 3)
    assert summarised(store) == ["1", "2"]


def test_turns_that_arrive_before_the_summary_is_saved_are_kept(store):
    chat(store, 1, 2)
    seen = store.context("t")
    chat(store, 3)
    store.compact("t", "So far.", "2", through_seq=seen.seq)
    assert_story(store, [summary("So far."), *exchanges(3)])


@pytest.mark.parametrize("through", ["1", "2"])
def test_a_late_result_is_kept_by_a_summary_that_names_no_seq(store, through):
    store.append("t", [user("q1"), *calls("openai_chat", "a")], turn_id="1")
    chat(store, 2, 3)
    store.append("t", result("openai_chat", "a", "r"))
    store.compact("t", "So far.", through)
    first = [("user", "q1"), ("call", "a"), ("result", "a", "r")]
    rest = exchanges(3) if through == "2" else exchanges(2, 3)
    assert_story(store, [summary("So far."), *first, *rest])
    store.compact("t", "All.", "3", through_seq=store.context("t").seq)
    assert_story(store, [summary("All.")])


@pytest.mark.parametrize("arrives", ["before saving", "after saving"])
@every_format
def test_what_joins_a_covered_turn_unseen_by_the_summariser_is_kept(store, format, arrives):
    chat(store, 1, format=format)
    store.append("t", [user("q2"), *calls(format, "a")], format, turn_id="2")
    seen = store.context("t")
    steps = [
        lambda: store.append("t", [result(format, "a", "r"), assistant("a2")], format),
        lambda: store.compact("t", "So far.", "2", through_seq=seen.seq),
    ]
    for step in steps if arrives == "before saving" else reversed(steps):
        step()
    second = [("user", "q2"), ("call", "a"), ("result", "a", "r"), ("assistant", "a2")]
    assert_story(store, [summary("So far."), *second])
    assert summarised(store) == ["1"]


def a2(store):
    return store.messages("t")[3].seq


HIDINGS = {
    "retract": (lambda s: s.retract("t", a2(s)), [*exchanges(1), ("user", "q2"), *exchanges(3)]),
    "redact": (lambda s: s.redact("t", a2(s)), [*exchanges(1), ("user", "q2"), *exchanges(3)]),
    "rewind": (lambda s: s.rewind("t", "2"), exchanges(1)),
}


@pytest.mark.parametrize(("hide", "left"), HIDINGS.values(), ids=HIDINGS)
def test_a_summary_of_something_since_hidden_is_no_longer_used(admin, hide, left):
    chat(admin, 1, 2, 3)
    admin.compact("t", "So far.", "2")
    hide(admin)
    assert_both_views(admin, left)
    assert summarised(admin) == []


@pytest.mark.parametrize(("hide", "left"), HIDINGS.values(), ids=HIDINGS)
def test_an_earlier_summary_stands_in_for_a_voided_one(admin, hide, left):
    chat(admin, 1)
    admin.compact("t", "First.", "1")  # before the text, or a redaction would take it too
    chat(admin, 2, 3)
    admin.compact("t", "Second.", "2")
    assert_story(admin, [summary("Second."), *exchanges(3)])
    hide(admin)
    assert_story(admin, [summary("First."), *left[2:]])


def test_a_summary_of_something_hidden_while_it_was_written_is_refused(store):
    chat(store, 1, 2)
    seen = store.context("t")
    store.retract("t", 2)
    with pytest.raises(WrongState):
        store.compact("t", "So far.", "1", through_seq=seen.seq)
    assert summarised(store) == []


def test_a_window_counts_turns_after_the_summary(store):
    chat(store, 1, 2, 3, 4)
    store.compact("t", "So far.", "2")
    for last_turns in (2, 3, 9):
        assert_story(store, [summary("So far."), *exchanges(3, 4)], last_turns=last_turns)
    assert_story(store, [summary("So far."), *exchanges(4)], last_turns=1)


def test_a_window_with_a_step_cuts_nothing_while_all_after_the_summary_fits(store):
    chat(store, 1, 2, 3, 4)
    store.compact("t", "So far.", "1")
    assert_story(store, [summary("So far."), *exchanges(2, 3, 4)], last_turns=3, step=2)


def test_retracting_a_reply_voids_a_summary_that_saw_it_streaming(store):
    store.append("t", user("q1"), turn_id="1")
    store.delta("t", "Oops")
    store.compact("t", "It said Oops.", "1")
    store.retract("t", store.append("t", assistant("Oops, sorry")).seq)
    assert_story(store, [("user", "q1")])


def test_a_summary_never_swallows_a_turn_that_awaits_its_worker(store):
    chat(store, 1)
    store.submit("t", user("q2"), "2")
    store.compact("t", "So far.", "2")
    store.claim("w")
    assert said(store.context("t"))[-1] == ("user", "q2")


@pytest.mark.parametrize(
    ("text", "turn", "error"),
    [("", "1", InvalidInput), (None, "1", InvalidInput), ("s", "9", NotFound)],
)
def test_a_summary_needs_text_and_a_turn(store, text, turn, error):
    chat(store, 1)
    with pytest.raises(error):
        store.compact("t", text, turn)


def test_a_claimed_turn_that_has_its_answer_is_summarised_with_its_question(store):
    store.submit("t", user("Refund order 7"))
    claim = store.claim("worker")
    store.append("t", assistant("Refunded"), attempt=claim.attempt)
    store.compact("t", "Order 7 was refunded", through_seq=store.context("t").seq)
    store.complete("t", claim.turn_id, claim.attempt)
    store.submit("t", user("Thanks"))
    assert said(store.context("t")) == [summary("Order 7 was refunded"), ("user", "Thanks")]
