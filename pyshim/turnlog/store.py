"""`Store` and `AsyncStore`: the same operations on a blocking and on an asyncio driver."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from typing import Self, TypeVar

from turnlog.async_drivers import AsyncSource, HeedingCancellation, async_driver_for
from turnlog.drivers import Source, driver_for
from turnlog.errors import translated
from turnlog.following import AsyncPause, Outages, Pause
from turnlog.models import Changes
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

    def follow(
        self, task_id: str, cursor: int = 0, *, poll: float = 0.2, listen: bool = False
    ) -> Iterator[Changes]:
        """Yield changes as they land. With `listen`, a NOTIFY cuts the wait between polls short."""
        outages = Outages(self._driver)
        with closing(Pause(self._driver, task_id, poll, listen)) as pause:
            while True:
                changes = None
                with outages:
                    pause.listen()
                    changes = self.changes(task_id, cursor)
                if changes and (changes.redraw or changes.remove):
                    cursor = changes.cursor
                    yield changes
                pause.wait()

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

    async def follow(
        self, task_id: str, cursor: int = 0, *, poll: float = 0.2, listen: bool = False
    ) -> AsyncIterator[Changes]:
        """Yield changes as they land. With `listen`, a NOTIFY cuts the wait between polls short."""
        outages = Outages(self._driver)
        async with aclosing(AsyncPause(self._driver, task_id, poll, listen)) as pause:
            while True:
                changes = None
                with outages, HeedingCancellation():
                    await pause.listen()
                    changes = await self.changes(task_id, cursor)
                if changes and (changes.redraw or changes.remove):
                    cursor = changes.cursor
                    yield changes
                with HeedingCancellation():
                    await pause.wait()

    async def close(self) -> None:
        """Close the connections that the store opened itself."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
