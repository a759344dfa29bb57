"""One claim, from the handler's start to the turn's end."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from turnlog.worker.contexts import HeldContexts
from turnlog.worker.lease import LOST, Lease
from turnlog.worker.outages import log, may_pass, patiently
from turnlog.worker.turn import Parked, Turn

Handler = Callable[[Turn], Awaitable[object]]

_GIVE_UP_SECONDS = 3


async def attempt(lease: Lease, handler: Handler, contexts: HeldContexts) -> None:
    """Run the handler for as long as the turn is held. Cancel this to give the turn up."""
    turn = Turn(lease, contexts)
    handling = asyncio.create_task(_handle(handler, turn))
    keeping = asyncio.create_task(lease.keep())
    try:
        await asyncio.wait([handling, keeping], return_when=asyncio.FIRST_COMPLETED)
        has_finished = handling.done()
        await _stop_handler(lease, handling)
        await _settle(lease, handling, keeping)
        if has_finished:
            await _end(lease, turn, handling)
        else:
            keeping.result()
    except asyncio.CancelledError:
        await _give_up(lease, handling, keeping)
        raise
    except LOST:
        pass
    except Exception:
        claim = lease.claim
        log.exception("turn %r of task %r is left to its lease", claim.turn_id, claim.task_id)


async def _handle(handler: Handler, turn: Turn) -> None:
    with suppress(Parked):
        await handler(turn)


async def _stop_handler(lease: Lease, handling: asyncio.Task[None]) -> None:
    """The lease is still kept while a guarded tool runs to its end."""
    handling.cancel()
    await lease.outlast_guarded()


async def _settle(lease: Lease, handling: asyncio.Task[None], keeping: asyncio.Task[None]) -> None:
    keeping.cancel()
    await asyncio.shield(asyncio.gather(handling, keeping, return_exceptions=True))
    await lease.settle()


async def _end(lease: Lease, turn: Turn, handling: asyncio.Task[None]) -> None:
    store, claim = lease.store, lease.claim
    error = asyncio.CancelledError() if handling.cancelled() else handling.exception()
    if isinstance(error, Exception) and may_pass(error):
        log.warning("turn %r of task %r is given up: %r", claim.turn_id, claim.task_id, error)
        await lease.release()
    elif error is not None:
        await patiently(store.renew, *lease.fence)  # the error may only mean that it is lost
        log.error("turn %r of task %r failed", claim.turn_id, claim.task_id, exc_info=error)
        await patiently(store.fail, *lease.fence, step="handler", reason=type(error).__name__)
    elif turn.asking:
        await patiently(store.request_approval, *lease.fence, turn.asking)
    else:
        await patiently(store.complete, *lease.fence)


async def _give_up(lease: Lease, handling: asyncio.Task[None], keeping: asyncio.Task[None]) -> None:
    task_id, turn_id, _ = lease.fence
    try:
        await _stop_handler(lease, handling)
        async with asyncio.timeout(_GIVE_UP_SECONDS):
            await _settle(lease, handling, keeping)
            await lease.release()
    except Exception as error:
        log.warning("turn %r of task %r is left to its lease: %r", turn_id, task_id, error)
    finally:
        keeping.cancel()
        lease.abandon()
