"""Reads stored conversations as text.

It reads the log and not the context. The context holds repairs, summaries and failure lines that
are for the model alone, and an import would take them for the user's words.
"""

import json
from collections.abc import Iterator
from typing import Any

import psycopg

from turnlog.files.conversation import Conversation, Entry, as_object, object_fields
from turnlog.serving import serve

# In conversation order. Meta goes with each message, because it is what gates or hides one.
_ENTRIES = """
SELECT h.format, h.data::text, h.meta::text, h.seq
FROM turnlog.history(%(task)s, tenant => %(tenant)s) h
JOIN (SELECT e.turn_id, min(e.seq) AS opened
      FROM turnlog.list_events(%(task)s, tenant => %(tenant)s) e GROUP BY e.turn_id) t
USING (turn_id)
ORDER BY h.turn_id <> '~0', t.opened, h.seq
"""
# Not joined to the above, or Citus would send its functions to a worker.
_TYPES = """
SELECT message_seq, message_type FROM turnlog.transcript
WHERE task_id = %s AND message_type IS NOT NULL
"""
_TASKS = "SELECT task_id FROM turnlog.list_tasks(tenant => %s) ORDER BY created_at, task_id"


def _typed(meta: str | None, message_type: str | None) -> str:
    """A reply may have its type from the deltas before it, and those are not exported."""
    if message_type is None or "message_type" in (fields := object_fields(meta or "{}")):
        return meta or "null"
    return as_object(fields | {"message_type": json.dumps(message_type)})


def stored_conversation(
    connection: psycopg.Connection[Any], task_id: str, tenant: str | None
) -> Conversation:
    """A task's messages that nothing has hidden, as they were appended."""
    with connection.transaction():
        serve(connection, tenant)
        rows = connection.execute(_ENTRIES, {"task": task_id, "tenant": tenant})
        types = dict(connection.execute(_TYPES, [task_id]).fetchall())
        entries = [
            Entry(format, data, _typed(meta, types.get(seq))) for format, data, meta, seq in rows
        ]
    return Conversation(task_id, entries)


def tenant_tasks(connection: psycopg.Connection[Any], tenant: str | None) -> Iterator[str]:
    """Stream a tenant's task ids, oldest first. Needs an open transaction."""
    with connection.cursor("turnlog_export") as cursor:
        for (task_id,) in cursor.execute(_TASKS, [tenant]):
            yield task_id
