"""Keeps each connection in the process that opened it.

Two processes on one socket read each other's answers, and either can end the other's session.
"""

import os
import weakref
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

import psycopg

from turnlog.errors import InvalidInput

ours: weakref.WeakSet[psycopg.BaseConnection[Any]] = weakref.WeakSet()
"""The connections that turnlog opened itself in this process."""

inherited: list[object] = []
"""What a child must not let be collected, because its clean-up is the parent's to do."""

_owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def refuse_inherited(key: Any, owners: MutableMapping[Any, int] = _owners) -> None:
    """Bind a caller's open connection or pool to the process in which it is first seen."""
    process = os.getpid()
    if owners.setdefault(key, process) != process:
        raise InvalidInput(
            "this connection, pool or transaction was opened before a fork, and belongs to the"
            " parent process: open one after the fork, or give the store a DSN"
        )


def _unplug_from_parent() -> None:
    # The descriptor stays taken, so whatever still closes it cannot close another file.
    for connection in ours:
        with suppress(psycopg.OperationalError), open(os.devnull) as nowhere:
            os.dup2(nowhere.fileno(), connection.fileno(), inheritable=False)
    ours.clear()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_unplug_from_parent)
