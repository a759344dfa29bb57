"""Conversations that other projects recorded: exact when whole, and valid however they are cut."""

import json
from collections import Counter

import msgspec
import pytest

from tests.support.checks import every_format
from tests.support.talk import DIALECTS, FORMATS, items, said, shown, story, user
from tests.support.wire import assert_valid, recorded, without_alias

COUNTS = {"openai_chat": 59, "openai_responses": 68, "anthropic": 93, "gemini": 60, "bedrock": 40}
# The Chat recordings are by far the longest, so they are spread over more test workers.
SHARDS = dict.fromkeys(FORMATS, 1) | {"openai_chat": 6}
FOLLOW_UP = "And one more thing."
EVERY_WINDOW = """
    SELECT format, last_turns, turnlog.context(%(task)s, format, last_turns)::text
    FROM unnest(%(formats)s::text[]) AS format,
         generate_series(1, (SELECT count(*)::int FROM turnlog.messages
                             WHERE task_id = %(task)s AND role = 'user')) AS last_turns
"""


class Line(msgspec.Struct):
    id: str
    messages: list[msgspec.Raw]
    system: msgspec.Raw = msgspec.Raw()


def squeezed(lines):
    """Who said what, however it is spaced or split into messages."""
    return [(role, letter) for role, text in lines for letter in text if not letter.isspace()]


@every_format
def test_a_recording_comes_back_byte_for_byte(store, shared, format):
    lines = (shared / "conversations" / f"{format}.jsonl").read_bytes().splitlines()
    assert len(lines) == COUNTS[format]
    key, system_key = DIALECTS[format].list_key, DIALECTS[format].preamble_key
    for line in map(msgspec.json.Decoder(Line).decode, lines):
        messages = b",".join(line.messages).decode()
        system = bytes(line.system).decode()
        prompt = system and f'{{"role":"system","content":{system}}},'
        store.append(line.id, f"[{prompt}{messages}]", format)
        expected = "{" + (system and f'"{system_key}":{system},') + f'"{key}":[{messages}]}}'
        assert without_alias(line.id, store.context_json(line.id, format)) == expected, line.id


@every_format
def test_the_transcript_has_what_was_said_and_no_tool_payload(store, db, format):
    checked = 0
    for task, messages in recorded(format):
        store.append(task, messages, format)
        spoken = said({"messages": messages})
        assert squeezed(shown(store, task)) == squeezed(spoken), task
        rows = db.execute(
            "SELECT concat(content, attachments, interactions) FROM turnlog.transcript"
            " WHERE task_id = %s",
            [task],
        )
        stored = "\n".join(text for (text,) in rows)
        for kind, *_, payload in story({"messages": messages}):
            if (
                kind in ("call", "result")
                and payload
                and not any(payload in text for _, text in spoken)
            ):
                assert payload not in stored, task
                checked += 1
    assert checked > 0


@every_format
def test_translating_a_recording_loses_no_visible_text(store, format):
    for task, messages in recorded(format):
        store.append(task, messages, format)
        for target in FORMATS:
            told = iter(squeezed(said(store.context(task, target))))
            assert all(letter in told for letter in squeezed(shown(store, task))), (task, target)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("format", "shard"), [(format, n) for format in FORMATS for n in range(SHARDS[format])]
)
def test_a_recording_cut_anywhere_is_valid_in_every_window_and_format(
    db, format, shard, record_property
):
    """The follow-up is rolled back after each cut, so each message is appended only once."""
    append = "SELECT turnlog.append(%s, %s, %s)"
    counts, invalid = Counter(), []
    for task, messages in list(recorded(format))[shard :: SHARDS[format]]:
        counts["conversations"] += 1
        for cut, message in enumerate(messages, 1):
            db.execute(append, [task, json.dumps(message), format])
            with db.transaction(force_rollback=True):
                db.execute(append, [task, json.dumps(user(FOLLOW_UP)), format])
                windows = db.execute(EVERY_WINDOW, {"task": task, "formats": FORMATS}).fetchall()
            counts.update(cuts=1, contexts=len(windows))
            assert len(windows) >= len(FORMATS)
            for target, last_turns, text in windows:
                context = json.loads(text)
                try:
                    assert_valid(target, context, strict=target != format)
                    assert story({"messages": items(context)[-1:]})[-1] == ("user", FOLLOW_UP)
                except AssertionError as error:
                    invalid.append((task, cut, target, last_turns, str(error)))
    for name, count in counts.items():
        record_property(name, count)
    assert invalid == []
