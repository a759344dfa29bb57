"""What a handler is given."""

import asyncio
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
    StaleAttempt,
    TooLarge,
    TurnEnded,
    TurnlogError,
    WrongState,
)
from turnlog.worker.contexts import HeldContexts
from turnlog.worker.deltas import Kind
from turnlog.worker.later import Later, model_may_recover
from turnlog.worker.lease import Lease
from turnlog.worker.outages import log, patiently
from turnlog.worker.spans import model_span, tool_span
from turnlog.worker.streams import Model, Reply, reply_in
from turnlog.worker.timeouts import MODEL_SECONDS, TOOL_SECONDS, Duration, limit, unless_silent
from turnlog.worker.tools import ToolError, bound, is_our_cancel, within

_outliving: set[asyncio.Task[None]] = set()
"""Guarded tools that run on past their timeout. The event loop would not keep them."""


class Parked(BaseException):
    """Leaves a handler whose turn must wait. Like a cancel, it passes `except Exception`."""


class Turn:
    """A claimed turn. A handler may be started on it several times, and goes on where it was."""

    def __init__(self, lease: Lease, contexts: HeldContexts, max_steps: int | None) -> None:
        self._lease, self._contexts, self._max_steps = lease, contexts, max_steps
        self._handed_out: list[OpenCall] = []
        self._asking: list[str] = []
        self._overdue: list[asyncio.Task[None]] = []
        self._has_stopped = False
        self.passing_error: BaseException | None = None
        """The model's last error, if that is one to wait out."""

    @property
    def store(self) -> AsyncStore:
        """The worker's store, for this turn's tenant."""
        return self._lease.store

    @property
    def claim(self) -> Claim:
        """The present claim. It changes when `step` takes a steering message."""
        return self._lease.claim

    @property
    def meta(self) -> Any:
        """The `meta` of the turn's question."""
        return self.claim.meta

    async def step(
        self,
        model: Model,
        format: Format,
        *,
        meta: Any = None,
        timeout: Duration | None = MODEL_SECONDS,
        **window: Any,
    ) -> list[OpenCall]:
        """Return the calls to run next, or none when the turn has its answer.

        `model(context)` is called only if no call is open and the context awaits a reply, and may
        be silent for `timeout`. `meta` goes with the reply and its deltas, and `window` to the
        store's `context`.
        """
        silence = limit(timeout)
        if self._asking or self.has_overdue_tool():
            raise Parked
        while True:
            next = await self._contexts.proceed(
                self._lease, format, max_steps=self._max_steps, **window
            )
            if next.action == "stop":
                raise self._stopped(next.reason)
            if next.action != "reply" or next.context is None:
                return self._hand_out(next.calls)
            await self._reply(model, next.context, format, meta, silence)

    async def context(self, format: Format, **window: Any) -> Context:
        """Return the context as it is now, reading only what has changed."""
        return await self._contexts.read(self._lease, format, **window)

    async def run(
        self,
        call: OpenCall,
        tool: Callable[..., Any] | None,
        *,
        ask: bool = False,
        once: bool = False,
        timeout: Duration | None = TOOL_SECONDS,
    ) -> None:
        """Call `tool(**call.arguments)`, and store its output or its failure.

        With `once` it runs at most once, and neither a cancel nor `timeout` stops it halfway.
        `ask` does the same, and runs it only when approved.
        """
        longest = limit(timeout)
        if call.dispatched:  # never from `step`, whose next `proceed` answers it
            return
        try:
            run_tool = bound(call, tool)
        except ToolError as error:
            return await self.answer(call, str(error), is_error=True)
        if call.approval == "asked" or (ask and call.approval is None):
            return self._asking.append(call.call)
        if once or call.approval:
            guarded = self._run_once(call, run_tool, longest)
            return await self._lease.despite_cancel(guarded, guarded=True)
        await self._run(call, within(longest, run_tool), may_run_again=True)

    async def hand_off(self, call: OpenCall, timeout: Duration | None = None) -> None:
        """Leave the call's result to someone else's `answer`. The turn waits without a worker."""
        task_id, _, attempt = self._lease.fence
        with suppress(WrongState):  # the result has come already
            await patiently(self.store.hand_off, task_id, call.call, attempt, timeout)

    async def spawn(
        self,
        call: OpenCall,
        child_task_id: str,
        message: Any,
        *,
        format: Format | None = None,
        meta: Any = None,
        timeout: Duration | None = None,
    ) -> None:
        """Hand the call off to a sub-agent, whose last reply or failure answers it."""
        task_id, _, attempt = self._lease.fence
        await patiently(
            self.store.spawn,
            task_id,
            call.call,
            child_task_id,
            message,
            format=format,
            meta=meta,
            wait=True,
            attempt=attempt,
            timeout=timeout,
        )

    def has_overdue_tool(self) -> bool:
        """Whether a guarded tool has outlasted its timeout, and still has no result."""
        return not all(running.done() for running in self._overdue)

    async def finish(self) -> None:
        """Tell the database that the handler has left."""
        if self._asking:
            await patiently(self.store.request_approval, *self._lease.fence, self._asking)
        elif not self._has_stopped:
            await self._lease.proceed(done=True)

    async def _run_once(
        self, call: OpenCall, run_tool: Callable[[], Any], longest: float | None
    ) -> None:
        """An error result would invite the model to repeat what may yet take effect."""
        try:
            await patiently(self.store.dispatch, *self._lease.fence, call.call)
        except WrongState:  # someone else has answered it meanwhile
            return
        running = asyncio.create_task(self._run(call, run_tool, may_run_again=False))
        _outliving.add(running)
        running.add_done_callback(_outliving.discard)
        try:
            if (await asyncio.wait([running], timeout=longest))[0]:
                return running.result()
        except asyncio.CancelledError:
            running.cancel()
            raise
        log.warning("tool %r of %s has outlasted its timeout, and runs on", call.name, self._lease)
        self._overdue.append(running)

    async def _run(self, call: OpenCall, run_tool: Callable[[], Any], may_run_again: bool) -> None:
        try:
            with tool_span(self.claim, call):
                output = await run_tool()
        except ToolError as error:
            await self.answer(call, str(error), is_error=True)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_our_cancel(error) or (isinstance(error, Later) and may_run_again):
                raise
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
        result = self.claim.task_id, call.call, output, is_error
        in_claim = not self._overdue  # such a tool's result comes after the lease is given up
        await self._lease.despite_cancel(patiently(self.store.answer, *result, in_claim=in_claim))

    def _stopped(self, reason: str | None) -> BaseException:
        """What a write to the turn would now raise, unless it only waits."""
        self._has_stopped = True
        if reason == "waiting":
            return Parked()
        return (StaleAttempt if reason == "lost" else TurnEnded)(f"{self._lease} is {reason}")

    def _hand_out(self, calls: list[OpenCall]) -> list[OpenCall]:
        if calls and calls == self._handed_out:
            raise RuntimeError(f"the handler neither ran nor answered its call of {calls[0].name}")
        self._handed_out = list(calls)
        return calls

    async def _reply(
        self, model: Model, context: Context, format: Format, meta: Any, silence: float | None
    ) -> None:
        reply, deltas = reply_in(format), self._lease.deltas

        def show(kind: Kind, text: str | None) -> None:
            heard()
            deltas.add(kind, text)

        try:
            with model_span(self.claim, reply), deltas.stream(meta, context.cursor):
                async with unless_silent(silence) as heard:
                    messages, format = await reply.read(model, context, show)
        except BaseException as error:
            self.passing_error = error if model_may_recover(error, reply.response) else None
            await self._lease.despite_cancel(self._record_cost(reply))
            raise
        await self._lease.despite_cancel(self._store_reply(reply, messages, format, context, meta))

    async def _store_reply(
        self, reply: Reply, messages: Any, format: Format, seen: Context, meta: Any
    ) -> None:
        task_id, turn_id, attempt = self._lease.fence
        await self._lease.deltas.landed()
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
