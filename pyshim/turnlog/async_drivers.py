"""Where the adapters import `AsyncSource` from."""

from turnlog.drivers import AsyncSource

__all__ = ["AsyncSource"]
