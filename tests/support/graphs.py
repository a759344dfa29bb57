"""A scripted chat model and a tool, for LangChain's agents."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool


class Scripted(BaseChatModel):
    """Replies with what `script` makes of the messages."""

    script: object

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        return ChatResult(generations=[ChatGeneration(message=self.script(messages))])


def looks_up_then_answers(messages):
    last = messages[-1]
    if last.type == "tool":
        return AIMessage(f"Answer {last.tool_call_id}")
    number = last.text.split()[-1]
    return AIMessage("", tool_calls=[{"name": "look_up", "args": {"n": number}, "id": number}])


@tool
def look_up(n: str) -> str:
    """Finds."""
    return f"Result {n}"
