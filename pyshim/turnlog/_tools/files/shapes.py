"""Tells a message from a conversation, and decides the format of conversations that name none.

The database says which formats fit a conversation. Where several do, the rest of the file decides.
"""

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import psycopg

from turnlog.errors import InvalidInput
from turnlog.models import StoredFormat

T = TypeVar("T")

# A message that has no role has a "type" or a "kind" beside one of these.
_BODY_KEYS = {"content", "data", "kwargs", "parts", "call_id", "encrypted_content"}


def is_message(value: Any) -> bool:
    """Whether a value is one message, and not a conversation."""
    if not isinstance(value, dict) or "messages" in value:
        return False
    keys = value.keys()
    return "role" in keys or bool(keys & {"type", "kind"} and keys & _BODY_KEYS)


@dataclass(frozen=True, slots=True)
class Fit:
    """The formats that read a conversation equally well."""

    formats: tuple[StoredFormat, ...] = ()
    usual: StoredFormat | None = None
    """The one to take if the file does not tell. None if the choice would change what is read."""

    def among(self, in_file: Counter[StoredFormat]) -> "Fit":
        """Keep those that most of the file's other conversations are plainly in."""
        most = max((in_file[format] for format in self.formats), default=0)
        return Fit(tuple(format for format in self.formats if in_file[format] == most), self.usual)

    def choose(self) -> StoredFormat:
        """Refuse a real tie."""
        if len(self.formats) == 1:
            return self.formats[0]
        if self.usual is None:
            raise InvalidInput(f"it could be {' or '.join(self.formats)}: say which with --format")
        return self.usual


def fit_of(connection: psycopg.Connection[Any], messages: list[str], usual: StoredFormat) -> Fit:
    """Ask the database. `usual` serves if it fits, and nothing is plainly one format's own."""
    query = "SELECT format, recognised FROM turnlog.fitting_formats(%s::json) ORDER BY format"
    rows = connection.execute(query, [f"[{','.join(messages)}]"]).fetchall()
    neutral = [format for format, recognised in rows if not recognised]
    fallback = next((format for format in (usual, "openai_chat") if format in neutral), None)
    return Fit(tuple(format for format, _ in rows), fallback)


def in_view_of_the_file(fitted: Iterable[tuple[T, Fit]]) -> Iterator[tuple[T, Fit]]:
    """Yield each item, in order, with the formats that are left for it.

    From the first that needs the whole file's word, they wait on disk until all have been seen.
    """
    in_file: Counter[StoredFormat] = Counter()
    waiting = 0
    with tempfile.TemporaryFile() as spool:
        for item, fit in fitted:
            if len(fit.formats) == 1:
                in_file.update(fit.formats)
            if waiting or len(fit.formats) > 1:
                pickle.dump((item, fit), spool)
                waiting += 1
            else:
                yield item, fit
        spool.seek(0)
        for _ in range(waiting):
            item, fit = pickle.load(spool)
            yield item, fit.among(in_file)
