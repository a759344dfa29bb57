"""The upgrade keeps what an application or a DBA has built on the schema, or changes nothing."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psycopg
import pytest

import turnlog
from tests.support.checks import wait_until_blocked_by
from tests.support.cluster import CITUS_DSN, OWNER
from tests.support.dumps import schema_dump
from tests.support.every_event import contents
from tests.support.talk import user
from tests.upgrade.old import COMMITS, connect, old_database, upgrade_by_script
from tests.upgrade.project import copy_project
from turnlog import migrate

VIEWS = ("messages", "tasks", "tool_calls", "reasoning", "usage", "queue", "status")


from_each_release = pytest.mark.parametrize("start", COMMITS)


@pytest.fixture
def start():
    return "0002"


@pytest.fixture
def dbname(cluster, start):
    """So `db` and the DSNs are of a database at revision `start`."""
    with old_database(cluster, start) as name:
        yield name


@pytest.fixture
def reporter(cluster, dbname):
    """A login that is in none of turnlog's roles."""
    name = f"reporter_{dbname}"
    cluster.execute("CREATE ROLE {} LOGIN", name)
    return name


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Appends to a file of a copy of the project, from which the upgrade is then generated."""
    copy_project(tmp_path, monkeypatch)

    def extend(name, sql):
        path = tmp_path / name.replace("HEAD", f"migrations/versions/{migrate.head()}/zz.sql")
        with path.open("a") as file:
            file.write(f"\n{sql}\n")

    return extend


def rows(db, query):
    return db.execute(query).fetchall()


def assert_refused(pg_bin, db, dsn, naming):
    before = schema_dump(pg_bin, dsn), contents(db)
    with pytest.raises(turnlog.SchemaError, match=re.compile(naming, re.S)):
        migrate.upgrade(dsn)
    assert (schema_dump(pg_bin, dsn), contents(db)) == before


def test_the_public_views_keep_their_columns_and_what_is_built_on_them(db, dsn):
    for view in VIEWS:
        db.execute(f"CREATE VIEW my_{view} AS SELECT * FROM turnlog.{view}")
    db.execute("CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM turnlog.messages")
    counts = " UNION ALL ".join(f"SELECT '{view}', count(*) FROM my_{view}" for view in VIEWS)
    before = dict(rows(db, counts)), rows(db, "TABLE totals")
    migrate.upgrade(dsn)
    assert (dict(rows(db, counts)), rows(db, "TABLE totals")) == before
    db.execute("REFRESH MATERIALIZED VIEW totals")
    assert rows(db, "TABLE totals") == before[1]


@pytest.mark.parametrize("online", [True, False])
def test_views_that_call_public_functions_are_bound_to_the_new_ones(db, dsn, pg_bin, online):
    db.execute("""CREATE VIEW "My 100% page" WITH (security_barrier) AS
                  SELECT *, 'it''s {a,"b"} \\' AS note
                  FROM turnlog.list_messages('long', last => 3)""")
    db.execute("CREATE VIEW prompt AS SELECT turnlog.context('long', last_turns => 1)::text")
    db.execute('CREATE VIEW outer_page AS SELECT content, note FROM "My 100% page"')
    queries = (
        "TABLE outer_page",
        "TABLE prompt",
        "SELECT reloptions FROM pg_class WHERE relname ~ '^My'",
    )
    before = [rows(db, query) for query in queries]
    migrate.upgrade(dsn) if online else upgrade_by_script(pg_bin, dsn, "0002")
    assert [rows(db, query) for query in queries] == before


def test_a_function_may_gain_an_argument_under_a_view_and_a_grant(db, dsn, project, reporter):
    db.execute("CREATE VIEW ids AS SELECT * FROM turnlog.task_ids(max_rows => 2)")
    db.execute(f"GRANT EXECUTE ON FUNCTION turnlog.task_ids TO {reporter} WITH GRANT OPTION")
    project(
        "sql/access/grants.sql",
        """DROP FUNCTION turnlog.task_ids;
        CREATE FUNCTION turnlog.task_ids(after_task text = '', max_rows int = 1, more text = 'new')
        RETURNS SETOF text LANGUAGE sql BEGIN ATOMIC SELECT CASE WHEN true THEN more END; END;""",
    )
    migrate.upgrade(dsn)
    assert rows(db, "TABLE ids") == [("new",)]
    may = f"""SELECT has_function_privilege(
        '{reporter}', 'turnlog.task_ids'::regproc, 'EXECUTE WITH GRANT OPTION')"""
    assert rows(db, may) == [(True,)]


@pytest.mark.not_on_citus("grants the functions that the views call on one server")
@pytest.mark.parametrize("start", ["0001"])
def test_a_dbas_own_role_still_reads_and_gains_nothing(cluster, dbname, db, dsn, reporter):
    db.execute(f"""
        GRANT USAGE ON SCHEMA turnlog TO {reporter};
        GRANT SELECT ON turnlog.messages TO {reporter};
        GRANT EXECUTE ON FUNCTION turnlog.current_tenant, turnlog.is_visible, turnlog.join_deltas,
            turnlog.is_summarised, turnlog.history TO {reporter};
        GRANT EXECUTE ON FUNCTION turnlog.list_usage TO turnlog_ui""")
    query = """SELECT count(content) FROM turnlog.messages
               UNION ALL SELECT count(*) FROM turnlog.history('long')"""
    with connect(cluster.dsn(dbname, reporter)) as reader:
        before = rows(reader, query)
        migrate.upgrade(dsn)
        assert rows(reader, query) == before
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            reader.execute("SELECT turnlog.erase('long')")
    may = "SELECT has_function_privilege('turnlog_ui', 'turnlog.list_usage'::regproc, 'EXECUTE')"
    assert rows(db, may) == [(True,)]


def test_another_owners_view_needs_a_login_with_both_roles(pg_bin, db, dsn, superuser_dsn):
    with connect(superuser_dsn) as dba:
        dba.execute("CREATE VIEW theirs AS SELECT count(*) FROM turnlog.history('long')")
        dba.execute(f"GRANT SELECT ON theirs TO {OWNER}")
        assert_refused(pg_bin, db, dsn, "must redefine view public.theirs")
        migrate.upgrade(superuser_dsn)
        assert rows(dba, "TABLE theirs") == [(80,)]
    owners = """SELECT proowner::regrole::text FROM pg_proc
                WHERE pronamespace = 'turnlog'::regnamespace
                UNION SELECT relowner::regrole::text FROM pg_class
                WHERE relnamespace = 'turnlog'::regnamespace"""
    assert rows(db, owners) == [(OWNER,)]


@pytest.mark.not_on_citus("makes a publication")
def test_a_dbas_additions_stay_and_their_trigger_sleeps_through_the_table_changes(db, dsn, project):
    db.execute("""
        CREATE INDEX mine_by_time ON turnlog.trace_events (created_at);
        ALTER TABLE turnlog.trace_events ADD mine_note text,
            ADD CONSTRAINT mine_check CHECK (task_id <> 'forbidden');
        CREATE POLICY mine_policy ON turnlog.transcript AS RESTRICTIVE
            USING (turnlog.current_tenant() <> 'x');
        CREATE FUNCTION turnlog.mine_refuse() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'no'; END $$;
        CREATE TRIGGER mine_guard BEFORE UPDATE OF meta ON turnlog.trace_events
            FOR EACH ROW EXECUTE FUNCTION turnlog.mine_refuse();
        CREATE VIEW turnlog.mine_view AS SELECT count(*) FROM turnlog.tasks;
        CREATE PUBLICATION mine_pub FOR TABLE turnlog.trace_events, turnlog.transcript,
            turnlog.task_heads, turnlog.wire_ids, turnlog.allowed_types, turnlog.placeholders""")
    mine = """
        SELECT relname FROM pg_class WHERE relname ~ '^mine'
        UNION ALL SELECT attname FROM pg_attribute WHERE attname ~ '^mine'
            AND attrelid = 'turnlog.trace_events'::regclass
        UNION ALL SELECT conname FROM pg_constraint WHERE conname ~ '^mine'
        UNION ALL SELECT polname FROM pg_policy WHERE polname ~ '^mine'
        UNION ALL SELECT tgname FROM pg_trigger WHERE tgname ~ '^mine' AND tgenabled = 'O'
        UNION ALL SELECT pubname FROM pg_publication_tables WHERE tablename = 'trace_events'"""
    project("HEAD", "UPDATE turnlog.trace_events SET meta = meta;")
    migrate.upgrade(dsn)
    assert len(rows(db, mine)) == 7


@from_each_release
def test_a_dbas_objects_stay_whatever_their_names(db, dsn):
    db.execute("""CREATE FUNCTION turnlog.usage() RETURNS trigger LANGUAGE plpgsql
                  AS $$ BEGIN RETURN NULL; END $$""")
    db.execute("CREATE FUNCTION turnlog.tenant(n int) RETURNS int RETURN n + 1")
    db.execute("CREATE VIEW turnlog.owner AS SELECT 1 AS one")
    theirs = [
        "POLICY tenant ON turnlog.transcript AS RESTRICTIVE USING (task_id <> 'long')",
        "POLICY own_tenant ON turnlog.task_heads USING (true)",
        "TRIGGER usage AFTER UPDATE ON turnlog.trace_events EXECUTE FUNCTION turnlog.usage()",
        "TRIGGER notify AFTER UPDATE ON turnlog.transcript EXECUTE FUNCTION turnlog.usage()",
    ]
    for each in theirs:
        db.execute(f"CREATE {each}")
    catalog = """SELECT oid, polname, polpermissive::text FROM pg_policy
                 UNION ALL SELECT oid, tgname, tgenabled::text FROM pg_trigger ORDER BY 1"""
    before = rows(db, catalog)[-len(theirs) :]
    migrate.upgrade(dsn)
    assert [row[1] for row in before] == ["tenant", "own_tenant", "usage", "notify"]
    assert set(before) <= set(rows(db, catalog))
    assert rows(db, "SELECT turnlog.tenant(one) FROM turnlog.owner") == [(2,)]


@pytest.mark.not_on_citus("makes a publication")
def test_a_publication_of_the_whole_transcript_gets_the_new_tables(cluster, dbname, db, dsn):
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'turnlog'"
    published = "SELECT tablename FROM pg_publication_tables WHERE pubname = '{}'"
    db.execute("""
        CREATE PUBLICATION whole FOR TABLE turnlog.transcript;
        CREATE PUBLICATION filtered FOR TABLE turnlog.transcript WHERE (task_id = 'a')
            WITH (publish = 'insert');
        CREATE PUBLICATION log FOR TABLE turnlog.trace_events""")
    with connect(cluster.dsn(dbname)) as superuser:
        superuser.execute("CREATE PUBLICATION not_mine FOR TABLE turnlog.transcript")
    old = set(rows(db, tables))
    migrate.upgrade(dsn)
    new = set(rows(db, tables)) - old
    assert ("usage_reports",) in new
    assert set(rows(db, published.format("whole"))) == {("transcript",), *new}
    for name in ("filtered", "log", "not_mine"):
        assert len(rows(db, published.format(name))) == 1


@pytest.mark.not_on_citus("notify is left off there")
@pytest.mark.parametrize(("switch", "state"), [("ENABLE", "O"), ("DISABLE", "D")])
def test_notify_stays_as_it_was(db, dsn, switch, state):
    db.execute(f"ALTER TABLE turnlog.trace_events {switch} TRIGGER notify")
    migrate.upgrade(dsn)
    assert rows(db, "SELECT tgenabled FROM pg_trigger WHERE tgname = 'notify'") == [(state,)]


@pytest.mark.parametrize(
    "dependent",
    [
        "CREATE MATERIALIZED VIEW mine AS SELECT seq FROM turnlog.history('long')",
        "CREATE TABLE mine (line turnlog.every_line)",
        "CREATE FUNCTION mine() RETURNS json RETURN turnlog.context('long')",
        "CREATE INDEX mine ON turnlog.transcript (turnlog.is_visible(status))",
        "CREATE VIEW mine AS SELECT scratch FROM turnlog.trace_events",
        "CREATE INDEX mine ON turnlog.trace_events (scratch)",
        "ALTER TABLE turnlog.trace_events ADD CONSTRAINT mine CHECK (scratch >= 0)",
    ],
)
def test_what_cannot_be_kept_is_named_and_nothing_changes(pg_bin, db, dsn, project, dependent):
    db.execute("ALTER TABLE turnlog.trace_events ADD scratch int")
    project("HEAD", "ALTER TABLE turnlog.trace_events DROP scratch;")
    db.execute(dependent)
    assert_refused(pg_bin, db, dsn, r"(cannot keep:|other objects depend).*\bmine\b")


@pytest.mark.parametrize(
    ("start", "alteration", "named"),
    [
        ("0001", "ALTER POLICY own_tenant ON turnlog.transcript USING (false)", "own_tenant"),
        ("0002", f"ALTER POLICY own_tenant ON turnlog.transcript TO {OWNER}", "own_tenant"),
        ("0002", "ALTER VIEW turnlog.messages SET (security_invoker)", "security_invoker"),
        ("0002", "ALTER FUNCTION turnlog.search SET statement_timeout = 9", "turnlog.search"),
        ("0002", "ALTER TABLE turnlog.turns ADD mine text", "turns.mine"),
        ("0002", "CREATE STATISTICS mine ON content, role FROM turnlog.transcript", "mine"),
    ],
)
@pytest.mark.not_on_citus("alters objects on the coordinator alone")
def test_what_a_dba_has_altered_is_not_undone_in_silence(pg_bin, db, dsn, alteration, named):
    db.execute(alteration)
    assert_refused(pg_bin, db, dsn, f"cannot keep: .*{named}")


def test_a_role_that_could_read_every_table_still_can(db, dsn, reporter):
    db.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA turnlog TO {reporter}")
    migrate.upgrade(dsn)
    readable = f"""SELECT DISTINCT has_table_privilege('{reporter}', oid, 'SELECT') FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'"""
    assert rows(db, readable) == [(True,)]


def test_a_revision_can_add_a_table_change_columns_and_move_data(db, dsn, project):
    project(
        "sql/tables/counts.sql",
        """CREATE TABLE turnlog.counts (
        task_id text COLLATE "C" PRIMARY KEY, events int);""",
    )
    project(
        "sql/admin/counts.sql", "CREATE VIEW turnlog.all_counts AS SELECT * FROM turnlog.counts;"
    )
    project("sql/manifest.txt", "tables/counts.sql\nadmin/counts.sql")
    project(
        "HEAD",
        """-- include sql/tables/counts.sql
        ALTER TABLE turnlog.trace_events ALTER attempt TYPE bigint;
        ALTER TABLE turnlog.trace_events ALTER attempt TYPE int;
        INSERT INTO turnlog.counts
        SELECT task_id, count(*) FROM turnlog.trace_events GROUP BY 1;""",
    )
    migrate.upgrade(dsn)
    total = rows(db, "SELECT count(*) FROM turnlog.trace_events")
    assert rows(db, "SELECT sum(events) FROM turnlog.all_counts") == total
    assert turnlog.Store(db).verify() == []
    local = "SELECT pg_relation_size('turnlog.counts') > 0"
    assert rows(db, local) == [(not CITUS_DSN,)]


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
def test_an_upgrade_killed_at_its_end_changes_nothing(pg_bin, db, dsn, project):
    project("sql/access/grants.sql", "SELECT pg_advisory_xact_lock(7);")
    before = schema_dump(pg_bin, dsn), contents(db)
    with connect(dsn) as holder:
        holder.execute("SELECT pg_advisory_lock(7)")
        command = [pg_bin / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as psql:
            psql.stdin.write(migrate.script("0002", lock_timeout=60).encode())
            psql.stdin.flush()
            wait_until_blocked_by(db, holder)
            psql.kill()
    assert (schema_dump(pg_bin, dsn), contents(db)) == before
    assert migrate.upgrade(dsn) is True


def test_a_result_type_may_change(db, dsn, project, tmp_path):
    (path,) = (
        f for f in tmp_path.glob("sql/*/*.sql") if "TYPE turnlog.search_hit" in f.read_text()
    )
    path.write_text(path.read_text().replace("snippet text, seq", "excerpt text, seq"))
    migrate.upgrade(dsn)
    assert rows(db, "SELECT excerpt FROM turnlog.search('cached', max_rows => 0)") == []
    assert rows(db, "SELECT FROM pg_type WHERE typname ~ '^old '") == []


@from_each_release
def test_a_prepared_call_outlives_the_upgrade(db, dsn):
    call = "SELECT turnlog.append_event('t', 'trace.note')"
    db.execute(call, prepare=True)
    migrate.upgrade(dsn)
    db.execute(call, prepare=True)
    assert len(turnlog.Store(db).events("t")) == 2


def test_an_open_transaction_makes_the_upgrade_give_up(db, dsn):
    with db.transaction():
        db.execute("""SELECT turnlog.append('long', '{"role": "user", "content": "Hi"}')""")
        with pytest.raises(turnlog.SchemaError, match="gave up waiting for a lock"):
            migrate.upgrade(dsn, lock_timeout=0.05)
    assert migrate.current(dsn) == "0002"


@pytest.mark.not_on_citus("there the upgrade can lose a deadlock to a writer, and change nothing")
def test_writes_that_meet_the_upgrade_are_stored_once_if_retried(db, dsn):
    started, done = Event(), Event()
    append = """SELECT turnlog.append(%s, '{"role": "user", "content": "Hi"}', event_id => %s)"""

    def write(task):
        stored = failures = 0
        with connect(dsn) as connection:
            while not done.is_set():
                try:
                    connection.execute(append, [task, str(stored)])
                    connection.execute("SELECT FROM turnlog.list_messages(%s, last => 1)", [task])
                    stored += 1
                    started.set()
                except psycopg.Error:
                    failures += 1
            connection.execute(append, [task, str(stored)])
        return stored + 1, failures

    with ThreadPoolExecutor() as pool:
        writers = {task: pool.submit(write, task) for task in ("one", "two")}
        try:
            started.wait(60)
            migrate.upgrade(dsn, lock_timeout=60)
        finally:
            done.set()
    store = turnlog.Store(db)
    for task, writer in writers.items():
        stored, failures = writer.result()
        assert len(store.messages(task)) == stored
        assert failures <= 1
    assert store.verify() == []


def test_a_new_client_is_refused_until_the_upgrade_and_both_are_served_after(db, dsn):
    with pytest.raises(turnlog.SchemaError, match="turnlog migrate"):
        turnlog.Store(db).append("long", user("Too soon"))
    migrate.upgrade(dsn)
    assert len(turnlog.Store(db).events("long")) == 80
    for served in (*COMMITS, migrate.head()):
        db.execute("SELECT turnlog.require_revision(%s)", [served])
    for other in ("0000", "9999", "0001x", None):
        with pytest.raises(psycopg.Error, match="this client needs"):
            db.execute("SELECT turnlog.require_revision(%s)", [other])


@from_each_release
def test_the_script_refuses_a_database_at_another_revision(pg_bin, dsn, start):
    migrate.upgrade(dsn)
    with pytest.raises(AssertionError, match=f"starts from revision {start}"):
        upgrade_by_script(pg_bin, dsn, start)


@pytest.mark.tampers
def test_there_is_no_way_back_but_to_base(dsn):
    migrate.upgrade(dsn)
    with pytest.raises(turnlog.SchemaError, match="cannot be undone"):
        migrate.downgrade(dsn, "0001")
    assert migrate.current(dsn) == migrate.head()
    migrate.downgrade(dsn, drop_conversations=True)
    assert migrate.current(dsn) is None
