"""The loop around a handler. It uses only the store's public methods, and holds no rule."""

from turnlog.worker.later import Later
from turnlog.worker.pool import Worker
from turnlog.worker.tools import ToolError
from turnlog.worker.turn import Turn

__all__ = ["Later", "ToolError", "Turn", "Worker"]
