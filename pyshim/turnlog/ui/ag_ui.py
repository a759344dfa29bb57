"""AG-UI's messages and event stream. A run starts with a snapshot, so any run can resume."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from turnlog import AsyncStore, InvalidInput
from turnlog.ui.conversation import Conversation, Exchange, Text, Tool
from turnlog.ui.relay import FAILED, HEADERS, Decision, Event, Relay, framed

__all__ = ["HEADERS", "decisions", "history", "stream"]

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


def _arguments(tool: Tool) -> str:
    value = {} if tool.arguments is None else tool.arguments
    return json.dumps(value, ensure_ascii=False, default=str)


def _caller_id(tool: Tool) -> str:
    return f"calls:{tool.position}"


def _result(tool: Tool) -> Event:
    return {"toolCallId": tool.id, "content": tool.output or "", "metadata": {"state": tool.state}}


def _messages(conversation: Conversation) -> list[Event]:
    messages: dict[str, Event] = {}
    for item in (item for exchange in conversation.exchanges() for item in exchange.items.values()):
        if isinstance(item, Text):
            messages[item.id] = {"role": item.role, "content": item.text}
            continue
        caller = messages.setdefault(_caller_id(item), {"role": "assistant", "toolCalls": []})
        function = {"name": item.name, "arguments": _arguments(item)}
        caller["toolCalls"].append({"id": item.id, "type": "function", "function": function})
        if item.has_result:
            messages[f"result:{item.id}"] = {"role": "tool", **_result(item)}
    return [{"id": id, **message} for id, message in messages.items()]


def _interrupt(tool: Tool) -> Event:
    asked = {"reason": "tool_call", "toolCallId": tool.id, "responseSchema": _DECISION_SCHEMA}
    return {"id": tool.id, **asked}


class _Relay(Relay):
    def __init__(self, turn_id: str | None, thread_id: str, run_id: str) -> None:
        super().__init__(turn_id)
        self._run = {"threadId": thread_id, "runId": run_id}
        self.opening = framed([{"type": "RUN_STARTED", **self._run}])

    def begin_turn(self, exchange: Exchange) -> Iterator[Event]:
        return self.redraw(exchange)

    def redraw(self, exchange: Exchange | None) -> Iterator[Event]:
        messages = _messages(self.conversation)
        if all(message["role"] != "reasoning" for message in messages):
            # A client keeps its reasoning through a snapshot that has none, so it is emptied.
            thoughts = (i for i in self.sent.values() if getattr(i, "role", None) == "reasoning")
            messages += [{"id": i.id, "role": "reasoning", "content": ""} for i in thoughts]
        self.sent = exchange.items if exchange else {}
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def text(self, step: str, item: Text, added: str = "") -> Iterator[Event]:
        message = {"messageId": item.id}
        is_reasoning = item.role == "reasoning"
        kind = "REASONING_MESSAGE" if is_reasoning else "TEXT_MESSAGE"
        if step == "start":
            if is_reasoning:
                yield {"type": "REASONING_START", **message}
            yield {"type": f"{kind}_START", **message, "role": item.role}
        elif step == "delta":
            yield {"type": f"{kind}_CONTENT", **message, "delta": added}
        else:
            yield {"type": f"{kind}_END", **message}
            if is_reasoning:
                yield {"type": "REASONING_END", **message}

    def tool(self, before: Tool | None, item: Tool) -> Iterator[Event]:
        call = {"toolCallId": item.id}
        if before is None or item.arguments not in (None, before.arguments):
            named = {"toolCallName": item.name, "parentMessageId": _caller_id(item)}
            yield {"type": "TOOL_CALL_START", **call, **named}
            yield {"type": "TOOL_CALL_ARGS", **call, "delta": _arguments(item)}
            yield {"type": "TOOL_CALL_END", **call}
        if item.has_result and not (before and before.has_result):
            yield {"type": "TOOL_CALL_RESULT", "messageId": f"result:{item.id}", **_result(item)}

    def end_turn(self, exchange: Exchange, is_last: bool) -> Iterator[Event]:
        if not is_last:
            return
        if exchange.status == "failed":
            yield {"type": "RUN_ERROR", "message": FAILED}
            return
        outcome: Event = {"type": "cancelled" if exchange.status == "cancelled" else "success"}
        tools = (item for item in exchange.items.values() if isinstance(item, Tool))
        if interrupts := [_interrupt(tool) for tool in tools if tool.state == "asked"]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        yield {"type": "RUN_FINISHED", **self._run, "outcome": outcome}

    def end_without_turn(self, error: str | None) -> Iterator[Event]:
        finished = {"type": "RUN_FINISHED", **self._run}
        yield {"type": "RUN_ERROR", "message": error} if error else finished


async def history(
    store: AsyncStore, task_id: str, *, reasoning: bool = False, payloads: bool = False
) -> list[dict[str, Any]]:
    """Return the task as an agent's `initialMessages`."""
    return _messages(await Conversation.load(store, task_id, reasoning, payloads))


def stream(
    store: AsyncStore,
    task_id: str,
    turn_id: str | None = None,
    *,
    run_id: str,
    thread_id: str | None = None,
    reasoning: bool = False,
    payloads: bool = False,
    poll: float | None = None,
) -> AsyncIterator[bytes]:
    """Return a response's body: a run that follows a turn or, with none, all that are running."""
    events = _Relay(turn_id, thread_id or task_id, run_id)
    return events.stream(store, task_id, reasoning=reasoning, payloads=payloads, poll=poll)


def decisions(run_input: Mapping[str, Any]) -> list[Decision]:
    """Return what the user has decided in a request's `resume`. To cancel one is to deny it."""
    found = []
    for entry in run_input.get("resume") or ():
        match entry:
            case {"interruptId": str(id), "status": "cancelled"}:
                found.append(Decision(id, False, None))
            case {"interruptId": str(id), "payload": {"approved": bool(approved)}}:
                found.append(Decision(id, approved, entry["payload"].get("reason")))
            case _:
                raise InvalidInput(
                    'a resume entry needs an "interruptId", and true or false as payload.approved'
                )
    return found
