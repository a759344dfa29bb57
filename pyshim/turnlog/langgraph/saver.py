"""LangGraph's interface, on a blocking and on an asyncio store."""

from __future__ import annotations

import asyncio
import random
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_DURABILITY, CONFIG_KEY_RUNTIME
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from turnlog import AsyncSource, AsyncStore, InvalidInput, Source, Store
from turnlog._shared.held import original_time
from turnlog.langgraph.batch import Run
from turnlog.langgraph.mirror import answer
from turnlog.langgraph.pruning import keep_latest, remove_runs
from turnlog.langgraph.saved import Saved
from turnlog.langgraph.thread import Thread, config_of

T = TypeVar("T")
Job = Callable[[Thread], Coroutine[Any, Any, T]]
_RUN = "__pregel_turnlog_run"  # LangGraph keeps such keys out of what it stores and streams


async def _thread_ids(config: RunnableConfig | None, thread: Thread) -> list[Any]:
    if config and "thread_id" in config["configurable"]:
        return [config["configurable"]["thread_id"]]
    tasks: list[Any] = []
    while page := await answer(thread.store.tasks(before=tasks[-1] if tasks else None)):
        tasks.extend(page)
    return [task.task_id for task in tasks]


def _place(config: RunnableConfig) -> tuple[Any, str, str | None]:
    place = config["configurable"]
    return place["thread_id"], place.get("checkpoint_ns", ""), get_checkpoint_id(config)


def _run_key(config: RunnableConfig) -> tuple[Any, str]:
    """A run shares its `control` with its subgraphs, and with no other run."""
    place = config["configurable"]
    return getattr(place.get(CONFIG_KEY_RUNTIME), "control", None), str(place["thread_id"])


async def _listed(
    config: RunnableConfig | None,
    filter: dict[str, Any] | None,
    before: RunnableConfig | None,
    limit: int | None,
    thread: Thread,
) -> list[Saved]:
    place = config["configurable"] if config else {}
    found = await thread.find(
        place.get("checkpoint_ns"),
        place.get("checkpoint_id"),
        get_checkpoint_id(before) if before else None,
        None if filter else limit,
    )
    wanted = (filter or {}).items()
    return [s for s in found if all(thread.metadata(s).get(k) == v for k, v in wanted)][:limit]


async def _histories(
    config: RunnableConfig, channels: Sequence[str], thread: Thread
) -> dict[str, Any]:
    _, namespace, wanted = _place(config)
    histories, is_loaded = {}, _RUN in config["configurable"]
    for channel in channels:
        histories[channel] = await thread.history(namespace, wanted, channel, is_loaded)
    return histories


def _pruning(strategy: str) -> Job[None]:
    if strategy not in ("keep_latest", "delete"):
        raise InvalidInput(f'the strategy must be "keep_latest" or "delete", not "{strategy}"')
    return keep_latest if strategy == "keep_latest" else Thread.delete


async def _oldest_first(thread: Thread) -> list[tuple[Saved, ChannelVersions]]:
    """Return each checkpoint, with the channels whose values it does not share with its parent."""
    found = (await thread.find(None, None, None, None))[::-1]
    values = {(saved.record.meta["ns"], saved.id): saved.record.meta["values"] for saved in found}

    def changed(meta: dict[str, Any]) -> ChannelVersions:
        old = values.get((meta["ns"], meta["parent"]), {})
        return {name: 0 for name, node in meta["values"].items() if (name, node) not in old.items()}

    return [(saved, changed(saved.record.meta)) for saved in found]


async def _copy(saved: CheckpointTuple, changed: ChannelVersions, thread: Thread) -> None:
    _, namespace, at = _place(saved.config)
    parent = get_checkpoint_id(saved.parent_config) if saved.parent_config else None
    run, checkpoint = Run(), saved.checkpoint
    with original_time(datetime.fromisoformat(checkpoint["ts"])):
        await thread.put(run, namespace, parent, checkpoint, dict(saved.metadata), changed)
        for n, (task, writes) in enumerate(groupby(saved.pending_writes or (), itemgetter(0))):
            pairs = [write[1:] for write in writes]
            await thread.put_writes(run, namespace, at or "", pairs, task, f"{n:09}")


class TurnlogSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread as the task of the same id, whose conversation is its `messages`.

    It holds the messages of the last `threads_held` threads, and of those that a run still has.
    It checks them at each load.
    """

    def __init__(
        self,
        source: Store | AsyncStore | Source | AsyncSource,
        tenant: str | None = None,
        *,
        threads_held: int = 128,
    ) -> None:
        super().__init__()
        self._stores: dict[type, Any] = {}
        self._owns_stores = isinstance(source, str)
        if isinstance(source, Store | AsyncStore):
            kind = Store if isinstance(source, Store) else AsyncStore
            self._stores[kind] = source.for_tenant(tenant or source.tenant)
        else:
            for kind in (Store, AsyncStore):
                with suppress(TypeError):  # each takes its own sort of source, and both a DSN
                    self._stores[kind] = kind(cast(Any, source), tenant)
        if not self._stores:
            raise TypeError(
                f"TurnlogSaver takes a store or its source, not {type(source).__name__}"
            )
        self._alive: WeakValueDictionary[tuple[Any, ...], Thread] = WeakValueDictionary()
        self._held: Callable[..., Thread] = lru_cache(threads_held)(self._hold)
        self._holding = threading.Lock()
        self._runs: WeakValueDictionary[tuple[Any, str], Run] = WeakValueDictionary()

    def _hold(self, task_id: str, serde: Any, loop: Any) -> Thread:
        kind, lock = (AsyncStore, asyncio.Lock()) if loop else (Store, threading.Lock())
        thread = Thread(self._stores[kind], task_id, serde, lock)
        return self._alive.setdefault((task_id, serde, loop), thread)

    def _loading(self, config: RunnableConfig) -> tuple[Any, Job[CheckpointTuple | None]]:
        """A run's first load begins it. Its config, a copy of the caller's, then keeps it alive."""
        thread_id, namespace, wanted = _place(config)
        place, key = config["configurable"], _run_key(config)
        if key[0] is None or (key in self._runs and (namespace or _RUN in place)):
            return thread_id, lambda thread: thread.get(namespace, wanted)
        run = Run(saves_at_exit=place.get(CONFIG_KEY_DURABILITY) == "exit")
        place[_RUN] = self._runs[key] = run
        return thread_id, lambda thread: thread.begin(run, namespace, wanted)

    def _putting(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
    ) -> tuple[Any, Job[RunnableConfig]]:
        thread_id, namespace, parent = _place(config)
        run, whole = self._runs.get(_run_key(config)), get_checkpoint_metadata(config, metadata)

        async def put(thread: Thread) -> RunnableConfig:
            await thread.put(run, namespace, parent, checkpoint, dict(whole), changed)
            return config_of(thread_id, namespace, checkpoint["id"])

        return thread_id, put

    def _noting(
        self, config: RunnableConfig, writes: Sequence[Any], task: str, path: str
    ) -> tuple[Any, Job[None]]:
        thread_id, namespace, at = _place(config)
        run = self._runs.get(_run_key(config))
        return thread_id, lambda t: t.put_writes(run, namespace, at or "", writes, task, path)

    def _run(self, thread_id: Any, job: Job[T]) -> T:
        if Store not in self._stores:
            raise TypeError("this TurnlogSaver has an async source: use ainvoke, or give it a DSN")
        with self._holding:
            thread = self._held(str(thread_id), self.serde, None)
        with thread.lock:
            try:
                job(thread).send(None)
            except StopIteration as done:
                return cast(T, done.value)
        raise TypeError("a Store was given something that must be awaited")

    async def _arun(self, thread_id: Any, job: Job[T]) -> T:
        if AsyncStore not in self._stores:
            return await asyncio.to_thread(self._run, thread_id, job)
        thread = self._held(str(thread_id), self.serde, asyncio.get_running_loop())
        async with thread.lock:
            return await job(thread)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        """Count. A thread that was copied from another saver goes on with that one's strings."""
        if isinstance(current, str):
            return f"{int(current.split('.')[0]) + 1:032}.{random.random():016}"
        return (current or 0) + 1

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._run(*self._loading(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._arun(*self._loading(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for thread_id in self._run("", partial(_thread_ids, config)):
            found = self._run(thread_id, partial(_listed, config, filter, before, limit))
            for saved in found:
                yield self._run(thread_id, partial(Thread.load, saved=saved))
            if limit is not None and (limit := limit - len(found)) <= 0:
                return

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for thread_id in await self._arun("", partial(_thread_ids, config)):
            found = await self._arun(thread_id, partial(_listed, config, filter, before, limit))
            for saved in found:
                yield await self._arun(thread_id, partial(Thread.load, saved=saved))
            if limit is not None and (limit := limit - len(found)) <= 0:
                return

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self._run(*self._putting(config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._arun(*self._putting(config, checkpoint, metadata, new_versions))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self._run(*self._noting(config, writes, task_id, task_path))

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await self._arun(*self._noting(config, writes, task_id, task_path))

    def delete_thread(self, thread_id: str) -> None:
        self._run(thread_id, Thread.delete)

    async def adelete_thread(self, thread_id: str) -> None:
        await self._arun(thread_id, Thread.delete)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return self._run(_place(config)[0], partial(_histories, config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Any:
        return await self._arun(_place(config)[0], partial(_histories, config, channels))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        for saved, changed in self._run(source_thread_id, _oldest_first):
            loaded = self._run(source_thread_id, partial(Thread.load, saved=saved))
            self._run(target_thread_id, partial(_copy, loaded, changed))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        for saved, changed in await self._arun(source_thread_id, _oldest_first):
            loaded = await self._arun(source_thread_id, partial(Thread.load, saved=saved))
            await self._arun(target_thread_id, partial(_copy, loaded, changed))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread_id in thread_ids:
            self._run(thread_id, _pruning(strategy))

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        for thread_id in thread_ids:
            await self._arun(thread_id, _pruning(strategy))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """A run's id does not name its thread, so this reads all of the tenant's."""
        for thread_id in self._run("", partial(_thread_ids, None)) if run_ids else ():
            self._run(thread_id, partial(remove_runs, set(map(str, run_ids))))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        for thread_id in await self._arun("", partial(_thread_ids, None)) if run_ids else ():
            await self._arun(thread_id, partial(remove_runs, set(map(str, run_ids))))

    def close(self) -> None:
        """Close the blocking connections that the saver opened itself."""
        if self._owns_stores:
            self._stores[Store].close()

    async def aclose(self) -> None:
        """Close all the connections that the saver opened itself."""
        if self._owns_stores:
            self.close()
            await self._stores[AsyncStore].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
