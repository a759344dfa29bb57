"""Claims turns, so many at a time, until it is stopped."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from turnlog import AsyncStore, Claim, InvalidInput
from turnlog.worker.attempt import Handler, attempt
from turnlog.worker.beat import Beat
from turnlog.worker.contexts import HeldContexts
from turnlog.worker.outages import log, may_pass
from turnlog.worker.spans import turn_span
from turnlog.worker.timeouts import Duration, seconds
from turnlog.worker.turn import Turn


async def _cancel(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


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
        lease: Duration = 30,
        grace: Duration = 20,
        poll: Duration = 0.2,
        max_attempts: int | None = None,
        max_steps: int | None = None,
        held_contexts: int | None = None,
        any_tenant: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(store, AsyncStore):
            raise TypeError(f"Worker takes an AsyncStore, not {type(store).__name__}")
        self._store, self._handler, self._concurrency = store, handler, concurrency
        self._lease, self._grace, self._poll = map(seconds, (lease, grace, poll))
        if held_contexts is None:
            held_contexts = max(100, concurrency)
        if concurrency < 1 or held_contexts < 1 or self._poll <= 0:
            raise InvalidInput("concurrency and held_contexts must be at least 1, and poll above 0")
        if max_steps is not None and max_steps < 1:
            raise InvalidInput("max_steps must be at least 1")
        self._max_steps = max_steps
        self._contexts = HeldContexts(held_contexts)
        self._max_attempts, self._any_tenant, self._name = max_attempts, any_tenant, name
        self._running: set[asyncio.Task[None]] = set()
        self._stopping, self._may_claim = asyncio.Event(), asyncio.Event()
        self._has_connected = self._is_cut_off = self._awaits_ending = False

    def stop(self) -> None:
        """Do as on SIGTERM: claim no more, and give up the turns that outlast `grace`."""
        self._stopping.set()
        self._may_claim.set()

    async def run(self, *, until_idle: bool = False) -> None:
        """Work until stopped or, if asked, until there is no work. A cancel gives up its turns."""
        beat = Beat(self._store, self._lease)
        beating = asyncio.create_task(beat.run())
        stopped = asyncio.create_task(self._stopping.wait())
        listening = asyncio.create_task(self._listen())
        working = asyncio.create_task(self._work(beat, until_idle))
        tasks = [beating, stopped, listening, working]
        with self._stopping_on_sigterm():
            try:
                ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if stopped in ended:
                    ended, _ = await asyncio.wait([working], timeout=self._grace)
                for task in ended:
                    task.result()
            finally:
                try:
                    await _cancel(stopped, listening, working, *self._running)
                finally:  # last, because a guarded tool needs its lease to the end
                    self._stopping, self._may_claim = asyncio.Event(), asyncio.Event()
                    await _cancel(beating)

    async def _listen(self) -> None:
        async with self._store.work_signal() as work:
            while True:
                await work.wait(self._poll)
                self._may_claim.set()

    async def _work(self, beat: Beat, until_idle: bool) -> None:
        """One claim at a time, so that a backlog waits in the queue, and not ahead of the beat."""
        while not self._stopping.is_set():
            self._may_claim.clear()
            was_idle = not self._running
            is_full = len(self._running) >= self._concurrency or (beat.is_behind and not was_idle)
            self._awaits_ending = until_idle or is_full
            if claim := None if is_full else await self._claim():
                await self._begin(beat, claim)
            elif until_idle and was_idle and not self._is_cut_off:
                return
            if not (claim and claim.more):
                await self._may_claim.wait()
        if self._running:
            await asyncio.wait(self._running)

    async def _begin(self, beat: Beat, claim: Claim) -> None:
        """A turn that must run alone may kill this process, so no other may even wait here."""
        after = list(self._running) if claim.alone else []
        task = asyncio.create_task(self._attempt(beat, claim, after))
        self._running.add(task)
        task.add_done_callback(self._make_room)
        if claim.alone:
            await asyncio.wait([task])

    async def _attempt(self, beat: Beat, claim: Claim, after: list[asyncio.Task[None]]) -> None:
        with beat.keeping(claim) as lease, turn_span(claim):
            await attempt(lease, Turn(lease, self._contexts, self._max_steps), self._handler, after)

    def _make_room(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if self._awaits_ending:  # else a nudge tells of any turn that this one has held up
            self._may_claim.set()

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
