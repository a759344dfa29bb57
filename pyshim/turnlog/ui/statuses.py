"""How a web service answers a request that turnlog has refused, or one for a file."""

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
_WORDS = {
    404: "That is not in this conversation.",
    409: "The conversation has moved on, so that is no longer possible.",
    410: "This conversation has been deleted.",
    500: "Something went wrong on our side.",
    503: "The service is unavailable for the moment.",
}

FILE_HEADERS = {
    "content-disposition": "attachment",
    "content-security-policy": "sandbox; default-src 'none'",
    "x-content-type-options": "nosniff",
}
"""For serving a user's file: an `<img>` shows it, and nothing in it runs as the site."""


def http_status(error: turnlog.TurnlogError) -> int:
    """Return 4xx if the request is at fault, 503 if a retry may succeed, and else 500."""
    return _STATUSES.get(type(error), 500)


def http_error(error: turnlog.TurnlogError) -> tuple[str, int]:
    """Return words for the user, and the status. Only bad input is told turnlog's own message."""
    status = http_status(error)
    return _WORDS.get(status, f"That cannot be sent: {error}."), status
