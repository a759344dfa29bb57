"""What every section works with: the server, fresh databases, the sizes and the report."""

from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import psycopg

from tests.bench.chats.script import Load
from tests.bench.report import Report
from tests.bench.text import Author
from tests.support.cluster import OWNER, Cluster, login_for
from turnlog.local import LocalServer

SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
}
TEMPLATE = "turnlog"
# These tables are small, so the planner would scan them where a real service's use an index.
# turnlog's functions set the same for themselves, so its databases are left as they come.
RIVALS_SETTINGS = {"enable_seqscan": "off", "jit": "off"}


@dataclass(frozen=True)
class Database:
    cluster: Cluster
    name: str

    @property
    def superuser(self):
        return self.cluster.dsn(self.name)

    @property
    def owner(self):
        return self.cluster.dsn(self.name, OWNER)

    @property
    def service(self):
        return self.cluster.dsn(self.name, login_for("turnlog_service"))

    @property
    def admin(self):
        return self.cluster.dsn(self.name, login_for("turnlog_admin"))

    def execute(self, statement, values=None):
        """Run a statement as the superuser, and return its first value if it has one."""
        with psycopg.connect(self.superuser, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchone()[0] if cursor.description else None

    def settle(self):
        """Do now what autovacuum would do in the middle of a measurement."""
        self.execute("VACUUM ANALYZE")


@dataclass
class Lab:
    server: LocalServer
    cluster: Cluster
    peers: list
    scale: float
    effort: float
    load: Load = field(default_factory=Load)
    with_dbos: bool = False
    report: Report = field(default_factory=Report)
    author: Author = field(default_factory=Author)

    def size(self, stated, least=1):
        return max(least, round(stated * self.scale))

    def rounds(self, usual):
        return max(1, round(usual * self.effort))

    @contextmanager
    def database(self, migrated=True):
        with self.cluster.database(TEMPLATE if migrated else None) as name:
            if not migrated:
                for setting, value in RIVALS_SETTINGS.items():
                    self.cluster.execute(f"ALTER DATABASE {{}} SET {setting} = {value}", name)
            yield Database(self.cluster, name)

    @asynccontextmanager
    async def opened(self, contenders):
        """The contenders, each connected to a new database of its own."""
        async with AsyncExitStack() as stack:
            for contender in contenders:
                contender.database = stack.enter_context(self.database(contender.migrated))
                await contender.open(stack)
            yield contenders


@contextmanager
def running_lab(peers, scale, effort):
    with LocalServer.temporary(SETTINGS) as server:
        cluster = Cluster(str(server.socket_directory))
        cluster.execute("CREATE ROLE {} LOGIN CREATEROLE", OWNER)
        cluster.execute("CREATE DATABASE {}", TEMPLATE)
        cluster.install(TEMPLATE)
        yield Lab(server, cluster, peers, scale, effort)
