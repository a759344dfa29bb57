"""Finds where a context has each message.

A format may split a message into blocks or merge it with its neighbours, so a message is a run of
whole pieces of its role that have its text, whitespace aside.
"""

from bisect import bisect_left
from itertools import accumulate

from turnlog import Message
from turnlog._tools.comparison.pieces import Piece

_FAILURE = "Previous execution failed:"
_MEDIA_LEFT_OUT = "[An image or file was left out to save space.]"
_NO_TEXT = "(no text)"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _is_media(piece: Piece) -> bool:
    return piece.kind == "extra" or (piece.kind == "text" and piece.text == _MEDIA_LEFT_OUT)


class _Speech:
    """All that one role says, as one string."""

    def __init__(self, pieces: list[Piece], role: str) -> None:
        said = {
            place: text
            for place, piece in enumerate(pieces)
            if (piece.kind, piece.label) == ("text", role) and not _is_media(piece)
            if (text := _squeezed(piece.text))
        }
        self.places = list(said)
        self.offsets = [0, *accumulate(map(len, said.values()))]
        self.piece_at = {offset: number for number, offset in enumerate(self.offsets)}
        self.text = "".join(said.values())

    def find(self, words: str, start: int) -> range | None:
        at = self.text.find(words, self.offsets[bisect_left(self.places, start)])
        while at >= 0:
            first, past_last = self.piece_at.get(at), self.piece_at.get(at + len(words))
            if first is not None and past_last is not None:
                return range(self.places[first], self.places[past_last - 1] + 1)
            at = self.text.find(words, self.offsets[bisect_left(self.offsets, at + 1)])
        return None


class Finder:
    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._speech = {role: _Speech(pieces, role) for role in ("user", "assistant")}

    def find(self, message: Message, start: int) -> range | None:
        """The first pieces from `start` on that stand for the message, with the media around."""
        if message.status == "notice":
            places = range(start, len(self._pieces))
            found = (p for p in places if self._pieces[p].text.startswith(_FAILURE))
            return next((range(place, place + 1) for place in found), None)
        words = _squeezed(message.content)
        run = (
            self._speech[message.role].find(words, start)
            if words
            else self._wordless(message.role, start)
        )
        if run is None or not message.attachments:
            return run
        first, past_last = run.start, run.stop
        while first > start and self._has_media(first - 1, message.role):
            first -= 1
        while past_last < len(self._pieces) and self._has_media(past_last, message.role):
            past_last += 1
        return range(first, past_last)

    def _wordless(self, role: str, start: int) -> range | None:
        """What stands for a message with no words, if that comes before the next that has some."""
        for place in range(start, len(self._pieces)):
            piece = self._pieces[place]
            if piece.kind not in ("text", "extra"):
                continue
            if not _is_media(piece) and piece.text.strip() not in ("", _NO_TEXT):
                break
            if piece.label == role:
                return range(place, place + 1)
        return None

    def _has_media(self, place: int, role: str) -> bool:
        return self._pieces[place].label == role and _is_media(self._pieces[place])
