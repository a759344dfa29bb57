"""The contexts of a worker's recent tasks, so that a task's next turn reads only what is new."""

import copy
from decimal import Decimal
from typing import Any

import msgspec
from cachetools import LRUCache

from turnlog import AsyncStore, Context, Format
from turnlog.worker.outages import patiently


class HeldContexts:
    """Nothing here can be stale: the database decides at each read how much of it still stands."""

    def __init__(self, size: int) -> None:
        self._held: LRUCache[tuple[str | None, str, Format], Context] = LRUCache(size)

    async def read(self, store: AsyncStore, task_id: str, format: Format, **window: Any) -> Context:
        """Return a context that the caller may change."""
        key = store.tenant, task_id, format
        held = self._held.pop(key, None)
        self._held[key] = await patiently(store.context, task_id, format, held=held, **window)
        return _own_copy(self._held[key])


def _own_copy(context: Context) -> Context:
    """Or an edit for one request, such as a cache mark, would be in every later one."""
    own = copy.copy(context)
    own.update(msgspec.to_builtins(dict(context), builtin_types=[Decimal]))
    return own
