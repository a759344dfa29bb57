"""The pages about many conversations: the list with its search, the queue, and usage."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from flask import Blueprint, render_template
from msgspec import Meta

from turnlog import ALL, Task
from turnlog._tools.inspector.chart import chart_of
from turnlog._tools.inspector.reading import arguments, now, parent_of, select, store, titles
from turnlog._tools.inspector.turns import unfinished

pages = Blueprint("overviews", __name__)

_PAGE = 50
_QUEUE_ROWS = 200
_FAILED = "SELECT DISTINCT task_id FROM turnlog.messages WHERE status = 'notice'"
_SOME_TASKS = """
    SELECT * FROM turnlog.tasks
    WHERE (%s::text[] IS NULL OR task_id = ANY (%s)) AND (%s::text IS NULL OR owner = %s)
      AND (strpos(lower(task_id), lower(%s COLLATE "C")) > 0 OR strpos(lower(title), lower(%s)) > 0)
      AND (updated_at, task_id) < (coalesce(%s::timestamptz, 'infinity'), %s)
    ORDER BY updated_at DESC, task_id DESC LIMIT %s
"""
_USAGE = """
    SELECT day, coalesce(model, '(no model)') AS model, count(*) AS responses,
           coalesce(sum(input_tokens), 0) AS input, coalesce(sum(cached_tokens), 0) AS cached,
           coalesce(sum(output_tokens), 0) AS output
    FROM turnlog.usage WHERE day BETWEEN %s AND %s GROUP BY 1, 2 ORDER BY 1 DESC, 2
"""


@dataclass(frozen=True)
class _Listing:
    q: str = ""
    owner: str | None = None
    only: Literal["failed", "stuck"] | None = None
    before_at: Annotated[datetime, Meta(tz=True)] | None = None
    before_task: str = ""


@dataclass(frozen=True)
class _Period:
    days: Annotated[int, Meta(ge=1, le=366)] = 30


@pages.app_template_filter()
def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


@pages.app_template_filter()
def duration(seconds: int) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    return next((f"{seconds // n} {unit}" for n, unit in units if seconds >= n), f"{seconds} s")


def _tasks(asked: _Listing, only: list[str] | None) -> list[Any]:
    """A page of the list, and one more. Only the whole list has an index."""
    at, words = asked.before_at, asked.q.strip()
    if only is None and not words:
        before = Task(asked.before_task, None, None, None, at, at, 0, None) if at else None
        return store().tasks(asked.owner or ALL, before=before, max_rows=_PAGE + 1)
    return select(
        _SOME_TASKS,
        only,
        only,
        asked.owner,
        asked.owner,
        words,
        words,
        at,
        asked.before_task,
        _PAGE + 1,
    )


@pages.get("/")
def conversations() -> str:
    asked = arguments(_Listing)
    words, only, hits = asked.q.strip(), None, []
    if asked.only == "failed":
        only = [row.task_id for row in select(_FAILED)]
    elif asked.only == "stuck":
        only = [turn.entry.task_id for turn in unfinished() if turn.stuck]
    if words and not asked.before_at:
        hits = store().search(words, asked.owner or ALL, max_rows=_PAGE)
    tasks = _tasks(asked, only)
    return render_template(
        "conversations.html",
        asked=asked,
        tasks=tasks,
        hits=[hit for hit in hits if only is None or hit.task_id in only],
        has_more_hits=len(hits) == _PAGE,
        # The list has no sub-agents, so one is found only by its whole id.
        sub_agent=words if words and only is None and parent_of(words) else None,
        size=_PAGE,
    )


@pages.get("/queue")
def queue() -> str:
    every = unfinished()
    shown = sorted(every, key=lambda turn: (not turn.stuck, -turn.seconds))[:_QUEUE_ROWS]
    return render_template(
        "queue.html",
        turns=shown,
        titles=titles([turn.entry.task_id for turn in shown]),
        counts=Counter(turn.state for turn in every),
        stuck=sum(turn.stuck for turn in every),
    )


@pages.get("/usage")
def usage() -> str:
    count, today = arguments(_Period).days, now().date()
    days = [today - timedelta(ago) for ago in reversed(range(count))]
    rows = select(_USAGE, days[0], today)
    tokens = {(row.day, row.model): int(row.input + row.output) for row in rows}
    return render_template("usage.html", days=count, rows=rows, chart=chart_of(days, tokens))
