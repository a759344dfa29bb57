"""Bedrock Converse."""

import re
from collections.abc import Iterator
from typing import Any

from tests.support.wirecheck.values import (
    ANTHROPIC_ID,
    Finding,
    Obj,
    as_list,
    as_obj,
    as_str,
    is_base64,
)

_ID = re.compile(r"[a-zA-Z0-9_.:-]{1,64}")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_TITLE = re.compile(r"(?:[\w()\[\]-]|\s(?!\s)){1,200}")
_FORMATS = {
    "image": ("png", "jpeg", "gif", "webp"),
    "document": ("pdf", "csv", "doc", "docx", "xls", "xlsx", "html", "txt", "md"),
    "video": ("mkv", "mov", "mp4", "webm", "flv", "mpeg", "mpg", "wmv", "three_gp"),
}


def _members(content: object) -> list[tuple[str, Any]]:
    """Bedrock blocks as (kind, value). One that is not an object with one key has kind ""."""
    return [next(iter(b.items())) if len(as_obj(b)) == 1 else ("", b) for b in as_list(content)]


def _check_media(at: str, kind: str, body: Obj, titles: set[str]) -> Iterator[Finding]:
    source = as_obj(body.get("source"))
    if body.get("format") not in _FORMATS[kind] and not (
        kind == "document" and "format" not in body
    ):
        yield at, "media", f"unknown {kind} format {body.get('format')!r}"
    if len(source) != 1 or not source.keys() <= {
        "bytes",
        "s3Location",
        *(("text", "content") if kind == "document" else ()),
    }:
        yield at, "media", f"{kind} needs exactly one source, and a web URL is none"
    elif "bytes" in source and not is_base64(source["bytes"]):
        yield at, "base64", f"{kind} bytes are not base64"
    if kind == "document":
        title = as_str(body.get("name"))
        if not _TITLE.fullmatch(title):
            yield (
                at,
                "document-name",
                f"{title!r} must be 1 to 200 letters, digits, single spaces, hyphens or brackets",
            )
        elif title in titles:
            yield at, "document-name", f"{title!r} names two documents"
        titles.add(title)


def _check_result(at: str, body: Obj, titles: set[str]) -> Iterator[Finding]:
    if not isinstance(body.get("content"), list) or body.get("status", "success") not in (
        "success",
        "error",
    ):
        yield (
            at,
            "result-shape",
            "toolResult needs a list of blocks, and its status is success or error",
        )
    elif body.get("status") == "error" and not body["content"]:
        yield at, "empty-content", "an error result must have content"
    for kind, value in _members(body.get("content")):
        if kind in ("", "cachePoint") or (kind == "json" and not isinstance(value, dict)):
            yield (
                at,
                "result-shape",
                "a result block is text, a JSON object, media or a search result",
            )
        elif kind == "text" and not as_str(value):
            yield at, "empty-text", "empty text block inside a toolResult"
        elif kind in _FORMATS:
            yield from _check_media(at, kind, as_obj(value), titles)


def _check_blocks(at: str, role: object, content: object, titles: set[str]) -> Iterator[Finding]:
    blocks = _members(content)
    kinds = [kind for kind, _ in blocks]
    if not blocks:
        yield at, "empty-content", "content must be a non-empty list of blocks"
    if "document" in kinds and "text" not in kinds:
        yield at, "document-text", "a document needs a text block in its message"
    only_blank = all(
        k == "cachePoint" or (k == "text" and not as_str(v).strip()) for k, v in blocks
    )
    for (kind, value), before in zip(blocks, [None, *kinds], strict=False):
        body = as_obj(value)
        if not kind or value is None:
            yield at, "content", "a block must be an object with exactly one key, which is not null"
        elif kind == "text":
            if not as_str(value) or only_blank:
                yield (
                    at,
                    "empty-text",
                    "text block is empty, or the message holds nothing but whitespace",
                )
            elif value.isspace():
                yield at, "blank-text", "some models reject a whitespace-only text block"
        elif kind in _FORMATS:
            yield from _check_media(at, kind, body, titles)
        elif kind == "toolUse":
            if not _NAME.fullmatch(as_str(body.get("name"))) or not isinstance(
                body.get("input"), dict
            ):
                yield (
                    at,
                    "call-shape",
                    "toolUse needs a name that matches [a-zA-Z0-9_-]{1,64} and an object input",
                )
        elif kind == "toolResult":
            yield from _check_result(at, body, titles)
        elif kind == "reasoningContent":
            thought = as_obj(body.get("reasoningText"))
            if len(body) != 1 or not (
                isinstance(thought.get("text"), str) or is_base64(body.get("redactedContent"))
            ):
                yield (
                    at,
                    "thinking",
                    "reasoningContent holds either reasoningText.text or base64 redactedContent",
                )
            elif thought and not as_str(thought.get("signature")):
                yield (
                    at,
                    "unsigned",
                    "Claude and some other models reject reasoning without a signature",
                )
        elif kind == "cachePoint":
            if body.get("type") != "default" or before in (None, "reasoningContent"):
                yield (
                    at,
                    "cache-point",
                    'a cachePoint has type "default" and follows a block that is not reasoning',
                )
            elif before in ("document", "video"):
                yield (
                    at,
                    "cache-after-file",
                    f"some models reject a cachePoint straight after a {before}",
                )
        if (kind in ("toolUse", "reasoningContent") and role != "assistant") or (
            kind in ("image", "document") and role != "user"
        ):
            yield at, "role", f"{kind} block in a {role} message"


def check(messages: list[Obj], system: object = None) -> Iterator[Finding]:
    prompt, titles = _members(system), set[str]()
    if system is not None and (
        not isinstance(system, list)
        or any(k not in ("text", "guardContent", "cachePoint") for k, _ in prompt)
    ):
        yield (
            "[system]",
            "system",
            "system must be a list of text, guardContent and cachePoint blocks",
        )
    elif prompt:
        yield from _check_blocks("[system]", "system", system, titles)
    marks = sum(kind == "cachePoint" for kind, _ in prompt)
    waiting: dict[str, str] = {}
    server: set[str] = set()  # hosted calls, which are answered in assistant content
    seen: dict[str, int] = {}  # call id -> message number
    before, run = (
        None,
        set[str](),
    )  # the previous role, and the kinds of block since the role last changed
    for i, m in enumerate(messages):
        at, role, blocks = f"[{i}]", m.get("role"), _members(m.get("content"))
        if role == "system":
            yield at, "inline-system", "only newer models take a system message here"
        elif role not in ("user", "assistant"):
            yield at, "role", f"unknown role {role!r}"
        elif role == before:
            yield at, "alternation", f"some models reject two {role} messages in a row"
        if not i and role == "assistant":
            yield at, "first-role", "most models need a user message first"
        for key in sorted(m.keys() - {"role", "content"}):
            yield at, "unknown-key", f"a message has no field {key}"
        yield from _check_blocks(at, role, m.get("content"), titles)
        marks += sum(kind == "cachePoint" for kind, _ in blocks)
        due, waiting, answered = waiting, {}, set()
        for kind, value in blocks:
            body = as_obj(value)
            cid = as_str(body.get("toolUseId"))
            if kind == "toolUse":
                if not _ID.fullmatch(cid):
                    yield at, "id", f"{cid!r} must match [a-zA-Z0-9_.:-]{{1,64}}"
                elif not ANTHROPIC_ID.fullmatch(cid):
                    yield at, "id-charset", f"Claude may reject the dot or colon in {cid!r}"
                if seen.get(cid) == i:
                    yield at, "duplicate-id", f"{cid!r} appears twice in one message"
                elif cid in seen:
                    yield at, "id-reused", f"{cid!r} was used in an earlier turn"
                seen[cid] = i
                if body.get("type") == "server_tool_use":
                    server.add(cid)
                else:
                    waiting[cid] = at
            elif kind == "toolResult":
                if cid in answered:
                    yield at, "duplicate-result", f"second result for {cid!r}"
                elif not (
                    due.pop(cid, None) if role == "user" else role == "assistant" and cid in server
                ):
                    yield (
                        at,
                        "orphan-result",
                        f"{cid!r} is not an open call of the preceding message",
                    )
                answered.add(cid)
        yield from (
            (w, "missing-result", f"no result for {c!r} in the next message")
            for c, w in due.items()
        )
        kinds = [kind for kind, _ in blocks if kind != "cachePoint"]
        run = (run if role == before else set()) | set(kinds)
        if role == "user" and "toolResult" in run:
            if kinds != sorted(kinds, key=lambda k: k != "toolResult"):
                yield at, "result-first", "Claude needs results before other content"
            if set(kinds) - {"toolResult"}:
                yield (
                    at,
                    "result-alone",
                    "Llama and Mistral reject other content in the turn of a result",
                )
        before = role
    yield from ((w, "missing-result", f"no result for {c!r}") for c, w in waiting.items())
    if marks > 4:
        yield "[*]", "cache-control", "more than 4 cache points"
    if before == "assistant":
        yield f"[{len(messages) - 1}]", "prefill", "some models reject a trailing assistant message"
