"""One SDK gives objects where another gives dicts."""

from collections.abc import Mapping
from typing import Any


def field(value: Any, *path: str) -> Any:
    """Return what is at this path of keys or attributes, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return value
