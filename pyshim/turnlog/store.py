"""`Store` and `AsyncStore`: the same operations on a blocking and on an asyncio driver."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Self, TypeVar

from turnlog._connection.drivers import AsyncSource, Driver, Source, Transaction, driver_for
from turnlog._connection.following import Follower
from turnlog._connection.modes import (
    ASYNCIO,
    BLOCKING,
    HeedingCancellation,
    finish,
    repeat,
    repeat_async,
)
from turnlog._connection.nudges import WorkSignal
from turnlog._operations import Operations
from turnlog._operations.feeds import Request
from turnlog._operations.news import News
from turnlog._operations.statement import Statement
from turnlog.models import Changes, Feed

T = TypeVar("T")


class _Base(Operations):
    _driver: Driver

    def for_tenant(self, tenant: str | None) -> Self:
        """Return a store for another tenant that shares this one's connections."""
        other = copy.copy(self)
        other.tenant = tenant
        return other

    def nudge_soon(self, task_ids: Iterable[str], *, work: bool = False) -> None:
        """Tell followers, and workers if `work`, of a commit that this store did not see.

        It does not wait. On the caller's own connection or session it does nothing.
        """
        if tasks := [task_ids] if isinstance(task_ids, str) else list(map(str, task_ids)):
            self._driver.tell(News(tasks, work, urgent=True))

    def _on(self, driver: Driver) -> Self:
        other = copy.copy(self)
        other._driver = driver
        return other


class Store(_Base):
    """Appends events and reads views. Given a connection or session, it joins that transaction."""

    def __init__(self, source: Source, tenant: str | None = None) -> None:
        self._driver = driver_for(source, BLOCKING)
        self.tenant = tenant

    def _run(self, statement: Statement[T]) -> T:
        return finish(self._driver.run(statement))

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Yield a store whose writes commit together, or not at all."""
        with Transaction(self._driver) as driver:
            yield self._on(driver)

    def watch(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        reasoning: bool = False,
        payloads: bool = False,
        poll: float | None = None,
        listen: bool | None = None,
    ) -> Generator[Feed, None, None]:
        """Yield `feed` after every nudge and poll, with no parts if nothing is new."""
        request = Request(task_id, cursor, self.tenant, reasoning, payloads)
        follower = Follower(self, request, poll, listen)
        return repeat(follower.next_feed, follower.leave)

    def follow(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        poll: float | None = None,
        listen: bool | None = None,
    ) -> Iterator[Changes]:
        """Yield changes as they land. A nudge cuts the wait between polls short."""
        follower = Follower(self, Request(task_id, cursor, self.tenant), poll, listen)
        return repeat(follower.next_changes, follower.leave)

    def close(self) -> None:
        """Close the connections that the store opened itself."""
        finish(self._driver.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStore(_Base):
    """`Store` for asyncio: await each method."""

    def __init__(self, source: AsyncSource, tenant: str | None = None) -> None:
        self._driver = driver_for(source, ASYNCIO)
        self.tenant = tenant

    async def _run(self, statement: Statement[T]) -> T:
        with HeedingCancellation():
            return await self._driver.run(statement)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Self]:
        """Yield a store whose writes commit together, or not at all."""
        async with Transaction(self._driver) as driver:
            yield self._on(driver)

    def watch(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        reasoning: bool = False,
        payloads: bool = False,
        poll: float | None = None,
        listen: bool | None = None,
    ) -> AsyncGenerator[Feed, None]:
        """Yield `feed` after every nudge and poll, with no parts if nothing is new."""
        request = Request(task_id, cursor, self.tenant, reasoning, payloads)
        follower = Follower(self, request, poll, listen)
        return repeat_async(follower.next_feed, follower.leave)

    def follow(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        poll: float | None = None,
        listen: bool | None = None,
    ) -> AsyncIterator[Changes]:
        """Yield changes as they land. A nudge cuts the wait between polls short."""
        follower = Follower(self, Request(task_id, cursor, self.tenant), poll, listen)
        return repeat_async(follower.next_changes, follower.leave)

    @asynccontextmanager
    async def work_signal(self) -> AsyncIterator[WorkSignal]:
        """Yield a signal whose `wait(timeout)` ends early when a turn may have become claimable."""
        signal, nudges = WorkSignal(ASYNCIO), self._driver.nudges()
        if nudges:
            nudges.join(signal.hear)
        try:
            yield signal
        finally:
            if nudges:
                nudges.leave(signal.hear)

    async def close(self) -> None:
        """Close the connections that the store opened itself."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
