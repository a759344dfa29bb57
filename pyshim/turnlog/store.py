"""`Store` and `AsyncStore`: the same operations on a blocking and on an asyncio driver."""

import copy
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import Self, TypeVar

from turnlog.async_drivers import AsyncSource, HeedingCancellation, async_driver_for
from turnlog.drivers import Source, driver_for
from turnlog.errors import translated
from turnlog.feeds import GrowingRows, Request
from turnlog.following import AsyncFollower, Follower
from turnlog.models import Changes, Feed
from turnlog.operations import Operations
from turnlog.statement import Statement

T = TypeVar("T")


class _Base(Operations):
    def for_tenant(self, tenant: str | None) -> Self:
        """Return a store for another tenant that shares this one's connections."""
        other = copy.copy(self)
        other.tenant = tenant
        return other


class Store(_Base):
    """Appends events and reads views. Given a connection or session, it joins that transaction."""

    def __init__(self, source: Source, tenant: str | None = None) -> None:
        self._driver = driver_for(source)
        self.tenant = tenant

    def _run(self, statement: Statement[T]) -> T:
        driver = self._driver
        sql, values = statement.bind(driver.marker, not driver.revision_checked)
        try:
            rows = driver.fetch(sql, values, statement.locks)
        except Exception as error:
            if ours := translated(error, statement.locks):
                raise ours from None
            raise
        driver.revision_checked = True
        return statement.read(rows)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Yield a store whose writes commit together, or not at all."""
        with self._driver.transaction() as driver:
            inside = copy.copy(self)
            inside._driver = driver
            yield inside

    def watch(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        reasoning: bool = False,
        payloads: bool = False,
        poll: float = 0.2,
        listen: bool = False,
    ) -> Generator[Feed, None, None]:
        """Yield `feed` after every poll, with no parts if nothing is new."""
        request = Request(task_id, cursor, self.tenant, reasoning, payloads)
        return Follower(self._driver, self._run, request, poll, listen).feeds()

    def follow(
        self, task_id: str, cursor: int = 0, *, poll: float = 0.2, listen: bool = False
    ) -> Iterator[Changes]:
        """Yield changes as they land. With `listen`, a NOTIFY cuts the wait between polls short."""
        request = Request(task_id, cursor, self.tenant)
        follower = Follower(self._driver, self._run, request, poll, listen)
        rows = GrowingRows(cursor)
        with closing(follower.feeds()) as feeds:
            for feed in feeds:
                changes = rows.changes_of(feed)
                if changes is None:
                    with follower.outages:
                        changes = rows.keep(self.changes(task_id, rows.cursor))
                    follower.go_to(rows.cursor)
                if changes and (changes.redraw or changes.remove):
                    yield changes

    def close(self) -> None:
        """Close the connections that the store opened itself."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStore(_Base):
    """`Store` for asyncio: await each method."""

    def __init__(self, source: AsyncSource, tenant: str | None = None) -> None:
        self._driver = async_driver_for(source)
        self.tenant = tenant

    async def _run(self, statement: Statement[T]) -> T:
        driver = self._driver
        sql, values = statement.bind(driver.marker, not driver.revision_checked)
        try:
            with HeedingCancellation():
                rows = await driver.fetch(sql, values, statement.locks)
        except Exception as error:
            if ours := translated(error, statement.locks):
                raise ours from None
            raise
        driver.revision_checked = True
        return statement.read(rows)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Self]:
        """Yield a store whose writes commit together, or not at all."""
        async with self._driver.transaction() as driver:
            inside = copy.copy(self)
            inside._driver = driver
            yield inside

    def watch(
        self,
        task_id: str,
        cursor: int = 0,
        *,
        reasoning: bool = False,
        payloads: bool = False,
        poll: float = 0.2,
        listen: bool = False,
    ) -> AsyncGenerator[Feed, None]:
        """Yield `feed` after every poll, with no parts if nothing is new."""
        request = Request(task_id, cursor, self.tenant, reasoning, payloads)
        return AsyncFollower(self._driver, self._run, request, poll, listen).feeds()

    async def follow(
        self, task_id: str, cursor: int = 0, *, poll: float = 0.2, listen: bool = False
    ) -> AsyncIterator[Changes]:
        """Yield changes as they land. With `listen`, a NOTIFY cuts the wait between polls short."""
        request = Request(task_id, cursor, self.tenant)
        follower = AsyncFollower(self._driver, self._run, request, poll, listen)
        rows = GrowingRows(cursor)
        async with aclosing(follower.feeds()) as feeds:
            async for feed in feeds:
                changes = rows.changes_of(feed)
                if changes is None:
                    with follower.outages:
                        changes = rows.keep(await self.changes(task_id, rows.cursor))
                    follower.go_to(rows.cursor)
                if changes and (changes.redraw or changes.remove):
                    yield changes

    async def close(self) -> None:
        """Close the connections that the store opened itself."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
