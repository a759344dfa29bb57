"""Short ways to bring a turn to some point of its life."""

import json

from tests.support.checks import held, valid_context
from tests.support.talk import FORMATS, assistant, calls, story, user


def asked(store, text="Go", turn="q", format="openai_chat", task="t"):
    """A claim on a new turn."""
    store.submit(task, user(text, format), turn, format=format)
    return store.claim("worker", 600, task_id=task)


def called(store, claim, *ids, format="openai_chat"):
    """The handles of the calls of a new reply."""
    store.append(claim.task_id, calls(format, *ids), format, attempt=claim.attempt)
    return [call.call for call in store.open_calls(claim.task_id, claim.turn_id)][-len(ids) :]


def answered(store, claim, text="Done", **options):
    store.append(claim.task_id, assistant(text), attempt=claim.attempt, **options)
    assert store.proceed(*held(claim), done=True).reason == "completed"


def parked(store, timeout=None, format="openai_chat"):
    """The handle of a call that was handed off, and for which turn "q" waits."""
    claim = asked(store, format=format)
    [call] = called(store, claim, "a", format=format)
    store.hand_off("t", call, claim.attempt, timeout)
    assert store.proceed(*held(claim)).reason == "waiting"
    return call


def causes(store, task="t"):
    return [(entry.turn_id, entry.waits_for) for entry in store.queue(task)]


def states(store, task="t"):
    return [call.state for call in store.tool_calls(task)]


def told(store, task="t"):
    """The text of each thing that the model gets, but its calls. Every format has the same."""
    stories = [story(valid_context(store, format, task)) for format in FORMATS]
    texts = [[entry[-1] for entry in one if entry[0] != "call"] for one in stories]
    assert all(one == texts[0] for one in texts)
    return texts[0]


def insert(db, event_type, data, attempt=None, task="t"):
    db.execute(
        "INSERT INTO turnlog.trace_events (task_id, event_type, data, attempt)"
        " VALUES (%s, %s, %s, %s)",
        [task, event_type, json.dumps(data), attempt],
    )
