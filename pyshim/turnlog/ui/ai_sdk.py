"""The Vercel AI SDK's UI messages and UI message stream. A turn's answer is one message."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from turnlog import AsyncStore, InvalidInput
from turnlog.ui import relay
from turnlog.ui.conversation import Conversation, Exchange, Item, Text, Tool
from turnlog.ui.relay import FAILED, Decision, Event, Relay

__all__ = ["HEADERS", "decisions", "history", "stream"]

HEADERS = relay.HEADERS | {"x-vercel-ai-ui-message-stream": "v1"}

_STATES = {
    "running": "input-available",
    "asked": "approval-requested",
    "answered": "output-available",
    "error": "output-error",
    "denied": "output-denied",
}


def _input(tool: Tool) -> Any:
    """The arguments, or their JSON text if the client's parser would refuse the whole event."""
    text = json.dumps(tool.arguments, default=str)
    if '"__proto__": ' in text or ('"constructor": ' in text and '"prototype": ' in text):
        return text
    return {} if tool.arguments is None else json.loads(text, parse_constant=str)


def _result(tool: Tool) -> Event:
    if tool.state == "error":
        return {"errorText": tool.output or "The tool did not succeed."}
    return {"output": tool.output} if tool.state == "answered" else {}


def _part(item: Item) -> Event:
    if isinstance(item, Text):
        kind = "reasoning" if item.role == "reasoning" else "text"
        return {
            "type": kind,
            "text": item.text,
            "state": "streaming" if item.is_growing else "done",
        }
    approvals = {"asked": {"id": item.id}, "denied": {"id": item.id, "approved": False}}
    return {
        "type": f"tool-{item.name}",
        "toolCallId": item.id,
        "state": _STATES[item.state],
        "input": _input(item),
        "providerExecuted": True,
        **_result(item),
        **({"approval": approvals[item.state]} if item.state in approvals else {}),
    }


def _reply_id(exchange: Exchange) -> str:
    return f"reply:{exchange.turn_id}"


def _metadata(exchange: Exchange) -> Event:
    through = max((item.position for item in exchange.items.values()), default=0)
    return {"turnId": exchange.turn_id, "status": exchange.status, "through": through}


def _messages(conversation: Conversation) -> list[Event]:
    messages: list[Event] = []
    for exchange in conversation.exchanges():
        parts = []
        for item in exchange.items.values():
            if isinstance(item, Text) and item.role == "user":
                messages.append({"id": item.id, "role": "user", "parts": [_part(item)]})
            else:
                parts.append(_part(item))
        if parts or not conversation.is_at_rest(exchange):
            reply = {"id": _reply_id(exchange), "role": "assistant", "parts": parts}
            messages.append(reply | {"metadata": _metadata(exchange)})
    return messages


class _Relay(Relay):
    closing = b"data: [DONE]\n\n"

    def __init__(self, turn_id: str | None, held_through: int) -> None:
        super().__init__(turn_id)
        self._held_through = held_through

    def begin_turn(self, exchange: Exchange) -> Iterator[Event]:
        self.sent = {
            id: replace(item, state="running") if isinstance(item, Tool) else item
            for id, item in exchange.items.items()
            if item.position <= self._held_through
        }
        metadata = {"turnId": exchange.turn_id}
        yield {"type": "start", "messageId": _reply_id(exchange), "messageMetadata": metadata}

    def redraw(self, exchange: Exchange | None) -> Iterator[Event]:
        yield {"type": "data-redraw", "data": _messages(self.conversation), "transient": True}

    def text(self, step: str, item: Text, added: str = "") -> Iterator[Event]:
        kind = "reasoning" if item.role == "reasoning" else "text"
        yield {"type": f"{kind}-{step}", "id": item.id, **({"delta": added} if added else {})}

    def tool(self, before: Tool | None, item: Tool) -> Iterator[Event]:
        call = {"toolCallId": item.id}
        if before is None or item.arguments not in (None, before.arguments):
            named = {"toolName": item.name, "input": _input(item), "providerExecuted": True}
            yield {"type": "tool-input-available", **call, **named}
        if item.state == "asked":
            yield {"type": "tool-approval-request", **call, "approvalId": item.id}
        elif item.has_result:
            yield {"type": f"tool-{_STATES[item.state]}", **call, **_result(item)}

    def end_turn(self, exchange: Exchange, is_last: bool) -> Iterator[Event]:
        yield {"type": "message-metadata", "messageMetadata": _metadata(exchange)}
        if is_last:
            endings = {
                "failed": {"type": "error", "errorText": FAILED},
                "cancelled": {"type": "abort"},
            }
            yield endings.get(exchange.status or "", {"type": "finish"})

    def end_without_turn(self, error: str | None) -> Iterator[Event]:
        yield {"type": "error", "errorText": error} if error else {"type": "finish"}


async def history(
    store: AsyncStore, task_id: str, *, reasoning: bool = False, payloads: bool = False
) -> list[dict[str, Any]]:
    """Return the task as the `messages` that a chat starts with."""
    return _messages(await Conversation.load(store, task_id, reasoning, payloads))


def stream(
    store: AsyncStore,
    task_id: str,
    turn_id: str | None = None,
    *,
    continues: Mapping[str, Any] | None = None,
    reasoning: bool = False,
    payloads: bool = False,
    poll: float | None = None,
) -> AsyncIterator[bytes]:
    """Return a response's body: a turn from its start or, with no turn, what `resumeStream` wants.

    After an approval, pass the message that the client sent back as `continues`.
    """
    match continues:
        case None:
            events = _Relay(turn_id, held_through=0)
        case {"metadata": {"turnId": str(held_turn), "through": int(through)}}:
            events = _Relay(held_turn, through)
        case _:
            raise InvalidInput("continues must be a reply as turnlog sent it, with its metadata")
    return events.stream(store, task_id, reasoning=reasoning, payloads=payloads, poll=poll)


def decisions(message: Mapping[str, Any]) -> list[Decision]:
    """Return what the user has decided in a message that the client sent back."""
    found = []
    for part in message.get("parts", ()):
        match part:
            case {
                "state": "approval-responded",
                "approval": {"id": str(id), "approved": bool(yes)},
            }:
                found.append(Decision(id, yes, part["approval"].get("reason")))
            case {"state": "approval-responded"}:
                raise InvalidInput('an approval needs an "id", and true or false as "approved"')
    return found
