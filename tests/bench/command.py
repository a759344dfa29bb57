"""Running the `turnlog` command as a user does."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

COMMAND = Path(sysconfig.get_path("scripts")) / "turnlog"
# A child inherits its parent's peak memory, so a small process in between does the measuring.
METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
PEAK_UNITS_A_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


def run_command(dsn, *arguments):
    """The command's milliseconds, start-up included, and its peak memory in megabytes."""
    done = subprocess.run(
        [sys.executable, "-c", METER, COMMAND, *arguments],
        # An installed package starts from bytecode.
        env=os.environ | {"TURNLOG_DSN": dsn, "PYTHONDONTWRITEBYTECODE": ""},
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise RuntimeError(f"turnlog {arguments[0]} failed:\n{done.stderr}")
    seconds, peak = map(float, done.stdout.split())
    return seconds * 1000, peak / PEAK_UNITS_A_MEGABYTE
