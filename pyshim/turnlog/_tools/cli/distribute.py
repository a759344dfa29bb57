"""`turnlog distribute`, which runs or prints sql/citus.sql."""

import sys
from typing import Any

import click
import psycopg

from turnlog._schema.bundle import ROOT
from turnlog._schema.sources import Sources
from turnlog._tools.cli import database
from turnlog._tools.cli.terminal import say


def distribute_schema(connection: psycopg.Connection[Any]) -> None:
    """`connection` is the owner's, in autocommit mode: the script is its own transaction."""
    connection.execute(Sources(ROOT).citus().encode())


@click.command()
@click.option("--sql", is_flag=True, help="Print a script for psql, and touch no database.")
def distribute(sql: bool) -> None:
    """Spread the schema over a Citus cluster, by task."""
    if sql:
        sys.stdout.buffer.write(Sources(ROOT).citus().encode())
    elif database.given_dsn() is None:
        raise click.UsageError("name the Citus coordinator with --dsn or TURNLOG_DSN")
    else:
        distribute_schema(database.connect())
        say("The schema is distributed by task_id.")
