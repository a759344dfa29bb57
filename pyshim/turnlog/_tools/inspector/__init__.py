"""`turnlog inspect`: a read-only page, on this machine, for whoever debugs or operates turnlog."""

from turnlog._tools.inspector.server import Inspector

__all__ = ["Inspector"]
