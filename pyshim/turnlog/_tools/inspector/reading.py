"""What a request reads: its arguments, and one read-only snapshot of the database."""

from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
import psycopg
from flask import current_app, g, request
from psycopg.rows import namedtuple_row
from psycopg_pool import ConnectionPool

from turnlog import Store
from turnlog._tools.serving import serve

T = TypeVar("T")
READERS = 4


def _read_only(connection: psycopg.Connection[Any]) -> None:
    connection.read_only = True
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ


class Database:
    def __init__(self, dsn: str, tenant: str | None) -> None:
        self.tenant = tenant
        self.pool: ConnectionPool[psycopg.Connection[Any]] = ConnectionPool(
            dsn,
            kwargs={
                "client_encoding": "UTF8",
                "prepare_threshold": None,
                "fallback_application_name": "turnlog inspect",
            },
            configure=_read_only,
            check=ConnectionPool.check_connection,
            min_size=1,
            max_size=READERS,
            timeout=10,
            reconnect_timeout=5,
            open=False,
        )


def _database() -> Database:
    database: Database = current_app.extensions["turnlog"]
    return database


def connection() -> psycopg.Connection[Any]:
    if "connection" not in g:
        g.connection = _database().pool.getconn()
        g.connection.execute("SET LOCAL statement_timeout = '60s'")
        serve(g.connection, _database().tenant)
    held: psycopg.Connection[Any] = g.connection
    return held


def release(_: BaseException | None) -> None:
    if connection := g.pop("connection", None):
        try:
            if not connection.closed:
                connection.rollback()
        finally:
            _database().pool.putconn(connection)


def store() -> Store:
    return Store(connection(), _database().tenant)


def select(query: str, *values: Any) -> list[Any]:
    """Rows of the public views and functions, as named tuples."""
    return connection().cursor(row_factory=namedtuple_row).execute(query, values).fetchall()


def now() -> datetime:
    """The database's clock, by which leases lapse."""
    moment: datetime = select("SELECT now()")[0].now
    return moment.astimezone(UTC)


def titles(task_ids: list[str]) -> dict[str, str]:
    query = "SELECT task_id, title FROM turnlog.tasks WHERE task_id = ANY (%s) AND title <> ''"
    return dict(select(query, task_ids))


def last_data(task_id: str, event_type: str) -> Any:
    """The data of the task's last event of a type, if there is one."""
    query = """
        SELECT data FROM turnlog.trace_events
        WHERE task_id = %s AND event_type = %s AND tenant = turnlog.current_tenant()
        ORDER BY seq DESC LIMIT 1
    """
    return next((row.data for row in select(query, task_id, event_type)), None)


def parent_of(task_id: str) -> str | None:
    """The task that spawned a sub-agent's."""
    parent: str | None = (last_data(task_id, "spawned") or {}).get("parent")
    is_child = parent and any(one.task_id == task_id for one in store().subtasks(parent))
    return parent if is_child else None


def arguments(kind: type[T]) -> T:
    """The query string as a dataclass. A field that was left empty counts as not given."""
    given = {name: value for name, value in request.args.items() if value}
    return msgspec.convert(given, kind, strict=False)
