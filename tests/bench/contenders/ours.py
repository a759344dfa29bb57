"""turnlog through each of its interfaces, always as a login that has only `turnlog_service`."""

import json

from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import turnlog
from tests.bench.contenders.base import Contender, one_or_many, sqlalchemy_url
from tests.bench.contenders.floor import connect
from tests.support.talk import items


class Turnlog(Contender):
    name = "turnlog"
    usage = "`Store(dsn)`, as a login that has only `turnlog_service`"
    holding = "`context(task, held=previous)`: the database sends what changed"
    migrated = True

    def __init__(self, format="openai_chat"):
        self.format = format

    async def open(self, stack):
        self.store = stack.enter_context(turnlog.Store(self.database.service))

    def count(self, state):
        return len(items(state))

    async def load(self, conversation):
        return self.store.context(conversation, self.format)

    async def resume(self, conversation, held):
        return self.store.context(conversation, self.format, held=held)

    async def append(self, conversation, state, messages):
        self.store.append(conversation, one_or_many(messages), self.format)


class OnSession(Turnlog):
    name = "Store on a SQLAlchemy Session (psycopg)"
    resume = Contender.resume

    async def open(self, stack):
        engine = create_engine(sqlalchemy_url(self.database.service, "psycopg"))
        stack.callback(engine.dispose)
        self.session = stack.enter_context(Session(engine))
        self.store = turnlog.Store(self.session)

    async def load(self, conversation):
        with self.session.begin():
            return await super().load(conversation)

    async def append(self, conversation, state, messages):
        with self.session.begin():
            await super().append(conversation, state, messages)


class Async(Turnlog):
    name = "AsyncStore"
    resume = Contender.resume

    async def open(self, stack):
        self.store = await stack.enter_async_context(turnlog.AsyncStore(self.database.service))

    async def load(self, conversation):
        return await self.store.context(conversation, self.format)

    async def append(self, conversation, state, messages):
        await self.store.append(conversation, one_or_many(messages), self.format)


class OnAsyncSession(Async):
    name = "AsyncStore on a SQLAlchemy AsyncSession (asyncpg)"

    async def open(self, stack):
        engine = create_async_engine(sqlalchemy_url(self.database.service, "asyncpg"))
        stack.push_async_callback(engine.dispose)
        self.session = await stack.enter_async_context(AsyncSession(engine))
        self.store = turnlog.AsyncStore(self.session)

    async def load(self, conversation):
        async with self.session.begin():
            return await super().load(conversation)

    async def append(self, conversation, state, messages):
        async with self.session.begin():
            await super().append(conversation, state, messages)


class AgentsAdapter(Async):
    name = "TurnlogSession"

    def __init__(self, format="openai_responses"):
        super().__init__(format)

    def _session(self, conversation):
        from turnlog.agents import TurnlogSession

        return TurnlogSession(conversation, self.store)

    def count(self, state):
        return len(state)

    async def load(self, conversation):
        return await self._session(conversation).get_items()

    async def append(self, conversation, state, messages):
        await self._session(conversation).add_items(messages)


class PlainSQL(Turnlog):
    name = "plain SQL: turnlog.context, turnlog.append"
    resume = Contender.resume

    async def open(self, stack):
        self.connection = stack.enter_context(connect(self.database.service))

    async def load(self, conversation):
        values = [conversation, self.format]
        return self.connection.execute("SELECT turnlog.context(%s, %s)", values).fetchone()[0]

    async def append(self, conversation, state, messages):
        values = [conversation, json.dumps(one_or_many(messages), ensure_ascii=False), self.format]
        self.connection.execute("SELECT turnlog.append(%s, %s, %s)", values)


def interfaces(format):
    """Every way in that takes this format, `Store` first."""
    kinds = [Turnlog, Async, OnSession, OnAsyncSession, PlainSQL]
    if format == "openai_responses":
        kinds.append(AgentsAdapter)
    return [kind(format) for kind in kinds]
