"""Adoption of a database that xagent's own code wrote, against the results stated for it."""

import json

import pytest

import turnlog
from tests.support.command import invoke
from tests.support.talk import FORMATS
from tests.support.wire import assert_valid
from tests.support.xagent import CLAIMABLE, event_count, sent, shown

pytestmark = pytest.mark.fresh_database

TABLES = ("trace_events", "task_chat_messages", "task_execution_events")


@pytest.fixture
def expected(shared, db):
    db.execute((shared / "legacy/xagent.sql").read_text())
    return json.loads((shared / "legacy/expected.json").read_text())


@pytest.fixture
def adopt(dsn, expected):
    return lambda *options: invoke("--dsn", dsn, "adopt", "xagent", *options)


def assert_as_stated(store, db, expected):
    for task in expected["tasks"]:
        task_id = str(task["task_id"])
        # The transcript has U+FFFD for a control character. The log keeps the original.
        visible = [f"{role[0]}:{text}".replace("\x1b", "\ufffd") for role, text in task["visible"]]
        assert shown(store, task_id) == visible
        states = [call.state for call in store.tool_calls(task_id)]
        detail = task["tool_detail"]
        assert states.count("answered") == detail["ok"]
        assert states.count("error") == detail["failed"] + detail["interrupted"]
        assert states.count("open") == detail.get("starts_without_end", 0)
        assert len(states) - states.count("open") == task["completed_tool_exchanges"]
        for format in FORMATS:
            context = store.context(task_id, format)
            assert "INTERNAL-DETAIL" not in json.dumps({**context})
            assert_valid(
                format, context, strict=format.startswith("openai")
            )  # it may end in a reply
    assert db.execute("SELECT * FROM turnlog.verify()").fetchall() == []
    assert db.execute(CLAIMABLE).fetchall() == []


def test_each_task_is_as_stated_twice_over(adopt, store, db, expected):
    adopt()
    assert_as_stated(store, db, expected)
    before = event_count(db)
    assert "14 unchanged. 0 events added" in adopt().stdout
    assert event_count(db) == before
    assert store.claim("worker", 30) is None


def test_adopting_while_the_rows_arrive_ends_the_same(adopt, store, db, expected):
    times = dict(zip(TABLES, ("timestamp", "created_at", "occurred_at"), strict=True))
    for table in TABLES:
        db.execute(f"CREATE TABLE all_{table} AS TABLE {table}; TRUNCATE {table}")
    for second in (53.5, 53.7, 53.95, 54.2, 54.45, 60):
        for table, column in times.items():
            db.execute(
                f"""INSERT INTO {table} SELECT * FROM all_{table}
                    WHERE extract(second FROM "{column}") < {second} ON CONFLICT DO NOTHING"""
            )
        adopt()
    assert_as_stated(store, db, expected)


def test_every_source_row_has_one_exact_copy(adopt, db, expected):
    adopt()
    for table in TABLES:
        events = "SELECT task_id, data::text FROM turnlog.trace_events WHERE event_type = %s"
        tasks, data = zip(*db.execute(events, [f"trace.xagent.{table}"]), strict=True)
        copies = db.execute(
            f"""SELECT count(*) FROM {table} s
                JOIN unnest(%s::text[], %s::text[]) AS e (task_id, data)
                ON e.task_id = s.task_id::text
                AND to_jsonb(json_populate_record(s, e.data::json)) = to_jsonb(s)""",
            [list(tasks), list(data)],
        )
        assert copies.fetchone() == (expected["row_counts"][table],)


def test_old_turn_ids_answer_retries(adopt, store, db):
    adopt()
    before = event_count(db)
    rows = db.execute(
        """SELECT task_id::text, turn_id, content, attachments FROM task_chat_messages
           WHERE role = 'user' AND turn_id IS NOT NULL"""
    ).fetchall()
    for task, turn_id, text, files in rows:
        meta = {"attachments": files} if files else None
        message = {"role": "user", "content": text}
        assert store.submit(task, message, turn_id, meta=meta).turn_id == turn_id
    with pytest.raises(turnlog.KeyConflict):
        store.submit(task, {"role": "user", "content": "something else"}, turn_id)
    assert event_count(db) == before


def test_failures_summaries_and_deliveries_carry_over(adopt, store):
    adopt()
    assert "u:Previous execution failed: step=step_2; reason=step_failed" in sent(store, "3")
    summary, *rest = sent(store, "8")
    assert "Plot is 6x4 m, south facing, three beds." in summary
    assert rest == ["u:What goes in bed one?", "a:Tomatoes.", "u:And bed two?", "a:Beans."]
    deliveries = [line.delivery_status for line in store.messages("6") if line.role == "user"]
    assert deliveries == ["completed", "failed", "outcome_unknown", "outcome_unknown", "waiting"]
    assert sent(store, "6") == shown(store, "6")
    assert sent(store, "14")[1] == "call:wind,tide"


def test_a_version_2_task_survives_the_loss_of_its_traces(adopt, store, db, expected):
    db.execute("DELETE FROM trace_events WHERE task_id = 14")
    adopt()
    assert_as_stated(store, db, expected)


def test_the_dry_run_finds_the_stated_drift(adopt, db):
    lines = adopt("--dry-run", "--details", "-").stdout.splitlines()
    drift = {task["task_id"]: set(task["drift"]) for task in map(json.loads, lines[:14])}
    assert drift == {
        **{clean: set() for clean in (1, 4, 8, 14)},
        2: {"tool_id_reused"},
        3: {"tool_id_reused"},
        5: {"text_differs"},
        6: {"chat_only", "unsettled"},
        7: {"repeated_text"},
        9: {"trace_only"},
        10: {"chat_only", "tool_without_end", "unsettled"},
        11: {"no_turn_id", "gated", "repeated_text", "chat_only"},
        12: {"duplicate_trace"},
        13: {"text_differs", "clocks_differ"},
    }
    assert event_count(db) == 0
