import asyncpg
from psycopg.conninfo import conninfo_to_dict
from pydantic_ai import Conversation
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai_harness.conversation_store import PostgresConversationStore

from tests.bench.contenders.base import Contender


async def _no_reset(connection):
    """In place of the statement that asyncpg sends whenever a connection goes back to its pool."""


class PydanticAI(Contender):
    name = "Pydantic AI"
    usage = "`PostgresConversationStore` on an asyncpg pool with no reset query: `load`, `save`"
    holding = "loads nothing: it keeps its `Conversation`, and `save` refuses a stale revision"
    packages = ("pydantic-ai-harness", "asyncpg")

    async def open(self, stack):
        parts = conninfo_to_dict(self.database.owner)
        parts["database"] = parts.pop("dbname")
        pool = asyncpg.create_pool(**parts, min_size=1, reset=_no_reset)
        self.store = PostgresConversationStore(await stack.enter_async_context(pool))
        await self.store.load("setup")

    def native(self, turn):
        return [
            ModelRequest([UserPromptPart(turn.question)]),
            ModelResponse([ToolCallPart(turn.tool, turn.arguments, turn.call_id)]),
            ModelRequest([ToolReturnPart(turn.tool, turn.result, turn.call_id)]),
            ModelResponse([TextPart(turn.reply)]),
        ]

    def count(self, state):
        return len(state.messages)

    async def create(self, conversation):
        return Conversation(conversation_id=conversation)

    async def load(self, conversation):
        return await self.store.load(conversation)

    async def resume(self, conversation, held):
        return held

    async def append(self, conversation, state, messages):
        state.messages.extend(messages)
        await self.store.save(state)
