"""The private PostgreSQL that runs when no DSN is given."""

import os
import signal
import stat
import subprocess
import sys

import psycopg
import pytest

from tests.support.needs import require
from turnlog.local import LocalServer, LocalServerError, find_binaries, private_dsn, private_server
from turnlog.local.binaries import major_version

pytestmark = pytest.mark.not_on_citus("starts servers of its own")

QUICK = {"fsync": "off"}


def ask(dsn, query):
    with psycopg.connect(dsn, autocommit=True) as connection:
        return connection.execute(query).fetchone()[0]


def remember(dsn, text):
    with psycopg.connect(dsn) as connection:
        connection.execute("CREATE TABLE notes (note text)")
        connection.execute("INSERT INTO notes VALUES (%s)", [text])


@pytest.fixture
def server():
    with LocalServer.temporary(QUICK) as started:
        yield started


def test_data_is_kept_between_commands(private_home):
    dsn = private_dsn()
    remember(dsn, "café 🙂")
    private_server().stop()
    assert private_server().pid is None
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(dsn)
    assert private_dsn() == dsn
    assert ask(dsn, "TABLE notes") == "café 🙂"
    assert ask(dsn, "SHOW server_encoding") == "UTF8"
    assert ask(dsn, "SHOW fsync") == "on"


def test_commands_that_start_together_share_one_server(private_home):
    code = "from turnlog.local import *; private_dsn(); print(private_server().pid)"
    commands = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)
    ]
    pids = [int(command.communicate()[0]) for command in commands]
    assert pids == [private_server().pid] * 4


def test_only_a_private_socket_listens(server):
    assert ask(server.dsn(), "SHOW listen_addresses") == ""
    assert ask(server.dsn(), "SHOW unix_socket_directories") == f'"{server.socket_directory}"'
    assert stat.S_IMODE(server.socket_directory.stat().st_mode) == 0o700


def test_pg_variables_lead_nowhere_else(server, private_home, monkeypatch):
    elsewhere = {
        "PGDATA": server.data,
        "PGHOST": server.socket_directory,
        "PGHOSTADDR": "not an address",
        "PGPORT": 1,
        "PGUSER": "someone",
        "PGDATABASE": "template1",
        "PGOPTIONS": "-c default_transaction_read_only=on",
    }
    for name, value in elsewhere.items():
        monkeypatch.setenv(name, str(value))
    dsn = private_dsn()
    remember(dsn, "here")
    assert ask(dsn, "SHOW data_directory") == str(private_server().data)
    private_server().stop()
    assert ask(server.dsn(), "SELECT to_regclass('notes')") is None


def test_settings_apply_at_the_next_start(server):
    server.settings |= {"wal_level": "logical", "cluster_name": "it's $HOME"}
    server.stop()
    server.start()
    assert ask(server.dsn(), "SHOW wal_level") == "logical"
    assert ask(server.dsn(), "SHOW cluster_name") == "it's $HOME"


def test_a_server_that_cannot_start_says_why(server):
    server.stop()
    server.settings["no_such_setting"] = 1
    with pytest.raises(LocalServerError, match="no_such_setting"):
        server.start()


def test_a_killed_server_starts_again_with_its_data(server):
    remember(server.dsn(), "kept")
    killed = server.pid
    with psycopg.connect(server.dsn(), autocommit=True):
        os.kill(killed, signal.SIGKILL)
        server.start()
    assert server.pid not in (None, killed)
    assert ask(server.dsn(), "TABLE notes") == "kept"


def test_a_stale_pid_file_never_gets_another_server_stopped(server, private_home):
    stale = LocalServer(private_home, QUICK)
    stale.init()
    (stale.data / "postmaster.pid").write_bytes((server.data / "postmaster.pid").read_bytes())
    stale.stop()
    assert stale.pid is None
    assert ask(server.dsn(), "SELECT 1") == 1


@pytest.mark.parametrize("name", ["it's a café", "a,b", "long" * 30])
def test_any_directory_name_will_do(private_home, name):
    private_home.chmod(0o711)
    server = LocalServer(private_home / name, QUICK)
    try:
        server.start()
        assert ask(server.dsn(), "SHOW data_directory") == str(server.data)
    finally:
        server.stop()
        if not server.socket_directory.is_relative_to(server.directory):
            server.socket_directory.rmdir()


def test_an_interrupted_creation_is_done_again(private_home):
    server = LocalServer(private_home, QUICK)
    server.init()
    (server.data / "PG_VERSION").unlink()
    server.data.rename(server.data.with_name("data.new"))
    server.start()
    assert ask(server.dsn(), "SELECT 1") == 1


def test_data_of_another_version_is_named_and_kept(private_home, pg_bin):
    LocalServer(private_home, QUICK).init()
    server = LocalServer(private_home, binaries=pg_bin)
    (server.data / "PG_VERSION").write_text("99\n")
    with pytest.raises(LocalServerError, match="PostgreSQL 99's"):
        server.start()
    assert (server.data / "PG_VERSION").read_text() == "99\n"


def test_root_is_told_when_the_server_cannot_enter_the_directory(private_home):
    require(os.geteuid() == 0, "this test needs root")
    with pytest.raises(LocalServerError, match="set TURNLOG_HOME"):
        LocalServer(private_home / "inside").start()
    assert stat.S_IMODE(private_home.stat().st_mode) == 0o700


def test_the_version_is_chosen_by_number_or_by_directory(pg_bin, monkeypatch):
    major = major_version(pg_bin)
    monkeypatch.setenv("TURNLOG_POSTGRES", str(major))
    assert major_version(find_binaries()) == major
    monkeypatch.setenv("TURNLOG_POSTGRES", str(pg_bin))
    assert find_binaries() == pg_bin.resolve()


@pytest.mark.parametrize(
    ("choice", "cause"), [("14", "15 or later"), ("/no/such/bin", "cannot run /no/such/bin")]
)
def test_a_bad_choice_of_version_is_named(monkeypatch, choice, cause):
    monkeypatch.setenv("TURNLOG_POSTGRES", choice)
    with pytest.raises(LocalServerError, match=cause):
        find_binaries()
