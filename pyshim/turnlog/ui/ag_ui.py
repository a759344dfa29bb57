"""AG-UI's messages and event stream. A run starts with a snapshot, so any run can resume."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Unpack

from turnlog import AsyncStore, InvalidInput
from turnlog.ui import posts
from turnlog.ui.conversation import Conversation, Exchange, File, Options, Text, Tool, View
from turnlog.ui.posts import Decision, IfBusy, Post, Question, Result, Writer, objects, string
from turnlog.ui.relay import FAILED, HEADERS, Event, Relay, framed

__all__ = ["HEADERS", "chat_id", "decisions", "history", "respond", "stream"]

_REPLY_IDS = ("text:", "calls:")
_MEDIA = ("image", "audio", "video")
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


def _content(item: Text) -> str | list[Event]:
    parts: list[Event] = []
    for url, media_type, name in item.files:
        kind = media_type.partition("/")[0]
        source = {"type": "url", "value": url, "mimeType": media_type}
        named = {"metadata": {"filename": name}} if name else {}
        parts.append({"type": kind if kind in _MEDIA else "document", "source": source, **named})
    if not parts:
        return item.text
    return [*parts, {"type": "text", "text": item.text}] if item.text else parts


def _messages(conversation: Conversation) -> list[Event]:
    messages: dict[str, Event] = {}
    for item in (item for exchange in conversation.exchanges() for item in exchange.items.values()):
        if isinstance(item, Text):
            messages[item.id] = {"role": item.role, "content": _content(item)}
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
    def __init__(self, turn_id: str | None, view: View, thread_id: str, run_id: str) -> None:
        super().__init__(turn_id, view)
        self._run = {"threadId": thread_id, "runId": run_id}
        self.opening = framed([{"type": "RUN_STARTED", **self._run}])

    def begin_turn(self, exchange: Exchange) -> Iterator[Event]:
        if self.sent:
            # A client only ever appends, so it holds this question before the last turn's reply.
            earlier = takewhile(lambda m: m["id"] != exchange.turn_id, _messages(self.conversation))
            yield {"type": "MESSAGES_SNAPSHOT", "messages": list(earlier)}
        yield from self.redraw(exchange)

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
        turns = self.conversation.exchanges()
        if interrupts := [_interrupt(tool) for turn in turns for tool in turn.tools("asked")]:
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif pending := [tool.id for turn in turns for tool in turn.tools("browser")]:
            outcome = {"type": "success", "pendingToolCallIds": pending}
        yield {"type": "RUN_FINISHED", **self._run, "outcome": outcome}

    def end_without_turn(self, error: str | None) -> Iterator[Event]:
        if error:
            yield {"type": "RUN_ERROR", "message": error}
        else:
            yield from self.redraw(None)
            yield {"type": "RUN_FINISHED", **self._run}


async def history(
    store: AsyncStore, task_id: str, **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """Return the task as an agent's `initialMessages`."""
    return _messages(await Conversation.load(store, task_id, View(**options)))


def stream(
    store: AsyncStore,
    task_id: str,
    turn_id: str | None = None,
    *,
    run_id: str,
    thread_id: str | None = None,
    **options: Unpack[Options],
) -> AsyncIterator[bytes]:
    """Return a response's body: a run that follows a turn or, with none, all that are running."""
    return _Relay(turn_id, View(**options), thread_id or task_id, run_id).stream(store, task_id)


def chat_id(body: object) -> str:
    """Return the conversation that a request names, for a route to check."""
    return string(body, "threadId")


def decisions(run_input: Mapping[str, Any]) -> list[Decision]:
    """Return what the user has decided in a request's `resume`. To cancel one is to deny it."""
    found = []
    for entry in objects(run_input, "resume") if run_input.get("resume") else ():
        match entry:
            case {"interruptId": str(id), "status": "cancelled"}:
                found.append(Decision(id, False, None))
            case {"interruptId": str(id), "payload": {"approved": bool(approved)}}:
                found.append(Decision(id, approved, string(entry["payload"], "reason", "") or None))
            case _:
                raise InvalidInput(
                    'a resume entry needs an "interruptId", and true or false as payload.approved'
                )
    return found


def _read_file(part: Mapping[str, Any]) -> File:
    name = string(part.get("metadata"), "filename", "")
    match part:
        case {"source": {"type": "data", "value": str(data), "mimeType": str(label)}}:
            return File(f"data:{label};base64,{data}", label, name)
        case {"type": kind, "source": {"type": "url", "value": str(url)} as source}:
            return File(url, string(source, "mimeType", f"{kind}/*"), name)
    raise InvalidInput('a file needs a "source" of the type "data" or "url"')


def _read_content(message: Mapping[str, Any]) -> tuple[str, list[File]]:
    if isinstance(text := message.get("content"), str):
        return text, []
    return posts.content(objects(message, "content"), (*_MEDIA, "document"), _read_file)


def _read_result(message: Mapping[str, Any]) -> Result:
    (text, files), error = _read_content(message), string(message, "error", "")
    if files:
        raise InvalidInput("a tool's result can hold only text")
    return Result(
        string(message, "toolCallId"), "\n".join(filter(None, [text, error])), bool(error)
    )


def _read(body: Any) -> Post:
    messages = objects(body, "messages")
    post = Post([], decisions(body), key=f"ag_ui:{string(body, 'runId')}")
    for message in posts.after_last_reply(messages, ["user", "tool", "reasoning", "activity"]):
        if message["role"] == "user":
            post.questions.append(Question(string(message, "id"), *_read_content(message)))
    for message in messages:
        if message.get("role") == "tool" and not string(message.get("metadata"), "state", ""):
            post.results.append(_read_result(message))
    match messages:
        case [*_, {"role": "assistant"} as last] if not string(last, "id").startswith(_REPLY_IDS):
            raise InvalidInput('a client cannot add a message with the role "assistant"')
    # The protocol has no word for regenerate: a client drops the reply, and runs again.
    match body.get("forwardedProps"):
        case {"retry": True}:
            post.wants = "retry"
        case {"reconnect": _}:
            post.wants = "follow"
        case _:
            only_asks = post.questions and not (post.decisions or post.results)
            post.wants = "regenerate" if only_asks else "follow"
    return post


async def respond(
    store: AsyncStore,
    body: object,
    *,
    task_id: str | None = None,
    if_busy: IfBusy | None = None,
    meta: Any = None,
    links: Sequence[str] = (),
    **options: Unpack[Options],
) -> AsyncIterator[bytes]:
    """Do what an `HttpAgent` has posted, all or nothing, and return the response's body.

    `task_id` overrules the conversation that the body names.
    """
    thread_id, view = chat_id(body), View(**options)
    task_id = thread_id if task_id is None else task_id
    await Writer(store, task_id, view, if_busy, meta, links).carry_out(_read(body))
    return _Relay(None, view, thread_id, string(body, "runId")).stream(store, task_id)
