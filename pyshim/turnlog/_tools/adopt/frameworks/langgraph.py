"""LangGraph's `PostgresSaver`. A thread's checkpoints are put again, in the order of their ids."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener

from turnlog import AsyncStore, InvalidInput, NotFound
from turnlog._shared.held import original_time
from turnlog._tools.adopt.frameworks.source import Conversation, Source, require_same
from turnlog.langgraph import TurnlogSaver

# PostgresSaver.list would hold all of a thread's states at once, and tells no task's path.
_STEPS = """
    SELECT c.checkpoint_ns, c.checkpoint_id, c.parent_checkpoint_id,
           (c.checkpoint ->> 'ts')::timestamptz,
           (SELECT json_object_agg(w.task_id, w.task_path) FROM checkpoint_writes w
            WHERE w.thread_id = c.thread_id AND w.checkpoint_ns = c.checkpoint_ns
              AND w.checkpoint_id = c.checkpoint_id)
    FROM checkpoints c WHERE c.thread_id = %s ORDER BY c.checkpoint_id COLLATE "C"
"""


class _Step(NamedTuple):
    namespace: str
    id: str
    parent: str | None
    at: datetime
    task_paths: dict[str, str] | None


class Reader(Source):
    name = "LangGraph"
    id_column = "thread_id"
    # Of all writes, only those with a negative index are ever replaced.
    version_query = """
        SELECT sum(hashtextextended(checkpoint_id, 0)) FROM checkpoints WHERE thread_id = %(id)s
        UNION ALL
        SELECT sum(hashtextextended(concat_ws(
            ' ', checkpoint_id, task_id, idx, CASE WHEN idx < 0 THEN sha256(blob) END), 0))
        FROM checkpoint_writes WHERE thread_id = %(id)s
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._saver = PostgresSaver(self.connection)
        self._classes: list[SerdeEvent] = []
        self._stop_listening = register_serde_event_listener(self._classes.append)

    async def close(self) -> None:
        self._stop_listening()

    async def read(self, id: str) -> Conversation:
        steps = [_Step(*row) for row in self.rows(_STEPS, [id])]
        return _Thread(self, id, steps, min(step.at for step in steps))

    def load(self, config: RunnableConfig) -> CheckpointTuple:
        """LangGraph makes a dict or None of an object whose class it cannot load. Keep neither."""
        self._classes.clear()
        saved = self._saver.get_tuple(config)
        for met in self._classes:
            _require_loaded(met)
        if saved is None:
            raise NotFound("one of its checkpoints is gone")
        return saved


def _require_loaded(met: SerdeEvent) -> None:
    name = f"{met['module']}.{met['name']}"
    if met["kind"].endswith("blocked"):
        raise InvalidInput(f"its state holds a {name}, which LangGraph's strict mode blocks")
    try:
        getattr(import_module(met["module"]), met["name"])
    except (ImportError, AttributeError):
        raise InvalidInput(
            f"its state holds a {name}, which cannot be imported: put it on PYTHONPATH"
        ) from None


def _by_task(saved: CheckpointTuple | None) -> dict[tuple[str, bool], list[tuple[str, Any]]]:
    """Errors and interrupts go apart, since a task's other writes are known by their place."""
    writes = defaultdict(list)
    for task, channel, value in (saved and saved.pending_writes) or ():
        writes[task, channel in WRITES_IDX_MAP].append((channel, value))
    return writes


@dataclass
class _Thread(Conversation):
    source: Reader
    id: str
    steps: list[_Step]
    began: datetime

    def _config(self, namespace: str = "", checkpoint_id: str | None = None) -> RunnableConfig:
        place = {"thread_id": self.id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
        return {"configurable": place}

    def survey(self) -> None:
        for step in self.steps:
            self.source.load(self._config(step.namespace, step.id))

    async def extends(self, store: AsyncStore) -> bool:
        last = await TurnlogSaver(store).aget_tuple(self._config())
        return last is None or any(step.id == last.checkpoint["id"] for step in self.steps)

    async def copy(self, store: AsyncStore) -> None:
        saver = TurnlogSaver(store)
        was_begun = await saver.aget_tuple(self._config()) is not None
        # A checkpoint's writes were made by the step that ended in its first child.
        ended = {step.parent: step.at for step in reversed(self.steps)}
        versions: dict[str | None, dict[str, Any]] = {}
        for step in self.steps:
            config = self._config(step.namespace, step.id)
            saved = self.source.load(config)
            copied = await saver.aget_tuple(config) if was_begun else None
            versions[step.id] = saved.checkpoint["channel_versions"]
            if copied is None:
                before = versions.get(step.parent, {})
                changed = {k: v for k, v in versions[step.id].items() if before.get(k) != v}
                parent = self._config(step.namespace, step.parent)
                with original_time(step.at):
                    await saver.aput(parent, saved.checkpoint, saved.metadata, changed)
            had = _by_task(copied)
            for (task, apart), writes in _by_task(saved).items():
                if not _are_alike(saver, writes, had.get((task, apart))):
                    with original_time(ended.get(step.id, step.at)):
                        await saver.aput_writes(config, writes, task, (step.task_paths or {})[task])
        await self._check(TurnlogSaver(store))

    async def _check(self, saver: TurnlogSaver) -> None:
        saved, copied = self.source.load(self._config()), await saver.aget_tuple(self._config())
        ours, theirs = _state(copied) if copied else {}, _state(saved)
        require_same(all(_are_alike(saver, ours.get(name), theirs[name]) for name in theirs))


def _state(saved: CheckpointTuple) -> dict[str, Any]:
    """A `DeltaChannel` loads its value alike with and without a snapshot's wrapper."""
    values = saved.checkpoint["channel_values"].items()
    return {k: v.value if type(v).__name__ == "_DeltaSnapshot" else v for k, v in values}


def _are_alike(saver: TurnlogSaver, one: Any, other: Any) -> bool:
    """An array or a NaN does not equal itself, and equal sets may be packed in two orders."""
    return saver.serde.dumps_typed(one) == saver.serde.dumps_typed(other) or bool(one == other)
