"""A task as a front end shows it, kept up to date from the feed."""

from dataclasses import dataclass, replace
from typing import Any

from turnlog import AsyncStore, Call, Extension, Feed, Message, Part, Reasoning, Removal, TurnState

_Key = tuple[str, int, str]
"""A row's kind and position, and a call's handle."""
_KINDS = ("turn", "message", "reasoning", "call")
"""The order of rows at one position."""
_Row = Message | Call | Reasoning | TurnState


@dataclass(frozen=True, slots=True)
class Text:
    """What the user or the assistant said, or the assistant's reasoning."""

    id: str
    position: int
    role: str
    text: str
    is_growing: bool


@dataclass(frozen=True, slots=True)
class Tool:
    """A call. Its state is running, asked, answered, error or denied."""

    id: str
    position: int
    name: str
    state: str
    arguments: Any
    output: str | None

    @property
    def has_result(self) -> bool:
        """Whether it has come to an end."""
        return self.state not in ("running", "asked")


Item = Text | Tool


def _said(row: Message, turn_position: int | None) -> Text:
    is_growing = row.status == "streaming"
    # The question keeps the id that the client gave it. A last U+FFFD may be half an emoji.
    id = row.turn_id if row.position == turn_position else f"text:{row.position}"
    text = row.content.removesuffix("\ufffd") if is_growing else row.content
    return Text(id, row.position, row.role, text, is_growing)


def _thought(row: Reasoning, nth: int, is_growing: bool) -> Text:
    # Numbered, because the finished reasoning has another position than the streamed.
    text = row.content.removesuffix("\ufffd") if is_growing else row.content
    return Text(f"reasoning:{nth}:{row.turn_id}", row.position, "reasoning", text, is_growing)


def _tool(row: Call, turn_has_ended: bool) -> Tool:
    if row.state != "open":
        state = "denied" if row.approval == "denied" else row.state
    elif turn_has_ended:
        state = "error"
    else:
        state = "asked" if row.approval == "asked" else "running"
    return Tool(row.call, row.position, row.name, state, row.arguments, row.output)


def goes_on(before: Item, after: Item | None) -> bool:
    """Whether nothing has to be taken back to get from one to the other."""
    if isinstance(before, Text):
        return isinstance(after, Text) and after.text.startswith(before.text)
    if not isinstance(after, Tool):
        return False
    # A later turn withdraws a request for approval, while the stream follows only that later one.
    is_withdrawn = (before.state, after.state) == ("asked", "error")
    return not is_withdrawn and (after.has_result or not before.has_result)


class Exchange:
    """One turn: its state, and its items in the order in which they are shown."""

    def __init__(self, turn_id: str) -> None:
        self.turn_id = turn_id
        self.rows: dict[_Key, _Row] = {}
        self.position = 0
        self.state = TurnState(turn_id, None, None)
        self.items: dict[str, Item] = {}

    @property
    def status(self) -> str | None:
        """Its ending, else its delivery status."""
        return self.state.ending or self.state.delivery_status

    @property
    def has_reply(self) -> bool:
        """Whether it shows anything but the user's words."""
        return any(getattr(item, "role", None) != "user" for item in self.items.values())

    def arrange(self) -> None:
        """Make the items again from the rows."""
        rows = sorted(self.rows.items(), key=lambda e: (e[0][1], _KINDS.index(e[0][0])))
        turn_position, items, thoughts = None, list[Item](), 0
        for (_, position, _), row in rows:
            if isinstance(row, TurnState):
                self.position = turn_position = position
                self.state = row
        has_ended = self.state.ending is not None
        for _, row in rows:
            if isinstance(row, Message):
                items.append(_said(row, turn_position))
            elif isinstance(row, Call):
                items.append(_tool(row, has_ended))
            elif isinstance(row, Reasoning):
                thoughts += 1
                is_growing = row.streamed and row is rows[-1][1] and not has_ended
                # A reply's text may have its stream's earlier position, yet follows its reasoning.
                after_text = bool(items) and getattr(items[-1], "role", None) == "assistant"
                at = len(items) - (after_text and not row.streamed)
                items.insert(at, _thought(row, thoughts, is_growing))
        self.items = {item.id: item for item in items}


class Conversation:
    """Every turn of a task."""

    def __init__(self) -> None:
        self._exchanges: dict[str, Exchange] = {}
        self._owners: dict[_Key, Exchange] = {}

    @classmethod
    async def load(
        cls, store: AsyncStore, task_id: str, reasoning: bool, payloads: bool
    ) -> "Conversation":
        """Read a task as it stands."""
        conversation = cls()
        conversation.apply(await store.feed(task_id, reasoning=reasoning, payloads=payloads))
        return conversation

    def exchanges(self) -> list[Exchange]:
        """The turns, in order."""
        return sorted(self._exchanges.values(), key=lambda exchange: exchange.position)

    def exchange(self, turn_id: str) -> Exchange | None:
        """One turn, if it is shown."""
        return self._exchanges.get(turn_id)

    def apply(self, feed: Feed) -> bool:
        """Take in what is new. Returns whether anything that was shown has been taken back."""
        taken_back = False
        for exchange in {touched for part in feed.parts for touched in self._apply(part)}:
            before = exchange.items
            exchange.arrange()
            taken_back |= not all(
                goes_on(item, exchange.items.get(id)) for id, item in before.items()
            )
            if not exchange.rows:
                del self._exchanges[exchange.turn_id]
        return taken_back

    def _apply(self, part: Part) -> list[Exchange]:
        data, key = part.data, (part.kind, part.position, getattr(part.data, "call", ""))
        if isinstance(data, Removal):
            return self._remove(part.kind, part.position, data.through)
        if isinstance(data, Extension):
            if not (owner := self._owners.get(key)):
                return []
            row: Any = owner.rows[key]
            owner.rows[key] = replace(row, content=data.added_to(row.content))
        else:
            owner = self._exchanges.setdefault(data.turn_id, Exchange(data.turn_id))
            self._owners[key], owner.rows[key] = owner, data
        return [owner]

    def _remove(self, kind: str, first: int, last: int) -> list[Exchange]:
        keys = [(kind, first, "")] if kind == "message" else list(self._owners)
        owners = []
        for key in keys:
            if key[0] == kind and first <= key[1] <= last and key in self._owners:
                owners.append(self._owners.pop(key))
                del owners[-1].rows[key]
        return owners

    def is_at_rest(self, exchange: Exchange) -> bool:
        """Whether nothing more will be said in a turn until somebody acts."""
        if exchange.status is not None:
            return exchange.status not in ("pending", "claimed", "dispatched")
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

    def next_after(self, exchange: Exchange) -> Exchange | None:
        """The turn to follow when one is at rest. It may have been answered within one poll."""
        for later in self.exchanges():
            if later.position > exchange.position and (
                later.has_reply or not self.is_at_rest(later)
            ):
                return later
        return self.first_running()
