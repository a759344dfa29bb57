"""verify finds any tampering with a projection, and rebuild mends it."""

import psycopg
import pytest
from psycopg import sql

from tests.support.checks import (
    chat,
    held,
    lapse,
)
from tests.support.talk import FORMATS, assistant, calls, result, user
from turnlog import Store

ROW = "task_id = 't' AND seq = 2"
PROJECTIONS = """
SELECT c.relname FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'r'
  AND a.attname = 'task_id' AND c.relname <> 'trace_events'"""
TAMPERINGS = {
    "text": (f"UPDATE transcript SET content = 'x' WHERE {ROW}", "differs", ["content"]),
    "status": (f"UPDATE transcript SET status = 'retracted' WHERE {ROW}", "differs", ["status"]),
    "attachments": (
        f"UPDATE transcript SET attachments = '[]', message_type = 'x' WHERE {ROW}",
        "differs",
        ["attachments", "message_type"],
    ),
    "claim": (
        "UPDATE transcript SET delivery_status = 'pending' WHERE delivery_status = 'claimed'",
        "differs",
        ["delivery_status"],
    ),
    "lease": (
        "UPDATE turns SET due_at = '2100-01-01' WHERE delivery_status = 'claimed'",
        "differs",
        ["due_at"],
    ),
    "lost row": (f"DELETE FROM transcript WHERE {ROW}", "missing", []),
    "forged row": (
        "INSERT INTO transcript SELECT task_id, position + 99, seq, turn_id, tenant, kind,"
        f" role, status, created_at FROM transcript WHERE {ROW}",
        "unexpected",
        [],
    ),
    "title": ("UPDATE task_heads SET title = 'x' WHERE task_id = 't'", "differs", ["title"]),
    "queue": ("UPDATE task_heads SET ready_at = NULL WHERE task_id = 't'", "differs", ["ready_at"]),
    "summary": (
        "UPDATE task_heads SET summaries = NULL WHERE task_id = 't'",
        "differs",
        ["summaries"],
    ),
    "lost task": ("DELETE FROM task_heads WHERE task_id = 't'", "missing", []),
    "call state": ("UPDATE calls SET result_seq = NULL", "differs", ["result_seq"]),
    "lost call": ("DELETE FROM calls", "missing", []),
}


@pytest.fixture
def eventful(store):
    """A task with a little of everything, beside a plain one. Returns its live claim."""
    chat(store, 1, task_id="other")
    chat(store, 1, 2, 3)
    store.rewind("t", "3")
    store.append(
        "t", [user("q"), *calls("anthropic", "a"), result("anthropic", "a", "r")], "anthropic"
    )
    store.delta("t", "Hel")
    store.fail("t", step="s", reason="r")
    store.retract("t", 4)
    store.compact("t", "So far.", "1")
    store.describe("t", title="Title")
    for question in ("q5", "q6"):
        store.submit("t", user(question))
    lapse(store, store.claim("w"))
    return store.claim("w")


def everything(store):
    views = [read("t") for read in (store.messages, store.tool_calls, store.queue, store.events)]
    return [*views, store.tasks(), [store.context_json("t", format) for format in FORMATS]]


@pytest.mark.parametrize(("statement", "problem", "columns"), TAMPERINGS.values(), ids=TAMPERINGS)
def test_verify_finds_tampering_and_rebuild_mends_it(
    db, admin, eventful, statement, problem, columns
):
    before = everything(admin)
    db.execute("SET search_path = turnlog")
    assert db.execute(statement).rowcount == 1
    [found] = admin.verify("t")
    assert (found.task_id, found.problem, found.columns) == ("t", problem, columns)
    assert found.projection in statement
    assert (admin.verify(), admin.verify("other")) == ([found], [])
    admin.rebuild("t")
    assert admin.verify() == []
    assert everything(admin) == before


def test_the_log_alone_gives_back_every_row_and_the_live_claim(db, admin, eventful):
    before = everything(admin)
    for (table,) in db.execute(PROJECTIONS).fetchall():
        db.execute(sql.SQL("DELETE FROM turnlog.{}").format(sql.Identifier(table)))
    assert {(found.task_id, found.problem) for found in admin.verify()} == {
        ("t", "missing"),
        ("other", "missing"),
    }
    for task in admin.task_ids():
        admin.rebuild(task)
    assert everything(admin) == before
    admin.complete(*held(eventful))
    assert admin.claim("w").claims == 1


def test_verify_is_read_only_and_neither_blocks_a_writer_nor_waits_for_one(dsn, db, eventful):
    db.execute("SET lock_timeout = '10s'")
    with psycopg.connect(dsn) as other:
        other.read_only = True
        assert Store(other).verify() == []
        Store(db).append("t", assistant("a"), attempt=eventful.attempt)
        other.commit()
        other.read_only = False
        Store(other).complete(*held(eventful))
        assert Store(db).verify() == []
