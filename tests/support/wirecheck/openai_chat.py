"""OpenAI Chat Completions."""

from collections.abc import Iterator

from tests.support.wirecheck.values import TOOL_NAME, Finding, Obj, as_obj, as_str, blocks_of


def _check_part(at: str, role: object, part: Obj) -> Iterator[Finding]:
    kind = as_str(part.get("type"))
    if not kind or (kind == "text" and not isinstance(part.get("text"), str)):
        yield at, "content", "malformed content part"
    elif role == "assistant" and kind == "thinking":
        yield at, "thinking-part", "a thinking part is Mistral's own, and OpenAI has no such type"
    elif role == "assistant" and kind not in ("text", "refusal"):
        yield at, "content", f"{kind} part in an assistant message"
    elif role == "tool" and kind == "image_url":
        yield at, "tool-image", "OpenAI rejects or ignores an image in a tool message"
    elif role == "tool" and kind != "text":
        yield at, "content", f"{kind} part in a tool message"
    elif kind == "file" and (data := as_str(as_obj(part.get("file")).get("file_data"))):
        if not data.startswith("data:"):
            yield at, "file-source", "OpenAI takes file_data only as a data URL"
        elif not data.startswith("data:application/pdf;"):
            yield at, "media", "a file part must be a PDF"


def check(messages: list[Obj], system: object = None) -> Iterator[Finding]:
    waiting: dict[str, str] = {}  # call id -> where it was made
    answered: set[str] = set()  # within the current run of tool messages
    seen: set[str] = set()
    for i, m in enumerate(messages):
        at, role, content = f"[{i}]", m.get("role"), m.get("content")
        if role not in ("system", "developer", "user", "assistant", "tool", "function"):
            yield at, "role", f"unknown role {role!r}"
        calls = m.get("tool_calls")
        may_be_null = role == "function" or (
            role == "assistant" and (calls or m.get("function_call") or m.get("audio"))
        )
        if not (isinstance(content, (str, list)) or (content is None and may_be_null)):
            yield at, "content", "content must be a string or a list of parts"
        elif content == []:
            yield at, "empty-content", "content is an empty list"
        for b in blocks_of(content):
            yield from _check_part(at, role, b)
        if role == "tool":
            cid = as_str(m.get("tool_call_id"))
            if cid in answered:
                yield at, "duplicate-result", f"second result for {cid!r}"
            elif waiting.pop(cid, None) is None:
                yield (
                    at,
                    "orphan-result",
                    f"{cid!r} is not a call of the preceding assistant message",
                )
            answered.add(cid)
            continue
        yield from ((w, "missing-result", f"no result for {c!r}") for c, w in waiting.items())
        waiting, answered = {}, set()
        if calls is None:
            continue
        if role != "assistant" or not isinstance(calls, list) or not calls:
            yield at, "tool-calls", "tool_calls must be a non-empty list on an assistant message"
            continue
        for call in map(as_obj, calls):
            cid, kind = as_str(call.get("id")), as_str(call.get("type"))
            body = as_obj(call.get(kind))
            name, payload = (
                as_str(body.get("name")),
                body.get("input" if kind == "custom" else "arguments"),
            )
            if not name or not isinstance(payload, str):
                yield at, "call-shape", f"{cid!r} needs a type, a name and string arguments"
            elif kind == "function" and not TOOL_NAME.fullmatch(name):
                yield at, "name", f"the name of {cid!r} must match [a-zA-Z0-9_-]+"
            elif kind == "function" and len(name) > 64:
                yield at, "name-over-64", f"the name of {cid!r} is too long for some hosts"
            if not 1 <= len(cid) <= 64:
                yield at, "id", f"call id {cid!r} must be 1 to 64 characters"
            elif len(cid) > 40:
                yield at, "id-over-40", f"call id {cid!r} is too long for older models"
            if cid in waiting:
                yield at, "duplicate-id", f"{cid!r} appears twice in one message"
            elif cid in seen:
                yield at, "id-reused", f"{cid!r} was used in an earlier turn"
            waiting[cid] = at
            seen.add(cid)
    yield from ((w, "missing-result", f"no result for {c!r}") for c, w in waiting.items())
