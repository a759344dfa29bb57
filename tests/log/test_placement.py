"""A message lands with its question, or is refused. It is never filed elsewhere in silence."""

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
from tests.support.talk import FORMATS, assistant, calls, response, result, system, user
from turnlog import KeyConflict, StaleAttempt, TurnEnded, WrongState

REPLIES = {
    "text": lambda s, format, **to: s.append("t", assistant("a"), format, **to),
    "call": lambda s, format, **to: s.append("t", calls(format, "a"), format, **to),
    "response": lambda s, format, **to: s.append("t", response(format, "a"), format, **to),
    "delta": lambda s, format, **to: s.delta("t", "a", **to),
}
every_reply = pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)


@every_format
@every_reply
@pytest.mark.parametrize("earlier", [[], [1]], ids=["first turn", "later turn"])
def test_a_reply_to_a_submitted_question_needs_a_claim(store, format, reply, earlier):
    chat(store, *earlier, format=format)
    store.submit("t", user("q"), "asked", format=format)
    before = store.events("t")
    with pytest.raises((WrongState, StaleAttempt), match="claim"):
        reply(store, format)
    assert store.events("t") == before
    assert reply(store, format, attempt=store.claim("w").attempt).turn_id == "asked"


@every_format
@every_reply
@pytest.mark.parametrize("earlier", [[], [1]], ids=["first turn", "later turn"])
def test_a_reply_in_flight_learns_of_a_rewind_without_naming_its_turn(
    store, format, reply, earlier
):
    chat(store, *earlier, format=format)
    store.append("t", user("q"), format, turn_id="rewound")
    store.rewind("t", "rewound")
    with pytest.raises(TurnEnded):
        reply(store, format)
    assert_both_views(store, exchanges(*earlier))
    store.append("t", user("edited"), format, turn_id="new")
    assert reply(store, format).turn_id == "new"


def test_after_a_rewind_a_reply_may_still_name_an_earlier_turn(store):
    chat(store, 1, 2)
    store.rewind("t", "2")
    store.append("t", assistant("more"), turn_id="1")
    assert_both_views(store, [*exchanges(1), ("assistant", "more")])


@every_format
@pytest.mark.parametrize("batched", [False, True])
def test_a_stream_that_a_later_answer_overtook_is_interrupted(store, format, batched):
    store.append("t", user("q1"), format)
    store.delta("t", "Hel")
    cursor = store.changes("t").cursor
    later = [user("q2"), assistant("a2")]
    for batch in [later] if batched else later:
        store.append("t", batch, format)
    assert [m.status for m in store.messages("t")] == [
        "complete",
        "interrupted",
        "complete",
        "complete",
    ]
    assert store.changes("t", cursor).redraw == store.messages("t")[1:]
    assert_both_views(store, [("user", "q1"), ("assistant", "Hel"), *exchanges(2)])


def test_a_claimed_stream_goes_on_while_the_next_question_waits(store):
    store.submit("t", user("q1"))
    store.delta("t", "Hel", attempt=store.claim("w").attempt)
    store.submit("t", user("q2"))
    assert [m.status for m in store.messages("t")] == ["complete", "streaming", "complete"]


@pytest.mark.parametrize("rewound", ["q0", "q1"], ids=["with an earlier turn", "itself"])
@pytest.mark.parametrize("answered", [False, True])
def test_submitting_a_rewound_turn_again_says_that_it_was_rewound(store, rewound, answered):
    store.append("t", user("earlier"), turn_id="q0")
    store.submit("t", user("q"), "q1")
    if answered:
        store.complete(*held(store.claim("w")))
    store.rewind("t", rewound)
    with pytest.raises(WrongState, match="rewound"):
        store.submit("t", user("q"), "q1")
    store.submit("t", user("q"), "q2")
    assert store.claim("w").turn_id == "q2"


def test_appending_a_rewound_turn_again_is_a_retry(store):
    receipt = store.append("t", user("q"), turn_id="q1")
    store.rewind("t", "q1")
    assert store.append("t", user("q"), turn_id="q1") == receipt
    assert store.messages("t") == []


@every_format
@pytest.mark.parametrize(
    "then",
    [
        [],
        [user("q2")],
        [user("q2"), assistant("a2")],
        [assistant("more")],
        [system("And this."), user("q2")],
    ],
    ids=["nothing", "question", "exchange", "reply", "instruction"],
)
@pytest.mark.parametrize(
    "before", [[], [assistant("a1")]], ids=["after a question", "after a reply"]
)
def test_an_instruction_reaches_the_model_wherever_it_stands(store, format, before, then):
    store.append("t", [user("q1"), *before, system("NEW RULE"), *then], format)
    for target in FORMATS:
        assert str(valid_context(store, target)).count("NEW RULE") == 1, target


@every_format
@pytest.mark.parametrize("earlier", [[], [1]], ids=["first turn", "later turn"])
@pytest.mark.parametrize("notes", [["note"], ["note", "another"]])
def test_text_for_the_model_goes_with_the_question_that_follows_it_in_a_batch(
    store, format, earlier, notes
):
    chat(store, *earlier, format=format)
    meta = [*({"audience": "model"} for _ in notes), {}]
    store.append("t", [*map(user, notes), user("q")], format, turn_id="asked", meta=meta)
    assert_story(store, [("user", text) for text in [*notes, "q"]], last_turns=1)
    assert [m.content for m in store.messages("t") if m.turn_id == "asked"] == ["q"]
    store.rewind("t", "asked")
    assert_story(store, exchanges(*earlier))


def test_text_for_the_model_with_no_question_after_it_stays_in_the_current_turn(store):
    chat(store, 1)
    assert store.append("t", user("note"), meta={"audience": "model"}).turn_id == "1"


@every_format
@pytest.mark.parametrize("write", ["append", "submit"])
def test_plain_text_with_no_format_leaves_the_context_in_that_of_the_last_reply(
    store, format, write
):
    other = FORMATS[FORMATS.index(format) - 1]
    store.append("t", [system("s"), user("q0"), assistant("a0")], other)
    store.append(
        "t", [user("q1"), *calls(format, "a"), result(format, "a", "r"), assistant("a1")], format
    )
    earlier = store.context("t")
    getattr(store, write)("t", user("q2"))
    assert store.context("t") == store.context("t", held=earlier) == store.context("t", format)
    assert store.snapshot("t", "saved").context == store.context("t", format)


UNSPOKEN = {
    "archived": lambda s: s.describe("old", archived=True),
    "renamed": lambda s: s.describe("old", title="New name"),
    "trace": lambda s: s.append_event("old", "trace.note"),
    "snapshot": lambda s: s.snapshot("old", "saved"),
    "summary": lambda s: s.compact("old", "So far.", "1"),
    "ending": lambda s: s.complete("old", "1"),
    "retraction": lambda s: s.retract("old", 1),
    "redaction": lambda s: s.redact("old", 1),
    "rebuild": lambda s: s.rebuild("old"),
}


@pytest.mark.parametrize("event", UNSPOKEN.values(), ids=UNSPOKEN)
def test_only_what_is_said_moves_a_conversation_to_the_top(admin, event):
    for task in ("old", "new"):
        chat(admin, 1, task_id=task)
    event(admin)
    assert [task.task_id for task in admin.tasks()] == ["new", "old"]
    admin.append("old", user("q2"))
    assert [task.task_id for task in admin.tasks()] == ["old", "new"]


@every_format
def test_a_context_says_whether_it_awaits_a_reply(store, format):
    steps = [
        ([system("s"), user("q")], True),
        (calls(format, "a", text="Looking."), True),
        (result(format, "a", "r"), True),
        (assistant("a"), False),
        (user("q2"), True),
        (response(format, "a2"), False),
    ]
    kept = dict.fromkeys(FORMATS)
    for messages, awaits in steps:
        store.append("t", messages, format)
        for target in FORMATS:
            kept[target] = store.context("t", target, held=kept[target])
            assert store.context("t", target).awaits_reply is awaits
            assert kept[target].awaits_reply is awaits
            assert store.context("t", target, held=kept[target]).awaits_reply is awaits


@every_format
@pytest.mark.parametrize("finished", [False, True])
def test_the_next_worker_can_tell_whether_the_final_reply_is_stored(store, format, finished):
    store.submit("t", user("q1"), format=format)
    store.submit("t", user("q2"), format=format)
    lost = store.claim("w").attempt
    store.delta("t", "a1", attempt=lost)
    assert store.context("t", format).awaits_reply is True
    if finished:
        store.append("t", response(format, "a1"), format, attempt=lost)
    store.append_event("t", "delivery_expired", attempt=lost)
    claim = store.claim("next")
    assert store.context("t", format).awaits_reply is not finished
    store.complete(*held(claim))
    store.claim("next")
    assert store.context("t", format).awaits_reply is True


def test_submitting_a_turn_that_was_appended_says_that_no_worker_will_get_it(store):
    store.append("t", user("q"), turn_id="q1")
    with pytest.raises(KeyConflict, match="was appended"):
        store.submit("t", user("q"), "q1")
