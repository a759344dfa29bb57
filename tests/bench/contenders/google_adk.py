from google.adk.events import Event
from google.adk.sessions import DatabaseSessionService
from google.genai.types import Content, FunctionCall, FunctionResponse, Part

from tests.bench.contenders.base import Contender, sqlalchemy_url

OWNER = {"app_name": "bench", "user_id": "user"}


class GoogleADK(Contender):
    name = "Google ADK"
    usage = (
        "`DatabaseSessionService` on asyncpg with no pre-ping: `get_session`, `append_event`. "
        "It has no batch, so a turn is always four calls"
    )
    holding = "loads nothing: it keeps its `Session`, and `append_event` refuses a stale one"
    packages = ("google-adk", "asyncpg")

    async def open(self, stack):
        url = sqlalchemy_url(self.database.owner, "asyncpg").render_as_string()
        self.service = DatabaseSessionService(url, pool_pre_ping=False)
        stack.push_async_callback(self.service.close)
        await self.service.prepare_tables()

    def native(self, turn):
        call = FunctionCall(id=turn.call_id, name=turn.tool, args=turn.arguments)
        result = FunctionResponse(id=turn.call_id, name=turn.tool, response={"result": turn.result})
        return [
            Event(author=author, content=Content(role=role, parts=[part]))
            for author, role, part in [
                ("user", "user", Part(text=turn.question)),
                ("agent", "model", Part(function_call=call)),
                ("agent", "user", Part(function_response=result)),
                ("agent", "model", Part(text=turn.reply)),
            ]
        ]

    def count(self, state):
        return len(state.events)

    async def create(self, conversation):
        return await self.service.create_session(**OWNER, session_id=conversation)

    async def load(self, conversation):
        return await self.service.get_session(**OWNER, session_id=conversation)

    async def resume(self, conversation, held):
        return held

    async def append(self, conversation, state, messages):
        for event in messages:
            await self.service.append_event(state, event)
