"""Claims turns, so many at a time, until it is stopped."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from turnlog import AsyncStore, Claim, InvalidInput
from turnlog.worker.attempt import Handler, attempt
from turnlog.worker.contexts import HeldContexts
from turnlog.worker.lease import Lease
from turnlog.worker.outages import log, may_pass


def _seconds(duration: timedelta | float) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


class Worker:
    """Runs `await handler(turn)` for each submitted turn, and then ends that turn.

    The store must commit each call, so make it from a DSN or a pool.
    """

    def __init__(
        self,
        store: AsyncStore,
        handler: Handler,
        *,
        concurrency: int = 10,
        lease: timedelta | float = 30,
        grace: timedelta | float = 20,
        poll: timedelta | float = 0.2,
        max_attempts: int | None = None,
        held_contexts: int = 100,
        any_tenant: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(store, AsyncStore):
            raise TypeError(f"Worker takes an AsyncStore, not {type(store).__name__}")
        self._store, self._handler, self._concurrency = store, handler, concurrency
        self._lease, self._grace, self._poll = map(_seconds, (lease, grace, poll))
        if concurrency < 1 or held_contexts < 1 or self._poll <= 0:
            raise InvalidInput("concurrency and held_contexts must be at least 1, and poll above 0")
        self._contexts = HeldContexts(held_contexts)
        self._max_attempts, self._any_tenant, self._name = max_attempts, any_tenant, name
        self._running: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._has_connected = self._is_cut_off = False

    def stop(self) -> None:
        """Do as on SIGTERM: claim no more, and give up the turns that outlast `grace`."""
        self._stopping.set()

    async def run(self, *, until_idle: bool = False) -> None:
        """Work until stopped or, if asked, until there is no work. A cancel gives up its turns."""
        stopped = asyncio.create_task(self._stopping.wait())
        working = asyncio.create_task(self._work(stopped, until_idle))
        with self._stopping_on_sigterm():
            try:
                await asyncio.wait([working, stopped], return_when=asyncio.FIRST_COMPLETED)
                if (await asyncio.wait([working], timeout=self._grace))[0]:
                    working.result()
            finally:
                tasks = [stopped, working, *self._running]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                self._stopping = asyncio.Event()

    async def _work(self, stopped: asyncio.Task[object], until_idle: bool) -> None:
        while not self._stopping.is_set():
            has_room, was_idle = len(self._running) < self._concurrency, not self._running
            if has_room and (claim := await self._claim()):
                lease = Lease(self._store, claim, self._lease)
                task = asyncio.create_task(attempt(lease, self._handler, self._contexts))
                self._running.add(task)
                task.add_done_callback(self._running.discard)
            elif until_idle and was_idle and not self._is_cut_off:
                return
            else:
                await asyncio.wait(
                    [stopped, *self._running],
                    timeout=self._poll,
                    return_when=asyncio.FIRST_COMPLETED,
                )
        if self._running:
            await asyncio.wait(self._running)

    async def _claim(self) -> Claim | None:
        """An outage is waited out only once a claim has been through: a wrong DSN is an error."""
        try:
            claim = await self._store.claim(
                self._name or f"{socket.gethostname()}:{os.getpid()}",
                self._lease,
                max_attempts=self._max_attempts,
                any_tenant=self._any_tenant,
            )
        except Exception as error:
            if not (may_pass(error) and self._has_connected):
                raise
            if not self._is_cut_off:
                log.warning("the worker will resume when PostgreSQL answers again: %s", error)
            self._is_cut_off = True
            return None
        self._has_connected, self._is_cut_off = True, False
        return claim

    @contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        """A program that handles the signal itself, as a web server does, keeps it."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            yield
            return
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        try:
            yield
        finally:
            loop.remove_signal_handler(signal.SIGTERM)
