"""Pin the revisions for a release, and cut the next one after it."""

import json
import subprocess
from pathlib import Path

import click
from alembic.script import ScriptDirectory

from turnlog import revisions
from turnlog.errors import SchemaError

ROOT = Path(__file__).resolve().parents[1]
HISTORY = ScriptDirectory(ROOT / "migrations", file_template="%(rev)s_%(slug)s")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def pin() -> None:
    """Record every revision's checksum. Commit the result as part of the release."""
    try:
        checksums = {
            step.revision: revisions.checksum(revisions.revision_sql(ROOT, step.revision))
            for step in HISTORY.walk_revisions()
        }
    except SchemaError as error:
        raise click.ClickException(str(error)) from error
    (ROOT / revisions.CHECKSUMS).write_text(json.dumps(checksums, indent=2, sort_keys=True) + "\n")
    click.echo(f"Pinned {', '.join(sorted(checksums))} in {revisions.CHECKSUMS}.")


@main.command("next")
@click.argument("message")
def cut_next(message: str) -> None:
    """Start a revision for the changes made to sql/ since the last release."""
    head = str(HISTORY.get_current_head())
    if head not in revisions.released(ROOT):
        raise click.ClickException(f"revision {head} is not released: edit it instead")
    freeze_baseline()
    revision = f"{int(head) + 1:04}"
    HISTORY.generate_revision(revision, message, head="head")
    path = revisions.sql_path(ROOT, revision)
    path.write_text(f"-- Brings a database at revision {head} to the schema in sql/.\n")
    click.echo(f"Write the upgrade in {path.relative_to(ROOT)}. The tests compare it with sql/.")


def freeze_baseline() -> None:
    """Keep the baseline's released text, from git if sql/ has moved on."""
    path = revisions.sql_path(ROOT, revisions.BASELINE)
    if path.exists():
        return
    pinned = revisions.released(ROOT)[revisions.BASELINE]
    sql = revisions.current_sql(ROOT)
    if revisions.checksum(sql) != pinned:
        commit = git("log", "-1", "--format=%H", "--", revisions.CHECKSUMS).strip()
        sql = revisions.assemble(lambda name: git("show", f"{commit}:./sql/{name}"))
    if revisions.checksum(sql) != pinned:
        raise click.ClickException("cannot find the released sql/: check it out, then try again")
    path.write_text(sql, encoding="utf-8")


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


if __name__ == "__main__":
    main()
