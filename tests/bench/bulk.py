"""Filling a database quickly."""

import psycopg
from psycopg import sql

from tests.bench.text import flatten

TURNS_A_BATCH = 500
TASK_TABLES = """
SELECT c.relname, array_agg(a.attname::text) FILTER (WHERE a.attname <> 'task_id')
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'r'
  AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
GROUP BY 1 HAVING bool_or(a.attname = 'task_id')"""
COPY_ROWS = """
WITH original AS MATERIALIZED (SELECT {columns} FROM turnlog.{table} WHERE task_id = %(task)s),
     copy AS (SELECT md5(%(task)s || n) AS id FROM generate_series(1, %(copies)s) n ORDER BY 1)
INSERT INTO turnlog.{table} (task_id, {columns})
SELECT copy.id, original.* FROM copy, original"""


def write_turns(store, task, turns):
    """Append through the trigger, as a service does."""
    for start in range(0, len(turns), TURNS_A_BATCH):
        store.append(task, flatten(turns[start : start + TURNS_A_BATCH]))


def copy_task(database, task, copies):
    """Repeat a task's rows in every table under new ids, as a superuser with triggers off.

    Returns the id of one copy.
    """
    with psycopg.connect(database.superuser) as connection:
        connection.execute("SET session_replication_role = replica")
        for table, columns in connection.execute(TASK_TABLES).fetchall():
            statement = sql.SQL(COPY_ROWS).format(
                table=sql.Identifier(table),
                columns=sql.SQL(", ").join(map(sql.Identifier, columns)),
            )
            connection.execute(statement, {"task": task, "copies": copies})
        return connection.execute("SELECT md5(%s || '1')", [task]).fetchone()[0]
