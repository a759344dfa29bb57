"""A copy of the project's schema, which a test may edit and release."""

import shutil
import subprocess
import sys

from tests.support.needs import CHECKOUT
from turnlog import migrate
from turnlog._schema.sources import Sources


def release(tree, *arguments):
    command = [sys.executable, "migrations/release.py", *arguments]
    return subprocess.run(command, cwd=tree, capture_output=True, text=True)


def copy_project(tree, monkeypatch):
    """`migrate` then works from `tree`, whose newest revision is not released."""
    for folder in ("migrations", "sql"):
        shutil.copytree(CHECKOUT / folder, tree / folder)
    monkeypatch.setattr(migrate, "ROOT", tree)
    if migrate.head() in Sources(tree).released():
        release(tree, "next", "Say something").check_returncode()
