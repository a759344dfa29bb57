"""What adoption needs of a framework's store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar

import psycopg
from psycopg import sql

from turnlog import AsyncStore, WrongState

_PAGE = 500


class Conversation(ABC):
    """One conversation of the source, within one of its snapshots."""

    began: datetime

    @abstractmethod
    async def extends(self, store: AsyncStore) -> bool:
        """Whether it still has what was copied earlier, so that it can be added to that."""

    @abstractmethod
    async def copy(self, store: AsyncStore) -> None:
        """Add what the store lacks. Raise if the framework would then load anything else."""

    def survey(self) -> None:  # noqa: B027
        """Read whatever `Source.read` has left for `copy` to read."""


def require_same(is_same: bool) -> None:
    if not is_same:
        raise WrongState("the framework would not get back from turnlog what the source has")


class Source(ABC):
    """Every statement runs in a read-only transaction."""

    name: ClassVar[str]
    id_column: ClassVar[str]
    version_query: ClassVar[str]
    """Gives one row for the id `%(id)s`, which changes whenever that conversation does."""

    def __init__(
        self, connection: psycopg.Connection[Any], dsn: str, schema: str | None, table: str
    ) -> None:
        connection.read_only = True
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        self.connection, self.dsn, self.schema, self.table = connection, dsn, schema, table
        with self.snapshot():
            found = "SELECT current_database() || ' ' || %s::regclass::oid"
            ((self.identity,),) = self.rows(found, [sql.Identifier(table).as_string()])

    @abstractmethod
    async def read(self, id: str) -> Conversation:
        """Call it within a snapshot."""

    async def close(self) -> None:  # noqa: B027
        """Close any connection that the framework's store has opened."""

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.connection.transaction():
            if self.schema is not None:
                self.rows("SELECT set_config('search_path', quote_ident(%s), true)", [self.schema])
            yield

    def rows(self, query: str, values: Any) -> list[Any]:
        """`{table}` and `{id}` stand for the table that lists the conversations, and its column."""
        names = {"table": sql.Identifier(self.table), "id": sql.Identifier(self.id_column)}
        return self.connection.execute(sql.SQL(query).format(**names), values).fetchall()

    def ids(self, condition: str = "true") -> Iterator[str]:
        """By pages, so that no transaction lasts as long as the run."""
        page: list[Any] = []
        while True:
            after = f"WHERE {condition}" + (" AND {id} > %s" if page else "")
            query = f"SELECT DISTINCT {{id}} FROM {{table}} {after} ORDER BY 1 LIMIT {_PAGE}"
            with self.snapshot():
                page = self.rows(query, page[-1] if page else [])
            if not page:
                return
            yield from (id for (id,) in page)

    def lacks(self, ids: list[str]) -> list[str]:
        query = "SELECT DISTINCT {id} FROM {table} WHERE {id} = ANY (%s)"
        with self.snapshot():
            has = {id for (id,) in self.rows(query, [ids])}
        return [id for id in ids if id not in has]

    def version(self, id: str) -> str:
        return " ".join(str(v) for row in self.rows(self.version_query, {"id": id}) for v in row)
