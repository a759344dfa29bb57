"""How followers wait: a store's share one poll, which a thread or a task runs while there are any.

A follower asks only when its consumer wants more, so a slow one misses polls and delays nobody.
It asks by itself the first time, and whenever the shared statement has failed. So an error
reaches only the follower whose request causes it.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeAlias

import psycopg
from psycopg_pool import PoolClosed

from turnlog.async_drivers import HeedingCancellation
from turnlog.drivers import BaseDriver
from turnlog.errors import Unavailable
from turnlog.feeds import Request, ask_together
from turnlog.models import Feed
from turnlog.pools import connect, connect_async
from turnlog.statement import Statement

_log = logging.getLogger("turnlog")

_GATHER_SECONDS = 0.02
"""How long notifications are gathered before they are acted on."""

_Answer: TypeAlias = "Future[list[bytes] | None] | asyncio.Future[list[bytes] | None]"
"""A follower's rows, or None if it must ask by itself."""


class Outages:
    """Lets a block lose the server, once it has run through: a wrong DSN is still an error."""

    def __init__(self, driver: BaseDriver) -> None:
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


class _BaseFollower:
    def __init__(
        self,
        driver: BaseDriver,
        run: Callable[[Statement[Any]], Any],
        request: Request,
        seconds: float,
        listen: bool,
    ) -> None:
        if listen and driver.dsn is None:
            raise ValueError("listen=True needs a store that was made from a DSN")
        self.driver, self.run, self.request = driver, run, request
        self.seconds, self.listen = seconds, listen
        self.outages = Outages(driver)
        self.notified = False

    def go_to(self, cursor: int) -> None:
        """Set the cursor of the next poll."""
        self.request = self.request._replace(cursor=cursor)

    def key(self, loop: object = None) -> tuple[object, ...]:
        """What those who share a poll have in common."""
        return os.getpid(), loop, self.driver, self.seconds, self.listen, self.request.is_full


_polls: dict[tuple[object, ...], Any] = {}
_locks: dict[int, Any] = {}


def _lock() -> Any:
    """Guards who belongs to which poll. Re-entrant, because the collector may close a follower."""
    return _locks.setdefault(os.getpid(), threading.RLock())


class _BasePoll:
    def __init__(self, first: _BaseFollower) -> None:
        self._run, self._seconds = first.run, first.seconds
        self._dsn_to_listen_on = first.driver.dsn if first.listen else None
        # A listener may poll rarely, but must not be that slow to connect again.
        self._seconds_unheard = min(first.seconds, 1) if first.listen else first.seconds
        self._followers: set[_BaseFollower] = set()
        self._waiting: dict[_BaseFollower, _Answer] = {}

    def stop(self) -> None:
        raise NotImplementedError

    @classmethod
    def ask(cls, key: tuple[object, ...], follower: _BaseFollower, answer: _Answer) -> None:
        with _lock():
            poll = _polls[key] = _polls.get(key) or cls(follower)
            if follower not in poll._followers:
                poll._followers.add(follower)
                follower.notified = True  # it may have missed one since it asked by itself
            poll._waiting[follower] = answer

    @staticmethod
    def leave(key: tuple[object, ...], follower: _BaseFollower) -> None:
        with _lock():
            if poll := _polls.get(key):
                poll._followers.discard(follower)
                poll._waiting.pop(follower, None)
                if not poll._followers:
                    _polls.pop(key).stop()

    def _notify(self, task_ids: set[str] | None) -> bool:
        """Mark the followers of these tasks, or of all. Returns whether a marked one is waiting."""
        for follower in self._followers.copy() if task_ids != set() else ():
            if task_ids is None or str(follower.request.task_id) in task_ids:
                follower.notified = True
        return any(follower.notified for follower in self._waiting.copy())

    def _take_waiting(self) -> dict[Request, list[_Answer]]:
        with _lock():
            waiting, self._waiting = self._waiting, {}
        answers: dict[Request, list[_Answer]] = {}
        for follower, answer in waiting.items():
            follower.notified = False
            answers.setdefault(follower.request, []).append(answer)
        return answers

    @staticmethod
    def _answer(
        asked: dict[Request, list[_Answer]], shares: dict[Request, list[bytes]] | None
    ) -> None:
        for request, answers in asked.items():
            for answer in answers:
                if not answer.done():
                    answer.set_result(None if shares is None else shares[request])

    def _deafened(self, error: Exception) -> None:
        if not isinstance(error, Unavailable | psycopg.OperationalError):
            _log.warning("follow() cannot listen, and polls instead: %s", error)
            self._dsn_to_listen_on = None


class _Poll(_BasePoll):
    _listener: psycopg.Connection[Any] | None = None

    def __init__(self, first: _BaseFollower) -> None:
        super().__init__(first)
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_polling, name="turnlog-follow", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_polling(self) -> None:
        while not self._stopped.is_set():
            self._pause()
            if asked := self._take_waiting():
                shares = None
                with suppress(Exception):
                    shares = self._run(ask_together(list(asked)))
                self._answer(asked, shares)
        self._hang_up()

    def _pause(self) -> None:
        if self._dsn_to_listen_on is not None:
            try:
                return self._listen(self._dsn_to_listen_on)
            except (Unavailable, psycopg.Error) as error:
                self._deafened(error)
                self._hang_up()
        self._stopped.wait(max(self._seconds_unheard, 0.001))

    def _listen(self, dsn: str) -> None:
        if self._listener is None:
            self._listener = connect(dsn)
            self._listener.execute("LISTEN turnlog")
            self._notify(None)
        until = time.monotonic() + self._seconds
        while not self._stopped.is_set():
            heard = {notice.payload for notice in self._listener.notifies(timeout=_GATHER_SECONDS)}
            if self._notify(heard) or time.monotonic() >= until:
                return

    def _hang_up(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()


class _AsyncPoll(_BasePoll):
    _listener: psycopg.AsyncConnection[Any] | None = None

    def __init__(self, first: _BaseFollower) -> None:
        super().__init__(first)
        self._task = asyncio.create_task(self._keep_polling(), name="turnlog-follow")

    def stop(self) -> None:
        self._task.cancel()

    async def _keep_polling(self) -> None:
        try:
            while self._followers:
                await self._pause()
                if asked := self._take_waiting():
                    shares = None
                    with suppress(Exception):
                        shares = await self._run(ask_together(list(asked)))
                    self._answer(asked, shares)
        finally:
            await self._hang_up()

    async def _pause(self) -> None:
        if self._dsn_to_listen_on is not None:
            try:
                return await self._listen(self._dsn_to_listen_on)
            except (Unavailable, psycopg.Error) as error:
                self._deafened(error)
                await self._hang_up()
        await asyncio.sleep(max(self._seconds_unheard, 0.001))

    async def _listen(self, dsn: str) -> None:
        if self._listener is None:
            with HeedingCancellation():
                self._listener = await connect_async(dsn)
                await self._listener.execute("LISTEN turnlog")
            self._notify(None)
        until = time.monotonic() + self._seconds
        while True:
            with HeedingCancellation():
                heard = {n.payload async for n in self._listener.notifies(timeout=_GATHER_SECONDS)}
            if self._notify(heard) or time.monotonic() >= until:
                return

    async def _hang_up(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            await listener.close()


class Follower(_BaseFollower):
    """One cursor on one task."""

    def feeds(self) -> Generator[Feed, None, None]:
        """Yield what each poll finds."""
        try:
            rows = None
            while True:
                feed = self.request.read(rows or [])
                if rows is None:
                    with self.outages:
                        feed = self.run(self.request.statement())
                self.go_to(feed.cursor)
                yield feed
                rows = self._next_rows()
        finally:
            _Poll.leave(self.key(), self)

    def _next_rows(self) -> list[bytes] | None:
        if not self.driver.reconnects:  # the caller's own connection stays in the caller's thread
            time.sleep(self.seconds)
            return None
        answer: Future[list[bytes] | None] = Future()
        _Poll.ask(self.key(), self, answer)
        return answer.result()


class AsyncFollower(_BaseFollower):
    """`Follower`, for asyncio."""

    async def feeds(self) -> AsyncGenerator[Feed, None]:
        """Yield what each poll finds."""
        key = self.key(asyncio.get_running_loop())
        try:
            rows = None
            while True:
                feed = self.request.read(rows or [])
                if rows is None:
                    with self.outages:
                        feed = await self.run(self.request.statement())
                self.go_to(feed.cursor)
                yield feed
                rows = await self._next_rows(key)
        finally:
            _AsyncPoll.leave(key, self)

    async def _next_rows(self, key: tuple[object, ...]) -> list[bytes] | None:
        if not self.driver.reconnects:
            await asyncio.sleep(self.seconds)
            return None
        answer: asyncio.Future[list[bytes] | None] = asyncio.get_running_loop().create_future()
        _AsyncPoll.ask(key, self, answer)
        return await answer
