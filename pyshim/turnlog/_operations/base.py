"""What every group of methods is built on."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from datetime import timedelta
from enum import Enum
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from turnlog._operations.statement import Statement, write
from turnlog._shared.codec import decoder
from turnlog.errors import InvalidInput
from turnlog.models import (
    Event,
    Receipt,
)

if TYPE_CHECKING:
    from turnlog.store import AsyncStore, Store

P = ParamSpec("P")
T = TypeVar("T")

Duration = timedelta | float
"""A `timedelta`, or seconds."""


class All(Enum):
    """The default of an argument that narrows a call to one owner or one task."""

    ALL = "all"

    def __repr__(self) -> str:
        return "turnlog.ALL"


ALL = All.ALL


def narrowed(name: str, value: str | All) -> str | None:
    """SQL takes NULL for all, so a None that was meant as someone's id must not reach it."""
    if value is None:
        raise InvalidInput(f"{name} is None: to mean all, leave it out or pass turnlog.ALL")
    return None if value is ALL else value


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
