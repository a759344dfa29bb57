"""Python values to JSON text and back, losing nothing on the way."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar, cast

import msgspec

from turnlog.errors import InvalidInput, TooLarge

T = TypeVar("T")


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # an SDK's object, dumped as the SDKs themselves do
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(type(value).__name__)


# Not msgspec, which would turn NaN into null and bytes into base64 without a word.
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"), default=_plain
).encode


def _culprit(value: Any, path: str) -> str | None:
    """Say which field of a value JSON cannot hold."""
    if isinstance(value, Mapping):
        inner = (_culprit(item, f"{path}.{key}") for key, item in value.items())
    elif isinstance(value, list | tuple):
        inner = (_culprit(item, f"{path}[{index}]") for index, item in enumerate(value))
    elif isinstance(value, float) and not math.isfinite(value):
        return f"{path} is {value}"
    elif value is None or isinstance(value, str | int | float) or hasattr(value, "model_dump"):
        return None
    else:
        return f"{path} is of type {type(value).__name__}"
    return next(filter(None, inner), None)


def encode(value: Any, name: str) -> str:
    """Return a value as JSON text. A `str` is taken to be JSON text already."""
    try:
        text = value if isinstance(value, str) else _encode(value)
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"{_culprit(value, name) or f'{name}: {error}'}, which JSON cannot hold"
        ) from None
    except RecursionError:
        raise TooLarge(f"{name} nests too deeply, or contains itself") from None
    # UTF-8 has no lone surrogates, so they travel as JSON escapes.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _integer(digits: str) -> int | Decimal:
    try:
        return int(digits)
    except ValueError:  # more digits than Python will convert, which takes quadratic time
        return Decimal(digits)


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:  # outside the years 1 to 9999
        early = text.startswith("-") or text.endswith("BC")
        return (datetime.min if early else datetime.max).replace(tzinfo=UTC)


def _decode_slowly(kind: type[T], text: bytes) -> T:
    """Read what PostgreSQL holds and msgspec refuses: lone surrogates, long integers, odd times."""
    value = json.loads(text, parse_int=_integer)
    for field in fields(kind) if is_dataclass(kind) else ():
        if field.type in (datetime, datetime | None) and value.get(field.name) is not None:
            value[field.name] = _moment(value[field.name])
    return msgspec.convert(value, kind)


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    decode_quickly = msgspec.json.Decoder(kind, float_hook=float).decode

    def decode(text: bytes) -> Any:
        try:
            return decode_quickly(text)
        except msgspec.DecodeError:
            return _decode_slowly(kind, text)

    return decode


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    """Return a function from any JSON text that PostgreSQL can hold to `kind`."""
    return _decoder(cast(Any, kind))
