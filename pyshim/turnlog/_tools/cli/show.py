"""`turnlog show`."""

from typing import Any

import click

from turnlog import Store
from turnlog._tools.cli import database, options
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.cli.views import print_facts, print_views
from turnlog._tools.comparison import WHOLE, View, compare, hidden_version


@click.command()
@click.argument("task")
@options.context_format
@options.last_turns
@options.max_bytes
@options.step
@click.option("--max-tokens", type=options.POSITIVE, metavar="N", help="Fit a budget of N tokens.")
@click.option(
    "--at", "at_seq", type=options.POSITIVE, metavar="SEQ", help="The context as it was at SEQ."
)
@click.option(
    "--seen-by",
    type=options.POSITIVE,
    metavar="SEQ",
    help="The request that the reply at SEQ was made from.",
)
@click.option("--full", is_flag=True, help="Clip nothing, and list what is before a window.")
def show(task: str, full: bool, **chosen: Any) -> None:
    """Put what the user sees beside what the model gets, and explain each difference."""
    view = View(**chosen)
    if view.seen_by and view != View(seen_by=view.seen_by):
        raise click.UsageError("--seen-by has the reply's own format, window and point in time")
    store = Store(connection := database.snapshot(), database.tenant())
    require_own(store, task)
    facts = store.explain_reply(task, view.seen_by) if view.seen_by else None
    rows = compare(store, task, view, hidden_version(connection, task, view, store.tenant))
    connection.rollback()  # A pager may keep the command waiting for hours.
    if facts:
        print_facts(facts)
    print_views(rows, full=full)
    replies = [row.seq for row in rows if row.is_reply]
    if view.is_whole and replies:
        print(f"{WHOLE}\n--seen-by {replies[-1]} shows the request behind the last one.")
