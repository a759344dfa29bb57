"""Tells from their keys what a file's values are, and which format its messages are in."""

from typing import Any

from turnlog.models import StoredFormat

_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "chat", "function", "AIMessageChunk")
_RESPONSES_BLOCKS = ("input_text", "input_image", "input_file", "output_text")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")


def _block_types(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    blocks = content if isinstance(content, list) else []
    return [block.get("type") for block in blocks if isinstance(block, dict)]


def _frameworks_format(message: dict[str, Any]) -> StoredFormat | None:
    type = message.get("type")
    if message.get("kind") in ("request", "response") and "parts" in message:
        return "pydantic_ai"
    if "role" not in message and (
        (type == "constructor" and "kwargs" in message)
        or (type in _LANGCHAIN_TYPES and ("data" in message or "additional_kwargs" in message))
    ):
        return "langchain"
    is_item = "role" not in message and message.keys() & {"call_id", "encrypted_content"}
    if (type and is_item) or any(block in _RESPONSES_BLOCKS for block in _block_types(message)):
        return "openai_responses"
    return None


def is_message(value: Any) -> bool:
    """Whether a value is one message, and not a conversation."""
    return (
        isinstance(value, dict)
        and "messages" not in value
        and ("role" in value or _frameworks_format(value) is not None)
    )


def evident_format(messages: list[Any], is_request: bool) -> StoredFormat | None:
    """The format that a framework's dump or a request's body is plainly in, unless it is Chat's."""
    for message in messages:
        if isinstance(message, dict):
            if found := _frameworks_format(message):
                return found
            if is_request and any(block in _ANTHROPIC_BLOCKS for block in _block_types(message)):
                return "anthropic"
    return None
