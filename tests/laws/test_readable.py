"""Whatever is admitted, every read of its task and of its tenant works."""

import itertools
import json
import os
import random
from contextlib import suppress

import psycopg
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import turnlog
from tests.support.reads import read_everything
from tests.support.search import search
from tests.support.talk import FORMATS, assistant, calls, response, result, system, user

# As JSON text, since Python has no value for some.
ODD_VALUES = [
    *(
        "9" * 5000,
        "-" + "9" * 400,
        "1e999999",
        "1e-999999",
        "-0",
        "1.5",
        "-1",
        str(2**31),
        str(2**63),
    ),
    *("null", "true", '""', '" "', r'"\u0000"', r'"\ud800"', '"12"', '"NaN"', '"infinity"'),
    *("[]", "{}", "[null]", "[[]]", "[{}]", '[1,"a"]', '{"type":null}', '[{"type":"text"}]'),
    *('{"a":1,"a":2}', '{"":""}', r'{"\u0000":1}', "[" * 190 + "]" * 190),
    *(json.dumps(text) for text in ("x" * 3000, '{"n":' + "9" * 5000 + "}", '{"n":1e999999}')),
]
TIMES = [None] * 12 + [
    *("infinity", "-infinity", "55840-11-08", "0044-03-15 BC", "1970-01-01"),
    *("9999-12-31 23:59:59-12", "0001-01-01 00:00+14"),
]
META = {
    "attachments": [{"name": "a.pdf"}],
    "interactions": [{"kind": "button"}],
    "message_type": "answer",
    "model": "m",
    "usage": {"input_tokens": 7, "output_tokens": 2},
}
THOUGHT = {"type": "thinking", "thinking": "Hmm.", "signature": "s"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
FILE = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain;base64,aGk="}}
UI_TOOL = {"type": "tool-f", "toolCallId": "a", "state": "output-available", "output": 1}
MESSAGES = [
    *(
        (format, message)
        for format in FORMATS
        for message in (
            *(user("q", format), system("s", format), assistant("a", format)),
            *(calls(format, "a")[0], result(format, "a", "r"), response(format, "a", cached=3)),
        )
    ),
    ("anthropic", assistant([THOUGHT, {"type": "text", "text": "a"}])),
    ("anthropic", user([PICTURE | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}])),
    ("openai_chat", user([FILE])),
    ("ai_sdk", user([{"type": "file", "mediaType": "text/plain", "data": "aGk="}])),
    (
        "ai_sdk",
        {"role": "assistant", "parts": [UI_TOOL], "metadata": {"usage": {}}},
    ),
    ("openai_chat", assistant("a") | {"reasoning_details": [{"text": "Hmm."}]}),
    ("openai_responses", {"type": "reasoning", "id": "rs_1", "summary": [{"text": "Hmm."}]}),
]
EVENTS = [
    *(("message", format, message) for format, message in MESSAGES),
    *[("task_described", None, {"owner": "ann", "title": "Title", "more": {"n": 1}})] * 3,
    ("delta", None, {"text": "Hel", "offset": 0, "kind": "text"}),
    ("delta", None, {"text": "Hmm", "kind": "reasoning"}),
    ("turn_failed", None, {"step": "s", "reason": "r"}),
    ("compacted", None, {"summary": "So far.", "through_turn": "~1", "through_seq": 2}),
    ("retracted", None, {"seq": 2}),
    ("snapshot", None, {"name": "saved", "format": "openai_chat", "context": {"messages": []}}),
    ("delivery_claimed", None, {"worker": "w", "lease": 60, "max_attempts": 5}),
    ("trace.note", None, {"n": 1}),
]
APPEND = """SELECT turnlog.append_event(%s, %s, %s, format => %s, meta => %s,
                                        created_at => %s::timestamptz)"""

numbers = itertools.count()


def spoiled(value, odd):
    """The value's JSON text with `odd` in each place in turn, also under a new or repeated key."""
    yield odd
    if isinstance(value, list):
        texts = list(map(json.dumps, value))
        for n, item in enumerate(value):
            for text in spoiled(item, odd):
                yield "[" + ",".join([*texts[:n], text, *texts[n + 1 :]]) + "]"
    elif isinstance(value, dict):
        pairs = [f'"{key}":{json.dumps(item)}' for key, item in value.items()]
        for key in [*value, "extra"]:
            yield "{" + ",".join([*pairs, f'"{key}":{odd}']) + "}"
        for n, (key, item) in enumerate(value.items()):
            for text in spoiled(item, odd):
                yield "{" + ",".join([*pairs[:n], f'"{key}":{text}', *pairs[n + 1 :]]) + "}"


class OddInput(RuleBasedStateMachine):
    """Each step spoils a few sound events, each in one place, and offers them."""

    def __init__(self, admin, connection, chance):
        super().__init__()
        self.chance = chance
        self.admin, self.connection, self.task = admin, connection, f"task {next(numbers)}"
        admin.append(self.task, [user("q"), *calls("openai_chat", "a")])

    def teardown(self):
        self.admin.erase(self.task)

    def offer(self, pick):
        event_type, format, data = pick(EVENTS)
        odd, in_meta = pick(ODD_VALUES), pick([False, False, False, True])
        text = json.dumps(data) if in_meta else pick(list(spoiled(data, odd)))
        meta = pick(list(spoiled(META, odd))) if in_meta else None
        values = [self.task, event_type, text, format, meta, pick(TIMES)]
        try:
            self.connection.execute(APPEND, values)
        except psycopg.Error as error:
            assert error.sqlstate.startswith("TL"), (error, values)

    @rule()
    def client_sends_odd_events(self):
        for _ in range(4):
            self.offer(self.chance.choice)

    @rule(how=st.sampled_from(["append", "submit"]))
    def user_asks_again(self, how):
        """First cancels what is queued, which would refuse every later reply."""
        for entry in self.admin.queue(self.task):
            self.admin.cancel(self.task, entry.turn_id)
        getattr(self.admin, how)(self.task, user("q"))

    @invariant()
    def every_read_works(self):
        read_everything(self.admin, self.connection, self.task)
        with suppress(turnlog.NotFound):
            self.admin.load_snapshot(self.task)
        self.admin.status()
        assert self.admin.verify(self.task) == []


@pytest.mark.slow
@pytest.mark.seeded
@pytest.mark.sweep
def test_whatever_is_admitted_every_read_works(admin, dsn_as):
    # Hypothesis draws large numbers partly from the modules that happen to be imported.
    chance = random.Random(os.environ["TURNLOG_SEED"])
    with psycopg.connect(dsn_as("turnlog_admin"), autocommit=True) as connection:
        search(lambda: OddInput(admin, connection, chance), steps=12, share=2)
