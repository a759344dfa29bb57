"""`turnlog redact`."""

import click

from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import require_task
from turnlog._tools.cli.terminal import counted, say


@click.command()
@click.argument("task")
@click.argument("seqs", nargs=-1, required=True, type=options.POSITIVE, metavar="SEQ...")
@options.yes
def redact(task: str, seqs: tuple[int, ...], yes: bool) -> None:
    """Hide events and remove their text for good.

    "turnlog show" gives the seq of each message that the user sees.
    """
    store = database.open_store()
    require_task(store, task)
    if not yes:
        click.confirm(f"Redact {counted(len(seqs), 'event')} for good?", abort=True, err=True)
    for seq in seqs:
        say(f"Redacted seq {seq}: {counted(store.redact(task, seq), 'event')} scrubbed.")
