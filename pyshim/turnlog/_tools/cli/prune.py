"""`turnlog prune`."""

from datetime import timedelta

import click

from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import each_task
from turnlog._tools.cli.terminal import counted, say


@click.command()
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
@click.option(
    "--traces-older-than",
    "days",
    type=click.IntRange(0, 100_000),
    metavar="DAYS",
    help="Also reclaim trace.* events older than this.",
)
@options.batch
def prune(tasks: tuple[str, ...], days: int | None, batch: int) -> None:
    """Reclaim the deltas of completed replies.

    Without TASK, in every task. Neither view changes.
    """
    store = database.open_store()
    age = None if days is None else timedelta(days=days)
    total = 0
    for task_id in each_task(store, tasks, "Pruning"):
        pruned = batch
        while pruned == batch:
            pruned = store.prune(task_id, traces_older_than=age, max_rows=batch)
            total += pruned
    say(f"Pruned {counted(total, 'event')}.")
