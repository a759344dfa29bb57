"""A checkpoint as it is stored. It and its pending writes share a key, so one read gets them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP

from turnlog import Stored
from turnlog.langgraph.values import kind_of


def key_of(namespace: str, checkpoint_id: str = "") -> str:
    digest = blake2b(namespace.encode(), digest_size=12).hexdigest() if namespace else ""
    return f"c {digest} {checkpoint_id}"


def as_stored(seq: int, key: str, meta: dict[str, Any], data: Any) -> Stored:
    return Stored(seq, "~0", "record", key, None, data, meta, False, None, None)


def kept_at(node: Any) -> int | None:
    return node["seq"] if kind_of(node) == "kept" else None


def is_replayed(node: Any) -> bool:
    """Whether the graph makes these messages from earlier writes, as a `DeltaChannel` does."""
    return kind_of(node) == "messages" and "replayed" in node


def _beside(record: Stored, node: Any) -> list[Any]:
    """Return the value that a record's meta has or refers to, or none if it was redacted."""
    if kind_of(node) != "beside":
        return [node]
    return [record.data["beside"][node["index"]]] if record.data else []


def writes_in(records: Iterable[Stored]) -> list[tuple[str, str, Any]]:
    """Return the first write to each of a task's slots, but the last error or interrupt."""
    slots: dict[tuple[str, int], tuple[str, str, list[Any]]] = {}
    for record in records:
        for index, (channel, node) in enumerate(record.meta.get("writes", ())):
            slot = (record.meta["task"], WRITES_IDX_MAP.get(channel, index))
            if slot[1] < 0 or slot not in slots:
                slots[slot] = (record.meta["path"], channel, _beside(record, node))
    order = sorted(slots, key=lambda slot: (slots[slot][0], slot))
    return [(slot[0], slots[slot][1], node) for slot in order for node in slots[slot][2]]


@dataclass(slots=True)
class Saved:
    """A checkpoint's record, and all those under its key."""

    record: Stored
    others: list[Stored]

    @property
    def id(self) -> str:
        return str(self.record.meta["checkpoint"]["id"])

    def values(self) -> dict[str, Any]:
        nodes = self.record.meta["values"].items()
        return {name: found for name, node in nodes for found in _beside(self.record, node)}

    def has(self, channel: str) -> bool:
        """Whether the graph finds the channel's value here, and need not replay any writes."""
        values = self.record.meta["values"]
        return channel in values and not is_replayed(values[channel])


def grouped(records: list[Stored]) -> Iterator[Saved]:
    for _, group in groupby(records, lambda record: record.key):
        listed = list(group)
        if checkpoints := [record for record in listed if "checkpoint" in record.meta]:
            yield Saved(checkpoints[-1], listed)
