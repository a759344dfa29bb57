"""The events of one write: how a change to the graph's messages changes the conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, cast

from langchain_core.messages import BaseMessage

from turnlog._shared.held import approval, copier
from turnlog.langgraph.channels import approved_calls, calls_to_approve
from turnlog.langgraph.mirror import (
    BY_GRAPH,
    TURN_ZERO,
    Entry,
    Mirror,
    aside_key,
    is_spoken,
    loadable,
    spans_of,
)
from turnlog.langgraph.values import Codec, Spans, as_message, kind_of

INTERRUPT, RESUME = "__interrupt__", "__resume__"
TRIMMED = "(Earlier messages are left out.)"


@dataclass
class Run:
    """One run of a graph and its subgraphs. A `delete` after `read_seq` refuses its writes."""

    saves_at_exit: bool = False
    read_seq: int | None = None
    asked: dict[str, list[str]] = field(default_factory=dict)
    """By task, the ids of the calls that waited for approval when it began."""
    stored: str | None = None
    """The id of the root graph's checkpoint that it last loaded or stored."""
    early: dict[str, list[tuple[Sequence[Any], str, str]]] = field(default_factory=dict)
    """Writes that came before their checkpoint. None could be loaded without it, so they wait."""


@dataclass(slots=True)
class Line:
    """The conversation at one checkpoint of the root graph."""

    entries: list[Entry] = field(default_factory=list)
    pending: list[Entry] = field(default_factory=list)
    """In the conversation already, though only the next checkpoint will have them."""
    turn_id: str = TURN_ZERO
    added: list[Entry] = field(default_factory=list)
    """By other writers, and not yet in a checkpoint."""
    as_saved: bool = True
    """Whether `entries` are just those that the checkpoint points at."""
    messages: list[BaseMessage] | None = None
    """What the graph has, where `entries` are only what is shown of that."""

    def loaded(self) -> list[BaseMessage]:
        if self.messages is not None:
            return self.messages
        return [message for _, message in loadable(self.whole())]

    def whole(self) -> list[Entry]:
        """`entries` and `added` in the user's order, but no call is parted from its result."""
        entries = list(self.entries)
        first = min((entry.seq for entry in self.added), default=None)
        newer = [entry for entry in entries if entry.seq > first] if first else []
        for added in self.added:
            after = next((entry for entry in newer if _comes_after(entry, added)), None)
            entries.insert(entries.index(after) if after else len(entries), added)
        return entries

    def calls_to_approve(self, interrupts: Any) -> list[str]:
        said = (entry.message for entry in reversed(self.entries + self.pending))
        return calls_to_approve(interrupts, next(filter(is_spoken, said), None))


class Diverges(Exception):
    """The graph has changed its messages at a place that only a new version of a turn can show."""

    def __init__(self, at: Entry, line: Line) -> None:
        self.at, self.line = at, line


def _comes_after(entry: Entry, other: Entry) -> bool:
    return (
        entry.seq > other.seq
        and entry.event_type == "message"
        and is_spoken(entry.message)
        and (entry.turn_id == other.turn_id or _is_question(entry.message))
    )


def _said(message: BaseMessage | None) -> tuple[Any, ...]:
    return tuple(getattr(message, name, None) for name in ("type", "content", "tool_calls"))


def _is_question(message: BaseMessage | None) -> bool:
    role = getattr(message, "role", getattr(message, "type", None))
    return role in ("human", "user", "HumanMessageChunk")


def _is_text(message: BaseMessage) -> bool:
    return isinstance(message.content, str) and bool(message.content.strip())


def _is_system(entry: Entry) -> bool:
    return getattr(entry.message, "type", None) == "system"


def _is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


class Batch:
    """Each event's seq is known as it is added, since the batch is written with `expected_seq`."""

    def __init__(self, mirror: Mirror, line: Line, whole_turns: bool, run: Run) -> None:
        self.mirror, self.whole_turns, self.run, seen = mirror, whole_turns, run, run.read_seq
        added = [entry for entry in line.added if seen is None or entry.seq <= seen]
        self.unseen = [entry for entry in line.added if seen is not None and entry.seq > seen]
        """What others added during the run. It is for the next run to load."""
        self.line = replace(line, pending=list(line.pending), added=added)
        if added and not line.pending:
            self.line.turn_id = self.line.whole()[-1].turn_id
        self.events: list[dict[str, Any]] = []
        self.hides = False
        self._retracted: set[Entry] = set()
        self._has_lost_text = seen is not None and mirror.lost_at > seen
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
        self.record(f"v {self._next}", {}, {"value": node})
        return {"$": "kept", "seq": self._next - 1}

    def _point(self, messages: Sequence[BaseMessage]) -> Spans:
        matched = self.mirror.match(messages, self.line.entries)
        return spans_of(e or self._set_aside(m) for e, m in zip(matched, messages, strict=True))

    def _add(self, message: BaseMessage, event: dict[str, Any], old: Entry | None) -> Entry:
        """Store a message. If it was kept aside, only a pointer stays there."""
        turn_id = event.get("turn_id", TURN_ZERO)
        entry = Entry(self._next, event["event_type"], turn_id, copier(message)())
        self.events.append(event)
        self.mirror.add(entry)
        if old is not None and old.event_type == "record":
            self.record(aside_key(old.seq), {"replace": True, "moved": entry.seq})
            self.mirror.moved[old.seq] = entry.seq
        return entry

    def _set_aside(self, message: BaseMessage, twin: Entry | None = None) -> Entry:
        if self._has_lost_text and _is_summary(message):
            return self._withhold(message, None)
        meta = {"key": aside_key(self._next)} | ({"twin": twin.seq} if twin else {})
        data = self.mirror.codec.dump_message(message)
        entry = self._add(message, {"event_type": "record", "data": data, "meta": meta}, None)
        entry.twin = twin.seq if twin else None
        return entry

    def _withhold(self, summary: BaseMessage, aside: Entry | None) -> Entry:
        """A summary may repeat what was taken back since the run's load. Only the run keeps it."""
        event = {"event_type": "record", "meta": {"key": aside_key(self._next)}}
        entry = self._add(summary, event, aside)
        entry.gone = True
        return entry

    def _say(self, message: BaseMessage, old: Entry | None, turn_id: str | None = None) -> Entry:
        if _is_question(message):
            turn_id = self.line.turn_id = f"graph-{self._next}"
        elif self.run.asked and "lc_source" not in message.additional_kwargs:
            # The tool ran. The decision itself may be stored later than its result, or never.
            call = getattr(message, "tool_call_id", None)
            ran = [id for ids in self.run.asked.values() for id in ids if id == call]
            self.events += approval("call_approved", ran)
        event: dict[str, Any] = {"event_type": "message", "turn_id": turn_id or self.line.turn_id}
        if old is None or old.event_type != "message":
            entry = self._add(message, event | self._new(message), old)
        else:
            entry = self._add(message, event | {"repeats": old.seq}, old)
            entry.origin, entry.gone = old.origin or old.seq, old.gone
            entry.placeholder = old.placeholder
        return entry

    def _new(self, message: BaseMessage) -> dict[str, Any]:
        event: dict[str, Any] = {
            "format": "langchain",
            "data": self.mirror.codec.dump_message(message),
        }
        meta: dict[str, Any] = {} if message.id else {"anonymous": True}
        if message.type == "ai":
            kind = message.additional_kwargs.get("message_type")
            if isinstance(kind, str) and not _said(message)[2]:
                meta["message_type"] = kind
            if self._has_lost_text:
                event["seen"] = self.run.read_seq
        return event | {"meta": meta} if meta else event

    def _retract(self, entry: Entry) -> None:
        if entry not in self._retracted:
            self._retracted.add(entry)
            data = {"seq": entry.seq, "by": BY_GRAPH}
            self.events.append({"event_type": "retracted", "data": data})
            self.hides = True

    def _shown(self, entry: Entry | None) -> Entry | None:
        """Return the message of the conversation that an entry is, or is the twin of."""
        said = entry and self.mirror.said_as(entry)
        return said if said and said.shown and said not in self._retracted else None

    def _stands(self, entry: Entry | None) -> bool:
        """Whether nothing needs to be said for an entry."""
        return bool(
            entry and (self._shown(entry) or entry.is_lost or entry.event_type == "compacted")
        )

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

    def decide(self, task: str, writes: dict[str, Any]) -> None:
        """Show the approvals that a task's writes ask for, or give."""
        asked = self.line.calls_to_approve(writes[INTERRUPT]) if INTERRUPT in writes else []
        self.events += approval("approval_requested", asked)
        asked = self.run.asked.get(task, asked)
        self.events += approval("call_approved", approved_calls(asked, writes.get(RESUME)))

    def settle(self, messages: list[BaseMessage]) -> Spans:
        """Make the conversation follow a checkpoint's messages, and return where they are."""
        line = self.line
        before = line.whole() + line.pending
        matched = self.mirror.match(messages, before)
        start = len(before)
        if matched[:start] != before:
            start = self._reshape(messages, matched)
        entries = cast(list[Entry], matched[:start])
        if self.run.asked and any(map(_is_question, messages[start:])):
            self.run.asked = {}  # the user has moved on
        for message, entry in zip(messages[start:], matched[start:], strict=True):
            entries.append(entry if entry and self._stands(entry) else self._say(message, entry))
        self.line = Line(entries, [], line.turn_id)
        return spans_of(entries)

    def _reshape(self, messages: list[BaseMessage], matched: list[Entry | None]) -> int:
        """Deal with all that was removed, replaced or inserted, and return where the rest begins.

        What was removed from the front was trimmed or summarised, and the user still sees it.
        """
        line = replace(self.line, added=[entry for entry in self.line.added if entry in matched])
        before = line.whole() + line.pending
        had = set(before)
        shown = [said for entry in before if (said := self._shown(entry))]
        by_id = {entry.message.id: entry for entry in shown if entry.message and entry.message.id}
        self._find_again(messages, matched, shown, by_id)
        has = {self._shown(entry) for entry in matched}
        stays = has | {by_id.get(message.id or "") for message in messages}
        spoken = [e for e in shown if is_spoken(e.message) and not e.is_lost]
        kept = [entry for entry in spoken if entry in stays]
        cut = shown.index(kept[0]) if kept else sum(e not in line.pending for e in shown)
        trimmed = [e for e in shown[:cut] if e not in stays and not e.gone and not _is_system(e)]
        if not any(is_spoken(entry.message) for entry in trimmed):
            trimmed = []
        front = next(
            (
                n
                for n, (message, entry) in enumerate(zip(messages, matched, strict=True))
                if is_spoken(message) and (message.id in by_id or self._was_said(entry))
            ),
            0,
        )
        wanted = [
            self._shown(entry)
            for message, entry in zip(messages[front:], matched[front:], strict=True)
            if is_spoken(message) and not self._is_unsaid(entry, had)
        ]
        self._hide_from(next((e for e, w in zip_longest(kept, wanted) if e is not w), None), shown)
        for entry in shown:
            if entry not in has and not entry.gone and entry not in trimmed:
                self._retract(entry)
        if trimmed and not any(e and e.event_type == "compacted" for e in matched):
            self._summarise(trimmed, shown[cut:], messages, matched, front)
        placed = [
            e and (self._shown(e) or (self._is_unsaid(e, had) and not e.gone)) for e in matched
        ]
        start = max([front, *(n + 1 for n, is_placed in enumerate(placed) if is_placed)])
        self._insert(messages[:start], matched, by_id)
        return start

    def _find_again(
        self,
        messages: list[BaseMessage],
        matched: list[Entry | None],
        shown: list[Entry],
        by_id: dict[str, Entry],
    ) -> None:
        """Point at the copy that is shown. A message that says the same as that is its twin."""
        repeats = {entry.origin or entry.seq: entry for entry in shown}
        for n, (message, entry) in enumerate(zip(messages, matched, strict=True)):
            if self._stands(entry):
                continue
            old = by_id.get(message.id or "")
            if entry and (repeat := repeats.get(entry.origin or entry.seq)):
                matched[n] = repeat
            elif old and not old.gone and _said(old.message) == _said(message):
                matched[n] = self._set_aside(message, old)

    def _was_said(self, entry: Entry | None) -> bool:
        return bool(
            entry and not entry.is_lost and self.mirror.said_as(entry).event_type == "message"
        )

    def _is_unsaid(self, entry: Entry | None, had: set[Entry]) -> bool:
        """Whether the graph has had it all along, though the conversation has not."""
        if entry is None or self._was_said(entry):
            return False
        return entry.is_lost or entry.event_type == "compacted" or entry in had

    def _hide_from(self, first: Entry | None, shown: list[Entry]) -> None:
        """What follows a change is said again, so that each result still follows its call."""
        if first is None:
            return
        if first.turn_id != self.line.turn_id or _is_question(first.message):
            raise Diverges(first, self.line)
        for entry in shown:
            if entry.turn_id == first.turn_id and entry.seq >= first.seq and not entry.is_lost:
                self._retract(entry)

    def _insert(
        self, messages: list[BaseMessage], matched: list[Entry | None], by_id: dict[str, Entry]
    ) -> None:
        """Among the others, a result joins its call, and a replaced instruction its turn."""
        turn_id = TURN_ZERO
        for n, message in enumerate(messages):
            entry = matched[n]
            if said := self._shown(entry):
                turn_id = said.turn_id
            elif not self._stands(entry):
                is_result = message.type == "tool" and turn_id != TURN_ZERO
                if not is_spoken(message) and (is_result or message.id in by_id):
                    matched[n] = self._say(message, entry, turn_id)
                else:
                    matched[n] = entry or self._set_aside(message)

    def _summarise(
        self,
        trimmed: list[Entry],
        kept: list[Entry],
        messages: list[BaseMessage],
        matched: list[Entry | None],
        front: int,
    ) -> None:
        """Compact what was trimmed. A new message in front of what is kept is its summary."""
        turns = {entry.turn_id for entry in kept} | {TURN_ZERO}
        whole = [entry.turn_id for entry in trimmed if entry.turn_id not in turns]
        last = min([max(e.seq for e in trimmed), *(e.seq - 1 for e in kept)])
        data: dict[str, Any] = {"summary": TRIMMED}
        data |= {"through_turn": whole[-1]} if whole and self.whole_turns else {"through_seq": last}
        event = {"event_type": "compacted", "data": data}
        covers_any = trimmed[-1].turn_id != TURN_ZERO and (whole or not self.whole_turns)
        for index, (message, entry) in enumerate(zip(messages, matched, strict=True)):
            new = entry is None or (entry.event_type == "record" and entry not in self.line.entries)
            if not (new and (_is_summary(message) or index < front) and _is_text(message)):
                continue
            if self._has_lost_text:
                matched[index] = self._withhold(message, entry)
            elif covers_any:
                rest = self.mirror.codec.dump_message(message)
                data["summary"] = rest.pop("content")
                matched[index] = self._add(message, event | {"meta": {"message": rest}}, entry)
                return
        if covers_any:
            self.events.append(event)
