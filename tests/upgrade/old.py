"""Databases of the released revisions, as record_NNNN.py left them, and the releases' files."""

import io
import json
import subprocess
import tarfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psycopg

from tests.support.cluster import CITUS_DSN, OWNER
from tests.support.needs import CHECKOUT, require
from turnlog import migrate
from turnlog._schema.sources import Sources, statements

COMMITS = {"0001": "669a3ff", "0002": "959f82e"}
VERSION_TABLE = """
CREATE SCHEMA turnlog;
CREATE TABLE turnlog.alembic_version (
    version_num varchar(32) CONSTRAINT alembic_version_pkc PRIMARY KEY);
INSERT INTO turnlog.alembic_version VALUES ('0001');
SET LOCAL lock_timeout = '60s';
SET LOCAL search_path = pg_catalog, pg_temp;"""


@cache
def notes(revision, kind):
    lines = Path(__file__).with_name(revision).joinpath("recorded.jsonl").read_text().splitlines()
    found = [note for note in map(json.loads, lines) if note["kind"] == kind]
    assert found
    return found


def released_files(revision, *paths):
    """An archive of the commit that released the revision."""
    command = ["git", "archive", COMMITS[revision], *paths]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    require(done.returncode == 0, f"the git history with commit {COMMITS[revision]} is absent")
    return tarfile.open(fileobj=io.BytesIO(done.stdout))


def connect(dsn):
    return psycopg.connect(dsn, autocommit=True, options="-c TimeZone=UTC")


def install(db, revision):
    """An empty schema, as that release made it."""
    sources = Sources(CHECKOUT)
    texts = [sources.revision(each) for each in COMMITS if each <= revision]
    with db.transaction():
        if CITUS_DSN:
            db.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
        for statement in statements("\n".join([VERSION_TABLE, *texts])):
            db.execute(statement)
        db.execute("UPDATE turnlog.alembic_version SET version_num = %s", [revision])


def fill(dsn, revision):
    with connect(dsn) as db:
        install(db, revision)
        db.execute("ALTER TABLE turnlog.trace_events DISABLE TRIGGER admit_and_project")
        for path in Path(__file__).with_name(revision).glob("*.tsv"):
            with db.cursor().copy(f"COPY turnlog.{path.stem} FROM STDIN (HEADER MATCH)") as copy:
                copy.write(path.read_bytes())
        db.execute("ALTER TABLE turnlog.trace_events ENABLE TRIGGER admit_and_project")


@cache
def _template(cluster, revision):
    name = f"released_{revision}"
    cluster.execute("CREATE DATABASE {} OWNER {}", name, OWNER)
    fill(cluster.dsn(name, OWNER), revision)
    return name


@contextmanager
def old_database(cluster, revision="0001", distributed=bool(CITUS_DSN)):
    """The name of a filled database. On Citus, that release's script has distributed it."""
    with cluster.database(None if CITUS_DSN else _template(cluster, revision)) as name:
        if CITUS_DSN:
            fill(cluster.dsn(name, OWNER), revision)
        if distributed:
            with connect(cluster.dsn(name, OWNER)) as db:
                db.execute(released_files(revision, "sql").extractfile("sql/citus.sql").read())
        yield name


def upgrade_by_script(pg_bin, dsn, start):
    command = [pg_bin / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn]
    done = subprocess.run(command, input=migrate.script(start).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
