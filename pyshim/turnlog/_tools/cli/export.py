"""`turnlog export`."""

import sys
from contextlib import nullcontext

import click

from turnlog import Store
from turnlog._tools.cli import database
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.cli.terminal import counted, note, progress, write_json
from turnlog._tools.files.conversation import as_line
from turnlog._tools.files.exporting import stored_conversation, tenant_tasks


@click.command()
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
def export(tasks: tuple[str, ...]) -> None:
    """Print conversations as JSON Lines, for import.

    Without TASK, all of the tenant's. Retracted, rewound and redacted messages are left out.
    Gated and model-only ones are written in full, with the meta that hides them again.
    """
    connection, tenant = database.snapshot(), database.tenant()
    store = Store(connection, tenant)
    store.events("", max_rows=0)  # Names the cause if the schema is of another revision.
    for task_id in tasks:
        require_own(store, task_id)
    written = 0
    bar = progress("Exporting", len(tasks) or None)
    with nullcontext() if sys.stdout.isatty() else bar as show:
        for task_id in tasks or tenant_tasks(connection, tenant):
            conversation = stored_conversation(connection, task_id, tenant)
            if conversation.entries:
                write_json(as_line(conversation))
                written += 1
            if show:
                show(written, counted(written, "conversation"))
    sys.stdout.flush()
    note(f"Exported {counted(written, 'conversation')}.")
