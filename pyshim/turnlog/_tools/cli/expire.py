"""`turnlog expire`."""

from datetime import timedelta

import click

from turnlog._tools.cli import database, options
from turnlog._tools.cli.terminal import counted, progress, say

_CONVERSATIONS_A_TRANSACTION = 100


@click.command()
@click.option(
    "--idle-for",
    "days",
    type=click.IntRange(1, 100_000),
    required=True,
    metavar="DAYS",
    help="How long nothing must have been said.",
)
@options.yes
def expire(days: int, yes: bool) -> None:
    """Delete the conversations that have been idle.

    Their token counts stay, and their ids can start again.
    """
    store = database.open_store()
    if not yes:
        whose = "every tenant" if store.tenant is None else f"tenant {store.tenant}"
        question = f"Delete for good all conversations of {whose} idle for {counted(days, 'day')}?"
        click.confirm(question, abort=True, err=True)
    total = 0
    with progress("Expiring", None) as show:
        while expired := store.expire(timedelta(days=days), max_rows=_CONVERSATIONS_A_TRANSACTION):
            total += expired
            show(total, counted(total, "conversation"))
    say(f"Expired {counted(total, 'conversation')}.")
