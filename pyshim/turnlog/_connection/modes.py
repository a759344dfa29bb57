"""All that differs between `Store` and `AsyncStore`. The rest is written once, as coroutines.

psycopg and SQLAlchemy give their blocking and their asyncio methods the same names, and `done`
takes the outcome of either. On blocking objects a coroutine therefore never suspends, and `finish`
runs it with no event loop. Shared code must await only other shared code and `done`. It must hold
no async generator either, since a loop that runs in the same thread would adopt it.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

T = TypeVar("T")

Step: TypeAlias = Callable[..., Coroutine[Any, Any, T]]
Connection: TypeAlias = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]


async def done(outcome: Awaitable[T] | T) -> T:
    """The result of a call that has either blocked, or returned something to await."""
    return await outcome if hasattr(outcome, "__await__") else outcome


async def enter(stack: AsyncExitStack, block: Any) -> None:
    """Enter a `with` or an `async with`, until the stack unwinds."""
    is_async = hasattr(block, "__aenter__")
    await done(stack.enter_async_context(block) if is_async else stack.enter_context(block))


async def listed(items: Any) -> list[Any]:
    """Read a `for` or an `async for` to its end."""
    return [item async for item in items] if hasattr(items, "__aiter__") else list(items)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that does not suspend."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    coroutine.close()
    raise TypeError("Store was given something that must be awaited: use AsyncStore")


def repeat(step: Step[T], stop: Callable[[], None]) -> Generator[T, None, None]:
    """Yield the result of one step after another, until the consumer leaves."""
    try:
        while True:
            yield finish(step())
    finally:
        stop()


async def repeat_async(step: Step[T], stop: Callable[[], None]) -> AsyncGenerator[T, None]:
    """`repeat`, for asyncio."""
    try:
        while True:
            yield await step()
    finally:
        stop()


class HeedingCancellation:
    """Raises a cancellation that was swallowed inside the block.

    Python 3.11's `wait_for`, which psycopg and its pool use, drops one that comes with the result.
    """

    __slots__ = ("_before", "_task")

    def __enter__(self) -> None:
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._before = self._task.cancelling()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        went_on = error is None or isinstance(error, Exception)
        if went_on and self._task.cancelling() > self._before:
            raise asyncio.CancelledError


def _in_thread(job: Step[None], name: str) -> Callable[[], object]:
    stopped = threading.Event()
    threading.Thread(target=lambda: finish(job(stopped.wait)), name=name, daemon=True).start()
    return stopped.set


def _in_task(job: Step[None], name: str) -> Callable[[], object]:
    return asyncio.create_task(job(asyncio.sleep), name=name).cancel


@dataclass(frozen=True, slots=True)
class Mode:
    """The parts that have one name in blocking code, and another under asyncio."""

    connection: Any
    cursor: Any
    pool: Any
    lock: Callable[[], Any]
    sleep: Callable[[float], Any]
    future: Callable[[], Any]
    result: Callable[[Any], Any]
    """Waits for a future."""
    loop: Callable[[], object]
    heeding: Callable[[], AbstractContextManager[None]]
    callback: Callable[[Step[None]], Callable[[Any], Any]]
    """Turns a coroutine function into what a pool can call."""
    start: Callable[[Step[None], str], Callable[[], object]]
    """Runs `job(sleep)` in the background under a name. What it returns ends that sleep."""


BLOCKING = Mode(
    connection=psycopg.Connection,
    cursor=psycopg.RawCursor,
    pool=ConnectionPool,
    lock=threading.Lock,
    sleep=time.sleep,
    future=Future,
    result=Future.result,
    loop=lambda: None,
    heeding=nullcontext,
    callback=lambda step: lambda argument: finish(step(argument)),
    start=_in_thread,
)
ASYNCIO = Mode(
    connection=psycopg.AsyncConnection,
    cursor=psycopg.AsyncRawCursor,
    pool=AsyncConnectionPool,
    lock=asyncio.Lock,
    sleep=asyncio.sleep,
    future=lambda: asyncio.get_running_loop().create_future(),
    result=lambda future: future,
    loop=asyncio.get_running_loop,
    heeding=HeedingCancellation,
    callback=lambda step: step,
    start=_in_task,
)
