"""No statistics hold users' text, and the optional search index outlives an upgrade."""

import re

import pytest

import turnlog
from tests.support.cluster import CITUS_DSN, OWNER
from tests.support.every_event import fill
from tests.upgrade.old import connect, old_database, upgrade_by_script
from turnlog import migrate
from turnlog._schema import later

INDEX = """CREATE INDEX transcript_search ON turnlog.transcript
           USING gin (turnlog.search_keys(tenant, task_id, content)) WITH (fastupdate = off)"""
KEYS = """SELECT task_id, position, turnlog.search_keys(tenant, task_id, content)
          FROM turnlog.transcript ORDER BY 1, 2"""
SAMPLED = """SELECT tablename || '.' || attname FROM pg_stats s
             WHERE schemaname = 'turnlog' AND (s::text ~ %s OR tablename ~ '^transcript_search')"""
RECORDED_TEXT = r"Looking\.|look_up|Versions|Second|\mworker\M.*\mworker\M|Hello"
IDS_AND_NAMES = {
    # What an application names.
    *("tenant", "owner", "task_id", "parent_task", "root_task", "after_task", "through_task"),
    *("turn_id", "event_id", "parent_call", "name", "model"),
    *("event_type", "message_type", "message_types", "placeholder"),
    # turnlog's own words.
    *("format", "formats", "reply_format", "role", "kind", "placement", "reason", "voided"),
    *("status", "row_status", "delivery", "delivery_status", "ending", "finish"),
}


@pytest.fixture
def old(cluster):
    """The name of an analysed database at revision 0002."""
    with old_database(cluster, "0002") as name:
        yield name


def analyse(dsn):
    with connect(dsn) as db:
        db.execute("SET client_min_messages = error")
        db.execute("ANALYZE")


def sampled(cluster, name, pattern):
    """The columns, on any node, whose statistics have the pattern or are of the search index."""
    found = set()
    for node in cluster.nodes if CITUS_DSN else [cluster]:
        with connect(node.dsn(name)) as db:
            db.execute("SET citus.override_table_visibility = off")
            found |= {column for (column,) in db.execute(SAMPLED, [pattern])}
    return found


def test_analyze_takes_no_text_from_a_new_database(cluster, dbname, superuser_dsn, store):
    for task in ("task-one", "task-two", "task-three"):
        fill(store, task, "secret")
    analyse(superuser_dsn)
    assert sampled(cluster, dbname, "task-one")
    assert sampled(cluster, dbname, "secret") == set()


def test_only_ids_and_names_are_sampled_among_the_columns_of_text(db):
    query = """SELECT DISTINCT attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
               WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r' AND attlen = -1
                 AND atttypid = ANY ('{text, text[], jsonb, bytea}'::regtype[])
                 AND attstattarget IS DISTINCT FROM 0"""
    assert {name for (name,) in db.execute(query)} == IDS_AND_NAMES


@pytest.mark.parametrize(
    ("how", "indexed"), [("owner", False), ("owner", True), ("psql", True), ("superuser", True)]
)
def test_an_upgrade_removes_the_samples_and_keeps_the_search_index(
    cluster, pg_bin, old, how, indexed
):
    dsn = cluster.dsn(old, None if how == "superuser" else OWNER)
    with connect(dsn) as db:
        if indexed:
            db.execute(INDEX)
        keys, hits = db.execute(KEYS).fetchall(), "SELECT * FROM turnlog.search('looking')"
        found, indexes = db.execute(hits).fetchall(), search_indexes(db)
        analyse(cluster.dsn(old))
        assert len(sampled(cluster, old, RECORDED_TEXT)) >= 4

        upgrade_by_script(pg_bin, dsn, "0002") if how == "psql" else migrate.upgrade(dsn)
        assert sampled(cluster, old, RECORDED_TEXT) == set()
        analyse(cluster.dsn(old))
        assert sampled(cluster, old, RECORDED_TEXT) == set()
        assert search_indexes(db) == indexes
        assert len(indexes) == indexed
        assert db.execute(KEYS).fetchall() == keys
        assert db.execute(hits).fetchall() == found != []
        assert db.execute("SELECT to_regclass('turnlog._later_commands')").fetchone() == (None,)


def search_indexes(db):
    query = """SELECT pg_get_indexdef(indexrelid) FROM pg_index
               WHERE indisvalid AND indexrelid = to_regclass('turnlog.transcript_search')"""
    return db.execute(query).fetchall()


def test_a_search_index_without_samples_is_not_built_again(cluster, old):
    identity = "SELECT pg_relation_filenode('turnlog.transcript_search')"
    with connect(cluster.dsn(old, OWNER)) as db:
        db.execute(INDEX)
        if db.info.server_version >= 180000:
            analyse(cluster.dsn(old))
        elif "transcript.content" in sampled(cluster, old, RECORDED_TEXT):
            with connect(cluster.dsn(old)) as superuser:  # autovacuum has been there
                superuser.execute("DELETE FROM pg_statistic")
        before = db.execute(identity).fetchone()
        migrate.upgrade(cluster.dsn(old, OWNER))
        assert db.execute(identity).fetchone() == before


def test_what_is_left_for_after_the_commit_is_done_by_the_next_run(cluster, old, monkeypatch):
    dsn = cluster.dsn(old, OWNER)
    with connect(dsn) as db:
        db.execute(INDEX)
        analyse(cluster.dsn(old))
        with monkeypatch.context() as patch:
            patch.setattr(later, "finish", lambda *_: None)
            migrate.upgrade(dsn)
        assert turnlog.Store(db).search("looking")
        migrate.upgrade(dsn)
        assert search_indexes(db)
    assert sampled(cluster, old, RECORDED_TEXT) == set()


def test_samples_that_the_owner_cannot_remove_are_named_with_a_remedy(cluster, old, caplog):
    with connect(cluster.dsn(old, OWNER)) as db, connect(cluster.dsn(old)) as superuser:
        db.execute("CREATE VIEW mine AS SELECT content FROM turnlog.transcript")
        analyse(cluster.dsn(old))
        migrate.upgrade(cluster.dsn(old, OWNER))
        if db.info.server_version < 180000:
            assert "view public.mine" in caplog.text
            superuser.execute(re.search("As a superuser, run: (.*)", caplog.text)[1])
    assert sampled(cluster, old, RECORDED_TEXT) == set()
