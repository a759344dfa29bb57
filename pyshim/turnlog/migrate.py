"""Installing, upgrading and removing the schema, through the Alembic revisions."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy.exc import DBAPIError

from turnlog.bundle import ROOT
from turnlog.errors import SchemaError, TurnlogError, Unavailable

SCHEMA = "turnlog"
LOCK_TIMEOUT_SECONDS = 5.0

# Alembic keeps the running migration in module globals.
_one_at_a_time = threading.Lock()


def upgrade(dsn: str, *, lock_timeout: float = LOCK_TIMEOUT_SECONDS) -> bool:
    """Bring the schema to `head()` in one transaction. False when it was there already.

    `lock_timeout` bounds, in seconds, each wait for a lock that other work holds.
    """
    with connect(dsn) as connection:
        if _known_revision(connection) == head():
            return False
        config = _config(connection=connection, lock_timeout=lock_timeout)
        with _alembic():
            command.upgrade(config, "head")
        return bool(config.attributes.get("applied"))


def downgrade(
    dsn: str,
    revision: str = "base",
    *,
    drop_conversations: bool = False,
    lock_timeout: float = LOCK_TIMEOUT_SECONDS,
) -> None:
    """Remove the schema, and leave the cluster's roles. No `revision` but "base" can be reached.

    It refuses while any conversation is stored, unless `drop_conversations` is set.
    """
    with connect(dsn) as connection, _alembic():
        if _known_revision(connection) is None:
            return
        config = _config(
            connection=connection, lock_timeout=lock_timeout, drop_conversations=drop_conversations
        )
        command.downgrade(config, revision)


def script(start: str | None = None, *, lock_timeout: float = LOCK_TIMEOUT_SECONDS) -> str:
    """The upgrade from revision `start` (from nothing, by default) as SQL. Needs no database."""
    config = _config(lock_timeout=lock_timeout)
    config.output_buffer = output = io.StringIO()
    with _alembic():
        command.upgrade(config, f"{start}:head" if start else "head", sql=True)
    return output.getvalue()


def head() -> str:
    """The newest revision that this package has."""
    return _revisions()[0]


def current(dsn: str) -> str | None:
    """The database's revision, or None where turnlog is not installed."""
    with connect(dsn) as connection:
        return _stored_revision(connection)


@contextmanager
def connect(dsn: str) -> Iterator[sqlalchemy.Connection]:
    """A connection for Alembic. libpq reads the DSN, so URLs and key=value both work."""
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(dsn, client_encoding="UTF8", prepare_threshold=None),
        poolclass=sqlalchemy.NullPool,
    )
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        # SQLAlchemy's own message would quote the whole migration.
        raise _explain(error.orig) from error.orig


def _explain(error: BaseException | None) -> TurnlogError:
    cause = str(error).strip()
    if isinstance(error, psycopg.errors.LockNotAvailable):
        return SchemaError(
            "the migration gave up waiting for a lock and changed nothing: "
            "run it again when the transaction that holds the lock has ended"
        )
    if isinstance(error, psycopg.Error) and error.sqlstate:
        return SchemaError(f"the migration changed nothing: {cause}")
    return Unavailable(f"cannot reach the database: {cause}")


@contextmanager
def _alembic() -> Iterator[None]:
    try:
        with _one_at_a_time:
            yield
    except CommandError as error:
        raise SchemaError(str(error)) from error


def _config(**attributes: object) -> Config:
    config = Config(attributes=attributes)
    config.set_main_option("script_location", str(ROOT / "migrations").replace("%", "%%"))
    return config


def _revisions() -> list[str]:
    """Newest first."""
    return [step.revision for step in ScriptDirectory(ROOT / "migrations").walk_revisions()]


def _stored_revision(connection: sqlalchemy.Connection) -> str | None:
    with connection.begin():
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
        context = MigrationContext.configure(connection, opts={"version_table_schema": SCHEMA})
        return context.get_current_revision()


def _known_revision(connection: sqlalchemy.Connection) -> str | None:
    revision = _stored_revision(connection)
    if revision is not None and revision not in _revisions():
        raise SchemaError(
            f"the database has turnlog revision {revision}, and this package knows none after "
            f"{head()}: upgrade the package"
        )
    return revision
