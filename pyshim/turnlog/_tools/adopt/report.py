"""What became of one task, and the totals of a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

from turnlog._tools.adopt.drift import Drift
from turnlog._tools.adopt.rows import Fate, Row, Table

State = Literal["surveyed", "adopted", "unchanged", "erased", "deleted", "missing", "refused"]
TASKS_NAMED = 10


@dataclass
class Result:
    task_id: int | str
    state: State
    rows: list[Row] = field(default_factory=list)
    events: int = 0
    reason: str | None = None

    def details(self) -> dict[str, Any]:
        """The task, with its rows listed under each kind of drift that they show."""
        drift = defaultdict(list)
        for row in self.rows:
            for kind in row.drift:
                drift[kind.name.lower()].append(row.name)
        return {
            "task_id": self.task_id,
            "state": self.state,
            "reason": self.reason,
            "events": self.events,
            "rows": Counter(row.fate for row in self.rows),
            "drift": dict(sorted(drift.items())),
        }


@dataclass
class Tally:
    rows: int = 0
    tasks: int = 0
    first_tasks: list[int | str] = field(default_factory=list)


class Report:
    """Its size does not grow with the number of tasks."""

    def __init__(self) -> None:
        self.states: Counter[State] = Counter()
        self.fates: Counter[tuple[Table, Fate]] = Counter()
        self.drift = {kind: Tally() for kind in Drift}
        self.events = 0

    def add(self, result: Result) -> None:
        self.states[result.state] += 1
        self.events += result.events
        self.fates.update((row.table, row.fate) for row in result.rows)
        for kind, rows in Counter(kind for row in result.rows for kind in row.drift).items():
            tally = self.drift[kind]
            tally.rows += rows
            tally.tasks += 1
            if tally.tasks <= TASKS_NAMED:
                tally.first_tasks.append(result.task_id)
