"""`turnlog import`."""

import io
from collections import Counter
from contextlib import closing

import click

from turnlog import Format, PermissionDenied, SchemaError, TurnlogError, Unavailable
from turnlog.cli import database, options
from turnlog.cli.failures import FOUND_PROBLEMS
from turnlog.cli.terminal import counted, note, progress, say
from turnlog.files.conversation import parse
from turnlog.files.importing import Importer
from turnlog.files.records import Record, read_records


def _size(file: io.BufferedIOBase) -> int | None:
    if not file.seekable():
        return None
    start, end = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(start)
    return end


def _import_record(importer: Importer, record: Record, format: Format | None) -> dict[str, int]:
    """Import one record or say why not, and return what to add to the tally."""
    try:
        outcome = importer.add(parse(record, format))
    except (SchemaError, PermissionDenied, Unavailable):
        raise  # no other line would fare better
    except (TurnlogError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else error
        note(f"{record.place}: {cause}")
        return {"refused": 1}
    if outcome.other_format:
        note(
            f"{record.place}: warning: task {outcome.task_id} has these messages already, "
            f"and keeps them as {outcome.other_format}"
        )
    kind = "new" if outcome.was_new else "extended" if outcome.added else "unchanged"
    return {kind: 1, "messages": outcome.added}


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
    tally: Counter[str] = Counter()
    size = _size(file)
    with (
        closing(Importer(database.connect(), database.tenant())) as importer,
        progress("Importing", size) as show,
    ):
        for done, record in enumerate(read_records(file), 1):
            tally.update(_import_record(importer, record, format))
            show(file.tell() if size else done, counted(done, "conversation"))
    kinds = ", ".join(
        f"{tally[kind]:,} {kind}" for kind in ("new", "extended", "unchanged", "refused")
    )
    say(f"Imported {counted(tally['messages'], 'message')}. Conversations: {kinds}.")
    if tally["refused"]:
        raise click.exceptions.Exit(FOUND_PROBLEMS)
