"""The events that one save appends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    UserPromptPart,
)

from turnlog import AsyncStore, Stored
from turnlog._shared.held import approval, dated
from turnlog.pydantic_ai import codec
from turnlog.pydantic_ai.tree import DETAILS_KEY, Entry, Tree, save_key

Event = dict[str, Any]
TURN_ZERO = "~0"
_NOT_RUN = ("denied", "interrupted", "skipped")


def details_events(record: ConversationRecord) -> list[Event]:
    """For Pydantic AI a record, and for turnlog's list of conversations an owner and a title."""
    listed = {"owner": record.scope or None, "title": record.title}
    data = {"title": record.title, "metadata": record.metadata}
    return [
        {"event_type": "task_described", "data": listed},
        {"event_type": "record", "meta": {"key": DETAILS_KEY, "replace": True}, "data": data},
    ]


def instructions(messages: Sequence[ModelMessage]) -> str:
    """The system prompts that came with the first question, and the latest instructions."""
    first = messages[0].parts if messages else []
    prompts = [part.content for part in first if isinstance(part, SystemPromptPart)]
    if len(prompts) == len(first):  # a message of its own, which a context has already
        prompts = []
    requests = (message for message in reversed(messages) if isinstance(message, ModelRequest))
    latest = next((request.instructions for request in requests if request.instructions), None)
    return "\n\n".join(filter(None, [*prompts, latest]))


async def repetition(store: AsyncStore, task_id: str, message: Stored) -> Event:
    """A message again, for a fork. It stays behind its gate."""
    data, meta = message.data, message.meta
    if message.placeholder is not None:
        (event,) = await store.events(task_id, message.seq - 1, max_rows=1)
        data, meta = event.data, event.meta
    meta = {k: v for k, v in (meta or {}).items() if k != "origin"} | {"repeated": True}
    return {"event_type": "message", "format": message.format, "data": data, "meta": meta}


def _origin(message: Stored) -> int:
    return int((message.meta or {}).get("origin", message.seq))


async def show_only(store: AsyncStore, task_id: str, tree: Tree, kept: list[Entry]) -> None:
    """Make the user's view end where a history does."""
    sources = [entry.source for entry in kept if entry.source is not None]
    last = max(sources, key=lambda source: source.seq, default=None)
    turn_id, end = (last.turn_id, last.seq) if last else (TURN_ZERO, 0)
    await store.branch(task_id, turn_id, end)
    if events := _turn_zero(tree, sources, end):
        await store.append_events(task_id, events)


def _turn_zero(tree: Tree, kept: list[Stored], end: int) -> list[Event]:
    """What comes before the first question has no versions. It is retracted, or repeated."""
    shown = {_origin(m): m.seq for m in tree.shown if m.turn_id == TURN_ZERO}
    wanted = [message for message in kept if message.turn_id == TURN_ZERO]
    origins = set(map(_origin, wanted))
    events: list[Event] = [
        {"event_type": "retracted", "data": {"seq": seq, "branched": True}}
        for origin, seq in shown.items()
        if origin not in origins and (origin > end or any(m.retraction for m in wanted))
    ]
    for message in wanted:
        if _origin(message) not in shown:
            events.append({"event_type": "message", "repeats": message.seq, "turn_id": TURN_ZERO})
    return events


@dataclass
class Save:
    """Gathers the events that follow `seq`: new messages, and then the record that lists them."""

    tree: Tree
    seq: int
    kept: list[Entry]
    """The history that the new entries follow."""
    events: list[Event] = field(default_factory=list)
    seqs: dict[str, int | None] = field(default_factory=dict)
    unlogged: dict[str, Any] = field(default_factory=dict)
    last_shown: int = 0
    after: str | None = None
    previous: ModelMessage | None = None

    def __post_init__(self) -> None:
        self.last_shown = self.tree.shown[-1].seq if self.tree.shown else 0
        self.after = self.kept[-1].id if self.kept else None
        self.previous = self.kept[-1].message if self.kept else None
        if added := [entry for entry in self.tree.line if entry.id not in self.tree.entries]:
            # What other writers added gets entries too, so that a branch can come back to it.
            seqs = {entry.id: entry.source and entry.source.seq for entry in added}
            meta = {"key": save_key(self.seq + 1), "after": added[0].parent_id, "entries": seqs}
            self.events.append({"event_type": "record", "meta": meta})

    def log(self, id: str, event: Event) -> None:
        self.events.append(event)
        self.seqs[id] = self.last_shown = self.seq + len(self.events)

    def hold(self, id: str, data: Any) -> None:
        self.seqs[id], self.unlogged[id] = None, data

    def add(self, entry: ConversationEntry) -> None:
        data = codec.dump_message(entry.message)
        event = {"event_type": "message", "format": codec.FORMAT, "data": data}
        if message_type := (entry.message.metadata or {}).get("message_type"):
            event["meta"] = {"message_type": message_type}
        elif _is_from_tools(entry.message, self.previous):
            event["meta"] = {"audience": "model"}
        if self.tree.save and "deferred" in (self.tree.save.data or {}):
            ran = [p for p in _results(entry.message) if getattr(p, "outcome", "") not in _NOT_RUN]
            self.events += approval("call_approved", [part.tool_call_id for part in ran])
        self.previous = entry.message
        self.log(entry.id, dated(event, next(filter(None, _when(entry.message)), None)))

    def rewrite(self, entries: Sequence[ConversationEntry]) -> None:
        """Take a history that was trimmed or summarised. The user sees only what a run added."""
        known: dict[object, list[Entry]] = {}
        for old in self.tree.line:
            known.setdefault(_when(old.message), []).append(old)

        def source_of(message: ModelMessage) -> Stored | None:
            alike = known.get(_when(message), ())
            return next((old.source for old in alike if old.message == message), None)

        sources = [source_of(entry.message) for entry in entries]
        last_known = max((place for place, source in enumerate(sources) if source), default=-1)
        earlier_runs = {old.message.run_id for old in self.tree.line} | {None}
        for place, (entry, source) in enumerate(zip(entries, sources, strict=True)):
            if source is not None:
                self.seqs[entry.id], self.previous = source.seq, entry.message
            elif place < last_known or entry.message.run_id in earlier_runs:
                self.hold(entry.id, codec.dump_message(entry.message))
            else:
                self.add(entry)

    def finish(self, record: ConversationRecord, new: Sequence[ConversationEntry]) -> list[Event]:
        data: dict[str, Any] = {"messages": self.unlogged} if self.unlogged else {}
        reply = None
        if record.deferred_tool_requests is not None:
            entries: list[Entry | ConversationEntry] = [*self.kept, *new]
            reply = next((e for e in entries[::-1] if isinstance(e.message, ModelResponse)), None)
            asked = reply.message if reply else None
            waiting = [call.tool_call_id for call in record.deferred_tool_requests.approvals]
            self.events += approval("approval_requested", waiting)
            data["deferred"] = codec.dump_deferred(record.deferred_tool_requests, asked)
        if self.tree.save is None and (record.scope or record.title or record.metadata is not None):
            self.events += details_events(record)
        meta = {
            "key": save_key(self.seq + len(self.events) + 1),
            "after": self.after,
            "entries": self.seqs,
            "reply": reply and reply.id,
            "last_shown": self.last_shown,
            "gone": len(self.tree.gone),
            "summary": bool(self.unlogged),
            "revision": record.revision,
            "updated_at": record.updated_at.isoformat(),
            "run_usage": codec.dump_usage(record.usage),
            "branches": record.branches,
            "paused": bool(record.branch_deferred_tool_requests),
            "forked_from": record.forked_from,
            "forked_at": record.forked_at,
        }
        meta = {key: value for key, value in meta.items() if value}
        if record.scope is not None:
            meta["scope"] = record.scope
        return list(
            map(dated, [*self.events, {"event_type": "record", "meta": meta, "data": data}])
        )


def _results(message: ModelMessage) -> list[Any]:
    parts = message.parts if isinstance(message, ModelRequest) else ()
    return [part for part in parts if getattr(part, "tool_name", None)]


def _is_from_tools(message: ModelMessage, reply: ModelMessage | None) -> bool:
    """Whether a request has prompts that tools made. A user's is in a run's first, or by itself."""
    is_within_run = reply is not None and reply.run_id and reply.run_id == message.run_id
    has_prompts = any(isinstance(part, UserPromptPart) for part in message.parts)
    return bool(is_within_run and has_prompts and _results(message))


def _when(message: ModelMessage) -> tuple[Any, ...]:
    """Equal for equal messages, and seldom for others."""
    return message.timestamp, *(getattr(part, "timestamp", None) for part in message.parts)
