"""A checkpoint saver for LangGraph. Needs the `langgraph` extra."""

from turnlog.langgraph.saver import TurnlogSaver

__all__ = ["TurnlogSaver"]
