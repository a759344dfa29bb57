"""A worker's hold on one turn."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any

from turnlog import (
    AsyncStore,
    Claim,
    Format,
    Next,
    NotFound,
    OtherTenant,
    StaleAttempt,
    TaskErased,
    TurnEnded,
    WrongState,
)
from turnlog.worker.deltas import Deltas
from turnlog.worker.outages import patiently

LOST = (TurnEnded, StaleAttempt, TaskErased, NotFound, OtherTenant)
"""How a write is refused once its turn is cancelled, given to another worker, or removed."""


class Lease:
    def __init__(self, store: AsyncStore, claim: Claim, hurry: Callable[[], None]) -> None:
        self.store = store.for_tenant(claim.tenant)
        self.claim = claim
        self.deltas = Deltas(hurry)
        self.confirmed_at = monotonic()
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the turn is lost, or the lease may have run out."""
        self._is_proceeding = False
        self._owed: set[asyncio.Task[None]] = set()
        self._guarded: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return f"turn {self.claim.turn_id!r} of task {self.claim.task_id!r}"

    @property
    def fence(self) -> tuple[str, str, int]:
        """The arguments by which a claim is moved."""
        return self.claim.task_id, self.claim.turn_id, self.claim.attempt

    async def proceed(self, format: Format | None = None, **arguments: Any) -> Next:
        """Ask what comes next, and go on with the claim that is then in force."""
        await self.deltas.landed()
        self._is_proceeding = True
        try:
            next = await patiently(self.store.proceed, *self.fence, format, **arguments)
        finally:
            self._is_proceeding = False
        self.claim = next.claim or self.claim
        return next

    def stands_on(self, claim: Claim) -> bool:
        """Whether to lose this claim is to lose the turn: `proceed` may trade it for another."""
        return claim.attempt == self.claim.attempt and not self._is_proceeding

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

    async def despite_cancel(self, work: Coroutine[Any, Any, Any], guarded: bool = False) -> None:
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
