"""One statement at a time carries the deltas of all a worker's turns, and keeps their leases."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from turnlog import AsyncStore, Claim, Setback
from turnlog.worker.lease import Lease
from turnlog.worker.outages import PAUSE_SECONDS, log, may_pass

_BEAT_SECONDS = 0.05
_SECONDS_A_TURN = 0.0007
"""Each turn that is held adds so much between beats, which bounds their share of the server."""
_WATCH_SECONDS = 0.5
_STRETCH = 3
"""Beats are at least this many times as far apart as the last one took."""


class Beat:
    def __init__(self, store: AsyncStore, lease_seconds: float) -> None:
        self._store, self._lease_seconds = store, lease_seconds
        self._watch_seconds = min(_WATCH_SECONDS, lease_seconds / 6)
        self._leases: set[Lease] = set()
        self._hurry = asyncio.Event()
        self._news_at = self._watch_at = 0.0
        self.is_behind = False
        """Whether a lease has gone unconfirmed for so long that more turns would put it at risk."""

    @contextmanager
    def keeping(self, claim: Claim) -> Iterator[Lease]:
        """Keep a claim's lease during the block."""
        lease = Lease(self._store, claim, self._hurry.set)
        self._leases.add(lease)
        try:
            yield lease
        finally:
            self._leases.discard(lease)

    async def run(self) -> None:
        """Beat until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._give_up_unconfirmed())
            while True:
                await self._beat_what_is_due()
                await self._rest()

    async def _beat_what_is_due(self) -> None:
        self._hurry.clear()
        began = monotonic()
        if began >= self._watch_at:
            self._watch_at = began + self._watch_seconds
            await self._send(list(self._leases))
        elif began >= self._news_at:
            await self._send([lease for lease in self._leases if lease.deltas.has_news])
        else:  # between beats, only first pieces go
            return await self._send([each for each in self._leases if each.deltas.has_first_piece])
        usual = _BEAT_SECONDS + _SECONDS_A_TURN * len(self._leases)
        self._news_at = began + max(usual, _STRETCH * (monotonic() - began))

    async def _rest(self) -> None:
        is_live = any(lease.deltas.is_open or lease.deltas.has_news for lease in self._leases)
        until = min(self._news_at, self._watch_at) if is_live else self._watch_at
        with suppress(TimeoutError):
            async with asyncio.timeout(until - monotonic()):
                await self._hurry.wait()

    async def _send(self, leases: list[Lease]) -> None:
        if not leases:
            return
        claims = [lease.claim for lease in leases]
        turns: list[dict[str, Any]] = [
            {"task_id": claim.task_id, "attempt": claim.attempt, "tenant": claim.tenant}
            | lease.deltas.take()
            for lease, claim in zip(leases, claims, strict=True)
        ]
        try:
            setbacks = await self._store.beat(turns, self._lease_seconds)
        except Exception as error:
            if not may_pass(error):
                log.exception("a beat failed, so its replies are shown only when they are whole")
                for lease in leases:
                    lease.deltas.close()
                    lease.deltas.land()
            return await asyncio.sleep(min(PAUSE_SECONDS, self._watch_seconds))
        self._store.nudge_soon(turn["task_id"] for turn in turns if "deltas" in turn)
        by_claim = {(setback.task_id, setback.attempt): setback for setback in setbacks}
        for lease, claim in zip(leases, claims, strict=True):
            self._note(lease, claim, by_claim.get((claim.task_id, claim.attempt)))

    def _note(self, lease: Lease, claim: Claim, setback: Setback | None) -> None:
        if setback is None or setback.outcome != "locked":
            lease.deltas.land()
        if setback is None or setback.outcome != "lost":
            lease.confirmed_at = monotonic()
        elif lease.stands_on(claim):
            self._lose(lease)
        if setback is not None and setback.outcome == "refused":
            log.warning("the reply of %s streams no further: %s", lease, setback.problem)
            lease.deltas.close()

    async def _give_up_unconfirmed(self) -> None:
        """Apart from the beats, since one of those may never be answered."""
        while True:
            await asyncio.sleep(self._watch_seconds)
            ages = {lease: monotonic() - lease.confirmed_at for lease in self._leases}
            self.is_behind = max(ages.values(), default=0) > self._lease_seconds / 3
            for lease, age in ages.items():
                if age > self._lease_seconds:
                    self._lose(lease)

    def _lose(self, lease: Lease) -> None:
        self._leases.discard(lease)
        lease.deltas.close()
        lease.deltas.land()
        if not lease.lost.done():
            lease.lost.set_result(None)
