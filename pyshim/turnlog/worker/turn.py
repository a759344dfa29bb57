"""What a handler is given."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from turnlog import (
    AsyncStore,
    Claim,
    Context,
    Format,
    InvalidInput,
    OpenCall,
    TooLarge,
    TurnlogError,
)
from turnlog.worker.contexts import HeldContexts
from turnlog.worker.deltas import Deltas
from turnlog.worker.lease import Lease
from turnlog.worker.outages import log, patiently
from turnlog.worker.streams import Model, Reply, reply_in
from turnlog.worker.tools import ToolError, bound

_MAY_HAVE_RUN = "This tool call was started, but its result was lost. It may have run."


class Parked(BaseException):
    """Leaves a handler whose calls await approval. Like a cancel, it passes `except Exception`."""


class Turn:
    """A claimed turn. A handler may be started on it several times, and goes on where it was."""

    def __init__(self, lease: Lease, contexts: HeldContexts) -> None:
        self._lease, self._contexts = lease, contexts
        self._handed_out: list[OpenCall] = []
        self.asking: list[str] = []
        """The calls for which approval is requested when the handler stops."""

    @property
    def store(self) -> AsyncStore:
        """The worker's store, for this turn's tenant."""
        return self._lease.store

    @property
    def claim(self) -> Claim:
        """The present claim. It changes when `step` takes a steering message."""
        return self._lease.claim

    async def step(
        self, model: Model, format: Format, *, meta: Any = None, **window: Any
    ) -> list[OpenCall]:
        """Return the calls to run next, or none when the turn has its answer.

        `model(context)` is called only if no call is open and the context awaits a reply.
        `meta` goes with the reply and its deltas, and `window` to the store's `context`.
        """
        if self.asking:
            raise Parked
        answered = None
        while not (calls := await self._open_calls()):
            await self._lease.advance()
            context = await self.context(format, **window)
            # A reply that added nothing would be asked for again without end.
            if not context.awaits_reply or context.received == answered:
                return []
            answered = context.received
            await self._reply(model, context, format, meta)
        return calls

    async def context(self, format: Format, **window: Any) -> Context:
        """Return the context as it is now, reading only what has changed."""
        return await self._contexts.read(self.store, self.claim.task_id, format, **window)

    async def run(
        self,
        call: OpenCall,
        tool: Callable[..., Any] | None,
        *,
        ask: bool = False,
        once: bool = False,
    ) -> None:
        """Call `tool(**call.arguments)`, and store its output or its failure.

        With `once` it runs at most once, and no cancel stops it halfway. `ask` does the same,
        and runs it only when approved.
        """
        if call.dispatched:
            return await self.answer(call, _MAY_HAVE_RUN, is_error=True)
        try:
            run_tool = bound(call, tool)
        except ToolError as error:
            return await self.answer(call, str(error), is_error=True)
        if call.approval == "asked" or (ask and call.approval is None):
            return self.asking.append(call.call)
        if once or call.approval:
            return await self._lease.despite_cancel(self._run_once(call, run_tool), guarded=True)
        await self._run(call, run_tool)

    async def _run_once(self, call: OpenCall, run_tool: Callable[[], Any]) -> None:
        await patiently(self.store.dispatch, *self._lease.fence, call.call)
        await self._run(call, run_tool)

    async def _run(self, call: OpenCall, run_tool: Callable[[], Any]) -> None:
        try:
            output = await run_tool()
        except ToolError as error:
            await self.answer(call, str(error), is_error=True)
        except Exception as error:
            log.exception("tool %r failed in task %r", call.name, self.claim.task_id)
            await self.answer(call, f"The tool failed: {type(error).__name__}.", is_error=True)
        else:
            await self._answer_with_output(call, output)

    async def _answer_with_output(self, call: OpenCall, output: Any) -> None:
        """The tool has had its effect, so the model must learn that it ran."""
        try:
            await self.answer(call, output)
        except (InvalidInput, TooLarge) as error:
            log.exception("tool %r's output was refused in task %r", call.name, self.claim.task_id)
            lost = f"The tool ran, but its output could not be stored: {type(error).__name__}."
            await self.answer(call, lost, is_error=True)

    async def answer(self, call: OpenCall, output: Any, is_error: bool = False) -> None:
        """Store a call's result."""

        async def store_result() -> None:
            await patiently(self.store.answer, self.claim.task_id, call.call, output, is_error)

        await self._lease.despite_cancel(store_result())

    async def _open_calls(self) -> list[OpenCall]:
        calls = await patiently(self.store.open_calls, self.claim.task_id, self.claim.turn_id)
        if calls and calls == self._handed_out:
            raise RuntimeError(f"the handler neither ran nor answered its call of {calls[0].name}")
        self._handed_out = list(calls)
        return calls

    async def _reply(self, model: Model, context: Context, format: Format, meta: Any) -> None:
        reply = reply_in(format)
        try:
            async with Deltas(self._lease, meta) as deltas:
                messages, format = await reply.read(model, context, deltas.add)
        except BaseException:
            await self._lease.despite_cancel(self._record_cost(reply))
            raise
        await self._lease.despite_cancel(self._store_reply(reply, messages, format, context, meta))

    async def _store_reply(
        self, reply: Reply, messages: Any, format: Format, seen: Context, meta: Any
    ) -> None:
        task_id, turn_id, attempt = self._lease.fence
        try:
            await patiently(
                self.store.append,
                task_id,
                messages,
                format,
                turn_id=turn_id,
                event_id=uuid4().hex,
                attempt=attempt,
                meta=meta,
                seen=seen,
            )
        except TurnlogError:
            await self._record_cost(reply)
            raise

    async def _record_cost(self, reply: Reply) -> None:
        if reply.response is not None:
            task_id, turn_id, _ = self._lease.fence
            with suppress(InvalidInput):  # it reports no usage
                await patiently(
                    self.store.record_usage, task_id, reply.response, reply.format, turn_id=turn_id
                )
