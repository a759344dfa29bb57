"""Translates xagent's newest summary, whose watermark is a chat id, into turns."""

from dataclasses import dataclass
from datetime import datetime

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.rows import Fate, as_text
from turnlog._tools.adopt.traces import Trace
from turnlog._tools.adopt.turns import Turn


@dataclass
class Summary:
    text: str
    through: int
    at: datetime


def newest_summary(traces: list[Trace], turns: list[Turn]) -> Summary | None:
    """A turn that the watermark cuts in two stays whole in the context."""
    trace = next(filter(_has_summary, reversed(traces)), None)
    if trace is None:
        return None
    watermark = trace.data["watermark_message_id"]
    chat_ids = [[one.row.id for one in turn.messages if not one.trace] for turn in turns]
    if not any(watermark in ids for ids in chat_ids):
        trace.row.drift.add(Drift.WATERMARK_LOST)
    through = 0
    for number, (turn, ids) in enumerate(zip(turns, chat_ids, strict=True)):
        newer = any(one.trace and one.trace.place > trace.place for one in turn.messages)
        if newer or max(ids, default=watermark) > watermark:
            break
        through = number if ids else through
    if not through:
        return None
    trace.row.fate = Fate.ADOPTED
    return Summary(trace.data["summary"], through, trace.at)


def _has_summary(trace: Trace) -> bool:
    return (
        trace.type == "action_end_compact"
        and bool((as_text(trace.data.get("summary")) or "").strip())
        and type(trace.data.get("watermark_message_id")) is int
    )
