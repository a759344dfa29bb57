"""How long the worker waits for a model and for a tool."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

from turnlog import InvalidInput

Duration = timedelta | float

MODEL_SECONDS = 600
TOOL_SECONDS = 1800


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def limit(timeout: Duration | None) -> float | None:
    """A `timeout` in seconds. None is no limit."""
    if timeout is not None and not seconds(timeout) > 0:
        raise InvalidInput("timeout must be above 0, or None for no limit")
    return None if timeout is None else seconds(timeout)


@asynccontextmanager
async def unless_silent(longest: float | None) -> AsyncIterator[Callable[[], None]]:
    """Raise `TimeoutError` if the function that this yields is not called for so long."""
    now = asyncio.get_running_loop().time

    def heard() -> None:
        # A timer for each token would cost more than the token, so it is set a little ahead.
        if longest and not timer.expired() and (timer.when() or 0) < now() + longest:
            timer.reschedule(now() + longest * 1.01)

    async with asyncio.timeout(longest) as timer:
        yield heard
