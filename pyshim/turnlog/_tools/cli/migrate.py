"""`turnlog migrate` and `turnlog downgrade`. Alembic is slow to import, so --help does not."""

import sys
from functools import partial

import click

from turnlog._tools.cli import database
from turnlog._tools.cli.terminal import progress, say

_lock_timeout = click.option(
    "--lock-timeout",
    type=click.IntRange(1, 86_400),
    default=5,
    metavar="SECONDS",
    help="The longest wait for a lock. Default: 5.",
)


@click.command()
@click.option("--sql", is_flag=True, help="Print a script for psql, and touch no database.")
@click.option("--from", "start", metavar="REVISION", help="With --sql: the database's revision.")
@click.option("--tables", is_flag=True, help="With --sql: only the table changes, for reading.")
@_lock_timeout
def migrate(sql: bool, start: str | None, tables: bool, lock_timeout: int) -> None:
    """Install or upgrade the schema."""
    from turnlog.migrate import head, script, tables_script, upgrade

    bar = partial(progress, "Bringing tasks up to date")
    if sql:
        text = tables_script(start) if tables else script(start, lock_timeout=lock_timeout)
        sys.stdout.buffer.write(text.encode())
    elif start is not None or tables:
        raise click.UsageError(f"{'--tables' if tables else '--from'} goes with --sql")
    elif upgrade(database.dsn(migrated=False), lock_timeout=lock_timeout, progress=bar):
        say(f"Migrated to revision {head()}.")
    else:
        say(f"Already at revision {head()}.")


@click.command()
@click.argument("revision")
@click.option("--drop-conversations", is_flag=True, help="Go ahead even if conversations are lost.")
@_lock_timeout
def downgrade(revision: str, drop_conversations: bool, lock_timeout: int) -> None:
    """Remove the schema.

    REVISION is "base": an upgrade cannot be undone.
    """
    import turnlog.migrate

    dsn = database.dsn(migrated=False)
    turnlog.migrate.downgrade(
        dsn, revision, drop_conversations=drop_conversations, lock_timeout=lock_timeout
    )
    now = turnlog.migrate.current(dsn)
    say(f"Now at revision {now}." if now else "The schema is removed.")
