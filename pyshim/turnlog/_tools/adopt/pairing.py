"""Decides which chat row and which trace row are the same message.

Pairs that keep the order of both tables are anchors. Each rule, from the surest to the weakest,
looks only into the gaps that the anchors before it left, so equal text far apart is never merged.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import permutations

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.messages import Message, link
from turnlog._tools.adopt.rows import as_text
from turnlog._tools.adopt.traces import DOUBLE_WRITE, REPLIES, RUN_STARTS, Trace, by_time

Pair = tuple[Message, Message]
_FINALISATION = timedelta(seconds=5)
_WORK = {*RUN_STARTS, "tool_execution_start"}


@dataclass
class Gap:
    """What lies between two anchors: every chat row, and the traced messages with no twin."""

    skew: timedelta  # added to a trace's time, gives the database's
    before: Message | None = None  # the chat side of each anchor
    after: Message | None = None
    spine: list[Message] = field(default_factory=list)
    traced: list[Message] = field(default_factory=list)

    def time_of(self, message: Message) -> datetime:
        return message.at + self.skew if message.trace else message.at

    @property
    def ends_in_answer(self) -> bool:
        return self.after is not None and self.after.role == "assistant"

    @property
    def chat(self) -> list[Message]:
        return [message for message in self.spine if not message.twin]


def pair_up(chat: list[Message], traced: list[Message], traces: list[Trace]) -> list[Gap]:
    """Link twins, and return the gaps that remain."""
    places = {message: place for side in (chat, traced) for place, message in enumerate(side)}
    keyed = list(_by_key(chat, traced))
    for pair in keyed:
        link(*pair)
    anchors = set(_in_order(keyed, places))
    # Each round narrows the gaps and measures the clocks, so that the next can decide more.
    rounds = [_by_moment, _by_unique_text] * 2
    for rule in (*rounds, _by_answer, _by_text, _by_expanded_prompt):
        for gap in _gaps(chat, traced, anchors):
            for pair in _in_order(list(rule(gap)), places):
                link(*pair)
                anchors.add(pair)
    _link_displaced(_gaps(chat, traced, anchors), traces)
    for message in chat:
        if message.twin and (message, message.twin) not in anchors:
            message.row.drift.add(Drift.ORDER_DIFFERS)
    return _gaps(chat, traced, anchors)


def _gaps(chat: list[Message], traced: list[Message], anchors: set[Pair]) -> list[Gap]:
    held = {message for pair in anchors for message in pair}
    pairs = [(one, one.twin) for one in chat if one in held and one.twin]
    # A user message reaches both tables at once, so it measures the clocks best.
    first = next((pair for pair in pairs if pair[0].role == "user"), pairs[0] if pairs else None)
    gaps = [Gap(_skew(*first) if first else timedelta())]
    for ours, theirs in pairs:
        gaps[-1].after = ours
        skew = _skew(ours, theirs) if ours.role == "user" else gaps[-1].skew
        gaps.append(Gap(skew, ours))
    for side in (chat, traced):
        index = 0
        for message in side:
            if message in held:
                index += 1
            elif not message.trace:
                gaps[index].spine.append(message)
            elif not message.twin:
                gaps[index].traced.append(message)
    return gaps


def _skew(ours: Message, theirs: Message) -> timedelta:
    """A small difference is the time between the two writes, and says nothing of the clocks."""
    return ours.at - theirs.at if abs(ours.at - theirs.at) >= DOUBLE_WRITE else timedelta()


def _in_order(pairs: list[Pair], places: dict[Message, int]) -> list[Pair]:
    """The most pairs that are in the same order in both tables."""
    ends: list[int] = []
    last: list[Pair] = []
    previous: dict[Pair, Pair | None] = {}
    for pair in sorted(pairs, key=lambda pair: places[pair[0]]):
        length = bisect_left(ends, places[pair[1]])
        previous[pair] = last[length - 1] if length else None
        ends[length : length + 1] = [places[pair[1]]]
        last[length : length + 1] = [pair]
    chain = last[-1:]
    while chain and (earlier := previous[chain[-1]]):
        chain.append(earlier)
    return chain


def _by_key(chat: list[Message], traced: list[Message]) -> Iterator[Pair]:
    """A user message has its turn_id in both tables, and a question names its trace row."""
    keyed: dict[tuple[str, str | None], Message] = {}
    for message in reversed(traced):
        assert message.trace
        own_ids = [message.trace.event_id, as_text(message.trace.data.get("event_id"))]
        for key in filter(None, [message.turn_id] if message.role == "user" else own_ids):
            keyed[message.role, key] = message
    taken: set[Message] = set()
    for ours in chat:
        source_id = ours.row.columns.get("source_event_id")
        theirs = keyed.get((ours.role, ours.turn_id if ours.role == "user" else source_id))
        if theirs and theirs not in taken:
            taken.add(theirs)
            yield ours, theirs


def _by_wording(gap: Gap) -> Iterator[tuple[list[Message], list[Message]]]:
    groups: dict[tuple[str, str], tuple[list[Message], list[Message]]]
    groups = defaultdict(lambda: ([], []))
    for message in gap.chat + gap.traced:
        groups[message.wording][bool(message.trace)].append(message)
    return (group for group in groups.values() if all(group))


def _by_moment(gap: Gap) -> Iterator[Pair]:
    """The same words, written to one table and at once to the other."""
    free = None
    for message in sorted(gap.traced + gap.chat, key=gap.time_of):
        if free and free.wording == message.wording and bool(free.trace) != bool(message.trace):
            ours, theirs = (message, free) if free.trace else (free, message)
            soon = gap.time_of(message) - gap.time_of(free) < DOUBLE_WRITE
            # A reply is traced first, and saved as a chat row when its run ends.
            if (
                soon
                and (free.trace or free.role == "user")
                and not _have_other_turn_ids(ours, theirs)
            ):
                yield ours, theirs
                free = None
                continue
        free = message


def _have_other_turn_ids(ours: Message, theirs: Message) -> bool:
    """Had the ids been equal, the two would have been paired by them."""
    return ours.role == "user" and bool(ours.turn_id and theirs.turn_id)


def _by_unique_text(gap: Gap) -> Iterator[Pair]:
    groups = _by_wording(gap)
    return _plausible(gap, [(a[0], b[0]) for a, b in groups if len(a) == len(b) == 1])


def _by_answer(gap: Gap) -> Iterator[Pair]:
    """The same words, just before the same answer."""
    last = [side[-1] for side in (gap.chat, gap.traced) if side and side[-1].role == "user"]
    if len(last) == 2 and last[0].wording == last[1].wording and gap.ends_in_answer:
        yield from _plausible(gap, [(last[0], last[1])])


def _by_text(gap: Gap) -> Iterator[Pair]:
    """Repeated text goes by occurrence. Where one table has more, time says which are extra."""
    groups = _by_wording(gap)
    return _plausible(gap, [pair for group in groups for pair in _by_occurrence(*group, gap.skew)])


def _by_occurrence(chat: list[Message], traced: list[Message], skew: timedelta) -> list[Pair]:
    if len(chat) <= len(traced):
        return list(_nearest(chat, traced, skew))
    return [(ours, theirs) for theirs, ours in _nearest(traced, chat, -skew)]


def _nearest(few: list[Message], many: list[Message], skew: timedelta) -> Iterator[Pair]:
    spare = len(many) - len(few)
    skipped = 0
    for index, message in enumerate(few):
        while skipped < spare:
            this, following = many[index + skipped : index + skipped + 2]
            if abs(following.at + skew - message.at) >= abs(this.at + skew - message.at):
                break
            skipped += 1
        yield message, many[index + skipped]


def _plausible(gap: Gap, pairs: list[Pair]) -> Iterator[Pair]:
    """Drop pairs of different turns: by their ids, or as the other party spoke in between."""
    spoken = _times_of_lone_messages(gap) if pairs else {}
    for ours, theirs in pairs:
        first, last = sorted((gap.time_of(ours), gap.time_of(theirs)))
        others = spoken["assistant" if ours.role == "user" else "user"]
        # Times are believed only if they put both after the anchor that measured the clocks.
        believed = gap.before is not None and gap.before.at < first
        apart = believed and bisect_left(others, first) < bisect_left(others, last)
        if not (apart or _have_other_turn_ids(ours, theirs)):
            yield ours, theirs


def _times_of_lone_messages(gap: Gap) -> dict[str, list[datetime]]:
    """By role, when the messages were written that the other table cannot have."""
    times: dict[str, list[datetime]] = {"user": [], "assistant": []}
    for side, other in permutations((gap.chat, gap.traced)):
        wordings = {message.wording for message in other}
        unkeyed = {message.wording for message in other if not message.turn_id}
        for message in side:
            alone = message.wording not in (unkeyed if message.turn_id else wordings)
            # One that never reached a run does not end the answer to the one before.
            if alone and message.delivery in (None, "completed", "dispatched"):
                times[message.role].append(gap.time_of(message))
    return {role: sorted(found) for role, found in times.items()}


def _by_expanded_prompt(gap: Gap) -> Iterator[Pair]:
    """The trace may hold the prompt that was run: the user's text, and more."""
    chat = [message for message in gap.chat if message.role == "user"]
    traced = [message for message in gap.traced if message.role == "user"]
    alone = len(gap.chat) == len(gap.traced) == 1 and gap.ends_in_answer
    for ours, theirs in _plausible(gap, _by_occurrence(chat, traced, gap.skew)):
        if alone or f" {ours.wording[1]} " in f" {theirs.wording[1]} ":
            yield ours, theirs


def _link_displaced(gaps: list[Gap], traces: list[Trace]) -> None:
    """A message that arrives while a reply is being saved puts the two in different orders."""
    home = {theirs: gap for gap in gaps for theirs in gap.traced}
    lone = {theirs.trace: theirs for theirs in home}
    for role, types in (("user", {"user_message"}), ("assistant", REPLIES)):
        # A twin is the nearest trace of its role, with no work of the agent's in between.
        near = by_time([trace for trace in traces if trace.type in types | _WORK])
        for gap in gaps:
            for ours in [message for message in gap.chat if message.role == role]:
                at = ours.at - gap.skew
                index = bisect_left(near, at, key=lambda trace: trace.at)
                for theirs in filter(None, map(lone.get, near[max(index - 1, 0) : index + 1])):
                    if (
                        not (ours.twin or theirs.twin or _have_other_turn_ids(ours, theirs))
                        and ours.wording == theirs.wording
                        and home[theirs] is not gap
                        and abs(at - theirs.at) < _FINALISATION
                    ):
                        link(ours, theirs)
