"""Ordinary messages are translated from what admission noted, and any other still crosses."""

import json

import pytest

from tests.support.checks import assert_story, every_format
from tests.support.talk import assistant, blocks, calls, response, result, user

GISTS = "SELECT gist FROM turnlog.trace_events WHERE plain IS NULL AND role IS NOT NULL"
# Whatever renders a step reads its messages first.
FORBID_RENDERING = """
    CREATE OR REPLACE FUNCTION turnlog._stored_parts(f turnlog.frame, e turnlog.step_event)
    RETURNS turnlog.part[] LANGUAGE plpgsql STABLE AS 'BEGIN RAISE ''rendered''; END'
"""


def exchange(format, outputs):
    ids = [f"c{n}" for n in range(len(outputs))]
    results = [result(format, id, output) for id, output in zip(ids, outputs, strict=True)]
    if results[0].get("role") == "user":
        results = [user([blocks(one)[0] for one in results], format)]
    told = [("call", id) for id in ids] + [
        ("result", *pair) for pair in zip(ids, outputs, strict=True)
    ]
    return [*calls(format, *ids, text="Looking."), *results], [("assistant", "Looking."), *told]


@every_format
@pytest.mark.not_on_citus("replaces a function")
@pytest.mark.parametrize("escaped", [False, True], ids=["as UTF-8", "escaped"])
def test_an_ordinary_conversation_is_translated_without_reading_a_message(
    store, db, format, escaped
):
    made, told = exchange(format, ["café", '{"a": "\\"b\\""}'])
    store.append("t", json.dumps([user("où?", format), *made], ensure_ascii=escaped), format)
    store.delta("t", "Ici")
    store.append("t", [response(format, "Ici."), user("Merci.", format)], format)
    db.execute(FORBID_RENDERING)
    assert_story(store, [("user", "où?"), *told, ("assistant", "Ici."), ("user", "Merci.")])


@every_format
@pytest.mark.parametrize(
    "outputs",
    [["x" * 100 + "a", "x" * 100 + "b", "x" * 100], ["same"] * 3, [str(n) for n in range(120)]],
    ids=["alike", "equal", "many"],
)
def test_each_result_of_a_message_keeps_its_own_output(store, format, outputs):
    made, told = exchange(format, outputs)
    store.append("t", [user("q"), *made], format)
    assert_story(store, [("user", "q"), *told])


def test_an_output_that_begins_like_something_before_it_is_not_taken_for_that(store):
    output = "y" * 100
    answer = {"role": "tool", "name": output + "!", "tool_call_id": "a", "content": output}
    store.append("t", [user("q"), *calls("openai_chat", "a"), answer])
    assert_story(store, [("user", "q"), ("call", "a"), ("result", "a", output)])


def test_rebuild_renews_gists_and_verify_notices_a_wrong_one(admin, db):
    made, told = exchange("gemini", ["found"])
    admin.append("t", [user("q", "gemini"), *made, assistant("a", "gemini")], "gemini")
    before = db.execute(GISTS).fetchall()
    db.execute("UPDATE turnlog.trace_events SET gist = NULL")
    db.execute("UPDATE turnlog.calls SET output = '[1,5)'")
    assert len(admin.verify("t")) == 5
    admin.rebuild("t")
    assert sorted(db.execute(GISTS).fetchall()) == sorted(before)
    assert_story(admin, [("user", "q"), *told, ("assistant", "a")])


@pytest.mark.fresh_database
@pytest.mark.not_on_citus("looks at one node's files")
def test_a_result_of_a_few_kilobytes_leaves_nothing_outside_its_row(store, db):
    task, key = "task-" + "0" * 36, "key-" + "0" * 36
    output = "".join(str(n * n * 7919) for n in range(400))
    store.append(task, [user("q"), *calls("openai_chat", "a")], turn_id=key)
    store.append(task, result("openai_chat", "a", output), event_id=key, meta={"note": key})
    toasted = "SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE oid = %s::regclass"
    assert db.execute(toasted, ["turnlog.trace_events"]).fetchall() == [(0,)]
