"""SQLAlchemy table objects for the views, to join your own tables against.

They have their own `MetaData`, so your `create_all` and your Alembic never see them.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Integer,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData(schema="turnlog")

_NAMES_BY_TYPE: dict[TypeEngine[Any], str] = {
    BigInteger(): "position input_tokens output_tokens"
    " cached_tokens cache_write_tokens reasoning_tokens",
    Date(): "day",
    Integer(): "seq last_seq part_no result_seq attempt claims",
    Boolean(): "gated summarised streamed dispatched handed_off",
    JSON(): "attachments interactions annotations details usage",
    DateTime(timezone=True): "created_at updated_at pending_since lease_until since"
    " due_at claimed_at",
}
_TYPES = {name: kind for kind, names in _NAMES_BY_TYPE.items() for name in names.split()}


def _view(name: str, key: str, others: str, added: str = "") -> Table:
    columns = [
        Column(column, _TYPES.get(column, Text()), primary_key=column in key.split())
        for column in f"{key} {others} tenant {added}".split()
    ]
    return Table(name, metadata, *columns)


messages = _view(
    "messages",
    "task_id position",
    "seq turn_id role content status delivery_status turn_ending attachments interactions"
    " message_type gated summarised created_at",
    "annotations finish",
)
tasks = _view("tasks", "task_id", "owner title details created_at updated_at last_seq preview")
tool_calls = _view(
    "tool_calls",
    "task_id seq part_no",
    "turn_id name state result_seq position created_at call approval dispatched handed_off",
)
reasoning = _view("reasoning", "task_id seq", "turn_id content streamed position created_at")
usage = _view(
    "usage",
    "task_id seq",
    "turn_id model input_tokens output_tokens usage created_at",
    "cached_tokens cache_write_tokens reasoning_tokens owner day root_task_id",
)
queue = _view(
    "queue",
    "task_id turn_id",
    "position delivery_status worker attempt claims pending_since lease_until since",
    "waits_for due_at claimed_at",
)
