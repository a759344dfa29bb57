"""erase, redact and prune: the text is gone from a dump, and replays and retries still work."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

import turnlog
from tests.support.every_event import PLACES, contents, fill, places_in, relations, rows_of
from tests.support.talk import FORMATS, assistant, calls, result, said, shown, story, user
from tests.support.wire import assert_valid

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
MONTH = timedelta(days=30)


@pytest.fixture
def dump(pg_bin, dsn):
    command = [pg_bin / "pg_dump", "--data-only", "--dbname", dsn]
    return lambda: subprocess.check_output(command, encoding="utf-8")


def row_count(db):
    """But for the sums of usage that a deleted task leaves."""
    return sum(len(rows) for table, rows in contents(db).items() if table != "kept_usage")


def views(store, task):
    """All that the user and the model get."""
    contexts = [store.context_json(task, format) for format in FORMATS]
    return store.messages(task), store.tool_calls(task), contexts


def assert_derivable(admin, store, task):
    assert admin.verify() == []
    before = views(store, task)
    admin.rebuild(task)
    assert views(store, task) == before


def stream(store, task, *pieces, **options):
    return [store.delta(task, piece, **options) for piece in pieces]


# erase


def test_erase_leaves_only_a_tombstone_and_spares_other_tasks(db, store, admin, dump):
    fill(store, "other", "kept")
    others, rows = views(store, "other"), row_count(db)
    fill(store, "t", "gone")
    assert places_in(dump(), "gone") == PLACES

    assert admin.erase("t") is True

    assert "gone" not in dump()
    assert places_in(dump(), "kept") == PLACES
    assert views(store, "other") == others
    log = db.execute("SELECT event_type FROM turnlog.trace_events WHERE task_id = 't'").fetchall()
    assert log == [("erased",)]
    assert row_count(db) == rows + 2  # that event, and the task's head
    assert_derivable(admin, store, "t")


@pytest.mark.parametrize("max_rows", [1, 7])
def test_erase_deletes_at_most_max_rows_a_call(db, store, admin, dump, max_rows):
    fill(store, "t", "gone")
    remaining, done = row_count(db) + 1, False  # with the tombstone
    while not done:
        done = admin.erase("t", max_rows=max_rows)
        deleted = remaining - row_count(db)
        assert deleted == max_rows or (done and deleted < max_rows)
        remaining -= deleted
    assert "gone" not in dump()
    assert admin.verify() == []


@pytest.mark.tampers
def test_a_task_reads_as_empty_from_the_first_batch_of_its_erasure(db, store, admin):
    fill(store, "t", "gone")
    held = store.context("t")
    assert admin.erase("t", max_rows=1) is False

    public = {"messages", "tasks", "tool_calls", "reasoning", "usage", "queue"}
    assert public <= set(relations(db))
    assert [view for view in sorted(public) if rows_of(db, view)] == ["usage"]  # its sums
    for read in (store.messages, store.history, store.events, store.usage, store.reasoning):
        assert read("t") == []
    assert store.claim("worker") is None
    with pytest.raises(turnlog.NotFound):
        store.load_snapshot("t")
    with pytest.raises(turnlog.TaskErased):
        store.changes("t")
    with pytest.raises(turnlog.TaskErased):
        store.fork("t", "copy")
    assert store.context("t", held=held) == store.context("t") == {"messages": []}


def test_verify_names_an_erasure_that_was_left_unfinished(store, admin):
    fill(store, "t", "gone")
    admin.erase("t", max_rows=1)
    assert {difference.task_id for difference in admin.verify()} == {"t"}
    admin.rebuild("t")
    assert store.messages("t") == []
    assert admin.erase("t")
    assert admin.verify() == []


def test_after_erase_a_late_write_or_a_retry_is_refused(db, store, admin):
    attempt = fill(store, "t", "gone").attempt
    store.append("t", user("gone"), event_id="key")
    store.append("source", user("Hi"))
    admin.erase("t")
    admin.rebuild("t")
    events = rows_of(db, "trace_events")
    for write in (
        lambda: store.append("t", user("gone"), event_id="key"),
        lambda: store.append("t", [user("Hi"), assistant("Hello")], event_id="batch"),
        lambda: store.submit("t", user("gone-queued"), "queued"),
        lambda: store.delta("t", "late", attempt=attempt),
        lambda: store.complete("t", "working", attempt),
        lambda: store.describe("t", title="late"),
        lambda: store.snapshot("t", "late"),
        lambda: store.fork("source", "t"),
    ):
        with pytest.raises(turnlog.TaskErased):
            write()
    assert admin.erase("t") is True
    assert admin.prune(traces_older_than=0) == 0
    assert rows_of(db, "trace_events") == events


def test_erase_among_writers_leaves_nothing_of_theirs(store, admin, dump):
    def write_until_refused():
        with pytest.raises(turnlog.TaskErased):
            for _ in range(100_000):
                store.append("t", [user("gone"), *calls("openai_chat", "gone")])

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write_until_refused) for _ in range(4)]
        while len(store.messages("t", first=20)) < 20 and not any(w.done() for w in writers):
            pass
        assert admin.erase("t") is True
        for writer in writers:
            writer.result()
    assert "gone" not in dump()
    assert admin.verify() == []


def test_a_fork_is_a_task_of_its_own_to_erase(store, admin, dump):
    store.append("t", user("copied words"))
    store.fork("t", "copy")
    admin.erase("t")
    assert shown(store, "copy") == [("user", "copied words")]
    admin.erase("copy")
    assert "copied words" not in dump()


def test_bad_arguments_delete_nothing(db, store, admin):
    fill(store, "t", "kept")
    before = contents(db)
    for error, call in (
        (turnlog.NotFound, lambda: admin.erase("typo")),
        (turnlog.NotFound, lambda: admin.redact("typo", 1)),
        (turnlog.NotFound, lambda: admin.redact("t", 9999)),
        (turnlog.InvalidInput, lambda: admin.erase("t", max_rows=0)),
        (turnlog.InvalidInput, lambda: admin.prune(max_rows=0)),
    ):
        with pytest.raises(error):
            call()
    assert contents(db) == before


# redact

# The event to redact, and the other texts that are in it or go with it.
REDACTIONS = {
    "instructions": set(),
    "title": set(),
    "question": {"meta", "attachment"},
    "thinking": {"arguments"},
    "result": set(),
    "answer": set(),
    "musing": set(),
    "partial": set(),
    "detail": {"step", "reason"},
    "gated": set(),
    "retracted": set(),
    "rewound": set(),
    "summary": set(),
    "trace": set(),
    "postponed": set(),
    "reminder": set(),
    "working": set(),
    "queued": set(),
}
# Which may go too: deltas of the same turn that no view shows as a message, and the summary.
COLLATERAL = {"abandoned", "musing", "summary"}


@pytest.mark.parametrize("place", REDACTIONS)
def test_redact_removes_the_text_from_every_row_of_the_task(store, admin, dump, place):
    seq = fill(store, "t", "text").seqs[place]
    assert admin.redact("t", seq) >= 1

    gone = PLACES - places_in(dump(), "text")
    assert gone >= {place} | REDACTIONS[place]
    assert gone <= {place} | REDACTIONS[place] | COLLATERAL
    assert admin.redact("t", seq) == 0
    assert_derivable(admin, store, "t")
    for format in FORMATS:
        assert_valid(format, store.context("t", format))


def test_every_event_but_a_claim_can_be_redacted_in_turn(store, admin, dump):
    attempt = fill(store, "t", "text").attempt
    (claimed, _pending, scheduled), paid = (
        store.queue("t"),
        [replace(row, owner=None) for row in store.usage("t")],
    )
    for event in store.events("t"):
        if event.event_type != "delivery_claimed":
            admin.redact("t", event.seq)
            assert admin.verify("t") == [], event
    assert places_in(dump(), "text") == set()
    # No worker is handed a question that is gone. The timer stays, and opens nothing.
    assert store.queue("t") == [claimed, scheduled]
    assert [replace(row, owner=None) for row in store.usage("t")] == paid
    store.complete("t", "working", attempt)
    store.append("t", user("Still there?"))
    assert said(store.context("t")) == shown(store, "t") == [("user", "Still there?")]
    assert_derivable(admin, store, "t")


@pytest.mark.parametrize("kind", ["text", "reasoning"])
def test_what_a_redacted_stream_goes_on_to_say_is_not_stored(store, admin, dump, kind):
    store.append("t", user("Hi"))
    admin.redact("t", store.delta("t", "alpha ", kind=kind).seq)
    for offset in (6, 11):
        first = store.delta("t", "omega", kind=kind, offset=offset, event_id=str(offset))
    assert store.delta("t", "omega", kind=kind, offset=11, event_id="11") == first
    assert [word for word in ("alpha", "omega") if word in dump()] == []
    assert said(store.context("t")) == shown(store, "t") == [("user", "Hi")]
    assert_derivable(admin, store, "t")


@pytest.mark.parametrize("target", ["first delta", "last delta", "message"])
def test_redacting_any_part_of_a_streamed_reply_removes_all_of_it(store, admin, dump, target):
    store.append("t", user("Hi"))
    first, last = stream(store, "t", "alpha ", "omega")
    message = store.append("t", assistant("alpha omega"))
    seq = {"first delta": first, "last delta": last, "message": message}[target].seq
    admin.redact("t", seq)
    assert [word for word in ("alpha", "omega") if word in dump()] == []
    assert said(store.context("t")) == shown(store, "t") == [("user", "Hi")]
    assert_derivable(admin, store, "t")


def test_redacting_streamed_reasoning_removes_it_from_the_message_that_repeats_it(
    store, admin, dump
):
    store.append("t", user("Hi"), "anthropic")
    delta = store.delta("t", "private thought", kind="reasoning")
    thinking = {"type": "thinking", "thinking": "private thought", "signature": "c2"}
    store.append("t", assistant([thinking, {"type": "text", "text": "Hello"}]), "anthropic")
    store.snapshot("t", "saved")
    admin.redact("t", delta.seq)
    assert dump().count("private thought") == 0
    assert_derivable(admin, store, "t")


@pytest.mark.parametrize("format", FORMATS)
def test_a_redacted_result_leaves_its_call_answered_validly(store, admin, dump, format):
    store.append("t", [user("Hi"), *calls(format, "call_a")], format)
    seq = store.append("t", result(format, "call_a", "card 4111"), format).seq
    store.append("t", assistant("Done"), format)
    store.snapshot("t", "saved")
    admin.redact("t", seq)
    assert dump().count("card 4111") == 0
    assert said(store.context("t")) == [("user", "Hi"), ("assistant", "Done")]
    assert_derivable(admin, store, "t")
    assert_valid(format, store.context("t"))


def test_redact_removes_a_whole_response_and_keeps_only_what_it_cost(store, admin, dump):
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    choice = {"index": 0, "message": assistant("card 4111"), "finish_reason": "stop"}
    response = {"object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}
    store.append("t", user("Hi"))
    seq = store.append("t", response, meta={"raw": "card 4111"}).seq
    admin.redact("t", seq)
    assert dump().count("card 4111") == 0
    assert [(paid.model, paid.usage) for paid in store.usage("t")] == [("m", usage)]


def test_summaries_and_snapshots_that_saw_the_text_go_and_earlier_ones_stay(store, admin, dump):
    store.append("t", [user("One"), assistant("1")], turn_id="one")
    store.compact("t", "Early summary", "one")
    early = store.snapshot("t", "early")
    seq = store.append("t", user("card 4111"), turn_id="two").seq
    for turn in "abcde":
        store.append("t", user(turn), turn_id=turn)
        store.compact("t", f"They gave card 4111, then said {turn}", turn)
    store.snapshot("t", "late")

    admin.redact("t", seq)

    assert dump().count("card 4111") == 0
    assert store.load_snapshot("t").sha256 == early.sha256
    with pytest.raises(turnlog.NotFound):
        store.load_snapshot("t", "late")
    assert [text for _, text in said(store.context("t"))][-5:] == list("abcde")
    assert_derivable(admin, store, "t")


def test_a_redacted_summary_is_gone_from_the_later_summary_that_was_made_of_it(store, admin, dump):
    store.append("t", user("One"), turn_id="one")
    seq = store.compact("t", "card 4111", "one").seq
    store.append("t", user("Two"), turn_id="two")
    store.compact("t", "card 4111, and two", "two")
    admin.redact("t", seq)
    assert dump().count("card 4111") == 0
    assert said(store.context("t")) == [("user", "One"), ("user", "Two")]


def test_a_summary_of_text_that_was_redacted_meanwhile_is_refused(store, admin):
    seq = store.append("t", user("card 4111"), turn_id="one").seq
    summarised = store.context("t")
    admin.redact("t", seq)
    with pytest.raises(turnlog.WrongState):
        store.compact("t", "They gave card 4111", "one", through_seq=summarised.seq)


def test_redacting_a_title_brings_back_the_one_before(store, admin):
    store.describe("t", title="First", owner="ann")
    admin.redact("t", store.describe("t", title="card 4111").seq)
    assert [(task.title, task.owner) for task in store.tasks()] == [("First", "ann")]


def test_a_live_ui_and_a_held_context_lose_the_redacted_message(store, admin):
    store.append("t", [user("One"), assistant("card 4111"), user("Two")])
    position = store.messages("t")[1].position
    cursor, held = store.changes("t").cursor, store.context("t")
    admin.redact("t", 2)
    assert store.changes("t", cursor).remove == [position]
    assert story(store.context("t", held=held)) == [("user", "One"), ("user", "Two")]


def test_a_retry_after_redact_gets_its_first_receipt_whatever_its_content(store, admin, dump):
    writes = [
        lambda text: store.append("t", user(text), turn_id="one"),
        lambda text: store.delta("t", text, event_id="delta"),
        lambda text: store.append("t", assistant(text), event_id="reply"),
        lambda text: store.fail("t", "one", reason=text),
        lambda text: store.append("t", [user(text), assistant(text)], event_id="batch"),
        lambda text: store.append_event("t", "trace.note", [text], event_id="trace"),
        lambda text: store.submit("t", user(text), "submitted"),
    ]
    receipts = [write("card 4111") for write in writes]
    for seq in range(1, receipts[-1].seq + 1):
        admin.redact("t", seq)
    events = store.events("t")

    assert [write("card 4111") for write in writes] == receipts
    assert [write("other words") for write in writes] == receipts
    assert store.events("t") == events
    assert dump().count("card 4111") == 0


# prune


def test_prune_changes_neither_view_and_removes_spent_deltas_and_old_traces(store, admin, dump):
    attempt = fill(store, "t", "text").attempt
    before = views(store, "t"), store.reasoning("t"), store.usage("t"), store.queue("t")
    assert admin.prune() > 0
    assert PLACES - places_in(dump(), "text") == {"abandoned"}
    assert admin.prune(traces_older_than=0) == 1
    assert PLACES - places_in(dump(), "text") == {"abandoned", "trace"}

    assert (views(store, "t"), store.reasoning("t"), store.usage("t"), store.queue("t")) == before
    assert_derivable(admin, store, "t")
    store.complete("t", "working", attempt)


def test_prune_takes_at_most_max_rows_a_call_and_is_sound_after_each(db, store, admin):
    for task in ("a", "b", "c"):
        store.for_tenant(task).append(task, user("Hi"))
        stream(store.for_tenant(task), task, *"0123456789")
        store.for_tenant(task).append(task, assistant("0123456789"))
    left = """SELECT count(*) FROM turnlog.trace_events
              WHERE event_type = 'delta' AND data ->> 'text' IS NOT NULL"""
    assert admin.prune("b", max_rows=2) == 2
    for expected in (21, 14, 7, 0):
        assert admin.prune(max_rows=7) == 7
        assert db.execute(left).fetchone() == (expected,)
        assert admin.verify() == []
    assert admin.prune(max_rows=7) == 0
    assert row_count(db) < 30


@pytest.mark.parametrize("ending", [None, "cancel", "fail", "complete"])
def test_prune_keeps_deltas_that_are_the_only_record_of_a_reply(store, admin, ending):
    store.append("t", user("Hi"))
    stream(store, "t", "Let me ", "think", kind="reasoning")
    stream(store, "t", "Hel", "lo")
    if ending:
        getattr(store, ending)("t")
    before = views(store, "t"), store.reasoning("t")
    admin.prune(traces_older_than=0)
    assert (views(store, "t"), store.reasoning("t")) == before
    assert ("assistant", "Hello") in shown(store, "t")


def test_prune_keeps_traces_that_are_younger_than_the_age_given(store, admin, dump):
    store.append_event("t", "trace.old", ["old words"], created_at=LONG_AGO)
    store.append_event("t", "trace.new", ["new words"])
    store.append("t", user("old question"), created_at=LONG_AGO)
    assert admin.prune() == 0
    assert admin.prune(traces_older_than=MONTH) == 1
    kept = [text for text in ("old words", "new words", "old question") if text in dump()]
    assert kept == ["new words", "old question"]


def test_a_negative_age_prunes_nothing(store, admin):
    store.append_event("t", "trace.new", ["new words"])
    with pytest.raises(turnlog.InvalidInput):
        admin.prune(traces_older_than=-MONTH)
    assert store.events("t")[0].data == ["new words"]


def test_after_prune_no_seq_is_given_twice_and_a_retry_gets_its_first_receipt(store, admin):
    store.append("t", user("Hi"))
    writes = [
        lambda: store.delta("t", "Hel", event_id="first"),
        lambda: store.delta("t", "lo", event_id="second"),
        lambda: store.append("t", assistant("Hello"), event_id="reply"),
        lambda: store.append_event("t", "trace.old", [1], event_id="trace", created_at=LONG_AGO),
    ]
    receipts = [write() for write in writes]
    last = store.append_event("t", "trace.old", created_at=LONG_AGO).seq
    assert admin.prune(traces_older_than=MONTH) == 4

    assert [write() for write in writes] == receipts
    with pytest.raises(turnlog.KeyConflict):
        store.delta("t", "other", event_id="first")
    assert store.append("t", user("More"), expected_seq=last).seq == last + 1
    assert_derivable(admin, store, "t")


def test_a_ui_whose_cursor_was_mid_stream_catches_up_after_prune(store, admin):
    store.append("t", user("Hi"))
    stream(store, "t", "He", "l")
    cursor = store.changes("t").cursor
    stream(store, "t", "l", "o")
    store.append("t", assistant("Hello"))
    assert admin.prune() == 4
    assert store.changes("t", cursor).redraw == store.messages("t")[1:]


def test_a_pruned_and_redacted_task_forks_as_it_stands(store, admin):
    seqs = fill(store, "t", "text").seqs
    admin.prune(traces_older_than=0)
    admin.redact("t", seqs["result"])
    admin.redact("t", seqs["gated"])
    store.fork("t", "copy", "working")
    assert store.context_json("copy") == store.context_json("t")
    assert admin.verify() == []
