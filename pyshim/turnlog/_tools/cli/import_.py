"""`turnlog import`."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import click
import psycopg

from turnlog import InvalidInput, PermissionDenied, SchemaError, Store, TurnlogError, Unavailable
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import FOUND_PROBLEMS
from turnlog._tools.cli.terminal import counted, note, progress, say
from turnlog._tools.files.conversation import (
    SENT_KEYS,
    STORED_FORMATS,
    Conversation,
    OtherKind,
    parse,
)
from turnlog._tools.files.importing import Importer, Outcome
from turnlog._tools.files.records import Record, read_records
from turnlog._tools.files.shapes import Fit, fit_of, in_view_of_the_file
from turnlog.models import StoredFormat

_KEYS_NAMED = 10


def _size(file: io.BufferedIOBase) -> int | None:
    if not file.seekable():
        return None
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(start)
    return end


@dataclass
class _OtherRecords:
    """Records in a row that are no conversations. A file of another kind has nothing else."""

    first: str
    count: int = 0
    keys: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        found = ", ".join(json.dumps(key[:40]) for key in list(self.keys)[:_KEYS_NAMED]) or "none"
        more = f" and the next {counted(self.count - 1, 'record')}" if self.count > 1 else ""
        hint = ": this is one message, so put it in a list" if "role" in self.keys else ""
        return (
            f'{self.first}{more}: no "messages"{hint}. The keys found: {found}. Wanted: '
            '{"messages": [{"role": ..., "content": ...}, ...]}, that list alone, or a request body'
        )


@dataclass
class _Report:
    """Tells of each problem as it comes, and of the totals at the end."""

    conversations: Counter[str] = field(default_factory=Counter)
    messages: int = 0
    other_keys: set[str] = field(default_factory=set)
    sent_keys: Counter[str] = field(default_factory=Counter)
    others: _OtherRecords | None = None

    def of_another_kind(self, record: Record, keys: list[str]) -> None:
        self.others = self.others or _OtherRecords(record.place)
        self.others.count += 1
        if len(self.others.keys) < _KEYS_NAMED:
            self.others.keys |= dict.fromkeys(keys)
        self.conversations["refused"] += 1

    def _tell_of_others(self) -> None:
        if self.others:
            note(str(self.others))
        self.others = None

    def refused(self, record: Record, cause: object) -> None:
        self._tell_of_others()
        note(f"{record.place}: {cause}")
        self.conversations["refused"] += 1

    def stored(self, record: Record, conversation: Conversation, outcome: Outcome) -> None:
        self._tell_of_others()
        if outcome.other_format:
            note(
                f"{record.place}: warning: task {outcome.task_id} has these messages already, "
                f"and keeps them as {outcome.other_format}"
            )
        kind = "new" if outcome.was_new else "extended" if outcome.added else "unchanged"
        self.conversations[kind] += 1
        self.messages += outcome.added
        self.sent_keys.update(key for key in conversation.other_keys if key in SENT_KEYS)
        if len(self.other_keys) < _KEYS_NAMED:
            self.other_keys.update(key for key in conversation.other_keys if key not in SENT_KEYS)

    def finish(self) -> None:
        self._tell_of_others()
        if not self.conversations:
            note("warning: the file holds no conversation")
        if self.other_keys:
            names = ", ".join(sorted(self.other_keys)[:_KEYS_NAMED])
            note(f"warning: the file has keys that are not stored, such as: {names}")
        for key, count in self.sent_keys.items():
            note(
                f'warning: in {counted(count, "conversation")} the model also got what "{key}" '
                "holds or names, which is not stored"
            )
        kinds = ("new", "extended", "unchanged", "refused")
        totals = ", ".join(f"{self.conversations[kind]:,} {kind}" for kind in kinds)
        say(f"Imported {counted(self.messages, 'message')}. Conversations: {totals}.")
        if self.conversations["refused"]:
            raise click.exceptions.Exit(FOUND_PROBLEMS)


def _fit(connection: psycopg.Connection[Any], record: Record) -> Fit:
    """No format at all, for a record that names its own or is no conversation."""
    fit = Fit()

    def ask(messages: list[str], usual: StoredFormat) -> StoredFormat:
        nonlocal fit
        fit = fit_of(connection, messages, usual)
        return usual

    with suppress(InvalidInput, RecursionError):  # They are told of when its turn comes.
        parse(record, ask)
    return fit


def _import(importer: Importer, record: Record, fit: Fit, report: _Report) -> None:
    try:
        conversation = parse(record, lambda *_: fit.choose())
        report.stored(record, conversation, importer.add(conversation))
    except (SchemaError, PermissionDenied, Unavailable):
        raise  # No other line would fare better.
    except OtherKind as error:
        report.of_another_kind(record, error.keys)
    except TurnlogError as error:
        report.refused(record, error)
    except RecursionError:
        report.refused(record, "it nests too deeply")


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option(
    "--format",
    type=click.Choice(STORED_FORMATS),
    help="The format of conversations that name none. Default: by their shape.",
)
def import_(file: io.BufferedIOBase, format: StoredFormat | None) -> None:
    """Store the conversations of a file.

    FILE is JSON Lines or one JSON array of {"id", "system", "messages"}, or - for standard input.
    A request's body, a list of messages and a framework's dump of its messages will do as well.
    Running it again adds only what is new. Exits with 1 if any conversation was refused.
    """
    report = _Report()
    size = _size(file)
    connection, tenant = database.connect(), database.tenant()
    Store(connection, tenant).events("", max_rows=0)  # Names the cause if the schema is another.
    with closing(Importer(connection, tenant)) as importer, progress("Importing", size) as show:

        def fitted() -> Iterator[tuple[tuple[Record, int], Fit]]:
            for done, record in enumerate(read_records(file), 1):
                reached = file.tell() if size else done
                show(reached, f"{counted(done, 'conversation')} read")
                yield (record, reached), Fit((format,)) if format else _fit(connection, record)

        for done, ((record, reached), fit) in enumerate(in_view_of_the_file(fitted()), 1):
            _import(importer, record, fit, report)
            show(reached, counted(done, "conversation"))
    report.finish()
