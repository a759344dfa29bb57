"""Running PostgreSQL's programs, which refuse to run as root."""

import os
import subprocess
from pathlib import Path
from typing import Any

from turnlog.errors import TurnlogError


class LocalServerError(TurnlogError):
    """A private server could not be installed, started or stopped."""


def is_root() -> bool:
    return os.geteuid() == 0


def server_account() -> dict[str, Any]:
    """The `subprocess` arguments that run a program as the account that owns private servers."""
    if not is_root():
        return {}
    import pwd  # Unix only, and the commands must load on Windows when given a DSN.

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def run_program(program: Path, *arguments: str | Path) -> str:
    """Run a program as the server's account, blind to PG* variables, and return its output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    try:
        done = subprocess.run(
            [program, *arguments],
            cwd="/",
            env=environment | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            **server_account(),
        )
    except OSError as error:
        who = " as the user nobody" if is_root() else ""
        raise LocalServerError(f"cannot run {program}{who}: {error.strerror}") from error
    if done.returncode != 0:
        raise LocalServerError(f"{program.name} failed: {(done.stderr or done.stdout).strip()}")
    return str(done.stdout)
