"""How a web service answers a request that turnlog has refused."""

import turnlog

_STATUSES: dict[type[turnlog.TurnlogError], int] = {
    turnlog.NotFound: 404,
    turnlog.OtherTenant: 404,
    turnlog.KeyConflict: 409,
    turnlog.SeqMismatch: 409,
    turnlog.StaleAttempt: 409,
    turnlog.TurnEnded: 409,
    turnlog.WrongState: 409,
    turnlog.TaskErased: 410,
    turnlog.TooLarge: 413,
    turnlog.InvalidInput: 422,
    turnlog.TaskLocked: 503,
    turnlog.Unavailable: 503,
}


def http_status(error: turnlog.TurnlogError) -> int:
    """Return 4xx if the request is at fault, 503 if a retry may succeed, and else 500."""
    return _STATUSES.get(type(error), 500)
