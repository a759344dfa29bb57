"""Reading `feed`, for one follower or for many in one statement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from turnlog._operations.statement import Json, Statement
from turnlog._shared.codec import decoder
from turnlog.models import (
    Call,
    Changes,
    Extension,
    Feed,
    Message,
    Part,
    Reasoning,
    Removal,
    TurnState,
)

_PART = "r.next_seq, r.kind, r.change, r.position, r.data"
_ROWS: dict[bytes, Any] = {
    b"message": Message,
    b"call": Call,
    b"reasoning": Reasoning,
    b"turn": TurnState,
}
_CHANGES: dict[bytes, Any] = {b"extended": Extension, b"removed": Removal}


class Request(NamedTuple):
    """The arguments of one call of `feed`."""

    task_id: str
    cursor: int
    tenant: str | None
    reasoning: bool = False
    payloads: bool = False

    @property
    def is_full(self) -> bool:
        """Whether it needs `full_feed`, which turnlog_ui may not call."""
        return self.reasoning or self.payloads

    def statement(self) -> Statement[Feed]:
        """Ask by itself."""
        arguments = {"task_id": self.task_id, "after_seq": self.cursor, "tenant": self.tenant}
        if self.is_full:
            arguments |= {"reasoning": self.reasoning, "payloads": self.payloads}
        function = "full_feed" if self.is_full else "feed"
        template = f"SELECT concat_ws(' ', {_PART}) FROM turnlog.{function}({{}}) AS r"
        return Statement(template, arguments, self.read)

    def read(self, rows: list[bytes]) -> Feed:
        """Decode the answer."""
        parts, cursor = [], self.cursor
        for row in rows:
            next_seq, kind, *rest = row.split(b" ", 4)
            cursor = int(next_seq)
            if kind != b"cursor":
                change, position, data = rest
                decode = decoder(_ROWS[kind] if change == b"replaced" else _CHANGES[change])
                parts.append(Part(kind.decode(), int(position), decode(data)))
        return Feed(parts, cursor)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def ask_together(requests: Sequence[Request]) -> Statement[dict[Request, list[bytes]]]:
    """One statement for requests that are all full, or all not. Each gets rows for its `read`."""

    def share_out(rows: list[bytes]) -> dict[Request, list[bytes]]:
        shares: dict[Request, list[bytes]] = {request: [] for request in requests}
        for row in rows:
            number, part = row.split(b" ", 1)
            shares[requests[int(number)]].append(part)
        return shares

    function, options = (
        ("full_feed", "w.reasoning, w.payloads, ") if requests[0].is_full else ("feed", "")
    )
    template = (
        f"SELECT concat_ws(' ', w.n, {_PART}) FROM json_to_recordset({{}}) AS w (n int,"
        " task_id text, cursor bigint, tenant text, reasoning boolean, payloads boolean),"
        f" turnlog.{function}(w.task_id, w.cursor, {options}w.tenant) AS r"
    )
    wanted = [
        {"n": n, "task_id": _text(task_id), "cursor": _text(cursor), "tenant": _text(tenant)}
        | ({"reasoning": _text(reasoning), "payloads": _text(payloads)} if options else {})
        for n, (task_id, cursor, tenant, reasoning, payloads) in enumerate(requests)
    ]
    return Statement(template, {"": Json(wanted)}, share_out)


class GrowingRows:
    """Turns a feed into whole rows, by holding those that are still streaming."""

    def __init__(self, cursor: int) -> None:
        self.cursor = cursor
        self._streaming: dict[int, Message] = {}

    def changes_of(self, feed: Feed) -> Changes | None:
        """Return None if text is added to a row from before the first cursor."""
        redraw, remove = [], []
        for part in feed.parts:
            if part.kind != "message":
                continue
            if isinstance(part.data, Message):
                redraw.append(part.data)
            elif not isinstance(part.data, Extension):
                remove.append(part.position)
            elif row := self._streaming.get(part.position):
                redraw.append(replace(row, content=part.data.added_to(row.content)))
            else:
                return None
        return self.keep(Changes(sorted(redraw, key=lambda row: row.position), remove, feed.cursor))

    def keep(self, changes: Changes) -> Changes:
        """Move on to the end of these changes."""
        for position in [*changes.remove, *(row.position for row in changes.redraw)]:
            self._streaming.pop(position, None)
        self._streaming |= {r.position: r for r in changes.redraw if r.status == "streaming"}
        self.cursor = changes.cursor
        return changes
