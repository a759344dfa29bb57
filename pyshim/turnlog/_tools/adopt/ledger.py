"""What earlier runs wrote, read back from the log.

Adoption keeps no table. Each of its events has the event_id `xagent:<mark>:<detail>:<seq>`, which
outlives `prune` and `redact`.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from turnlog._tools.adopt.outcomes import Outcome

_PREFIX = "xagent"
# Events of the application's own that adoption could neither hide nor bring back.
_HARMLESS = ("trace.", "task_described", "snapshot")


class Mark(StrEnum):
    """What an event is for, with the detail that follows."""

    ROW = "row"  # table/id@version
    GONE = "gone"  # table/id
    TITLE = "title"  # version
    OPEN = "open"  # version
    STEP = "step"  # version
    HIDE = "hide"  # the seq of a step or notice
    REWIND = "rewind"  # how many turns stay
    MOVE = "move"
    OUTCOME = "outcome"  # which
    SUMMARY = "summary"  # version


def event_id(mark: Mark, detail: object, seq: int) -> str:
    return f"{_PREFIX}:{mark}:{detail}:{seq}"


@dataclass
class WrittenTurn:
    turn_id: str
    version: str | None = None
    submitted: bool = False
    outcome: Outcome = Outcome.OPEN
    steps: dict[int, str] = field(default_factory=dict)  # seq to version


class Ledger:
    """One task, folded from its events."""

    def __init__(self) -> None:
        self.seq = 0
        self.turns = [WrittenTurn("~0")]
        self.rows: dict[str, tuple[str, int]] = {}  # a source row's version, and its copy's seq
        self.title: str | None = None
        self.summary: str | None = None
        self.adopted = False
        self.continued = False  # the application has written to the conversation itself
        self.own_turn_ids: set[str] = set()
        self.named = {"~0": self.turns[0]}  # rewound turns too, since their ids stay taken

    def record(self, seq: int, key: str | None, event_type: str, turn_id: str) -> None:
        self.seq = seq
        parts = (key or "").split(":")
        if len(parts) == 4 and parts[0] == _PREFIX and parts[1] in list(Mark):
            self.adopted = True
            self._record_ours(Mark(parts[1]), parts[2], turn_id)
        elif not event_type.startswith(_HARMLESS):
            self.continued = True
            self.own_turn_ids.add(turn_id)

    def _record_ours(self, mark: Mark, detail: str, turn_id: str) -> None:
        match mark:
            case Mark.ROW:
                name, _, version = detail.partition("@")
                self.rows[name] = version, self.seq
            case Mark.GONE:
                del self.rows[detail]
            case Mark.TITLE:
                self.title = detail
            case Mark.OPEN:
                self.named[turn_id] = WrittenTurn(turn_id, detail)
                self.turns.append(self.named[turn_id])
            case Mark.STEP:
                self.named[turn_id].steps[self.seq] = detail
            case Mark.HIDE:
                self.named[turn_id].steps.pop(int(detail), None)
            case Mark.REWIND:
                del self.turns[int(detail) :]
            case Mark.MOVE:
                self.named[turn_id].submitted = True
            case Mark.OUTCOME:
                self.named[turn_id].outcome = Outcome(detail)
            case Mark.SUMMARY:
                self.summary = detail
