"""Gemini's generateContent."""

import re
from collections.abc import Iterator

from tests.support.wirecheck.values import (
    Finding,
    Obj,
    as_list,
    as_obj,
    as_str,
    is_base64,
)

_DATA = (
    "text", "inlineData", "fileData", "functionCall", "functionResponse",
    "executableCode", "codeExecutionResult", "toolCall", "toolResponse",
)  # fmt: skip
_KEYS = {
    "functionCall": {"id", "name", "args", "partialArgs", "willContinue"},
    "functionResponse": {"id", "name", "response", "parts", "willContinue", "scheduling"},
}


def _fields(value: object) -> Obj:
    """One level of a Gemini object, with camelCase keys and no nulls: the API reads both."""
    return {
        re.sub(r"_([a-z])", lambda m: m[1].upper(), k): v
        for k, v in as_obj(value).items()
        if v is not None
    }


def _check_part(at: str, role: str, part: Obj) -> Iterator[Finding]:
    kinds = [k for k in _DATA if k in part]
    if len(kinds) > 1 or not part.keys() - {"thought"}:
        yield at, "content", "a part must hold exactly one kind of data"
    for key in sorted(part.keys() & {"type", "cacheControl", "cachePoint"}):
        yield at, "unknown-key", f"{key} belongs to another format"
    if part.get("thoughtSignature", "") != "" and not is_base64(part["thoughtSignature"]):
        yield at, "base64", "thoughtSignature is not base64"
    for kind in kinds:
        body = _fields(part[kind])
        if kind == "text":
            if not isinstance(part[kind], str):
                yield at, "content", "text must be a string"
            elif not part[kind] and not part.get("thoughtSignature"):
                yield at, "blank-text", "some hosts reject an empty text part"
        elif kind == "inlineData":
            if not as_str(body.get("mimeType")):
                yield at, "media", "inlineData needs a mimeType"
            if not is_base64(body.get("data")):
                yield at, "base64", "inlineData.data is not base64"
        elif kind == "fileData" and not as_str(body.get("fileUri")):
            yield at, "media", "fileData needs a fileUri"
        elif kind == "functionCall":
            if not as_str(body.get("name")) or not isinstance(body.get("args", {}), dict):
                yield at, "call-shape", "functionCall needs a name, and args must be an object"
        elif kind == "functionResponse":
            if not as_str(body.get("name")) or not isinstance(body.get("response"), dict):
                yield at, "result-shape", "functionResponse needs a name and an object response"
            for inner in map(_fields, as_list(body.get("parts"))):
                if inner.keys() & {"inlineData", "fileData"}:
                    yield from _check_part(at, role, inner)
                else:
                    yield at, "result-shape", "functionResponse.parts holds media only"
        if kind in _KEYS:
            if (kind == "functionCall") != (role == "model"):
                yield at, "role", f"{kind} part in a {role} content"
            if not isinstance(body.get("id", ""), str):
                yield at, "id", f"{kind}.id must be a string"
            for key in sorted(body.keys() - _KEYS[kind]):
                yield at, "unknown-key", f"{kind} has no field {key}"


def _check_pairs(at: str, calls: list[tuple[str, Obj]], results: list[Obj]) -> Iterator[Finding]:
    """Pair one step's results with its calls: by id, then by name in order, then by position."""
    calls, left = list(calls), list(results)

    def same(key: str, call: Obj, result: Obj) -> bool:
        if call.get("id") and result.get("id"):
            return call["id"] == result["id"]
        return key == "position" or (key == "name" and call.get("name") == result.get("name"))

    for key in ("id", "name", "position"):
        pending, left = left, []
        for result in pending:
            n = next((n for n, (_, call) in enumerate(calls) if same(key, call, result)), None)
            if n is None:
                left.append(result)
                continue
            call = calls.pop(n)[1]
            if call.get("name") != result.get("name"):
                yield (
                    at,
                    "result-name",
                    f"{result.get('name')!r} answers a call of {call.get('name')!r}",
                )
            if bool(call.get("id")) != bool(result.get("id")):
                yield (
                    at,
                    "result-id",
                    f"only one of the call and the result of {call.get('name')!r} has an id",
                )
    for result in left:
        yield (
            at,
            "orphan-result",
            f"{result.get('id') or result.get('name')!r} is not an open call of the preceding turn",
        )
    for where, call in calls:
        yield (
            where,
            "missing-result",
            f"no result for {call.get('id') or call.get('name')!r} in the next content",
        )


def check(contents: list[Obj], system: object = None) -> Iterator[Finding]:
    if system is not None:
        prompt = [_fields(p) for p in as_list(as_obj(system).get("parts"))]
        if not prompt or not all(isinstance(p.get("text"), str) for p in prompt):
            yield "[system]", "system", "systemInstruction must be an object with text parts"
    waiting: list[tuple[str, Obj]] = []  # neighbouring model contents are answered together
    unsigned: list[str] = []  # steps of the current turn whose first call has no signature
    seen: set[str] = set()
    before = ""
    for i, content in enumerate(map(_fields, contents)):
        at, given = f"[{i}]", content.get("role", "")
        role = as_str(given) or "user"
        if given == "function":
            yield at, "old-role", "results now go in a user content"
        elif given not in ("", "user", "model"):
            yield at, "role", f"unknown role {given!r}"
        for key in sorted(content.keys() - {"role", "parts"}):
            yield at, "unknown-key", f"a content has no field {key}"
        parts = [_fields(p) for p in as_list(content.get("parts"))]
        if not parts:
            yield at, "empty-content", "parts must be a non-empty list"
        for part in parts:
            yield from _check_part(at, role, part)
        if role == "model":
            if not i:
                yield at, "first-role", "some models need a user content first"
            calling = [p for p in parts if "functionCall" in p]
            if calling and not i:
                yield at, "call-first", "a call must follow a user content or a result"
            elif calling and before == "model":
                yield (
                    at,
                    "call-after-model",
                    "some models need a user content or a result before a call",
                )
            if calling and not calling[0].get("thoughtSignature"):
                unsigned.append(at)
            for call in (_fields(p["functionCall"]) for p in calling):
                cid = as_str(call.get("id"))
                if cid and any(cid == other.get("id") for _, other in waiting):
                    yield at, "duplicate-id", f"{cid!r} appears twice in one turn"
                elif cid and cid in seen:
                    yield at, "id-reused", f"{cid!r} was used in an earlier turn"
                seen.add(cid)
                waiting.append((at, call))
            if waiting and not calling:  # nothing may stand between the calls and their results
                yield from _check_pairs(at, waiting, [])
                waiting = []
        else:
            is_result = ["functionResponse" in p for p in parts]
            yield from _check_pairs(
                at,
                waiting,
                [_fields(p["functionResponse"]) for p in parts if "functionResponse" in p],
            )
            waiting = []
            if not any(is_result):
                unsigned = []
            elif is_result != sorted(is_result):
                yield (
                    at,
                    "result-mixed",
                    "newer models reject other parts after a result: use a content of their own",
                )
        before = role
    yield from _check_pairs("[*]", waiting, [])
    yield from (
        (w, "unsigned", "the first call of each step in the current turn needs a thoughtSignature")
        for w in unsigned
    )
    if before == "model":
        yield f"[{len(contents) - 1}]", "prefill", "newer models reject a trailing model content"
