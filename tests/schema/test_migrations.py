"""Installing, upgrading and removing the schema, as an owner who is no superuser."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support.cluster import OWNER, ROLES, running_cluster
from tests.support.command import invoke
from tests.support.dumps import schema_dump
from tests.support.needs import CHECKOUT
from tests.upgrade.old import COMMITS, old_database
from tests.upgrade.project import copy_project, release
from turnlog import migrate
from turnlog._schema.bundle import REVISION
from turnlog._schema.sources import statements
from turnlog.errors import SchemaError, Unavailable

APPEND = """INSERT INTO turnlog.trace_events (task_id, event_type, data)
            VALUES ('t', 'message', '{"role": "user", "content": "Hi"}')"""
AWKWARD_TEXT = '100% %s %(x)s %% :name {"a":1} ::int \\n \\: \té 🙂'
BOOT = "import sys; from turnlog import migrate; print(migrate.upgrade(sys.argv[1]))"


def execute(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def has_schema(dsn):
    return bool(execute(dsn, "SELECT 1 FROM pg_namespace WHERE nspname = 'turnlog'"))


def run(*command, cwd=CHECKOUT, stdin=None, **environment):
    env = os.environ | environment
    return subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True)


def alembic(*arguments, **options):
    return run(sys.executable, "-m", "alembic", *arguments, **options)


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def psql(pg_bin, dsn, script):
    return run(pg_bin / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn, stdin=script)


def boot_together(dsns):
    with ThreadPoolExecutor(len(dsns)) as pool:
        replicas = pool.map(lambda dsn: run(sys.executable, "-c", BOOT, dsn), dsns)
        return sorted(succeeded(replica).strip() for replica in replicas)


@pytest.fixture
def new_cluster(pg_bin):
    """A cluster that has none of turnlog's roles."""
    with running_cluster(pg_bin) as running:
        yield running


@pytest.fixture(params=["online", "psql"])
def install(request, pg_bin):
    if request.param == "online":
        return migrate.upgrade
    return lambda dsn: succeeded(psql(pg_bin, dsn, migrate.script()))


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A copy of the project's schema with one more file to edit, and an unreleased revision."""
    copy_project(tmp_path, monkeypatch)
    with (tmp_path / "sql/manifest.txt").open("a") as manifest:
        manifest.write("# A comment\n\nsay.sql\n")
    (tmp_path / "sql/not_listed.sql").write_text("SELECT 1 / 0;")
    write_say(tmp_path, "first")
    return tmp_path


def write_say(tree, text):
    sql = f"CREATE FUNCTION turnlog.say() RETURNS text LANGUAGE sql AS $$ SELECT '{text}' $$;\n"
    (tree / "sql/say.sql").write_text(sql, encoding="utf-8")


def test_upgrade_says_whether_it_changed_anything(empty_dsn):
    assert migrate.current(empty_dsn) is None
    assert migrate.upgrade(empty_dsn) is True
    assert migrate.upgrade(empty_dsn) is False
    assert execute(empty_dsn, "TABLE turnlog.alembic_version") == [(migrate.head(),)]


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
def test_the_printed_script_builds_the_same_schema(pg_bin, dsn, empty_dsn):
    succeeded(psql(pg_bin, empty_dsn, migrate.script()))
    assert schema_dump(pg_bin, empty_dsn) == schema_dump(pg_bin, dsn)
    assert migrate.current(empty_dsn) == migrate.head()


def test_the_printed_script_changes_nothing_the_second_time(pg_bin, dsn):
    before = schema_dump(pg_bin, dsn)
    assert "already exists" in psql(pg_bin, dsn, migrate.script()).stderr
    assert schema_dump(pg_bin, dsn) == before


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
@pytest.mark.parametrize("start", COMMITS)
def test_an_upgrade_builds_what_a_fresh_install_does(cluster, pg_bin, dsn, start):
    with old_database(cluster, start) as name:
        migrate.upgrade(cluster.dsn(name, OWNER))
        assert schema_dump(pg_bin, cluster.dsn(name)) == schema_dump(pg_bin, dsn)


def test_a_fresh_install_runs_no_revision():
    script = migrate.script()
    assert script.count("CREATE FUNCTION turnlog.append(") == 1
    assert "-- migrations/" not in script


@pytest.mark.parametrize("start", [None, "0002"])
def test_the_table_changes_are_printed_apart_and_cannot_be_applied(pg_bin, empty_dsn, start):
    printed = invoke("migrate", "--sql", "--tables", *(["--from", start] if start else [])).stdout
    assert "CREATE TABLE turnlog.usage_reports" in printed
    assert ("CREATE TABLE turnlog.trace_events" in printed) == (start is None)
    assert "CREATE FUNCTION" not in printed
    assert "read-only transaction" in psql(pg_bin, empty_dsn, printed).stderr


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
def test_plain_alembic_builds_the_same_schema(pg_bin, dsn, empty_dsn):
    assert succeeded(alembic("current", TURNLOG_DSN=empty_dsn)) == ""
    assert not has_schema(empty_dsn)
    succeeded(alembic("upgrade", "head", TURNLOG_DSN=empty_dsn))
    assert schema_dump(pg_bin, empty_dsn) == schema_dump(pg_bin, dsn)
    from_ini = alembic("current", cwd=CHECKOUT / "migrations", TURNLOG_DSN=empty_dsn)
    assert migrate.head() in succeeded(from_ini)


def test_plain_alembic_asks_for_a_dsn():
    done = alembic("upgrade", "head")
    assert done.returncode != 0
    assert "set TURNLOG_DSN" in done.stderr + done.stdout


def test_percents_colons_backslashes_and_tabs_arrive_as_written(tree, install, empty_dsn):
    write_say(tree, AWKWARD_TEXT)
    install(empty_dsn)
    assert execute(empty_dsn, "SELECT turnlog.say()") == [(AWKWARD_TEXT,)]


@pytest.mark.parametrize("scheme", ["postgresql", "postgres"])
def test_a_url_works_as_a_dsn(empty_dsn, scheme):
    parts = {name: quote(value, safe="") for name, value in conninfo_to_dict(empty_dsn).items()}
    migrate.upgrade("{}://{user}@{host}:{port}/{dbname}".format(scheme, **parts))
    assert migrate.current(empty_dsn) == migrate.head()


@pytest.mark.not_on_citus("starts servers of its own")
def test_an_owner_with_createrole_gets_roles_that_cannot_log_in(new_cluster, install):
    with new_cluster.database() as name:
        install(new_cluster.dsn(name, OWNER))
    made = "SELECT rolname, rolcanlogin FROM pg_roles WHERE rolname LIKE 'turnlog%'"
    assert dict(execute(new_cluster.dsn(), made)) == dict.fromkeys(ROLES, False)


@pytest.mark.not_on_citus("starts servers of its own")
def test_an_owner_without_createrole_uses_roles_made_beforehand(new_cluster, install, pg_bin, dsn):
    new_cluster.execute("ALTER ROLE {} NOCREATEROLE", OWNER)
    for role in ROLES:
        new_cluster.execute("CREATE ROLE {}", role)
    with new_cluster.database() as name:
        install(new_cluster.dsn(name, OWNER))
        assert schema_dump(pg_bin, new_cluster.dsn(name)) == schema_dump(pg_bin, dsn)


@pytest.mark.not_on_citus("starts servers of its own")
def test_an_owner_who_cannot_make_the_roles_is_told_and_nothing_is_left(new_cluster):
    new_cluster.execute("ALTER ROLE {} NOCREATEROLE", OWNER)
    with new_cluster.database() as name:
        with pytest.raises(SchemaError, match="role"):
            migrate.upgrade(new_cluster.dsn(name, OWNER))
        assert not has_schema(new_cluster.dsn(name))


def test_a_schema_made_beforehand_needs_no_right_to_create_one(cluster, install):
    with cluster.database(owner=cluster.user) as name:
        execute(cluster.dsn(name), f"CREATE SCHEMA turnlog AUTHORIZATION {OWNER}")
        install(cluster.dsn(name, OWNER))
        assert migrate.current(cluster.dsn(name, OWNER)) == migrate.head()


@pytest.mark.not_on_citus("starts servers of its own")
def test_a_database_that_is_not_utf8_is_refused(new_cluster):
    new_cluster.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")
    with pytest.raises(SchemaError, match="UTF8"):
        migrate.upgrade(new_cluster.dsn("latin"))


def test_the_applications_own_history_and_log_are_left_alone(pg_bin, empty_dsn):
    execute(
        empty_dsn,
        """CREATE TABLE alembic_version AS SELECT 'host_head' AS version_num;
           CREATE TABLE trace_events AS SELECT 7 AS id""",
    )
    before = schema_dump(pg_bin, empty_dsn)
    migrate.upgrade(empty_dsn)
    execute(empty_dsn, APPEND)
    migrate.downgrade(empty_dsn, drop_conversations=True)
    assert schema_dump(pg_bin, empty_dsn) == before
    assert execute(empty_dsn, "SELECT * FROM alembic_version, trace_events") == [("host_head", 7)]


@pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
def test_one_of_the_replicas_that_boot_together_migrates(empty_dsn, isolation):
    dsn = make_conninfo(empty_dsn, options=f"-c default_transaction_isolation={isolation}")
    with psycopg.connect(empty_dsn) as long_transaction:
        long_transaction.execute("CREATE TABLE report AS SELECT 1")
        assert boot_together([dsn] * 4) == ["False", "False", "False", "True"]


@pytest.mark.not_on_citus("starts servers of its own")
def test_two_databases_of_a_new_cluster_can_migrate_together(new_cluster):
    with new_cluster.database() as one, new_cluster.database() as other:
        dsns = [new_cluster.dsn(name, OWNER) for name in (one, other)]
        assert boot_together(dsns) == ["True", "True"]


def test_threads_can_migrate_together(empty_dsn):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(migrate.upgrade, [empty_dsn] * 4)) == 1


def test_a_current_database_gets_no_ddl_and_no_wait(dsn):
    read_only = make_conninfo(dsn, options="-c default_transaction_read_only=on")
    with psycopg.connect(dsn) as long_transaction:
        long_transaction.execute("LOCK TABLE turnlog.trace_events")
        assert migrate.upgrade(read_only) is False


def test_a_migration_behind_a_long_transaction_gives_up_and_can_be_run_again(empty_dsn):
    with psycopg.connect(empty_dsn) as long_transaction:
        long_transaction.execute("CREATE SCHEMA turnlog")
        with pytest.raises(SchemaError, match="gave up waiting for a lock"):
            migrate.upgrade(empty_dsn, lock_timeout=0.05)
        long_transaction.rollback()
    assert migrate.upgrade(empty_dsn) is True


def test_a_newer_database_is_named_and_left_alone(db, dsn):
    db.execute("UPDATE turnlog.alembic_version SET version_num = '9999'")
    with pytest.raises(SchemaError, match=r"revision 9999.*upgrade the package"):
        migrate.upgrade(dsn)


def test_an_absent_server_is_named(tmp_path):
    with pytest.raises(Unavailable, match="cannot reach the database"):
        migrate.upgrade(make_conninfo(host=str(tmp_path)))


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
def test_downgrade_removes_an_unused_schema_and_upgrade_restores_it(pg_bin, dsn):
    before = schema_dump(pg_bin, dsn)
    migrate.downgrade(dsn)
    assert not has_schema(dsn)
    migrate.downgrade(dsn)
    assert not has_schema(dsn)
    migrate.upgrade(dsn)
    assert schema_dump(pg_bin, dsn) == before


@pytest.mark.tampers
def test_downgrade_keeps_conversations_unless_told_to_drop_them(pg_bin, db, dsn):
    db.execute(APPEND)
    with pytest.raises(SchemaError, match="drop_conversations"):
        migrate.downgrade(dsn)
    refused = alembic("-x", "drop_conversations=no", "downgrade", "base", TURNLOG_DSN=dsn)
    assert "would delete every conversation" in refused.stderr + refused.stdout
    printed = succeeded(alembic("downgrade", "head:base", "--sql"))
    assert "would delete every conversation" in psql(pg_bin, dsn, printed).stderr
    assert db.execute("SELECT count(*) FROM turnlog.trace_events").fetchone() == (1,)

    succeeded(alembic("-x", "drop_conversations=yes", "downgrade", "base", TURNLOG_DSN=dsn))
    assert not has_schema(dsn)


def test_downgrade_sees_the_conversations_of_every_tenant(db, dsn):
    db.execute("SET turnlog.tenant = 'acme'")
    db.execute(APPEND)
    with pytest.raises(SchemaError, match="drop_conversations"):
        migrate.downgrade(dsn)


@pytest.mark.tampers
def test_the_printed_downgrade_removes_an_unused_schema(pg_bin, dsn):
    succeeded(psql(pg_bin, dsn, succeeded(alembic("downgrade", "head:base", "--sql"))))
    assert not has_schema(dsn)


@pytest.mark.parametrize(
    "dependent",
    [
        "CREATE VIEW mine AS SELECT task_id FROM turnlog.trace_events",
        "CREATE TABLE mine (event turnlog.trace_events)",
        "CREATE TABLE mine (task_id text, seq int, FOREIGN KEY (task_id, seq)"
        " REFERENCES turnlog.trace_events (task_id, seq))",
    ],
)
def test_downgrade_never_takes_the_applications_objects_with_it(db, dsn, dependent):
    db.execute(dependent)
    with pytest.raises(SchemaError, match=r"depend on it.*mine"):
        migrate.downgrade(dsn, drop_conversations=True)
    assert has_schema(dsn)


def test_the_client_needs_the_newest_revision():
    assert migrate.head() == REVISION


@pytest.mark.parametrize("changed", ["sql/say.sql", "migrations/versions/{head}.sql"])
def test_a_released_revision_refuses_to_run_changed_sql(tree, changed):
    succeeded(release(tree, "pin"))
    assert "CREATE TABLE turnlog.usage_reports" in migrate.script("0002")
    (tree / changed.format(head=migrate.head())).write_text("SELECT 1;")
    with pytest.raises(SchemaError, match="is released, but its SQL has changed"):
        migrate.script()
    assert "has changed" in release(tree, "pin").stderr


def test_no_revision_is_cut_after_one_that_is_unreleased(tree):
    head = migrate.head()
    assert f"{head} is not released" in release(tree, "next", "Too soon").stderr
    assert migrate.head() == head


def test_the_next_revision_lays_down_changed_code_with_nothing_written_by_hand(
    tree, cluster, empty_dsn
):
    migrate.upgrade(empty_dsn)
    head = migrate.head()
    succeeded(release(tree, "pin"))
    write_say(tree, "second")
    succeeded(release(tree, "next", "Say something else"))

    assert migrate.script("0002").count("CREATE FUNCTION turnlog.append(") == 1
    with old_database(cluster, "0002") as name:
        for dsn in (empty_dsn, cluster.dsn(name, OWNER)):
            assert migrate.upgrade(dsn) is True
            assert execute(dsn, "SELECT turnlog.say()") == [("second",)]
            assert execute(dsn, "SELECT * FROM turnlog.verify()") == []
            assert int(migrate.current(dsn)) == int(head) + 1
    short = alembic("upgrade", f"0002:{head}", "--sql", cwd=tree / "migrations")
    assert 'upgrade to "head"' in short.stderr + short.stdout


def test_a_script_is_cut_only_between_statements():
    script = [
        "SELECT ';', E'\\';', \"a;\" -- it's; no end\n;",
        " DO $a$ BEGIN PERFORM $$;$$; END $a$ /* ; */;",
        " CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN $1 END; END;",
        " SELECT 1",
    ]
    assert list(statements("".join(script))) == script
