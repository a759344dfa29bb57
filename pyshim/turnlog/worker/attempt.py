"""One claim, from the handler's start to the turn's end."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from opentelemetry.trace import get_current_span

from turnlog.worker.later import Later, retry_after
from turnlog.worker.lease import LOST, Lease
from turnlog.worker.outages import is_our_outage, log, patiently
from turnlog.worker.spans import mark_failed
from turnlog.worker.turn import Parked, Turn

Handler = Callable[[Turn], Awaitable[object]]
_Handling = asyncio.Task[BaseException | None]

_GIVE_UP_SECONDS = 3


async def attempt(
    lease: Lease, turn: Turn, handler: Handler, after: Collection[asyncio.Task[None]]
) -> None:
    """Once `after` are done, run the handler while the turn is held. Cancel this to give it up."""
    handling = asyncio.create_task(_handle(handler, turn, after))
    endings: list[asyncio.Future[Any]] = [handling, lease.lost]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        has_finished = handling.done()
        await _stop_handler(lease, handling)
        await _settle(lease, handling)
        if has_finished:
            await _end(lease, turn, handling)
    except asyncio.CancelledError:
        await _give_up(lease, handling)
        raise
    except LOST:
        pass
    except Exception:
        log.exception("%s is left to its lease", lease)


async def _handle(
    handler: Handler, turn: Turn, after: Collection[asyncio.Task[None]]
) -> BaseException | None:
    """Return what the handler raised: a `SystemExit` that left a task would end the event loop."""
    if after:
        await asyncio.wait(after)
    try:
        await handler(turn)
    except (Exception, SystemExit, Parked, BaseExceptionGroup) as error:
        return error
    return None


async def _stop_handler(lease: Lease, handling: _Handling) -> None:
    """The lease is still kept while a guarded tool runs to its end."""
    handling.cancel()
    await lease.outlast_guarded()


async def _settle(lease: Lease, handling: _Handling) -> None:
    await asyncio.wait([handling])
    await lease.settle()


async def _end(lease: Lease, turn: Turn, handling: _Handling) -> None:
    store = lease.store
    error = asyncio.CancelledError() if handling.cancelled() else handling.result()
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:  # a TaskGroup's
        error = error.exceptions[0]
    if turn.has_overdue_tool():
        await lease.release()
    elif error is None or isinstance(error, Parked):
        await turn.finish()
    elif isinstance(error, Later):
        await patiently(store.postpone, *lease.fence, error.seconds)
    else:
        await _end_badly(lease, turn, error)


async def _end_badly(lease: Lease, turn: Turn, error: BaseException) -> None:
    store, reason = lease.store, type(error).__name__
    if error is turn.passing_error or is_our_outage(error):
        await patiently(store.postpone, *lease.fence, retry_after(error), reason=reason)
        log.warning("%s is postponed: %r", lease, error)
    else:
        await patiently(store.renew, *lease.fence)  # the error may only mean that it is lost
        log.error("%s failed", lease, exc_info=error)
        await patiently(store.fail, *lease.fence, step="handler", reason=reason)
    mark_failed(get_current_span(), error)


async def _give_up(lease: Lease, handling: _Handling) -> None:
    try:
        await _stop_handler(lease, handling)
        async with asyncio.timeout(_GIVE_UP_SECONDS):
            await _settle(lease, handling)
            await lease.release()
    except Exception as error:
        log.warning("%s is left to its lease: %r", lease, error)
    finally:
        lease.abandon()
