"""The contexts of a worker's recent tasks, so that a task's next turn reads only what is new."""

import copy
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec
from cachetools import LRUCache

from turnlog import Context, Format, Next
from turnlog.worker.lease import Lease
from turnlog.worker.outages import patiently


class HeldContexts:
    """Nothing here can be stale: the database decides at each read how much of it still stands."""

    def __init__(self, size: int) -> None:
        self._held: LRUCache[tuple[str, str, Format], Context] = LRUCache(size)

    async def read(self, lease: Lease, format: Format, **window: Any) -> Context:
        """Return a context that the caller may change."""
        key = _key(lease, format)
        held = self._held.pop(key, None)
        context = await patiently(lease.store.context, key[1], format, held=held, **window)
        self._held[key] = context
        return _own_copy(context)

    async def proceed(self, lease: Lease, format: Format, **arguments: Any) -> Next:
        """Return what comes next, with any context as one that the caller may change."""
        key = _key(lease, format)
        next = await lease.proceed(format, held=self._held.get(key), **arguments)
        if next.context is None:
            return next
        self._held[key] = next.context
        return replace(next, context=_own_copy(next.context)) if next.action == "reply" else next


def _key(lease: Lease, format: Format) -> tuple[str, str, Format]:
    return lease.claim.tenant, lease.claim.task_id, format


def _own_copy(context: Context) -> Context:
    """Or an edit for one request, such as a cache mark, would be in every later one."""
    own = copy.copy(context)
    own.update(msgspec.to_builtins(dict(context), builtin_types=[Decimal]))
    return own
