"""The pages about many conversations: the list with its search, the queue, and usage."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Annotated, NamedTuple

from flask import Blueprint, render_template
from msgspec import Meta

from turnlog import ALL, QueueEntry, Task
from turnlog._tools.inspector.chart import chart_of
from turnlog._tools.inspector.reading import arguments, select, store, titles

pages = Blueprint("overviews", __name__)

_PAGE = 50
_QUEUE_ROWS = 200
_UNCLAIMED_FOR = timedelta(minutes=1)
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
    before_at: Annotated[datetime, Meta(tz=True)] | None = None
    before_task: str = ""


@dataclass(frozen=True)
class _Period:
    days: Annotated[int, Meta(ge=1, le=366)] = 30


class _Queued(NamedTuple):
    entry: QueueEntry
    trouble: str | None
    seconds: int


@pages.app_template_filter()
def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


@pages.app_template_filter()
def duration(seconds: int) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    return next((f"{seconds // n} {unit}" for n, unit in units if seconds >= n), f"{seconds} s")


def _now() -> datetime:
    """The database's clock, by which leases lapse."""
    now: datetime = select("SELECT now()")[0].now
    return now.astimezone(UTC)


@pages.get("/")
def conversations() -> str:
    asked = arguments(_Listing)
    if asked.q.strip():
        hits = store().search(asked.q, asked.owner or ALL, max_rows=_PAGE)
        return render_template("conversations.html", asked=asked, hits=hits, size=_PAGE)
    at = asked.before_at
    before = Task(asked.before_task, None, None, None, at, at, 0, None) if at else None
    tasks = store().tasks(asked.owner or ALL, before=before, max_rows=_PAGE + 1)
    return render_template("conversations.html", asked=asked, tasks=tasks, size=_PAGE)


def _trouble(entry: QueueEntry, is_next: bool, now: datetime) -> str | None:
    """Why a turn will not move by itself, if it will not."""
    if entry.delivery_status == "outcome_unknown":
        return "Its worker was lost during an effect. Answer the call, requeue it or end it."
    if entry.delivery_status == "waiting":
        return "It waits for an approval or a requeue."
    if entry.lease_until and entry.lease_until <= now:
        return "Its lease has lapsed, and no worker has taken over."
    if is_next and entry.pending_since and now - entry.pending_since > _UNCLAIMED_FOR:
        return "It is next in its conversation, and no worker has claimed it."
    return None


def _queued(entries: list[QueueEntry], now: datetime) -> Iterator[_Queued]:
    for _, turns in groupby(entries, lambda entry: entry.task_id):
        for number, entry in enumerate(turns):
            seconds = max(int((now - entry.since).total_seconds()), 0)
            yield _Queued(entry, _trouble(entry, number == 0, now), seconds)


@pages.get("/queue")
def queue() -> str:
    every = list(_queued(store().queue(), _now()))
    shown = sorted(every, key=lambda turn: (not turn.trouble, -turn.seconds))[:_QUEUE_ROWS]
    return render_template(
        "queue.html",
        turns=shown,
        titles=titles([turn.entry.task_id for turn in shown]),
        counts=Counter(turn.entry.delivery_status for turn in every),
        stuck=sum(turn.trouble is not None for turn in every),
    )


@pages.get("/usage")
def usage() -> str:
    count, today = arguments(_Period).days, _now().date()
    days = [today - timedelta(ago) for ago in reversed(range(count))]
    rows = select(_USAGE, days[0], today)
    tokens = {(row.day, row.model): int(row.input + row.output) for row in rows}
    return render_template("usage.html", days=count, rows=rows, chart=chart_of(days, tokens))
