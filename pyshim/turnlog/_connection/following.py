"""How followers wait: a store's share one poll, which a thread or a task runs while there are any.

A follower asks only when its consumer wants more, so a slow one misses polls and delays nobody.
It asks by itself the first time, and whenever the shared statement has failed. So an error
reaches only the follower whose request causes it.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import psycopg
from psycopg_pool import PoolClosed

from turnlog._connection.drivers import Driver
from turnlog._connection.modes import Mode, done, listed
from turnlog._connection.pools import connect
from turnlog._operations.feeds import GrowingRows, Request, ask_together
from turnlog.errors import Unavailable
from turnlog.models import Changes, Feed

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from turnlog.store import AsyncStore, Store

_log = logging.getLogger("turnlog")

_GATHER_SECONDS = 0.02
"""How long notifications are gathered before they are acted on."""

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
        self, store: Store | AsyncStore, request: Request, seconds: float, listen: bool
    ) -> None:
        self.driver, self.run, self._read_changes = store._driver, store._run, store.changes
        if listen and self.driver.dsn is None:
            raise ValueError("listen=True needs a store that was made from a DSN")
        self.request, self.seconds, self.listen = request, seconds, listen
        self.notified = self._has_asked = False
        self._outages, self._rows = _Outages(self.driver), GrowingRows(request.cursor)
        self._loop: object = None

    async def next_feed(self) -> Feed:
        """Return what the next poll finds."""
        rows = await self._next_rows() if self._has_asked else None
        self._has_asked = True
        feed = self.request.read(rows or [])
        if rows is None:
            with self._outages:
                feed = await done(self.run(self.request.statement()))
        self.request = self.request._replace(cursor=feed.cursor)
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
        mode = self.driver.mode
        if not self.driver.reconnects:  # the caller's own connection stays in the caller's thread
            await done(mode.sleep(self.seconds))
            return None
        self._loop, answer = mode.loop(), mode.future()
        with _lock():
            poll = _polls[self._key()] = _polls.get(self._key()) or _Poll(self)
            poll.ask(self, answer)
        rows: list[bytes] | None = await done(mode.result(answer))
        return rows

    def leave(self) -> None:
        """Stop following. The last to leave a poll ends it."""
        with _lock():
            if poll := _polls.get(self._key()):
                poll.followers.discard(self)
                poll.waiting.pop(self, None)
                if not poll.followers:
                    _polls.pop(self._key()).stop()

    def _key(self) -> tuple[object, ...]:
        """What those who share a poll have in common."""
        return os.getpid(), self._loop, self.driver, self.seconds, self.listen, self.request.is_full


_polls: dict[tuple[object, ...], _Poll] = {}
_locks: dict[int, Any] = {}


def _lock() -> Any:
    """Guards who belongs to which poll. Re-entrant, because the collector may close a follower."""
    return _locks.setdefault(os.getpid(), threading.RLock())


class _Listener:
    """A connection that listens, opened when it is needed."""

    def __init__(self, dsn: str, mode: Mode) -> None:
        self._dsn, self._mode = dsn, mode
        self._connection: Any = None

    async def hear(self) -> set[str] | None:
        """Return the tasks that have news, or None on connecting, when any of them may have."""
        with self._mode.heeding():
            if self._connection is None:
                self._connection = await connect(self._dsn, self._mode)
                await done(self._connection.execute("LISTEN turnlog"))
                return None
            notices = await listed(self._connection.notifies(timeout=_GATHER_SECONDS))
            return {notice.payload for notice in notices}

    async def hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await done(connection.close())


class _Poll:
    def __init__(self, first: Follower) -> None:
        dsn, mode = first.driver.dsn, first.driver.mode
        self._run, self._seconds = first.run, first.seconds
        self._listener = _Listener(dsn, mode) if first.listen and dsn is not None else None
        # A listener may poll rarely, but must not be that slow to connect again.
        self._seconds_unheard = min(first.seconds, 1) if first.listen else first.seconds
        self.followers, first.notified = {first}, True
        self.waiting: dict[Follower, _Answer] = {}
        self.stop = mode.start(self._keep_polling, "turnlog-follow")

    def ask(self, follower: Follower, answer: _Answer) -> None:
        if follower not in self.followers:
            self.followers.add(follower)
            follower.notified = True  # it may have missed one since it asked by itself
        self.waiting[follower] = answer

    async def _keep_polling(self, sleep: Callable[[float], Any]) -> None:
        try:
            while self.followers:
                if not await self._listen():
                    await done(sleep(max(self._seconds_unheard, 0.001)))
                if asked := self._take_waiting():
                    await self._answer(asked)
        finally:
            if self._listener:
                await self._listener.hang_up()

    async def _listen(self) -> bool:
        """Wait until a follower has news or a poll is due. Returns whether it could listen."""
        if not (listener := self._listener):
            return False
        until = time.monotonic() + self._seconds
        try:
            while self.followers:
                if self._notify(await listener.hear()) or time.monotonic() >= until:
                    break
        except (Unavailable, psycopg.Error) as error:
            if not isinstance(error, Unavailable | psycopg.OperationalError):
                _log.warning("follow() cannot listen, and polls instead: %s", error)
                self._listener = None
            await listener.hang_up()
            return False
        return True

    def _notify(self, task_ids: set[str] | None) -> bool:
        """Mark the followers of these tasks, or of all. Returns whether a marked one is waiting."""
        for follower in self.followers.copy() if task_ids != set() else ():
            if task_ids is None or str(follower.request.task_id) in task_ids:
                follower.notified = True
        return any(follower.notified for follower in self.waiting.copy())

    def _take_waiting(self) -> dict[Request, list[_Answer]]:
        with _lock():
            waiting, self.waiting = self.waiting, {}
        answers: dict[Request, list[_Answer]] = {}
        for follower, answer in waiting.items():
            follower.notified = False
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
