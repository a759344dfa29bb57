"""The PostgreSQL cluster that the suite runs on, and the logins and databases it makes there."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo
from pytest_postgresql.janitor import DatabaseJanitor

from turnlog import migrate
from turnlog.local import LocalServer
from turnlog.local.server import PORT, SUPERUSER

OWNER = "app_owner"
ROLES = ("turnlog_ui", "turnlog_service", "turnlog_admin")
# Tests of durability start servers of their own.
SETTINGS = {"fsync": "off", "full_page_writes": "off", "max_connections": 200}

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


@contextmanager
def running_cluster(binaries):
    """A cluster with the owner's login and nothing else. Each xdist worker has its own."""
    with LocalServer.temporary(SETTINGS, binaries) as server:
        cluster = Cluster(str(server.socket_directory))
        cluster.execute("CREATE ROLE {} LOGIN CREATEROLE", OWNER)
        yield cluster


def install_template(host, port, user, password, dbname, **_):
    """pytest-postgresql's loader for the database that every test clones."""
    Cluster(host, port, user, password).install(dbname)
