"""`turnlog inspect`."""

import click

from turnlog import Store
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import Failure
from turnlog._tools.cli.terminal import note, say


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1. Default: any free one.",
)
def inspect(port: int) -> None:
    """Serve a read-only page of conversations, the queue and usage."""
    try:
        from turnlog._tools.inspector import Inspector
    except ModuleNotFoundError as error:
        raise Failure(f"{error}: install turnlog with its extra, turnlog[inspect]") from None
    with database.snapshot() as connection:
        # Fails here, and not on each page, if the schema or the role is wrong.
        Store(connection, database.tenant()).queue(max_rows=1)
    with Inspector(database.dsn(), database.tenant(), port) as inspector:
        say(inspector.url)
        note("Open that address, which holds the token. Ctrl-C stops the inspector.")
        inspector.serve()
