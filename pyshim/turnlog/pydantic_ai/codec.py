"""Pydantic AI's messages and deferred calls, to JSON values and back."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import DeferredToolRequests
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    UserPromptPart,
)
from pydantic_ai.usage import RunUsage

from turnlog import Stored, WrongState

FORMAT = "pydantic_ai"
NEVER = datetime.fromtimestamp(0, UTC)
"""The time of what Pydantic AI did not write. It is fixed, so that two loads compare equal."""

_BYTES_AS_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_DEFERRED = TypeAdapter(list[DeferredToolRequests], config=_BYTES_AS_BASE64)
_USAGE = TypeAdapter(RunUsage)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Each of these is a field's default, but for what a tool returned."""
    return {key: value for key, value in fields.items() if value is not None or key == "content"}


def dump_message(message: ModelMessage) -> dict[str, Any]:
    (dumped,) = ModelMessagesTypeAdapter.dump_python([message], mode="json")
    dumped["parts"] = [_without_nulls(part) for part in dumped["parts"]]
    if "usage" in dumped:
        dumped["usage"] = {
            key: count
            for key, count in dumped["usage"].items()
            if count or key in ("input_tokens", "output_tokens") or isinstance(count, str)
        }
    if dumped["state"] == "complete":
        del dumped["state"]
    return _without_nulls(dumped)


def load_message(data: dict[str, Any]) -> ModelMessage:
    return ModelMessagesTypeAdapter.validate_python([data])[0]


def stored_message(stored: Stored) -> ModelMessage:
    """A message of the log, or what the gate or another writer has put in its place."""
    data = stored.data
    if stored.placeholder is not None:
        return ModelResponse([TextPart(stored.placeholder)], timestamp=NEVER)
    if stored.format == FORMAT:
        return load_message(data)
    if data.keys() == {"role", "content"} and isinstance(data["content"], str):
        if data["role"] == "assistant":
            return ModelResponse([TextPart(data["content"])], timestamp=NEVER)
        if data["role"] == "user":
            return ModelRequest([UserPromptPart(data["content"], timestamp=NEVER)])
        if data["role"] == "system":
            return ModelRequest([SystemPromptPart(data["content"], timestamp=NEVER)])
    raise WrongState(
        f"the message at seq {stored.seq} is neither Pydantic AI's nor plain text:"
        " read this conversation with context(task_id)"
    )


def dump_usage(usage: RunUsage) -> dict[str, Any]:
    dumped: dict[str, Any] = _USAGE.dump_python(usage, mode="json")
    return {key: count for key, count in dumped.items() if count}


def load_usage(data: dict[str, Any]) -> RunUsage:
    return _USAGE.validate_python(data)


def dump_deferred(requests: DeferredToolRequests, reply: ModelMessage | None) -> dict[str, Any]:
    """A call that the last reply holds is named by its place there."""
    dumped: dict[str, Any] = _DEFERRED.dump_python([requests], mode="json")[0]
    parts: list[Any] = list(reply.parts) if reply else []
    for key, calls in (("calls", requests.calls), ("approvals", requests.approvals)):
        dumped[key] = [
            parts.index(call) if call in parts else whole
            for call, whole in zip(calls, dumped[key], strict=True)
        ]
    return dumped


def load_deferred(data: dict[str, Any], reply: ModelMessage | None) -> DeferredToolRequests:
    parts = dump_message(reply)["parts"] if reply else []
    calls = {
        key: [parts[call] if isinstance(call, int) else call for call in data[key]]
        for key in ("calls", "approvals")
    }
    return _DEFERRED.validate_json(json.dumps([data | calls]))[0]
