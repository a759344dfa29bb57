"""`turnlog context`."""

from typing import Any

import click

from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.cli.terminal import write_json


@click.command()
@click.argument("task")
@options.context_format
@options.last_turns
@options.max_bytes
@options.step
@click.option("--max-tokens", type=options.POSITIVE, metavar="N", help="Fit a budget of N tokens.")
def context(task: str, **chosen: Any) -> None:
    """Print what the model gets, as JSON."""
    store = database.open_store()
    require_own(store, task)
    write_json(store.context_json(task, **chosen))
