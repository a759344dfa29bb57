"""The PostgreSQL cluster that the suite runs on, and the logins and databases it makes there."""

import itertools
import os
import secrets
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo
from pytest_postgresql.janitor import DatabaseJanitor

from turnlog import migrate
from turnlog._tools.cli.distribute import distribute_schema
from turnlog.local import LocalServer
from turnlog.local.server import PORT, SUPERUSER

OWNER = "app_owner"
ROLES = ("turnlog_ui", "turnlog_service", "turnlog_admin")
# Tests of durability start servers of their own. Statistics change only when a test says so.
SETTINGS = {"fsync": "off", "full_page_writes": "off", "max_connections": 200, "autovacuum": "off"}

CITUS_DSN = os.environ.get("TURNLOG_TEST_CITUS")
CITUS_SETTINGS = {"enable_unsafe_triggers": "on", "shard_count": 4}
TAKE_TURNS = "SELECT pg_advisory_lock(hashtext('turnlog tests'))"
# Changes with any DDL, after which a database is not used again.
CATALOG_VERSION = """
SELECT (SELECT sum(xmin::text::bigint) FROM (
    SELECT xmin FROM pg_class UNION ALL SELECT xmin FROM pg_attribute
    UNION ALL SELECT xmin FROM pg_proc UNION ALL SELECT xmin FROM pg_trigger
    UNION ALL SELECT xmin FROM pg_namespace UNION ALL SELECT xmin FROM pg_constraint
    UNION ALL SELECT s.xmin FROM pg_db_role_setting s JOIN pg_database d ON d.oid = s.setdatabase
              WHERE d.datname = current_database()) AS rows)
"""
# What a test left connected, other than Citus's own daemon.
DISCONNECT = """
SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
  AND xact_start IS NOT NULL AND application_name NOT LIKE 'citus%'
"""
TABLES = """
SELECT string_agg('turnlog.' || tablename, ', ') FROM pg_tables
WHERE schemaname = 'turnlog' AND tablename <> 'alembic_version'
"""

_database_numbers = itertools.count(1)


def login_for(role):
    """The login that is a member of `role` and of nothing else."""
    return f"{role}_login"


@dataclass(frozen=True)
class Cluster:
    """A superuser's way into a running cluster, in the shape that pytest-postgresql builds on."""

    host: str
    port: int = PORT
    user: str = SUPERUSER
    password: str | None = None
    options: str = ""
    maintenance_dbname: str = "postgres"
    template_dbname: str = "template0"

    def dsn(self, dbname=None, user=None):
        return make_conninfo(
            host=self.host,
            port=self.port,
            dbname=dbname or self.maintenance_dbname,
            user=user or self.user,
            password=self.password,
        )

    def execute(self, statement, *names):
        """Run `statement` as the superuser, with `names` as identifiers in its braces."""
        with psycopg.connect(self.dsn(), autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))

    def install(self, dbname):
        """Migrate as the owner, who is no superuser, then give each role a login."""
        self.execute("ALTER DATABASE {} OWNER TO {}", dbname, OWNER)
        migrate.upgrade(self.dsn(dbname, OWNER))
        for role in ROLES:
            self.execute("CREATE ROLE {} LOGIN IN ROLE {}", login_for(role), role)

    @contextmanager
    def database(self, template=None, owner=OWNER):
        """The name of a new database, empty or a clone, which is dropped on exit."""
        name = f"test_{next(_database_numbers)}"
        with DatabaseJanitor(
            host=self.host,
            port=self.port,
            user=self.user,
            password=self.password,
            dbname=name,
            template_dbname=template,
        ):
            self.execute("ALTER DATABASE {} OWNER TO {}", name, owner)
            yield name


@dataclass(frozen=True)
class CitusCluster(Cluster):
    """A running coordinator. The suite makes databases of its own on it and on its workers."""

    workers: tuple = ()
    idle: list = field(default_factory=list)
    made: set = field(default_factory=set)
    keepers: dict = field(default_factory=dict)  # what empties each distributed database

    @property
    def nodes(self):
        return [
            Cluster(host, port, self.user, self.password, "", self.maintenance_dbname)
            for host, port in [(self.host, self.port), *self.workers]
        ]

    def connect(self, dbname):
        return psycopg.connect(self.dsn(dbname), autocommit=True)

    def make_roles(self):
        """On Citus only a superuser can. They stay, since another run may be using them."""
        wanted = {OWNER: "LOGIN CREATEROLE"} | dict.fromkeys(ROLES, "NOLOGIN")
        wanted |= {login_for(role): f"LOGIN IN ROLE {role}" for role in ROLES}
        with self.connect(None) as connection:
            connection.execute(TAKE_TURNS)
            for name, options in wanted.items():
                if not connection.execute("SELECT to_regrole(%s)", [name]).fetchone()[0]:
                    connection.execute(f"CREATE ROLE {name} {options}")

    def create(self, owner=OWNER, citus=True):
        """The name of a new database on every node, without the schema."""
        name = f"turnlog_test_{secrets.token_hex(4)}"
        self.made.add(name)
        for node in self.nodes:
            node.execute("CREATE DATABASE {} OWNER {} TEMPLATE template0", name, owner)
        if citus:
            self.add_citus(name)
        return name

    def add_citus(self, name):
        for node in self.nodes:
            for setting, value in CITUS_SETTINGS.items():
                node.execute(f"ALTER DATABASE {{}} SET citus.{setting} = '{value}'", name)
            with psycopg.connect(node.dsn(name), autocommit=True) as connection:
                connection.execute("CREATE EXTENSION citus")
        # Adding a node rewrites its roles, which all databases share, so runs take turns.
        with self.connect(None) as keeper, self.connect(name) as connection:
            keeper.execute(TAKE_TURNS)
            connection.execute(
                "SELECT citus_set_coordinator_host(%s, %s::int)", [self.host, self.port]
            )
            for worker in self.workers:
                connection.execute("SELECT citus_add_node(%s, %s::int)", worker)
            # A role made in another database is new to Citus here, until an object depends on it.
            connection.execute("CREATE TYPE known AS ENUM ()")
            for role in (OWNER, *ROLES):
                connection.execute(f"ALTER TYPE known OWNER TO {role}")
            connection.execute("DROP TYPE known")

    def drop(self, name):
        self.made.remove(name)
        if name in self.keepers:
            self.keepers.pop(name)[0].close()
        for node in self.nodes:
            node.execute("DROP DATABASE IF EXISTS {} WITH (FORCE)", name)

    def distributed(self):
        name = self.create()
        migrate.upgrade(self.dsn(name, OWNER))
        with psycopg.connect(self.dsn(name, OWNER), autocommit=True) as connection:
            distribute_schema(connection)
        keeper = self.connect(name)
        self.keepers[name] = keeper, keeper.execute(CATALOG_VERSION).fetchone(), migrate.head()
        return name

    def recycle(self, name):
        connection, version, revision = self.keepers[name]
        with suppress(psycopg.OperationalError):  # the test may have ended every connection
            connection.execute(DISCONNECT)
            if connection.execute(CATALOG_VERSION).fetchone() == version:
                connection.execute("TRUNCATE " + connection.execute(TABLES).fetchone()[0])
                connection.execute(
                    "UPDATE turnlog.alembic_version SET version_num = %s", [revision]
                )
                version = connection.execute(CATALOG_VERSION).fetchone()
                self.keepers[name] = connection, version, revision
                self.idle.append(name)
                return
        self.drop(name)

    @contextmanager
    def database(self, template=None, owner=OWNER):
        """Distributing takes seconds, so a database with the schema is emptied and used again."""
        if template is None:
            name, release = self.create(owner), self.drop
        else:
            name, release = self.idle.pop() if self.idle else self.distributed(), self.recycle
        try:
            yield name
        finally:
            release(name)


@contextmanager
def citus_cluster(dsn):
    with psycopg.connect(dsn) as connection:
        info = connection.info
        workers = connection.execute("SELECT * FROM citus_get_active_worker_nodes()").fetchall()
        login = info.host, info.port, info.user, info.password or None
        cluster = CitusCluster(*login, maintenance_dbname=info.dbname, workers=tuple(workers))
    cluster.make_roles()
    try:
        yield cluster
    finally:
        for name in list(cluster.made):
            cluster.drop(name)


@contextmanager
def running_cluster(binaries):
    """A cluster with the owner's login and nothing else. Each xdist worker has its own."""
    if CITUS_DSN:
        with citus_cluster(CITUS_DSN) as cluster:
            yield cluster
        return
    with LocalServer.temporary(SETTINGS, binaries) as server:
        cluster = Cluster(str(server.socket_directory))
        cluster.execute("CREATE ROLE {} LOGIN CREATEROLE", OWNER)
        yield cluster


def install_template(host, port, user, password, dbname, **_):
    """pytest-postgresql's loader for the database that every test clones."""
    Cluster(host, port, user, password).install(dbname)
