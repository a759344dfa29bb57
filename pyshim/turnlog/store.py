"""`Store` and `AsyncStore`: the same operations on a blocking and on an asyncio driver."""

import asyncio
import copy
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Self, TypeVar

from turnlog.drivers import AsyncDriver, AsyncSource, Driver, Source
from turnlog.errors import translated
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
        self._driver = Driver(source)
        self.tenant = tenant

    def _run(self, statement: Statement[T]) -> T:
        driver = self._driver
        sql, values = statement.bind(driver.marker, not driver.revision_checked)
        try:
            rows = driver.fetch(sql, values)
        except Exception as error:
            if ours := translated(error):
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
        with ExitStack() as stack:
            listener = stack.enter_context(self._driver.connect()) if listen else None
            if listener:
                listener.execute("LISTEN turnlog")
            while True:
                changes = self.changes(task_id, cursor)
                if changes.redraw or changes.remove:
                    cursor = changes.cursor
                    yield changes
                if listener:
                    any(notice.payload == task_id for notice in listener.notifies(timeout=poll))
                else:
                    time.sleep(poll)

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
        self._driver = AsyncDriver(source)
        self.tenant = tenant

    async def _run(self, statement: Statement[T]) -> T:
        driver = self._driver
        sql, values = statement.bind(driver.marker, not driver.revision_checked)
        try:
            rows = await driver.fetch(sql, values)
        except Exception as error:
            if ours := translated(error):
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
        async with AsyncExitStack() as stack:
            listener = (
                await stack.enter_async_context(await self._driver.connect()) if listen else None
            )
            if listener:
                await listener.execute("LISTEN turnlog")
            while True:
                changes = await self.changes(task_id, cursor)
                if changes.redraw or changes.remove:
                    cursor = changes.cursor
                    yield changes
                if listener:
                    async with aclosing(listener.notifies(timeout=poll)) as notices:
                        async for notice in notices:
                            if notice.payload == task_id:
                                break
                else:
                    await asyncio.sleep(poll)

    async def close(self) -> None:
        """Close the connections that the store opened itself."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
