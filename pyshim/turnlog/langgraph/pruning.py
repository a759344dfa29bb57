"""Removing checkpoints, but none that a `DeltaChannel` of the others replays."""

from collections.abc import Callable
from typing import Any

from turnlog.langgraph.batch import Batch
from turnlog.langgraph.saved import Saved, kept_at, key_of
from turnlog.langgraph.thread import Thread


def _replayed_channels(thread: Thread, saved: Saved) -> set[str]:
    counters: Any = dict(thread.metadata(saved)).get("counters_since_delta_snapshot") or {}
    written = saved.record.meta["checkpoint"]["channel_versions"]
    return {name for name in written if name in counters and not saved.has(name)}


def _with_ancestors(thread: Thread, every: list[Saved], wanted: list[Saved]) -> set[str | None]:
    """The keys of these checkpoints, and of those whose writes or values they replay."""
    replays = {saved.record.key: _replayed_channels(thread, saved) for saved in wanted}
    needed_for: dict[str | None, set[str]] = {}
    for saved in every:  # children come first
        key, meta = saved.record.key, saved.record.meta
        channels = replays.get(key, set()) | {
            c for c in needed_for.get(key, ()) if not saved.has(c)
        }
        if channels and meta["parent"]:
            needed_for.setdefault(key_of(meta["ns"], meta["parent"]), set()).update(channels)
    return {*replays, *needed_for}


def _kept_values(saved: Saved) -> set[Any]:
    return set(map(kept_at, saved.record.meta["values"].values())) - {None}


async def _remove(thread: Thread, choose: Callable[[list[Saved]], list[Saved]]) -> None:
    """Keep the checkpoints that `choose` picks. The conversation ends where the latest does."""
    every = await thread.find(None, None, None, None)
    chosen = choose(every)
    keys = _with_ancestors(thread, every, chosen)
    if not (doomed := [saved for saved in every if saved.record.key not in keys]):
        return
    values = set().union(*map(_kept_values, doomed))
    values.difference_update(*(_kept_values(s) for s in every if s.record.key in keys))

    def build(batch: Batch) -> None:
        for key in [*(saved.record.key for saved in doomed), *(f"v {seq}" for seq in values)]:
            batch.record(str(key), {"replace": True})

    await thread.write(build, None, "", None)
    roots = [saved for saved in every if not saved.record.meta["ns"]]
    if roots and roots[0].record.key not in keys:
        await thread.go_back(next((s for s in roots if s.record.key in keys), None))


async def keep_latest(thread: Thread) -> None:
    await _remove(thread, lambda every: [*{s.record.meta["ns"]: s for s in every[::-1]}.values()])


async def remove_runs(run_ids: set[str], thread: Thread) -> None:
    def is_spared(saved: Saved) -> bool:
        return str(thread.metadata(saved).get("run_id")) not in run_ids

    await _remove(thread, lambda every: list(filter(is_spared, every)))
