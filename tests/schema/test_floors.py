"""The lowest versions that pyproject.toml allows do work, on the Python that runs the tests."""

import sys

import pytest

from tests.schema.test_packaging import UV, run
from tests.support.needs import CHECKOUT

PROGRAM = """
import asyncio, sys, sqlalchemy, sqlalchemy.orm, psycopg, turnlog, turnlog.tables

dsn, message = sys.argv[1], {"role": "user", "content": "Hi"}
engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))
with sqlalchemy.orm.Session(engine) as session, turnlog.Store(session).transaction() as inside:
    inside.append("rolled back", message)
with turnlog.Store(dsn) as store, store.transaction() as inside:
    inside.append("t", message)

async def follow():
    feed = turnlog.AsyncStore(dsn).follow("t", listen=True)
    print((await anext(feed)).redraw[0].content)

asyncio.run(follow())
"""


@pytest.mark.sweep
@pytest.mark.not_on_citus("migrates a database of its own")
def test_the_lowest_allowed_dependencies_migrate_write_and_read(tmp_path, empty_dsn, monkeypatch):
    run(*UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    lowest = ("--resolution", "lowest-direct", "-r", CHECKOUT / "pyproject.toml")
    run(*UV, "pip", "install", "--python", "env", *lowest, cwd=tmp_path)
    run(*UV, "pip", "install", "--python", "env", "--no-deps", CHECKOUT, cwd=tmp_path)
    monkeypatch.setenv("TURNLOG_DSN", empty_dsn)
    run(tmp_path / "env/bin/turnlog", "migrate", cwd=tmp_path)
    assert run(tmp_path / "env/bin/python", "-c", PROGRAM, empty_dsn, cwd=tmp_path) == "Hi\n"
    run(tmp_path / "env/bin/turnlog", "verify", cwd=tmp_path)
