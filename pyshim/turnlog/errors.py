"""One exception for each documented SQLSTATE."""

from typing import ClassVar


class TurnlogError(Exception):
    """Base class. Errors that a caller should simply retry (40001, 40P01) stay the driver's own."""

    sqlstates: ClassVar[tuple[str, ...]] = ()


class InvalidInput(TurnlogError, ValueError):
    """Not JSON, not a message, an unknown format or event type, or a bad argument."""

    sqlstates = ("TL001", "22P02", "22P05", "22003", "22007", "22008", "2201W", "22021", "22023")


class TooLarge(TurnlogError, ValueError):
    """Past a stated limit."""

    sqlstates = ("TL002", "54000", "54001")


class KeyConflict(TurnlogError):
    """A retry key, turn id or name was used before, for other content."""

    sqlstates = ("TL003",)


class SeqMismatch(TurnlogError):
    """The task is not at `expected_seq`."""

    sqlstates = ("TL004",)


class TurnEnded(TurnlogError):
    """The turn was completed, failed or cancelled: stop working on it."""

    sqlstates = ("TL005",)


class StaleAttempt(TurnlogError):
    """The caller does not hold the turn's lease: stop working on it."""

    sqlstates = ("TL006",)


class WrongState(TurnlogError):
    """The move is not possible from the present state."""

    sqlstates = ("TL007",)


class NotFound(TurnlogError, LookupError):
    """No such task, turn, message or snapshot."""

    sqlstates = ("TL008",)


class OtherTenant(TurnlogError):
    """The task belongs to another tenant."""

    sqlstates = ("TL009",)


class TaskErased(TurnlogError):
    """The task was erased, and its id cannot be used again."""

    sqlstates = ("TL010",)


class TaskLocked(TurnlogError):
    """Another transaction has kept the task's lock for too long. Nothing was written."""

    sqlstates = ("55P03",)


class SchemaError(TurnlogError):
    """The schema is missing, or of another revision than this package."""

    sqlstates = ("TL011", "3F000", "42P01", "42883")


class PermissionDenied(TurnlogError):
    """The database role may not do this."""

    sqlstates = ("42501",)


class Unavailable(TurnlogError, ConnectionError):
    """No connection could be had, so nothing was sent."""


_BY_SQLSTATE = {code: kind for kind in TurnlogError.__subclasses__() for code in kind.sqlstates}


def translated(error: Exception, task_id: str | None = None) -> TurnlogError | None:
    """Return turnlog's exception for a driver's, if it has one.

    Only the primary message is kept, because PostgreSQL's details may quote a payload.
    """
    cause = getattr(error, "orig", error)
    sqlstate = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    kind = _BY_SQLSTATE.get(sqlstate or "")
    if kind is None:
        return None
    message = cause.diag.message_primary if hasattr(cause, "diag") else cause.__cause__.args[0]  # type: ignore[union-attr]
    if kind is SchemaError and sqlstate != "TL011":
        message = f'the turnlog schema is missing or out of date: run "turnlog migrate" ({message})'
    elif kind is TaskLocked:
        task = "a task" if task_id is None else f'task "{task_id}"'
        message = f"{task} is locked by a transaction that is still open ({message})"
    elif sqlstate == "22P02" and message.endswith(" json"):
        message += ": a str is taken as JSON text, so pass a message as a dict"
    return kind(message)
