"""Reads an xagent database a task at a time, each in a read-only snapshot of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import sql

from turnlog._tools.adopt.rows import Table, Task, parse_rows, parse_time
from turnlog.errors import InvalidInput

_REQUIRED = {
    Table.CHAT: {"id", "task_id", "role", "content", "message_type"},
    Table.TRACE: {"id", "task_id", "event_id", "event_type", "timestamp", "data"},
}
_TASK_COLUMNS = ("user_id", "title", "created_at")
_IDS_A_PAGE = 500

_COLUMNS = """
    SELECT c.relname, array_agg(a.attname::text)
    FROM pg_catalog.pg_class c
    JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid
    WHERE n.nspname = %s AND c.relname = ANY (%s)
    GROUP BY c.relname"""


class Source:
    """xagent's tables in one schema. The connection must be in autocommit mode and its own."""

    def __init__(self, connection: psycopg.Connection[Any], schema: str = "public") -> None:
        self._connection = connection
        connection.read_only = True
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        self._schema = schema
        with self._snapshot():
            found = connection.execute(_COLUMNS, [schema, [*map(str, Table), "tasks"]])
            columns = {name: set(names) for name, names in found}
        for table, required in _REQUIRED.items():
            if missing := sorted(required - columns.get(table, set())):
                lacks = f'column "{missing[0]}" in ' if table in columns else "table "
                raise InvalidInput(f'not an xagent schema: "{schema}" has no {lacks}"{table}"')
        self._tables = [table for table in Table if table in columns]
        self._has_tasks = columns.get("tasks", set()) >= {"id", *_TASK_COLUMNS}

    @contextmanager
    def _snapshot(self) -> Iterator[None]:
        with self._connection.transaction():
            # A row's text is its version, so it must not vary with the session.
            self._connection.execute("SET LOCAL TimeZone = 'UTC'")
            yield

    def _name(self, table: str) -> sql.Identifier:
        return sql.Identifier(self._schema, table)

    def task_ids(self) -> Iterator[int]:
        """Every task, in order, a page at a time."""
        keys = [(str(table), "task_id") for table in self._tables]
        page = sql.SQL("(SELECT DISTINCT {1} FROM {0} WHERE {1} > {2} ORDER BY 1 LIMIT {3})")
        after = -(2**63)
        while True:
            pages = sql.SQL(" UNION ").join(
                page.format(self._name(table), sql.Identifier(key), after, _IDS_A_PAGE)
                for table, key in keys + [("tasks", "id")] * self._has_tasks
            )
            with self._snapshot():
                query = sql.SQL("{} ORDER BY 1 LIMIT {}").format(pages, _IDS_A_PAGE)
                ids = [task_id for (task_id,) in self._connection.execute(query)]
            if not ids:
                return
            yield from ids
            after = ids[-1]

    def read(self, task_id: int) -> Task:
        """One task, with its rows of every table."""
        select = sql.SQL("SELECT {}, t.id, to_json(t.*)::text FROM {} t WHERE t.task_id = {}")
        selects = (select.format(str(table), self._name(table), task_id) for table in self._tables)
        with self._snapshot():
            found = self._connection.execute(
                sql.SQL(" UNION ALL ").join(selects) + sql.SQL(" ORDER BY 1, 2")
            ).fetchall()
            owner, title, created = self._description(task_id)
        created_at = parse_time(created)
        rows = parse_rows([(Table(table), text) for table, _, text in found], created_at)
        details = {key: value for key, value in (("owner", owner), ("title", title)) if value}
        return Task(task_id, details, created_at, rows)

    def _description(self, task_id: int) -> tuple[str | None, str | None, str | None]:
        query = sql.SQL(
            "SELECT user_id::text, title, to_json(created_at) #>> '{{}}' FROM {} WHERE id = {}"
        ).format(self._name("tasks"), task_id)
        found = self._connection.execute(query).fetchone() if self._has_tasks else None
        return found or (None, None, None)
