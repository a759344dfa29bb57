"""Draws what the user sees beside what the model gets."""

from collections.abc import Iterator
from itertools import groupby

from turnlog import Message, RequestFacts
from turnlog._tools.cli.terminal import counted, inert
from turnlog._tools.comparison import RECONSTRUCTION, Piece, Row, as_json, how_made, what_was_shared

_CLIP = 300
_LABEL_COLOURS = {"user": "cyan", "assistant": "green"}

_Lines = Iterator[list[tuple[str, str]]]
"""The lines of a cell, each as texts with their styles."""


def _clipped(text: str, full: bool) -> str:
    if full or len(text) <= _CLIP:
        return text
    return f"{text[:_CLIP]}… ({counted(len(text) - _CLIP, 'more character')})"


def _label(label: str) -> tuple[str, str]:
    return label, f"bold {_LABEL_COLOURS.get(label, 'yellow')}"


def _message_lines(message: Message, full: bool) -> _Lines:
    remarks = [
        f"seq {message.seq}",
        message.status if message.status != "complete" else None,
        message.delivery_status or message.turn_ending,
    ]
    yield [_label(message.role), (f" ({', '.join(filter(None, remarks))})", "dim")]
    yield [(message.content, "")]
    for name in ("attachments", "interactions", "annotations"):
        if value := getattr(message, name):
            yield [(_clipped(f"{name}: {as_json(value)}", full), "dim")]


def _piece_lines(piece: Piece, full: bool) -> _Lines:
    yield [_label(f"call {piece.label}" if piece.kind == "call" else piece.label)]
    yield [(piece.text, "") if piece.kind == "text" else (_clipped(piece.text, full), "dim")]


def _user_lines(row: Row, full: bool) -> _Lines:
    if row.message:
        yield from _message_lines(row.message, full)
    elif row.call:
        yield [_label(f"call {row.call.name}"), (f" (seq {row.call.seq}, {row.call.state})", "dim")]


def _model_lines(row: Row, full: bool) -> _Lines:
    for piece in row.pieces:
        yield from _piece_lines(piece, full)
    if row.reason:
        yield [(f"[{row.reason}] {row.explanation}", "magenta")]


def _cells(rows: list[Row], full: bool) -> Iterator[tuple[_Lines, _Lines]]:
    """What lies before the window is only counted: a window is how one asks for less."""
    unfolded = (step for row in rows for step in row.steps or [row])
    for outside, group in groupby(unfolded, lambda row: row.reason == "window" and not full):
        run = list(group)
        if outside:
            count = counted(sum(row.message is not None for row in run), "earlier message")
            yield iter([[(count, "dim")]]), _model_lines(run[0], full)
        else:
            yield from ((_user_lines(row, full), _model_lines(row, full)) for row in run)


def print_facts(facts: RequestFacts) -> None:
    """Print how a reply's request was made, and what it shared with the one before."""
    if not facts.exact:
        print(RECONSTRUCTION)
    print(how_made(facts), what_was_shared(facts), sep="\n")


def print_views(rows: list[Row], *, full: bool = False) -> None:
    """Print the two views in two columns. Without `full`, long payloads are clipped."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def drawn(lines: _Lines) -> Text:
        # Rich reads markup in a str, and never in a Text.
        return Text("\n").join(
            Text.assemble(*((inert(text), style) for text, style in line)) for line in lines
        )

    table = Table(box=box.SQUARE, expand=True, show_lines=True)
    for heading in ("The user sees", "The model gets"):
        table.add_column(heading, ratio=1, overflow="fold")
    for cells in _cells(rows, full):
        table.add_row(*map(drawn, cells))
    console = Console()
    with console.capture() as drawing:
        console.print(table)
    print(drawing.get(), end="", flush=True)
