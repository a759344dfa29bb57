"""Rows of the source, and what adoption has found out about each."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from turnlog._tools.adopt.drift import Drift


class Table(StrEnum):
    CHAT = "task_chat_messages"
    TRACE = "trace_events"
    EXECUTION = "task_execution_events"


class Fate(StrEnum):
    """What a row gives the conversation. Whatever that is, the log gets a copy of the row."""

    ADOPTED = "adopted"
    MERGED = "merged"
    DUPLICATE = "duplicate"
    TRACE = "trace"


_TIME_COLUMN = {Table.CHAT: "created_at", Table.TRACE: "timestamp", Table.EXECUTION: "occurred_at"}


@dataclass(eq=False)
class Row:
    table: Table
    text: str  # as PostgreSQL wrote it, so that the copy loses no digit
    columns: dict[str, Any]
    at: datetime
    fate: Fate = Fate.TRACE
    drift: set[Drift] = field(default_factory=set)
    turn: int = 0

    @property
    def id(self) -> int:
        return int(self.columns["id"])

    @property
    def name(self) -> str:
        return f"{self.table}/{self.id}"


@dataclass
class Task:
    id: int
    details: dict[str, str]
    created_at: datetime | None
    rows: list[Row]

    def rows_of(self, table: Table) -> list[Row]:
        return sorted((row for row in self.rows if row.table is table), key=lambda row: row.id)


def _float(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= 4000 else text


_decode = json.JSONDecoder(parse_float=_float, parse_int=_integer).decode


def parse_time(value: str | None) -> datetime | None:
    """None for NULL, and for a time such as `infinity` that Python cannot hold."""
    try:
        at = datetime.fromisoformat(value or "")
    except ValueError:
        return None
    return at if at.tzinfo else at.replace(tzinfo=UTC)


def parse_rows(texts: list[tuple[Table, str]], start: datetime | None) -> list[Row]:
    """Parse rows given as JSON text. One with no time takes that of the row before it."""
    parsed = [(table, text, _decode(text)) for table, text in texts]
    times = [parse_time(columns.get(_TIME_COLUMN[table])) for table, _, columns in parsed]
    at = start or next(filter(None, times), datetime.fromtimestamp(0, UTC))
    rows = []
    for (table, text, columns), own in zip(parsed, times, strict=True):
        at = own or at
        rows.append(Row(table, text, columns, at))
    return rows


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    """SQL NULL, JSON null and `[]` all mean nothing."""
    return value if isinstance(value, list) else []


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
