"""How a command ends when it cannot do its job: one line, and an exit code."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
import psycopg

from turnlog import TurnlogError
from turnlog.cli.terminal import one_line

FOUND_PROBLEMS = 1
"""The command ran to its end, and met differences or bad lines."""


class Failure(click.ClickException):
    """The command could not do its job. Usage errors have the same exit code."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn the errors that a user can cause or cure into a `Failure`."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends in silence on this one
    except (TurnlogError, OSError) as error:
        raise Failure(str(error)) from None
    except psycopg.Error as error:
        # PostgreSQL's details may quote a payload.
        raise Failure(error.diag.message_primary or str(error)) from None
