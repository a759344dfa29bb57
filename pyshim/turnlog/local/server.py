"""One PostgreSQL server in one directory, reachable only through a private socket."""

import hashlib
import os
import shlex
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from psycopg import pq
from psycopg.conninfo import make_conninfo

from turnlog.local.binaries import find_binaries, major_version
from turnlog.local.process import LocalServerError, run_program, server_account

SUPERUSER = "postgres"
PORT = 5432  # Only names the socket file: nothing listens on TCP.
WAIT_SECONDS = 120
MAX_SOCKET_DIRECTORY_BYTES = 85  # A socket's whole path may have 103 bytes on macOS.
# What PostgreSQL says while the processes of a killed server are still on their way out.
STILL_EXITING = ("is still in use", 'lock file "postmaster.pid" already exists')


class LocalServer:
    """A server that outlives the process that starts it. Safe to start from many at once.

    `settings` are PostgreSQL settings, and take effect when the server next starts.
    """

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, object] | None = None,
        binaries: Path | None = None,
    ) -> None:
        self.directory = directory.expanduser().resolve()
        self.settings = dict(settings or {})
        self._chosen_binaries = binaries
        self._private = self.directory / "server"
        self.data = self._private / "data"
        self.log = self._private / "server.log"
        self.socket_directory = _socket_directory(self._private)

    @classmethod
    @contextmanager
    def temporary(
        cls, settings: Mapping[str, object] | None = None, binaries: Path | None = None
    ) -> Iterator[Self]:
        """A started server that is stopped and deleted on exit."""
        with tempfile.TemporaryDirectory(prefix="turnlog-") as directory:
            server = cls(Path(directory), settings, binaries)
            try:
                server.start()
                yield server
            finally:
                server.stop("immediate")

    def dsn(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        """The same across restarts. The empty values shut out PGHOSTADDR and PGOPTIONS."""
        host = str(self.socket_directory)
        return make_conninfo(
            host=host, port=PORT, dbname=dbname, user=user, hostaddr="", options=""
        )

    @cached_property
    def binaries(self) -> Path:
        """The directory of this server's programs, whose version must be that of its data."""
        version_file = self.data / "PG_VERSION"
        major = int(version_file.read_text()) if version_file.exists() else None
        binaries = self._chosen_binaries or find_binaries(major)
        if major not in (None, major_version(binaries)):
            raise LocalServerError(
                f"the data in {self.data} is PostgreSQL {major}'s, and {binaries} is another "
                "version: unset TURNLOG_POSTGRES, or set TURNLOG_HOME to a new directory"
            )
        return binaries

    @property
    def pid(self) -> int | None:
        """The postmaster's process id, or None when the server is down."""
        # After a crash or a reboot the file may name someone else's process, so ask the socket.
        if self._ping() not in (pq.Ping.OK, pq.Ping.REJECT):
            return None
        return int((self.data / "postmaster.pid").read_bytes().split()[0])

    def init(self) -> None:
        """Create the data directory, unless it is there."""
        with self._exclusive():
            self._init()

    def start(self) -> None:
        """Return once the server accepts connections, creating it and starting it if need be."""
        with self._exclusive():
            self._init()
            deadline = time.monotonic() + WAIT_SECONDS
            while (state := self._ping()) != pq.Ping.OK:
                if state == pq.Ping.NO_ATTEMPT:
                    raise LocalServerError("libpq refuses the PG* variables in the environment")
                if time.monotonic() > deadline:
                    raise LocalServerError(f"PostgreSQL did not become ready: see {self.log}")
                if state == pq.Ping.REJECT or not self._launch():
                    time.sleep(0.1)

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """Stop the server if it runs. "immediate" skips the checkpoint, as a crash does."""
        if self.pid is None:
            return
        with self._exclusive():
            if self.pid is not None:
                self._pg_ctl("stop", "--mode", mode)

    def run(self, program: str, *arguments: str | Path) -> str:
        """Run one of PostgreSQL's programs as the server's account, and return its output."""
        self._make_directories()
        return run_program(self.binaries / program, *arguments)

    def _ping(self) -> int:
        return pq.PGconn.ping(make_conninfo(self.dsn(), connect_timeout=10).encode())

    def _pg_ctl(self, *arguments: str | Path) -> None:
        self.run("pg_ctl", *arguments, "--pgdata", self.data, "--wait", f"-t{WAIT_SECONDS}")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._make_directories()
        with FileLock(self.directory / "server.lock"):
            yield

    def _make_directories(self) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            if server_account():
                _let_others_pass(self.directory)
            _make_private(self._private)
            _make_private(self.socket_directory)
        except OSError as error:
            raise LocalServerError(f"cannot keep a server in {self.directory}: {error}") from error

    def _init(self) -> None:
        if self.data.exists():
            return
        # Built aside and renamed, so that an interrupted initdb leaves no half-made server.
        draft = self._private / "data.new"
        shutil.rmtree(draft, ignore_errors=True)
        options = ["--encoding=UTF8", "--no-locale", "--auth-local=trust", "--auth-host=reject"]
        if self.settings.get("fsync") == "off":
            options.append("--no-sync")
        self.run("initdb", "--pgdata", draft, "--username", SUPERUSER, *options)
        draft.rename(self.data)

    def _launch(self) -> bool:
        """Start the postmaster. False when an earlier one is in the way for the moment."""
        quoted_socket = str(self.socket_directory).replace('"', '""')
        settings = self.settings | {
            "listen_addresses": "",
            "port": PORT,
            "unix_socket_directories": f'"{quoted_socket}"',
        }
        options = shlex.join(f"--{name}={value}" for name, value in settings.items())
        logged = self.log.stat().st_size if self.log.exists() else 0
        try:
            self._pg_ctl("start", "--log", self.log, "--options", options)
        except LocalServerError as error:
            if not self.log.exists():
                raise
            with self.log.open("rb") as log:
                log.seek(logged)
                cause = log.read().decode(errors="replace").strip()
            if any(phrase in cause for phrase in STILL_EXITING):
                return False
            raise LocalServerError(f"PostgreSQL did not start: {cause or error}") from error
        return True


def _socket_directory(preferred: Path) -> Path:
    """`preferred`, or a stand-in when it is too long for a socket or libpq would split it."""
    name = os.fsencode(preferred)
    if len(name) <= MAX_SOCKET_DIRECTORY_BYTES and b"," not in name:
        return preferred
    return Path("/tmp") / f"turnlog-{hashlib.sha256(name).hexdigest()[:16]}"


def _let_others_pass(directory: Path) -> None:
    """Open the way for the server's account, but change nothing above `directory`."""
    for parent in directory.parents:
        if not parent.stat().st_mode & stat.S_IXOTH:
            raise LocalServerError(
                f"PostgreSQL does not run as root, and the user nobody cannot enter {parent}: "
                "set TURNLOG_HOME to a directory outside it"
            )
    directory.chmod(directory.stat().st_mode | stat.S_IXOTH)


def _make_private(directory: Path) -> None:
    """The socket takes no password, so its directory is all that keeps other users out."""
    directory.mkdir(mode=0o700, exist_ok=True)
    account = server_account()
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid not in (os.geteuid(), account.get("user")):
        raise LocalServerError(f"{directory} belongs to another user, or is a link")
    directory.chmod(0o700)
    if account:
        os.chown(directory, account["user"], account["group"])
