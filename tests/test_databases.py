"""No test can tell that another had its database before it."""

from contextlib import closing

import psycopg
import pytest

import turnlog
from tests.support.cluster import OWNER
from tests.support.databases import Databases
from tests.support.talk import user

pytestmark = pytest.mark.not_on_citus("clones a database")


@pytest.fixture
def lender(cluster, template):
    with closing(Databases(cluster, template.template_dbname)) as databases:
        yield databases


def test_a_database_serves_again_without_its_rows_or_a_sessions_settings(cluster, lender):
    found = []
    query = """SELECT current_database(), pg_backend_pid(), current_setting('work_mem'),
                      (SELECT count(*) FROM turnlog.trace_events)"""
    for _ in range(2):
        with lender.emptied() as name, lender.connection(cluster.dsn(name, OWNER)) as db:
            found += db.execute(query)
            turnlog.Store(db).append("t", user("q"))
            db.execute("SET work_mem = '77MB'")
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "change",
    [
        "CREATE POLICY mine ON turnlog.turns USING (true)",
        "GRANT SELECT ON turnlog.turns TO PUBLIC",
        "VACUUM turnlog.turns",
        "UPDATE turnlog.alembic_version SET version_num = '9999'",
        "ALTER DATABASE {} SET work_mem = '77MB'",
    ],
)
def test_a_database_that_has_changed_in_more_than_its_rows_is_replaced(cluster, lender, change):
    with lender.emptied() as first, psycopg.connect(cluster.dsn(first), autocommit=True) as db:
        db.execute(change.format(first))
    with lender.emptied() as second:
        assert second != first


def test_a_session_that_is_left_open_never_reaches_the_next_test(cluster, lender):
    with lender.emptied() as name:
        stray = psycopg.connect(cluster.dsn(name))
    with closing(stray), pytest.raises(psycopg.OperationalError):
        stray.execute("SELECT")


def test_a_setting_that_a_kept_session_would_miss_fails_the_test(cluster, lender):
    with (
        pytest.raises(AssertionError, match="fresh_database"),
        lender.emptied() as name,
        lender.connection(cluster.dsn(name, OWNER)) as db,
    ):
        db.execute(f"ALTER DATABASE {name} SET work_mem = '77MB'")
