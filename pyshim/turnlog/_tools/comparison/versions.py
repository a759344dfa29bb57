"""The user's side of a version that is no longer shown."""

from dataclasses import astuple
from typing import Any

import psycopg
from msgspec import convert

from turnlog import Message, ToolCall
from turnlog._tools.comparison.rows import Row, View

_VERSION = """
    SELECT * FROM turnlog.explain_version(%s, tenant => %s, format => %s, last_turns => %s::int,
        max_bytes => %s::int, step => %s::int, max_tokens => %s::int, at_seq => %s::int,
        seen_by => %s::int)
"""


def hidden_version(
    connection: psycopg.Connection[Any], task_id: str, view: View, tenant: str | None = None
) -> list[Row]:
    """Its messages and then its calls. Empty if the view's point is on today's branch."""
    if view.at_seq is None and view.seen_by is None:
        return []
    found = connection.execute(_VERSION, (task_id, tenant, *astuple(view)))
    return [
        Row(
            message and convert(message, Message),
            call and convert(call, ToolCall),
            reason=reason,
            explanation=explanation,
        )
        for message, call, reason, explanation in found
    ]
