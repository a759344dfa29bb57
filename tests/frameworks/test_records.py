"""Records, and the two functions that a framework's adapter is built on."""

import pytest

import turnlog
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, calls, result, user


def record(key, data=None, **meta):
    return {"event_type": "record", "data": data, "meta": {"key": key, **meta}}


def message(data, **more):
    return {"event_type": "message", "data": data, **more}


def test_a_batch_gets_the_seqs_that_follow_the_expected_one_or_fails_whole(store):
    assert store.append_events("t", [message(user("Hi")), record("a")], expected_seq=0) == [1, 2]
    with pytest.raises(turnlog.SeqMismatch):
        store.append_events("t", [record("b")], expected_seq=1)
    with pytest.raises(turnlog.SeqMismatch):
        repeat = {"event_type": "switched", "data": {"turn_id": "~1"}}
        store.append_events("t", [record("b"), repeat], expected_seq=2)
    with pytest.raises(turnlog.SeqMismatch):
        store.append_events("t", [message(user("Other"), turn_id="~1")], expected_seq=0)
    assert store.records("t").seq == 2


@pytest.mark.parametrize("events", [None, {}, [1], [{}], [record("")], [{"event_type": "record"}]])
def test_a_bad_batch_is_refused(store, events):
    with pytest.raises(turnlog.InvalidInput):
        store.append_events("t", events)


def test_payloads_come_back_as_written(store):
    odd = {"z": "\0 \ud800 \\u0041 \\\0 \\\\ é", "a": 1e23}
    store.append_events("t", [record("k\\u", odd), message(user(odd["z"]), turn_id="a\\b")])
    found = store.records("t", "k\\u", seqs=[(1, 2)])
    assert list(found.records[0].data.items()) == list(odd.items())
    assert [(e.data, e.turn_id) for e in found.events] == [(user(odd["z"]), "a\\b")]


def test_the_greatest_keys_are_read_each_with_all_its_records(store):
    store.append_events("t", [record(key) for key in "bacbd"])
    found = store.records("t", "a", "c", max_keys=2).records
    assert [(r.key, r.seq) for r in found] == [("c", 3), ("b", 1), ("b", 4)]
    assert store.for_tenant("other").records("t", "a", "z", seqs=[(1, 1)]).seq == 0


def test_replacing_leaves_no_copy_and_spares_a_snapshot_of_that_name(store, db):
    store.append_events("t", [message(user("Hi")), record("k", {"v": "first value"})])
    store.snapshot("t", "k")
    store.append_events("t", [record("k", {"v": "second"}, replace=True)])
    assert [r.data for r in store.records("t", "k").records] == [{"v": "second"}]
    assert not tables_holding(db, "first value")
    assert store.load_snapshot("t", "k").seq == 3


def test_a_span_has_only_messages_but_one_seq_may_be_anything(store):
    store.append_events("t", [message(user("Hi")), record("k"), message(assistant("Hello"))])
    assert [e.seq for e in store.records("t", seqs=[(1, 3)]).events] == [1, 3]
    assert [e.key for e in store.records("t", seqs=[(2, 2)]).events] == ["k"]
    with pytest.raises(turnlog.InvalidInput):
        store.records("t", seqs=[1, 2])


def test_prune_leaves_records_and_fork_does_not_copy_them(store, admin):
    store.append_events("t", [message(user("Hi")), record("k", {"v": 1}), record("z")])
    admin.prune("t", traces_older_than=0)
    store.fork("t", "copy")
    assert store.records("t", "k").records[0].data == {"v": 1}
    assert store.records("copy", "k").records == []


@pytest.mark.parametrize("seq", [1, 2, 3])
def test_redaction_empties_the_records_that_repeat_the_message(store, admin, db, seq):
    secret = 'the "sécret"\n4711'
    made = calls("openai_chat", "c", arguments='{"q": "the \\"sécret\\"\\n4711"}')
    said = [user("Hi"), calls("openai_chat", "c"), result("openai_chat", "c", "x")]
    said[seq - 1] = [user(secret), made, result("openai_chat", "c", secret)][seq - 1]
    store.append("t", [said[0], *said[1], said[2]])
    store.append_events("t", [record("a", {"v": f"Re: {secret}!"}, n=1), record("b", {"v": "q"})])
    escaped = '{"v": "the \\"s\\u00e9cret\\"\\n4711"}'
    store.append_event("t", "record", escaped, meta={"key": "c"})
    admin.redact("t", seq)
    found = store.records("t", "a", "c", seqs=[(seq, seq)])
    assert [r.data for r in found.records + found.events] == [None, {"v": "q"}, None, None]
    assert found.records[2].meta == {"key": "a", "n": 1}
    assert not tables_holding(db, '4711"') and not tables_holding(db, "4711!")


def test_a_short_text_is_redacted_only_where_it_is_the_whole_string(store, admin):
    store.append_events(
        "t", [message(user("no")), record("a", {"v": "note"}), record("b", {"v": "no"})]
    )
    admin.redact("t", 1)
    assert [r.data for r in store.records("t", "a", "b").records] == [None, {"v": "note"}]


def test_the_gate_applies(store, db):
    store.append("t", [user("Hi"), assistant("Inner")], meta=[None, {"message_type": "inner"}])
    gated = store.records("t", seqs=[(2, 2)])
    assert (gated.events[0].data, gated.events[0].meta) == (None, None)
    assert gated.events[0].placeholder == store.messages("t")[1].content
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('inner')")
    allowed = store.records("t", seqs=[(2, 2)], cursor=gated.cursor)
    assert allowed.stale and allowed.events[0].data == assistant("Inner")


@pytest.mark.parametrize("change", ["retract", "redact", "rewind", "delete"])
def test_a_cursor_is_stale_once_something_is_hidden(admin, change):
    admin.append("t", user("Hi"), turn_id="q")
    cursor = admin.records("t").cursor
    admin.append("t", assistant("Hello"))
    assert not admin.records("t", cursor=cursor).stale
    getattr(admin, change)("t", *{"rewind": ["q"], "delete": []}.get(change, [1]))
    assert admin.records("t", cursor=cursor).stale


def test_a_branch_within_a_turn_repeats_it_so_far_and_at_its_end_repeats_nothing(store):
    store.append("t", [user("A"), assistant("B"), assistant("C"), user("D")])
    asked_at = store.messages("t")[0].created_at
    assert store.branch("t", "~1", 3) == 5
    assert len(store.versions("t", "~1")) == 1
    with pytest.raises(turnlog.SeqMismatch):
        store.branch("t", "~1", 2, expected_seq=4)
    assert store.branch("t", "~1", 2, expected_seq=5) == 8
    assert [message.content for message in store.messages("t")] == ["A", "B"]
    assert store.messages("t")[0].created_at == asked_at and len(store.versions("t", "~1")) == 2
    store.branch("t", "~2", 4)
    assert [message.content for message in store.messages("t")] == ["A", "B", "C", "D"]


@pytest.mark.parametrize("more", [{"seen": "x"}, {"repeats": -1}, {"created_at": "10000-01-01"}])
def test_a_bad_seq_or_time_of_an_event_is_refused(store, more):
    with pytest.raises(turnlog.InvalidInput):
        store.append_events("t", [message(user("Hi"), **more)])
