"""A DSN may hold a password, so no error quotes it."""

import psycopg
from psycopg.conninfo import conninfo_to_dict

from turnlog.errors import InvalidInput


def checked_dsn(dsn: str, name: str = "DSN") -> str:
    """Refuse a malformed DSN without libpq's own message, which quotes it, password and all."""
    try:
        conninfo_to_dict(dsn)
    except (psycopg.ProgrammingError, UnicodeError):
        raise InvalidInput(
            f"the {name} is neither a URL (postgresql://user@host/database) nor key=value pairs"
        ) from None
    return dsn
