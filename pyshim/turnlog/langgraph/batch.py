"""The events of one write: how a change to the graph's messages changes the conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage

from turnlog.langgraph.mirror import BY_GRAPH, Entry, Mirror, aside_key, spans_of
from turnlog.langgraph.values import Codec, Spans, as_message, copy_of, kind_of

TURN_ZERO = "~0"
TRIMMED = "(Earlier messages are left out.)"


@dataclass(slots=True)
class Line:
    """The conversation at one checkpoint of the root graph."""

    entries: list[Entry] = field(default_factory=list)
    pending: list[Entry] = field(default_factory=list)
    """In the conversation already, though only the next checkpoint will have them."""
    turn_id: str = TURN_ZERO


def _said(message: BaseMessage | None) -> tuple[Any, ...]:
    return tuple(getattr(message, name, None) for name in ("type", "content", "tool_calls"))


def _is_question(message: BaseMessage | None) -> bool:
    role = getattr(message, "role", getattr(message, "type", None))
    return role in ("human", "user", "HumanMessageChunk")


def _is_text(message: BaseMessage) -> bool:
    return isinstance(message.content, str) and bool(message.content.strip())


class Batch:
    """Each event's seq is known as it is added, since the batch is written with `expected_seq`."""

    def __init__(self, mirror: Mirror, line: Line, whole_turns: bool) -> None:
        self.mirror, self.whole_turns = mirror, whole_turns
        self.line = Line(line.entries, list(line.pending), line.turn_id)
        self.last_message = mirror.last_message
        self.events: list[dict[str, Any]] = []
        self.hides = False
        self.codec = Codec(mirror.codec.serde, point=self._point)

    @property
    def _next(self) -> int:
        return self.mirror.seq + len(self.events) + 1

    def record(self, key: str, meta: dict[str, Any], data: Any = None) -> None:
        self.events.append({"event_type": "record", "meta": {"key": key, **meta}, "data": data})

    def keep(self, value: Any, beside: list[Any] | None) -> Any:
        """Return a value for a record's meta, which may hold no text.

        One that may goes `beside` it, in the record's data, or else in a record of its own, which
        later checkpoints can share and a redaction can take alone.
        """
        node = self.codec.dump(value)
        if not node or not isinstance(node, str | list | dict) or kind_of(node) == "messages":
            return node
        if beside is not None:
            beside.append(node)
            return {"$": "beside", "index": len(beside) - 1}
        self.record("v", {}, {"value": node})
        return {"$": "kept", "seq": self._next - 1}

    def _point(self, messages: Sequence[BaseMessage]) -> Spans:
        matched = self.mirror.match(messages, self.line.entries)
        return spans_of(e or self._set_aside(m) for e, m in zip(matched, messages, strict=True))

    def _add(self, message: BaseMessage, event: dict[str, Any], old: Entry | None) -> Entry:
        """Store a message. If it was kept aside, only a pointer stays there."""
        turn_id = event.get("turn_id", TURN_ZERO)
        entry = Entry(self._next, event["event_type"], turn_id, copy_of(message))
        self.events.append(event)
        self.mirror.add(entry)
        if old is not None and old.event_type == "record":
            self.record(aside_key(old.seq), {"replace": True, "moved": entry.seq})
            self.mirror.moved[old.seq] = entry.seq
        return entry

    def _set_aside(self, message: BaseMessage) -> Entry:
        data, meta = self.mirror.codec.dump_message(message), {"key": aside_key(self._next)}
        return self._add(message, {"event_type": "record", "data": data, "meta": meta}, None)

    def _say(self, message: BaseMessage, old: Entry | None, turn_id: str | None = None) -> Entry:
        if _is_question(message):
            self.line.turn_id = f"graph-{self._next}"
        event: dict[str, Any] = {
            "event_type": "message",
            "format": "langchain",
            "turn_id": turn_id or self.line.turn_id,
            "data": self.mirror.codec.dump_message(message),
        }
        kind = message.additional_kwargs.get("message_type")
        if isinstance(kind, str) and message.type == "ai" and not _said(message)[2]:
            event["meta"] = {"message_type": kind}
        if old is not None and old.event_type == "message":
            event["meta"] = event.get("meta", {}) | {"repeated": True}  # so `redact` reaches both
        entry = self._add(message, event, old)
        entry.follows, self.last_message = self.last_message, entry.seq
        return entry

    def _hide(self, event_type: str, **data: Any) -> None:
        self.events.append({"event_type": event_type, "data": data})
        self.hides = True

    def announce(self, update: Any) -> None:
        """Put an update to `messages` in the conversation at once, if all it does is add to it."""
        items = update if isinstance(update, list) else [update]
        messages = [m for m in map(as_message, items) if m is not None and m.id]
        if not messages or len({m.id for m in messages}) < len(items):
            return
        known = self.line.entries + self.line.pending
        matched = self.mirror.match(messages, known)
        present = set(known) if any(matched) else ()
        start = next((n for n, entry in enumerate(matched) if entry not in present), len(matched))
        if not any(e in known for m in messages[start:] for e in self.mirror.with_id(m.id)):
            for message, entry in zip(messages[start:], matched[start:], strict=True):
                if entry is None or not (entry.shown or entry.gone):
                    entry = self._say(message, entry)
                self.line.pending.append(entry)

    def settle(self, messages: list[BaseMessage]) -> Spans:
        """Make the conversation follow a checkpoint's messages, and return where they are."""
        before = self.line.entries
        matched = self.mirror.match(messages, before)
        start = len(before)
        replaced: dict[str | None, Entry] = {}
        if matched[:start] != before or (before and before[-1].rewound):
            start = self._reshape(messages, matched)
        if matched[:start] != before or not all(e and e.shown for e in matched[start:]):
            dropped = set(before + self.line.pending).difference(matched)
            replaced = {e.message.id: e for e in dropped if e.shown and e.message and e.message.id}
        entries: list[Entry] = before[:] if matched[:start] == before else []
        had = set(before) if len(entries) < start else ()
        for index in range(len(entries), len(messages)):
            message, entry = messages[index], matched[index]
            if entry is None or not (entry.shown or entry.gone or (index < start and entry in had)):
                if old := replaced.get(message.id):
                    entry = self._replace(old, message, entry, index >= start)
                elif index >= start and not (entry and entry.event_type == "compacted"):
                    entry = self._say(message, entry)
            entries.append(entry or self._set_aside(message))
        self.line.entries, self.line.pending = entries, []
        return spans_of(entries)

    def _reshape(self, messages: list[BaseMessage], matched: list[Entry | None]) -> int:
        """Deal with the messages that were removed, and return where the new ones at the end begin.

        Those at the front were trimmed or summarised, and the user still sees them.
        """
        before = [entry for entry in self.line.entries if not entry.rewound]
        had, has, ids = set(before), set(matched), {m.id for m in messages} - {None}
        stays = [e in has or (e.message is not None and e.message.id in ids) for e in before]
        spoken = [e.shown and getattr(e.message, "type", None) != "system" for e in before]
        cut = next((n for n in range(len(before)) if stays[n] and spoken[n]), len(before))
        for entry, stay in zip(before[cut:], stays[cut:], strict=True):
            if entry.shown and not stay:
                self._hide("retracted", seq=entry.seq, by=BY_GRAPH)
        trimmed = [before[n] for n in range(cut) if spoken[n] and not before[n].gone]
        kept_summary = any(stays[n] and before[n].event_type == "compacted" for n in range(cut))
        if trimmed and not kept_summary:
            had.add(self._summarise(trimmed, before[cut:], messages, matched))
        rewound = next((n for n, e in enumerate(matched) if e and e.rewound), len(matched))
        return max((n + 1 for n, e in enumerate(matched[:rewound]) if e and e in had), default=0)

    def _summarise(
        self,
        trimmed: list[Entry],
        kept: list[Entry],
        messages: list[BaseMessage],
        matched: list[Entry | None],
    ) -> Any:
        """Compact what was trimmed. A new message in front of what is kept is its summary."""
        turns = {entry.turn_id for entry in kept} | {TURN_ZERO}
        whole = [entry.turn_id for entry in trimmed if entry.turn_id not in turns]
        last = min([max(e.seq for e in trimmed), *(e.seq - 1 for e in kept if e.shown)])
        if trimmed[-1].turn_id == TURN_ZERO or (self.whole_turns and not whole):
            return None
        data: dict[str, Any] = {"summary": TRIMMED}
        data |= {"through_turn": whole[-1]} if self.whole_turns else {"through_seq": last}
        event = {"event_type": "compacted", "data": data}
        front = matched.index(kept[0]) if kept and kept[0] in matched else 0
        for index, (message, entry) in enumerate(zip(messages, matched, strict=True)):
            marked = message.additional_kwargs.get("lc_source") == "summarization"
            new = entry is None or (entry.event_type == "record" and entry not in self.line.entries)
            if new and (marked or index < front) and _is_text(message):
                rest = self.mirror.codec.dump_message(message)
                data["summary"] = rest.pop("content")
                matched[index] = self._add(message, event | {"meta": {"message": rest}}, entry)
                return matched[index]
        self.events.append(event)
        return None

    def _replace(
        self, old: Entry, message: BaseMessage, aside: Entry | None, at_end: bool
    ) -> Entry | None:
        """Show a message in place of the one that had its id, if the log has a place for it."""
        if _said(old.message) == _said(message):
            return aside
        if _is_question(old.message) or _is_question(message):
            if not (at_end and _is_question(old.message) and _is_question(message)):
                return aside
            if old.turn_id != self.line.turn_id:
                return aside
            self._hide("rewound", turn_id=old.turn_id)
            return self._say(message, aside)
        self._hide("retracted", seq=old.seq, by=BY_GRAPH)
        return self._say(message, aside, old.turn_id)
