"""How a command ends when it cannot do its job: one line, and an exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
import psycopg

from turnlog import TurnlogError
from turnlog._tools.cli.terminal import one_line
from turnlog.errors import translated

FOUND_PROBLEMS = 1
"""The command ran to its end, and met differences or bad lines."""

# What a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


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
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise click.exceptions.Exit(_PIPE_CLOSED) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(_INTERRUPTED) from None
    except click.Abort:
        raise Failure("not confirmed, so nothing was changed; --yes skips the question") from None
    except (TurnlogError, OSError) as error:
        raise Failure(str(error)) from None
    except psycopg.Error as error:
        # PostgreSQL's details may quote a payload.
        raise Failure(str(translated(error) or error.diag.message_primary or error)) from None
