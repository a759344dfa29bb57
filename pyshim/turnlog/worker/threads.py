"""Code that blocks, kept from holding up the renewal of leases."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """In a thread of its own: asyncio's few would set a lower limit than `concurrency`."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, function))
    finally:
        thread.shutdown(wait=False)


async def read_in_thread(stream: Iterable[Any]) -> AsyncGenerator[Any, None]:
    """A read cannot be interrupted, so after a cancel the stream is closed at its next event."""
    thread, events = ThreadPoolExecutor(1), iter(stream)
    try:
        while (event := await asyncio.wrap_future(thread.submit(next, events, None))) is not None:
            yield event
    finally:
        if hasattr(stream, "close"):
            thread.submit(stream.close)
        thread.shutdown(wait=False)
