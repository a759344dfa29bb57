"""A user or assistant message as either table has it, and how two such differ."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.rows import Fate, Row, as_list, as_object, as_text, fingerprint
from turnlog._tools.adopt.traces import Trace, is_shown

QUESTION_TYPES = ("question", "question_superseded")
ALLOWED_TYPES = ("assistant_response", "assistant", "client_safe_failure", *QUESTION_TYPES)
FAILURE_TYPE = "task_failure"
PLACEHOLDER = "Task execution failed."

_QUESTION_APPENDIX = "Please answer the following questions:"
_FILE_LINK = re.compile(r"!?\[([^\[\]]*)\]\(file:[^()]*\)")
_CONTROLS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffd]")
_SKEW = timedelta(minutes=1)


@dataclass(eq=False)
class Message:
    row: Row
    role: str
    text: str
    type: str
    turn_id: str | None
    attachments: list[Any]
    interactions: list[Any]
    delivery: str | None = None
    trace: Trace | None = None  # of a message that comes from the trace
    twin: "Message | None" = None  # the same message in the other table

    @property
    def at(self) -> datetime:
        return self.row.at

    @property
    def traced(self) -> Trace | None:
        """Its own trace row, or its twin's."""
        return self.trace or (self.twin.trace if self.twin else None)

    @property
    def is_gated(self) -> bool:
        return self.role == "assistant" and self.type not in ALLOWED_TYPES

    @cached_property
    def wording(self) -> tuple[str, str]:
        """Role and text, without what xagent changes on the way to one table only."""
        text = self.text.partition(_QUESTION_APPENDIX)[0] if self.role != "user" else self.text
        return self.role, " ".join(_FILE_LINK.sub(r"\1", _CONTROLS.sub("", text)).split())


def chat_messages(rows: list[Row]) -> list[Message]:
    messages = []
    for row in rows:
        column = row.columns.get
        if column("role") not in ("user", "assistant"):
            row.drift.add(Drift.UNKNOWN_TYPE)
            continue
        messages.append(
            Message(
                row,
                row.columns["role"],
                column("content") or "",
                column("message_type") or "",
                as_text(column("turn_id")),
                as_list(column("attachments")),
                as_list(column("interactions")),
                column("delivery_status"),
            )
        )
    return messages


def trace_messages(traces: list[Trace]) -> list[Message]:
    messages = []
    for trace in filter(is_shown, traces):
        data = trace.data
        files = as_list(data.get("attachments")) or as_list(data.get("files"))
        asked = as_list(as_object(data.get("metadata")).get("interactions"))
        if not (trace.text.strip() or files or asked):
            trace.row.drift.add(Drift.UNREADABLE)
            continue
        role = "user" if trace.type == "user_message" else "assistant"
        type = "question" if data.get("expect_response") else "assistant_response"
        messages.append(
            Message(trace.row, role, trace.text, type, trace.turn_id, files, asked, trace=trace)
        )
    return messages


def link(chat: Message, traced: Message) -> None:
    """Record that the two are one message, and where they disagree."""
    chat.twin, traced.twin = traced, chat
    traced.row.fate = Fate.MERGED
    differences = {
        Drift.TEXT_DIFFERS: not _same_text(chat, traced),
        Drift.ATTACHMENTS_DIFFER: _files(chat) != _files(traced),
        Drift.CLOCKS_DIFFER: abs(chat.at - traced.at) > _SKEW,
    }
    chat.row.drift.update(drift for drift, differs in differences.items() if differs)


def _same_text(chat: Message, traced: Message) -> bool:
    """The appendix of a question is its interactions, which the trace has too."""
    bare, appendix, _ = chat.text.partition(_QUESTION_APPENDIX)
    return chat.text == traced.text or (bool(appendix) and bare.strip() == traced.text.strip())


def _files(message: Message) -> list[str]:
    return sorted(
        as_text(as_object(file).get("file_id")) or fingerprint(file) for file in message.attachments
    )
