"""How followers wait: a store's share one poll, which a thread or a task runs while there are any.

A follower asks only when its consumer wants more, so a slow one misses polls and delays nobody.
A nudge marks the followers of its tasks, and the poll reads for those as soon as they ask.
It asks by itself the first time, and whenever the shared statement has failed. So an error
reaches only the follower whose request causes it.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg_pool import PoolClosed

from turnlog._connection.drivers import Driver
from turnlog._connection.modes import Job, done
from turnlog._connection.nudges import Nudges
from turnlog._operations.feeds import GrowingRows, Request, ask_together
from turnlog._operations.news import hash_of
from turnlog.errors import Unavailable
from turnlog.models import Changes, Feed

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from turnlog.store import AsyncStore, Store

_log = logging.getLogger("turnlog")

_TICK_SECONDS = 0.2
_TICKS_APART = 5
_ACTIVE_SECONDS = 30
"""How long a task is polled at every tick after news that came with no nudge."""

_Answer: TypeAlias = "Future[list[bytes] | None] | asyncio.Future[list[bytes] | None]"
"""A follower's rows, or None if it must ask by itself."""


class _Outages:
    """Lets a block lose the server, once it has run through: a wrong DSN is still an error."""

    def __init__(self, driver: Driver) -> None:
        self._reconnects = driver.reconnects
        self._has_worked = self._is_down = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            self._has_worked, self._is_down = True, False
            return False
        lost = isinstance(error, Unavailable | psycopg.OperationalError)
        if not (lost and self._reconnects and self._has_worked) or isinstance(error, PoolClosed):
            return False
        if not self._is_down:
            _log.warning("follow() will resume when PostgreSQL answers again: %s", error)
        self._is_down = True
        return True


class Follower:
    """One cursor on one task."""

    def __init__(
        self,
        store: Store | AsyncStore,
        request: Request,
        seconds: float | None,
        listen: bool | None,
    ) -> None:
        self.driver, self.run, self._read_changes = store._driver, store._run, store.changes
        if listen and not self.driver.reconnects:
            raise ValueError("listen=True needs a store that was made from a DSN or a pool")
        self.request, self.seconds, self.listen = request, seconds, listen
        self.tick = _TICK_SECONDS if seconds is None else seconds
        self.hash = hash_of(request.task_id)
        self.nudged = self.was_nudged = self._has_asked = False
        """Whether a nudge has come since its last read began, and whether one led to that read."""
        self.unannounced_at = -math.inf
        self._poll: _Poll | None = None
        self._outages, self._rows = _Outages(self.driver), GrowingRows(request.cursor)
        self._loop: object = None

    async def next_feed(self) -> Feed:
        """Return what the next nudge or poll finds."""
        rows = await self._next_rows()
        feed = self.request.read(rows or [])
        if rows is None:
            with self._outages:
                feed = await done(self.run(self.request.statement()))
        if feed.cursor != self.request.cursor:
            self.request = self.request._replace(cursor=feed.cursor)
        if feed.parts and not (self.was_nudged or self.nudged):
            self.unannounced_at = time.monotonic()
        return feed

    async def next_changes(self) -> Changes:
        """Poll until there is a whole row to redraw or remove."""
        rows, task_id = self._rows, self.request.task_id
        while True:
            changes = rows.changes_of(await self.next_feed())
            if changes is None:
                with self._outages:
                    changes = rows.keep(await done(self._read_changes(task_id, rows.cursor)))
                self.request = self.request._replace(cursor=rows.cursor)
            if changes and (changes.redraw or changes.remove):
                return changes

    async def _next_rows(self) -> list[bytes] | None:
        """None at first, once it has joined a poll: no nudge can then fall between two reads."""
        mode, has_asked = self.driver.mode, self._has_asked
        self._has_asked = True
        if not (nudges := self.driver.nudges()):  # the caller's connection stays in their thread
            if has_asked:
                await done(mode.sleep(self.tick))
            return None
        self._loop = mode.loop()
        with _lock():
            poll = _polls[self._key()] = _polls.get(self._key()) or _Poll(self, nudges)
            if poll is not self._poll:
                self._poll, self.was_nudged = poll, True
                poll.add(self)
                return None
            poll.ask(self, answer := mode.future())
        rows: list[bytes] | None = await done(mode.result(answer))
        return rows

    def leave(self) -> None:
        """Stop following. The last to leave a poll ends it."""
        with _lock():
            if poll := _polls.get(self._key()):
                poll.remove(self)
                if not poll.is_followed():
                    _polls.pop(self._key(), None)

    def _key(self) -> tuple[object, ...]:
        """What those who share a poll have in common."""
        return os.getpid(), self._loop, self.driver, self.seconds, self.listen, self.request.is_full


_polls: dict[tuple[object, ...], _Poll] = {}
_locks: dict[int, Any] = {}


def _lock() -> Any:
    """Guards who belongs to which poll. Re-entrant, because the collector may close a follower."""
    return _locks.setdefault(os.getpid(), threading.RLock())


class _Poll:
    """Reads for the followers that were nudged, at once, and for the others when their time comes.

    By default that is every fifth tick. It is every tick where nothing listens, and for a task
    whose writer does not nudge.
    """

    def __init__(self, first: Follower, nudges: Nudges) -> None:
        self._run, self._nudges = first.run, nudges
        self._tick = max(first.tick, 0.001)
        self._ticks_apart = _TICKS_APART if first.seconds is None else 1
        self._followers: dict[str, set[Follower]] = {}
        """By their task's hash."""
        self._waiting: dict[Follower, _Answer] = {}
        self._job = Job(first.driver.mode, "turnlog-follow", self._keep_polling, self.is_followed)
        nudges.join(self._hear, first.listen)

    def is_followed(self) -> bool:
        return bool(self._followers)

    def add(self, follower: Follower) -> None:
        self._followers.setdefault(follower.hash, set()).add(follower)
        self._job.start()

    def remove(self, follower: Follower) -> None:
        self._waiting.pop(follower, None)
        if others := self._followers.pop(follower.hash, set()) - {follower}:
            self._followers[follower.hash] = others
        if not self._followers:
            self._nudges.leave(self._hear)
            self._job.stop()

    def ask(self, follower: Follower, answer: _Answer) -> None:
        self._waiting[follower] = answer
        if follower.nudged:
            self._job.bell.ring()

    def _hear(self, hashes: Collection[str] | None, work: bool) -> None:
        with _lock():
            for hash in list(self._followers) if hashes is None else hashes:
                for follower in list(self._followers.get(hash, ())):
                    follower.nudged, follower.unannounced_at = True, -math.inf
                    if follower in self._waiting:
                        self._job.bell.ring()

    async def _keep_polling(self) -> None:
        ticks, tick_at = 0, time.monotonic() + self._tick
        while self._followers:
            await done(self._job.bell.wait(tick_at - time.monotonic()))
            now, active_since = time.monotonic(), math.inf
            if is_tick := now >= tick_at:
                ticks += 1
                is_for_all = ticks % self._ticks_apart == 0 or not self._nudges.is_listening
                active_since = -math.inf if is_for_all else now - _ACTIVE_SECONDS
            if asked := self._take_waiting(active_since):
                await self._answer(asked)
            if is_tick:
                tick_at = time.monotonic() + self._tick

    def _take_waiting(self, active_since: float) -> dict[Request, list[_Answer]]:
        """Those who were nudged, or who have found news that no nudge announced since then."""
        answers: dict[Request, list[_Answer]] = {}
        with _lock():
            for follower, answer in self._waiting.copy().items():
                if follower.nudged or follower.unannounced_at >= active_since:
                    self._waiting.pop(follower, None)
                    follower.was_nudged, follower.nudged = follower.nudged, False
                    answers.setdefault(follower.request, []).append(answer)
        return answers

    async def _answer(self, asked: dict[Request, list[_Answer]]) -> None:
        shares = None
        with suppress(Exception):
            shares = await done(self._run(ask_together(list(asked))))
        for request, answers in asked.items():
            for answer in answers:
                if not answer.done():
                    answer.set_result(None if shares is None else shares[request])
