"""The messages of one thread that a saver holds, kept true to the log by every read."""

from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from itertools import chain, starmap, takewhile
from operator import attrgetter
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from turnlog import AsyncStore, Records, Store, Stored, WrongState
from turnlog._shared.held import END_OF_LOG, dated
from turnlog.langgraph.channels import held_copier
from turnlog.langgraph.values import Codec, Spans, are_equal

T = TypeVar("T")

BY_GRAPH = "langgraph"
"""Marks a retraction that the graph made. Its earlier checkpoints still have the message."""

TURN_ZERO = "~0"
_STAND_IN = "turnlog-stand-in-"
_seq = attrgetter("seq")


@dataclass(eq=False, slots=True)
class Entry:
    """One message: a `message` of the conversation, a `compacted` summary, or a `record` aside."""

    seq: int
    event_type: str
    turn_id: str
    message: BaseMessage | None
    """Never handed out. If `gone`, this is what a run that is under way may still have."""
    follows: int | None = None
    """The seq of the log's `message` event before this one, if that is known."""
    gone: bool = False
    placeholder: str | None = None
    rewound: bool = False
    retracted: bool = False
    origin: int | None = None
    """If this repeats a message, the seq of its first copy."""
    twin: int | None = None
    """Of a record: the seq of the message that says the same, and differs in other fields."""
    is_unreadable: bool = False
    _copier: Callable[[], Any] | None = None

    def copy(self, message: BaseMessage) -> Any:
        """Return its message for the graph, which may change it. A stand-in is new already."""
        if message is not self.message:
            return message
        if self._copier is None:
            self._copier = held_copier(message)
        return self._copier()

    @property
    def is_lost(self) -> bool:
        return self.gone and self.placeholder is None

    @property
    def shown(self) -> bool:
        return self.event_type == "message" and not (self.rewound or self.retracted)

    @property
    def stands(self) -> bool:
        return self.shown and (self.is_unreadable or not self.is_lost)


def is_spoken(message: BaseMessage | None) -> bool:
    """Whether it is a question or a reply, whose order the conversation keeps."""
    kind = getattr(message, "role", getattr(message, "type", "system"))
    return kind not in ("system", "developer", "tool", "function")


def aside_key(seq: int) -> str:
    return f"m {seq}"


def spans_of(entries: Iterable[Entry]) -> Spans:
    spans: Spans = []
    for entry in entries:
        if spans and entry.follows == spans[-1][1]:
            spans[-1][1] = entry.seq
        else:
            spans.append([entry.seq, entry.seq])
    return spans


def loadable(entries: list[Entry]) -> list[tuple[Entry, BaseMessage]]:
    """Leave out what is gone, and leave no call without its result nor result without its call."""
    loaded = [(entry, entry.message) for entry in entries if entry.message and not entry.gone]
    if len(loaded) == len(entries):
        return loaded
    loaded = []
    unanswered: list[Any] = []
    lost_reply = False
    for index, entry in enumerate(entries):
        message, stand_in = entry.message, f"{_STAND_IN}{entry.seq}"
        if message is not None and not entry.gone:
            if message.type == "ai":
                unanswered = [call["id"] for call in message.__dict__["tool_calls"]]
                lost_reply = False
            elif message.type == "tool":
                if (call := message.__dict__["tool_call_id"]) in unanswered:
                    unanswered.remove(call)
                elif lost_reply:
                    continue
            else:
                unanswered = []
            loaded.append((entry, message))
        elif entry.placeholder is not None:
            loaded.append((entry, AIMessage(entry.placeholder, id=stand_in)))
        elif lost := _lost_calls(unanswered, entries[index + 1 : index + len(unanswered)]):
            unanswered.remove(lost[0])
            loaded.append((entry, ToolMessage("[removed]", tool_call_id=lost[0], id=stand_in)))
        else:
            lost_reply = True
    return loaded


def _lost_calls(unanswered: list[Any], after: list[Entry]) -> list[Any]:
    answered = [getattr(entry.message, "tool_call_id", None) for entry in after if not entry.gone]
    return [call for call in unanswered if call not in answered]


async def answer(outcome: Awaitable[T] | T) -> T:
    """Return what either kind of store gives. With a blocking one, nothing ever suspends."""
    return await outcome if isawaitable(outcome) else outcome


class Mirror:
    """Holds every message from some seq on, and any other event that was pointed at."""

    def __init__(self, store: Store | AsyncStore, task_id: str, codec: Codec) -> None:
        self.store, self.task_id, self.codec = store, task_id, codec
        self.seq = 0
        self.changes = 0
        """How many reads have found what the mirror had not written itself."""
        self.lost_at = 0
        """The seq by which the mirror last found that a message it had was taken back."""
        self.entries: dict[int, Entry] = {}
        self.moved: dict[int, int] = {}
        """Where a message went that was first kept aside."""
        self._log: list[Entry] = []
        self._log_from = END_OF_LOG
        self._by_id: dict[str | None, list[Entry]] = {}
        self._earlier: dict[int, Entry] = {}
        self._cursor: str | None = None
        self._reset_at = 0
        """The seq by which the mirror last found that the log had done more than grow."""
        self._written: str | None = None
        """The key of the record at `seq`, if that was written since the cursor was read."""

    async def _records(self, *keys: Any, **options: Any) -> Records:
        return await answer(self.store.records(self.task_id, *keys, **options))

    async def read(self, first: str | None, last: str | None, count: int | None) -> list[Stored]:
        """Read records by key, and catch up with the log in the same round trip."""
        since = [[self.seq, self.seq]] if self._written else []
        since += [[self.seq + 1, END_OF_LOG]] if self.seq else []
        found = await self._records(first, last, max_keys=count, seqs=since, cursor=self._cursor)
        keys = [event.key for event in found.events if event.seq == self.seq]
        is_stale = found.stale or self._written not in (None, *keys)  # or that was rolled back
        if found.seq != self.seq or (is_stale and found.seq):  # an empty log is always stale
            self.changes += 1
        if is_stale:
            await self._read_again(found.seq)
        else:
            self._extend([self._hold(event) for event in found.events[len(keys) :]])
        self.seq, self._cursor, self._written = found.seq, found.cursor, None
        return found.records

    async def _read_again(self, seq: int) -> None:
        apart = self.entries.keys() - self.moved - {entry.seq for entry in self._log}
        held = [[min(self._log_from, seq + 1), END_OF_LOG], *([at, at] for at in apart)]
        self._earlier |= self.entries
        self.entries, self.moved, self._by_id, self._log = {}, {}, {}, []
        self._cursor, self._log_from, self._reset_at = None, seq + 1, seq
        await self.fetch(held)
        had = {at for at, entry in self._earlier.items() if not entry.gone}
        if any(entry.is_lost and at in had for at, entry in self.entries.items()):
            self.lost_at = seq
        self._earlier = {}

    async def write(self, events: list[dict[str, Any]], read_seq: int | None) -> None:
        """Append a batch that ends in a record, unless the log has moved on."""
        if read_seq is not None and (read_seq < self._reset_at or not self.seq):
            events[0]["read_seq"] = read_seq  # otherwise `expected_seq` tells of any delete
        events = list(map(dated, events))
        await answer(self.store.append_events(self.task_id, events, expected_seq=self.seq))
        self.seq += len(events)
        self._written = events[-1]["meta"]["key"]
        if any("message_type" in event.get("meta", ()) for event in events):
            self._cursor = None  # only a new read says what the gate makes of it

    async def shown_after(self, seq: int) -> list[Entry]:
        """Return the conversation's messages that were stored after a seq, in its order."""
        await self.fetch([[seq + 1, END_OF_LOG]])
        if not self._log or self._log[-1].seq <= seq:
            return []
        return [entry for entry in self._conversation() if entry.seq > seq]

    def _conversation(self) -> list[Entry]:
        turns: dict[str, list[Entry]] = {TURN_ZERO: []}
        for _, entry in sorted(self.entries.items()):
            if entry.event_type == "message":
                turns.setdefault(entry.turn_id, []).append(entry)
        return [entry for turn in turns.values() for entry in turn if entry.stands]

    def shown_from(self, line: list[Entry]) -> tuple[list[Entry], str]:
        """Return the conversation from where a line begins to speak, and its last turn."""
        shown = self._conversation()
        place = {entry.origin or entry.seq: n for n, entry in enumerate(shown)}
        last_turn = shown[-1].turn_id if shown else TURN_ZERO
        front: list[Entry] = []
        for entry in line:
            said = self.said_as(entry)
            n = place.get(said.origin or said.seq)
            if n is not None and is_spoken(said.message):
                return [e for e in front if e not in shown[n:]] + shown[n:], last_turn
            if n is not None or said.event_type != "message":
                front.append(entry if n is None else shown[n])
        return front, last_turn

    def said_as(self, entry: Entry) -> Entry:
        return self.entries.get(entry.twin or entry.seq, entry)

    def require_readable(self, entries: list[Entry]) -> None:
        if seqs := [entry.seq for entry in entries if entry.is_unreadable]:
            raise WrongState(
                f"the message at seq {seqs[0]} is in a format that LangChain cannot read, so the"
                " graph would not get it: retract it, or read this conversation with context"
            )

    async def events(self, spans: Spans) -> list[Stored]:
        return (await self._records(seqs=spans)).events if spans else []

    async def fetch(self, spans: Iterable[list[int]]) -> None:
        """Hold every message in these spans."""
        spans, until = list(spans), self._log_from
        start = min([until, *(first for first, last in spans if first < last)])
        singles = {seq for seq, last in spans if seq == last and not self._span(seq, seq)}
        wanted = [[start, until - 1]] * (start < until) + [[seq, seq] for seq in singles]
        events = {event.seq: event for event in await self.events(wanted)}.values()
        messages = [self._hold(event) for event in events if event.event_type == "message"]
        if start < until:
            later, self._log, self._log_from = self._log, [], start
            self._extend([entry for entry in messages if start <= entry.seq < until] + later)
        for event in events:
            if event.event_type != "message" and event.seq in singles:
                await self._hold_aside(event)

    async def _hold_aside(self, event: Stored) -> None:
        if event.event_type == "record" and event.meta is None:
            for record in (await self._records(aside_key(event.seq))).records:
                seq = self.moved[event.seq] = record.meta["moved"]
                await self.fetch([[seq, seq]])
        elif twin := (event.meta or {}).get("twin"):
            await self.fetch([[twin, twin]])
            entry = self._hold(event)
            entry.twin, entry.gone = twin, entry.gone or self.entries[twin].gone
        else:
            self._hold(event)

    def _hold(self, event: Stored) -> Entry:
        if held := self.entries.get(event.seq):
            return held
        retracted = event.retraction is not None
        entry = Entry(event.seq, event.event_type, event.turn_id, None)
        entry.placeholder, entry.rewound = event.placeholder, event.rewound
        entry.retracted = retracted
        data = event.data
        if data is not None and event.event_type == "compacted" and event.meta:
            data = event.meta["message"] | {"content": data["summary"]}
        meta = event.meta or {}
        entry.origin = meta.get("origin") if meta.get("repeated") else None
        if data:
            entry.message = self.codec.load_stored(data, event.format)
            entry.is_unreadable = entry.message is None and entry.shown
        if entry.message is not None:
            if entry.message.id is None and event.format and "anonymous" not in meta:
                entry.message.id = f"turnlog-{entry.origin or entry.seq}"  # the same at each load
        elif earlier := self._earlier.get(event.seq):
            entry.message, entry.gone = earlier.message, True
        if entry.message is None or (retracted and event.retraction.get("by") != BY_GRAPH):
            entry.gone = True
            entry.placeholder = None if retracted else entry.placeholder
        self._index(entry)
        return entry

    def _index(self, entry: Entry) -> None:
        self.entries[entry.seq] = entry
        if entry.message is not None:
            self._by_id.setdefault(entry.message.id, []).append(entry)

    def _extend(self, messages: list[Entry]) -> None:
        for entry in messages:
            entry.follows = self._log[-1].seq if self._log else None
            self._log.append(entry)

    def add(self, entry: Entry) -> None:
        """Hold what a batch is about to write."""
        self._index(entry)
        self._extend([entry] * (entry.event_type == "message"))

    def with_id(self, message_id: str | None) -> list[Entry]:
        return self._by_id.get(message_id, [])

    def forget_unwritten(self) -> None:
        """Undo what a batch that failed has added."""
        entries = [entry for entry in self.entries.values() if entry.seq <= self.seq]
        self.entries, self._by_id = {}, {}
        for entry in entries:
            self._index(entry)
        self._log = [entry for entry in self._log if entry.seq <= self.seq]
        self.moved = {aside: seq for aside, seq in self.moved.items() if seq <= self.seq}

    def _span(self, first: int, last: int) -> list[Entry]:
        if first == last:
            entry = self.entries.get(self.moved.get(first, first))
            return [entry] if entry else []
        log = self._log
        return log[bisect_left(log, first, key=_seq) : bisect_right(log, last, key=_seq)]

    def at(self, spans: Iterable[list[int]]) -> list[Entry]:
        return list(chain.from_iterable(starmap(self._span, spans)))

    def copies_at(self, spans: Spans) -> list[Any]:
        return [entry.copy(message) for entry, message in loadable(self.at(spans))]

    def match(self, messages: Sequence[BaseMessage], likely: Sequence[Entry]) -> list[Entry | None]:
        """Return the entry of each message that is stored. Most are where they are in `likely`."""
        size = min(len(messages), len(likely))
        matched: list[Entry | None] = [*likely[:size]]
        if not are_equal(messages[:size], [entry.message for entry in likely[:size]]):
            same = takewhile(lambda n: self._is(likely[n], messages[n]), range(size))
            matched = [likely[n] for n in same]
        taken = set(matched)
        for message in messages[len(matched) :]:
            matched.append(self._find(message, taken))
            taken.add(matched[-1])
        return matched

    def _find(self, message: BaseMessage, taken: set[Entry | None]) -> Entry | None:
        if message.id and message.id.startswith(_STAND_IN):
            entry = self.entries.get(int(message.id.removeprefix(_STAND_IN)))
            if entry and entry.gone:  # else it stood in for something of another thread
                return entry
        same = [
            entry
            for entry in self.with_id(message.id)
            if entry not in taken and entry.seq not in self.moved and self._is(entry, message)
        ]
        return max(same, key=lambda entry: (entry.shown, entry.seq), default=None)

    def _is(self, entry: Entry, message: BaseMessage) -> bool:
        held = entry.message
        if held is None or type(held) is not type(message) or held.id != message.id:
            return False
        if are_equal([message], [held]):
            return True
        dump = self.codec.dump_message
        return held.content == message.content and dump(held) == dump(message)
