"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from tests.bench.lab import RIVALS_SETTINGS, SETTINGS
from tests.bench.report import print_table


def processor():
    details = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return found[1] if found else platform.processor()


def fsync_milliseconds(directory):
    samples = []
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(100):
            started = time.perf_counter()
            os.pwrite(file.fileno(), os.urandom(8192), 0)
            os.fsync(file.fileno())
            samples.append((time.perf_counter() - started) * 1000)
    return statistics.median(samples)


def _listed(settings):
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def print_machine(lab):
    packages = ["turnlog", "psycopg", "sqlalchemy"]
    packages += [package for peer in lab.peers for package in peer.packages]
    packages += ["dbos"] if lab.with_dbos else []
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rows = [
        ["processor", f"{processor()}, {os.cpu_count()} cores"],
        ["memory", f"{memory / 2**30:.0f} GiB"],
        ["8 KB write and fsync", f"{fsync_milliseconds(lab.server.directory):.2f} ms"],
        ["load average at the start", f"{os.getloadavg()[0]:.1f}"],
        ["system", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"],
        ["server", lab.server.run("postgres", "--version").strip()],
        ["settings", f"{_listed(SETTINGS)}; Unix socket"],
        [
            "for the peers and the bare table",
            f"{_listed(RIVALS_SETTINGS)}, so small tables are read by index",
        ],
        ["packages", ", ".join(f"{name} {version(name)}" for name in dict.fromkeys(packages))],
    ]
    print_table("Machine", ["", ""], rows)
