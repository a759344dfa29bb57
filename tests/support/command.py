"""Runs the `turnlog` command."""

import subprocess
import sys

from click.testing import CliRunner

from turnlog._tools.cli import main

COMMAND = [sys.executable, "-m", "turnlog"]


def invoke(*arguments, input=None, exit_code=0, env=None):
    """In this process. Any exception that escapes fails the test, as a traceback would."""
    environment = {"COLUMNS": "160"} | (env or {})
    result = CliRunner().invoke(
        main, list(map(str, arguments)), input=input, env=environment, catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result


def spawn(*arguments, **options):
    """In a process of its own, with pipes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **(pipes | options))


def runner(dsn):
    return lambda *arguments, **options: invoke("--dsn", dsn, *arguments, **options)
