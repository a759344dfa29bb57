"""Goes through the source task by task. Each task is one transaction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psycopg

from turnlog import errors
from turnlog._tools.adopt import copies
from turnlog._tools.adopt.catch_up import catch_up
from turnlog._tools.adopt.events import Events
from turnlog._tools.adopt.gate import extend_gate, require_admin
from turnlog._tools.adopt.ledger import Mark
from turnlog._tools.adopt.plan import plan_task
from turnlog._tools.adopt.report import Result
from turnlog._tools.adopt.rows import Task, fingerprint
from turnlog._tools.adopt.source import Source
from turnlog._tools.serving import serve

# Two runs take turns at a task, and each reads the source only when its turn has come.
_BEGIN_TASK = "SELECT pg_advisory_xact_lock(hashtextextended('turnlog adopt ' || %s, 0))"
_TOO_DEEP = "one of its rows nests too deeply to be read"


def survey_tasks(source: Source) -> Iterator[Result]:
    """The dry run."""
    for task_id in source.task_ids():
        try:
            task = source.read(task_id)
            plan_task(task)
        except RecursionError:
            yield Result(task_id, "refused", reason=_TOO_DEEP)
        else:
            yield Result(task_id, "surveyed", task.rows)


def adopt_tasks(
    source: Source, connection: psycopg.Connection[Any], tenant: str | None = None
) -> Iterator[Result]:
    """Adopt each task, or leave it as it was and say why. `connection` is in autocommit mode."""
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    require_admin(connection)
    for task_id in source.task_ids():
        yield _try_task(source, connection, tenant, task_id)


def _try_task(
    source: Source, connection: psycopg.Connection[Any], tenant: str | None, task_id: int
) -> Result:
    try:
        with connection.transaction():
            serve(connection, tenant)
            connection.execute(_BEGIN_TASK, [str(task_id)])
            return _adopt(Events(connection, str(task_id)), source.read(task_id))
    except RecursionError:
        return Result(task_id, "refused", reason=_TOO_DEEP)
    except errors.TurnlogError as refusal:
        return Result(task_id, "refused", reason=str(refusal))
    except psycopg.Error as error:
        if not (error.sqlstate or "").startswith("TL"):
            raise
        return Result(task_id, "refused", reason=error.diag.message_primary)


def _adopt(events: Events, task: Task) -> Result:
    ledger = events.ledger
    if events.erased:
        return Result(task.id, "erased")
    if ledger.seq and not ledger.adopted:
        raise errors.WrongState("turnlog has another conversation with this id")
    if task.details and ledger.title != (title := fingerprint(task.details)):
        events.add(Mark.TITLE, title, "task_described", task.details, task.created_at)

    withdrawn, expired = copies.vanished(events, task)
    # Retention empties xagent's trace table. What it held has happened all the same.
    recalled = copies.recall(events, task, expired)
    plan = plan_task(replace(task, rows=task.rows + recalled))
    changed = copies.uncopied(events, task)
    if changed or withdrawn:
        keep_because = None
        if ledger.continued:
            keep_because = "the conversation has since been written to in turnlog"
        elif len(recalled) < len(expired):
            keep_because = "their traces are gone from both databases"
        extend_gate(events.connection, plan.gated_types)
        catch_up(events, plan, keep_because)
        copies.copy_rows(events, changed, withdrawn)
    added = events.flush()
    return Result(task.id, "adopted" if added else "unchanged", task.rows, added)
