"""One odd or huge input is refused or readable, and costs nobody else anything."""

import json
import re
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

import turnlog
from tests.support.checks import chat
from tests.support.reads import read_everything
from tests.support.talk import FORMATS, assistant, calls, response, result, user

MB = 2**20
NUMBERS = {
    "5,000 digits": "9" * 5000,
    "huge": "1e999999",
    "tiny": "1e-999999",
    "over 64 bits": str(2**64),
    "fraction": "-1.5",
}
SLOT = 424242


def filled(value, number):
    """The value as JSON text, with a number that Python cannot write in place of SLOT."""
    return json.dumps(value).replace(str(SLOT), number)


def message(value, format=None):
    return lambda store, number: store.append("t", filled(value, number), format)


def meta(value):
    return lambda store, number: store.append("t", assistant("a"), meta=filled(value, number))


def event(event_type, data):
    return lambda store, number: store.append_event("t", event_type, filled(data, number))


PLACES = {
    "details": event("task_described", {"n": SLOT}),
    "title": event("task_described", {"title": SLOT, "owner": SLOT}),
    "trace": event("trace.note", [SLOT]),
    "failure": event("turn_failed", {"step": SLOT, "reason": SLOT}),
    "attachments": meta({"attachments": [{"size": SLOT}], "interactions": [SLOT]}),
    "usage in meta": meta({"model": SLOT, "usage": {"input_tokens": SLOT, "output_tokens": SLOT}}),
    "unknown key": message(user("q") | {"n": SLOT}),
    **{f"{f} arguments": message(calls(f, "a", arguments=f'{{"n":{SLOT}}}'), f) for f in FORMATS},
    **{f"{f} result": message([*calls(f, "a"), result(f, "a", {"n": SLOT})], f) for f in FORMATS},
    **{
        f"{f} usage": message(response(f, "a", fresh=0, cached=SLOT, output=SLOT), f)
        for f in FORMATS
    },
}


@pytest.mark.parametrize("write", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_an_odd_number_is_refused_or_fails_no_read(store, db, write, number):
    chat(store, 1)
    with suppress(turnlog.InvalidInput, turnlog.TooLarge):
        write(store, number)
    read_everything(store, db)


@pytest.mark.parametrize(
    "write",
    [
        "SELECT turnlog.append('t', %s, created_at => %s::timestamptz)",
        "SELECT turnlog.append_event('t', 'message', %s,"
        " created_at => %s::timestamptz, delivery => 'pending')",
        "INSERT INTO turnlog.trace_events (task_id, event_type, data, created_at)"
        " VALUES ('t', 'message', %s, %s::timestamptz)",
    ],
    ids=["append", "submitted", "INSERT"],
)
@pytest.mark.parametrize(
    "time",
    [
        "55840-11-08",
        "infinity",
        "-infinity",
        "0044-03-15 BC",
        "9999-12-31 23:59:59+00",
        "0001-01-01 00:00+00",
    ],
)
def test_an_odd_time_is_refused_or_fails_no_read_in_any_time_zone(admin, db, write, time):
    """The year 55840 is what milliseconds give when they are taken for seconds."""
    try:
        db.execute(write, [json.dumps(user("q")), time])
    except psycopg.Error as error:
        assert (error.sqlstate, "created_at" in str(error)) == ("TL001", True)
    admin.status()
    for zone in ("UTC", "Pacific/Kiritimati", "America/Los_Angeles"):
        db.execute("SELECT set_config('TimeZone', %s, false)", [zone])
        read_everything(turnlog.Store(db), db)


@pytest.mark.parametrize("again", ['"k"', r'"\u006b"'], ids=["as it was", "escaped"])
def test_of_a_repeated_key_in_a_description_the_last_value_wins(store, db, again):
    for n in range(12):
        data = f'{{"k": "first", "title": "first", {again}: {n}, "title": "last"}}'
        store.append_event("t", "task_described", data)
    [(size,)] = db.execute("SELECT length(details::text) FROM turnlog.tasks")
    assert size < 100
    assert [(task.title, task.details["k"]) for task in store.tasks()] == [("last", 11)]


def peak_memory(connection):
    status = Path(f"/proc/{connection.info.backend_pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def assert_refused_in_little_memory(dsn, query, values, size):
    """Receiving a parameter alone takes the server about three times its size."""
    with psycopg.connect(dsn, autocommit=True) as connection:
        before = peak_memory(connection)
        with pytest.raises(psycopg.Error) as raised:
            connection.execute(query, values)
        assert raised.value.sqlstate == "TL002"
        assert peak_memory(connection) - before < 6 * size


measures_memory = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")


@measures_memory
@pytest.mark.slow
@pytest.mark.not_on_citus("reads the server's memory")
@pytest.mark.parametrize(
    "batch", ["{}", '[{{"role":"user","content":"q"}},{}]'], ids=["alone", "in a batch"]
)
def test_a_message_past_the_limit_is_refused_in_little_memory(dsn, batch):
    text = batch.format(json.dumps(user("x" * 65 * MB)))
    assert_refused_in_little_memory(dsn, "SELECT turnlog.append('t', %s)", [text], len(text))


@measures_memory
@pytest.mark.sweep
@pytest.mark.not_on_citus("reads the server's memory")
def test_a_snapshot_past_the_limit_is_refused_in_little_memory(dsn, store):
    for _ in range(100):
        store.append("t", user("x" * MB))
    assert_refused_in_little_memory(dsn, "SELECT turnlog.snapshot('t', 'all')", [], 100 * MB)


@pytest.mark.slow
def test_a_large_message_that_nests_too_deep_is_refused(store):
    deep = "[" * 200 + "]" * 200
    with pytest.raises(turnlog.TooLarge, match="200"):
        store.append("t", '{"role":"user","content":"q","a":[' + ",".join([deep] * 50_000) + "]}")
    assert store.events("t") == []
