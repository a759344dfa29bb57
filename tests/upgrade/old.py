"""A database at revision 0001, as record_0001.py left it, and the released commit's files."""

import io
import json
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.cluster import CITUS_DSN, OWNER
from tests.support.needs import CHECKOUT, require
from turnlog import migrate, revisions

FOLDER = Path(__file__).with_name("0001")
RELEASED_COMMIT = "669a3ff"
NOTES = [json.loads(line) for line in (FOLDER / "recorded.jsonl").read_text().splitlines()]
VERSION_TABLE = """
CREATE SCHEMA turnlog;
CREATE TABLE turnlog.alembic_version (
    version_num varchar(32) CONSTRAINT alembic_version_pkc PRIMARY KEY);
INSERT INTO turnlog.alembic_version VALUES ('0001')"""


def notes(kind):
    found = [note for note in NOTES if note["kind"] == kind]
    assert found
    return found


def released_files(*paths):
    """An archive of the released commit."""
    command = ["git", "archive", RELEASED_COMMIT, *paths]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    require(done.returncode == 0, f"the git history with commit {RELEASED_COMMIT} is absent")
    return tarfile.open(fileobj=io.BytesIO(done.stdout))


def connect(dsn):
    return psycopg.connect(dsn, autocommit=True, options="-c TimeZone=UTC")


def load(db):
    db.execute("ALTER TABLE turnlog.trace_events DISABLE TRIGGER admit_and_project")
    for path in FOLDER.glob("*.tsv"):
        with db.cursor().copy(f"COPY turnlog.{path.stem} FROM STDIN (HEADER MATCH)") as copy:
            copy.write(path.read_bytes())
    db.execute("ALTER TABLE turnlog.trace_events ENABLE TRIGGER admit_and_project")


@contextmanager
def old_database(cluster, distributed=bool(CITUS_DSN)):
    """The name of a filled 0001 database. On Citus, the released script has distributed it."""
    with cluster.database() as name:
        with connect(cluster.dsn(name, OWNER)) as db:
            with db.transaction():
                if CITUS_DSN:
                    db.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
                baseline = VERSION_TABLE + ";" + revisions.revision_sql(CHECKOUT, "0001")
                for statement in revisions.statements(baseline):
                    db.execute(statement)
            load(db)
            if distributed:
                db.execute(released_files("sql").extractfile("sql/citus.sql").read())
        yield name


def upgrade_by_script(pg_bin, dsn):
    command = [pg_bin / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", dsn]
    done = subprocess.run(command, input=migrate.script("0001").encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
