"""The stores that are timed. A peer's library is imported only when that peer is asked for."""

import os
import pkgutil

PEERS = {
    "openai": "openai_agents:OpenAIAgents",
    "langchain": "langchain:LangChain",
    "langgraph": "langgraph:LangGraph",
    "langgraph-delta": "langgraph:LangGraphDelta",
    "pydantic": "pydantic_ai:PydanticAI",
    "adk": "google_adk:GoogleADK",
}
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


def peer_class(name):
    os.environ.update(NO_TELEMETRY)
    return pkgutil.resolve_name(f"{__name__}.{PEERS[name]}")
