"""Reads stored conversations as text.

It reads the log and not the context. The context holds repairs, summaries and failure lines that
are for the model alone, and an import would take them for the user's words.
"""

from collections.abc import Iterator
from typing import Any

import psycopg

from turnlog._tools.files.conversation import Conversation, Entry

# Meta goes with each message, because it is what gates or hides one.
_ENTRIES = "SELECT format, data::text, coalesce(meta::text, 'null') FROM turnlog.export(%s, %s)"
_CONFIGURED = "SELECT turnlog.configured(%s, %s)::text"
_TASKS = "SELECT task_id FROM turnlog.list_tasks(tenant => %s) ORDER BY created_at, task_id"


def stored_conversation(
    connection: psycopg.Connection[Any], task_id: str, tenant: str | None
) -> Conversation:
    """A task's messages that nothing has hidden, as they were appended, and its configuration."""
    rows = connection.execute(_ENTRIES, [task_id, tenant])
    entries = [Entry(*row) for row in rows]
    [(configured,)] = connection.execute(_CONFIGURED, [task_id, tenant])
    return Conversation(task_id, entries, configured)


def tenant_tasks(connection: psycopg.Connection[Any], tenant: str | None) -> Iterator[str]:
    """Stream a tenant's task ids, oldest first. Needs an open transaction."""
    with connection.cursor("turnlog_export") as cursor:
        for (task_id,) in cursor.execute(_TASKS, [tenant]):
            yield task_id
