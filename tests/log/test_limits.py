"""Each stated limit, at it and just past it, and errors that keep payloads to themselves."""

import json
import random
import traceback

import psycopg
import pytest

import turnlog
from tests.support.every_event import contents
from tests.support.talk import FORMATS, assistant, calls, items, result, story, text_block, user

ID_BYTES = 512
PAYLOAD_BYTES = 64 * 2**20
NESTING = 200
BATCH = 100_000
BLOCKS = 10_000
SECRET = "hunter2"


def incompressible(size):
    return random.Random(0).randbytes(size // 2 + 1).hex()[:size]


def nested(depth):
    """A JSON object, as text, whose innermost value is at that depth."""
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def sized(size):
    """A JSON object, as text, of that many bytes."""
    return '{"a":"' + "x" * (size - len('{"a":""}')) + '"}'


WITH_ID = {
    "task_id": lambda store, id: store.append(id, user("Hi")),
    "new_task_id": lambda store, id: store.fork("t", id),
    "tenant": lambda store, id: store.for_tenant(id).submit("new", user("Hi")),
    "turn_id": lambda store, id: store.append("t", user("Hi"), turn_id=id),
    "event_id": lambda store, id: store.append("t", [user("Hi"), assistant("Hello")], event_id=id),
    "event_type": lambda store, id: store.append_event("t", "trace." + id[len("trace.") :]),
    "worker": lambda store, id: store.claim(id),
    "owner": lambda store, id: store.describe("t", owner=id),
    "name": lambda store, id: store.snapshot("t", id),
    "message_type": lambda store, id: store.append("u", assistant("Hi"), meta={"message_type": id}),
}


@pytest.mark.parametrize("name", WITH_ID)
def test_an_id_may_have_512_bytes(db, store, admin, name):
    store.submit("t", user("Hi"))
    before = contents(db)
    at_limit = incompressible(ID_BYTES - len("é".encode())) + "é"
    with pytest.raises(turnlog.TooLarge, match=f"{name}.*512"):
        WITH_ID[name](store, at_limit + "x")
    assert contents(db) == before
    WITH_ID[name](store, at_limit)
    assert at_limit[len("trace.") :] in str(contents(db))
    assert admin.verify() == []


def test_the_longest_ids_fit_every_index_together(store, admin):
    task, turn, key, owner, tenant = (
        f"{n}{incompressible(ID_BYTES * n)[-500:]}" for n in range(1, 6)
    )
    store = store.for_tenant(tenant)
    store.submit(task, user("Hi"), turn, event_id=key)
    store.describe(task, owner=owner, title=incompressible(100_000))
    assert store.claim(owner).turn_id == turn
    assert admin.verify() == []


@pytest.mark.slow
def test_a_payload_may_have_64_mib(db, store):
    with pytest.raises(turnlog.TooLarge, match=r"data.*64 MiB"):
        store.append_event("t", "trace.blob", sized(PAYLOAD_BYTES + 1))
    with pytest.raises(turnlog.TooLarge, match=r"meta.*64 MiB"):
        store.append("t", user("Hi"), meta=sized(PAYLOAD_BYTES + 1))
    with pytest.raises(turnlog.TooLarge, match=r"message.*64 MiB"):
        store.append("t", [user("Hi"), assistant("x" * PAYLOAD_BYTES)])
    store.append_event("t", "trace.blob", sized(PAYLOAD_BYTES))
    stored = db.execute("SELECT octet_length(data::text) FROM turnlog.trace_events").fetchall()
    assert stored == [(PAYLOAD_BYTES,)]


@pytest.mark.fresh_database
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("format", FORMATS)
def test_a_20_mb_tool_result_is_stored_and_read_back(store, admin, format):
    output = incompressible(20_000_000)
    history = [user("Hi", format), *calls(format, "call_a"), result(format, "call_a", output)]
    store.append("t", history, format)
    intact = items(store.context("t")) == history  # a failed comparison would print it all
    assert intact
    assert admin.status().projection_bytes < 1_000_000


@pytest.mark.sweep
def test_a_20_mb_tool_result_is_translated_and_verified(store, admin):
    rows = json.dumps([{"id": n, "note": incompressible(1000)} for n in range(20_000)])
    store.append("t", [user("Hi"), *calls("openai_chat", "a"), result("openai_chat", "a", rows)])
    intact = story(store.context("t", "anthropic"))[-1] == ("result", "a", rows)
    assert intact
    assert admin.verify() == []


WITH_NESTING = {
    "data": lambda store, depth: store.append_event("t", "trace.deep", nested(depth)),
    "meta": lambda store, depth: store.append("t", user("Hi"), meta=nested(depth)),
    "message": lambda store, depth: store.append("t", deep_message(depth)),
    "batch": lambda store, depth: store.append("t", f"[{deep_message(2)},{deep_message(depth)}]"),
}


def deep_message(depth):
    return '{"role":"user","content":"Hi",' + nested(depth)[1:]


@pytest.mark.parametrize("place", WITH_NESTING)
def test_json_may_nest_200_deep(store, admin, place):
    for depth in (NESTING + 1, 1_000_000):
        with pytest.raises(turnlog.TooLarge):
            WITH_NESTING[place](store, depth)
    assert store.events("t") == []
    WITH_NESTING[place](store, NESTING)
    assert nested(NESTING)[1:] in json.dumps(
        [(event.data, event.meta) for event in store.events("t")], separators=(",", ":")
    )
    for format in FORMATS:
        store.context("t", format)
    assert admin.verify() == []


def test_brackets_in_text_and_side_by_side_are_not_nesting(store):
    message = user('\\"[{' * 1000 + "\\") | {"wide": [[{}]] * 1000}
    store.append("t", message)
    assert store.context("t") == {"messages": [message]}


@pytest.mark.parametrize("depth", [NESTING + 1, 100_000])
def test_deep_json_inside_tool_arguments_cannot_break_a_context(store, depth):
    store.append("t", [user("Hi"), *calls("openai_chat", "a", arguments=nested(depth))])
    for format in FORMATS:
        assert ("call", "a") in story(store.context("t", format))


@pytest.mark.sweep
def test_a_batch_may_have_100000_messages(store):
    batch = [user("Hi"), assistant("Hello")] * (BATCH // 2)
    with pytest.raises(turnlog.TooLarge, match="100000"):
        store.append("t", [*batch, user("One more")])
    receipt = store.append("t", batch)
    assert (receipt.first_seq, receipt.seq) == (1, BATCH)


@pytest.mark.parametrize("format", FORMATS)
def test_a_message_may_have_10000_blocks(store, admin, format):
    block = text_block(format, "x")
    with pytest.raises(turnlog.TooLarge, match="10000"):
        store.append("t", user([block] * (BLOCKS + 1), format), format)
    store.append("t", user([block] * BLOCKS, format), format)
    assert items(store.context("t")) == [user([block] * BLOCKS, format)]
    assert admin.verify() == []


def event(event_type, data, **options):
    return lambda store: store.append_event("t", event_type, data, **options)


def message(data, format=None, **options):
    return lambda store: store.append("t", data, format, **options)


# Each meets a task whose turn "one" was claimed with attempt 2.
REFUSED = {
    "not JSON": message('{"role": "user", "content": ' + SECRET + "}"),
    "cut off": message('{"role": "user", "content": "' + SECRET),
    "a bare string": message(f'"{SECRET}"'),
    "no role": message({"content": SECRET}),
    "content of no known shape": message(user({"text": SECRET})),
    "another format": message(result("anthropic", "a", SECRET)),
    "bytes": message(user(SECRET.encode())),
    "NaN": message(user(SECRET) | {"score": float("nan")}),
    "too deep": message(user(SECRET), meta=nested(NESTING + 1)),
    "meta that is no object": message(user("Hi"), meta=f'"{SECRET}"'),
    "a used key": message(user(SECRET), turn_id="one"),
    "a stale seq": message(user(SECRET), expected_seq=1),
    "a stale attempt": message(assistant(SECRET), attempt=1),
    "an unknown turn": message(assistant(SECRET), turn_id="two"),
    "an unknown event type": event("mesage", user(SECRET)),
    "a delta's offset": event("delta", {"text": SECRET, "offset": SECRET}, attempt=2),
    "a delta's kind": event("delta", {"text": SECRET, "kind": SECRET}, attempt=2),
    "a lease": event("delivery_renewed", {"lease": SECRET}, attempt=2),
    "a retraction's seq": event("retracted", {"seq": SECRET}),
    "a summary of nothing": event("compacted", {"summary": SECRET}),
    "a snapshot's context": event("snapshot", {"name": "n", "context": SECRET}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_an_error_never_quotes_a_payload(db, dsn_as, store, case):
    store.submit("t", user("Hi"), "one")
    store.claim("worker")
    before = contents(db)
    with (
        psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection,
        pytest.raises(turnlog.TurnlogError) as raised,
    ):
        REFUSED[case](turnlog.Store(connection))
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert contents(db) == before
    # What a SQL client and the server's log get. PostgreSQL itself quotes text that is not JSON.
    if case not in ("not JSON", "cut off"):
        assert SECRET not in str(raised.value.__context__)
