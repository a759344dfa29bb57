"""The tenant for a transaction that reads the tables directly."""

from typing import Any

import psycopg
from psycopg import sql


def serve(connection: psycopg.Connection[Any], tenant: str | None) -> None:
    """Citus's workers hear only of a SET LOCAL that is sent by itself. Elsewhere one would do."""
    ((served,),) = connection.execute("SELECT turnlog.current_tenant(%s)", [tenant])
    connection.execute("SET LOCAL citus.propagate_set_commands = local")
    connection.execute(sql.SQL("SET LOCAL turnlog.tenant = {}").format(served))
    if not served:
        connection.execute("SET LOCAL turnlog.default_tenant = on")
