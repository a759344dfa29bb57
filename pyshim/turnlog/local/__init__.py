"""A private PostgreSQL for the command line, the demo, the tests and the benchmark."""

import os
from pathlib import Path

import platformdirs

from turnlog.local.binaries import find_binaries
from turnlog.local.process import LocalServerError, is_root, server_account
from turnlog.local.server import LocalServer

__all__ = [
    "LocalServer",
    "LocalServerError",
    "find_binaries",
    "private_dsn",
    "private_server",
    "server_account",
]


def private_server() -> LocalServer:
    """This user's own server, running or not. TURNLOG_HOME says where it keeps its data."""
    # Root's server runs under another account, which cannot enter root's home.
    default = Path("/var/lib/turnlog") if is_root() else platformdirs.user_data_path("turnlog")
    return LocalServer(Path(os.environ.get("TURNLOG_HOME") or default))


def private_dsn() -> str:
    """The DSN of this user's own server, which is created and started if need be."""
    server = private_server()
    server.start()
    return server.dsn()
