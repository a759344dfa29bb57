"""Puts each message and call beside the parts of a request that SQL says came from it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from turnlog import Context, Explanation, Format, Message, RequestPart, Store, ToolCall

_CUT = ("window", "summarised", "max_tokens")


def as_json(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class View:
    """Which context: `context`'s arguments, or else `seen_by`, a reply's `seq`."""

    format: Format | None = None
    last_turns: int | None = None
    max_bytes: int | None = None
    step: int | None = None
    max_tokens: int | None = None
    at_seq: int | None = None
    seen_by: int | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it has no window or budget, whatever the replies were made under."""
        return not (self.last_turns or self.max_bytes or self.max_tokens or self.seen_by)

    def context(self, store: Store, task_id: str) -> Context:
        arguments = asdict(self)
        if (seq := arguments.pop("seen_by")) is not None:
            return store.seen(task_id, seq)
        return store.context(task_id, **arguments)


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a request, as it is displayed."""

    part: RequestPart

    @property
    def kind(self) -> str:
        return self.part.kind

    @property
    def label(self) -> str:
        """Who says it, what it is, or for a call the tool's name."""
        if self.kind == "call":
            return self.part.name or ""
        return self.part.role if self.kind in ("text", "media", "instructions") else self.kind

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.part.text, *map(as_json, self.part.media or [])]))


@dataclass(slots=True)
class Row:
    """A message or a call on the user's side and pieces on the model's, or a run of tool steps."""

    message: Message | None = None
    call: ToolCall | None = None
    pieces: list[Piece] = field(default_factory=list)
    steps: list["Row"] = field(default_factory=list)
    reason: str | None = None
    explanation: str | None = None

    @property
    def seq(self) -> int | None:
        said = self.message or self.call
        return said.seq if said else None

    @property
    def position(self) -> int:
        said = self.message or self.call
        return said.position if said else 0

    @property
    def is_reply(self) -> bool:
        said = self.message
        return said.role == "assistant" and said.status != "notice" if said else bool(self.call)

    def told(self, why: Explanation | RequestPart) -> "Row":
        """Take a part, if it is sent, and its reason, unless the row has a better one."""
        if isinstance(why, RequestPart) and why.sent:
            self.pieces.append(Piece(why))
        if why.reason and self.reason in (None, "rewritten", "renamed"):
            self.reason, self.explanation = why.reason, why.explanation
        return self


def _lined_up(said: list[Row], parts: list[RequestPart]) -> Iterator[Row]:
    """A part that the user has no row for stands before the next one that has."""
    places = {
        row.message.position if row.message else row.call and row.call.call: place
        for place, row in enumerate(said)
    }
    before: dict[int, list[Row]] = defaultdict(list)
    waiting: list[Row] = []
    end = 0
    for part in parts:
        place = places.get(part.call or part.position)
        if place is not None:
            said[place].told(part)
            if part.sent:
                before[place] += waiting
                waiting, end = [], max(end, place + 1)
        elif part.kind in ("instructions", "tools") and not end and not waiting:
            before[0].append(Row().told(part))
        else:
            waiting.append(Row().told(part))
    cut = (place + 1 for place, row in enumerate(said) if row.reason in _CUT)
    before[max([end, *cut])] += waiting
    for place, row in enumerate(said):
        yield from [*before[place], row]
    yield from before[len(said)]


def _is_step(row: Row) -> bool:
    kinds = ("call", "result", "reasoning", "other")
    return not row.message and (not row.pieces or row.pieces[0].kind in kinds)


def _shown_today(store: Store, task_id: str, view: View) -> list[Row]:
    why = {row.position: row for row in store.explain(task_id, **asdict(view))}
    messages = [Row(one).told(why[one.position]) for one in store.messages(task_id)]
    return messages + [Row(call=one) for one in store.tool_calls(task_id)]


def compare(store: Store, task_id: str, view: View, version: Sequence[Row] = ()) -> list[Row]:
    """Both sides, in the user's order. The store's reads must share one snapshot.

    The user's side is today's, unless `version` has the messages and then the calls of another.
    """
    # The sort is stable, so a reply's text is before its calls.
    said = sorted(version or _shown_today(store, task_id, view), key=lambda row: row.position)
    lined_up = list(_lined_up(said, store.explain_request(task_id, **asdict(view))))
    for row in said:
        if row.seq == view.seen_by:
            row.reason, row.explanation = "reply", "This is the reply itself."
    rows: list[Row] = []
    for are_steps, group in groupby(lined_up, _is_step):
        run = list(group)
        rows += [Row(steps=run)] if are_steps else run
    return rows
