"""A context in any format, as a flat list of texts, calls and results to display."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["instructions", "tools", "text", "extra", "call", "result", "reasoning"]
_ENVELOPE = {"role", "content", "parts", "tool_calls", "type", "id", "status"}


@dataclass(frozen=True, slots=True)
class Piece:
    """One block of a request. An `extra` is whatever else a message has, such as an image."""

    kind: Kind
    label: str
    """The role, or for a call the tool's name."""
    text: str
    call_id: str | None = None


def as_json(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _words(content: Any) -> str:
    match content:
        case list():
            return "\n".join(map(_words, content))
        case {"text": str(text)}:
            return text
        case {"parts": list(parts)}:
            return _words(parts)
    return as_json(content)


def _call(name: Any, arguments: Any, fields: dict[str, Any]) -> Piece:
    return Piece("call", as_json(name), as_json(arguments), _call_id(fields))


def _result(output: Any, fields: dict[str, Any]) -> Piece:
    return Piece("result", "result", _words(output), _call_id(fields))


def _call_id(fields: dict[str, Any]) -> str | None:
    keys = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")
    return next((as_json(fields[key]) for key in keys if fields.get(key)), None)


def _piece(role: str, block: Any) -> Piece:
    match block:
        case {"thought": True, "text": str(text)} | {"thinking": str(text)}:
            return Piece("reasoning", "reasoning", text)
        case (
            {"type": "reasoning" | "redacted_thinking"}
            | {"reasoningContent": _}
            | {"thought": True}
        ):
            return Piece("reasoning", "reasoning", as_json(block))
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return Piece("instructions" if role in ("system", "developer") else "text", role, text)
        case {"citationsContent": {"content": content}}:
            return Piece("text", role, _words(content))
        case (
            {"function": {"name": name, "arguments": arguments}}
            | {"custom": {"name": name, "input": arguments}}
            | {"name": name, "arguments": arguments}
            | {"name": name, "input": arguments}
        ):
            return _call(name, arguments, block)
        case {"toolUse": dict(call)} | {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return _call(call.get("name"), call.get("input", call.get("args", {})), call)
        case {"tool_use_id": _} | {"call_id": _, "output": _}:
            return _result(block.get("output", block.get("content", "")), block)
        case (
            {"toolResult": dict(answer)}
            | {"functionResponse": dict(answer)}
            | {"function_response": dict(answer)}
        ):
            return _result(answer.get("content", answer.get("response", "")), answer)
        case {"type": str(name)} if name.endswith("_call"):
            return _call(name.removesuffix("_call"), block, block)
    return Piece("extra", role, as_json(block))


def _item_pieces(item: dict[str, Any]) -> Iterator[Piece]:
    if "role" not in item and "parts" not in item:
        yield _piece("item", item)
    elif item.get("role") in ("tool", "function"):
        yield _result(item.get("content"), item)
    else:
        role = "assistant" if item.get("role") == "model" else item.get("role") or "user"
        content = item.get("parts") or item.get("content") or []
        for block in content if isinstance(content, list) else [content]:
            yield _piece(role, block)
        if rest := {key: value for key, value in item.items() if value and key not in _ENVELOPE}:
            yield Piece("extra", role, as_json(rest))
        for call in item.get("tool_calls") or []:
            yield _piece(role, call)


def pieces_of(context: dict[str, Any]) -> Iterator[Piece]:
    """A context has its list last, after any instructions and tools."""
    *beside, (_, items) = context.items()
    for key, value in beside:
        if key.startswith("tool"):
            yield Piece("tools", "tools", as_json(value))
        else:
            yield Piece("instructions", "system", _words(value))
    for item in items:
        yield from _item_pieces(item)
