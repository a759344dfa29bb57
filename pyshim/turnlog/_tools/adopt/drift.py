"""The ways in which xagent's two tables disagree."""

from enum import Enum


class Drift(Enum):
    """A kind of disagreement, with its line in the report."""

    CHAT_ONLY = "chat row with no trace row"
    TRACE_ONLY = "message only in the trace"
    TRACES_PURGED = "chat row of a task with no traces at all"
    EXECUTION_ONLY = "trace row only in task_execution_events"
    NO_TURN_ID = "user message or tool call with no turn_id"
    DUPLICATE_TRACE = "duplicate trace row"
    DUPLICATE_CHAT = "chat row that may be a duplicate"
    REPEATED_TEXT = "same text in separate turns"
    TEXT_DIFFERS = "text differs"
    GATED = "chat row that the gate hides"
    ATTACHMENTS_DIFFER = "attachments differ"
    OUTCOME_DIFFERS = "failure in one table, not in the other"
    UNSETTLED = "delivery that never settled"
    ORDER_DIFFERS = "order differs"
    CLOCKS_DIFFER = "clocks differ by over a minute"
    SUB_AGENT = "sub-agent row"
    TOOL_WITHOUT_END = "tool start with no end"
    TOOL_WITHOUT_START = "tool end with no start"
    TOOL_END_FIRST = "tool end before its start"
    TOOL_ID_REUSED = "tool call id used again"
    TOOL_WITHOUT_TURN = "tool call of an unknown turn"
    QUESTION_UNLINKED = "question not linked to a trace row"
    WATERMARK_LOST = "summary whose watermark names no chat row"
    AUDIT_ONLY = "audit-only row"
    UNREADABLE = "stub, non-object or textless payload"
    UNKNOWN_TYPE = "unknown event type or role"
