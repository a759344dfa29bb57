"""What `follow` does between polls, and when the server goes away."""

import asyncio
import logging
import time
from contextlib import aclosing, closing, suppress
from typing import Any

import psycopg
from psycopg_pool import PoolClosed

from turnlog.drivers import BaseDriver
from turnlog.errors import Unavailable
from turnlog.pools import connect, connect_async

_log = logging.getLogger("turnlog")


class Outages:
    """Lets a block lose the server, once it has run through: a wrong DSN is still an error."""

    def __init__(self, driver: BaseDriver) -> None:
        self._reconnects = driver.reconnects
        self._has_worked = self._is_down = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            self._has_worked, self._is_down = True, False
            return False
        lost = isinstance(error, Unavailable | psycopg.OperationalError)
        if not (lost and self._reconnects and self._has_worked) or isinstance(error, PoolClosed):
            return False
        if not self._is_down:
            _log.warning("follow() will resume when PostgreSQL answers again: %s", error)
        self._is_down = True
        return True


class _BasePause:
    def __init__(self, driver: BaseDriver, task_id: str, seconds: float, listen: bool) -> None:
        if listen and driver.dsn is None:
            raise ValueError("listen=True needs a store that was made from a DSN")
        self._dsn_to_listen_on = driver.dsn if listen else None
        self._task_id, self._seconds = task_id, seconds
        # A listener may poll rarely, but must not be that slow to connect again.
        self._seconds_unheard = min(seconds, 1) if listen else seconds


class Pause(_BasePause):
    """The wait between two polls, which a NOTIFY for the task may cut short."""

    _listener: psycopg.Connection[Any] | None = None

    def listen(self) -> None:
        """Start listening, or start again. Call it before a poll, so that nothing falls between."""
        if self._dsn_to_listen_on is not None and (not self._listener or self._listener.closed):
            self._listener = connect(self._dsn_to_listen_on)
            self._listener.execute("LISTEN turnlog")

    def wait(self) -> None:
        """Return when it is time to poll."""
        if self._listener and not self._listener.closed:
            with (
                suppress(psycopg.OperationalError),
                closing(self._listener.notifies(timeout=self._seconds)) as notices,
            ):
                any(notice.payload == self._task_id for notice in notices)
                return
            self.close()
        time.sleep(self._seconds_unheard)

    def close(self) -> None:
        """Stop listening."""
        if self._listener:
            self._listener.close()


class AsyncPause(_BasePause):
    """`Pause`, for asyncio."""

    _listener: psycopg.AsyncConnection[Any] | None = None

    async def listen(self) -> None:
        """Start listening, or start again. Call it before a poll, so that nothing falls between."""
        if self._dsn_to_listen_on is not None and (not self._listener or self._listener.closed):
            self._listener = await connect_async(self._dsn_to_listen_on)
            await self._listener.execute("LISTEN turnlog")

    async def wait(self) -> None:
        """Return when it is time to poll."""
        if self._listener and not self._listener.closed:
            with suppress(psycopg.OperationalError):
                async with aclosing(self._listener.notifies(timeout=self._seconds)) as notices:
                    async for notice in notices:
                        if notice.payload == self._task_id:
                            break
                return
            await self.aclose()
        await asyncio.sleep(self._seconds_unheard)

    async def aclose(self) -> None:
        """Stop listening."""
        if self._listener:
            await self._listener.close()
