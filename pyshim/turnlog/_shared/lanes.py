"""Writes to one task through one pool go one at a time, and wait without a connection.

The database would queue them on the task's lock anyway, but each would hold a connection there.
Whoever may hold a task's lock already must not enter a lane, whose head may be waiting for it.
"""

import asyncio
import os
import weakref
from collections.abc import Callable
from typing import Any

from turnlog.errors import TaskLocked, TurnlogError, Unavailable, translated

CONNECTING = "\0connecting"
"""The lane of those who test whether the server answers. No task's id can hold a NUL."""


class _Lane:
    __slots__ = ("__weakref__", "lock", "refusal")

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.refusal: tuple[type[TurnlogError], str] | None = None


_lanes: weakref.WeakValueDictionary[tuple[int, object, str], _Lane] = weakref.WeakValueDictionary()


class InLane:
    """Waits for the earlier writes, on the given kind of lock. With no task, it waits for none.

    When one of them gives up on the lock or on the pool, so do all that were waiting behind it.
    """

    __slots__ = ("_lane", "_task_id")

    def __init__(
        self, pool: object, task_id: str | None, lock: Callable[[], Any] = asyncio.Lock
    ) -> None:
        self._task_id, self._lane = task_id, None
        if task_id is not None:
            self._lane = _lanes.setdefault((os.getpid(), pool, task_id), _Lane(lock()))

    async def __aenter__(self) -> None:
        if lane := self._lane:
            old_refusal = lane.refusal
            if (waiting := lane.lock.acquire()) is not True:  # a thread's lock has blocked instead
                await waiting
            if lane.refusal is not None and lane.refusal is not old_refusal:
                kind, message = lane.refusal
                lane.lock.release()
                raise kind(message)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lane is None:
            return
        try:
            if isinstance(error, Exception):
                error = translated(error, self._task_id) or error
                if isinstance(error, TaskLocked | Unavailable):
                    self._lane.refusal = (type(error), str(error))
        finally:
            self._lane.lock.release()
