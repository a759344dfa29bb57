"""Gathers a stream's tokens into a few deltas a second."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any, Literal, Self

from turnlog.worker.lease import Lease
from turnlog.worker.outages import patiently

Kind = Literal["text", "reasoning"]

_GATHER_SECONDS = 0.25


def _joined(pieces: list[str]) -> str:
    """Halves of a surrogate pair become one character, as the database counts them."""
    return "".join(pieces).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


class Deltas:
    """Sends the first piece at once. What is unsent at the end is left to the finished reply."""

    def __init__(self, lease: Lease, meta: Any) -> None:
        self._lease, self._meta = lease, meta
        self._unsent: dict[Kind, list[str]] = {}
        self._offsets: Counter[Kind] = Counter()
        self._has_news, self._is_over = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        self._sending = asyncio.create_task(self._send())
        return self

    def add(self, kind: Kind, text: str | None) -> None:
        """Take a piece, or raise the error with which an earlier one was refused."""
        if self._sending.done():
            self._sending.result()
        if text:
            self._unsent.setdefault(kind, []).append(text)
            self._has_news.set()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for a delta that is on its way, since after the reply it would begin another."""
        self._is_over.set()
        self._has_news.set()
        if kind is asyncio.CancelledError:
            self._sending.cancel()
        # If one was refused, the reply will be.
        await asyncio.gather(self._sending, return_exceptions=True)

    async def _send(self) -> None:
        store, (task_id, turn_id, attempt) = self._lease.store, self._lease.fence
        while await self._has_news.wait() and not self._is_over.is_set():
            self._has_news.clear()
            unsent, self._unsent = self._unsent, {}
            for kind, pieces in unsent.items():
                text = _joined(pieces)
                await patiently(
                    store.delta,
                    task_id,
                    text,
                    offset=self._offsets[kind],
                    kind=kind,
                    turn_id=turn_id,
                    attempt=attempt,
                    meta=self._meta,
                )
                self._offsets[kind] += len(text)
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    await self._is_over.wait()
