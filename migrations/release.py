"""Pin the revisions for a release, and cut the next one after it."""

import json
import shutil
from pathlib import Path

import click
import psycopg
from alembic.script import ScriptDirectory

from turnlog._schema.sources import CHECKSUMS, VERSIONS, Sources, checksum
from turnlog.errors import SchemaError
from turnlog.local import LocalServer

ROOT = Path(__file__).resolve().parents[1]
SOURCES = Sources(ROOT)
HISTORY = ScriptDirectory(ROOT / "migrations", file_template="%(rev)s_%(slug)s")
EMPTY_SCHEMA = """
CREATE SCHEMA turnlog;
CREATE TABLE turnlog.alembic_version (version_num varchar(32) PRIMARY KEY)"""
PUBLIC_VIEWS = """
SELECT 'public view ' || oid::regclass FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace
  AND relkind = 'v' AND has_table_privilege('turnlog_admin', oid, 'SELECT')"""


def objects_made_by(sql: str) -> str:
    """What the catalog of a new database then lists, a line for each."""
    query = f"SELECT object FROM ({SOURCES.steps('objects')}) AS o UNION {PUBLIC_VIEWS}"
    with LocalServer.temporary() as server, psycopg.connect(server.dsn()) as db:
        db.execute(f"SET search_path = pg_catalog; {EMPTY_SCHEMA}; {sql}")
        return "".join(sorted(f"{line}\n" for (line,) in db.execute(query)))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def pin() -> None:
    """Freeze the newest revision, and list its objects. Commit the result with the release."""
    head = str(HISTORY.get_current_head())
    try:
        SOURCES.check_sealed(head)
    except SchemaError as error:
        raise click.ClickException(str(error)) from error
    if head not in SOURCES.released():
        sql = SOURCES.seal() + SOURCES.revision(head)
        (ROOT / VERSIONS / f"{head}.objects").write_text(objects_made_by(SOURCES.install()))
        (ROOT / VERSIONS / f"{head}.sql").write_text(sql, encoding="utf-8")
        checksums = SOURCES.released() | {head: checksum(sql)}
        (ROOT / CHECKSUMS).write_text(json.dumps(checksums, indent=2, sort_keys=True) + "\n")
        shutil.rmtree(ROOT / VERSIONS / head, ignore_errors=True)
    click.echo(f"Pinned {head} in {CHECKSUMS}.")


@main.command("next")
@click.argument("message")
def cut_next(message: str) -> None:
    """Start a revision for the changes made to sql/ since the last release."""
    head = str(HISTORY.get_current_head())
    if head not in SOURCES.released():
        raise click.ClickException(f"revision {head} is not released: edit it instead")
    revision = f"{int(head) + 1:04}"
    HISTORY.generate_revision(revision, message, head="head")
    (ROOT / VERSIONS / revision).mkdir()
    click.echo(f"Write its table changes in {VERSIONS}/{revision}/, as .sql files.")


if __name__ == "__main__":
    main()
