"""The private server, as the command uses it when no DSN is given."""

import psycopg

from turnlog import SchemaError, Store
from turnlog.local import private_server


def _is_current(dsn: str) -> bool:
    """Asked through the store, because importing Alembic takes longer than most commands."""
    with psycopg.connect(dsn, autocommit=True) as connection:
        try:
            Store(connection).task_ids(max_rows=1)
        except SchemaError:
            return False
    return True


def prepared_dsn(*, migrated: bool) -> str:
    """Start the private server, and bring its schema up to date."""
    server = private_server()
    server.start()
    if migrated and not _is_current(server.dsn()):
        from turnlog.migrate import upgrade

        upgrade(server.dsn())
    return server.dsn()
