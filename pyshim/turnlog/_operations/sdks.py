"""google-genai and boto3 hold as `bytes` what their APIs, and so the log, hold as base64."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

# A field that holds bytes, by its own key or by its parent's and its own.
_BYTES_FIELDS: dict[str, set[object]] = {
    "gemini": {
        *("thoughtSignature", "thought_signature", "continuationToken", "continuation_token"),
        *(("inlineData", "data"), ("inline_data", "data")),
    },
    "bedrock": {("source", "bytes"), ("reasoningContent", "redactedContent")},
}
# What a tool was given or has returned is not the SDK's.
_TOOLS_OWN = {"args", "response", "input", "json"}


def _converted(value: Any, format: str, convert: Callable[[Any], Any], parent: str = "") -> Any:
    """A copy with `convert` applied to each field that the format's SDK holds as bytes."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [_converted(item, format, convert, parent) for item in value]
    if not isinstance(value, Mapping):
        return value
    fields = _BYTES_FIELDS[format]
    copy = dict(value)
    for key, item in value.items():
        if key in fields or (parent, key) in fields:
            copy[key] = convert(item)
        elif key not in _TOOLS_OWN:
            copy[key] = _converted(item, format, convert, key)
    return copy


def _as_base64(value: Any) -> Any:
    return b64encode(value).decode() if isinstance(value, bytes | bytearray) else value


def from_sdk(messages: Any, format: str | None) -> Any:
    """What either SDK returns, in a form that JSON can hold. A stream is read to its end."""
    if format not in _BYTES_FIELDS:
        return messages
    if isinstance(messages, Mapping):
        messages = messages.get("stream", messages)
    is_one = isinstance(messages, str | bytes | Mapping) or hasattr(messages, "model_dump")
    if isinstance(messages, Iterable) and not is_one:
        messages = list(messages)
    try:
        return _converted(messages, format, _as_base64)
    except RecursionError:
        return messages  # for the encoder to refuse


def gemini_arguments(context: Mapping[str, Any], **config: Any) -> dict[str, Any]:
    """A `gemini` context as the arguments of `generate_content`, with any further `config`."""
    names = {"systemInstruction": "system_instruction", "tools": "tools"}
    held = {name: context[key] for key, name in names.items() if key in context}
    return {"contents": context["contents"], "config": held | config}


def bedrock_arguments(context: Mapping[str, Any], **others: Any) -> dict[str, Any]:
    """A `bedrock` context as the arguments of `converse`, with any others.

    Converse refuses a history that has calls unless the request has tools. If it has none, each
    tool that was called is declared as withdrawn.
    """
    arguments: dict[str, Any] = _converted(context, "bedrock", b64decode) | others
    blocks = (block for message in context["messages"] for block in message["content"])
    if called := sorted({block["toolUse"]["name"] for block in blocks if "toolUse" in block}):
        withdrawn = {
            "description": "No longer available. Do not call it.",
            "inputSchema": {"json": {"type": "object", "properties": {}}},
        }
        tools = [{"toolSpec": {"name": name, **withdrawn}} for name in called]
        arguments.setdefault("toolConfig", {"tools": tools})
    return arguments
