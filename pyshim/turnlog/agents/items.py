"""A session's items: the messages in the log, or what the SDK's compaction has made of them.

A compaction is one record, which lists the items that stand for the messages up to a seq. It points
at those that are in the log, and changes neither what the user sees nor `context`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile
from typing import Any, Final, Self

from turnlog import Stored, WrongState
from turnlog._shared.held import copier, stands

FORMAT: Final = "openai_responses"
KEY = "openai_agents"

Event = dict[str, Any]


@dataclass
class Item:
    """An input item, and the seq of the message that holds it, if one does."""

    value: Any
    seq: int | None = None
    problem: str | None = None

    @cached_property
    def copy(self) -> Callable[[], Any]:
        """Make a copy for the SDK, which may change it."""
        if self.problem:
            raise WrongState(self.problem)
        return copier(self.value)


def _item(message: Stored) -> Item:
    data = message.data
    if message.placeholder is not None:
        return Item({"role": "assistant", "content": message.placeholder}, message.seq)
    is_plain = data.keys() == {"role", "content"} and isinstance(data["content"], str)
    if is_plain or (message.format == FORMAT and data.get("object") != "response"):
        return Item(data, message.seq)
    problem = (
        f"the message at seq {message.seq} is not a Responses input item:"
        ' read this conversation with context(task_id, "openai_responses")'
    )
    return Item(data, message.seq, problem)


def _has_item(message: Stored) -> bool:
    """A response with no output is what is left of an outdated compaction item."""
    return stands(message) and message.data != {"object": "response", "output": []}


def unpaired_calls(items: Sequence[Any]) -> tuple[list[str], list[str]]:
    """Return the ids of the calls that have no output here, and of the outputs that have no call.

    The Runner stores a call together with its output, unless it stops to ask for approval.
    """
    called, answered = (
        [item["call_id"] for item in items if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    return [id for id in called if id not in answered], [id for id in answered if id not in called]


def _as_blocks(content: Any) -> Any:
    return [{"text": content, "type": "input_text"}] if isinstance(content, str) else content


def _identity(value: Any) -> str:
    """Compaction gives a message back with a new id, and its string as a block."""
    said = [value["role"], _as_blocks(value["content"])] if _is_message(value) else value
    return json.dumps(said, sort_keys=True)


def _is_message(value: Any) -> bool:
    return "role" in value and "content" in value


def _pointer(value: Any, source: Item | None) -> dict[str, Any]:
    """How a record names an item: by a message if one has its content, with whatever differs."""
    if source is None:
        return {"item": value}
    if value == source.value:
        return {"seq": source.seq}
    content = value["content"]
    if content == source.value["content"]:
        return {"seq": source.seq, "item": value | {"content": None}}
    if isinstance(content, str):
        return {"seq": source.seq, "item": value | {"content": None}, "as": "string"}
    return {"seq": source.seq, "item": value | {"content": None}, "as": "blocks"}


def _followed(pointer: dict[str, Any], messages: dict[int, Item]) -> Item:
    if "seq" not in pointer:
        return Item(pointer["item"])
    source = messages[pointer["seq"]]
    if "item" not in pointer or not _is_message(source.value):
        return source
    content = source.value["content"]
    if pointer.get("as") == "blocks":
        content = _as_blocks(content)
    elif pointer.get("as") == "string":
        content = _as_blocks(content)[0]["text"]
    return Item(pointer["item"] | {"content": content}, source.seq)


@dataclass(frozen=True)
class Items:
    """A task as a session. See `turnlog._shared.held.View`."""

    messages: dict[int, Item] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    record: Stored | None = None

    def keys(self, after_seq: int) -> tuple[str, str]:
        return KEY, KEY

    def extended(self, messages: list[Stored], records: list[Stored]) -> Self:
        new = {message.seq: _item(message) for message in messages if _has_item(message)}
        standing = self.messages | new
        record = records[-1] if records else None
        if record is None or record.data is None:
            return type(self)(standing, list(standing.values()))
        if self.record is not None and self.record.seq == record.seq:
            return type(self)(standing, [*self.items, *new.values()], record)
        items = [_followed(pointer, standing) for pointer in record.data["items"]]
        later = [item for seq, item in standing.items() if seq > record.seq]
        return type(self)(standing, items + later, record)

    def latest(self, limit: int | None) -> list[Item]:
        return self.items if limit is None else self.items[max(len(self.items) - limit, 0) :]

    def ends_with(self, items: list[Item]) -> bool:
        last = self.latest(len(items))
        return [(i.seq, i.value) for i in last] == [(i.seq, i.value) for i in items]

    def replaced(
        self, start: int, output: Sequence[Any], is_expired: Callable[[Any], bool] | None = None
    ) -> Event:
        """The record that puts `output` in place of the items from `start` on."""
        kept = [item.value for item in self.items[:start]]
        values = [*(dropwhile(is_expired, kept) if is_expired else kept), *output]
        sources = {_identity(item.value): item for item in self.messages.values()}
        pointers = [_pointer(value, sources.get(_identity(value))) for value in values]
        meta = {"key": KEY, "replace": True, "summary": True, "covers": True}
        return {"event_type": "record", "meta": meta, "data": {"items": pointers}}

    def popped(self) -> Event:
        """The event that takes the last item away."""
        seq = self.items[-1].seq
        if self.record is None or (seq is not None and seq > self.record.seq):
            return {"event_type": "retracted", "data": {"seq": seq}}
        return self.replaced(len(self.items) - 1, [])
