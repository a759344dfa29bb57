import psycopg
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_postgres import PostgresChatMessageHistory

from tests.bench.contenders.base import Contender

TABLE = "chat_history"


def langchain_messages(turn):
    call = {"name": turn.tool, "args": turn.arguments, "id": turn.call_id}
    return [
        HumanMessage(turn.question),
        AIMessage("", tool_calls=[call]),
        ToolMessage(turn.result, tool_call_id=turn.call_id),
        AIMessage(turn.reply),
    ]


class LangChain(Contender):
    name = "langchain-postgres"
    usage = "`PostgresChatMessageHistory` on one psycopg connection, in autocommit to spare BEGIN"
    packages = ("langchain-postgres",)
    native = staticmethod(langchain_messages)

    async def open(self, stack):
        self.connection = stack.enter_context(psycopg.connect(self.database.owner, autocommit=True))
        PostgresChatMessageHistory.create_tables(self.connection, TABLE)

    def _history(self, conversation):
        return PostgresChatMessageHistory(TABLE, conversation, sync_connection=self.connection)

    async def load(self, conversation):
        return self._history(conversation).get_messages()

    async def append(self, conversation, state, messages):
        self._history(conversation).add_messages(messages)
