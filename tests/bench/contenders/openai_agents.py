from agents.extensions.memory import SQLAlchemySession
from sqlalchemy.ext.asyncio import create_async_engine

from tests.bench.contenders.base import Contender, sqlalchemy_url


class OpenAIAgents(Contender):
    name = "OpenAI Agents"
    usage = "`SQLAlchemySession` on one shared asyncpg engine: `get_items`, `add_items`"
    packages = ("openai-agents", "asyncpg")
    format = "openai_responses"

    async def open(self, stack):
        self.engine = create_async_engine(sqlalchemy_url(self.database.owner, "asyncpg"))
        stack.push_async_callback(self.engine.dispose)
        await SQLAlchemySession("setup", engine=self.engine, create_tables=True).get_items()
        self.sessions = {}

    async def create(self, conversation):
        # Kept, because each has table objects of its own, whose statements are compiled anew.
        self.sessions[conversation] = SQLAlchemySession(conversation, engine=self.engine)

    async def load(self, conversation):
        return await self.sessions[conversation].get_items()

    async def append(self, conversation, state, messages):
        await self.sessions[conversation].add_items(messages)
