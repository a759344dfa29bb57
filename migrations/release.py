"""Pin the revisions for a release, and cut the next one after it."""

import json
from pathlib import Path

import click
from alembic.script import ScriptDirectory

from turnlog import revisions
from turnlog.errors import SchemaError

ROOT = Path(__file__).resolve().parents[1]
HISTORY = ScriptDirectory(ROOT / "migrations", file_template="%(rev)s_%(slug)s")
PARTS = {
    ".before": "-- Table changes and data moves. The old views and triggers are gone.\n",
    ".after": "-- Data moves that need the new code.\n",
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def pin() -> None:
    """Freeze the newest revision's text and checksum. Commit the result as part of the release."""
    head = str(HISTORY.get_current_head())
    try:
        sql = revisions.revision_sql(ROOT, head)
    except SchemaError as error:
        raise click.ClickException(str(error)) from error
    revisions.sql_path(ROOT, head).write_text(sql, encoding="utf-8")
    checksums = revisions.released(ROOT) | {head: revisions.checksum(sql)}
    (ROOT / revisions.CHECKSUMS).write_text(json.dumps(checksums, indent=2, sort_keys=True) + "\n")
    for part in PARTS:
        revisions.sql_path(ROOT, head, part).unlink(missing_ok=True)
    click.echo(f"Pinned {head} in {revisions.CHECKSUMS}.")


@main.command("next")
@click.argument("message")
def cut_next(message: str) -> None:
    """Start a revision for the changes made to sql/ since the last release."""
    head = str(HISTORY.get_current_head())
    if head not in revisions.released(ROOT):
        raise click.ClickException(f"revision {head} is not released: edit it instead")
    revision = f"{int(head) + 1:04}"
    HISTORY.generate_revision(revision, message, head="head")
    for part, heading in PARTS.items():
        revisions.sql_path(ROOT, revision, part).write_text(heading)
    click.echo(f"Write table changes and data moves in {revision}.before.sql and .after.sql.")


if __name__ == "__main__":
    main()
