"""The work that an upgrade leaves for after its commit. For psql, migrations/steps/later.sql."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import psycopg
from psycopg import errors

Connection = psycopg.Connection[Any]
Report = Callable[[int, str], None]
Progress = Callable[[int], AbstractContextManager[Report]]
"""Given the number of tasks, yields a function of how many are done, and that in words."""

PATIENCE_SECONDS = 60.0

_CLAIM = "SELECT pg_try_advisory_xact_lock(hashtext('turnlog.finish_upgrade'))"
# Whether this login can do anything about it: a standby or a service's login cannot.
_MAY_WORK = """
SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = 'turnlog' AND c.relname = %s AND pg_has_role(c.relowner, 'USAGE')
  AND NOT current_setting('transaction_read_only')::boolean"""
_TASKS_LEFT = "SELECT count(*) FROM turnlog.task_heads WHERE task_id > %s AND task_id <= %s"

log = logging.getLogger("turnlog.migrate")


def is_left(db: Connection) -> bool:
    return _has(db, "_later_commands") or _tasks_left(db) is not None


def claim(holder: Connection) -> bool:
    """Whether the work is ours, for as long as the transaction of `holder` lasts.

    It has a connection of its own, because a pooler would keep a session's lock for good.
    """
    holder.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # so it keeps no snapshot
    holder.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    return holder.execute(_CLAIM).fetchone() == (True,)


def finish(db: Connection, progress: Progress) -> None:
    """`db` is in autocommit mode. Each step commits, so the next run goes on from there."""
    if _has(db, "_later_commands"):
        for (command,) in db.execute("TABLE turnlog._later_commands").fetchall():
            db.execute(command)
    if (total := _tasks_left(db)) is None:
        return
    with progress(total) as report:
        done = 0
        while not _next_task(db):
            done += 1
            report(done, f"{done:,} of {total:,} tasks")


def _next_task(db: Connection) -> bool:
    """Whether to stop. One task to a transaction, so no writer waits for another task's work."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(errors.LockNotAvailable, errors.DeadlockDetected), db.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            db.execute("SET LOCAL synchronous_commit = off")  # a lost step is done again
            db.execute("SET LOCAL citus.propagate_set_commands = local")  # the wait is a worker's
            db.execute("SET LOCAL lock_timeout = '500ms'")
            return db.execute("SELECT turnlog.finish_upgrade(1)").fetchone() == (True,)
    log.warning(
        "The schema is ready for use, but another transaction keeps a task locked: "
        "migrate again when it has ended, to bring the remaining tasks up to date."
    )
    return True


def _has(db: Connection, relation: str) -> bool:
    return db.execute(_MAY_WORK, [relation]).fetchone() is not None


def _tasks_left(db: Connection) -> int | None:
    if not _has(db, "upgrade_progress"):
        return None
    bounds = db.execute("SELECT after_task, through_task FROM turnlog.upgrade_progress").fetchone()
    return None if bounds is None else int(db.execute(_TASKS_LEFT, bounds).fetchall()[0][0])
