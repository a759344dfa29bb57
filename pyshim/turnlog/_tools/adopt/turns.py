"""Puts the messages of both tables in one order, cuts it into turns, and finds each trace's."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from heapq import merge
from itertools import accumulate

from turnlog._tools.adopt.messages import QUESTION_TYPES, Message, link
from turnlog._tools.adopt.pairing import Gap
from turnlog._tools.adopt.traces import Trace


@dataclass
class Turn:
    """Turn 0 has no opener. `turn_id` is xagent's, if it has one."""

    opener: Message | None = None
    turn_id: str | None = None
    skew: timedelta = timedelta()
    replies: list[Message] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)

    @property
    def messages(self) -> list[Message]:
        return [self.opener, *self.replies] if self.opener else self.replies


def cut_into_turns(gaps: list[Gap], traces: list[Trace]) -> list[Turn]:
    turns = [Turn(skew=gaps[0].skew)]
    for gap in gaps:
        for message in _merged(gap):
            if message.role == "user":
                turns.append(Turn(message, skew=gap.skew))
            else:
                turns[-1].replies.append(message)
    for number, turn in enumerate(turns):
        _link_reworded(turn)
        for message in turn.messages:
            message.row.turn = (message.twin or message).row.turn = number
    _place_traces(turns, traces, _name_turns(turns))
    return turns


def _merged(gap: Gap) -> Iterator[Message]:
    """Chat rows keep their order. Only time can say where a trace-only message goes among them."""
    if gap.before:
        yield gap.before
    yield from merge(gap.spine, gap.traced, key=gap.time_of)


def _link_reworded(turn: Turn) -> None:
    """What is left of a turn's answers, or of its questions, is the same told in two ways."""
    for questions in (True, False):
        left = [
            reply
            for reply in reversed(turn.replies)
            if not reply.twin and (reply.type in QUESTION_TYPES) == questions
        ]
        traced = [
            one for one in left if one.trace and (questions or one.trace.type == "ai_message")
        ]
        for ours, theirs in zip([one for one in left if not one.trace], traced, strict=False):
            link(ours, theirs)
    turn.replies = [reply for reply in turn.replies if not (reply.trace and reply.twin)]


def _name_turns(turns: list[Turn]) -> dict[str, int]:
    """Give each turn_id to one turn: that of its chat row, else that of its trace row."""
    numbers: dict[str, int] = {}
    openers = [(number, turn.opener) for number, turn in enumerate(turns) if turn.opener]
    claims = [(number, one.turn_id) for number, one in openers if not one.trace]
    claims += [(number, one.traced.turn_id) for number, one in openers if one.traced]
    for number, turn_id in claims:
        if turn_id and turn_id not in numbers and not turns[number].turn_id:
            turns[number].turn_id = turn_id
            numbers[turn_id] = number
    return numbers


def _place_traces(turns: list[Turn], traces: list[Trace], numbers: dict[str, int]) -> None:
    """By turn_id, else by the messages around it. Time decides only among untraced turns."""
    marks = sorted(
        (message.traced.place, number, message.role == "user")
        for number, turn in enumerate(turns)
        for message in turn.messages
        if message.traced
    )
    began = list(accumulate((_start(turn) for turn in turns[1:]), max))
    for trace in traces:
        index = bisect_left(marks, (trace.place + 1,))
        number = marks[index - 1][1] if index else 0
        if index and marks[index - 1][0] == trace.place:
            pass
        elif trace.turn_id in numbers:
            number = numbers[trace.turn_id]
        else:
            last = marks[index][1] - marks[index][2] if index < len(marks) else len(began)
            number = bisect_right(began, trace.at, number, max(number, last))
        trace.row.turn = number
        turns[number].traces.append(trace)


def _start(turn: Turn) -> datetime:
    """When a turn began, by the application's clock."""
    assert turn.opener
    return turn.opener.traced.at if turn.opener.traced else turn.opener.at - turn.skew
