"""The database that a test gets: the last test's, emptied, or else a new clone of the template.

A new clone and new sessions, which compile and plan the schema's functions anew, cost several
times as much as the usual test. Whether a database can serve again is read from the server.
"""

import secrets
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus

import turnlog
from tests.support.cluster import OWNER

KEPT = "kept between tests"
MAX_BYTES = 1_000_000
"""Of tables, which keep their deleted rows. Beyond it a new clone is the faster."""
SECONDS_TO_LEAVE = 0.03
"""A session that its client has closed is still listed for a moment."""

VERIFY = "SELECT * FROM turnlog.verify()"
TABLES = """
SELECT oid::regclass::text FROM pg_class
WHERE relkind = 'r' AND relnamespace = %s::regnamespace AND NOT relisshared ORDER BY oid
"""
SETTINGS = """
SELECT array_agg(s::text ORDER BY s::text) FROM pg_db_role_setting s, pg_database d
WHERE d.datname = current_database() AND s.setdatabase IN (0, d.oid)
"""
# What can change while no row of the database's own catalogs gets a new version.
UNVERSIONED = [
    "SELECT sum(reltuples::numeric + relpages) FROM pg_class",
    "SELECT xmin::text FROM pg_database WHERE datname = current_database()",
    "SELECT sum(last_value) FROM pg_sequences",
]
STRAY_SESSIONS = """
SELECT FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
  AND (application_name, state) IS DISTINCT FROM (%s, 'idle')
"""
# DISCARD ALL, but for the plans.
RESET_SESSION = """
CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *;
SELECT pg_advisory_unlock_all()
"""
# Once set, such a setting is empty after a reset, and not missing as in a new session.
NAMED_A_TENANT = """
SELECT coalesce(current_setting('turnlog.tenant', true),
                current_setting('turnlog.default_tenant', true)) IS NOT NULL
"""


class KeptDatabase:
    """A clone that serves one test after another, and the sessions that stay open on it."""

    def __init__(self, cluster, name):
        self.name, self.stores, self.connections, self.lent_a_session = name, {}, {}, False
        # As a replica, a session deletes rows without running their triggers.
        options = "-c session_replication_role=replica -c jit=off"
        self.keeper = psycopg.connect(
            cluster.dsn(name), autocommit=True, prepare_threshold=0, options=options
        )
        tables = self.tables("turnlog")
        filled = [table for table in tables if self.value(f"SELECT EXISTS (TABLE {table})")]
        self.emptying = "; ".join(f"DELETE FROM {t}" for t in tables if t not in filled)
        self.size = "SELECT " + " + ".join(f"pg_table_size('{table}')" for table in tables)
        versions = "SELECT (count(*), sum(hashoid(xmin::text::oid))) FROM {}"
        parts = [*map(versions.format, self.tables("pg_catalog") + filled), *UNVERSIONED, SETTINGS]
        self.state = "SELECT ROW(" + ", ".join(f"({part})" for part in parts) + ")::text"
        self.first_state, self.first_settings = self.value(self.state), self.value(SETTINGS)

    def value(self, query):
        return self.keeper.execute(query).fetchone()[0]

    def tables(self, schema):
        return [name for (name,) in self.keeper.execute(TABLES, [schema])]

    def store(self, dsn):
        self.lent_a_session = True
        if dsn not in self.stores:
            self.stores[dsn] = turnlog.Store(make_conninfo(dsn, application_name=KEPT))
        return self.stores[dsn].for_tenant(None)

    @contextmanager
    def connection(self, dsn):
        self.lent_a_session = True
        connection = self.connections.pop(dsn, None)
        if connection is None or was_ended(connection):
            connection = psycopg.connect(dsn, autocommit=True, application_name=KEPT)
        yield connection
        if was_reset(connection):
            self.connections[dsn] = connection
        else:
            connection.close()

    def is_left_alone(self):
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        while self.keeper.execute(STRAY_SESSIONS, [KEPT]).fetchall():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def make_ready(self):
        """Empty it. False if the test has left more behind than rows."""
        # The test may have ended the keeper's session, dropped a table or closed a store.
        with suppress(psycopg.Error, turnlog.TurnlogError):
            assert not self.lent_a_session or self.value(SETTINGS) == self.first_settings, (
                "`db`, `store` and `admin` were connected before this test changed the database's "
                "settings, and so ran without them: mark it `fresh_database`"
            )
            if (
                self.is_left_alone()
                and self.value(self.state) == self.first_state
                and self.value(self.size) < MAX_BYTES
            ):
                self.keeper.execute(self.emptying, prepare=False)
                self.lent_a_session = False
                return not any(store.tasks() for store in self.stores.values())
        return False

    def close(self):
        for opened in (self.keeper, *self.stores.values(), *self.connections.values()):
            opened.close()


class Databases:
    """Lends databases that have the schema and no rows, to one test at a time."""

    def __init__(self, cluster, template):
        self.cluster, self.template = cluster, template
        self.kept, self.keeping = None, ExitStack()

    @contextmanager
    def fresh(self):
        # With fsync off, copying the files takes half as long as the default strategy.
        name = f"clone_{secrets.token_hex(4)}"
        clone = "CREATE DATABASE {} TEMPLATE {} OWNER {} STRATEGY FILE_COPY"
        self.cluster.execute(clone, name, self.template, OWNER)
        try:
            yield name
        finally:
            self.cluster.execute("DROP DATABASE {} WITH (FORCE)", name)

    @contextmanager
    def emptied(self):
        if self.kept and was_ended(self.kept.keeper):
            self.close()
        if not self.kept:
            self.kept = KeptDatabase(self.cluster, self.keeping.enter_context(self.fresh()))
            self.keeping.callback(self.kept.close)
        is_ready = False
        try:
            yield self.kept.name
            is_ready = self.kept.make_ready()
        finally:
            if not is_ready:
                self.close()

    def is_kept(self, dsn):
        return self.kept is not None and conninfo_to_dict(dsn)["dbname"] == self.kept.name

    def store(self, dsn):
        return nullcontext(self.kept.store(dsn)) if self.is_kept(dsn) else turnlog.Store(dsn)

    def connection(self, dsn):
        if self.is_kept(dsn):
            return self.kept.connection(dsn)
        return psycopg.connect(dsn, autocommit=True)

    def differences(self, dsn):
        """What `verify` finds."""
        if self.is_kept(dsn) and not was_ended(self.kept.keeper):
            return self.kept.keeper.execute(VERIFY).fetchall()
        with psycopg.connect(dsn, autocommit=True) as connection:
            return connection.execute(VERIFY).fetchall()

    def close(self):
        self.kept = None
        self.keeping.close()


def was_ended(connection):
    with suppress(psycopg.OperationalError):
        connection.execute("SELECT")
    return connection.closed


def was_reset(connection):
    """Make a session as good as new, if that can be done."""
    with suppress(psycopg.OperationalError):
        if connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE:
            connection.execute(RESET_SESSION, prepare=False)
            return not connection.execute(NAMED_A_TENANT, prepare=False).fetchone()[0]
    return False
