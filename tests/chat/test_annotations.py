"""Feedback is shown with its message, and never to the model."""

import pytest

from tests.support.checks import chat
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, user
from turnlog import InvalidInput, NotFound, TooLarge


def annotations(store, task="t"):
    return [message.annotations for message in store.messages(task)]


def test_annotations_are_listed_in_order_redrawn_and_kept_from_the_model(store):
    chat(store, 1)
    context, cursor = store.context("t"), store.changes("t").cursor
    given = [{"rating": 1}, {"comment": "odd \0 text"}]
    for _ in range(2):
        for number, data in enumerate(given):
            store.annotate("t", 2, data, event_id=str(number))
    assert annotations(store) == [None, given]
    assert store.changes("t", cursor).redraw == store.messages("t")[1:]
    assert store.context("t") == store.context("t", held=context) == context


def test_an_annotation_of_a_stream_stays_with_the_finished_reply(admin):
    admin.append("t", user("q"))
    admin.annotate("t", admin.delta("t", "Hel").seq, {"n": 1})
    admin.delta("t", "lo")
    admin.annotate("t", admin.append("t", assistant("Hello")).seq, {"n": 2})
    admin.prune("t")
    admin.rebuild("t")
    admin.fork("t", "copy")
    assert annotations(admin) == annotations(admin, "copy") == [None, [{"n": 1}, {"n": 2}]]


@pytest.mark.parametrize("redacted", ["message", "annotation"])
def test_redaction_removes_an_annotation(admin, db, redacted):
    chat(admin, 1)
    note = admin.annotate("t", 2, {"comment": "secret"})
    cursor = admin.changes("t").cursor
    admin.redact("t", note.seq if redacted == "annotation" else 2)
    assert tables_holding(db, "secret") == []
    assert admin.changes("t", cursor).redraw == admin.messages("t")


def test_what_hides_a_message_hides_its_annotations(store, db):
    chat(store, 1)
    store.annotate("t", 2, {"comment": "secret"})
    store.retract("t", 2)
    gated = store.append("t", assistant("a"), meta={"message_type": "internal"})
    store.annotate("t", gated.seq, {"quote": "a"})
    assert annotations(store) == [None, None]
    store.fork("t", "copy")
    assert tables_holding(db, "secret", "copy") == []


def test_only_a_small_object_can_annotate_and_only_a_shown_message(store):
    chat(store, 1, 2)
    rewound = store.rewind("t", "2")
    for error, seq, data in (
        (NotFound, 4, {}),
        (NotFound, rewound.seq, {}),
        (NotFound, 99, {}),
        (InvalidInput, 2, [1]),
        (InvalidInput, 2, None),
        (TooLarge, 2, {"comment": "x" * 70_000}),
    ):
        with pytest.raises(error):
            store.annotate("t", seq, data)
