"""Draws what the user sees beside what the model gets."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from turnlog import Message
from turnlog.cli.terminal import counted, inert

_CLIP = 300
_LABEL_COLOURS = {"user": "cyan", "assistant": "green"}


@dataclass(frozen=True, slots=True)
class _Cell:
    role: str
    text: str
    remarks: str = ""
    details: tuple[str, ...] = ()
    """Whatever is not text, such as a call or an attachment."""
    pairable: bool = True

    @property
    def key(self) -> tuple[str, str]:
        return self.role, "".join(self.text.split())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _user_cell(message: Message) -> _Cell:
    remarks = [
        f"seq {message.seq}",
        message.status if message.status != "complete" else None,
        message.delivery_status or message.turn_ending,
        "gated" if message.gated else None,
        "summarised" if message.summarised else None,
    ]
    extras = {"attachments": message.attachments, "interactions": message.interactions}
    details = tuple(f"{name}: {_json(value)}" for name, value in extras.items() if value)
    pairable = not message.summarised and message.status != "notice"
    return _Cell(message.role, message.content, ", ".join(filter(None, remarks)), details, pairable)


def _model_cell(item: dict[str, Any]) -> _Cell:
    """Works on any format: text is shown as text, and all the rest as JSON."""
    label = "role" if "role" in item else "type"
    rest = {key: value for key, value in item.items() if key != label and value is not None}
    content = rest.pop("parts" if "parts" in rest else "content", [])
    texts, details = [], []
    for block in content if isinstance(content, list) else [content]:
        text = block.get("text") if isinstance(block, dict) else block
        if isinstance(text, str):
            texts.append(text)
        else:
            details.append(_json(block))
    if rest:
        details.append(_json(rest))
    role = str(item.get(label, "item"))
    return _Cell("assistant" if role == "model" else role, "\n".join(texts), details=tuple(details))


def _model_cells(context: dict[str, Any]) -> list[_Cell]:
    """A context has its list last, after any instructions and tools."""
    *beside, (_, items) = context.items()
    cells = [{"role": key, "content": value} for key, value in beside]
    return [_model_cell(item) for item in cells + items]


def _rows(seen: list[_Cell], sent: list[_Cell]) -> Iterator[tuple[_Cell | None, _Cell | None]]:
    """Both lists in their own order, with a message that is in both on one row."""
    places: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for place, cell in enumerate(sent):
        places[cell.key].append(place)
    unpaired: list[_Cell] = []
    drawn = 0
    for cell in seen:
        candidates = places[cell.key]
        while candidates and candidates[0] < drawn:
            candidates.popleft()
        if not (candidates and cell.pairable):
            unpaired.append(cell)
            continue
        place = candidates.popleft()
        yield from _bottom_aligned(unpaired, sent[drawn:place])
        yield cell, sent[place]
        unpaired, drawn = [], place + 1
    yield from _bottom_aligned(unpaired, sent[drawn:])


def _bottom_aligned(
    left: list[_Cell], right: list[_Cell]
) -> list[tuple[_Cell | None, _Cell | None]]:
    """So a failure notice stands beside the model's line, which is the last of its turn."""
    return list(zip_longest(reversed(left), reversed(right)))[::-1]


def _clipped(text: str, full: bool) -> str:
    if full or len(text) <= _CLIP:
        return text
    return f"{text[:_CLIP]}… ({counted(len(text) - _CLIP, 'more character')})"


def _spans(cell: _Cell | None, full: bool) -> Iterator[tuple[str, str]]:
    """A cell's text and styles."""
    if cell is None:
        return
    yield cell.role, f"bold {_LABEL_COLOURS.get(cell.role, 'yellow')}"
    if cell.remarks:
        yield f" ({cell.remarks})", "dim"
    if cell.text:
        yield "\n" + _clipped(cell.text, full or cell.role in _LABEL_COLOURS), ""
    for detail in cell.details:
        yield "\n" + _clipped(detail, full), "dim"


def print_views(messages: list[Message], context: dict[str, Any], *, full: bool = False) -> None:
    """Print the two views in two columns. Without `full`, long payloads are clipped."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SQUARE, expand=True, show_lines=True)
    for heading in ("The user sees", "The model gets"):
        table.add_column(heading, ratio=1, overflow="fold")
    for row in _rows([_user_cell(message) for message in messages], _model_cells(context)):
        # Rich reads markup in a str, and never in a Text.
        table.add_row(
            *(
                Text.assemble(*((inert(t), style) for t, style in _spans(cell, full)))
                for cell in row
            )
        )
    console = Console()
    with console.capture() as drawing:
        console.print(table)
    print(drawing.get(), end="", flush=True)
