"""A task as a front end shows it, kept up to date from the feed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from turnlog import (
    AsyncStore,
    Call,
    Extension,
    Feed,
    Message,
    Part,
    Reasoning,
    Removal,
    ToolCall,
    TurnState,
)

_Key = tuple[str, int, str]
"""A row's kind and position, and a call's handle."""
_KINDS = ("turn", "message", "reasoning", "call")
"""The order of rows at one position."""
_SOMEBODY = ("approval", "outcome", "requeue")
"""What a turn may wait for that does not come by itself."""
_HALF = "\ufffd"
"""At the end of a text that still grows, this may be half an emoji."""
_Row = Message | Call | Reasoning | TurnState


class Options(TypedDict, total=False):
    """The fields of `View`, as keyword arguments."""

    reasoning: bool
    payloads: bool
    browser_tools: Collection[str]
    files: str
    poll: float


@dataclass(frozen=True, slots=True)
class View:
    """What a page gets of a task."""

    reasoning: bool = False
    payloads: bool = False
    browser_tools: Collection[str] = ()
    """The tools that the page runs. Other calls are handed off too, as to a webhook."""
    files: str = "attachment:"
    """What comes before a handle in the address of a stored file."""
    poll: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.browser_tools, str):
            raise TypeError("browser_tools takes a list of names, not one str")

    @property
    def of_feed(self) -> dict[str, Any]:
        """What to ask the feed for."""
        return {"reasoning": self.reasoning, "payloads": self.payloads or bool(self.browser_tools)}

    def is_for_browser(self, call: ToolCall) -> bool:
        """Whether the page is to run an open call."""
        return call.handed_off and call.name in self.browser_tools and call.approval != "asked"


class File(NamedTuple):
    """A file in a user's message."""

    url: str
    media_type: str
    name: str | None


@dataclass(slots=True)
class Text:
    """What the user or the assistant said, or the assistant's reasoning."""

    id: str
    position: int
    role: str
    text: str
    is_growing: bool
    seq: int
    files: tuple[File, ...] = ()

    def goes_on(self, after: "Item | None") -> bool:
        """Whether nothing has to be taken back to get from this to that."""
        return isinstance(after, Text) and after.text.startswith(self.text)


@dataclass(frozen=True, slots=True)
class Tool:
    """A call. Its state is the feed's, or denied. An open one is running, asked or browser."""

    id: str
    position: int
    name: str
    state: str
    arguments: Any
    output: str | None

    @property
    def has_result(self) -> bool:
        """Whether it has come to an end."""
        return self.state not in ("running", "asked", "browser")

    def goes_on(self, after: "Item | None") -> bool:
        """Whether nothing has to be taken back to get from this to that."""
        # A later turn withdraws a request for approval while the stream follows that later one.
        if isinstance(after, Tool) and (self.has_result or after.state == "withdrawn"):
            return (after.state, after.output) == (self.state, self.output)
        return isinstance(after, Tool)


Item = Text | Tool


def _files(row: Message, view: View) -> Iterator[File]:
    # A list that came as meta.attachments may hold anything.
    for file in row.attachments if isinstance(row.attachments, list) else ():
        match file:
            case {"handle": str(handle)}:
                url = view.files + handle
            case {"url": str(url)}:
                pass
            case _:
                continue
        unlabelled = "image/*" if file.get("type") == "image" else "application/octet-stream"
        yield File(url, file.get("media_type") or unlabelled, file.get("name"))


def _tool(row: Call, view: View) -> Tool:
    if row.state != "open":
        state = "denied" if row.approval == "denied" else row.state
    elif row.approval == "asked":
        state = "asked"
    else:
        state = "browser" if view.is_for_browser(row) else "running"
    is_whole = view.payloads or row.name in view.browser_tools
    arguments = row.arguments if is_whole or state == "asked" else None
    return Tool(
        row.call, row.position, row.name, state, arguments, row.output if is_whole else None
    )


class Exchange:
    """One turn: its state, and its items in the order in which they are shown."""

    def __init__(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self.rows: dict[_Key, _Row] = {}
        self.texts: dict[_Key, str] = {}
        """The content of each message and reasoning, with all that has extended it."""
        self.position = 0
        self.state = TurnState(turn_id, None, None)
        self.items: dict[str, Item] = {}

    @property
    def status(self) -> str | None:
        """Its ending, else its delivery status."""
        return self.state.ending or self.state.delivery_status

    @property
    def has_stopped(self) -> bool:
        """Whether it has ended without its answer, so that `retry` can take it up."""
        return self.state.ending in ("failed", "cancelled")

    @property
    def last_seq(self) -> int:
        """The event that began its newest row."""
        return max(getattr(row, "seq", 0) for row in self.rows.values())

    @property
    def has_reply(self) -> bool:
        """Whether it shows anything but the user's words."""
        return any(getattr(item, "role", None) != "user" for item in self.items.values())

    @property
    def question(self) -> Text | None:
        """The user's message, unless the turn was woken or its question is hidden."""
        item = self.items.get(self.turn_id)
        return item if isinstance(item, Text) else None

    def tools(self, state: str | None = None) -> list[Tool]:
        """Its calls, or those in one state."""
        return [i for i in self.items.values() if isinstance(i, Tool) and state in (None, i.state)]

    def arrange(self, view: View) -> None:
        """Make the items again from the rows."""
        rows = sorted(self.rows.items(), key=lambda e: (e[0][1], _KINDS.index(e[0][0])))
        items, thoughts = list[Item](), 0
        for key, row in rows:
            if isinstance(row, TurnState):
                self.position, self.state = key[1], row
            elif isinstance(row, Message):
                # The question keeps the id that the client gave it.
                id = self.turn_id if row.position == self.position else f"text:{row.position}"
                items.append(said := self._text(key, row, id, row.role, row.status == "streaming"))
                said.files = tuple(_files(row, view)) if row.role == "user" else ()
            elif isinstance(row, Call):
                items.append(_tool(row, view))
            else:
                # Numbered, because the finished reasoning has another position than the streamed.
                thoughts += 1
                id = f"reasoning:{thoughts}:{self.turn_id}"
                is_growing = row.streamed and row is rows[-1][1] and not self.state.ending
                # A reply's text may have its stream's earlier position, yet follows its reasoning.
                after_text = bool(items) and getattr(items[-1], "role", None) == "assistant"
                at = len(items) - (after_text and not row.streamed)
                items.insert(at, self._text(key, row, id, "reasoning", is_growing))
        self.items = {item.id: item for item in items}

    def _text(self, key: _Key, row: Message | Reasoning, id: str, role: str, grows: bool) -> Text:
        text = self.texts[key].removesuffix(_HALF) if grows else self.texts[key]
        return Text(id, row.position, role, text, grows, row.seq)


class Conversation:
    """Every turn of a task."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._exchanges: dict[str, Exchange] = {}
        self._owners: dict[_Key, Exchange] = {}

    @classmethod
    async def load(cls, store: AsyncStore, task_id: str, view: View) -> "Conversation":
        """Read a task as it stands."""
        conversation = cls(view)
        conversation.apply(await store.feed(task_id, **view.of_feed))
        return conversation

    def exchanges(self) -> list[Exchange]:
        """The turns, in order."""
        return sorted(self._exchanges.values(), key=lambda exchange: exchange.position)

    def last(self) -> Exchange | None:
        """The last turn."""
        return max(self._exchanges.values(), key=lambda exchange: exchange.position, default=None)

    def exchange(self, turn_id: str) -> Exchange | None:
        """One turn, if it is shown."""
        return self._exchanges.get(turn_id)

    def apply(self, feed: Feed) -> bool:
        """Take in what is new. Returns whether anything that was shown has been taken back."""
        taken_back = False
        for exchange in {touched for part in feed.parts for touched in self._apply(part)}:
            before = exchange.items
            exchange.arrange(self._view)
            taken_back |= not all(i.goes_on(exchange.items.get(id)) for id, i in before.items())
            if not exchange.rows:
                del self._exchanges[exchange.turn_id]
        return taken_back

    def grow(self, item: Item, part: Part) -> str | None:
        """If a part only adds whole characters to this item, add them in place and return them."""
        data, key = part.data, (part.kind, part.position, "")
        if isinstance(data, Extension) and isinstance(item, Text) and item.position == key[1]:
            texts = self._owners[key].texts
            if not (data.drop or data.text.endswith(_HALF) or texts[key].endswith(_HALF)):
                item.text = texts[key] = texts[key] + data.text
                return data.text
        return None

    def _apply(self, part: Part) -> list[Exchange]:
        """Return the turns that must be arranged again."""
        data, key = part.data, (part.kind, part.position, getattr(part.data, "call", ""))
        if isinstance(data, Removal):
            return self._remove(part.kind, part.position, data.through)
        if isinstance(data, Extension):
            if not (owner := self._owners.get(key)):
                return []
            owner.texts[key] = data.added_to(owner.texts[key])
        else:
            owner = self._exchanges.setdefault(data.turn_id, Exchange(data.turn_id))
            self._owners[key], owner.rows[key] = owner, data
            owner.texts[key] = getattr(data, "content", "")
        return [owner]

    def _remove(self, kind: str, first: int, last: int) -> list[Exchange]:
        keys = [(kind, first, "")] if kind == "message" else list(self._owners)
        owners = []
        for key in keys:
            if key[0] == kind and first <= key[1] <= last and key in self._owners:
                owners.append(self._owners.pop(key))
                del owners[-1].rows[key], owners[-1].texts[key]
        return owners

    def is_at_rest(self, exchange: Exchange) -> bool:
        """Whether nothing more will be said in a turn until somebody acts."""
        state = exchange.state
        if state.ending or state.waits_for in _SOMEBODY:
            return True
        if state.waits_for == "results":
            return bool(exchange.tools("browser"))
        if state.waits_for == "earlier_turn":
            return any(e.state.waits_for == "approval" for e in self._exchanges.values())
        if state.delivery_status:
            return False
        # A turn that was never submitted need not be ended either.
        last = next(reversed(exchange.items.values()), None)
        if isinstance(last, Text) and last.role == "assistant" and not last.is_growing:
            return True
        return any(e.position > exchange.position for e in reversed(self._exchanges.values()))

    def first_running(self) -> Exchange | None:
        """The earliest turn that is not at rest."""
        exchanges = self.exchanges()
        candidates = (e for e in exchanges if e.status is not None or e is exchanges[-1])
        return next((e for e in candidates if not self.is_at_rest(e)), None)

    def first_overlapping(self, exchange: Exchange) -> Exchange:
        """Go back from a turn through those that had not ended when it was asked."""
        for earlier in reversed(self.exchanges()):
            if earlier.position < exchange.position:
                went_on = exchange.question and earlier.last_seq > exchange.question.seq
                if not (went_on or earlier.tools("withdrawn")):
                    break
                exchange = earlier
        return exchange

    def next_after(self, exchange: Exchange) -> Exchange | None:
        """The turn to follow when one is at rest. It may have been answered within one poll."""
        for later in self.exchanges():
            if later.position > exchange.position and (
                later.has_reply or not self.is_at_rest(later)
            ):
                return later
        return self.first_running()
