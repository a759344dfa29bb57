"""What a committed write has to tell followers and workers, and the statement that tells it."""

import hashlib
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from turnlog._operations.statement import Statement
from turnlog.models import Next

_UNSEEN = {"renew", "snapshot", "prune", "record_usage"}
_ROUTINE = {
    *("append", "append_event", "append_events", "answer_json", "configure"),
    *("advance", "dispatch", "hand_off"),
}
_OTHER_TASKS = ("new_task_id", "child_task_id")


class News(NamedTuple):
    """A hint, so it errs towards saying too much: `feed` and `claim` decide."""

    task_ids: Collection[str]
    work: bool
    """Whether a turn may have become claimable."""
    urgent: bool
    """Whether somebody is likely to be waiting for just this."""


def news_of(statement: Statement[Any], answer: object) -> News | None:
    """What to tell once a statement has committed."""
    if statement.locks is None or (function := _function_of(statement.template)) in _UNSEEN:
        return None
    if isinstance(answer, Next):
        return News([statement.locks], work=answer.more, urgent=answer.more)
    arguments = statement.arguments
    if function in _ROUTINE:
        # From outside a claim, it may be the result that a turn waits for.
        in_claim = statement.in_claim or arguments.get("attempt") is not None
        kind = arguments.get("event_type")
        work = kind == "delivery_expired" or not (in_claim or kind == "delta")
        return News([statement.locks], work, urgent=False)
    others = [str(arguments[name]) for name in _OTHER_TASKS if name in arguments]
    return News([statement.locks, *others], work=True, urgent=True)


@cache
def _function_of(template: str) -> str:
    return template.partition("turnlog.")[2].partition("(")[0]


def hash_of(task_id: object) -> str:
    """How a nudge names a task."""
    return hashlib.sha256(str(task_id).encode(errors="replace")).hexdigest()[:4]


def nudge(task_ids: Collection[str], work: bool, sender: int) -> tuple[str, list[str | None]]:
    """The SQL and values of a call of `nudge`."""
    sql = "SELECT CAST(turnlog.nudge($1::text[], $2::boolean, $3::int) AS text)"
    # An array's elements are quoted as JSON's strings are, but have no other escapes.
    quoted = (task_id.replace("\\", "\\\\").replace('"', '\\"') for task_id in task_ids)
    array = '{"' + '","'.join(quoted) + '"}'
    # No task has an id that cannot be sent, and one such must not spoil the nudge of the others.
    return sql, [array.replace("\0", "").encode(errors="replace").decode(), str(work), str(sender)]
