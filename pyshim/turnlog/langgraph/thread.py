"""One thread's checkpoints, as records of its task.

A checkpoint and its pending writes share a key, so one read gets them all.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnlog import SeqMismatch, Stored, WrongState
from turnlog.langgraph.batch import TURN_ZERO, Batch, Line
from turnlog.langgraph.mirror import Mirror, Steps, loadable
from turnlog.langgraph.values import Codec, are_messages, kind_of, spans_in

MESSAGES, INPUT = "messages", "__start__"
_FLEETING = (INPUT, "__pregel_tasks")  # channels whose value lasts for one step
_LAST = "\U0010ffff"
_STRUCTURE = ("source", "step", "parents")  # the metadata that must outlive a redaction

_kept_alive: dict[int, "Thread"] = {}
"""By the id of a live message. One that a graph reuses for every thread thus keeps only one."""


def _key(namespace: str, checkpoint_id: str = "") -> str:
    digest = blake2b(namespace.encode(), digest_size=12).hexdigest() if namespace else ""
    return f"c {digest} {checkpoint_id}"


def config_of(thread_id: Any, namespace: str, checkpoint_id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": place}


@dataclass
class Run:
    """One run of a graph and its subgraphs. A `delete` after `read_seq` refuses its writes."""

    saves_at_exit: bool
    read_seq: int | None = None


@dataclass(slots=True)
class Saved:
    """A checkpoint's record, and the others under its key."""

    record: Stored
    others: list[Stored]

    @property
    def id(self) -> str:
        return str(self.record.meta["checkpoint"]["id"])

    def values(self) -> dict[str, Any]:
        nodes = self.record.meta["values"].items()
        return {name: found for name, node in nodes for found in _beside(self.record, node)}

    def writes(self) -> list[tuple[str, str, Any]]:
        """Return the first write to each of a task's slots, but the last error or interrupt."""
        slots: dict[tuple[str, int], tuple[str, str, list[Any]]] = {}
        for record in self.others:
            for index, (channel, node) in enumerate(record.meta.get("writes", ())):
                slot = (record.meta["task"], WRITES_IDX_MAP.get(channel, index))
                if slot[1] < 0 or slot not in slots:
                    slots[slot] = (record.meta["path"], channel, _beside(record, node))
        order = sorted(slots, key=lambda slot: (slots[slot][0], slot))
        return [(slot[0], slots[slot][1], node) for slot in order for node in slots[slot][2]]


def _beside(record: Stored, node: Any) -> list[Any]:
    """Return the value that a record's meta has or refers to, or none if it was redacted."""
    if kind_of(node) != "beside":
        return [node]
    return [record.data["beside"][node["index"]]] if record.data else []


def _grouped(records: list[Stored]) -> Iterator[Saved]:
    for _, group in groupby(records, lambda record: record.key):
        listed = list(group)
        if checkpoints := [record for record in listed if "checkpoint" in record.meta]:
            yield Saved(checkpoints[-1], listed)


def _kept_at(node: Any) -> int | None:
    return node["seq"] if kind_of(node) == "kept" else None


class Thread:
    def __init__(self, task_id: str, serde: SerializerProtocol, lock: Any) -> None:
        self.task_id, self.lock = task_id, lock
        self.mirror = Mirror(task_id, Codec(serde))
        self._line: Line | None = None
        """Of the root graph's latest checkpoint, or None if the log must be read first."""
        self._tip: str | None = None
        self._recent: dict[str, dict[str, Any]] = {}
        """By key, the meta of the checkpoints that the next ones will follow."""

    def _outlive(self, values: dict[str, Any]) -> None:
        """Stay alive while a run has these messages. Only the mirror knows one that is redacted."""
        if (messages := values.get(MESSAGES)) and are_messages(messages):
            last = id(messages[-1])
            if last not in _kept_alive:
                weakref.finalize(messages[-1], _kept_alive.pop, last, None)
            _kept_alive[last] = self

    def find(
        self, namespace: str | None, wanted: str | None, before: str | None, count: int | None
    ) -> Steps[list[Saved]]:
        """Return the latest checkpoints: at least `count`, if there are so many."""
        if namespace is None:
            first, last, count = "c ", "c!", None
        else:
            first, last = _key(namespace, wanted or ""), _key(namespace, wanted or before or _LAST)
        keys = count or 0
        while True:
            seq = self.mirror.seq
            records = yield from self.mirror.read(first, last, keys or None)
            if self.mirror.seq != seq or self.mirror.last_message is None:
                self._line, self._recent = None, {}
            found = [
                saved
                for saved in _grouped(records)
                if (not wanted or saved.id == wanted) and (not before or saved.id < before)
            ]
            if not count or len(found) >= count or len({record.key for record in records}) < keys:
                return sorted(found, key=lambda saved: saved.id, reverse=True)
            keys *= 2  # some of those had only writes

    def get(self, namespace: str, wanted: str | None) -> Steps[CheckpointTuple | None]:
        found = yield from self.find(namespace, wanted, None, 1)
        loaded = (yield from self.load(found[0])) if found else None
        if loaded:
            self._recent[_key(namespace, found[0].id)] = found[0].record.meta
            self._outlive(loaded.checkpoint["channel_values"])
        if not namespace and not wanted:
            self._tip, self._line = (
                (found[0].id, self._line_of(found[0])) if found else (None, Line())
            )
        return loaded

    def begin(self, run: Run, namespace: str, wanted: str | None) -> Steps[CheckpointTuple | None]:
        """Load for a run. If it will save only at its end, leave something for `delete` to find."""
        loaded = yield from self.get(namespace, wanted)
        run.read_seq = self.mirror.seq
        if run.saves_at_exit and not loaded:
            yield from self._write(lambda batch: batch.record("begun", {}), run, namespace, None)
        return loaded

    def metadata(self, saved: Saved) -> CheckpointMetadata:
        rest = self.mirror.codec.load((saved.record.data or {}).get("metadata", {}))
        return cast(
            CheckpointMetadata, self.mirror.codec.load(saved.record.meta["metadata"]) | rest
        )

    def load(self, saved: Saved) -> Steps[CheckpointTuple]:
        """Return a checkpoint, without any value that a redaction has removed."""
        meta, channels, writes = saved.record.meta, saved.values(), saved.writes()
        nodes = [*channels.values(), *(node for *_, node in writes)]
        seqs = [[seq, seq] for seq in map(_kept_at, nodes) if seq]
        kept = {e.seq: e.data["value"] for e in (yield from self.mirror.events(seqs)) if e.data}
        yield from self.mirror.fetch(spans_in([nodes, list(kept.values())]))
        codec = Codec(self.mirror.codec.serde, fetch=self.mirror.copies_at)

        def present(node: Any) -> Iterator[Any]:
            if (seq := _kept_at(node)) is None or seq in kept:
                yield codec.load(node if seq is None else kept[seq])

        values = {name: value for name, node in channels.items() for value in present(node)}
        return CheckpointTuple(
            config_of(self.task_id, meta["ns"], saved.id),
            cast(Checkpoint, codec.load(meta["checkpoint"]) | {"channel_values": values}),
            self.metadata(saved),
            config_of(self.task_id, meta["ns"], meta["parent"]) if meta["parent"] else None,
            [(task, channel, value) for task, channel, node in writes for value in present(node)],
        )

    def _line_of(self, saved: Saved, with_writes: bool = True) -> Line:
        node = saved.record.meta["values"].get(MESSAGES)
        entries = [entry for entry, _ in loadable(self.mirror.at(spans_in(node)))]
        metas = [
            r.meta for r in (saved.others if with_writes else [saved.record]) if "turn" in r.meta
        ]
        pending = self.mirror.at([seq, seq] for meta in metas for seq in meta.get("pending", ()))
        return Line(entries, pending, metas[-1]["turn"])

    def put(
        self,
        run: Run | None,
        namespace: str,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: dict[str, Any],
        changed: ChannelVersions,
    ) -> Steps[None]:
        key = _key(namespace, checkpoint["id"])
        values = checkpoint["channel_values"]
        self._outlive(values)
        meta: dict[str, Any] = {"ns": namespace, "parent": parent}

        def build(batch: Batch) -> None:
            old = self._recent.get(_key(namespace, parent or ""))
            versions = checkpoint["channel_versions"]
            nodes = {
                name: node
                for name, node in (old["values"] if old else {}).items()
                if old and name in values and name not in changed and kind_of(node) != "beside"
                if old["checkpoint"]["channel_versions"].get(name) == versions.get(name)
            }
            if not namespace:
                self._converse(batch, values, nodes)
                meta.update(turn=batch.line.turn_id, pending=[e.seq for e in batch.line.pending])
            beside: list[Any] = []
            for name, value in values.items():
                if name not in nodes:
                    nodes[name] = batch.keep(value, beside if name in _FLEETING else None)
            meta["values"] = nodes
            dump = self.mirror.codec.dump
            meta["checkpoint"] = dump(
                {k: v for k, v in checkpoint.items() if k != "channel_values"}
            )
            meta["metadata"] = dump({k: v for k, v in metadata.items() if k in _STRUCTURE})
            rest = dump({k: v for k, v in metadata.items() if k not in _STRUCTURE})
            batch.record(key, meta, {"metadata": rest, "beside": beside})

        line = yield from self._write(build, run, namespace, parent, checkpoint["id"])
        self._line = line
        if not namespace:
            self._line = line if checkpoint["id"] >= (self._tip or "") else None
            self._tip, self._recent = checkpoint["id"], {}
        self._recent[key] = meta

    @staticmethod
    def _converse(batch: Batch, values: dict[str, Any], nodes: dict[str, Any]) -> None:
        """Bring the conversation up to a checkpoint of the root graph."""
        messages, given = values.get(MESSAGES), values.get(INPUT)
        settled = MESSAGES in nodes and not batch.line.pending and not _is_off(batch.line)
        if not settled and are_messages(messages):
            nodes[MESSAGES] = {"$": "messages", "at": batch.settle(values[MESSAGES])}
        if isinstance(given, dict):
            batch.announce(given.get(MESSAGES))

    def put_writes(
        self, run: Run | None, namespace: str, at: str, writes: Sequence[Any], task: str, path: str
    ) -> Steps[None]:
        def build(batch: Batch) -> None:
            meta: dict[str, Any] = {"task": task, "path": path}
            if not namespace and at == self._tip and not _is_off(batch.line):
                known = len(batch.line.pending)
                for channel, value in writes:
                    if channel == MESSAGES:
                        batch.announce(value)
                if pending := [entry.seq for entry in batch.line.pending[known:]]:
                    meta |= {"turn": batch.line.turn_id, "pending": pending}
            beside: list[Any] = []
            meta["writes"] = [(channel, batch.keep(value, beside)) for channel, value in writes]
            batch.record(_key(namespace, at), meta, {"beside": beside})

        self._line = yield from self._write(build, run, namespace, at)

    def _write(
        self,
        build: Callable[[Batch], None],
        run: Run | None,
        namespace: str,
        parent: str | None,
        child: str | None = None,
    ) -> Steps[Line | None]:
        """Write a checkpoint (`child`) or `parent`'s writes, and again if the log has moved on."""
        whole_turns = False
        while True:
            if self._line is None:
                yield from self.get("", None)
                yield from self.mirror.find_last_message()
            line = self._line or Line()
            travelled = None
            is_root = child and not namespace
            if is_root and parent and ((self._tip not in (parent, child)) or _is_off(line)):
                try:
                    travelled = yield from self._travel(parent)
                except SeqMismatch:
                    continue
            elif parent and (child or not run) and _key(namespace, parent) not in self._recent:
                yield from self.get(namespace, parent)
            if self._line is None and not travelled:
                continue
            read_seq = run.read_seq if run else None
            if not run and parent and _key(namespace, parent) not in self._recent:
                read_seq = 0  # what it follows is not there, so any `delete` may have taken it
            yield from self.mirror.find_last_message()
            batch, self._line = Batch(self.mirror, travelled or line, whole_turns), None
            try:
                build(batch)
                yield from self.mirror.write(batch.events, read_seq)
            except BaseException as error:
                self.mirror.forget_unwritten()
                if isinstance(error, WrongState) and not whole_turns:
                    whole_turns = True  # a summary up to a seq is refused once anything is hidden
                elif not isinstance(error, SeqMismatch):
                    raise
            else:
                self.mirror.last_message = batch.last_message
                return None if batch.hides else batch.line

    def delete(self) -> Steps[None]:
        self._line = None
        yield lambda store: store.delete(self.task_id)
        yield from self.get("", None)

    def _travel(self, parent: str) -> Steps[Line | None]:
        """Show the conversation as far as an earlier checkpoint, and hide what came after it.

        If that is within a turn, all of the turn is hidden, and the batch begins a new version.
        """
        found = yield from self.find("", parent, None, 1)
        if not found:
            return None
        saved, turn_id = found[0], found[0].record.meta["turn"]
        everything = [[0, self.mirror.seq]]
        yield from self.mirror.fetch(everything, again=True)
        if any(e.rewound and e.turn_id == turn_id for e in self.mirror.entries.values()):
            yield from self._flip("switched", turn_id)
        log = [entry for _, entry in sorted(self.mirror.entries.items())]
        turns = list(dict.fromkeys([TURN_ZERO, *(e.turn_id for e in log if e.shown), turn_id]))
        place = turns.index(turn_id)
        if place and any(
            entry.turn_id == turn_id and entry.shown and entry.seq > saved.record.seq
            for entry in log
        ):
            place -= 1
        if place + 1 < len(turns):
            yield from self._flip("rewound", turns[place + 1])
        yield from self.load(saved)
        self._recent[_key("", parent)] = saved.record.meta
        line = self._line_of(saved, with_writes=False)
        return Line(line.entries, [entry for entry in line.pending if entry.shown], turns[place])

    def _flip(self, event_type: str, turn_id: str) -> Steps[None]:
        """Raise SeqMismatch if anyone else writes meanwhile, who may have shown another line."""
        self._line, seq = None, self.mirror.seq
        flip = {"event_type": event_type, "data": {"turn_id": turn_id}}
        yield lambda store: store.append_events(self.task_id, [flip], expected_seq=seq)
        yield from self.mirror.read(None, None, None)
        if self.mirror.seq != seq + 1:
            raise SeqMismatch(f"task {self.task_id} is at seq {self.mirror.seq}, not {seq + 1}")


def _is_off(line: Line) -> bool:
    """Return whether someone has hidden the turn that the graph is in."""
    return any(entry.rewound for entry in line.entries[-1:] + line.pending)
