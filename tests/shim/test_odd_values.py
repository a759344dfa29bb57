"""What the database admits can be read, and what it would refuse as too large is not sent."""

import json
import math
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest

import turnlog
from tests.support.talk import FORMATS, assistant, calls, result, user
from turnlog import Store
from turnlog.agents import TurnlogSession

MIB = 2**20
ODD = {
    "5,000 digits": ("9" * 5000, Decimal("9" * 5000)),
    "minus 5,000 digits": ("-" + "9" * 5000, Decimal("-" + "9" * 5000)),
    "4,000 digits": ("9" * 4000, 10**4000 - 1),
    "a long fraction": ("0." + "5" * 5000, 5 / 9),
    "a huge exponent": ("1e999999", math.inf),
    "a tiny exponent": ("1e-999999", 0.0),
}


def holding(value, number):
    return json.dumps(value).replace('"ODD"', number)


@pytest.mark.anyio
@pytest.mark.parametrize("case", ODD)
async def test_every_read_works_with_an_odd_number_anywhere(store, dsn, case):
    number, expected = ODD[case]
    odd = {"n": "ODD"}
    meta = holding({"usage": odd, "attachments": [odd], "interactions": [odd]}, number)
    store.append("t", holding(user("q") | odd, number), "openai_chat", meta=meta)
    held = store.context("t")
    store.append("t", calls("openai_chat", "a", arguments=holding(odd, number)))
    store.append("t", [result("openai_chat", "a", number), assistant("a")])
    store.append_event("t", "task_described", holding(odd, number))
    store.append("s", holding(user("q") | odd, number), "openai_responses")

    for format in FORMATS:
        assert store.snapshot("t", format, format).context == store.context("t", format)
    assert store.changes("t").redraw == store.messages("t")
    session = TurnlogSession("s", dsn)
    read = [
        store.context("t", held=held)["messages"][0],
        store.context("t", "anthropic")["messages"][1]["content"][-1]["input"],
        store.load_snapshot("t", "openai_chat").context["messages"][0],
        store.messages("t")[0].attachments[0],
        next(task for task in store.tasks() if task.task_id == "t").details,
        store.usage("t")[0].usage,
        store.events("t")[0].data,
        store.history("t")[0].meta["usage"],
        (await session.get_items())[0],
        await session.pop_item(),
    ]
    assert [value["n"] == expected for value in read] == [True] * len(read)


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/Los_Angeles"])
def test_a_time_is_readable_in_any_time_zone(dsn, store, zone):
    times = [datetime(1800, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, 23, tzinfo=UTC)]
    with psycopg.connect(dsn, options=f"-ctimezone={zone}") as connection:
        for time in times:
            query = "SELECT turnlog.append('t', %s, created_at => %s)"
            connection.execute(query, [json.dumps(user("q")), time])
        for read in (Store(connection).messages, Store(connection).events):
            old, late = read("t")
            assert old.created_at == times[0] and late.created_at >= times[1]
        assert len(Store(connection).tasks()) == 1


def nested(depth, filling):
    return user("q") | {"filling": filling, "a": json.loads("[" * (depth - 1) + "]" * (depth - 1))}


@pytest.fixture
def serverless(tmp_path):
    """Whatever gets past the client raises `Unavailable`."""
    return Store(f"host={tmp_path}")


WAYS = {
    "alone": lambda store, value: store.append("t", value),
    "as text": lambda store, value: store.append("t", json.dumps(value)),
    "in a batch": lambda store, value: store.append("t", [user("q"), value]),
    "submitted": lambda store, value: store.submit("t", value),
    "as data": lambda store, value: store.append_event("t", "trace.x", value),
    "as meta": lambda store, value: store.append("t", user("q"), meta=value),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_event_past_a_limit_is_refused_before_it_is_sent(serverless, way):
    with pytest.raises(turnlog.TooLarge, match="64 MiB"):
        WAYS[way](serverless, user("x" * 64 * MIB))
    brackets_in_text = '\\"[{' * MIB + "\\"
    with pytest.raises(turnlog.TooLarge, match="200 levels"):
        WAYS[way](serverless, nested(201, brackets_in_text))
    with pytest.raises(turnlog.Unavailable):
        WAYS[way](serverless, nested(200, brackets_in_text))


def test_refusing_a_message_takes_little_more_memory_than_its_text(serverless):
    message = user("x" * 65 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(turnlog.TooLarge):
            serverless.append("t", message)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * 65 * MIB


def test_a_batch_or_a_response_may_be_larger_than_one_event(serverless):
    items = [assistant("x" * 33 * MIB)] * 2
    for batch in (items, {"object": "response", "output": items}):
        with pytest.raises(turnlog.Unavailable):
            serverless.append("t", batch)
