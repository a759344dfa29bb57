"""A turn's ending reclaims the deltas that its replies replaced, and its lease renewals."""

import pytest

import turnlog
from tests.support.talk import assistant, shown, user


@pytest.fixture
def attempt(store):
    store.append("t", user("Earlier"))
    store.submit("t", user("Go"), "q")
    return store.claim("worker", 60).attempt


def stream(store, attempt, pieces, seen=None, **options):
    first = store.delta("t", pieces[0], attempt=attempt, offset=0, seen=seen, **options)
    for piece in pieces[1:]:
        store.delta("t", piece, attempt=attempt, **options)
    return first.seq


def left(store):
    """The text of each delta and renewal that is still in the log."""
    passing = [e for e in store.events("t") if e.event_type in ("delta", "delivery_renewed")]
    return [event.data.get("text") for event in passing]


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel"])
def test_an_ending_leaves_nothing_of_replaced_streams_and_renewals(store, admin, attempt, ending):
    stream(store, attempt, "Hm.", kind="reasoning")
    stream(store, attempt, "Hello")
    store.renew("t", "q", attempt)
    reply = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2"},
        {"type": "text", "text": "Hello"},
    ]
    store.append("t", {"role": "assistant", "content": reply}, "anthropic", attempt=attempt)
    before = shown(store, "t"), store.reasoning("t")
    getattr(store, ending)("t", "q", *([] if ending == "cancel" else [attempt]))
    assert left(store) == [None]  # the delta that made the row
    assert (shown(store, "t")[:3], store.reasoning("t")) == before
    assert (admin.verify(), admin.prune()) == ([], 0)


def test_an_ending_keeps_what_no_reply_replaced(store, admin, attempt):
    stream(store, attempt, "ab")
    store.append_event("t", "delivery_expired", attempt=attempt)
    attempt = store.claim("worker", 60).attempt
    stream(store, attempt, "cd", kind="reasoning")
    stream(store, attempt, "ef")
    store.cancel("t", "q")
    assert (left(store), admin.verify()) == (list("abcdef"), [])


def test_an_ending_leaves_other_turns_alone(store):
    for turn in "12":
        store.append("t", user("Go"), turn_id=turn)
    for turn in "21":
        stream(store, None, f"{turn}!", turn_id=turn)
        store.append("t", assistant(f"{turn}!"), turn_id=turn)
    store.complete("t", "1")
    assert left(store) == ["2", "!", None]


def test_readers_from_the_middle_of_a_stream_catch_up(store, attempt):
    stream(store, attempt, "Hel")
    cursor, held = store.changes("t").cursor, store.context("t")
    store.delta("t", "lo", attempt=attempt)
    store.append("t", assistant("Hello"), attempt=attempt)
    store.complete("t", "q", attempt)
    assert store.changes("t", cursor).redraw == store.messages("t")[1:]
    assert store.context("t", held=held) == store.context("t")


def test_a_keyed_delta_can_still_be_retried(store, attempt):
    stream(store, attempt, "He")
    receipt = store.delta("t", "y", attempt=attempt, event_id="key")
    store.append("t", assistant("Hey"), attempt=attempt)
    store.complete("t", "q", attempt)
    assert store.delta("t", "y", attempt=attempt, event_id="key") == receipt
    with pytest.raises(turnlog.KeyConflict):
        store.delta("t", "other", attempt=attempt, event_id="key")


def test_a_reply_that_names_no_request_keeps_the_last_that_its_stream_named(store, attempt):
    whole = store.context("t", "anthropic")
    store.renew("t", "q", attempt)  # the request is of a seq that will be gone
    window = store.context("t", "anthropic", last_turns=1)
    stream(store, attempt, "Oh", seen=whole)
    stream(store, attempt, "Hi", seen=window)
    reply = store.append("t", assistant("Hi"), attempt=attempt).seq
    store.complete("t", "q", attempt)
    assert left(store) == [None, None]
    assert (store.seen("t", reply), store.seen("t", reply).exact) == (window, True)


def test_a_request_that_held_an_unfinished_stream_can_still_be_read(store, attempt):
    stream(store, attempt, "Half")
    request = store.context("t")
    reply = store.append("t", assistant("Whole"), attempt=attempt, seen=request).seq
    store.complete("t", "q", attempt)
    assert "Half" in str(request)
    assert store.seen("t", reply) == request
