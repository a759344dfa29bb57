"""`turnlog rebuild`."""

import click

from turnlog._tools.cli import database
from turnlog._tools.cli.tasks import each_task
from turnlog._tools.cli.terminal import counted, say


@click.command()
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
def rebuild(tasks: tuple[str, ...]) -> None:
    """Replace projections with a replay of the log.

    Without TASK, those of every task that verify finds unsound.
    """
    store = database.open_store()
    rebuilt = 0
    for task_id in each_task(store, tasks, "Rebuilding"):
        if tasks or store.verify(task_id):
            say(f"{task_id}: {counted(store.rebuild(task_id), 'transcript row')}")
            rebuilt += 1
    say(f"Rebuilt {counted(rebuilt, 'task')}.")
