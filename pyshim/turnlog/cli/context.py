"""`turnlog context`."""

import click

from turnlog import Format
from turnlog.cli import database, options
from turnlog.cli.tasks import require_own
from turnlog.cli.terminal import write_json


@click.command()
@click.argument("task")
@options.context_format
@options.last_turns
@options.max_bytes
@options.step
def context(
    task: str,
    format: Format | None,
    last_turns: int | None,
    max_bytes: int | None,
    step: int | None,
) -> None:
    """Print what the model gets, as JSON."""
    store = database.open_store()
    require_own(store, task)
    write_json(store.context_json(task, format, last_turns, max_bytes=max_bytes, step=step))
