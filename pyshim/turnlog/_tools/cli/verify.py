"""`turnlog verify`."""

from collections.abc import Sequence

import click

from turnlog import Store
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import FOUND_PROBLEMS
from turnlog._tools.cli.tasks import each_task
from turnlog._tools.cli.terminal import counted, say


def verify_tasks(store: Store, tasks: Sequence[str]) -> None:
    """Print each difference and a summary, and end the command with 1 if there was any."""
    checked = unsound = 0
    for task_id in each_task(store, tasks, "Verifying"):
        differences = store.verify(task_id)
        for found in differences:
            columns = f" in {', '.join(found.columns)}" if found.columns else ""
            say(f"{task_id}: {found.projection} {found.key}: {found.problem}{columns}")
        checked += 1
        unsound += bool(differences)
    if unsound:
        say(f'Verified {counted(checked, "task")}: {unsound:,} unsound. Run "turnlog rebuild".')
        raise click.exceptions.Exit(FOUND_PROBLEMS)
    say(f"Verified {counted(checked, 'task')}: no differences.")


@click.command()
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
def verify(tasks: tuple[str, ...]) -> None:
    """Compare the projections with a replay of the log.

    Without TASK, every task. It only reads, so it runs on a standby. Exits with 0 if all is
    sound, 1 if anything differs, and 2 if it could not check.
    """
    verify_tasks(database.open_store(), tasks)
