"""One call of one SQL function, in a form that any driver can send."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any, Generic, TypeVar, cast

from turnlog._operations.limits import within_limits
from turnlog._schema.bundle import REVISION
from turnlog._shared.codec import decoder, encode
from turnlog.errors import InvalidInput

T = TypeVar("T")

_SQL_TYPES = {
    name: sql_type
    for sql_type, names in {
        "json": "limits messages message tools response details data meta events seqs",
        "int": "attempt expected_seq seq last_turns max_bytes step first last max_rows"
        " max_attempts through_seq at_seq max_tokens seen_by max_keys max_steps max_tries",
        "real": "bytes_per_token",
        "bigint": "after before after_seq",
        "interval": "lease traces_older_than idle_for delay timeout",
        "timestamptz": "created_at before_at at",
        "text[]": "calls",
        "boolean": "approved is_error any_tenant queued reasoning payloads wait done",
    }.items()
    for name in names.split()
}


# These have no default to keep, so None is sent as NULL, for the database to judge.
_ALWAYS_SENT = frozenset(["task_id", "new_task_id", "event_type", "worker", "seq", "name"])


@dataclass(frozen=True, slots=True)
class Json:
    """A value to send as JSON, whatever the argument's name. Here a `str` is a JSON string."""

    value: Any


def _as_text(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if type(value) is Json:
        return within_limits(encode([value.value], name)[1:-1], name)
    sql_type = _SQL_TYPES.get(name)
    if sql_type == "json":
        return within_limits(encode(value, name), name)
    if type(value) is not str:
        value = _spelled(value, sql_type)
    text: str = value
    if not text.isprintable() and ("\0" in text or text.encode(errors="replace").decode() != text):
        raise InvalidInput(f"{name} holds a NUL or half a surrogate pair")
    return text


def _spelled(value: Any, sql_type: str | None) -> str:
    if sql_type == "text[]":  # an array's elements are quoted as JSON's strings are
        return "{" + encode([str(element) for element in value], "a list")[1:-1] + "}"
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and sql_type == "interval":
        return f"{value:f}"
    return value.astimezone().isoformat() if isinstance(value, datetime) else str(value)


@cache
def _sql(template: str, names: tuple[str, ...], marker: str, check_revision: bool) -> str:
    # Every value travels as text. Under SQLAlchemy, asyncpg must be told so.
    parameter = "${}" if marker == "$" else f"CAST({marker}{{}} AS text)"
    arguments = ", ".join(
        (name and f"{name} => ")
        + f"CAST({parameter.format(number)} AS {sql_type or _SQL_TYPES.get(name, 'text')})"
        for number, (name, _, sql_type) in enumerate((name.partition(":") for name in names), 1)
    )
    return template.format(arguments) + (
        f" WHERE turnlog.require_revision('{REVISION}')" if check_revision else ""
    )


@dataclass(slots=True)
class Statement(Generic[T]):
    """A query whose rows are one text each, its arguments, and how to read those rows."""

    template: str
    arguments: dict[str, Any]
    read: Callable[[list[bytes]], T]
    locks: str | None = None
    """The task whose lock it may have to wait for."""
    in_claim: bool = False
    """Its caller holds the turn, though it gives no `attempt`."""

    def bind(self, marker: str, check_revision: bool) -> tuple[str, list[str | None]]:
        """Return the SQL and its values. An argument that is None keeps its default.

        One with an empty name is passed by position.
        """
        names, values = [], []
        for name, value in self.arguments.items():
            if value is not None or name in _ALWAYS_SENT:
                names.append(f"{name}:json" if type(value) is Json else name)
                values.append(_as_text(name, value))
        return _sql(self.template, tuple(names), marker, check_revision), values


def query(
    function: str,
    arguments: dict[str, Any],
    read: Callable[[list[bytes]], T],
    locks: str | None = None,
) -> Statement[T]:
    """Call a function and read its rows, each as JSON."""
    return Statement(_every_row(function), arguments, read, locks)


@cache
def _every_row(function: str) -> str:
    return f"SELECT CAST(to_json(r) AS text) FROM turnlog.{function}({{}}) AS r"


@cache
def _one_row(kind: Any, function: str) -> tuple[str, Callable[[list[bytes]], Any]]:
    decode = decoder(kind)
    return f"SELECT CAST(to_json(turnlog.{function}({{}})) AS text)", lambda rows: decode(rows[0])


def one(kind: type[T], function: str, **arguments: Any) -> Statement[T]:
    """Call a function that returns one row, and waits for no task's lock."""
    template, read = _one_row(cast(Any, kind), function)
    return Statement(template, arguments, read)


def write(kind: type[T], function: str, arguments: dict[str, Any]) -> Statement[T]:
    """Call a function that locks the task it writes to, and returns one row."""
    template, read = _one_row(cast(Any, kind), function)
    task_id = arguments["task_id"]
    return Statement(template, arguments, read, None if task_id is None else str(task_id))


def many(kind: type[T], function: str, **arguments: Any) -> Statement[list[T]]:
    """Call a function that returns a set."""
    return query(function, arguments, lambda rows: list(map(decoder(kind), rows)))
