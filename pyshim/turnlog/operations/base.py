"""What every group of methods is built on."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from turnlog.codec import decoder
from turnlog.models import (
    Event,
    Receipt,
)
from turnlog.statement import Statement, write

if TYPE_CHECKING:
    from turnlog.store import AsyncStore, Store

P = ParamSpec("P")
T = TypeVar("T")

Duration = timedelta | float
"""A `timedelta`, or seconds."""

if TYPE_CHECKING:

    class operation(Generic[P, T]):
        """To a type checker: gives the result on a `Store`, a coroutine on an `AsyncStore`."""

        def __init__(self, build: Callable[Concatenate[Any, P], Statement[T]]) -> None: ...
        @overload
        def __get__(self, store: Store, owner: Any) -> Callable[P, T]: ...
        @overload
        def __get__(self, store: AsyncStore, owner: Any) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, store: Any, owner: Any) -> Any: ...

else:

    def operation(build):
        """Turn a method that builds a statement into one that runs it."""

        @wraps(build)
        def method(self, *args, **kwargs):
            return self._run(build(self, *args, **kwargs))

        return method


def read_events(rows: list[bytes]) -> list[Event]:
    return list(map(decoder(Event), rows))


class Base:
    tenant: str | None

    def _write(self, function: str, **arguments: Any) -> Statement[Receipt]:
        arguments["tenant"] = self.tenant
        return write(Receipt, function, arguments)
