"""Events on their way to the log, for one task."""

from datetime import datetime
from typing import Any

import psycopg

from turnlog._shared.codec import encode
from turnlog._tools.adopt.ledger import Ledger, Mark, event_id

_READ = """
    SELECT seq, event_id, event_type, turn_id FROM turnlog.trace_events
    WHERE task_id = %s AND tenant = turnlog.current_tenant() ORDER BY seq"""
_INSERT = """
    INSERT INTO turnlog.trace_events (task_id, expected_seq, event_id, event_type, turn_id, format,
                                      data, meta, attempt, delivery, created_at)
    VALUES (%s, %s, %s, %s, %s, %s, %s::json, %s::json, %s, %s, %s)"""


class Events:
    """Each event names the seq that it follows, so a writer in between makes the whole fail."""

    def __init__(self, connection: psycopg.Connection[Any], task_id: str) -> None:
        self.connection = connection
        self.task_id = task_id
        self.ledger = Ledger()
        self._queued: list[tuple[object, ...]] = []
        log = connection.execute(_READ, [task_id]).fetchall()
        # An erasure may be half done, and what is left of the log then makes no sense.
        self.erased = any(event_type == "erased" for _, _, event_type, _ in log)
        for event in [] if self.erased else log:
            self.ledger.record(*event)

    def add(
        self,
        mark: Mark,
        detail: object,
        event_type: str,
        data: Any,
        at: datetime | None,
        turn_id: str = "~0",
        *,
        meta: Any = None,
        format: str | None = None,
        attempt: int | None = None,
        delivery: str | None = None,
    ) -> int:
        """Queue an event, bring the ledger up to date with it, and return its seq."""
        seq = self.ledger.seq + 1
        key = event_id(mark, detail, seq)
        payload = encode(data, "data"), meta and encode(meta, "meta")
        head = self.task_id, seq - 1, key, event_type, turn_id, format
        self._queued.append((*head, *payload, attempt, delivery, at))
        self.ledger.record(seq, key, event_type, turn_id)
        return seq

    def flush(self) -> int:
        """Insert what is queued, and return how many that was."""
        queued, self._queued = self._queued, []
        self.connection.cursor().executemany(_INSERT, queued)
        return len(queued)
