"""What both protocols share: following a turn, and sending each thing once."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

from turnlog import AsyncStore, Feed, TaskErased
from turnlog.ui.conversation import Conversation, Exchange, Item, Text, Tool, goes_on

Event = dict[str, Any]

HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
FAILED = "Task execution failed."
KEEP_ALIVE_SECONDS = 15


class Decision(NamedTuple):
    """The last three arguments of `decide`."""

    call: str
    approved: bool
    reason: str | None


def framed(events: Iterable[Event]) -> bytes:
    """Server-sent events in ASCII, so that no character of a text is taken for a line's end."""
    return "".join(f"data: {json.dumps(e, separators=(',', ':'))}\n\n" for e in events).encode()


class Relay(ABC):
    """One response. It follows one turn or, given none, each running turn until none is left."""

    opening = closing = b": turnlog\n\n"
    """What the response begins and ends with. Some servers take an empty piece for the end."""

    def __init__(self, turn_id: str | None) -> None:
        self.conversation = Conversation()
        self.sent: dict[str, Item] = {}
        """What the client has of the turn being followed."""
        self._wanted = turn_id
        self._following: str | None = None
        self._open: dict[str, Text] = {}
        self._is_over = False

    @abstractmethod
    def begin_turn(self, exchange: Exchange) -> Iterator[Event]:
        """Start on a turn, and set `sent`."""

    @abstractmethod
    def redraw(self, exchange: Exchange | None) -> Iterator[Event]:
        """Send the whole conversation, because something in it was taken back."""

    @abstractmethod
    def text(self, step: str, item: Text, added: str = "") -> Iterator[Event]:
        """Send a text's start, a delta, or its end."""

    @abstractmethod
    def tool(self, before: Tool | None, item: Tool) -> Iterator[Event]:
        """Send a call, or its new state."""

    @abstractmethod
    def end_turn(self, exchange: Exchange, is_last: bool) -> Iterator[Event]:
        """Say how a turn has come to rest."""

    @abstractmethod
    def end_without_turn(self, error: str | None) -> Iterator[Event]:
        """End a response that has no turn to follow."""

    async def stream(self, store: AsyncStore, task_id: str, **options: Any) -> AsyncIterator[bytes]:
        """Yield server-sent events, each poll's in one piece."""
        yield self.opening
        written_at = time.monotonic()
        try:
            async with aclosing(store.watch(task_id, **options)) as feeds:
                async for feed in feeds:
                    events = framed(self._events(feed))
                    if events or time.monotonic() - written_at >= KEEP_ALIVE_SECONDS:
                        yield events or b": waiting\n\n"
                        written_at = time.monotonic()
                    if self._is_over:
                        break
        except TaskErased:
            self.conversation = Conversation()
            gone = self.end_without_turn("This conversation has been deleted.")
            yield framed([*self._close_texts(), *self.redraw(None), *gone])
        yield self.closing

    def _events(self, feed: Feed) -> Iterator[Event]:
        if self._following is not None and not feed.parts:
            return
        taken_back = self.conversation.apply(feed)
        exchange = self._exchange_to_follow()
        if taken_back:
            yield from self._close_texts()
            yield from self.redraw(exchange)
        if exchange is None:
            self._is_over = True
            never_seen = self._wanted is not None and self._following is None
            yield from self.end_without_turn("There is no such turn." if never_seen else None)
        while exchange is not None:
            yield from self._catch_up(exchange)
            if not self.conversation.is_at_rest(exchange):
                return
            following = self.conversation.next_after(exchange) if self._wanted is None else None
            self._is_over = following is None
            yield from self._close_texts()
            yield from self.end_turn(exchange, is_last=self._is_over)
            exchange = following

    def _exchange_to_follow(self) -> Exchange | None:
        if turn_id := self._following or self._wanted:
            return self.conversation.exchange(turn_id)
        return self.conversation.first_running() or next(
            reversed(self.conversation.exchanges()), None
        )

    def _catch_up(self, exchange: Exchange) -> Iterator[Event]:
        if self._following != exchange.turn_id:
            self._following = exchange.turn_id
            yield from self.begin_turn(exchange)
        for id, item in exchange.items.items():
            before = self.sent.get(id)
            if item == before:
                continue
            if isinstance(item, Tool):
                yield from self.tool(before if isinstance(before, Tool) else None, item)
            elif item.role != "user":
                held = before.text if isinstance(before, Text) and goes_on(before, item) else ""
                yield from self._extend(item, item.text[len(held) :])
        self.sent = exchange.items

    def _extend(self, item: Text, added: str) -> Iterator[Event]:
        if added:
            if item.id not in self._open:
                self._open[item.id] = item
                yield from self.text("start", item)
            yield from self.text("delta", item, added)
        if not item.is_growing and item.id in self._open:
            yield from self.text("end", self._open.pop(item.id))

    def _close_texts(self) -> Iterator[Event]:
        while self._open:
            yield from self.text("end", self._open.popitem()[1])
