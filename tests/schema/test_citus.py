"""`turnlog distribute`, and what is particular to a distributed schema."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import sql

import turnlog
from tests.support.catalog import functions, outcome
from tests.support.cluster import CITUS_DSN, OWNER, ROLES, login_for
from tests.support.command import invoke, runner
from tests.support.every_event import contents, fill, rows_of
from tests.support.needs import CHECKOUT
from tests.support.talk import assistant, said, shown, user
from tests.upgrade.old import connect, old_database

needs_citus = pytest.mark.skipif(not CITUS_DSN, reason="TURNLOG_TEST_CITUS names no cluster")

DENIED = "42501"
VIEWS = ("messages", "tasks", "tool_calls", "queue", "reasoning", "usage")
TABLES = ("trace_events", "transcript")
TENANTS = ("acme", "globex", "")
INSERT = """INSERT INTO turnlog.trace_events (task_id, event_type, tenant)
            VALUES ('t', 'trace.note', {})"""


@pytest.fixture
def service(dsn_as):
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection:
        yield connection


@pytest.fixture
def tenants(store):
    for tenant in TENANTS:
        fill(store.for_tenant(tenant), f"of {tenant}", "text")


def forward(connection, tenant):
    connection.execute("SET LOCAL citus.propagate_set_commands = local")
    setting = "tenant" if tenant else "default_tenant"
    connection.execute(sql.SQL(f"SET LOCAL turnlog.{setting} = {{}}").format(tenant or "on"))


def tasks_in(connection, relation):
    return outcome(connection, f"SELECT DISTINCT task_id FROM turnlog.{relation}")


def test_the_script_is_printed_without_a_database():
    assert invoke("distribute", "--sql").stdout == (CHECKOUT / "sql/citus.sql").read_text()
    assert "--dsn" in invoke("distribute", exit_code=2).stderr


@pytest.mark.not_on_citus("needs a database without the extension")
def test_a_database_without_citus_is_refused(dsn):
    assert "CREATE EXTENSION citus" in runner(dsn)("distribute", exit_code=2).stderr


@needs_citus
def test_what_is_missing_is_named(cluster):
    with cluster.database() as name:
        cli = runner(cluster.dsn(name, OWNER))
        assert "turnlog migrate" in cli("distribute", exit_code=2).stderr
        cli("migrate")
        admin = runner(cluster.dsn(name, login_for("turnlog_admin")))
        assert "owner" in admin("distribute", exit_code=2).stderr
        coordinator, *_, worker = cluster.nodes
        for node, named in ((worker, f":{worker.port}"), (coordinator, "the coordinator")):
            node.execute("ALTER DATABASE {} SET citus.enable_unsafe_triggers = off", name)
            error = cli("distribute", exit_code=2).stderr
            assert "citus.enable_unsafe_triggers" in error
            assert named in error


@needs_citus
def test_conversations_older_than_citus_survive_two_runs_and_leave_no_copy_behind(cluster):
    name = cluster.create(citus=False)
    dsn = cluster.dsn(name, OWNER)
    runner(dsn)("migrate")
    with psycopg.connect(dsn, autocommit=True) as db:
        db.execute("INSERT INTO turnlog.allowed_types VALUES ('answer')")
        for number in range(8):
            fill(turnlog.Store(db), f"t{number}", "text")
        before = contents(db), [rows_of(db, view) for view in VIEWS]
    cluster.add_citus(name)

    for _ in range(2):
        runner(dsn)("distribute")
        with psycopg.connect(dsn, autocommit=True) as db:
            assert (contents(db), [rows_of(db, view) for view in VIEWS]) == before
            for table in before[0]:
                size = db.execute("SELECT pg_relation_size(%s)", [f"turnlog.{table}"])
                assert size.fetchone() == (0,)
    with turnlog.Store(cluster.dsn(name, login_for("turnlog_admin"))) as admin:
        admin.append("t0", user("Still there?"))
        assert ("user", "Still there?") in shown(admin, "t0")
        assert admin.verify() == []
    cluster.drop(name)


@needs_citus
def test_an_install_before_distribute_warns_of_nothing(cluster, caplog):
    with cluster.database() as name:
        runner(cluster.dsn(name, OWNER))("migrate")
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@needs_citus
def test_a_database_that_has_citus_but_is_not_distributed_is_upgraded_as_it_is(cluster):
    with (
        old_database(cluster, "0002", distributed=False) as name,
        connect(cluster.dsn(name, OWNER)) as db,
    ):
        db.execute("CREATE VIEW mine AS SELECT count(*) FROM turnlog.list_messages('long')")
        runner(cluster.dsn(name, OWNER))("migrate")
        assert db.execute("TABLE mine").fetchall() == [(80,)]
        assert db.execute("SELECT FROM pg_dist_partition").fetchall() == []
        runner(cluster.dsn(name, OWNER))("distribute")
        assert db.execute("TABLE mine").fetchall() == [(80,)]


@needs_citus
def test_tasks_spread_over_the_workers_and_status_counts_their_bytes(cluster, db, store, admin):
    empty = admin.status()
    for number in range(40):
        store.append(f"t{number}", [user("q" * 1000), assistant("a" * 1000)] * 10)
    filled = """SELECT DISTINCT nodename, nodeport FROM pg_dist_shard_placement WHERE shardid = ANY
                (SELECT get_shard_id_for_distribution_column('turnlog.trace_events', t)
                 FROM turnlog.task_ids() t)"""
    assert len(db.execute(filled).fetchall()) >= min(2, len(cluster.workers))
    full = admin.status()
    assert 800_000 < full.log_bytes < empty.log_bytes + 4_000_000
    assert 800_000 < full.projection_bytes < empty.projection_bytes + 4_000_000


@needs_citus
@pytest.mark.usefixtures("tenants")
def test_a_session_setting_rules_the_views_and_gets_no_row_of_a_table(service):
    for tenant in TENANTS:
        service.execute("SELECT set_config('turnlog.tenant', %s, false)", [tenant])
        for view in VIEWS:
            assert tasks_in(service, view) == [(f"of {tenant}",)]
        for table in TABLES:
            assert tasks_in(service, table) == DENIED
            assert tasks_in(service, f"{table} WHERE task_id = 'of '") == DENIED


@needs_citus
@pytest.mark.usefixtures("tenants")
def test_a_forwarded_tenant_reads_its_own_rows_until_the_transaction_ends(service):
    for tenant in TENANTS:
        with service.transaction():
            forward(service, tenant)
            for relation in VIEWS + TABLES:
                assert tasks_in(service, relation) == [(f"of {tenant}",)]
        assert [tasks_in(service, table) for table in TABLES] == [DENIED, DENIED]


@needs_citus
@pytest.mark.usefixtures("tenants")
@pytest.mark.parametrize(
    "source", ["messages", "tasks", "changes('of ')", "context_rows('of ')", "history('of ')"]
)
def test_a_query_that_citus_sends_whole_to_a_worker_gets_no_default_tenant(db, source):
    db.execute("SET turnlog.tenant = 'acme'")
    pushed = f"""SELECT to_json(r)::text FROM turnlog.task_heads h, turnlog.{source} r
                 WHERE h.task_id = 'of '"""
    with pytest.raises(psycopg.InternalError, match="distributed query from a query on a shard"):
        db.execute(pushed)


@needs_citus
def test_an_insert_never_falls_to_the_default_tenant_or_leaves_a_forwarded_one(service):
    service.execute("SET turnlog.tenant = 'acme'")
    assert outcome(service, INSERT.format("NULL")) == DENIED
    with service.transaction():
        forward(service, "acme")
        assert outcome(service, INSERT.format("'globex'")) == DENIED
        assert service.execute(INSERT.format("NULL") + "RETURNING tenant").fetchall() == [("acme",)]


@needs_citus
def test_the_workers_grant_what_the_coordinator_does(cluster, dbname):
    columns = """SELECT c.relname, a.attname, r, p FROM pg_class c
                 JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0,
                      unnest(%s::text[]) r, unnest('{SELECT, INSERT, UPDATE}'::text[]) p
                 WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind IN ('r', 'v')
                   AND has_column_privilege(r, c.oid, a.attnum, p)"""

    def granted(node):
        with psycopg.connect(node.dsn(dbname)) as connection:
            calls = {(f.name, role) for f in functions(connection) for role in f.roles}
            return calls | set(connection.execute(columns, [list(ROLES)]))

    coordinator, *workers = map(granted, cluster.nodes)
    assert workers
    for worker in workers:
        assert not worker ^ coordinator, sorted(worker ^ coordinator)


@needs_citus
def test_a_reader_sees_no_writer_half_way(dsn_as, admin):
    def write():
        with turnlog.Store(dsn_as("turnlog_service")) as store:
            for number in range(100):
                store.append("t", [user(f"q{number}"), assistant(f"a{number}")])

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        while not writer.done():
            context = admin.context("t")
            assert len(said(context)) == context.seq
            assert admin.verify("t") == []
        writer.result()


def test_no_function_is_a_cycle_to_citus(db):
    """Citus takes a type or table to need each function that is called by whatever reads its
    columns. If that function needs the type too, write the reader's body as a string: AS $$ $$."""
    cycles = """
        WITH RECURSIVE needs (classid, objid, refclassid, refobjid) AS MATERIALIZED (
            SELECT classid, objid, refclassid, refobjid FROM pg_depend
            WHERE deptype = 'n' AND refobjid >= 16384
            UNION SELECT tableoid, oid, 'pg_class'::regclass, typrelid FROM pg_type
            UNION SELECT tableoid, typarray, tableoid, oid FROM pg_type
            UNION SELECT 'pg_class'::regclass, ev_class, tableoid, oid FROM pg_rewrite
        ), reached (reader, relation, classid, objid) AS (
            SELECT pg_describe_object(r.classid, r.objid, 0), r.refobjid, f.refclassid, f.refobjid
            FROM needs r JOIN needs f USING (classid, objid)
            WHERE r.refclassid = 'pg_class'::regclass AND f.refclassid = 'pg_proc'::regclass
            UNION
            SELECT r.reader, r.relation, n.refclassid, n.refobjid
            FROM reached r JOIN needs n USING (classid, objid))
        SELECT reader, relation::regclass::text FROM reached
        WHERE (classid, objid) = ('pg_class'::regclass, relation)
          AND starts_with(relation::regclass::text, 'turnlog.') ORDER BY 1, 2"""
    found = db.execute(cycles).fetchall()
    assert not found, "\n".join(map(str, found))
