"""The OpenAI Agents SDK's `SQLAlchemySession`. A session's items are added again."""

from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

import psycopg
from agents import TResponseInputItem
from agents.extensions.memory import SQLAlchemySession
from sqlalchemy.ext.asyncio import create_async_engine

from turnlog import AsyncStore, InvalidInput
from turnlog._shared.held import original_time
from turnlog._tools.adopt.frameworks.source import Conversation, Source, require_same
from turnlog.agents import TurnlogSession

# The column has no zone. The server filled it in, in its own.
_TIMES = "SELECT created_at::timestamptz FROM {table} WHERE session_id = %s ORDER BY id"


class Reader(Source):
    name = "the Agents SDK"
    id_column = "session_id"
    version_query = """
        SELECT count(*), max(id), max(created_at) FROM {table} WHERE session_id = %(id)s
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._engine = create_async_engine(
            "postgresql+psycopg://",
            async_creator=lambda: psycopg.AsyncConnection.connect(
                self.dsn, client_encoding="UTF8", prepare_threshold=None
            ),
        ).execution_options(postgresql_readonly=True, schema_translate_map={None: self.schema})
        # One for all, because each has tables of its own, whose statements are compiled anew.
        self._session = SQLAlchemySession("", engine=self._engine, messages_table=self.table)

    async def close(self) -> None:
        await self._engine.dispose()

    async def read(self, id: str) -> Conversation:
        times = [at for (at,) in self.rows(_TIMES, [id])]
        self._session.session_id = id
        items = await self._session.get_items()
        if len(items) != len(times):
            raise InvalidInput("one of its rows is not JSON, or it was written to while being read")
        return _Session(id, items, times, times[0])


@dataclass
class _Session(Conversation):
    id: str
    items: list[TResponseInputItem]
    times: list[datetime]
    began: datetime

    async def extends(self, store: AsyncStore) -> bool:
        copied = await TurnlogSession(self.id, store).get_items()
        return self.items[: len(copied)] == copied

    async def copy(self, store: AsyncStore) -> None:
        session = TurnlogSession(self.id, store)
        new = range(len(await session.get_items()), len(self.items))
        for at, places in groupby(new, self.times.__getitem__):
            with original_time(at):
                await session.add_items([self.items[place] for place in places])
        require_same(await session.get_items() == self.items)
