"""One thread's checkpoints, as records of its task."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnlog import SeqMismatch, Stored, WrongState
from turnlog._shared.held import END_OF_LOG
from turnlog.langgraph.batch import INTERRUPT, Batch, Diverges, Line, Run
from turnlog.langgraph.channels import (
    as_messages,
    folded,
    is_transcript,
    whole_transcript,
    without_snapshot,
)
from turnlog.langgraph.mirror import TURN_ZERO, Entry, Mirror, answer, loadable, spans_of
from turnlog.langgraph.saved import (
    Saved,
    as_stored,
    grouped,
    is_replayed,
    kept_at,
    key_of,
    writes_in,
)
from turnlog.langgraph.values import Codec, are_messages, kind_of, spans_in

MESSAGES, INPUT = "messages", "__start__"
_FLEETING = (INPUT, "__pregel_tasks")  # channels whose value lasts for one step
_LAST = "\U0010ffff"
_STRUCTURE = ("source", "step", "parents")  # the metadata that must outlive a redaction
_IMPORTED = "00000000-0000-6000-8000-000000000000"  # the checkpoint of a history that was there
_FIRST_PAGE = 16

_kept_alive: dict[int, "Thread"] = {}
"""By the id of a live message. One that a graph reuses for every thread thus keeps only one."""


def config_of(thread_id: Any, namespace: str, checkpoint_id: str) -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": place}


@dataclass(slots=True)
class _Replay:
    """A channel's last stored value before a checkpoint, if it has one, and the writes since."""

    checkpoint_id: str
    seed: list[Any] = field(default_factory=list)
    writes: list[tuple[str, str, Any]] = field(default_factory=list)


class Thread:
    def __init__(self, store: Any, task_id: str, serde: SerializerProtocol, lock: Any) -> None:
        self.store, self.task_id, self.lock = store, task_id, lock
        self.mirror = Mirror(store, task_id, Codec(serde))
        self._codec = Codec(serde, fetch=self.mirror.copies_at)
        self._line: Line | None = None
        """Of the root graph's latest checkpoint, or None if the log must be read first."""
        self._tip: str | None = None
        self._recent: dict[str, dict[str, Any]] = {}
        """By key, the meta of the checkpoints that the next ones will follow."""
        self._noted: dict[str, list[Stored]] = {}
        """By checkpoint id, the root graph's writes. They may come before their checkpoint."""
        self._replays: dict[tuple[str, str], _Replay] = {}
        self._imported: Stored | None = None
        """The first checkpoint of a history that was there before the graph, until it is stored."""

    def _outlive(self, messages: Any) -> None:
        """Stay alive while a run has these messages. Only the mirror knows one that is redacted."""
        if messages and type(messages) is list and are_messages(messages[-1:]):
            last = id(messages[-1])
            if last not in _kept_alive:
                weakref.finalize(messages[-1], _kept_alive.pop, last, None)
            _kept_alive[last] = self

    async def find(
        self, namespace: str | None, wanted: str | None, before: str | None, count: int | None
    ) -> list[Saved]:
        """Return the latest checkpoints: at least `count`, if there are so many."""
        if namespace is None:
            first, last, count = "c ", "c!", None
        else:
            first = key_of(namespace, wanted or "")
            last = key_of(namespace, wanted or before or _LAST)
        keys = count or 0
        while True:
            changes = self.mirror.changes
            records = await self.mirror.read(first, last, keys or None)
            if self.mirror.changes != changes:
                self._line, self._recent, self._replays = None, {}, {}
            found = [
                saved
                for saved in grouped(records)
                if (not wanted or saved.id == wanted) and (not before or saved.id < before)
            ]
            if not count or len(found) >= count or len({record.key for record in records}) < keys:
                return sorted(found, key=lambda saved: saved.id, reverse=True)
            keys *= 2  # some of those had only writes

    async def get(self, namespace: str, wanted: str | None) -> CheckpointTuple | None:
        """Load a checkpoint. The root graph's latest also has what others have added since."""
        found = await self.find(namespace, wanted, None, 1)
        if not namespace and wanted in (None, _IMPORTED):
            self._imported = None
            found = found or await self._history_before_the_graph()
        if not found:
            if not namespace and not wanted:
                self._tip, self._line = None, Line()
            return None
        saved, whole = found[0], None
        if not namespace:
            line = await self._line_of(saved)
            if not wanted or (line.added and await self._is_latest(saved)):
                self._tip, self._line = saved.id, line
                whole = line.whole() if line.added else None
            self._noted[saved.id] = list(saved.others)
        self._recent[key_of(namespace, saved.id)] = saved.record.meta
        loaded = await self.load(saved, whole)
        self._outlive(loaded.checkpoint["channel_values"].get(MESSAGES))
        return loaded

    async def _is_latest(self, saved: Saved) -> bool:
        return [s.id for s in (await self.find("", None, None, 1))[:1]] == [saved.id]

    async def _history_before_the_graph(self) -> list[Saved]:
        if not (entries := await self.mirror.shown_after(0)):
            return []
        checkpoint = {"v": 4, "id": _IMPORTED, "ts": "1970-01-01T00:00:00+00:00"}
        meta = {
            "ns": "",
            "parent": None,
            "turn": entries[-1].turn_id,
            "values": {MESSAGES: {"$": "messages", "at": spans_of(entries)}},
            "checkpoint": checkpoint | {"channel_versions": {MESSAGES: 1}, "versions_seen": {}},
            "metadata": {"source": "update", "step": -1, "parents": {}},
        }
        self._imported = as_stored(self.mirror.seq, key_of("", _IMPORTED), meta, {})
        return [Saved(self._imported, [self._imported])]

    async def begin(self, run: Run, namespace: str, wanted: str | None) -> CheckpointTuple | None:
        """Load for a run. If it will save only at its end, leave something for `delete` to find."""
        loaded = await self.get(namespace, wanted)
        run.read_seq = self.mirror.seq
        if not namespace:
            run.stored = loaded.checkpoint["id"] if loaded else ""
        if self._line and loaded and not namespace:
            others = await self.mirror.shown_after(0) if self._imported else self._line.added
            self.mirror.require_readable(others)
            for task, channel, value in loaded.pending_writes or ():
                if channel == INTERRUPT:
                    run.asked[task] = self._line.calls_to_approve(value)
        if self._imported and not namespace:
            await self.write(lambda batch: None, run, "", _IMPORTED)
        elif run.saves_at_exit and not loaded:
            await self.write(lambda batch: batch.record("begun", {}), run, namespace, None)
        return loaded

    def metadata(self, saved: Saved) -> CheckpointMetadata:
        rest = self._codec.load((saved.record.data or {}).get("metadata", {}))
        return cast(CheckpointMetadata, self._codec.load(saved.record.meta["metadata"]) | rest)

    async def _loaded(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Give each label the value of its node. Leave out what a redaction has removed."""
        seqs = [[seq, seq] for _, node in pairs if (seq := kept_at(node))]
        kept = {e.seq: e.data["value"] for e in await self.mirror.events(seqs) if e.data}
        pairs = [
            (label, kept[seq] if seq else node)
            for label, node in pairs
            if (seq := kept_at(node)) is None or seq in kept
        ]
        await self.mirror.fetch(spans_in([node for _, node in pairs]))
        return [(label, self._codec.load(node)) for label, node in pairs]

    async def load(self, saved: Saved, whole: list[Entry] | None = None) -> CheckpointTuple:
        """`whole` stands for its messages, if others have added to them."""
        meta, channels = saved.record.meta, saved.values()
        spans = list(spans_in(channels.get(MESSAGES)))
        if whole:
            channels[MESSAGES] = {"$": "messages", "at": spans_of(whole)}
        elif is_replayed(channels.get(MESSAGES)):
            await self.mirror.fetch(spans)
            if not any(entry.gone for entry in self.mirror.at(spans)):
                del channels[MESSAGES]
        writes = [((task, channel), node) for task, channel, node in writes_in(saved.others)]
        loaded = await self._loaded([*channels.items(), *writes])
        values = {name: value for name, value in loaded if type(name) is str}
        return CheckpointTuple(
            config_of(self.task_id, meta["ns"], saved.id),
            cast(Checkpoint, self._codec.load(meta["checkpoint"]) | {"channel_values": values}),
            self.metadata(saved),
            config_of(self.task_id, meta["ns"], meta["parent"]) if meta["parent"] else None,
            [(*label, value) for label, value in loaded if type(label) is tuple],
        )

    async def history(
        self, namespace: str, wanted: str | None, channel: str, is_loaded: bool = False
    ) -> dict[str, Any]:
        """Return what a `DeltaChannel` makes its value from. A run's load has just caught up."""
        replay = self._replays.get((namespace, channel))
        if not (is_loaded and replay and replay.checkpoint_id == wanted):
            page = await self.find(namespace, None, wanted and wanted + " ", 1)
            if not page or wanted not in (None, page[0].id):
                return {"writes": []}
            replay = await self._replay(page, namespace, channel)
            self._replays[namespace, channel] = replay
        writes = [((task, channel), node) for task, _, node in replay.writes]
        loaded = await self._loaded([*((None, node) for node in replay.seed), *writes])
        history: dict[str, Any] = {"writes": [(*at, v) for at, v in loaded if at and v is not None]}
        if loaded and not loaded[0][0]:
            history["seed"] = loaded[0][1]
        if channel == MESSAGES and loaded:
            self._outlive(last if type(last := loaded[-1][1]) is list else [last])
        return history

    async def _replay(self, page: list[Saved], namespace: str, channel: str) -> _Replay:
        """Go back from a page's first checkpoint, to a value or to where the last walk began."""
        saved, ancestors = page[0], {saved.id: saved for saved in page}
        replay, known = _Replay(saved.id), self._replays.get((namespace, channel))
        while parent := saved.record.meta["parent"]:
            if known and known.checkpoint_id == saved.id:
                return _Replay(replay.checkpoint_id, known.seed, known.writes + replay.writes)
            if parent not in ancestors:
                page = await self.find(
                    namespace, None, parent + " ", max(2 * len(page), _FIRST_PAGE)
                )
                ancestors = {saved.id: saved for saved in page}
                if parent not in ancestors:
                    break
            saved = ancestors[parent]
            replay.writes[:0] = [write for write in writes_in(saved.others) if write[1] == channel]
            if saved.has(channel):
                replay.seed = [node for name, node in saved.values().items() if name == channel]
                break
        return replay

    async def _line_of(self, saved: Saved) -> Line:
        meta = saved.record.meta
        node = meta["values"].get(MESSAGES)
        spans = list(spans_in(node))
        metas = [record.meta for record in saved.others if "turn" in record.meta]
        announced = [[seq, seq] for meta in metas for seq in meta.get("pending", ())]
        unseen = [[seq, seq] for seq in meta.get("unseen", ())]
        rest = [[last, END_OF_LOG] for _, last in spans[-1:]]  # so that a span can be extended
        await self.mirror.fetch(spans + announced + unseen + rest)
        stored, pending = self.mirror.at(spans), self.mirror.at(announced)
        line = Line([entry for entry, _ in loadable(stored)], pending, metas[-1]["turn"])
        line.as_saved = not any(entry.gone for entry in stored)
        if kind_of(node) != "messages" and MESSAGES in meta["checkpoint"]["channel_versions"]:
            await self._recover(saved, line)
        elif not self._is_off(line):
            later = await self.mirror.shown_after(saved.record.seq)
            earlier = [entry for entry in self.mirror.at(unseen) if entry.stands]
            line.added = earlier + [entry for entry in later if entry not in pending]
        return line

    async def _recover(self, saved: Saved, line: Line) -> None:
        """Release 0.2 showed only the questions of a `DeltaChannel`. The next put mends that."""
        if saved.has(MESSAGES):
            values = await self._loaded([(MESSAGES, saved.values().get(MESSAGES))])
            history: dict[str, Any] = {"seed": values[0][1] if values else None, "writes": []}
        else:
            history = await self.history("", saved.id, MESSAGES)
        seed = as_messages(without_snapshot(history.get("seed")) or [])
        line.messages = folded(seed, [update for *_, update in history["writes"]])
        line.entries = [e for e in self.mirror.match(line.messages, []) if e and e.shown]
        line.as_saved = False

    async def put(
        self,
        run: Run | None,
        namespace: str,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: dict[str, Any],
        changed: ChannelVersions,
    ) -> None:
        key, versions = key_of(namespace, checkpoint["id"]), checkpoint["channel_versions"]
        self._outlive(checkpoint["channel_values"].get(MESSAGES))
        meta: dict[str, Any] = {"ns": namespace, "parent": parent}
        noted: list[Stored] = []

        def build(batch: Batch) -> None:
            old = self._recent.get(key_of(namespace, parent or ""))
            earlier = old["values"] if old else {}
            values = {
                name: self._whole(name, value, earlier.get(name))
                for name, value in checkpoint["channel_values"].items()
            }
            nodes = {
                name: node
                for name, node in earlier.items()
                if old and name in values and name not in changed and kind_of(node) != "beside"
                if old["checkpoint"]["channel_versions"].get(name) == versions.get(name)
                and not is_replayed(node)
            }
            if not namespace:
                if MESSAGES in versions and MESSAGES not in values:
                    nodes[MESSAGES] = self._fold(batch, parent, earlier.get(MESSAGES))
                elif values.get(MESSAGES) is not None:
                    nodes[MESSAGES] = _settled(batch, values[MESSAGES], nodes.get(MESSAGES))
                if isinstance(given := values.get(INPUT), dict):
                    batch.announce(given.get(MESSAGES))
                meta.update(turn=batch.line.turn_id, pending=[e.seq for e in batch.line.pending])
                if unseen := batch.line.added + batch.unseen:
                    meta["unseen"] = [entry.seq for entry in unseen]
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
            early = run.early.get(checkpoint["id"], ()) if run else ()
            noted[:] = [_note(batch, key, True, *writes) for writes in early]

        await self.write(build, run, namespace, parent, checkpoint["id"])
        if not namespace:
            self._extend_replays(parent or "", checkpoint["id"])
            self._line = self._line if checkpoint["id"] >= (self._tip or "") else None
            self._tip, self._recent = checkpoint["id"], {}
            self._noted = {at: noted for at, noted in self._noted.items() if at >= checkpoint["id"]}
            self._noted.setdefault(checkpoint["id"], []).extend(noted)
            if run and run.stored is not None:
                run.stored = checkpoint["id"]
                run.early.pop(run.stored, None)
        self._recent[key] = meta

    def _extend_replays(self, parent: str, child: str) -> None:
        """Take what the root graph replays one checkpoint on, so that no load has to read it."""
        values = self._recent.get(key_of("", parent), {}).get("values")
        for (namespace, channel), replay in self._replays.items():
            if not namespace and replay.checkpoint_id == parent and values is not None:
                if channel in values and not is_replayed(values[channel]):
                    replay.seed, replay.writes = [values[channel]], []
                replay.writes += [
                    w for w in writes_in(self._noted.get(parent, ())) if w[1] == channel
                ]
                replay.checkpoint_id = child

    def _whole(self, name: str, value: Any, earlier: Any) -> Any:
        if not is_transcript(value):
            return value
        return whole_transcript(name, value, [e.message for e in self.mirror.at(spans_in(earlier))])

    def _fold(self, batch: Batch, parent: str | None, earlier: Any) -> Any:
        """Follow a `DeltaChannel`, whose value is the parent's with the parent's writes."""
        line, noted = batch.line, writes_in(self._noted.get(parent or "", ()))
        updates = [self._codec.load(node) for _, channel, node in noted if channel == MESSAGES]
        replayed = {"replayed": True} if line.as_saved and not line.added else {}
        if replayed and earlier and not updates and not line.pending:
            return earlier | replayed
        return {"$": "messages", "at": batch.settle(folded(line.loaded(), updates))} | replayed

    async def put_writes(
        self, run: Run | None, namespace: str, at: str, writes: Sequence[Any], task: str, path: str
    ) -> None:
        if run and run.stored is not None and not namespace and at > run.stored:
            run.early.setdefault(at, []).append((writes, task, path))
            return
        noted: list[Stored] = []

        def build(batch: Batch) -> None:
            is_tip = not namespace and at == self._tip and not self._is_off(batch.line)
            noted[:] = [_note(batch, key_of(namespace, at), is_tip, writes, task, path)]

        await self.write(build, run, namespace, at)
        if not namespace:
            self._noted.setdefault(at, []).extend(noted)
        for channel, _ in writes:
            if at < self._replays.get((namespace, channel), _Replay("")).checkpoint_id:
                del self._replays[namespace, channel]

    async def write(
        self,
        build: Callable[[Batch], None],
        run: Run | None,
        namespace: str,
        parent: str | None,
        child: str | None = None,
    ) -> None:
        """Write a checkpoint (`child`) or `parent`'s writes, and again if the log has moved on."""
        whole_turns, line = False, None
        while True:
            try:
                line = line or await self._line_for(run, namespace, parent, child)
            except SeqMismatch:
                continue
            read_seq = run.read_seq if run else None
            if not run and parent and key_of(namespace, parent) not in self._recent:
                read_seq = 0  # what it follows is not there, so any `delete` may have taken it
            batch = Batch(self.mirror, line, whole_turns, run or Run())
            self._line = line = None
            try:
                if self._imported and parent == _IMPORTED:
                    batch.record(key_of("", _IMPORTED), self._imported.meta)
                build(batch)
                if batch.events:
                    await self.mirror.write(batch.events, read_seq)
            except BaseException as error:
                self.mirror.forget_unwritten()
                if isinstance(error, Diverges):
                    line = await self._make_room(error)
                elif isinstance(error, WrongState) and not whole_turns:
                    whole_turns = True  # a summary up to a seq is refused once anything is hidden
                elif not isinstance(error, SeqMismatch):
                    raise
            else:
                self._imported = None
                batch.line.added += batch.unseen
                self._line = None if batch.hides else batch.line
                return

    async def _line_for(
        self, run: Run | None, namespace: str, parent: str | None, child: str | None
    ) -> Line:
        """Return the line that a write goes on from, and show it if another one is shown."""
        while True:
            if self._line is None:
                await self.get("", None)
            if self._line and self._imported and not parent:  # it came after the run began
                self._line = Line(added=self._line.whole())
            line = self._line or Line()
            is_off = self._tip not in (parent, child) or self._is_off(line)
            if child and parent and not namespace and is_off:
                if found := await self.find("", parent, None, 1):
                    return await self.go_back(found[0])
            elif parent and (child or not run) and key_of(namespace, parent) not in self._recent:
                await self.get(namespace, parent)
            if self._line is not None:
                return self._line

    async def delete(self) -> None:
        self._line, self._noted = None, {}
        await answer(self.store.delete(self.task_id))
        await self.get("", None)

    async def go_back(self, saved: Saved | None) -> Line:
        """Show the conversation as far as a checkpoint, or none of it."""
        if saved is None:
            return await self._branch(TURN_ZERO, 0, Line())
        meta, line = saved.record.meta, (await self._line_of(saved))
        line.added, self._noted[saved.id] = [], list(saved.others)
        await self.mirror.fetch(spans_in([node for *_, node in writes_in(saved.others)]))
        turn_id, seq = meta["turn"], saved.record.seq
        if given := self.mirror.at([seq, seq] for seq in meta.get("pending", ())):
            turn_id, seq = given[0].turn_id, given[0].seq - 1
        line = await self._branch(turn_id, seq, line)
        self._recent[key_of("", saved.id)] = meta
        return line

    async def _make_room(self, error: Diverges) -> Line | None:
        """Hide all from a message on that the graph has changed. None if the log has moved on."""
        try:
            return await self._branch(error.at.turn_id, error.at.seq - 1, error.line)
        except SeqMismatch:
            return None

    async def _branch(self, turn_id: str, through_seq: int, line: Line) -> Line:
        """Return what is then shown of a line. SeqMismatch: someone may have shown another."""
        self._line, before, messages = None, self.mirror.seq, line.loaded()
        seq = await answer(
            self.store.branch(self.task_id, turn_id, through_seq, expected_seq=before)
        )
        await self.mirror.read(None, None, None)
        if self.mirror.seq != seq:
            self._recent, self._replays = {}, {}
            raise SeqMismatch(f"task {self.task_id} is at seq {self.mirror.seq}, not {seq}")
        await self.mirror.shown_after(0)
        entries, last_turn = self.mirror.shown_from(line.entries + line.added + line.pending)
        return Line(entries, [], last_turn, as_saved=False, messages=messages)

    def _is_off(self, line: Line) -> bool:
        """Return whether someone has hidden the turn that the graph is in."""
        last = [self.mirror.said_as(entry) for entry in line.entries[-1:] + line.pending]
        return any(entry.rewound for entry in last)


def _note(
    batch: Batch, key: str, is_tip: bool, writes: Sequence[Any], task: str, path: str
) -> Stored:
    """Store a task's writes. At the root graph's latest checkpoint, the user sees them at once."""
    meta: dict[str, Any] = {"task": task, "path": path}
    if is_tip or task in batch.run.asked:
        batch.decide(task, dict(writes))
    if is_tip:
        known = len(batch.line.pending)
        for channel, value in writes:
            if channel == MESSAGES and not batch.run.saves_at_exit:  # else they come in any order
                batch.announce(value)
        if pending := [entry.seq for entry in batch.line.pending[known:]]:
            meta |= {"turn": batch.line.turn_id, "pending": pending}
    beside: list[Any] = []
    meta["writes"] = [(channel, batch.keep(value, beside)) for channel, value in writes]
    batch.record(key, meta, {"beside": beside})
    return as_stored(0, key, meta, {"beside": beside})


def _settled(batch: Batch, value: Any, unchanged: Any) -> Any:
    """Bring the conversation up to the root graph's messages, and return where they are."""
    line, value = batch.line, without_snapshot(value)
    if unchanged and line.as_saved and not (line.pending or line.added):
        return unchanged
    messages: list[BaseMessage] = as_messages(value)
    return {"$": "messages", "at": batch.settle(messages)}
