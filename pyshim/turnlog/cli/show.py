"""`turnlog show`."""

import click

from turnlog import Format, Message, Store
from turnlog.cli import database, options
from turnlog.cli.tasks import require_own
from turnlog.cli.views import print_views


def _within(messages: list[Message], last_turns: int) -> list[Message]:
    kept = {"~0", *list(dict.fromkeys(message.turn_id for message in messages))[-last_turns:]}
    return [message for message in messages if message.turn_id in kept]


@click.command()
@click.argument("task")
@options.context_format
@options.last_turns
@click.option("--full", is_flag=True, help="Do not clip long instructions and tool payloads.")
def show(task: str, format: Format | None, last_turns: int | None, full: bool) -> None:
    """Put what the user sees beside what the model gets."""
    connection = database.snapshot()
    store = Store(connection, database.tenant())
    require_own(store, task)
    messages, context = store.messages(task), store.context(task, format, last_turns)
    connection.rollback()  # A pager may keep the command waiting for hours.
    print_views(_within(messages, last_turns) if last_turns else messages, context, full=full)
