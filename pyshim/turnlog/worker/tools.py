"""Calling a Python function with what a model wrote."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from turnlog import OpenCall
from turnlog.worker.threads import in_thread


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong. Of other errors it learns the type."""


class ToolTimeout(ToolError):
    """A tool outlasted its `timeout`."""


def bound(call: OpenCall, tool: Callable[..., Any] | None) -> Callable[[], Any]:
    """Return the tool with the call's arguments, or raise the `ToolError` that the model gets."""
    if tool is None:
        raise ToolError(f"There is no tool named {call.name}.")
    if not isinstance(call.arguments, dict):
        raise ToolError("The arguments are not a JSON object.")
    try:
        given = inspect.signature(tool).bind(**call.arguments)
    except TypeError as error:
        raise ToolError(f"The arguments do not fit this tool: {error}.") from None

    async def run() -> Any:
        if inspect.iscoroutinefunction(tool):
            return await tool(*given.args, **given.kwargs)
        output = await in_thread(partial(tool, *given.args, **given.kwargs))
        return await output if inspect.isawaitable(output) else output

    return run


def within(longest: float | None, run_tool: Callable[[], Any]) -> Callable[[], Any]:
    """Return the tool with a time limit. It cancels a coroutine, and leaves a thread behind."""

    async def run() -> Any:
        try:
            async with asyncio.timeout(longest) as timer:
                return await run_tool()
        except TimeoutError:
            if not timer.expired():
                raise
        raise ToolTimeout(f"The tool gave no result within {longest:g} seconds. It may have run.")

    return run


def is_our_cancel(error: BaseException) -> bool:
    """Whether the tool was cancelled from outside, and not by awaiting something that was."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
