"""The log: plain inserts, receipts, retries, order and bad input."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest

from tests.support.checks import (
    NOTICE,
    assert_both_views,
    assert_story,
    at_once,
    chat,
    every_format,
    exchanges,
    wait_until_blocked_by,
)
from tests.support.talk import assistant, calls, result, shown, system, user
from turnlog import InvalidInput, KeyConflict, Receipt, SeqMismatch, Store, TurnEnded

INSERT = "INSERT INTO turnlog.trace_events (task_id, event_type, data) VALUES "


@pytest.fixture
def client(dsn_as):
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection:
        yield connection


def insert(connection, *events):
    values = [value for kind, data in events for value in (kind, json.dumps(data))]
    connection.execute(INSERT + ", ".join(["('t', %s, %s)"] * len(events)), values)


@pytest.mark.parametrize("statements", ["one", "many"])
def test_a_plain_insert_is_a_complete_client(client, store, statements):
    events = [
        ("message", system("Be brief.")),
        ("message", user("q1")),
        ("message", calls("openai_chat", "a")[0]),
        ("message", result("openai_chat", "a", "found")),
        ("delta", {"text": "a"}),
        ("message", assistant("a1")),
        ("turn_completed", {}),
        ("trace.timing", [1, 2]),
        ("message", user("q2")),
        ("turn_failed", {"step": "plan", "reason": "timeout"}),
    ]
    for batch in [events] if statements == "one" else [[event] for event in events]:
        insert(client, *batch)
    log = store.events("t")
    events[4] = ("delta", {})  # its turn's ending has reclaimed its text
    assert [(e.event_type, e.data) for e in log] == events
    assert [e.seq for e in log] == list(range(1, 11))
    assert [e.turn_id for e in log] == ["~0"] + ["~1"] * 7 + ["~2"] * 2
    assert shown(store, "t") == [*exchanges(1), ("user", "q2"), ("assistant", NOTICE)]
    assert store.context("t")["messages"] == [
        *(data for kind, data in events if kind == "message"),
        user("Previous execution failed: step=plan; reason=timeout"),
    ]


@pytest.mark.not_on_citus("INSERT ... SELECT becomes COPY, which row security forbids")
def test_one_insert_numbers_each_task_from_one(client):
    rows = client.execute(
        "INSERT INTO turnlog.trace_events (task_id, event_type, data)"
        " SELECT task, 'message', %s FROM unnest('{a,b,a,b,a}'::text[]) AS task"
        " RETURNING task_id, seq",
        [json.dumps(user("Hi"))],
    )
    assert rows.fetchall() == [("a", 1), ("b", 1), ("a", 2), ("b", 2), ("a", 3)]


@pytest.mark.not_on_citus("INSERT ... SELECT becomes COPY, which row security forbids")
def test_a_plain_insert_with_a_used_key_adds_no_row(client, store):
    keyed = (
        "INSERT INTO turnlog.trace_events (task_id, event_id, event_type, data)"
        " SELECT 't', key, 'message', %s FROM unnest(%s::text[]) AS key"
    )
    message = json.dumps(user("Hi"))
    assert client.execute(keyed, [message, ["a", "a", "b"]]).rowcount == 2
    assert client.execute(keyed, [message, ["a", "b"]]).rowcount == 0
    assert [e.event_id for e in store.events("t")] == ["a", "b"]


def test_a_bad_row_stores_none_of_its_insert(client, store):
    with pytest.raises(psycopg.Error) as refusal:
        insert(client, ("message", user("Hi")), ("mesage", assistant("Hello")))
    assert refusal.value.sqlstate == "TL001"
    assert store.tasks() == []


def test_a_receipt_says_where_the_append_landed(store):
    assert store.append("t", system("Be brief.")) == Receipt("t", "~0", 1, 1)
    assert store.append("t", [user("q1"), assistant("a1")]) == Receipt("t", "~1", 2, 3)
    assert store.append("t", user("q2"), turn_id="mine") == Receipt("t", "mine", 4, 4)
    assert store.append("t", assistant("a2")) == Receipt("t", "mine", 5, 5)


@every_format
@pytest.mark.parametrize("key", [{"event_id": "k"}, {"turn_id": "k"}])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_retry_returns_the_first_receipt_even_after_the_turn_has_ended(store, format, key, size):
    batch = [user("q"), assistant("a"), assistant("b")][:size]
    first = store.append("t", batch, format, **key)
    store.complete("t")
    chat(store, 2)
    log = store.events("t")
    assert store.append("t", batch, format, **key) == first
    assert store.events("t") == log


@pytest.mark.parametrize("key", [{"event_id": "k"}, {"turn_id": "k"}])
@pytest.mark.parametrize(
    "other",
    [
        {"messages": [user("x"), assistant("a")]},
        {"messages": [user("q"), assistant("x")]},
        {"messages": [user("q")]},
        {"messages": [user("q"), assistant("a"), assistant("a")]},
        {"format": "anthropic"},
        {"meta": {"message_type": "x"}},
    ],
)
def test_a_key_covers_its_whole_batch(store, key, other):
    sent = {"messages": [user("q"), assistant("a")], **key}
    store.append("t", **sent)
    with pytest.raises(KeyConflict):
        store.append("t", **sent | other)
    assert len(store.events("t")) == 2


def test_a_key_belongs_to_one_task_and_equal_text_under_a_new_key_is_new(store):
    for task, key in [("t", "a"), ("t", "b"), ("u", "a")]:
        store.append(task, user("Hi"), event_id=key)
    assert shown(store, "t") == [("user", "Hi")] * 2
    assert shown(store, "u") == [("user", "Hi")]


@pytest.mark.parametrize("ending", ["complete", "fail", "cancel"])
def test_a_turn_ends_once(store, ending):
    store.append("t", user("q"), turn_id="1")
    first = getattr(store, ending)("t", "1")
    assert getattr(store, ending)("t", "1") == first
    for other in {"complete", "fail", "cancel"} - {ending}:
        with pytest.raises((TurnEnded, KeyConflict)):
            getattr(store, other)("t", "1")
    with pytest.raises(TurnEnded):
        store.append("t", assistant("late"))
    assert len(store.events("t")) == 2


@pytest.mark.parametrize("key", [{"event_id": "k"}, {"turn_id": "k"}])
@pytest.mark.parametrize("size", [1, 2])
def test_a_retry_from_eight_connections_gives_one_row_and_one_receipt(dsn, store, key, size):
    batch = [user("q1"), assistant("a1")][:size]
    receipts = at_once(dsn, lambda mine, _: mine.append("t", batch, **key))
    assert receipts == [Receipt("t", key.get("turn_id", "~1"), 1, size)] * 8
    assert shown(store, "t") == exchanges(1)[:size]


def test_concurrent_batches_do_not_interleave(dsn, store):
    receipts = at_once(dsn, lambda mine, n: mine.append("t", [user(f"q{n}"), assistant(f"a{n}")]))
    assert sorted((r.first_seq, r.seq) for r in receipts) == [(n, n + 1) for n in range(1, 17, 2)]
    assert_both_views(store, exchanges(*sorted(range(8), key=lambda n: receipts[n].seq)))


def test_expected_seq_refuses_a_writer_who_is_behind_or_ahead(store):
    store.append("t", [user("q1"), assistant("a1")], expected_seq=0)
    for wrong in (0, 1, 3):
        with pytest.raises(SeqMismatch):
            store.append("t", user("q2"), expected_seq=wrong)
    assert store.append("t", user("q2"), expected_seq=2).seq == 3


def test_a_retry_is_not_refused_for_its_expected_seq(store):
    first = store.append("t", user("q"), event_id="k", expected_seq=0)
    assert store.append("t", user("q"), event_id="k", expected_seq=0) == first


def test_one_of_eight_writers_with_the_same_expected_seq_wins(dsn):
    outcomes = at_once(dsn, lambda mine, n: mine.append("t", user(f"q{n}"), expected_seq=0))
    assert sorted(type(o).__name__ for o in outcomes) == ["Receipt"] + ["SeqMismatch"] * 7


def test_clocks_do_not_decide_order(store):
    clocks = [datetime(year, 1, 1, tzinfo=UTC) for year in (2040, 2001, 2001, 1999)]
    for (role, text), clock in zip(exchanges(1, 2), clocks, strict=True):
        store.append("t", {"role": role, "content": text}, created_at=clock)
    assert_both_views(store, exchanges(1, 2))
    assert [m.created_at for m in store.messages("t")] == clocks


@pytest.mark.not_on_citus("watches one node's locks")
def test_a_reader_on_a_cursor_misses_no_late_commit(dsn, db, store):
    chat(store, 1)
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as slow:
        Store(slow).append("t", user("slow"))
        fast = pool.submit(store.append, "t", user("fast"))
        wait_until_blocked_by(db, slow)
        cursor = store.changes("t").cursor
        slow.commit()
        assert fast.result().seq == 4
    assert [m.content for m in store.changes("t", cursor).redraw] == ["slow", "fast"]


def test_a_rollback_leaves_no_gap_and_frees_its_key(db, store):
    with db.transaction(force_rollback=True):
        Store(db).append("t", user("lost"), event_id="k")
    assert store.append("t", user("kept"), event_id="k") == Receipt("t", "~1", 1, 1)


def test_order_is_by_turn_and_then_by_log(store):
    store.append("t", user("q1"), turn_id="1")
    chat(store, 2)
    store.append("t", assistant("a1"), turn_id="1")
    assert_both_views(store, exchanges(1, 2))


@every_format
def test_what_is_meant_for_the_model_opens_no_turn_and_is_not_shown(store, format):
    store.append("t", user("q1"), format)
    receipt = store.append("t", user("retrieved"), format, meta={"audience": "model"})
    assert receipt.turn_id == "~1"
    assert shown(store, "t") == [("user", "q1")]
    assert_story(store, [("user", "q1"), ("user", "retrieved")])


def test_a_trace_is_kept_and_shown_to_neither(store):
    chat(store, 1)
    store.append_event("t", "trace.llm_call", assistant("internal"))
    assert store.events("t")[-1].data == assistant("internal")
    assert_both_views(store, exchanges(1))


def test_reads_never_write(db, store):
    store.append("t", [user("q"), *calls("openai_chat", "a")])
    with db.transaction():
        reader = Store(db)
        reader.context("t", "anthropic", 1, max_bytes=10)
        for read in (reader.messages, reader.changes, reader.tool_calls, reader.verify):
            read("t")
        assert db.execute("SELECT pg_current_xact_id_if_assigned()").fetchone() == (None,)


@every_format
@pytest.mark.parametrize(
    "bad",
    [
        '{"role": "user", "content": "SECRET"',
        '"SECRET"',
        "7",
        "null",
        "{}",
        '[{"role": "user", "content": "SECRET"}]',
        '{"content": "SECRET"}',
        '{"role": "wizard", "content": "SECRET"}',
        '{"role": 1, "content": "SECRET"}',
        '{"role": "user"}',
        '{"role": "user", "content": 7}',
        '{"role": "user", "content": {"text": "SECRET"}}',
        '{"role": "user", "content": ["SECRET"]}',
        '{"role": "user", "content": [{"text": "SECRET", "score": 1}]}',
    ],
)
def test_what_is_not_a_message_is_refused_with_its_batch_and_not_quoted(store, format, bad):
    with pytest.raises(InvalidInput) as refusal:
        store.append("t", f"[{json.dumps(user('fine'))},{bad}]", format)
    assert "SECRET" not in str(refusal.value)
    assert store.tasks() == []


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (lambda s: s.append("t", user("q"), "cohere"), "format"),
        (lambda s: s.append("t", []), "no messages"),
        (lambda s: s.append("", user("q")), "task_id"),
        (lambda s: s.append(None, user("q")), "task_id"),
        (lambda s: s.append("t", user("q"), turn_id=""), "turn_id"),
        (lambda s: s.append("t", user("q"), turn_id="~7"), "turn_id"),
        (lambda s: s.append("t", user("q"), meta="7"), "meta"),
        (lambda s: s.append("t", [user("q"), user("r")], meta=[{}]), "meta"),
        (lambda s: s.append_event("t", "turn_complete", {}), "turn_complete"),
        (lambda s: s.append_event("t", "trace", {}), "trace"),
        (lambda s: s.append_event("t", "delta", {"text": 7}), "text"),
        (lambda s: s.delta("t", "x", kind="audio"), "kind"),
        (lambda s: s.submit("t", assistant("a")), "user message"),
    ],
)
def test_a_bad_argument_is_named(store, write, named):
    with pytest.raises(InvalidInput, match=named):
        write(store)
    assert store.tasks() == []
