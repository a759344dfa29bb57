"""Stores conversations so that doing it again adds only what is new."""

import hashlib
import json
import sqlite3
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import psycopg

from turnlog import Event, KeyConflict, SeqMismatch, Store
from turnlog._tools.files.conversation import Conversation, Entry
from turnlog._tools.files.exporting import stored_conversation

_MESSAGES_PER_CALL = 10_000


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one conversation."""

    task_id: str
    was_new: bool
    added: int
    other_format: str | None = None
    """The format in which its messages were stored earlier, if that is not the file's."""


def _value(entry: Entry) -> tuple[Any, Any]:
    """What is compared: spacing, escapes and key order are not content."""
    return json.loads(entry.message), json.loads(entry.meta)


def _first_difference(entries: list[Entry], log: list[Event], stored: list[Event]) -> int | None:
    # A redacted message has no text left to compare, and must not be brought back.
    redacted = {event.data["seq"] for event in log if event.event_type == "redacted"}
    for number, (entry, event) in enumerate(zip(entries, stored, strict=False), 1):
        if event.seq not in redacted:
            message, meta = _value(entry)
            if message != event.data or meta not in (None, event.meta):
                return number
    return None


class Importer:
    """Imports the conversations of one file, each in its own transaction."""

    def __init__(self, connection: psycopg.Connection[Any], tenant: str | None) -> None:
        self._connection = connection
        self._store = Store(connection, tenant)
        # A nameless SQLite database spills to disk, so memory does not grow with the file.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (digest PRIMARY KEY, times) WITHOUT ROWID")

    def close(self) -> None:
        """Forget the file."""
        self._seen.close()

    def add(self, conversation: Conversation) -> Outcome:
        """Store whatever the task does not have yet, or raise and store nothing."""
        entries = conversation.entries
        task_id = self._derived_id(entries) if conversation.id is None else conversation.id
        while True:
            try:
                return self._extend(task_id, entries, conversation.configured)
            except SeqMismatch:
                continue  # Someone wrote to the task after it was compared.

    def _derived_id(self, entries: list[Entry]) -> str:
        """From the content, the tenant, and how often the file has had that content."""
        content = json.dumps([self._store.tenant or "", *map(_value, entries)], sort_keys=True)
        digest = hashlib.sha256(content.encode()).hexdigest()[:24]
        (times,) = self._seen.execute(
            "INSERT INTO seen VALUES (?, 1)"
            " ON CONFLICT (digest) DO UPDATE SET times = times + 1 RETURNING times",
            [digest],
        ).fetchone()
        return f"import-{digest}" if times == 1 else f"import-{digest}-{times}"

    def _extend(self, task_id: str, entries: list[Entry], configured: str | None) -> Outcome:
        log = self._store.events(task_id)
        stored = [event for event in log if event.event_type == "message"]
        if differing := _first_difference(entries, log, stored):
            if self._is_its_own_export(task_id, entries):
                return Outcome(task_id, was_new=False, added=0)
            raise KeyConflict(
                f"task {task_id} is already stored, and its message {differing} is another"
            )
        if any(event.event_type == "configured" for event in log):
            configured = None  # An older file must not undo a deploy, or a redaction.
        new = entries[len(stored) :]
        if new or configured:
            self._append(task_id, new, configured, log[-1].seq if log else 0)
        pairs = zip(entries, stored, strict=False)
        other = next((event.format for entry, event in pairs if event.format != entry.format), None)
        return Outcome(task_id, not stored, len(new), other)

    def _is_its_own_export(self, task_id: str, entries: list[Entry]) -> bool:
        """An export differs from the log: it is in turn order, and lacks what is hidden."""
        exported = stored_conversation(self._connection, task_id, self._store.tenant).entries
        return list(map(_value, exported[: len(entries)])) == list(map(_value, entries))

    def _append(self, task_id: str, entries: list[Entry], configured: str | None, seq: int) -> None:
        batches = [
            list(run)
            for start in range(0, len(entries), _MESSAGES_PER_CALL)
            for _, run in groupby(entries[start : start + _MESSAGES_PER_CALL], lambda e: e.format)
        ]
        with self._connection.transaction() if len(batches) > 1 or configured else nullcontext():
            if configured:  # First, because a change drops the signed thinking before it.
                seq = self._store.append_event(
                    task_id, "configured", configured, expected_seq=seq
                ).seq
            for batch in batches:
                metas = [entry.meta for entry in batch]
                seq = self._store.append(
                    task_id,
                    f"[{','.join(entry.message for entry in batch)}]",
                    batch[0].format,
                    meta=None if set(metas) == {"null"} else f"[{','.join(metas)}]",
                    expected_seq=seq,
                ).seq
