"""Joins the chunks of a Chat stream into the completion that its host would have sent whole.

OpenAI's SDK appends every string to the one before and finds a call by its index. Other hosts
repeat the role, ids and labels in each chunk, and leave indexes out or give every call the same.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from turnlog.worker.deltas import Kind

Json = dict[str, Any]

# The strings that come in pieces. Of any other value, the last one counts.
_BLOCK_TEXTS = {"text", "summary", "thinking"}
_TEXTS = _BLOCK_TEXTS | {"content", "refusal", "reasoning", "reasoning_content"}
_TEXTS |= {"arguments", "input", "transcript", "data"}


def empty_completion() -> Json:
    choice = {"index": 0, "message": {"role": "assistant", "content": None}, "finish_reason": None}
    return {"object": "chat.completion", "choices": [choice]}


def add_chunk(completion: Json, chunk: Mapping[str, Any]) -> Json:
    """Return the delta of its first choice. Other choices are not kept."""
    completion |= {k: v for k, v in chunk.items() if v and k not in ("object", "choices")}
    first = next((dict(c) for c in chunk.get("choices") or () if not c.get("index")), {})
    delta = {k: v for k, v in (first.pop("delta", None) or {}).items() if k != "role"}
    _merge(completion["choices"][0], first | {"message": delta})
    return delta


def words_of(delta: Json) -> Iterator[tuple[Kind, str | None]]:
    yield "reasoning", delta.get("reasoning_content") or delta.get("reasoning")
    for block in _blocks(delta.get("content") or delta.get("refusal")):
        yield "text", block.get("text")
        yield from (("reasoning", inner.get("text")) for inner in _blocks(block.get("thinking")))


def _blocks(content: Any) -> list[Any]:
    """Mistral streams its thoughts as a list of blocks, and then its answer as strings."""
    if not content:
        return []
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _merge(whole: Json, piece: Mapping[str, Any]) -> Json:
    for key, value in piece.items():
        held = whole.get(key)
        if value is None or (held and value in ("", [])) or (key == "id" and held):
            continue
        if isinstance(value, Mapping):
            value = _merge(held if isinstance(held, dict) else {}, value)
        elif isinstance(value, list) or isinstance(held, list):
            value = _extended(_blocks(held), _blocks(value), are_calls=key == "tool_calls")
        elif isinstance(held, str) and (key in _TEXTS or (key == "name" and value != held)):
            # A thought may come once more, whole, with its signature.
            value = held if value == held and piece.get("signature") else f"{held}{value}"
        whole[key] = value
    return whole


def _extended(entries: list[Any], pieces: list[Any], are_calls: bool) -> list[Any]:
    for piece in pieces:
        if not isinstance(piece, Mapping):
            entries.append(piece)
        elif are_calls and any(_repeats(call, piece) for call in entries):
            continue
        elif entry := (_call_of if are_calls else _block_of)(entries, piece):
            _merge(entry, piece)
        else:
            entries.append(_merge({"type": "function"} if are_calls else {}, piece))
    return entries


def _repeats(call: Json, piece: Mapping[str, Any]) -> bool:
    """Whether a call that came in pieces has come once more, whole."""
    same = all(piece.get(key) == call.get(key) for key in ("id", "index", "function"))
    return same and bool(call.get("id")) and _is_whole(call.get("function", {}).get("arguments"))


def _call_of(calls: list[Json], piece: Mapping[str, Any]) -> Json | None:
    """The call that a piece goes on with. None if it begins another."""
    alike = [call for call in calls if piece.get("index") in (None, call.get("index"))]
    alike = [call for call in alike if call.get("id") and call["id"] == piece.get("id")] or alike
    if not alike:
        return None
    call, given = alike[-1], piece.get("function") or {}
    held = call.get("function", {})
    if not (given.get("name") and held.get("name")):
        return call
    if piece.get("id") and call.get("id") and piece["id"] != call["id"]:
        return None
    return None if given.get("arguments") and _is_whole(held.get("arguments")) else call


def _is_whole(arguments: Any) -> bool:
    try:
        return isinstance(json.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False


def _block_of(blocks: list[Any], piece: Mapping[str, Any]) -> Json | None:
    """The last block, if it is a text that this piece goes on with. A signature ends one."""
    last = blocks[-1] if blocks else None
    if not isinstance(last, dict) or not _BLOCK_TEXTS & last.keys() or last.get("signature"):
        return None
    return last if all(last.get(key) == piece.get(key) for key in ("type", "index")) else None
