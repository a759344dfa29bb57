"""Anthropic Messages."""

from collections.abc import Iterator
from itertools import pairwise

from tests.support.wirecheck.values import (
    ANTHROPIC_ID,
    TOOL_NAME,
    Finding,
    Obj,
    as_list,
    as_obj,
    as_str,
    blocks_of,
)

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_RESULT_BLOCKS = ("text", "image", "document", "search_result", "tool_reference", "browser_state")
_THINKING = ("thinking", "redacted_thinking")


def _check_image(at: str, block: Obj) -> Iterator[Finding]:
    source = as_obj(block.get("source"))
    if source.get("type") == "base64" and source.get("media_type") not in _IMAGE_TYPES:
        yield at, "media", f"an image is JPEG, PNG, GIF or WebP, not {source.get('media_type')!r}"


def _check_result(at: str, block: Obj) -> Iterator[Finding]:
    inner = block.get("content", "")
    failed = block.get("is_error") or block.get("status") == "failed"
    if not isinstance(inner, (str, list)):
        yield at, "content", "tool_result content must be a string or a list of blocks"
    elif block.get("is_error") and not inner:
        yield at, "empty-content", "an error result must have content"
    for b in blocks_of(as_list(inner)):
        kind = b.get("type")
        if kind not in _RESULT_BLOCKS:
            yield at, "content", f"{kind} block inside a tool_result"
        elif kind == "text" and not b.get("text"):
            yield at, "empty-text", "empty text block inside a tool_result"
        elif kind != "text" and failed:
            yield at, "error-content", f"{kind} block in an error result, which holds only text"
        elif kind == "image":
            yield from _check_image(at, b)


def _check_marks(placed: list[tuple[str, Obj]]) -> Iterator[Finding]:
    marks = [
        (at, as_obj(b["cache_control"]).get("ttl") or "5m")
        for at, outer in placed
        for b in (*blocks_of(as_list(outer.get("content"))), outer)
        if b.get("cache_control")
    ]
    if len(marks) > 4:
        yield "[*]", "cache-control", "more than 4 cache breakpoints"
    for (_, before), (at, ttl) in pairwise(marks):
        if (before, ttl) == ("5m", "1h"):
            yield at, "cache-order", "a 1h cache mark may not follow a 5m one"


def _check_compaction(placed: list[tuple[str, Obj]]) -> Iterator[Finding]:
    signed = (
        False  # blocks without a signature belong to context_management, and stay where they came
    )
    for n, (at, b) in enumerate(placed):
        if b.get("type") != "compaction":
            continue
        if signed and b.get("content"):
            yield (
                at,
                "compaction",
                "a history with a signed compaction block may hold no second one",
            )
        elif n and b.get("signature"):
            yield (
                at,
                "compaction",
                "a signed compaction block must be the first block of the history",
            )
        signed = signed or bool(b.get("signature"))


def _check_blocks(at: str, m: Obj, last: bool) -> Iterator[Finding]:
    role, content = m.get("role"), m.get("content")
    if role not in ("user", "assistant", "system"):
        yield at, "role", f"unknown role {role!r}"
    if not content and role == "system" and m.get("output_config"):
        return
    if not isinstance(content, (str, list)):
        yield at, "content", "content must be a string or a list of blocks"
    elif not content:
        if not (last and role == "assistant"):
            yield at, "empty-content", "only a final assistant message may be empty"
        return
    elif all(
        b.get("type") == "text" and as_str(b.get("text")).isspace() for b in blocks_of(content)
    ):
        yield at, "empty-text", "the message holds nothing but whitespace"
    kinds = [as_str(b.get("type")) for b in blocks_of(content)]
    fallback = max((n for n, kind in enumerate(kinds) if kind == "fallback"), default=0)
    if "tool_use" in kinds[:fallback]:
        yield at, "fallback", "a tool_use before the last fallback block must be left out"
    if any(kind in _THINKING for kind in kinds[:fallback]):
        yield at, "fallback-thinking", "thinking before the last fallback block should be left out"
    for kind, b in zip(kinds, blocks_of(content), strict=True):
        if not kind:
            yield at, "content", "block without a type"
        elif kind == "text" and not as_str(b.get("text")):
            yield at, "empty-text", "text block is empty"
        elif kind in _THINKING and not as_str(b.get("signature" if kind == "thinking" else "data")):
            yield at, "thinking", f"{kind} block lost its signature or data"
        elif kind == "thinking" and not isinstance(b.get("thinking"), str):
            yield at, "thinking", "thinking text is missing (it may be empty)"
        elif kind == "tool_use" and not (
            as_str(b.get("name")) and isinstance(b.get("input"), dict)
        ):
            yield at, "call-shape", "tool_use needs a name and an object input"
        elif kind == "tool_use" and len(b["name"]) > 200:
            yield at, "name", "a tool_use name is at most 200 characters"
        elif kind == "tool_use" and not TOOL_NAME.fullmatch(b["name"]):
            yield at, "name-charset", f"some hosts need {b['name']!r} to match [a-zA-Z0-9_-]+"
        elif kind == "image":
            yield from _check_image(at, b)
        elif kind == "tool_result":
            yield from _check_result(at, b)
        elif kind == "compaction" and role == "system":
            yield at, "role", "compaction block in a system message"
        if (kind in (*_THINKING, "tool_use") and role != "assistant") or (
            kind == "tool_result" and role != "user"
        ):
            yield at, "role", f"{kind} block in a {role} message"


def check(messages: list[Obj], system: object = None) -> Iterator[Finding]:
    turns: list[tuple[str, str, list[Obj]]] = []  # the API merges neighbours of one role
    for i, m in enumerate(messages):
        yield from _check_blocks(f"[{i}]", m, i == len(messages) - 1)
        role = as_str(m.get("role"))
        if not turns or turns[-1][1] != role:
            turns.append((f"[{i}]", role, []))
        turns[-1][2].extend(blocks_of(m.get("content")))
    placed = [(f"[{i}]", b) for i, m in enumerate(messages) for b in blocks_of(m.get("content"))]
    yield from _check_marks([("[system]", b) for b in blocks_of(system)] + placed)
    yield from _check_compaction(placed)
    if turns[0][1] == "assistant" and not (placed and placed[0][1].get("type") == "compaction"):
        yield "[0]", "first-role", "some hosts need a user message first"
    seen: dict[str, int] = {}  # call id -> turn number
    toolsets: dict[str, object] = {}  # call id -> its toolset_name, or None
    running: set[str] = set()  # calls held open by a result with status "running"
    waiting: dict[str, str] = {}
    server: dict[str, str] = {}  # server-side calls still without a result
    for n, (at, role, blocks) in enumerate(turns):
        if role == "system":
            yield at, "inline-system", "only newer models take a system message here"
            _, before, earlier = turns[n - 1] if n else ("", "", [])
            paused = bool(earlier) and as_str(earlier[-1].get("type")).endswith("_tool_result")
            after = turns[n + 1][1] if n + 1 < len(turns) else "assistant"
            if blocks and (not (before == "user" or paused) or after != "assistant"):
                yield (
                    at,
                    "system-placement",
                    "must follow a user turn and precede an assistant turn or the end",
                )
        leading = True
        for b in blocks:
            if b.get("type") != "tool_result":
                leading = False
                continue
            cid = as_str(b.get("tool_use_id"))
            if waiting.pop(cid, None) is not None:
                if not leading:
                    yield at, "result-order", f"result {cid!r} must come before other content"
            elif cid not in running:
                yield at, "orphan-result", f"{cid!r} is not an open call of the preceding turn"
            if cid in toolsets and b.get("toolset_name") != toolsets[cid]:
                yield (
                    at,
                    "toolset",
                    f"result {cid!r} must have its call's toolset_name, {toolsets[cid]!r}",
                )
            (running.add if b.get("status") == "running" else running.discard)(cid)
        yield from (
            (w, "missing-result", f"no result for {c!r} in the next turn")
            for c, w in waiting.items()
        )
        waiting = {}
        if role == "user" and not leading:
            yield from (
                (w, "missing-result", f"no result for server call {c!r}") for c, w in server.items()
            )
            server = {}
        for b in blocks:
            kind = as_str(b.get("type"))
            if kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
                cid = as_str(b.get("id"))
                if not ANTHROPIC_ID.fullmatch(cid):
                    yield at, "id", f"{cid!r} must match [a-zA-Z0-9_-]+"
                if seen.get(cid) == n:
                    yield at, "duplicate-id", f"{cid!r} appears twice in one turn"
                elif cid in seen:
                    yield at, "id-reused", f"{cid!r} was used in an earlier turn"
                seen[cid], toolsets[cid] = n, b.get("toolset_name")
                (waiting if kind == "tool_use" else server)[cid] = at
            elif (
                kind.endswith("_tool_result")
                and server.pop(as_str(b.get("tool_use_id")), None) is None
            ):
                yield at, "orphan-result", f"{kind} without its server call"
    yield from ((w, "missing-result", f"no result for {c!r}") for c, w in waiting.items())
    at, role, blocks = turns[-1]
    if role == "assistant":
        yield at, "prefill", "newer models reject a trailing assistant message"
        text = as_str(blocks[-1].get("text")) if blocks else ""
        if text != text.rstrip():
            yield at, "prefill-whitespace", "a trailing assistant message ends in whitespace"
