"""`turnlog erase`."""

import click

from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import each_task
from turnlog._tools.cli.terminal import counted, say


@click.command()
@click.argument("tasks", nargs=-1, required=True, metavar="TASK...")
@options.batch
@options.yes
def erase(tasks: tuple[str, ...], batch: int, yes: bool) -> None:
    """Delete conversations for good.

    Their ids cannot be used again. If it is interrupted, run it again without --tenant.
    """
    store = database.open_store()
    if not yes:
        click.confirm(f"Erase {counted(len(tasks), 'task')} for good?", abort=True, err=True)
    for task_id in each_task(store, tasks, "Erasing"):
        while not store.erase(task_id, max_rows=batch):
            pass
        say(f"Erased {task_id}.")
