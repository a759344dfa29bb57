"""Dumps, logical replicas and standbys: `verify` is clean, and nothing is projected twice."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg import sql

import turnlog
from tests.support.cluster import OWNER, Cluster, login_for
from tests.support.durable import DATABASE, dsn_of, durable_server, wait_until
from tests.support.every_event import contents, fill
from tests.support.talk import FORMATS, assistant, shown, user
from turnlog import migrate
from turnlog.local import LocalServer

pytestmark = pytest.mark.not_on_citus("starts servers of its own")

AWKWARD = '{"role": "user",  "content": "nul \\u0000, half \\ud83d, tab \\t", "n": 1.0e23}'


def write_everything(dsn, prefix):
    """Three tenants' tasks: one untouched, one redacted and pruned, one erased."""
    with turnlog.Store(dsn) as store:
        attempt = fill(store, f"{prefix}-plain", "text").attempt
        store.append(f"{prefix}-awkward", AWKWARD, event_id="key")
        store.fork(f"{prefix}-plain", f"{prefix}-fork")
        seqs = fill(store.for_tenant("acme"), f"{prefix}-redacted", "text").seqs
        store.redact(f"{prefix}-redacted", seqs["result"])
        store.prune(f"{prefix}-redacted", traces_older_than=0)
        store.rebuild(f"{prefix}-redacted")
        fill(store.for_tenant("globex"), f"{prefix}-erased", "text")
        store.erase(f"{prefix}-erased")
    execute(dsn, "INSERT INTO turnlog.placeholders VALUES ({}, 'Withheld')", prefix)
    return attempt


def execute(dsn, statement, *values):
    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute(sql.SQL(statement).format(*values))


def tables(dsn):
    with psycopg.connect(dsn) as connection:
        return contents(connection)


@pytest.fixture(scope="module")
def server():
    with durable_server(wal_level="logical") as running:
        yield running


@pytest.fixture(scope="module")
def attempt(server):
    """The live claim of the task "first-plain", on a server that holds a bit of everything."""
    return write_everything(dsn_of(server), "first")


@pytest.fixture(scope="module")
def elsewhere():
    """Another cluster, with transaction ids of its own."""
    with durable_server(wal_retrieve_retry_interval="50ms") as running:
        yield Cluster(str(running.socket_directory))


def assert_takes_over(original, cluster, name, attempt):
    """The copy has the same rows, and the rules, keys, claims and grants still hold there."""
    assert tables(cluster.dsn(name, OWNER)) == tables(original)
    with (
        turnlog.Store(original) as source,
        turnlog.Store(cluster.dsn(name, login_for("turnlog_admin"))) as copy,
        turnlog.Store(cluster.dsn(name, login_for("turnlog_ui"))) as ui,
    ):
        assert copy.verify() == []
        for task in source.task_ids():
            for format in FORMATS:
                assert copy.context_json(task, format) == source.context_json(task, format)
        assert copy.append("first-awkward", AWKWARD, event_id="key").seq == 1
        copy.append("first-plain", assistant("From the copy"), attempt=attempt)
        copy.complete("first-plain", "working", attempt)
        assert copy.claim("worker").turn_id == "queued"
        assert shown(ui, "first-plain").count(("assistant", "From the copy")) == 1
        assert shown(ui, "first-redacted") == []
        with pytest.raises(turnlog.PermissionDenied):
            ui.events("first-plain")
        with pytest.raises(turnlog.TaskErased):
            copy.for_tenant("globex").append("first-erased", user("Hi"))
        assert copy.verify() == []


def run(server, program, *arguments):
    return subprocess.run([server.binaries / program, *arguments], capture_output=True, text=True)


def succeed(server, program, *arguments):
    done = run(server, program, *arguments)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("format", ["custom", "plain"])
@pytest.mark.sweep(sample=1)
def test_the_owner_dumps_and_restores_into_another_cluster(
    server, elsewhere, attempt, tmp_path, format
):
    dump = tmp_path / "dump"
    succeed(
        server, "pg_dump", "--schema=turnlog", f"--format={format}", "--file", dump, dsn_of(server)
    )
    with elsewhere.database() as name:
        target = ["--dbname", elsewhere.dsn(name, OWNER)]
        if format == "custom":
            succeed(server, "pg_restore", "--jobs=2", *target, dump)
        else:
            succeed(server, "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", *target, "--file", dump)
        assert migrate.upgrade(elsewhere.dsn(name, OWNER)) is False
        assert_takes_over(dsn_of(server), elsewhere, name, attempt)


def test_a_data_only_restore_is_refused_unless_triggers_are_disabled(
    server, elsewhere, attempt, tmp_path
):
    dump = tmp_path / "dump"
    data = ["--data-only", "--exclude-table=turnlog.alembic_version", "--format=custom"]
    succeed(server, "pg_dump", *data, "--file", dump, dsn_of(server))
    with elsewhere.database(DATABASE) as name:
        restore = ["--data-only", "--single-transaction", "--dbname", elsewhere.dsn(name), dump]
        assert "triggers disabled" in run(server, "pg_restore", *restore).stderr
        succeed(server, "pg_restore", "--disable-triggers", *restore)
        assert_takes_over(dsn_of(server), elsewhere, name, attempt)


def test_a_logical_replica_follows_and_can_take_over(server, elsewhere, attempt):
    source, publisher = dsn_of(server), server.dsn(DATABASE)
    published = sql.SQL(", ").join(
        sql.Identifier("turnlog", table) for table in tables(source) if table != "alembic_version"
    )
    execute(source, "CREATE PUBLICATION turnlog FOR TABLE {}", published)
    with elsewhere.database(DATABASE) as name:
        replica = elsewhere.dsn(name)
        execute(replica, "CREATE SUBSCRIPTION turnlog CONNECTION {} PUBLICATION turnlog", publisher)
        try:
            wait_until(lambda: tables(replica) == tables(source))
            write_everything(source, "streamed")
            wait_until(lambda: tables(replica) == tables(source))
        finally:
            execute(replica, "DROP SUBSCRIPTION turnlog")
        assert_takes_over(source, elsewhere, name, attempt)


@contextmanager
def standby_of(server):
    with tempfile.TemporaryDirectory(prefix="turnlog-") as directory:
        standby = LocalServer(Path(directory), {"fsync": "on"}, server.binaries)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        standby.run("pg_basebackup", *options, "--pgdata", standby.data, "--dbname", server.dsn())
        try:
            standby.start()
            yield standby
        finally:
            standby.stop("immediate")


@pytest.fixture(scope="module")
def standby(server, attempt):
    with standby_of(server) as running:
        yield running


@pytest.fixture
def damage(server, standby):
    """Changes a transcript row behind the log's back, once called, until the test ends."""

    def damage():
        execute(
            dsn_of(server),
            "UPDATE turnlog.transcript SET content = 'x' WHERE task_id = 'first-awkward'",
        )
        wait_until(lambda: tables(dsn_of(standby)) == tables(dsn_of(server)))

    yield damage
    execute(dsn_of(server), "SELECT turnlog.rebuild('first-awkward')")
    wait_until(lambda: tables(dsn_of(standby)) == tables(dsn_of(server)))


def test_a_standby_serves_every_read_and_no_write(server, standby):
    with (
        turnlog.Store(dsn_of(server, "turnlog_admin")) as primary,
        turnlog.Store(dsn_of(standby, "turnlog_admin")) as reader,
    ):
        reads = ["messages", "changes", "context", "load_snapshot", "history", "events"]
        for read in (*reads, "tool_calls", "reasoning", "usage", "queue"):
            assert getattr(reader, read)("first-plain") == getattr(primary, read)("first-plain")
        assert reader.status().pending > 0
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            reader.append("first-plain", user("Hi"))


def test_verify_runs_on_a_standby(standby, damage):
    with turnlog.Store(dsn_of(standby, "turnlog_admin")) as reader:
        assert reader.verify() == []
        damage()
        assert [(d.task_id, d.columns) for d in reader.verify()] == [("first-awkward", ["content"])]


def test_the_verify_command_runs_on_a_standby(standby, damage):
    main = "from turnlog._tools.cli import main; main()"
    command = [sys.executable, "-c", main, "verify", "--dsn", dsn_of(standby, "turnlog_admin")]
    sound = subprocess.run(command, capture_output=True, text=True)
    assert sound.returncode == 0, sound.stderr
    damage()
    damaged = subprocess.run(command, capture_output=True, text=True)
    assert damaged.returncode == 1
    assert "first-awkward" in damaged.stdout
