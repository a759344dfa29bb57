"""Which database and tenant a command works on.

Every command and subcommand is given --dsn and --tenant, and asks here for their values.
"""

import os
from typing import Any

import click
import psycopg

from turnlog import InvalidInput, Store, Unavailable
from turnlog._shared.dsn import checked_dsn
from turnlog._tools.cli.terminal import note

_DSN, _TENANT = "turnlog.dsn", "turnlog.tenant"


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"turnlog.{option.name}"] = value


def accept_database_options(command: click.Command) -> click.Command:
    """Let a command, and those under it, take --dsn and --tenant."""
    for flag, text in (
        ("--dsn", "A libpq URL or key=value string. Default: TURNLOG_DSN."),
        ("--tenant", "Read and write this tenant's conversations."),
    ):
        command.params.append(
            click.Option([flag], help=text, expose_value=False, callback=_remember)
        )
    for child in getattr(command, "commands", {}).values():
        accept_database_options(child)
    return command


def _chosen() -> dict[str, Any]:
    return click.get_current_context().meta


def tenant() -> str | None:
    """The value of --tenant."""
    return _chosen().get(_TENANT)


def given_dsn() -> str | None:
    """The DSN that the user named, if any."""
    given: str | None = _chosen().get(_DSN, os.environ.get("TURNLOG_DSN") or None)
    return None if given is None else _checked(given, "DSN")


def _checked(given: str, name: str) -> str:
    # libpq would take an empty one, usually an unset shell variable, as its default server.
    if not given.strip():
        raise InvalidInput(f"the {name} is empty")
    return checked_dsn(given, name)


def dsn(*, migrated: bool = True) -> str:
    """The DSN that the user named, else the private server's, started and migrated first."""
    if (given := given_dsn()) is not None:
        return given
    from turnlog._tools.cli.private import prepared_dsn
    from turnlog.local import private_server

    note(f"No --dsn or TURNLOG_DSN: using the private server in {private_server().directory}")
    private = prepared_dsn(migrated=migrated)
    _chosen()[_DSN] = private
    return private


def connect(source: str | None = None) -> psycopg.Connection[Any]:
    """An autocommit connection to the chosen database or a source, closed with the command."""
    try:
        connection = psycopg.connect(
            dsn() if source is None else _checked(source, "source DSN"),
            autocommit=True,
            client_encoding="UTF8",
            prepare_threshold=None,
            fallback_application_name="turnlog",
        )
    except psycopg.Error as error:
        raise Unavailable(f"cannot connect to PostgreSQL: {error}") from None
    click.get_current_context().call_on_close(connection.close)
    return connection


def snapshot() -> psycopg.Connection[Any]:
    """A connection on which every read sees the database as of one moment."""
    connection = connect()
    connection.autocommit = False
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.read_only = True
    return connection


def open_store() -> Store:
    """A store for the chosen database and tenant, on which each call commits."""
    return Store(connect(), tenant())
