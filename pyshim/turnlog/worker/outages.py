"""Waiting for a database that has gone away."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from traceback import walk_tb
from typing import ParamSpec, TypeVar

import psycopg
from psycopg.errors import ReadOnlySqlTransaction
from psycopg_pool import PoolClosed

from turnlog import AsyncStore, TaskLocked, TurnlogError, Unavailable

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("turnlog.worker")

_PATIENCE_SECONDS = 300
PAUSE_SECONDS = 0.25


def may_pass(error: BaseException) -> bool:
    """Whether the same statement may succeed later. A server is read-only during a failover."""
    passing = Unavailable | TaskLocked | psycopg.OperationalError | ReadOnlySqlTransaction
    return isinstance(error, passing) and not isinstance(error, PoolClosed)


def is_our_outage(error: BaseException) -> bool:
    """Whether a handler's error may pass and came from a store, not from a database of its own."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return may_pass(error) and (isinstance(error, TurnlogError) or AsyncStore.__module__ in modules)


async def patiently(method: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a method that is safe to retry, through an outage."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            if not may_pass(error) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(PAUSE_SECONDS)
