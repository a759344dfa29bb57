"""A turn has versions, and one line through them is what the user and the model have."""

import pytest

from tests.support.checks import (
    assert_both_views,
    assert_story,
    at_once,
    chat,
    every_format,
    exchanges,
    valid_context,
)
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, calls, items, result, said, shown, story, system, user
from turnlog import InvalidInput, KeyConflict, NotFound, TurnEnded, WrongState

OTHER = [*exchanges(1), ("user", "q2"), ("assistant", "other")]


def versions(store, turn, task="t"):
    return [(version.turn_id, version.current) for version in store.versions(task, turn)]


@pytest.fixture
def forked(store):
    """Turns 1, 2 and 3, of which 2 has been regenerated as 2b."""
    chat(store, 1, 2, 3)
    store.regenerate("t", "2", new_turn_id="2b")
    store.append("t", assistant("other"))


def test_a_new_version_replaces_its_turn_and_those_after_it(store, forked):
    assert_both_views(store, OTHER)
    assert versions(store, "2") == versions(store, "2b") == [("2", False), ("2b", True)]
    assert versions(store, "1") == [("1", True)]


def test_a_switch_brings_back_the_turns_that_followed_and_can_be_undone(store, forked):
    assert store.switch("t", "2").turn_id == "2"
    assert_both_views(store, exchanges(1, 2, 3))
    assert versions(store, "2") == [("2", True), ("2b", False)]
    store.switch("t", "2b")
    assert_both_views(store, OTHER)


def test_a_switch_remembers_which_later_version_was_shown_and_what_was_undone(store):
    chat(store, 1, 2)
    store.rewind("t", "2")
    chat(store, 3, 4)
    store.rewind("t", "4")
    store.regenerate("t", "1", user("edited"))
    store.switch("t", "1")
    assert_both_views(store, exchanges(1, 3))
    store.switch("t", "2")
    store.regenerate("t", "1", user("again"))
    store.switch("t", "1")
    assert_both_views(store, exchanges(1, 2))


def test_a_switch_to_a_turn_deep_in_another_line_shows_what_led_to_it(store, forked):
    store.switch("t", "3")
    assert_both_views(store, exchanges(1, 2, 3))


def test_after_a_switch_the_shown_line_goes_on(store, forked):
    store.switch("t", "2")
    assert store.append("t", assistant("more")).turn_id == "3"
    assert store.delta("t", "cut").turn_id == "3"
    chat(store, 4)
    tail = [("assistant", "more"), ("assistant", "cut"), *exchanges(4)]
    assert shown(store, "t") == [*exchanges(1, 2, 3), *tail]
    assert store.messages("t")[-3].status == "interrupted"
    store.switch("t", "2b")
    assert_both_views(store, OTHER)


def test_a_rewind_after_a_switch_still_refuses_a_late_reply(store, forked):
    store.switch("t", "2")
    store.rewind("t", "3")
    with pytest.raises(TurnEnded):
        store.append("t", assistant("late"))


def test_a_reply_made_from_the_other_line_is_refused(store, forked):
    seen = store.context("t")
    store.switch("t", "2")
    for late in ({"seen": seen}, {"turn_id": "2b"}):
        with pytest.raises(TurnEnded):
            store.append("t", assistant("late"), **late)


def test_a_version_is_queued_if_the_old_one_was_and_a_switch_cancels_its_worker(store):
    store.submit("t", user("q"), "1")
    first = store.claim("w")
    store.append("t", assistant("a"), attempt=first.attempt)
    store.complete("t", "1", first.attempt)
    again = store.regenerate("t", "1")
    claim = store.claim("w")
    assert claim.turn_id == again.turn_id
    store.delta("t", "Hel", attempt=claim.attempt)
    store.switch("t", "1")
    assert store.queue("t") == []
    with pytest.raises(TurnEnded):
        store.delta("t", "lo", attempt=claim.attempt)
    store.switch("t", again.turn_id)
    question, partial = store.messages("t")
    assert (question.turn_ending, partial.status) == ("cancelled", "interrupted")
    store.fork("t", "copy")
    assert store.messages("copy")[1].status == "interrupted"


def test_the_same_question_keeps_its_meta_and_what_led_in_to_it(store):
    chat(store, 1)
    meta = [{"audience": "model"}, {"attachments": [{"name": "a.txt"}]}]
    store.append("t", [system("retrieved"), user("q")], meta=meta, turn_id="2")
    before = store.context("t")
    again = store.regenerate("t", "2")
    assert store.context("t") == before
    assert store.messages("t")[-1].attachments == [{"name": "a.txt"}]
    assert store.regenerate("t", "2") == again


@pytest.mark.parametrize("key", [{}, {"event_id": "k"}, {"new_turn_id": "k"}])
@pytest.mark.parametrize("message", [None, user("edited")])
def test_a_retry_of_regenerate_stores_nothing(store, dsn_as, key, message):
    chat(store, 1)
    receipts = at_once(
        dsn_as("turnlog_service"), lambda own, _: own.regenerate("t", "1", message, **key), 3
    )
    store.append("t", assistant("other"))
    before = store.events("t")
    assert {store.regenerate("t", "1", message, **key)} == set(receipts)
    assert (store.events("t"), len(versions(store, "1"))) == (before, 2)


def test_a_keyed_retry_undoes_no_later_choice(store):
    chat(store, 1)
    made = store.regenerate("t", "1", event_id="again")
    back = store.switch("t", "1", event_id="back")
    assert store.switch("t", "1") == back
    assert store.regenerate("t", "1", event_id="again") == made
    assert_both_views(store, exchanges(1))
    store.switch("t", made.turn_id)
    assert store.switch("t", "1", event_id="back") == back
    assert_both_views(store, [("user", "q1")])
    with pytest.raises(KeyConflict):
        store.regenerate("t", "1", user("edited"), event_id="again")


def test_a_hidden_version_can_be_edited_too(store, forked):
    store.regenerate("t", "3", user("edited"))
    assert_both_views(store, [*exchanges(1, 2), ("user", "edited")])


def test_what_cannot_be_regenerated_is_refused_and_changes_nothing(store):
    chat(store, 1)
    store.retract("t", 1)
    before = store.events("t")
    for error, arguments in (
        (WrongState, ("t", "1")),
        (InvalidInput, ("t", "1", assistant("no question"))),
        (InvalidInput, ("t", "~0")),
        (NotFound, ("t", "2")),
        (NotFound, ("absent", "1")),
    ):
        with pytest.raises(error):
            store.regenerate(*arguments)
    assert store.events("t") == before


def test_followers_held_contexts_and_the_past_follow_a_switch(store, forked):
    drawn, held = store.changes("t"), store.context("t")
    switched = store.switch("t", "2")
    changes = store.changes("t", drawn.cursor)
    assert changes.remove == [message.position for message in drawn.redraw[2:]]
    assert changes.redraw == store.messages("t")[2:]
    assert said(store.context("t", held=held)) == exchanges(1, 2, 3)
    assert said(store.context("t", last_turns=2)) == exchanges(2, 3)
    store.switch("t", "2b")
    assert said(store.context("t", at_seq=held.seq)) == OTHER
    assert said(store.context("t", at_seq=switched.seq)) == exchanges(1, 2, 3)


@pytest.mark.parametrize(("through", "stands"), [("1", True), ("2b", False)])
def test_a_summary_stands_only_if_both_lines_share_its_turns(store, forked, through, stands):
    store.compact("t", "So far.", through)
    store.switch("t", "2")
    told = said(store.context("t"))
    assert ("So far." in str(told), ("user", "q1") in told) == (stands, not stands)
    assert told[-4:] == exchanges(2, 3)


def test_signed_thinking_holds_again_on_its_own_line(store):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "signed"}
    reply = assistant([thinking, {"type": "text", "text": "a"}])
    store.append("t", [user("q"), reply], "anthropic", turn_id="1")
    store.regenerate("t", "1")
    store.switch("t", "1")
    assert items(store.context("t", "anthropic"))[1] == reply


@every_format
def test_a_result_that_came_while_its_turn_was_hidden_answers_its_call(store, format):
    store.append("t", [user("q", format), *calls(format, "c1")], format, turn_id="1")
    store.regenerate("t", "1")
    store.append("t", result(format, "c1", "done"), format, turn_id="1")
    assert_story(store, [("user", "q")])
    store.switch("t", "1")
    assert story(valid_context(store, format))[-1][::2] == ("result", "done")


def test_a_call_id_that_a_hidden_later_turn_has_is_not_sent_twice(store):
    step = [*calls("anthropic", "c1"), result("anthropic", "c1", "done")]
    store.append("t", user("q1"), turn_id="1")
    store.append("t", [user("q2"), *step], "anthropic", turn_id="2")
    store.rewind("t", "2")
    store.append("t", step, "anthropic", turn_id="1")
    store.switch("t", "2")
    told = story(valid_context(store, "anthropic"))
    assert len({entry[1] for entry in told if entry[0] == "call"}) == 2


def test_a_fork_has_the_shown_line_alone_and_versions_of_its_own(store, db, forked):
    store.fork("t", "gapped")
    store.regenerate("gapped", "2b", new_turn_id="2c")
    store.switch("gapped", "2b")
    assert versions(store, "2b", "gapped") == [("2b", True), ("2c", False)]
    assert_both_views(store, OTHER, "gapped")
    store.switch("t", "2")
    store.fork("t", "copy")
    assert_both_views(store, exchanges(1, 2, 3), "copy")
    assert tables_holding(db, "other", "copy") == []


def test_redacting_a_question_reaches_its_other_versions(admin, db):
    admin.append("t", user("secret"), turn_id="1")
    again = admin.regenerate("t", "1")
    admin.redact("t", again.seq)
    assert tables_holding(db, "secret") == []


def test_a_switch_to_turn_zero_changes_nothing(store):
    store.append("t", [assistant("Hello."), user("q")])
    assert store.switch("t", "~0").seq == 1
    assert shown(store, "t") == [("assistant", "Hello."), ("user", "q")]


@pytest.fixture
def refunded(store):
    """A guarded call has run in a turn that is now rewound."""
    store.submit("t", user("Refund it"), "1")
    attempt = store.claim("worker").attempt
    store.append("t", calls("openai_chat", "a", name="refund"), attempt=attempt)
    (call,) = store.open_calls("t")
    store.dispatch("t", "1", attempt, call.call)
    store.answer("t", call.call, "Refunded")
    return store.rewind("t", "1")


@pytest.mark.parametrize("asked", [[user("a")], [user("a"), user("b")]], ids=["one", "two"])
def test_a_question_appended_after_a_rewind_is_told_what_already_ran(store, refunded, asked):
    assert store.append("t", asked, event_id="key") == store.append("t", asked, event_id="key")
    first, note, *rest = items(valid_context(store, "openai_chat"))
    assert [first, *rest] == asked
    assert note["content"].endswith('- refund with {"q":1}: it returned "Refunded"')
    assert len(shown(store, "t")) == len(asked)


def test_after_a_plain_insert_the_note_comes_with_the_next_claim(store, db, refunded):
    db.execute(
        "INSERT INTO turnlog.trace_events (task_id, event_type, data) VALUES ('t', 'message', %s)",
        ['{"role": "user", "content": "a"}'],
    )
    assert store.claim("worker") is None
    assert "Refunded" in items(store.context("t"))[-1]["content"]


def test_no_note_comes_between_the_events_of_a_writer_that_counts_them(store, refunded):
    seq = store.append("t", user("a"), expected_seq=refunded.seq).seq
    store.append("t", assistant("b"), expected_seq=seq)
    assert said(store.context("t")) == [("user", "a"), ("assistant", "b")]


def test_no_note_reopens_a_question_that_came_with_its_answer(store, refunded):
    store.append("t", [user("a"), assistant("b")])
    assert not store.context("t").awaits_reply


def test_a_regenerated_question_is_told_once_and_leaves_no_timer(store, db, refunded):
    store.regenerate("t", store.append("t", user("a")).turn_id)
    question, note = items(store.context("t"))
    assert question == user("a") and "Refunded" in note["content"]
    assert db.execute("SELECT FROM turnlog.timers").fetchall() == []
