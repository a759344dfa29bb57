"""An agent's conversation, recorded once in PostgreSQL."""

from typing import TYPE_CHECKING

from turnlog._connection.drivers import AsyncSource, Source
from turnlog._operations.base import ALL
from turnlog._operations.sdks import bedrock_arguments, gemini_arguments
from turnlog.errors import (
    InvalidInput,
    KeyConflict,
    NotFound,
    OtherTenant,
    PermissionDenied,
    SchemaError,
    SeqMismatch,
    StaleAttempt,
    TaskErased,
    TaskLocked,
    TooLarge,
    TurnEnded,
    TurnlogError,
    Unavailable,
    WrongState,
)
from turnlog.models import (
    Attachment,
    Call,
    Changes,
    Claim,
    Context,
    Difference,
    Event,
    Explanation,
    Extension,
    Feed,
    Format,
    Hit,
    Limits,
    Message,
    Next,
    OpenCall,
    Part,
    QueueEntry,
    Reasoning,
    Receipt,
    Records,
    Removal,
    RequestFacts,
    RequestPart,
    Setback,
    Snapshot,
    Status,
    Stored,
    Subtask,
    Task,
    ToolCall,
    TurnState,
    Usage,
    Version,
)
from turnlog.store import AsyncStore, Store

if TYPE_CHECKING:
    from turnlog.worker import Later, ToolError, Turn, Worker

__all__ = [
    "ALL",
    "AsyncSource",
    "AsyncStore",
    "Attachment",
    "Call",
    "Changes",
    "Claim",
    "Context",
    "Difference",
    "Event",
    "Explanation",
    "Extension",
    "Feed",
    "Format",
    "Hit",
    "InvalidInput",
    "KeyConflict",
    "Later",
    "Limits",
    "Message",
    "Next",
    "NotFound",
    "OpenCall",
    "OtherTenant",
    "Part",
    "PermissionDenied",
    "QueueEntry",
    "Reasoning",
    "Receipt",
    "Records",
    "Removal",
    "RequestFacts",
    "RequestPart",
    "SchemaError",
    "SeqMismatch",
    "Setback",
    "Snapshot",
    "Source",
    "StaleAttempt",
    "Status",
    "Store",
    "Stored",
    "Subtask",
    "Task",
    "TaskErased",
    "TaskLocked",
    "TooLarge",
    "ToolCall",
    "ToolError",
    "Turn",
    "TurnEnded",
    "TurnState",
    "TurnlogError",
    "Unavailable",
    "Usage",
    "Version",
    "Worker",
    "WrongState",
    "bedrock_arguments",
    "gemini_arguments",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Load the worker only when it is asked for."""
        if name not in ("Later", "ToolError", "Turn", "Worker"):
            raise AttributeError(f"module 'turnlog' has no attribute {name!r}")
        from turnlog import worker

        return getattr(worker, name)
