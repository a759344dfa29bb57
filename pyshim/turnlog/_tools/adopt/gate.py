"""Makes turnlog's gate show and hide what xagent's did."""

from typing import Any

import psycopg

from turnlog._schema.bundle import REVISION
from turnlog._tools.adopt.messages import ALLOWED_TYPES, PLACEHOLDER
from turnlog.errors import PermissionDenied, translated

_MAY_EDIT = """
    SELECT turnlog.require_revision(%s)
       AND has_table_privilege('turnlog.allowed_types', 'INSERT')
       AND has_table_privilege('turnlog.placeholders', 'INSERT')"""
_ALLOW = """
    INSERT INTO turnlog.allowed_types (message_type)
    SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING"""
_WORD = """
    INSERT INTO turnlog.placeholders (message_type, placeholder)
    SELECT unnest(%s::text[]), %s ON CONFLICT DO NOTHING"""


def require_admin(connection: psycopg.Connection[Any]) -> None:
    try:
        allowed = connection.execute(_MAY_EDIT, [REVISION]).fetchone()
    except psycopg.Error as error:
        raise translated(error) or error from None
    if allowed != (True,):
        raise PermissionDenied("adoption edits the gate, so it needs the role turnlog_admin")


def extend_gate(connection: psycopg.Connection[Any], gated_types: set[str]) -> None:
    """Only adds: a wording that the DBA has given stays, and so does a type that they allowed."""
    connection.execute(_ALLOW, [list(ALLOWED_TYPES)])
    if gated_types:
        connection.execute(_WORD, [sorted(gated_types), PLACEHOLDER])
