"""The schema's functions as the catalog lists them, so that no test can overlook a new one."""

import json
from dataclasses import dataclass

import psycopg
from psycopg import sql
from psycopg.rows import class_row

FUNCTIONS = """
SELECT p.oid, p.proname AS name, p.prosecdef AS definer, coalesce(p.proconfig, '{}') AS settings,
       obj_description(p.oid, 'pg_proc') AS comment, p.pronargs - p.pronargdefaults AS required,
       coalesce(p.proargnames[1:p.pronargs], '{}') AS parameters, p.provariadic <> 0 AS variadic,
       ARRAY(SELECT format_type(t, NULL) FROM unnest(p.proargtypes) t) AS types,
       ARRAY(SELECT r.rolname::text FROM pg_roles r
             WHERE r.rolname IN ('turnlog_ui', 'turnlog_service', 'turnlog_admin')
               AND has_function_privilege(r.oid, p.oid, 'EXECUTE')) AS roles
FROM pg_proc p WHERE p.pronamespace = 'turnlog'::regnamespace ORDER BY p.proname
"""
DELTA = {"text": "Hi"}


@dataclass
class Function:
    oid: int
    name: str
    definer: bool
    settings: list
    comment: str | None
    required: int
    parameters: list
    variadic: bool
    types: list
    roles: list

    def call(self, values):
        """A query for its rows as text. A parameter not in `values` is its default, or NULL."""
        # Subqueries, because a strict function of a NULL constant is folded away unchecked.
        arguments = [
            sql.SQL("{} => (SELECT {}::{})").format(
                sql.Identifier(name), values.get(name), sql.SQL(type)
            )
            for number, (name, type) in enumerate(zip(self.parameters, self.types, strict=True))
            if name in values or number < self.required
        ]
        if self.variadic:
            arguments[-1] = sql.SQL("VARIADIC ") + arguments[-1]
        return sql.SQL("SELECT turnlog.{}({})::text").format(
            sql.Identifier(self.name), sql.SQL(", ").join(arguments)
        )


def functions(db):
    return db.cursor(row_factory=class_row(Function)).execute(FUNCTIONS).fetchall()


def sample_arguments(task, filled):
    """By parameter name, values with which each function does its work on a filled task."""
    return {
        "task_id": task,
        "new_task_id": "copy",
        "turn_id": "working",
        "attempt": filled.attempt,
        "seq": filled.seqs["answer"],
        "messages": '{"role": "assistant", "content": "Hi"}',
        "message": '{"role": "user", "content": "Hi"}',
        "response": '{"usage": {"prompt_tokens": 7}}',
        "event_type": "trace.note",
        "summary": '"So far"',
        "through_turn": "answered",
        "name": "whole",
        "worker": "worker",
        "system": '"Be brief."',
        "call": filled.call,
        "calls": [filled.call],
        "output": '"Sunny"',
        "approved": True,
        "child_task_id": "child",
        "query": "question",
        "data": "{}",
        "events": '[{"event_type": "record", "meta": {"key": "k"}}]',
        "handle": "1.1",
        "sha256": "0",
        "note": "Follow up.",
        "owner": "owner",
        "through_seq": filled.seqs["answer"],
        "task_ids": [task],
        "turns": json.dumps([{"task_id": task, "attempt": filled.attempt, "deltas": [DELTA]}]),
    }


def outcome(connection, query, keep=False):
    """The rows of a query, or the SQLSTATE of its error. Rolled back, unless `keep`."""
    try:
        with connection.transaction(force_rollback=not keep):
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []
    except psycopg.Error as error:
        return error.sqlstate
