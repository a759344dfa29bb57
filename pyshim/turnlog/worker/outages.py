"""Waiting for a database that has gone away."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

import psycopg
from psycopg_pool import PoolClosed

from turnlog import TaskLocked, Unavailable

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("turnlog.worker")

_PATIENCE_SECONDS = 300
_PAUSE_SECONDS = 0.25


def may_pass(error: Exception) -> bool:
    """Whether the same statement may succeed later."""
    passing = Unavailable | TaskLocked | psycopg.OperationalError
    return isinstance(error, passing) and not isinstance(error, PoolClosed)


async def patiently(method: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a method that is safe to retry, through an outage."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            if not may_pass(error) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(_PAUSE_SECONDS)
