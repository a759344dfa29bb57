"""Writes to one task through one pool go one at a time, and wait without a connection.

The database would queue them on the task's lock anyway, but each would hold a connection there.
Whoever may hold a task's lock already must not enter a lane, whose head may be waiting for it.
"""

import asyncio
import os
import threading
import weakref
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
    """Waits for the earlier writes, under `with` or `async with`. With no task, it waits for none.

    When one of them gives up on the lock or on the pool, so do all that were waiting behind it.
    """

    __slots__ = ("_lane", "_old_refusal", "_pool", "_task_id")

    def __init__(self, pool: object, task_id: str | None) -> None:
        self._pool, self._task_id = pool, task_id
        self._lane: _Lane | None = None

    def _join(self, task_id: str, lock: Any) -> _Lane:
        lane = self._lane = _lanes.setdefault((os.getpid(), self._pool, task_id), _Lane(lock))
        self._old_refusal = lane.refusal
        return lane

    def _share_refusal(self, lane: _Lane) -> None:
        if lane.refusal is not None and lane.refusal is not self._old_refusal:
            kind, message = lane.refusal
            lane.lock.release()
            raise kind(message)

    def __enter__(self) -> None:
        if self._task_id is not None:
            lane = self._join(self._task_id, threading.Lock())
            lane.lock.acquire()
            self._share_refusal(lane)

    async def __aenter__(self) -> None:
        if self._task_id is not None:
            lane = self._join(self._task_id, asyncio.Lock())
            await lane.lock.acquire()
            self._share_refusal(lane)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._lane is None:
            return
        try:
            if isinstance(error, Exception):
                error = translated(error, self._task_id) or error
                if isinstance(error, TaskLocked | Unavailable):
                    self._lane.refusal = (type(error), str(error))
        finally:
            self._lane.lock.release()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)
