"""The Vercel AI SDK's UI messages and UI message stream. A turn's answer is one message."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from turnlog import AsyncStore, InvalidInput, Receipt
from turnlog.ui import posts, relay
from turnlog.ui.conversation import Conversation, Exchange, File, Item, Options, Text, Tool, View
from turnlog.ui.posts import Decision, IfBusy, Post, Question, Result, Writer, objects, string
from turnlog.ui.relay import FAILED, Event, Relay

__all__ = ["HEADERS", "chat_id", "decisions", "history", "respond", "stream"]

HEADERS = relay.HEADERS | {"x-vercel-ai-ui-message-stream": "v1"}

_STATES = {
    "running": "input-available",
    "browser": "input-available",
    "asked": "approval-requested",
    "answered": "output-available",
    "error": "output-error",
    "denied": "output-denied",
    "withdrawn": "output-denied",
    "stopped": "output-error",
    "unknown": "output-error",
}
_ERRORS = {
    "error": "The tool did not succeed.",
    "stopped": "The turn ended before the tool had finished.",
    "unknown": "It is not known whether the tool has run.",
}


def _input(tool: Tool) -> Any:
    """The arguments, or their JSON text if the client's parser would refuse the whole event."""
    text = json.dumps(tool.arguments, default=str)
    if '"__proto__": ' in text or ('"constructor": ' in text and '"prototype": ' in text):
        return text
    return {} if tool.arguments is None else json.loads(text, parse_constant=str)


def _result(tool: Tool) -> Event:
    if tool.state in _ERRORS:
        return {"errorText": tool.output or _ERRORS[tool.state]}
    return {"output": tool.output} if tool.state == "answered" else {}


def _part(item: Item) -> Event:
    if isinstance(item, Text):
        kind = "reasoning" if item.role == "reasoning" else "text"
        return {
            "type": kind,
            "text": item.text,
            "state": "streaming" if item.is_growing else "done",
        }
    state = _STATES[item.state]
    approvals: Event = {"approval-requested": {}, "output-denied": {"approved": False}}
    return {
        "type": f"tool-{item.name}",
        "toolCallId": item.id,
        "state": state,
        "input": _input(item),
        "providerExecuted": item.state != "browser",
        **_result(item),
        **({"approval": {"id": item.id, **approvals[state]}} if state in approvals else {}),
    }


def _question(item: Text) -> Event:
    parts: list[Event] = [
        {"type": "file", "url": url, "mediaType": media_type} | ({"filename": name} if name else {})
        for url, media_type, name in item.files
    ]
    parts += [_part(item)] if item.text or not parts else []
    return {"id": item.id, "role": "user", "parts": parts}


def _reply_id(exchange: Exchange) -> str:
    return f"reply:{exchange.turn_id}"


def _progress(exchange: Exchange) -> Event:
    calls = {tool.id: tool.state for tool in exchange.tools()}
    return {"turnId": exchange.turn_id, "status": exchange.status, "calls": calls}


def _metadata(exchange: Exchange) -> Event:
    """Of a message that is whole. It says where a later stream is to go on from."""
    through = max((item.position for item in exchange.items.values()), default=0)
    return _progress(exchange) | {"through": through, "seq": exchange.last_seq}


def _messages(conversation: Conversation) -> list[Event]:
    messages: list[Event] = []
    for exchange in conversation.exchanges():
        parts = []
        for item in exchange.items.values():
            if isinstance(item, Text) and item.role == "user":
                messages.append(_question(item))
            else:
                parts.append(_part(item))
        if parts or exchange.has_stopped or not conversation.is_at_rest(exchange):
            reply = {"id": _reply_id(exchange), "role": "assistant", "parts": parts}
            messages.append(reply | {"metadata": _metadata(exchange)})
    return messages


def _open_calls(reply: Mapping[str, Any]) -> dict[str, str]:
    """The calls that a client holds as waiting for it, or as decided by it, with that state."""
    found = {}
    for part in objects(reply, "parts"):
        if part.get("state") in ("approval-requested", "approval-responded"):
            found[string(part, "toolCallId")] = "asked"
        elif part.get("providerExecuted") is False:
            found[string(part, "toolCallId")] = "browser"
    return found


class _Relay(Relay):
    closing = b"data: [DONE]\n\n"

    def __init__(
        self,
        turn: str | Receipt | None,
        view: View,
        continues: Mapping[str, Any] | None = None,
        is_behind: bool = False,
    ) -> None:
        self._held_through, self._held_calls = 0, dict[str, str]()
        match continues:
            case None:
                pass
            case {"metadata": {"turnId": str(turn), "through": int(through)}}:
                self._held_through, self._held_calls = through, _open_calls(continues)
            case {"metadata": {"turnId": str(turn)}}:  # its stream broke off, at an unknown place
                is_behind = True
            case _:
                raise InvalidInput("only a reply that turnlog sent, with its metadata, can go on")
        super().__init__(turn, view, is_behind)

    def first_to_follow(self) -> Exchange | None:
        # The history came before this request, and a turn ahead in the queue may have ended since.
        exchange = super().first_to_follow()
        return exchange and self.conversation.first_overlapping(exchange)

    def begin_turn(self, exchange: Exchange) -> Iterator[Event]:
        self.sent = {
            id: replace(item, state=self._held_calls.get(id, "running"))
            if isinstance(item, Tool)
            else item
            for id, item in exchange.items.items()
            if item.position <= self._held_through
        }
        self._told = _progress(exchange)
        metadata = self._told | {"through": None}
        yield {"type": "start", "messageId": _reply_id(exchange), "messageMetadata": metadata}

    def catch_up(self, exchange: Exchange) -> Iterator[Event]:
        yield from super().catch_up(exchange)
        if (progress := _progress(exchange)) != self._told:
            self._told = progress
            yield {"type": "message-metadata", "messageMetadata": progress}

    def redraw(self, exchange: Exchange | None) -> Iterator[Event]:
        yield {"type": "data-redraw", "data": _messages(self.conversation), "transient": True}
        # A page that handles that has hung up. For any other, ai 7 empties the reply, and ai 6,
        # which has no way to, fails on this event rather than add to text that is gone.
        now = exchange.items if exchange else {}
        lost = (i for id, i in self.sent.items() if not i.goes_on(now.get(id)))
        if any(isinstance(item, Text) or item.id not in now for item in lost):
            self.sent = {}
            yield {"type": "reset-step"}

    def text(self, step: str, item: Text, added: str = "") -> Iterator[Event]:
        kind = "reasoning" if item.role == "reasoning" else "text"
        yield {"type": f"{kind}-{step}", "id": item.id, **({"delta": added} if added else {})}

    def tool(self, before: Tool | None, item: Tool) -> Iterator[Event]:
        # The client runs a call that is not providerExecuted, and posts until it is, or is running.
        call = {"toolCallId": item.id}
        runner = {"providerExecuted": item.state != "browser"}
        if (
            before is None
            or item.arguments not in (None, before.arguments)
            or (item.state != before.state and item.state in ("running", "browser"))
        ):
            named = {"toolName": item.name, "input": _input(item)}
            yield {"type": "tool-input-available", **call, **named, **runner}
        if item.state == "asked":
            yield {"type": "tool-approval-request", **call, "approvalId": item.id}
        elif result := _result(item):
            yield {"type": f"tool-{_STATES[item.state]}", **call, **result, **runner}
        elif item.has_result:
            yield {"type": "tool-output-denied", **call}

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
    store: AsyncStore, task_id: str, **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """Return the task as the `messages` that a chat starts with."""
    return _messages(await Conversation.load(store, task_id, View(**options)))


def stream(
    store: AsyncStore,
    task_id: str,
    turn_id: str | Receipt | None = None,
    *,
    continues: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> AsyncIterator[bytes]:
    """Return a response's body: a turn from its start or, with no turn, what `resumeStream` wants.

    Given the receipt of `submit` for the turn, it need not read the earlier turns.
    After an approval, pass the message that the client sent back as `continues`.
    """
    return _Relay(turn_id, View(**options), continues).stream(store, task_id)


def chat_id(body: object) -> str:
    """Return the conversation that a request names, for a route to check."""
    return string(body, "id")


def decisions(message: Mapping[str, Any]) -> list[Decision]:
    """Return what the user has decided in a message that the client sent back."""
    found = []
    for part in objects(message, "parts"):
        match part:
            case {
                "state": "approval-responded",
                "approval": {"id": str(id), "approved": bool(yes)},
            }:
                found.append(Decision(id, yes, string(part["approval"], "reason", "") or None))
            case {"state": "approval-responded"}:
                raise InvalidInput('an approval needs an "id", and true or false as "approved"')
    return found


def _results(reply: Mapping[str, Any], with_servers: bool) -> Iterator[Result]:
    for part in objects(reply, "parts"):
        if with_servers or part.get("providerExecuted") is False:
            if part.get("state") == "output-available":
                yield Result(string(part, "toolCallId"), part.get("output"), False)
            elif part.get("state") == "output-error":
                yield Result(string(part, "toolCallId"), string(part, "errorText", ""), True)


def _read_file(part: Mapping[str, Any]) -> File:
    return File(string(part, "url"), string(part, "mediaType"), string(part, "filename", ""))


def _read_question(message: Mapping[str, Any]) -> Question:
    said = posts.content(objects(message, "parts"), ["file"], _read_file)
    return Question(string(message, "id"), *said)


def _replies(messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [message for message in messages if message.get("role") == "assistant"]


def _read(body: object, messages: list[Mapping[str, Any]]) -> tuple[Post, Mapping[str, Any] | None]:
    """The post, and the reply that it continues, if any."""
    replies, named = _replies(messages), string(body, "messageId", "")
    post = Post(list(map(_read_question, posts.after_last_reply(messages, ["user"]))))
    continued = next((reply for reply in replies if reply.get("id") == named), None)
    trigger = string(body, "trigger", "submit-message")
    if trigger == "regenerate-message":
        post.wants = "regenerate"
        post.reply_to = named.removeprefix("reply:") if named.startswith("reply:") else None
    elif trigger != "submit-message":
        raise InvalidInput(f'there is no trigger "{trigger[:40]}"')
    elif continued or not post.questions:
        if not replies:
            raise InvalidInput("the request has no message")
        post.wants, continued = "follow", continued or replies[-1]
    elif named:
        post.wants = "edit"
        if named != post.questions[-1].id:
            raise InvalidInput('"messageId" must name the last message, or a reply')
    for reply in replies if continued else replies[-1:]:
        post.decisions += decisions(reply)
        if reply is continued or reply is replies[-1]:
            post.results += _results(reply, with_servers=reply is continued)
    return post, continued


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
    """Do what `useChat` has posted, all or nothing, and return the response's body.

    `task_id` overrules the conversation that the body names.
    """
    task_id, view = chat_id(body) if task_id is None else task_id, View(**options)
    messages = objects(body, "messages")
    post, continued = _read(body, messages)
    writer = Writer(store, task_id, view, if_busy, meta, links)
    # A response is one message. A client that needs more is sent the whole history first.
    if continued:
        is_behind = continued is not messages[-1] or post.decisions != decisions(continued)
        events = _Relay(None, view, continued, is_behind)
        await writer.carry_out(post)
    else:
        await writer.carry_out(post)
        last = _replies(messages)[-1:]
        is_behind = len(post.questions) > 1 or any(map(_open_calls, last))
        events = _Relay(writer.turn, view, None, is_behind)
        match last:
            case [{"metadata": {"seq": int(seq), "through": int(through)}}] if through:
                events.start_after(seq, through)
    return events.stream(store, task_id)
