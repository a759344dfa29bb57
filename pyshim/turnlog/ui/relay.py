"""What both protocols share: following a turn, and sending each thing once."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from turnlog import AsyncStore, Feed, Receipt, TaskErased
from turnlog.ui.conversation import Conversation, Exchange, Item, Text, Tool, View

Event = dict[str, Any]

HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
FAILED = "Task execution failed."
KEEP_ALIVE_SECONDS = 15
_compact = json.JSONEncoder(separators=(",", ":")).encode


def framed(events: Iterable[Event]) -> bytes:
    """Server-sent events in ASCII, so that no character of a text is taken for a line's end."""
    return "".join([f"data: {_compact(e)}\n\n" for e in events]).encode()


class Relay(ABC):
    """One response. It follows one turn or, given none, each running turn until none is left."""

    opening = closing = b": turnlog\n\n"
    """What the response begins and ends with. Some servers take an empty piece for the end."""

    def __init__(self, turn: str | Receipt | None, view: View, is_behind: bool = False) -> None:
        """Given a question's receipt, it reads only what has happened since, while that will do."""
        self.conversation, self._view = Conversation(view), view
        self.sent: dict[str, Item] = {}
        """What the client has of the turn being followed."""
        self._wanted = turn.turn_id if isinstance(turn, Receipt) else turn
        self._cursor = turn.first_seq - 1 if isinstance(turn, Receipt) and not is_behind else 0
        self._shown_through = 0
        """The client has what the first feed repeats, up to this position."""
        self._owes_redraw = is_behind
        self._following: str | None = None
        self._open: dict[str, Text] = {}
        self._is_over = False

    def start_after(self, seq: int, position: int) -> None:
        """Read on from the client's last row, to find the turns that it has missed."""
        self._cursor, self._shown_through = min(self._cursor, max(seq, 0)), position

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

    async def stream(self, store: AsyncStore, task_id: str) -> AsyncIterator[bytes]:
        """Yield server-sent events, each poll's in one piece."""
        yield self.opening
        view, written_at = self._view, time.monotonic()
        try:
            while not self._is_over:
                watch = store.watch(task_id, self._cursor, poll=view.poll, **view.of_feed)
                async with aclosing(watch) as feeds:
                    async for feed in feeds:
                        if (events := self._passed_on(feed)) is None:
                            if not self._take_in(feed):
                                self.conversation, self._cursor = Conversation(view), 0
                                break
                            events = framed(self._events())
                        if events or time.monotonic() - written_at >= KEEP_ALIVE_SECONDS:
                            yield events or b": waiting\n\n"
                            written_at = time.monotonic()
                        if self._is_over:
                            break
        except TaskErased:
            self.conversation = Conversation(view)
            gone = self.end_without_turn("This conversation has been deleted.")
            yield framed([*self._close_texts(), *self.redraw(None), *gone])
        yield self.closing

    def _passed_on(self, feed: Feed) -> bytes | None:
        """The events of the commonest feeds, which have no news or only more of an open text."""
        if self._following and not feed.parts:
            return b""
        if len(feed.parts) == 1:
            for id in self._open:
                if added := self.conversation.grow(self.sent[id], feed.parts[0]):
                    return framed(self.text("delta", self._open[id], added))
        return None

    def _take_in(self, feed: Feed) -> bool:
        """Apply a feed. Returns False if the whole conversation is needed, and was not read."""
        self._owes_redraw |= self.conversation.apply(feed)
        if not self._cursor:
            return True
        exchange = self.conversation.exchange(self._wanted or "")
        if not (exchange and exchange.question and exchange.question.seq > self._cursor):
            return False
        # The first feed of a task with gated messages has them all, changed or not.
        news = (
            part
            for part in feed.parts
            if self._following or (part.kind != "message" and part.position > self._shown_through)
        )
        self._owes_redraw |= any(part.position < exchange.position for part in news)
        return not self._owes_redraw and exchange.state.waits_for != "earlier_turn"

    def _events(self) -> Iterator[Event]:
        exchange = self._exchange_to_follow()
        if self._owes_redraw:
            self._owes_redraw = False
            yield from self._close_texts()
            yield from self.redraw(exchange)
        if exchange is None:
            self._is_over = True
            never_seen = self._wanted is not None and self._following is None
            yield from self.end_without_turn("There is no such turn." if never_seen else None)
        while exchange is not None:
            yield from self.catch_up(exchange)
            if not self.conversation.is_at_rest(exchange):
                return
            following = self.conversation.next_after(exchange) if self._wanted is None else None
            self._is_over = following is None
            yield from self._close_texts()
            yield from self.end_turn(exchange, is_last=self._is_over)
            exchange = following

    def _exchange_to_follow(self) -> Exchange | None:
        if turn_id := self._following or self._wanted:
            exchange = self.conversation.exchange(turn_id)
            if exchange or self._following is None:
                return exchange
            self._wanted = None  # another version has taken its place
        return self.first_to_follow()

    def first_to_follow(self) -> Exchange | None:
        """Where a response that was given no turn begins."""
        return self.conversation.first_running() or self.conversation.last()

    def catch_up(self, exchange: Exchange) -> Iterator[Event]:
        """Send what the client lacks of a turn."""
        if self._following != exchange.turn_id:
            self._following = exchange.turn_id
            yield from self.begin_turn(exchange)
        for id, item in exchange.items.items():
            before = self.sent.get(id)
            if item is before or item == before:
                continue
            if isinstance(item, Tool):
                yield from self.tool(before if isinstance(before, Tool) else None, item)
            elif item.role != "user":
                held = before.text if isinstance(before, Text) and before.goes_on(item) else ""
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
