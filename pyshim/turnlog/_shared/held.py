"""What a process holds of a task's messages, so that an adapter reads and decodes each only once.

Every read asks the database what is new, and whether what is held still stands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, Protocol, Self, TypeVar

from turnlog import AsyncStore, Records, Stored

END_OF_LOG = 999_999_999
_TASKS_HELD = 128
_IMMUTABLE = (str, int, float, bytes, datetime, timedelta, Decimal, type(None))
_new, _set = object.__new__, object.__setattr__
_original_time: ContextVar[datetime | None] = ContextVar("original_time", default=None)


@contextmanager
def original_time(when: datetime) -> Iterator[None]:
    """Within this, an adapter stores things as of `when`, and not of now. No zone means UTC."""
    token = _original_time.set(when)
    try:
        yield
    finally:
        _original_time.reset(token)


def dated(event: dict[str, Any], own_time: datetime | None = None) -> dict[str, Any]:
    """Give an event its time under `original_time`: its own, if it has one."""
    if (when := _original_time.get()) is None or "created_at" in event:
        return event
    when = own_time or when
    return event | {"created_at": when.replace(tzinfo=when.tzinfo or UTC).isoformat()}


@cache
def shared_store(dsn: str) -> AsyncStore:
    """Return the one store that the adapters use for a DSN. Its pools end with their loops."""
    return AsyncStore(dsn)


def copier(value: Any) -> Callable[[], Any]:
    """Return a function that makes deep copies of a value, far faster than `deepcopy`."""
    kind = type(value)
    if kind is dict or kind is list:
        return _container_copier(value)
    is_model = hasattr(kind, "__pydantic_fields_set__") and value.__pydantic_private__ is None
    if not is_model and not (is_dataclass(value) and hasattr(value, "__dict__")):
        return lambda: deepcopy(value)
    fields, extra = copier(value.__dict__), copier(getattr(value, "__pydantic_extra__", None))

    def copy() -> Any:
        _set(instance := _new(kind), "__dict__", fields())
        if is_model:
            _set(instance, "__pydantic_extra__", extra())
            _set(instance, "__pydantic_fields_set__", value.__pydantic_fields_set__.copy())
            _set(instance, "__pydantic_private__", None)
        return instance

    return copy


def _container_copier(value: Any) -> Callable[[], Any]:
    pairs = value.items() if type(value) is dict else enumerate(value)
    nested = [(key, copier(item)) for key, item in pairs if not isinstance(item, _IMMUTABLE)]
    shallow: Callable[[], Any] = value.copy

    def copy() -> Any:
        copied = shallow()
        for key, make in nested:
            copied[key] = make()
        return copied

    return copy if nested else shallow


def approval(event_type: str, call_ids: list[str]) -> list[dict[str, Any]]:
    """Say that the framework waits for a decision on these calls, or has had them approved."""
    return [dated({"event_type": event_type, "data": {"call_ids": call_ids}})] if call_ids else []


def stands(message: Stored) -> bool:
    """Whether a message is in the conversation: not rewound, retracted or redacted."""
    is_redacted = message.data is None and message.placeholder is None
    return not (message.rewound or message.retraction or is_redacted)


class View(Protocol):
    """What an adapter makes of a task. Readers share it, so it never changes."""

    def keys(self, after_seq: int) -> tuple[str, str]:
        """The first and the last key of the records that it needs, beyond a seq."""

    def extended(self, messages: list[Stored], records: list[Stored]) -> Self:
        """Return a view that also has these."""


V = TypeVar("V", bound=View)


@dataclass(slots=True)
class _Slot:
    held: tuple[Any, int, str | None] | None = None
    """A view, its seq and its cursor. One value, so that no thread sees half of an update."""


@lru_cache(maxsize=_TASKS_HELD)
def _slot(kind: type, tenant: str | None, task_id: str) -> _Slot:
    """Two databases may share a slot, since each takes the other's cursor for a stale one."""
    return _Slot()


async def _since(store: AsyncStore, task: str, view: View, seq: int, cursor: str | None) -> Records:
    return await store.records(task, *view.keys(seq), seqs=[(seq + 1, END_OF_LOG)], cursor=cursor)


async def read_view(store: AsyncStore, task_id: str, kind: type[V]) -> tuple[V, int]:
    """Return the task as it is now, and its last seq."""
    slot = _slot(kind, store.tenant, task_id)
    view, seq, cursor = slot.held or (kind(), 0, None)
    found = await _since(store, task_id, view, seq, cursor)
    if found.stale and seq:
        view, seq = kind(), 0
        found = await _since(store, task_id, view, seq, None)
    if found.seq != seq:
        view = view.extended(found.events, found.records)
    slot.held = (view, found.seq, found.cursor)
    return view, found.seq


def last_view(store: AsyncStore, task_id: str, kind: type[V]) -> tuple[V, int]:
    """Return the last read, unchecked. It is only for a write that gives that seq as expected."""
    view, seq, _ = _slot(kind, store.tenant, task_id).held or (kind(), 0, None)
    return view, seq


def forget(store: AsyncStore, task_id: str, kind: type[View]) -> None:
    """Drop a deleted task's text from memory."""
    _slot(kind, store.tenant, task_id).held = None
