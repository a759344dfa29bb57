"""One conversation: its page, and the parts that the page fetches as they are opened or change."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from io import BytesIO
from typing import Annotated, Any, get_args

from flask import Blueprint, Response, redirect, render_template, send_file, url_for
from flask.typing import ResponseReturnValue
from msgspec import Meta

from turnlog import Format, NotFound, Subtask, Version
from turnlog._tools.cli.tasks import require_own
from turnlog._tools.comparison import Row, View, compare
from turnlog._tools.inspector.reading import arguments, select, store, titles

pages = Blueprint("conversation", __name__, url_prefix="/task")

_PAGE = 100
_LAST_MESSAGE_OF_TURN = """
    SELECT max(seq) AS seq FROM turnlog.trace_events
    WHERE task_id = %s AND turn_id = %s AND event_type = 'message'
      AND tenant = turnlog.current_tenant()
"""


@dataclass(frozen=True)
class _Asked:
    id: str
    start: Annotated[int, Meta(ge=0)] | None = None
    focus: int | None = None
    """The `seq` of a message or call to page to."""
    row: str = ""
    turn: str = ""
    handle: str = ""
    cursor: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0


@dataclass(frozen=True)
class _Page:
    rows: list[tuple[str, Row]]
    start: int
    total: int
    size: int = _PAGE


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


class _Conversation:
    """What the templates know of the task that a request names."""

    def __init__(self) -> None:
        self.asked, view = arguments(_Asked), arguments(View)
        self.view = view if view.seen_by is None else View(seen_by=view.seen_by)
        self.id, self.focus = self.asked.id, self.asked.focus or self.view.seen_by
        self.store = store()
        require_own(self.store, self.id)
        self.rows = _keyed(compare(self.store, self.id, self.view))
        self.subtasks: dict[str, list[Subtask]] = defaultdict(list)
        for subtask in self.store.subtasks(self.id):
            self.subtasks[subtask.call].append(subtask)

    def url(self, endpoint: str, **more: Any) -> str:
        return url_for(f"conversation.{endpoint}", id=self.id, **asdict(self.view), **more)

    def page(self, rows: list[tuple[str, Row]], *, from_end: bool) -> _Page:
        last_page = max(len(rows) - _PAGE, 0)
        start = self.asked.start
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
        return versions if len(versions) > 1 else []

    def cursor(self) -> int:
        return self.store.changes(self.id).cursor


@pages.get("")
def page() -> str:
    task = _Conversation()
    title = titles([task.id]).get(task.id)
    return render_template("task.html", task=task, title=title, formats=get_args(Format))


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


@pages.get("/cursor")
def cursor() -> ResponseReturnValue:
    """What the page polls. It differs from the cursor given if anything has changed."""
    asked = arguments(_Asked)
    return Response(str(store().feed(asked.id, asked.cursor).cursor), mimetype="text/plain")


@pages.get("/request")
def request_json() -> ResponseReturnValue:
    task_id = arguments(_Asked).id
    require_own(store(), task_id)
    text = json.dumps(arguments(View).context(store(), task_id), indent=2, ensure_ascii=False)
    return Response(text.encode(errors="backslashreplace"), mimetype="application/json")


@pages.get("/version")
def version() -> ResponseReturnValue:
    """A hidden version is in the context as it was at that version's last message."""
    asked = arguments(_Asked)
    (last,) = select(_LAST_MESSAGE_OF_TURN, asked.id, asked.turn)
    if last.seq is None:
        raise NotFound(f"there is no message in turn {asked.turn}")
    return redirect(url_for(".page", id=asked.id, at_seq=last.seq, focus=asked.focus))


@pages.get("/attachment")
def attachment() -> ResponseReturnValue:
    """Always a download: the bytes and their type came from a user."""
    asked = arguments(_Asked)
    found = store().attachment(asked.id, asked.handle)
    name = "".join(filter(str.isprintable, found.name or "")) or "attachment"
    return send_file(
        BytesIO(found.content), "application/octet-stream", as_attachment=True, download_name=name
    )
