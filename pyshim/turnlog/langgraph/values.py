"""A graph's values as JSON in which `redact` can find text, and messages are only pointed at.

What JSON has no shape for is an object with the key "$", which names its kind.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from operator import attrgetter
from typing import Any

from langchain_core.messages import (
    BaseMessage,
    RemoveMessage,
    convert_to_messages,
    messages_from_dict,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

Spans = list[list[int]]
"""Runs of messages in the log, each as its first and last seq."""

_ATOMS = frozenset([str, int, bool, float, type(None)])
_PLAIN = _ATOMS - {float}
_ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool")
_SHORT = 8  # `redact` finds anything shorter only as a whole JSON string
_contents = attrgetter("__class__", "__dict__", "__pydantic_extra__")
_set = object.__setattr__


def as_message(value: Any) -> BaseMessage | None:
    """Return a message, or the one that `add_messages` will make of a dict that has its id."""
    if type(value) is not dict:
        return value if are_messages([value]) else None
    if "content" in value and "id" in value and value.get("role", value.get("type")) in _ROLES:
        try:
            return convert_to_messages([value])[0]
        except (ValueError, KeyError, TypeError):
            return None
    return None


def are_messages(value: Any) -> bool:
    return type(value) is list and all(
        issubclass(kind, BaseMessage) and kind is not RemoveMessage
        for kind in set(map(type, value))
    )


def are_equal(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Compare messages quickly. False also if they cannot be compared, as arrays cannot."""
    try:
        return list(map(_contents, these)) == list(map(_contents, those))
    except (AttributeError, ValueError):
        return False


def kind_of(node: Any) -> str | None:
    return node.get("$") if type(node) is dict else None


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    return value._asdict() if hasattr(value, "_asdict") else {}


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update=fields)
    if isinstance(value, tuple):
        return type(value)(**_fields(value) | fields)
    if isinstance(value, dict):  # what the serializer gives for a class that it may not load
        return value | fields
    value = copy.copy(value)
    for name, field in fields.items():
        _set(value, name, field)
    return value


def _within(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        value = list(value.values())
    for inner in value if isinstance(value, list | tuple | set) else _fields(value).values():
        yield from _within(inner)


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    return "$" not in value and {str}.issuperset(map(type, value))


def _holds_message(value: Any) -> bool:
    return any(as_message(inner) is not None for inner in _within(value))


def spans_in(node: Any) -> Iterator[list[int]]:
    """Yield every span that a dumped value points at."""
    if type(node) is dict:
        if "$" in node:
            yield from node.get("at", ())
            node = [inner for key, inner in node.items() if key != "at"]
        else:
            node = list(node.values())
    if type(node) is list:
        for inner in node:
            yield from spans_in(inner)


class Codec:
    """With no `point` and `fetch`, as within a message, any message is written out in full."""

    def __init__(
        self,
        serde: SerializerProtocol,
        point: Callable[[Sequence[BaseMessage]], Spans] | None = None,
        fetch: Callable[[Spans], list[BaseMessage]] | None = None,
    ) -> None:
        self.serde, self.point, self.fetch = serde, point, fetch

    def dump(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS and (kind is not float or math.isfinite(value)):
            return value
        if kind is dict and _PLAIN.issuperset(map(type, value.values())) and _has_plain_keys(value):
            if not (self.point and as_message(value)):
                return value.copy()
        elif isinstance(value, str) and type(same := self._round_trip(value)) is str:
            return same  # such as a message's `text`, which must stay readable in a block
        if self.point and (pointer := self._pointer(value, self.point)):
            return pointer
        if kind is list or kind is tuple:
            return [self.dump(item) for item in value]
        if kind is dict and _has_plain_keys(value):
            return {key: self.dump(item) for key, item in value.items()}
        if kind is dict and all(type(key) in _ATOMS for key in value):
            return {"$": "pairs", "pairs": self.dump(list(value.items()))}
        if kind is Send and getattr(value, "timeout", None) is None:
            return {"$": "send", "node": value.node, "arg": self.dump(value.arg)}
        if self.point and (held := {k: v for k, v in _fields(value).items() if _holds_message(v)}):
            shell = _with_fields(value, {name: [] for name in held})
            return {"$": "object", "shell": self._packed(shell), "fields": self.dump(held)}
        return self._packed(value)

    def _round_trip(self, value: Any) -> Any:
        return self.serde.loads_typed(self.serde.dumps_typed(value))

    def _pointer(self, value: Any, point: Callable[[Sequence[BaseMessage]], Spans]) -> Any:
        if are_messages(value) and value:
            return {"$": "messages", "at": point(value)}
        message = as_message(value)
        if message is None:
            return None
        pointer = {"$": "message", "at": point([message])}
        if message is not value:
            own = message.__dict__
            rest = {k: v for k, v in value.items() if k not in own or own[k] != v}
            pointer |= {"keys": list(value), "rest": Codec(self.serde).dump(rest)}
        return pointer

    def _packed(self, value: Any) -> dict[str, Any]:
        kind, packed = self.serde.dumps_typed(value)
        short = {word for word in _within(value) if isinstance(word, str) and len(word) < _SHORT}
        text = packed.decode(errors="surrogateescape")
        return {"$": "packed", "type": kind, "text": text, "short": sorted(short)}

    def load(self, node: Any) -> Any:
        """Return the value. A message that is gone is left out of a list, and elsewhere is None."""
        if type(node) is list:
            items = ((inner, self.load(inner)) for inner in node)
            return [item for inner, item in items if item is not None or not any(spans_in(inner))]
        if type(node) is not dict:
            return node
        match node.get("$"):
            case None:
                return {key: self.load(inner) for key, inner in node.items()}
            case "messages" if self.fetch:
                return self.fetch(node["at"])
            case "message" if self.fetch:
                message = next(iter(self.fetch(node["at"])), None)
                if message is None or "keys" not in node:
                    return message
                fields = message.__dict__ | self.load(node["rest"])
                return {key: fields.get(key) for key in node["keys"]}
            case "pairs":
                return {key: self.load(inner) for key, inner in node["pairs"]}
            case "send":
                return Send(node["node"], self.load(node["arg"]))
            case "object":
                return _with_fields(self.load(node["shell"]), self.load(node["fields"]))
        return self.serde.loads_typed((node["type"], node["text"].encode(errors="surrogateescape")))

    def dump_message(self, message: BaseMessage) -> dict[str, Any]:
        """Return a message in the `langchain` format: its own fields, less the empty ones."""
        fields = dict(message)
        data = {"type": message.type, "content": self.dump(message.content)}
        for name, value in fields.items():
            empty = value is None or (type(value) in (dict, list) and not value)
            if name not in data and (not empty or (name == "artifact" and value is not None)):
                data[name] = self.dump(value)
        if not type(message).__module__.startswith("langchain_core.messages"):
            emptied = {k: type(v)() for k, v in fields.items() if type(v) in (dict, list)}
            data["subclass"] = self._packed(_with_fields(message, emptied | {"content": ""}))
        return data

    def load_stored(self, data: dict[str, Any], format: str | None) -> BaseMessage | None:
        """Return a message of the log, whoever wrote it, or None if LangChain cannot read it."""
        if format in ("langchain", None):
            fields = data if "content" in data else data.get("kwargs") or data.get("data") or {}
            return self.load_message({"type": data.get("type")} | fields) if fields else None
        is_plain = data.keys() == {"role", "content"} and isinstance(data["content"], str)
        if is_plain or (format == "openai_chat" and "role" in data):
            return convert_to_messages([{"content": ""} | data])[0]
        return None

    def load_message(self, data: dict[str, Any]) -> BaseMessage:
        fields = self.load(data)
        shell = fields.pop("subclass", None)
        if isinstance(shell, BaseMessage):
            return shell.model_copy(update=fields)
        return messages_from_dict([{"type": fields["type"], "data": fields}])[0]
