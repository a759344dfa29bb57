"""A worker's hold on one turn."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from turnlog import (
    AsyncStore,
    Claim,
    NotFound,
    OtherTenant,
    StaleAttempt,
    TaskErased,
    TurnEnded,
    WrongState,
)
from turnlog.worker.outages import patiently

LOST = (TurnEnded, StaleAttempt, TaskErased, NotFound, OtherTenant)
"""How a write is refused once its turn is cancelled, given to another worker, or removed."""

_WATCH_SECONDS = 0.4


class Lease:
    def __init__(self, store: AsyncStore, claim: Claim, seconds: float) -> None:
        self.store = store.for_tenant(claim.tenant)
        self.claim = claim
        self._seconds = seconds
        self._changing = asyncio.Lock()  # or a turn that has just been handed over would look lost
        self._owed: set[asyncio.Task[None]] = set()
        self._guarded: set[asyncio.Task[None]] = set()

    @property
    def fence(self) -> tuple[str, str, int]:
        """The arguments by which a claim is moved."""
        return self.claim.task_id, self.claim.turn_id, self.claim.attempt

    async def advance(self) -> None:
        """Go over to a steering message's turn, if one waits."""
        async with self._changing:
            self.claim = await patiently(self.store.advance, *self.fence)

    async def keep(self) -> None:
        """Renew the lease, and return once the turn is lost, or the lease may have run out."""
        now = asyncio.get_running_loop().time
        renewed = now()
        with suppress(TimeoutError, *LOST):
            async with asyncio.timeout(self._seconds) as expiry:
                while True:
                    await asyncio.sleep(min(_WATCH_SECONDS, self._seconds / 3))
                    async with self._changing:
                        if now() - renewed >= self._seconds / 3:
                            await patiently(self.store.renew, *self.fence)
                            renewed = now()
                            expiry.reschedule(renewed + self._seconds)
                        elif not await self._is_held():
                            return

    async def _is_held(self) -> bool:
        """A read, so that watching adds nothing to the log."""
        queue = await patiently(self.store.queue, self.claim.task_id)
        return any(entry.attempt == self.claim.attempt and entry.lease_until for entry in queue)

    async def release(self) -> None:
        """End the lease early, so that the next worker need not wait for it."""
        task_id, turn_id, attempt = self.fence
        with suppress(WrongState, *LOST):  # it is over already
            await patiently(
                self.store.append_event,
                task_id,
                "delivery_expired",
                turn_id=turn_id,
                attempt=attempt,
            )

    async def despite_cancel(self, work: Coroutine[Any, Any, None], guarded: bool = False) -> None:
        """Record what has happened, or run a guarded tool, even if the handler is cancelled."""
        task = asyncio.create_task(work)
        self._owed.add(task)
        if guarded:
            self._guarded.add(task)
            task.add_done_callback(self._guarded.discard)
        try:
            await asyncio.shield(task)
        finally:
            if task.done():
                self._owed.discard(task)

    async def outlast_guarded(self) -> None:
        """Wait until each guarded tool has ended and has its result stored, with no time limit."""
        if self._guarded:
            await asyncio.wait(self._guarded)

    async def settle(self) -> None:
        """Wait for the writes that a cancelled handler has left behind."""
        if self._owed:
            await asyncio.shield(asyncio.gather(*self._owed, return_exceptions=True))

    def abandon(self) -> None:
        """Cancel those writes and tools."""
        for task in self._owed:
            task.cancel()
