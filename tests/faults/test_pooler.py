"""PgBouncer in transaction mode, with default Store settings and fewer backends than clients."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anyio
import psycopg
import pytest
from psycopg import pq
from psycopg.conninfo import make_conninfo

import turnlog
from tests.support.cluster import OWNER, login_for
from tests.support.durable import DATABASE, dsn_of, durable_server, wait_until
from tests.support.needs import require
from tests.support.talk import assistant, said, shown, user
from turnlog import migrate
from turnlog.local import server_account

pytestmark = pytest.mark.not_on_citus("starts servers of its own")

SERVICE = login_for("turnlog_service")
TENANTS = ["acme", "globex"] * 3
TURNS = 12  # psycopg prepares a statement after five uses
PORT = 6432  # Only names the socket file.

CONFIGURATION = """
[databases]
* = host={directory}
[pgbouncer]
unix_socket_dir = {directory}
listen_port = {port}
auth_type = trust
auth_file = {directory}/users.txt
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""


@pytest.fixture(scope="module")
def program():
    found = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    require(found, "PgBouncer is not installed")
    return found


@pytest.fixture(scope="module")
def server(program):
    with durable_server() as running:
        yield running
        with turnlog.Store(dsn_of(running)) as owner:
            assert owner.verify() == []


@pytest.fixture(scope="module")
def pooled(program, server):
    """The service's DSN, through PgBouncer."""
    directory = server.socket_directory
    files = {
        "users.txt": f'"{SERVICE}" ""\n"{OWNER}" ""\n',
        "pgbouncer.ini": CONFIGURATION.format(directory=directory, port=PORT),
    }
    for name, text in files.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o644)
    dsn = make_conninfo(host=str(directory), port=PORT, dbname=DATABASE, user=SERVICE)
    command = [program, "--quiet", directory / "pgbouncer.ini"]
    with subprocess.Popen(command, cwd="/", **server_account()) as process:
        try:
            wait_until(lambda: process.poll() or pq.PGconn.ping(dsn.encode()) == pq.Ping.OK)
            assert process.poll() is None
            yield dsn
        finally:
            process.kill()


def test_the_pooler_really_shares_its_backends(pooled):
    clients = [psycopg.connect(pooled, autocommit=True) for _ in range(4)]
    backends = {client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}
    for client in clients:
        client.close()
    assert len(backends) <= 2


def test_stores_of_two_tenants_keep_apart(pooled):
    def converse(number, tenant):
        task, neighbour, held = f"sync{number}", f"sync{number ^ 1}", None
        with turnlog.Store(pooled, tenant) as store:
            for turn in range(1, TURNS + 1):
                store.submit(task, user(tenant))
                claim = store.claim("worker", 3600, task_id=task)
                store.append(task, assistant(tenant), attempt=claim.attempt)
                store.complete(task, claim.turn_id, claim.attempt)
                held = store.context(task, held=held)
                expected = [("user", tenant), ("assistant", tenant)] * turn
                assert said(held) == shown(store, task) == expected
                assert said(store.context(neighbour)) == shown(store, neighbour) == []
                assert {listed.preview for listed in store.tasks()} == {tenant}

    with ThreadPoolExecutor(len(TENANTS)) as threads:
        list(threads.map(converse, range(len(TENANTS)), TENANTS))


@pytest.mark.anyio
async def test_async_stores_of_two_tenants_keep_apart(pooled):
    async def converse(store, number):
        for turn in range(1, TURNS + 1):
            await store.append(f"async{number}", user(store.tenant))
            assert said(await store.context(f"async{number}")) == [("user", store.tenant)] * turn
            assert await store.messages(f"async{number ^ 1}") == []

    async with turnlog.AsyncStore(pooled) as store, anyio.create_task_group() as group:
        for number, tenant in enumerate(TENANTS):
            group.start_soon(converse, store.for_tenant(tenant), number)


def test_plain_sql_with_a_local_setting_leaves_no_tenant_on_the_backend(pooled):
    def converse(number, tenant):
        tenants = "SELECT DISTINCT tenant FROM turnlog.messages"
        with psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as connection:
            for _ in range(TURNS):
                with connection.transaction():
                    connection.execute("SELECT set_config('turnlog.tenant', %s, true)", [tenant])
                    turnlog.Store(connection).append(f"sql{number}", user(tenant))
                    assert connection.execute(tenants).fetchall() == [(tenant,)]
                assert connection.execute(tenants).fetchall() == []

    with ThreadPoolExecutor(len(TENANTS)) as threads:
        list(threads.map(converse, range(len(TENANTS)), TENANTS))


def test_migrating_at_boot_works_through_it(pooled):
    assert [migrate.upgrade(make_conninfo(pooled, user=OWNER)) for _ in range(3)] == [False] * 3


@pytest.mark.anyio
async def test_followers_behind_it_poll_and_leave_no_backend_listening(pooled, server):
    direct = make_conninfo(dsn_of(server), user=SERVICE)
    async with turnlog.AsyncStore(pooled) as behind, turnlog.AsyncStore(direct) as beside:
        with turnlog.Store(pooled) as writer, anyio.fail_after(60):
            feeds = behind.follow("followed"), beside.follow("followed", poll=600)
            for text in "123":
                writer.append("followed", user(text))
                assert [(await anext(feed)).redraw[-1].content for feed in feeds] == [text] * 2
        with psycopg.connect(pooled, autocommit=True, prepare_threshold=None) as client:
            for _ in range(4):
                assert client.execute("SELECT pg_listening_channels()").fetchall() == []
        for feed in feeds:
            await feed.aclose()
