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
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext, suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, cast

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


class Bell(Protocol):
    """Wakes the one who waits on it, or else cuts their next wait short."""

    def ring(self) -> None: ...
    def wait(self, seconds: float) -> Awaitable[bool] | bool: ...


class _ThreadBell:
    def __init__(self) -> None:
        self._silent = threading.Lock()  # unlike an Event, safe to ring from a finalizer
        self._silent.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        return self._silent.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))


class _TaskBell:
    def __init__(self) -> None:
        self._has_rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._has_rung = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> bool:
        if not self._has_rung:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_later(seconds, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        has_rung, self._has_rung = self._has_rung, False
        return has_rung


def _in_thread(job: Step[None], name: str) -> Callable[[], object]:
    threading.Thread(target=lambda: finish(job()), name=name, daemon=True).start()
    return lambda: None


def _in_task(job: Step[None], name: str) -> Callable[[], object]:
    return asyncio.create_task(job(), name=name, context=Context()).cancel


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
    """Runs a job in the background under a name. What it returns cancels it, if that can be."""
    bell: Callable[[], Bell]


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
    bell=_ThreadBell,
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
    bell=_TaskBell,
)


class Job:
    """Runs `work` in the background, once at a time, and again if it ends while `is_needed`."""

    def __init__(
        self, mode: Mode, name: str, work: Step[None], is_needed: Callable[[], bool]
    ) -> None:
        self._mode, self._name, self._work, self._is_needed = mode, name, work, is_needed
        self._running = threading.Lock()
        self._cancel: Callable[[], object] = lambda: None
        self.bell = mode.bell()

    def start(self) -> None:
        """Start it, unless it runs."""
        if self._running.acquire(blocking=False):
            try:
                self._cancel = self._mode.start(self._run, self._name)
            except RuntimeError:  # no thread can start, as at exit
                self._running.release()

    def ring(self) -> None:
        """Start it, or wake it."""
        self.bell.ring()
        self.start()

    def stop(self) -> None:
        """End it for good. A thread must see for itself that it is not needed."""
        self.bell.ring()
        self._cancel()

    async def _run(self) -> None:
        try:
            await self._work()
        finally:
            self._running.release()
        if self._is_needed():
            self.start()
