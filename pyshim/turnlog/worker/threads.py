"""Code that blocks, kept from holding up the renewal of leases."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """In a thread of its own: asyncio's few would set a lower limit than `concurrency`.

    A thread cannot be stopped, so it is a daemon, or one that hangs would keep the process alive.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except StopIteration as error:  # asyncio's futures refuse it, and then never finish
            outcome.set_exception(RuntimeError(f"a thread raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(outcome)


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
