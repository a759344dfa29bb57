"""What the log should say of a task: a function of its source rows alone."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from turnlog._tools.adopt.findings import note_findings
from turnlog._tools.adopt.messages import Message, chat_messages, trace_messages
from turnlog._tools.adopt.outcomes import Outcome, failure_details, failure_row, outcome_of
from turnlog._tools.adopt.pairing import pair_up
from turnlog._tools.adopt.rows import Table, Task, as_text
from turnlog._tools.adopt.steps import Step, exchange_steps, opener_step, reply_step
from turnlog._tools.adopt.summaries import Summary, newest_summary
from turnlog._tools.adopt.tools import Call, paired_calls
from turnlog._tools.adopt.traces import screened
from turnlog._tools.adopt.turns import Turn, cut_into_turns


@dataclass
class PlannedTurn:
    turn_id: str
    opener: Step | None
    submitted: bool
    steps: list[Step]
    outcome: Outcome
    failure: dict[str, Any]
    ended_at: datetime | None


@dataclass
class Plan:
    turns: list[PlannedTurn]
    summary: Summary | None
    gated_types: set[str]


def plan_task(task: Task) -> Plan:
    """Also gives each of the task's rows its fate, its drift and its turn."""
    traces = screened(task)
    chat = chat_messages(task.rows_of(Table.CHAT))
    turns = cut_into_turns(pair_up(chat, trace_messages(traces), traces), traces)
    calls: dict[int, list[Call]] = defaultdict(list)
    for call in paired_calls(traces, {turn.turn_id for turn in turns}):
        calls[call.start.row.turn].append(call)
    note_findings(turns, has_traces=any(row.table is Table.TRACE for row in task.rows))
    return Plan(
        [_plan_turn(turn, calls[number]) for number, turn in enumerate(turns)],
        newest_summary(traces, turns),
        {message.type for message in chat if message.is_gated},
    )


def _plan_turn(turn: Turn, calls: list[Call]) -> PlannedTurn:
    notice = failure_row(turn)
    steps = _steps(turn, turn.replies[:-1] if notice else turn.replies, calls)
    if not turn.opener:
        return PlannedTurn("~0", None, False, steps, Outcome.OPEN, {}, None)
    return PlannedTurn(
        _usable(turn.turn_id) or turn.opener.row.name,
        opener_step(turn.opener, turn.turn_id),
        turn.opener.delivery is not None,
        steps,
        outcome_of(turn),
        failure_details(turn),
        turn.messages[-1].at,
    )


def _usable(turn_id: str | None) -> str | None:
    """turnlog keeps ids such as ~3 for itself, limits their length, and stores them as text."""
    return turn_id if re.fullmatch("(?!~[0-9]+$)[^\0\ud800-\udfff]{1,120}", turn_id or "") else None


def _steps(turn: Turn, replies: list[Message], calls: list[Call]) -> list[Step]:
    """Replies in their order, each after the tool exchanges that began before it."""
    batches = deque(_batches(calls))
    steps: list[Step] = []
    for reply in replies:
        while batches and _precedes(batches[0][0], reply, turn):
            steps += exchange_steps(batches.popleft())
        steps.append(reply_step(reply))
    return steps + [step for batch in batches for step in exchange_steps(batch)]


def _precedes(call: Call, reply: Message, turn: Turn) -> bool:
    if reply.traced:
        return call.start.place < reply.traced.place
    return call.start.at + turn.skew <= reply.at


def _batches(calls: list[Call]) -> list[list[Call]]:
    """Calls that one model response made, where xagent recorded that."""
    batches: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        batches[as_text(call.start.data.get("assistant_message_id")) or call].append(call)
    return list(batches.values())
