"""Tells of a pool's commits, and hears of other people's. Any nudge may be lost: all who wait poll.

Nothing here takes a lock, since the collector may close a store or a follower at any point.
"""

import asyncio
import json
import logging
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, Protocol

import psycopg

from turnlog._connection.modes import Connection, Job, Mode, done, listed
from turnlog._operations.news import News, hash_of, nudge
from turnlog.errors import Unavailable

_log = logging.getLogger("turnlog")

_SPACING = 0.01
"""Seconds between urgent nudges, on average, while writes never pause."""
_BURST = 0.05
"""How far urgent nudges may run ahead of that."""
_PATIENCE = 0.04
"""How much longer other news waits, in the hope of going with an urgent nudge."""
_LINGER = 5.0
"""How long the sender and the listener outlast their last use."""
_RETRY = 1.0
_RETRY_IF_REFUSED = 60.0
"""A pooler or a standby will not soon let anyone listen."""
_OUTAGE = (Unavailable, psycopg.OperationalError)


class Line(Protocol):
    """The connections that nudges travel on."""

    mode: Mode

    def commit(self, sql: str, values: list[str | None], /) -> Awaitable[object]: ...
    def connect(self) -> Awaitable[Connection]: ...


async def is_direct(connection: Any) -> bool:
    """A pooler answers with a process id of its own."""
    cursor = await done(connection.execute("SELECT pg_catalog.pg_backend_pid()"))
    return bool(await done(cursor.fetchone()) == (connection.pgconn.backend_pid,))


Hear = Callable[[Collection[str] | None, bool], None]
"""Takes the hashes of tasks with news, or None if any may have some, and whether there is work."""


class Nudges:
    """One for each pool, in each process and event loop."""

    def __init__(self, line: Line) -> None:
        self._line, self._mode = line, line.mode
        self._sender = random.SystemRandom().getrandbits(31)
        self._hearers: dict[Hear, bool | None] = {}
        self._untold: deque[News] = deque()
        self._is_urgent = self._is_pausing = self._is_sending = False
        self._has_warned = self._is_closed = False
        self._sending = Job(self._mode, "turnlog-nudge", self._keep_sending, self._has_untold)
        self._listening = Job(self._mode, "turnlog-listen", self._keep_listening, self._is_wanted)
        self._busy_until = self._wanted_until = 0.0
        self.is_listening = False

    def tell(self, news: News) -> None:
        """Wake those who wait here at once, and everyone else soon."""
        if self._hearers:
            self._pass_on([hash_of(task_id) for task_id in news.task_ids], news.work)
        self._untold.append(news)
        self._is_urgent |= news.urgent
        if news.urgent or not self._is_pausing:
            self._sending.ring()

    def _pass_on(self, hashes: Collection[str] | None, work: bool) -> None:
        for hear in self._hearers.copy():
            hear(hashes, work)

    def _has_untold(self) -> bool:
        return bool(self._untold) and not self._is_closed

    async def _keep_sending(self) -> None:
        bell = self._sending.bell
        while not self._is_closed and (self._untold or await done(bell.wait(_LINGER))):
            due = self._busy_until + (-_BURST if self._is_urgent else _PATIENCE)
            if (now := time.monotonic()) < due:
                self._is_pausing = True
                try:
                    await done(bell.wait(due - now))
                finally:
                    self._is_pausing = False
            elif self._untold:
                self._busy_until = max(self._busy_until, now) + _SPACING
                await self._send()

    async def _send(self) -> None:
        self._is_sending, self._is_urgent = True, False
        told = [self._untold.popleft() for _ in range(len(self._untold))]
        task_ids = {task_id for news in told for task_id in news.task_ids}
        work = any(news.work for news in told)
        try:
            with self._mode.heeding():
                await self._line.commit(*nudge(task_ids, work, self._sender))
        except asyncio.CancelledError:  # as a loop ends, before it closes the pool
            self._untold.extend(told)
            raise
        except Exception as error:
            self._warn("cannot nudge, so others hear of writes only by polling", error)
        finally:
            self._is_sending = False

    def _warn(self, what: str, error: Exception) -> None:
        """Once, and not of an outage, which those who write and poll report."""
        if not (self._has_warned or isinstance(error, _OUTAGE)):
            self._has_warned = True
            _log.warning("%s: %s", what, error)

    def join(self, hear: Hear, listen: bool | None = None) -> None:
        """Call `hear` with news. `listen` is as `follow` takes it."""
        self._hearers[hear] = listen
        if self._is_wanted():
            self._listening.start()

    def leave(self, hear: Hear) -> None:
        """Call it no more."""
        self._hearers.pop(hear, None)
        self._wanted_until = 0 if self._is_closed else time.monotonic() + _LINGER

    def _is_wanted(self) -> bool:
        return not self._is_closed and bool({True, None} & set(self._hearers.copy().values()))

    async def _keep_listening(self) -> None:
        while self._is_wanted():
            pause = _RETRY_IF_REFUSED
            try:
                if await self._listen():
                    return
            except _OUTAGE:
                pause = _RETRY
            except psycopg.Error as error:
                self._warn("cannot listen for nudges, and polls instead", error)
            until = time.monotonic() + pause
            while self._is_wanted() and time.monotonic() < until:
                await done(self._listening.bell.wait(_RETRY))

    async def _listen(self) -> bool:
        """Pass nudges on while anyone wants them. Returns False if a pooler is in the way."""
        with self._mode.heeding():
            connection: Any = await self._line.connect()
        try:
            # Through a transaction pooler, LISTEN would stay on a backend that others are given.
            with self._mode.heeding():
                if True not in self._hearers.copy().values() and not await is_direct(connection):
                    return False
                await done(connection.execute("LISTEN turnlog_nudge; LISTEN turnlog"))
            self.is_listening = True
            self._pass_on(None, work=True)
            while self._is_wanted() or time.monotonic() < self._wanted_until:
                with self._mode.heeding():
                    notices = await listed(connection.notifies(timeout=0.25, stop_after=1))
                for notice in notices:
                    self._hear(notice)
            return True
        finally:
            self.is_listening = False
            await done(connection.close())

    def _hear(self, notice: psycopg.Notify) -> None:
        if notice.channel == "turnlog":  # from the trigger `notify`
            self._pass_on([hash_of(notice.payload)], work=False)
            return
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # anyone may notify
            said = json.loads(notice.payload)
            if said["sender"] != self._sender:
                self._pass_on(set(said["tasks"]), said["work"])

    async def flush(self) -> None:
        """Have what is untold sent now, and wait for that, but not for a server that is down."""
        until = time.monotonic() + _RETRY
        self._busy_until = 0
        while (self._untold or self._is_sending) and time.monotonic() < until:
            self._sending.ring()
            await done(self._mode.sleep(0.0005))

    async def close(self) -> None:
        """Send what is left, and stop."""
        try:
            await self.flush()
        finally:
            self._is_closed, self._wanted_until = True, 0
            self._listening.stop()
            self._sending.stop()


class WorkSignal:
    """Wakes one worker's loop."""

    def __init__(self, mode: Mode) -> None:
        self._bell = mode.bell()

    def hear(self, hashes: Collection[str] | None, work: bool) -> None:
        """Take a nudge."""
        if work:
            self._bell.ring()

    async def wait(self, timeout: float) -> bool:
        """Return True as soon as a turn may have become claimable since the last wait returned."""
        return await done(self._bell.wait(timeout))
