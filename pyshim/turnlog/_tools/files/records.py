"""Cuts a stream into its JSON records, holding one at a time and going on after a damaged one.

JSON Lines, an array and pretty-printed objects are all the same here: values with white space,
commas or one pair of brackets around them.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from turnlog._tools.files.shapes import is_message

UNDECODABLE = "\udcff"
"""Stands for bytes that are not text. No decoder gives half a surrogate pair otherwise."""

codecs.register_error("turnlog.mark", lambda error: (UNDECODABLE, error.end))

_CHUNK = 1 << 16
_LOOKAHEAD = 64  # Longer than any token that the end of a chunk can cut, but for a string.
_GAP = re.compile("[ \t\n,\ufeff]*")
_CLEAN_END = re.compile(r"[ \t]*(?:\{|,?[ \t]*(?:\n|\Z))")
_OPENS_BLOCK = re.compile(r"\{[ \t]*\n")
_OPENS_RECORD = re.compile(r"[ \t]*(?=[{\]])")
_decode = json.JSONDecoder(parse_int=str).raw_decode


@dataclass(frozen=True, slots=True)
class Record:
    """Where a record starts, and its JSON text or else why it has none."""

    place: str
    text: str = ""
    problem: str | None = None
    item: int | None = None
    """Its number in the file's array, if it is in one."""


class _Window:
    """The part of the stream that has been read and not yet used."""

    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream = stream
        self.text = ""
        self.at = 0
        self.line = 1
        self.column = 0

    def read_more(self) -> bool:
        """Double the window, so that a long record is parsed in linear time."""
        more = self._stream.read(max(_CHUNK, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if len(self.text) - self.at < _LOOKAHEAD:
            self.read_more()
        return pattern.match(self.text, self.at)

    def locate(self, position: int) -> tuple[int, int]:
        if breaks := self.text.count("\n", self.at, position):
            return self.line + breaks, position - self.text.rindex("\n", self.at, position) - 1
        return self.line, self.column + position - self.at

    def move_to(self, position: int) -> None:
        self.line, self.column = self.locate(position)
        self.at = position

    def next_character(self) -> str:
        """Move to the next value or bracket. Empty at the end of the stream."""
        while (gap := self.match(_GAP)) and gap[0]:
            self.move_to(gap.end())
        return self.text[self.at : self.at + 1]

    def skip_line(self) -> bool:
        """False if it was the last."""
        while (end := self.text.find("\n", self.at)) < 0:
            self.move_to(len(self.text))
            if not self.read_more():
                return False
        self.move_to(end + 1)
        return True

    def value_end(self) -> int:
        """Where the value at hand ends, once enough has been read to tell."""
        while True:
            try:
                end = _decode(self.text, self.at)[1]
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterm") or len(self.text) - error.pos < _LOOKAHEAD
                if not (cut and self.read_more()):
                    raise
            else:
                if not (len(self.text) - end < _LOOKAHEAD and self.read_more()):
                    return end


def _take_value(window: _Window, in_array: bool) -> str:
    start_of_object = window.text[window.at] == "{"
    end = window.value_end()
    if not in_array and not _CLEAN_END.match(window.text, end):
        cause = "More text after the end" if start_of_object else "Expecting an object"
        raise json.JSONDecodeError(cause, window.text, end if start_of_object else window.at)
    text = window.text[window.at : end]
    window.move_to(end)
    return text


def _skip_damage(window: _Window) -> None:
    """Move past the line, or past a pretty-printed object: to the next that is no deeper."""
    indent = window.column
    spans_lines = window.match(_OPENS_BLOCK)
    while window.skip_line() and spans_lines:
        if (opening := window.match(_OPENS_RECORD)) and len(opening[0]) <= indent:
            return


def _explain(window: _Window, error: json.JSONDecodeError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "it nests too deeply"
    line, column = window.locate(error.pos)
    if line > window.line and not _OPENS_BLOCK.match(window.text, window.at):
        return "not JSON: the line ends before its object does"
    if window.text[error.pos : error.pos + 1] == "\n":
        return f"not JSON: line {line} ends inside a string"
    cause = error.msg.removesuffix(" at")
    return f"not JSON: {cause[0].lower()}{cause[1:]} at line {line}, column {column + 1}"


def _damaged(window: _Window, place: str, cause: str, in_array: bool) -> Record:
    first_line = window.line
    _skip_damage(window)
    last_line = window.line - (window.column == 0)
    if in_array or last_line > first_line:
        cause += f"; skipped to the end of line {last_line}"
    return Record(place, problem=cause)


def _records(window: _Window) -> Iterator[Record]:
    items: int | None = None  # how many the open array has had
    is_lines = damaged = False
    while character := window.next_character():
        if character == ("[" if items is None else "]") and not is_lines:
            items = 0 if items is None else None
            window.move_to(window.at + 1)
            continue
        place = f"line {window.line}"
        if items is not None:
            items += 1
            place += f", item {items}"
        try:
            text = _take_value(window, items is not None)
        except (json.JSONDecodeError, RecursionError) as error:
            damaged = True
            record = _damaged(window, place, _explain(window, error), items is not None)
            yield replace(record, item=items)
        else:
            is_lines = items is None
            yield Record(place, text, item=items)
    if items is not None and not damaged:
        problem = "the file ends before its array does"
        yield Record(f"line {window.line}", problem=problem, item=items + 1)


def _as_one(items: list[Record]) -> Record:
    """A conversation is taken whole or not at all."""
    place = items[0].place.removesuffix(", item 1")
    whole = Record(place, f"[{','.join(item.text for item in items)}]")
    return next((item for item in items if item.problem), whole)


def _with_messages_gathered(records: Iterator[Record]) -> Iterator[Record]:
    """An array that begins with a message is one record."""
    messages: list[Record] = []
    for record in records:
        if messages and record.item in (None, 1):
            yield _as_one(messages)
            messages = []
        if messages or (record.item == 1 and record.text and is_message(_decode(record.text)[0])):
            messages.append(record)
        else:
            yield record
    if messages:
        yield _as_one(messages)


def read_records(source: io.BufferedIOBase) -> Iterator[Record]:
    """Yield each record of a file in UTF-8, UTF-16 or UTF-32, and close it."""
    buffered = io.BufferedReader(source)
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    with io.TextIOWrapper(buffered, encoding, errors="turnlog.mark") as stream:
        yield from _with_messages_gathered(_records(_Window(stream)))
