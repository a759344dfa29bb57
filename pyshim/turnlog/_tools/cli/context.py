"""`turnlog context`."""

import click

from turnlog import Format
from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.cli.terminal import write_json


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
