"""Alembic's entry point: turnlog's own history, in its own schema, in one transaction.

Options, as `alembic -x NAME=VALUE`: lock_timeout (seconds), drop_conversations (yes).
"""

import logging
import math
import os
from typing import Any

from alembic import context
from alembic.util import CommandError

from turnlog.errors import TurnlogError
from turnlog.migrate import LOCK_TIMEOUT_SECONDS, QUEUE_SECONDS, SCHEMA, connect, finish

options = context.config.attributes

# The server then notices a killed client in the middle of a statement. On Windows it cannot.
END_WITH_CLIENT = """DO $$
BEGIN
    PERFORM set_config('client_connection_check_interval', '1s', true);
EXCEPTION WHEN invalid_parameter_value THEN
    NULL;
END $$"""

# READ COMMITTED lets a run that waited for the advisory lock see what the one before it did.
# That wait blocks no other work, so it may be longer than the wait for a table.
PREAMBLE = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SET LOCAL client_encoding = 'UTF8'",
    "SET LOCAL standard_conforming_strings = on",
    "SET LOCAL search_path = pg_catalog, pg_temp",
    END_WITH_CLIENT,
    f"SET LOCAL lock_timeout = '{QUEUE_SECONDS}s'",
    f"SELECT pg_advisory_xact_lock({int.from_bytes(b'turnlog')})",
)

# CREATE SCHEMA IF NOT EXISTS would need the right to create one even when it exists.
CREATE_SCHEMA = """DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'turnlog') THEN
        CREATE SCHEMA turnlog;
    END IF;
END $$"""


def lock_timeout_ms() -> int:
    """At least 1, because 0 would mean no limit."""
    seconds = float(options.get("lock_timeout", LOCK_TIMEOUT_SECONDS))
    return max(1, math.ceil(seconds * 1000))


def after_step(*_: object, **step: Any) -> None:
    options["applied"] = True
    # The baseline's downgrade has checked that this is safe. It cannot drop the schema itself,
    # because Alembic writes to the version table after it.
    if not step["heads"]:
        context.execute("DROP SCHEMA turnlog CASCADE")


def only_looks() -> bool:
    """As `alembic current` does."""
    return bool(context.get_context().opts.get("dont_mutate"))


def migrate(**target: Any) -> None:
    context.configure(version_table_schema=SCHEMA, on_version_apply=after_step, **target)
    with context.begin_transaction():
        if not only_looks():
            for statement in PREAMBLE:
                context.execute(statement)
            context.execute(f"SET LOCAL lock_timeout = {lock_timeout_ms()}")
            context.execute(CREATE_SCHEMA)
        context.run_migrations()


def migrate_named_database() -> None:
    dsn = os.environ.get("TURNLOG_DSN")
    if not dsn:
        raise CommandError("set TURNLOG_DSN to the database to migrate")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("alembic.runtime.migration").setLevel(logging.INFO)
    try:
        with connect(dsn) as connection:
            migrate(connection=connection)
        if not only_looks():
            finish(dsn)
    except TurnlogError as error:
        raise CommandError(str(error)) from error


options.update(context.get_x_argument(as_dictionary=True))
if context.is_offline_mode():
    migrate(dialect_name="postgresql")
    if "later_script" in options:
        context.static_output(options["later_script"])
elif "connection" in options:
    migrate(connection=options["connection"])
else:
    migrate_named_database()
