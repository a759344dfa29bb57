"""An upgrade beside other processes: killed, joined by a replica, and finishing its later work."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import turnlog
from tests.support.checks import wait_until_blocked_by
from tests.support.finishes import stopped
from tests.support.talk import user
from tests.upgrade.old import connect, notes, old_database
from tests.upgrade.project import copy_project
from turnlog import migrate
from turnlog._schema import later

LAST_TASK = "versions"
LOCK_LAST_TASK = f"SELECT FROM turnlog.task_heads WHERE task_id = '{LAST_TASK}' FOR UPDATE"
PROGRAM = """import pathlib, runpy, sys, turnlog.migrate
turnlog.migrate.ROOT = pathlib.Path(sys.argv.pop(1))
runpy.run_module("turnlog", run_name="__main__")"""


@pytest.fixture
def dbname(cluster):
    with old_database(cluster, "0002") as name:
        yield name


@contextmanager
def command(dsn):
    arguments = [migrate.ROOT, "migrate", "--dsn", dsn, "--lock-timeout", "60"]
    with subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def holder(dsn, tmp_path, monkeypatch):
    """Holds up an upgrade that has taken its locks, for as long as this connection is open."""
    copy_project(tmp_path, monkeypatch)
    pause = tmp_path / f"migrations/versions/{migrate.head()}/zz.sql"
    pause.write_text("SELECT pg_advisory_xact_lock(7);")
    with connect(dsn) as connection:
        connection.execute("SELECT pg_advisory_lock(7)")
        yield connection


@pytest.fixture
def unfinished(dsn, monkeypatch):
    """The schema is upgraded, and none of its tasks is."""
    with monkeypatch.context() as patch:
        patch.setattr(later, "finish", lambda *_: None)
        migrate.upgrade(dsn)


def left(db):
    return [task for (task,) in db.execute("SELECT task_id FROM turnlog.verify()")]


@pytest.mark.tampers
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_upgrade_lets_go_of_its_locks_in_the_middle_of_a_statement(
    db, dsn, holder, number
):
    with command(dsn) as process:
        wait_until_blocked_by(db, holder)
        process.send_signal(number)
        db.execute("SET statement_timeout = '10s'")
        db.execute("SELECT turnlog.append_event('long', 'trace.note')")
    assert migrate.current(dsn) == "0002"


@pytest.mark.slow
@pytest.mark.sweep
def test_a_replica_that_boots_during_an_upgrade_queues_behind_it(db, dsn, holder):
    with command(dsn) as first, ThreadPoolExecutor() as pool:
        wait_until_blocked_by(db, holder)
        second = pool.submit(migrate.upgrade, dsn)
        time.sleep(2 * migrate.LOCK_TIMEOUT_SECONDS + 1)
        holder.close()
        assert second.result() is False
        assert first.wait() == 0


@pytest.mark.usefixtures("unfinished")
def test_later_work_holds_up_no_replica_and_no_writer_and_resumes_after_a_kill(db, dsn, caplog):
    (usage,) = notes("0002", "all_usage")
    with connect(dsn) as writer, writer.transaction(), command(dsn) as process:
        writer.execute(LOCK_LAST_TASK)
        while left(db) != [LAST_TASK]:
            assert process.poll() is None
            time.sleep(0.2)
        assert migrate.upgrade(dsn) is False
        assert "keeps a task locked" not in caplog.text  # as it would be, had the replica waited
        turnlog.Store(db).append("agent-child", user("Meanwhile"))
        assert len(db.execute(usage["query"]).fetchall()) == len(usage["rows"])
        process.kill()
        process.wait()
        db.execute("SELECT pg_advisory_xact_lock(hashtext('turnlog.finish_upgrade'))")
        assert left(db) == [LAST_TASK]
    assert migrate.upgrade(dsn) is False
    assert left(db) == []


@pytest.mark.usefixtures("unfinished")
def test_a_task_that_stays_locked_is_left_for_the_next_run(db, dsn, monkeypatch, caplog):
    monkeypatch.setattr(later, "PATIENCE_SECONDS", 1)
    with connect(dsn) as writer, writer.transaction():
        writer.execute(LOCK_LAST_TASK)
        migrate.upgrade(dsn)
    assert "keeps a task locked" in caplog.text
    assert left(db) == [LAST_TASK]
    migrate.upgrade(dsn)


@pytest.mark.usefixtures("unfinished")
def test_the_first_step_of_later_work_voids_every_open_call_of_a_cut_off_reply(db, dsn):
    store = turnlog.Store(db)
    db.execute("SELECT turnlog.finish_upgrade(1)")
    for task in ("cut-openai_chat", "cut-openai_responses", "cut-anthropic"):
        assert store.open_calls(task) == []
        with pytest.raises(turnlog.WrongState, match="cut short"):
            store.hand_off(task, store.tool_calls(task)[0].call)
    assert store.open_calls("calls-anthropic") != []
    assert LAST_TASK in left(db)
    migrate.upgrade(dsn)


@pytest.mark.usefixtures("unfinished", "template")
def test_later_work_is_left_by_a_service_and_reported_by_the_owner(db, dsn, dsn_as):
    reported = []

    @contextmanager
    def progress(total):
        yield lambda done, words: reported.append((done, total))

    tasks = len(left(db))
    assert migrate.upgrade(dsn_as("turnlog_service")) is False
    migrate.upgrade(dsn, progress=progress)
    assert reported == [(done, tasks) for done in range(1, tasks)] != []


@pytest.mark.not_on_citus("adds a foreign key from a local table")
def test_later_work_keeps_what_a_dba_has_hung_on_the_transcript(db, dsn):
    db.execute("""
        ALTER TABLE turnlog.transcript ADD label text;
        UPDATE turnlog.transcript SET label = 'mine';
        CREATE TABLE bookmarks AS SELECT task_id, position FROM turnlog.transcript;
        ALTER TABLE bookmarks ADD FOREIGN KEY (task_id, position)
            REFERENCES turnlog.transcript ON DELETE CASCADE""")
    counts = "SELECT count(label), (SELECT count(*) FROM bookmarks) FROM turnlog.transcript"
    before = db.execute(counts).fetchone()
    migrate.upgrade(dsn)
    assert db.execute(counts).fetchone() == before
    assert db.execute("SELECT count(finish) > 0 FROM turnlog.transcript").fetchone() == (True,)


def test_a_turn_that_awaited_approval_of_a_cut_off_call_goes_on(db, dsn):
    reply = json.dumps(stopped("anthropic", "max_tokens", call="a"))
    db.execute("SELECT turnlog.submit('cut', %s, 'q')", [json.dumps(user("Refund"))])
    db.execute("SELECT turnlog.claim('worker', task_id => 'cut')")
    db.execute("SELECT turnlog.append('cut', %s, 'anthropic', attempt => 2)", [reply])
    calls = "ARRAY(SELECT call FROM turnlog.open_calls('cut'))"
    db.execute(f"SELECT turnlog.request_approval('cut', 'q', 2, {calls})")
    migrate.upgrade(dsn)
    assert turnlog.Store(db).claim("worker", task_id="cut").turn_id == "q"
