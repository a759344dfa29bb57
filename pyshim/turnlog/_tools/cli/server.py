"""`turnlog server`."""

import click

from turnlog._tools.cli.terminal import say


@click.group()
def server() -> None:
    """Use or stop the private server.

    These commands never touch the server that --dsn or TURNLOG_DSN names.
    """


@server.command()
def dsn() -> None:
    """Start and migrate it, and print its DSN."""
    from turnlog._tools.cli.private import prepared_dsn

    say(prepared_dsn(migrated=True))


@server.command()
def stop() -> None:
    """Stop it. Its data is kept."""
    from turnlog.local import private_server

    private = private_server()
    was_running = private.pid is not None
    private.stop()
    state = "has stopped" if was_running else "is not running"
    say(f"The private server in {private.directory} {state}.")
