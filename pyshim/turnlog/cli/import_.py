"""`turnlog import`."""

import io
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import click

from turnlog import Format, PermissionDenied, SchemaError, TurnlogError, Unavailable
from turnlog.cli import database, options
from turnlog.cli.failures import FOUND_PROBLEMS
from turnlog.cli.terminal import counted, note, progress, say
from turnlog.files.conversation import Conversation, parse
from turnlog.files.importing import Importer, Outcome
from turnlog.files.records import Record, read_records

_KEYS_NAMED = 10


def _size(file: io.BufferedIOBase) -> int | None:
    if not file.seekable():
        return None
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(start)
    return end


@dataclass
class _Report:
    """Tells of each problem as it comes, and of the totals at the end."""

    conversations: Counter[str] = field(default_factory=Counter)
    messages: int = 0
    other_keys: set[str] = field(default_factory=set)

    def refused(self, record: Record, cause: object) -> None:
        note(f"{record.place}: {cause}")
        self.conversations["refused"] += 1

    def stored(self, record: Record, conversation: Conversation, outcome: Outcome) -> None:
        if outcome.other_format:
            note(
                f"{record.place}: warning: task {outcome.task_id} has these messages already, "
                f"and keeps them as {outcome.other_format}"
            )
        kind = "new" if outcome.was_new else "extended" if outcome.added else "unchanged"
        self.conversations[kind] += 1
        self.messages += outcome.added
        if len(self.other_keys) < _KEYS_NAMED:
            self.other_keys.update(conversation.other_keys)

    def finish(self) -> None:
        if not self.conversations:
            note("warning: the file holds no conversation")
        if self.other_keys:
            names = ", ".join(sorted(self.other_keys)[:_KEYS_NAMED])
            note(f"warning: the file has keys that are not stored, such as: {names}")
        kinds = ("new", "extended", "unchanged", "refused")
        totals = ", ".join(f"{self.conversations[kind]:,} {kind}" for kind in kinds)
        say(f"Imported {counted(self.messages, 'message')}. Conversations: {totals}.")
        if self.conversations["refused"]:
            raise click.exceptions.Exit(FOUND_PROBLEMS)


def _import(importer: Importer, record: Record, format: Format | None, report: _Report) -> None:
    try:
        conversation = parse(record, format)
        report.stored(record, conversation, importer.add(conversation))
    except (SchemaError, PermissionDenied, Unavailable):
        raise  # No other line would fare better.
    except TurnlogError as error:
        report.refused(record, error)
    except RecursionError:
        report.refused(record, "it nests too deeply")


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option(
    "--format",
    type=options.FORMAT,
    help="The format of conversations that name none. Default: openai_chat.",
)
def import_(file: io.BufferedIOBase, format: Format | None) -> None:
    """Store the conversations of a file.

    FILE is JSON Lines or one JSON array of {"id", "system", "messages"}, or - for standard input.
    Running it again adds only what is new. Exits with 1 if any conversation was refused.
    """
    report = _Report()
    size = _size(file)
    with (
        closing(Importer(database.connect(), database.tenant())) as importer,
        progress("Importing", size) as show,
    ):
        for done, record in enumerate(read_records(file), 1):
            _import(importer, record, format, report)
            show(file.tell() if size else done, counted(done, "conversation"))
    report.finish()
