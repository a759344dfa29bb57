"""Lenient access to JSON of any shape, and the patterns that several providers share."""

import re
from typing import Any

Obj = dict[str, Any]
Finding = tuple[str, str, str]  # where, rule, detail

ANTHROPIC_ID = re.compile(r"[a-zA-Z0-9_-]+")
TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")  # either alphabet, padded or not


def as_str(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_obj(value: object) -> Obj:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def blocks_of(content: object) -> list[Obj]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [as_obj(b) for b in content] if isinstance(content, list) else []


def is_base64(value: object) -> bool:
    return bool(_BASE64.fullmatch(as_str(value))) and len(as_str(value).rstrip("=")) % 4 != 1
