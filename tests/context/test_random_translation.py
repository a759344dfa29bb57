"""Random conversations in every format: strictly valid, and the same however a step is written."""

import json
import os
import random

import pytest

import turnlog
from tests.support.chatter import Chatter
from tests.support.talk import FORMATS, items, user
from tests.support.wire import assert_valid

CONVERSATIONS = int(os.environ.get("TURNLOG_EXAMPLES", 8))
STEPS = 14
RENDER_ALL_THAT_IS_FOREIGN = """
    INSERT INTO turnlog.repairs (task_id, step, seq, since, reason)
    SELECT task_id, step, seq, seq, 'flawed' FROM turnlog.trace_events
    WHERE task_id = %(task)s AND role IS NOT NULL
      AND CASE WHEN plain THEN %(format)s IN ('gemini', 'bedrock') ELSE format <> %(format)s END
    ON CONFLICT DO NOTHING
"""


def growing_conversations(store, formats):
    """A task's id after each of its steps."""
    for number in range(CONVERSATIONS):
        task = f"t{number}"
        chance = random.Random(f"{os.environ['TURNLOG_SEED']} {formats} {number}")
        chatter = Chatter(store, task, formats, chance)
        for _ in range(STEPS):
            chatter.act()
            yield task


def open_streams(store, task):
    """The first delta of each reply that is streaming. A turn's ending may reclaim it."""
    return {message.seq for message in store.messages(task) if message.status == "streaming"}


def kept_deltas(store, task):
    return {e.seq for e in store.events(task) if e.event_type == "delta" and e.data}


@pytest.mark.seeded
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("formats", [*([format] for format in FORMATS), FORMATS], ids="+".join)
def test_a_step_has_the_same_bytes_whether_it_is_translated_or_rendered(db, formats):
    store, held, past = turnlog.Store(db), {}, []
    for task in growing_conversations(store, formats):
        streams = open_streams(store, task)
        for format in FORMATS:
            translated = store.context_json(task, format)
            with db.transaction(force_rollback=True):
                db.execute(RENDER_ALL_THAT_IS_FOREIGN, {"task": task, "format": format})
                assert store.context_json(task, format) == translated, (task, format)
            context = held[task, format] = store.context(
                task, format, held=held.get((task, format))
            )
            assert context == json.loads(translated), (task, format)
            past.append((task, format, context.seq, translated, streams))
    for task, format, seq, translated, streams in past[::7]:
        if seq and streams <= kept_deltas(store, task):
            assert store.context_json(task, format, at_seq=seq) == translated, (task, seq)


@pytest.mark.seeded
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("format", FORMATS)
def test_any_conversation_and_a_question_are_strictly_valid_in_every_other_format(db, format):
    store = turnlog.Store(db)
    for task in growing_conversations(store, [format]):
        with db.transaction(force_rollback=True):
            store.append(task, user("And then?"), format)
            for target in FORMATS:
                for window in ({}, {"last_turns": 2}):
                    context = store.context(task, target, **window)
                    assert items(context)
                    assert_valid(target, context, strict=target != format)
