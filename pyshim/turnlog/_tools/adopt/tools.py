"""Pairs the start and the end of each tool call."""

import re
from collections import defaultdict
from dataclasses import dataclass

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.rows import Fate, as_text
from turnlog._tools.adopt.traces import DOUBLE_WRITE, Trace, by_time, mark_duplicate

# These deliver a message, which the conversation has in its own right.
_CONTROL_TOOLS = {"final_answer", "send_message", "ask_user_question"}
_FALLBACK_ID = re.compile(r"(tool_call_\d+)?")

_Key = tuple[str | None, ...]


@dataclass(eq=False)
class Call:
    start: Trace
    end: Trace | None = None
    reuses_id: bool = False

    @property
    def id(self) -> str:
        """The provider's id, unless it gave none or an earlier call has it."""
        own = None if self.reuses_id else _call_id(self.start)
        return own or f"call_{self.start.row.name.replace('/', '_')}"


def paired_calls(traces: list[Trace], turn_ids: set[str | None]) -> list[Call]:
    """Each distinct call, in the order of starting."""
    groups: dict[_Key, list[Trace]] = defaultdict(list)
    for trace in by_time(traces):
        name = as_text(trace.data.get("tool_name"))
        if trace.type.startswith("tool_execution_") and name not in _CONTROL_TOOLS:
            if name or not _is_start(trace):
                groups[_key(trace)].append(trace)
            else:
                trace.row.drift.add(Drift.UNREADABLE)
    calls: list[Call] = []
    orphans: list[Trace] = []
    for key, group in groups.items():
        _pair_group(group, len(key) == 1, calls, orphans)
    calls.sort(key=lambda call: call.start.place)
    _adopt_orphans(calls, orphans)
    _note(calls, turn_ids)
    return calls


def _is_start(trace: Trace) -> bool:
    return trace.type == "tool_execution_start"


def _call_id(trace: Trace) -> str | None:
    return as_text(trace.data.get("tool_call_id"))


def _key(trace: Trace) -> _Key:
    """One id, if it names one call only. A provider's id may repeat across steps and turns."""
    unique = as_text(trace.data.get("invocation_id")) or as_text(trace.data.get("tool_attempt_id"))
    return (unique,) if unique else (trace.step, _call_id(trace), trace.turn_id)


def _pair_group(group: list[Trace], unique: bool, calls: list[Call], orphans: list[Trace]) -> None:
    unanswered: list[Call] = []
    latest: Call | None = None
    for trace in group:
        if _is_start(trace):
            if trace.data.get("settlement_delivery"):  # announces the result of an earlier call
                trace.row.fate = Fate.MERGED
            elif latest and (unique or _starts_again(latest, trace)):
                mark_duplicate(trace)
            else:
                latest = Call(trace)
                calls.append(latest)
                unanswered.append(latest)
        elif call := next((c for c in reversed(unanswered) if _fits(c, trace)), None):
            call.end = trace
            unanswered.remove(call)
        elif latest and latest.end and _ends_again(latest.end, trace, unique):
            mark_duplicate(trace)
        else:
            orphans.append(trace)


def _starts_again(call: Call, start: Trace) -> bool:
    """Once a call has ended, only a fallback id can rightly start the very same again."""
    near = call.start.row.turn == start.row.turn or start.at - call.start.at < DOUBLE_WRITE
    same = near and call.start.data == start.data
    return same and not (call.end and _FALLBACK_ID.fullmatch(_call_id(start) or ""))


def _ends_again(first: Trace, end: Trace, unique: bool) -> bool:
    return first.data == end.data or (unique and not is_waiting(first))


def _fits(call: Call, end: Trace) -> bool:
    name = end.data.get("tool_name")
    return name is None or name == call.start.data["tool_name"]


def is_waiting(end: Trace) -> bool:
    return end.data.get("status") == "waiting_for_user"


def _adopt_orphans(calls: list[Call], orphans: list[Trace]) -> None:
    """An end may precede its start, lack some of its ids, or settle a call that was waiting."""
    unsettled: dict[str | None, list[Call]] = defaultdict(list)
    for call in calls:
        if not call.end or is_waiting(call.end):
            unsettled[_call_id(call.start)].append(call)
    for end in by_time(orphans):
        candidates = unsettled[_call_id(end)]
        found = next((call for call in reversed(candidates) if _may_end(call, end)), None)
        if found is None:
            end.row.drift.add(Drift.TOOL_WITHOUT_START)
            continue
        if found.end:
            found.end.row.fate = Fate.MERGED
        found.end = end
        candidates.remove(found)


def _may_end(call: Call, end: Trace) -> bool:
    start = call.start
    ours, theirs = _key(start), _key(end)
    if not _fits(call, end) or (len(ours) == len(theirs) == 1 and ours != theirs):
        return False
    if call.end:
        return ours == theirs or bool(end.data.get("settlement_delivery"))
    same_turn = start.row.turn == end.row.turn
    return (ours == theirs and len(ours) == 1) or (same_turn and start.step == end.step)


def _note(calls: list[Call], turn_ids: set[str | None]) -> None:
    used = set()
    for call in calls:
        start, end = call.start, call.end
        start.row.fate = (end or start).row.fate = Fate.ADOPTED
        call.reuses_id = call.id in used
        found = {
            Drift.TOOL_WITHOUT_END: not end,
            Drift.TOOL_END_FIRST: end and (end.place < start.place or end.at < start.at),
            Drift.TOOL_ID_REUSED: call.reuses_id,
            Drift.NO_TURN_ID: not start.turn_id,
            Drift.TOOL_WITHOUT_TURN: start.turn_id and start.turn_id not in turn_ids,
        }
        start.row.drift.update(drift for drift, holds in found.items() if holds)
        used.add(call.id)
