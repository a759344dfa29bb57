"""The message events that stand for xagent's messages and tool calls."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from turnlog._shared.codec import encode
from turnlog._tools.adopt.messages import PLACEHOLDER, Message
from turnlog._tools.adopt.rows import as_text, fingerprint
from turnlog._tools.adopt.tools import Call, is_waiting
from turnlog._tools.adopt.traces import Trace


@dataclass
class Step:
    """One message event. A later run leaves it alone for as long as its `version` is the same."""

    data: dict[str, Any]
    at: datetime
    version: str
    meta: dict[str, Any] | None = None
    format: str = "openai_chat"
    is_result: bool = False


def opener_step(message: Message, turn_id: str | None) -> Step:
    """It holds nothing but what the client sent, because a retry must match data and meta."""
    data = {"role": "user", "content": message.text}
    files = message.attachments
    if message.twin and not message.turn_id:  # older than the chat table's attachments column
        files = files or message.twin.attachments
    meta = {"attachments": files} if files else None
    version = fingerprint(data, meta, turn_id, message.delivery is None)
    return Step(data, message.at, version, meta)


def reply_step(message: Message) -> Step:
    text = PLACEHOLDER if message.is_gated and not message.text.strip() else message.text
    data = {"role": "assistant", "content": text}
    extras = {"attachments": message.attachments, "interactions": message.interactions}
    meta = {key: value for key, value in extras.items() if value}
    # One allowed type shows as another does, so relabelling a question rewrites nothing.
    version = fingerprint(data, meta, message.is_gated and message.type)
    return Step(data, message.at, version, {"message_type": message.type, **meta})


def exchange_steps(calls: list[Call]) -> list[Step]:
    """The calls of one model response, then their results."""
    data = {"role": "assistant", "content": None, "tool_calls": [_call(call) for call in calls]}
    results = [_result_step(call.id, call.end) for call in calls if call.end]
    return [Step(data, calls[0].start.at, fingerprint(data)), *results]


def _call(call: Call) -> dict[str, Any]:
    arguments = call.start.data.get("tool_params")
    function = {
        "name": call.start.data["tool_name"],
        "arguments": encode({} if arguments is None else arguments, "tool_params"),
    }
    return {"id": call.id, "type": "function", "function": function}


def _result_step(call_id: str, end: Trace) -> Step:
    data: dict[str, Any]
    if (failure := _failure(end)) is None:
        result = end.data.get("result", {"success": False, "status": end.data.get("status")})
        text = result if isinstance(result, str) else encode(result, "result")
        data = {"role": "tool", "tool_call_id": call_id, "content": text}
        return Step(data, end.at, fingerprint(data), is_result=True)
    # Of the three formats, only Anthropic's can mark a result as an error.
    block = {"type": "tool_result", "tool_use_id": call_id, "is_error": True}
    data = {"role": "user", "content": [{**block, "content": encode(failure, "result")}]}
    return Step(data, end.at, fingerprint(data), format="anthropic", is_result=True)


def _failure(end: Trace) -> dict[str, Any] | None:
    """xagent kept a tool's error text from later turns' models, and so does this."""
    data = end.data
    if data.get("interrupted"):
        status = "interrupted"
    elif is_waiting(end):
        return None
    elif end.type == "tool_execution_failed" or data.get("success") is False:
        status = "failed"
    elif "result" not in data:
        status = "unknown"
    else:
        return None
    codes = {key: data[key] for key in ("error_type", "failure_code") if as_text(data.get(key))}
    return {"success": False, "status": status, **codes}
