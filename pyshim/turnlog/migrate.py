"""Installing, upgrading and removing the schema, through the Alembic revisions."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import psycopg
import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy.exc import DBAPIError

from turnlog._schema import later
from turnlog._schema.bundle import ROOT
from turnlog._schema.revisions import table_changes
from turnlog._schema.sources import Sources
from turnlog.errors import SchemaError, TurnlogError, Unavailable

SCHEMA = "turnlog"
LOCK_TIMEOUT_SECONDS = 5.0
QUEUE_SECONDS = 60

# Alembic keeps the running migration in module globals.
_one_at_a_time = threading.Lock()


def upgrade(
    dsn: str, *, lock_timeout: float = LOCK_TIMEOUT_SECONDS, progress: later.Progress | None = None
) -> bool:
    """Bring the schema to `head()` in one transaction, then `finish`. False if it was there.

    `lock_timeout` bounds, in seconds, each wait for a lock that other work holds.
    """
    with connect(dsn) as connection:
        revision = _known_revision(connection)
    config = _config(lock_timeout=lock_timeout)
    with _later_work(dsn, progress, expected=revision not in (None, head())):
        if revision != head():
            with connect(dsn) as config.attributes["connection"], _alembic():
                command.upgrade(config, "head")
    return bool(config.attributes.get("applied"))


def finish(dsn: str) -> None:
    """Do what an upgrade has left for after its commit, unless another process is doing that."""
    with _later_work(dsn, None, expected=False):
        pass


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
    """The upgrade from revision `start` (from nothing, by default) for psql. Needs no database."""
    config = _config(lock_timeout=lock_timeout)
    config.output_buffer = output = io.StringIO()
    with _alembic():
        command.upgrade(config, f"{start}:head" if start else "head", sql=True)
    return output.getvalue()


def tables_script(start: str | None = None) -> str:
    """The table changes of `script`, without the code. It is for reading, and cannot be applied."""
    sources, revisions = Sources(ROOT), _revisions()[::-1]
    if start is None:
        changes = sources.tables()
    elif start in revisions:
        changes = "".join(table_changes(sources, each) for each in revisions if each > start)
    else:
        raise SchemaError(f"there is no revision {start}")
    return f"BEGIN READ ONLY; -- Only for reading: apply the whole script.\n{changes}\nROLLBACK;\n"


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
        creator=lambda: _open(dsn),
        poolclass=sqlalchemy.NullPool,
    )
    try:
        with engine.connect() as connection:
            yield connection
    except DBAPIError as error:
        # SQLAlchemy's own message would quote the whole migration.
        raise _explain(error.orig) from error.orig


def _open(dsn: str, autocommit: bool = False) -> later.Connection:
    connection = psycopg.connect(
        dsn, autocommit=autocommit, client_encoding="UTF8", prepare_threshold=None
    )
    connection.add_notice_handler(_log_warning)
    return connection


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    # Citus warns with 0A000 of each function on a table that `distribute` has yet to reach.
    if notice.severity_nonlocalized == "WARNING" and notice.sqlstate != "0A000":
        later.log.warning("%s. %s", notice.message_primary, notice.message_hint or "")


@contextmanager
def _later_work(dsn: str, progress: later.Progress | None, expected: bool) -> Iterator[None]:
    """Does it after the block. If `expected`, no replica that boots meanwhile can claim it."""
    try:
        with ExitStack() as stack:
            holder = stack.enter_context(_open(dsn)) if expected else None
            if holder:
                later.claim(holder)
            yield
            db = stack.enter_context(_open(dsn, autocommit=True))
            if later.is_left(db) and later.claim(holder or stack.enter_context(_open(dsn))):
                later.finish(db, progress or (lambda _: nullcontext(lambda *_: None)))
    except psycopg.Error as error:
        kind = SchemaError if error.sqlstate else Unavailable
        raise kind(f"the migration is unfinished, so run it again: {error}".strip()) from error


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
        # An upgrade that is running has this table locked.
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{QUEUE_SECONDS}s'")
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
