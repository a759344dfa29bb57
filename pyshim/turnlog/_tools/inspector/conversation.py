"""One conversation: its page, and the parts that the page fetches as they are opened or change."""

import json
from collections import defaultdict
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from io import BytesIO
from mimetypes import guess_extension
from typing import Annotated, Any, get_args
from zlib import crc32

from flask import Blueprint, Response, redirect, render_template, send_file, url_for
from flask.typing import ResponseReturnValue
from msgspec import Meta

from turnlog import Format, Message, NotFound, RequestFacts, Subtask, Version
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.comparison import Row, View, compare, hidden_version
from turnlog._tools.inspector.reading import (
    arguments,
    connection,
    last_data,
    parent_of,
    select,
    store,
    titles,
)
from turnlog._tools.inspector.turns import Turn, unfinished

pages = Blueprint("conversation", __name__, url_prefix="/task")

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The types that a page may draw. They can hold no script."""
_PAGE = 100
_GROWN_PAGE = 500
_OUTCOMES = "SELECT * FROM unnest(%s::int[]) AS seq, turnlog.reply_outcome(%s, seq)"
_COSTS = "SELECT * FROM turnlog.usage WHERE task_id = %s AND seq = ANY (%s::int[])"
_LAST_MESSAGE_OF_TURN = """
    SELECT min(seq) AS first, max(seq) AS seq FROM turnlog.trace_events
    WHERE task_id = %s AND turn_id = %s AND event_type = 'message'
      AND tenant = turnlog.current_tenant()
"""


@dataclass(frozen=True)
class _Asked:
    id: str
    start: Annotated[int, Meta(ge=0)] | None = None
    grow: bool = False
    """Keep `start`, and take in the rows that have come since."""
    focus: int | None = None
    """The `seq` of a message or call to page to."""
    q: str = ""
    """The words of the search that led here."""
    row: str = ""
    turn: str = ""
    handle: str = ""
    seq: int | None = None
    sha256: str = ""
    cursor: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


@dataclass(frozen=True)
class _Page:
    rows: list[tuple[str, Row]]
    start: int
    total: int
    size: int = _PAGE

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


def _keyed(rows: list[Row], prefix: str = "") -> list[tuple[str, Row]]:
    """Name each row, by what stays the same while the conversation grows if it has that."""

    def key(number: int, row: Row) -> str:
        if row.message:
            return f"message-{row.message.position}"
        if call := next((step.call for step in row.steps if step.call), None):
            return f"steps-{call.call}"
        return f"call-{row.call.call}" if row.call else f"{prefix}piece-{number}"

    return [(key(number, row), row) for number, row in enumerate(rows)]


def _has_seq(row: Row, seq: int) -> bool:
    return any(step.seq == seq for step in row.steps or [row])


def _stamp(cursor: int, subtasks: list[Subtask], turns: list[Turn]) -> str:
    """A spawn and a lapse add nothing to the task's log, so its cursor is not enough."""
    rest = ascii([subtasks, [(turn.entry.turn_id, turn.state) for turn in turns]])
    return f"{cursor}_{crc32(rest.encode())}"


class _Conversation:
    """What the templates know of the task that a request names."""

    def __init__(self) -> None:
        self.asked, view = arguments(_Asked), arguments(View)
        self.view = view if view.seen_by is None else View(seen_by=view.seen_by)
        self.id, self.focus = self.asked.id, self.asked.focus or self.view.seen_by
        self.store = store()
        require_own(self.store, self.id)
        version = hidden_version(connection(), self.id, self.view)
        self.old_turns = {row.message.turn_id for row in version if row.message}
        self.rows = _keyed(compare(self.store, self.id, self.view, version))
        self.subtasks: dict[str, list[Subtask]] = defaultdict(list)
        for subtask in self.store.subtasks(self.id):
            self.subtasks[subtask.call].append(subtask)

    def url(self, endpoint: str, **more: Any) -> str:
        return url_for(f"conversation.{endpoint}", id=self.id, **asdict(self.view), **more)

    def page(self, rows: list[tuple[str, Row]], *, from_end: bool) -> _Page:
        last_page = max(len(rows) - _PAGE, 0)
        start = self.asked.start
        if self.asked.grow and start is not None and start < len(rows):
            return _Page(rows[start : start + _GROWN_PAGE], start, len(rows))
        if start is None and (focus := self.focus):
            near = (n - _PAGE // 2 for n, (_, row) in enumerate(rows) if _has_seq(row, focus))
            start = next(near, None)
        if start is None:
            start = last_page if from_end else 0
        start = min(max(start, 0), last_page)
        return _Page(rows[start : start + _PAGE], start, len(rows))

    def named_row(self) -> Row:
        for key, row in self.rows:
            for name, found in [(key, row), *_keyed(row.steps, key)]:
                if name == self.asked.row:
                    return found
        raise NotFound("that row is no longer in the conversation")

    def is_focus(self, row: Row) -> bool:
        return self.focus is not None and _has_seq(row, self.focus)

    def versions(self, row: Row) -> list[Version]:
        """Those of the turn that the row opens, if it has several."""
        if not row.message or row.message.role != "user":
            return []
        versions = self.store.versions(self.id, row.message.turn_id)
        if self.old_turns:
            versions = [Version(one.turn_id, one.turn_id in self.old_turns) for one in versions]
        return versions if len(versions) > 1 else []

    def outcomes(self, rows: list[tuple[str, Row]]) -> dict[str, tuple[Any, Any, bool]]:
        """By a reply's row: how it went, its usage, and whether the row is the reply's first."""
        seqs = {key: row.seq for key, row in rows if row.is_reply}
        went = {one.seq: one for one in select(_OUTCOMES, list(set(seqs.values())), self.id)}
        last_seqs = [one.last_seq for one in went.values()]
        costs = {one.seq: one for one in select(_COSTS, self.id, last_seqs)}
        found, before = {}, None
        for key, seq in seqs.items():
            last = went[seq].last_seq or seq
            found[key], before = (went[seq], costs.get(last), last != before), last
        return found

    def failure(self, notice: Message) -> Any:
        return self.store.events(self.id, notice.seq - 1, max_rows=1)[0].data

    def postponed_because(self) -> Any:
        data = last_data(self.id, "delivery_postponed")
        return data.get("reason") if isinstance(data, dict) else None

    @cached_property
    def turns(self) -> dict[str, Turn]:
        return {turn.entry.turn_id: turn for turn in unfinished(self.id)}

    def stamp(self) -> str:
        cursor = self.store.changes(self.id).cursor
        return _stamp(cursor, self.store.subtasks(self.id), list(self.turns.values()))


def _facts(task_id: str, view: View) -> RequestFacts | None:
    return store().explain_reply(task_id, view.seen_by) if view.seen_by else None


@pages.get("")
def page() -> str:
    task = _Conversation()
    parent = parent_of(task.id)
    return render_template(
        "task.html",
        task=task,
        parent=parent,
        titles=titles([task.id, parent or task.id]),
        facts=_facts(task.id, task.view),
        formats=get_args(Format),
    )


@pages.get("/rows")
def rows() -> str:
    return render_template("rows.html", task=_Conversation())


@pages.get("/steps")
def steps() -> str:
    task = _Conversation()
    page = task.page(_keyed(task.named_row().steps, task.asked.row), from_end=False)
    return render_template("steps.html", task=task, page=page)


@pages.get("/whole")
def whole() -> str:
    task = _Conversation()
    return render_template("whole.html", task=task, row=task.named_row())


@pages.get("/stamp")
def stamp() -> ResponseReturnValue:
    """What the page polls. It differs from the page's own if anything has changed."""
    asked = arguments(_Asked)
    cursor = store().feed(asked.id, asked.cursor).cursor
    text = _stamp(cursor, store().subtasks(asked.id), unfinished(asked.id))
    return Response(text, mimetype="text/plain")


@pages.get("/request")
def request_json() -> str:
    task_id, view = arguments(_Asked).id, arguments(View)
    require_own(store(), task_id)
    context = view.context(store(), task_id)
    text = json.dumps(context, ensure_ascii=False).encode(errors="backslashreplace").decode()
    back = url_for(".page", id=task_id, **asdict(view))
    return render_template("request.html", id=task_id, back=back, text=text, exact=context.exact)


@pages.get("/version")
def version() -> ResponseReturnValue:
    """A hidden version is in the context as it was at that version's last message."""
    asked = arguments(_Asked)
    (last,) = select(_LAST_MESSAGE_OF_TURN, asked.id, asked.turn)
    if last.seq is None:
        raise NotFound(f"there is no message in turn {asked.turn}")
    is_shown = Version(asked.turn, True) in store().versions(asked.id, asked.turn)
    at_seq = None if is_shown else last.seq
    return redirect(url_for(".page", id=asked.id, at_seq=at_seq, focus=last.first))


def _download(name: str | None, media_type: str | None, content: bytes) -> ResponseReturnValue:
    """Always a download, which an <img> can still draw: the bytes and type came from a user."""
    name = "".join(filter(str.isprintable, name or "")) or "attachment"
    if "." not in name:
        name += guess_extension(media_type or "") or ""
    served_as = media_type if media_type in PICTURES else "application/octet-stream"
    return send_file(BytesIO(content), served_as, as_attachment=True, download_name=name)


@pages.get("/attachment")
def attachment() -> ResponseReturnValue:
    asked = arguments(_Asked)
    return _download(*astuple(store().attachment(asked.id, asked.handle)))


@pages.get("/media")
def media() -> ResponseReturnValue:
    """An image or file on the model's side."""
    asked = arguments(_Asked)
    query = "SELECT * FROM turnlog.request_media(%s, %s, %s::int) WHERE content IS NOT NULL"
    for found in select(query, asked.id, asked.sha256, asked.seq):
        return _download(*found)
    raise NotFound("the conversation has no such image or file")
