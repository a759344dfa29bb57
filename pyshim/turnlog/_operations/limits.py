"""Spares the server a large event that it would refuse. The rules themselves are in SQL."""

import re
from itertools import accumulate

import msgspec

from turnlog.errors import TooLarge

_MAX_BYTES = 64 * 2**20
_MAX_NESTING = 200
_WORTH_CHECKING = 2**20  # the server refuses anything smaller quickly

_split = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw]).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes


def _nests_too_deep(text: bytes) -> bool:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_AS_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = re.sub(rb'"[^"]*"?', b"", structure)
    return _MAX_NESTING + 1 in accumulate(memoryview(steps).cast("b"))


def _check(event: bytes | msgspec.Raw, name: str) -> None:
    if len(event) > _MAX_BYTES:
        raise TooLarge(f"{name} is larger than 64 MiB")
    if len(event) > _WORTH_CHECKING and _nests_too_deep(bytes(event)):
        raise TooLarge(f"{name} nests more than {_MAX_NESTING} levels deep")


def _messages(text: bytes) -> list[bytes] | list[msgspec.Raw]:
    """The parts of `append`'s argument that are sure to be one event each."""
    try:
        parts: list[msgspec.Raw] | dict[str, msgspec.Raw] = _split(text)
    except RecursionError:
        return [text]
    except msgspec.DecodeError:
        return []
    if isinstance(parts, list):
        return parts
    return [text] if "role" in parts or "type" in parts else []  # a response may hold several


def within_limits(text: str, name: str) -> str:
    """Return the JSON text of the argument `name`, unless an event in it is past a limit."""
    if len(text) > _WORTH_CHECKING:
        if name == "messages":
            for message in _messages(text.encode()):
                _check(message, "a message")
        else:
            _check(text.encode(), name)
    return text
