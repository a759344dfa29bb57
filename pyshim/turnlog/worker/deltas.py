"""What a turn's model has streamed, until the database has it."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from turnlog._shared.codec import encode

Kind = Literal["text", "reasoning"]

_MAX_CHARACTERS = 32_000
"""In one delta, so that a backlog cannot make a beat too long to keep the leases."""


def _joined(pieces: list[str]) -> str:
    """Halves of a surrogate pair become one character, as the database counts them."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


class Deltas:
    """Gathers pieces for the beat. What is unsent at a stream's end is left to the reply."""

    def __init__(self, hurry: Callable[[], None]) -> None:
        self._hurry = hurry
        self._meta: Any = None
        self._seen: str | None = None
        self._unsent: dict[Kind, list[str]] = {}
        self._offsets: Counter[Kind] = Counter()
        self._on_its_way: dict[str, Any] = {}
        self._has_landed = asyncio.Event()
        self.is_open = self.has_first_piece = False

    @contextmanager
    def stream(self, meta: Any, seen: str | None) -> Iterator[None]:
        """Take the pieces of one reply. A `meta` that is no JSON fails here, and not the beat."""
        self._meta = None if meta is None else json.loads(encode(meta, "meta"))
        self._seen = seen
        self._offsets.clear()
        self.is_open = True
        try:
            yield
        finally:
            self.close()

    def close(self) -> None:
        """Take no more of this reply."""
        self._unsent.clear()
        self.is_open = self.has_first_piece = False

    def add(self, kind: Kind, text: str | None) -> None:
        """Take a piece."""
        if text and self.is_open:
            if kind not in self._unsent and not self._offsets[kind]:
                self.has_first_piece = True
                self._hurry()
            self._unsent.setdefault(kind, []).append(text)

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._on_its_way)

    def take(self) -> dict[str, Any]:
        """Return what a beat should carry: the same again, until `land` is called."""
        self.has_first_piece = False
        if self._unsent and not self._on_its_way:
            deltas = [self._next_delta(kind) for kind in list(self._unsent)]
            self._on_its_way = {"deltas": deltas, "meta": self._meta}
            if any(delta["offset"] == 0 for delta in deltas):
                self._on_its_way["seen"] = self._seen
            self._has_landed.clear()
        return self._on_its_way

    def _next_delta(self, kind: Kind) -> dict[str, Any]:
        text, offset = _joined(self._unsent.pop(kind)), self._offsets[kind]
        if len(text) > _MAX_CHARACTERS:
            text, self._unsent[kind] = text[:_MAX_CHARACTERS], [text[_MAX_CHARACTERS:]]
        self._offsets[kind] += len(text)
        return {"text": text, "offset": offset, "kind": kind}

    def land(self) -> None:
        """Note that the database has stored or refused what was taken."""
        self._on_its_way = {}
        self._has_landed.set()

    async def landed(self) -> None:
        """Wait for a delta that is on its way, since after the reply it would begin another."""
        while self._on_its_way:
            await self._has_landed.wait()
