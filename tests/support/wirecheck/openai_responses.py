"""OpenAI Responses."""

from collections.abc import Iterator

from tests.support.wirecheck.values import (
    TOOL_NAME,
    Finding,
    Obj,
    as_list,
    as_obj,
    as_str,
    blocks_of,
)

_OUTPUT_PARTS = ("input_text", "input_image", "input_file", "input_audio")
_ID_PREFIX = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc", "reasoning": "rs"}
_OUTPUT_OF = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    "computer_call": "computer_call_output",
    "apply_patch_call": "apply_patch_call_output",
    "shell_call": "shell_call_output",
    "local_shell_call": "local_shell_call_output",
}


def check(items: list[Obj], system: object = None) -> Iterator[Finding]:
    item_ids: set[str] = set()
    calls: dict[tuple[str, str], bool] = {}  # (output type, call id) -> may stay open
    waiting: dict[tuple[str, str], str] = {}
    searches: set[str] = set()
    has_references = False  # an item_reference may stand for a call we cannot see
    for i, item in enumerate(items):
        at, iid, cid = f"[{i}]", as_str(item.get("id")), as_str(item.get("call_id"))
        kind = as_str(item.get("type")) or (
            "message" if "role" in item or not iid else "item_reference"
        )
        if iid in item_ids:
            yield at, "duplicate-id", f"item id {iid!r} appears twice"
        if len(iid) > 64:
            yield at, "id", f"item id {iid!r} is over 64 characters"
        if item.get("id") == "":
            yield at, "id", "item id is empty; omit the key instead"
        if iid:
            item_ids.add(iid)
            if not iid.startswith(_ID_PREFIX.get(kind, "")):
                rule = "reasoning-id" if kind == "reasoning" else "id-prefix"
                yield at, rule, f"OpenAI wants {kind} id {iid!r} to begin with {_ID_PREFIX[kind]!r}"
        if kind == "item_reference":
            has_references = True
        elif kind == "compaction_trigger":
            if i != len(items) - 1:
                yield at, "compaction", "a compaction_trigger must be the last item"
        elif kind == "message":
            role, content = item.get("role"), item.get("content")
            if role == "assistant" and "type" not in item:
                yield at, "untyped", "llama.cpp takes a reply only with its type"
            if role not in ("system", "developer", "user", "assistant"):
                yield at, "role", f"unknown role {role!r}"
            if not isinstance(content, (str, list)):
                yield at, "content", "content must be a string or a list of parts"
            elif isinstance(content, list):
                wrong = (
                    "",
                    "text",
                    "image_url",
                    "input_text" if role == "assistant" else "output_text",
                )
                for b in blocks_of(content):
                    if as_str(b.get("type")) in wrong:
                        yield at, "content", f"{b.get('type')} part in a {role} message"
        elif kind == "reasoning":
            if not isinstance(item.get("summary"), list):
                yield at, "reasoning", "summary is required, even if empty"
            if "status" in item:
                yield at, "reasoning-status", "some endpoints reject status on a reasoning item"
            if item.get("content"):
                yield at, "reasoning-content", "some endpoints reject content on a reasoning item"
            after = items[i + 1] if i + 1 < len(items) else None
            if iid and (
                after is None
                or after.get("role") in ("user", "system", "developer")
                or after.get("type") in _OUTPUT_OF.values()
                or (after.get("role") == "assistant" and not after.get("id"))
            ):
                yield at, "reasoning-alone", f"{iid!r} lacks the output item that followed it"
        elif kind == "tool_search_call":  # seen accepted with a plain function output as its answer
            searches.add(cid)
        elif kind in _OUTPUT_OF:
            key = (_OUTPUT_OF[kind], cid)
            if not 1 <= len(cid) <= 64:
                yield at, "id", f"call_id {cid!r} must be 1 to 64 characters"
            if kind == "function_call" and not (
                as_str(item.get("name")) and isinstance(item.get("arguments"), str)
            ):
                yield at, "call-shape", f"{cid!r} needs a name and string arguments"
            elif kind == "function_call" and not (
                TOOL_NAME.fullmatch(item["name"]) and len(item["name"]) <= 128
            ):
                yield at, "name", f"the name of {cid!r} must match [a-zA-Z0-9_-]{{1,128}}"
            if key in calls:
                yield at, "duplicate-id", f"call_id {cid!r} appears twice"
            in_program = (
                kind == "shell_call" and as_obj(item.get("caller")).get("type") == "program"
            )
            calls[key] = bool(item.get("async")) or (
                in_program and item.get("status") in (None, "in_progress")
            )
            if not calls[key]:
                waiting[key] = at
        elif kind in _OUTPUT_OF.values():
            if kind == "function_call_output" and not isinstance(item.get("output"), (str, list)):
                yield at, "content", "output must be a string or a list of parts"
            if kind in ("function_call_output", "custom_tool_call_output"):
                for b in blocks_of(as_list(item.get("output"))):
                    if b.get("type") not in _OUTPUT_PARTS:
                        yield at, "content", f"{b.get('type')} part in a {kind}"
            if kind == "local_shell_call_output":
                cid = cid or iid  # the SDK's type has the call's id under "id"
            elif kind == "function_call_output" and ("local_shell_call_output", cid) in calls:
                kind = "local_shell_call_output"  # some clients answer a local shell call this way
            if cid and (kind, cid) not in calls and cid not in searches and not has_references:
                yield at, "orphan-result", f"no earlier call {cid!r}"
            elif calls.get((kind, cid)) is False and waiting.pop((kind, cid), None) is None:
                yield at, "duplicate-result", f"second output for {cid!r}"
    if not has_references:
        yield from ((w, "missing-result", f"no output for {k[1]!r}") for k, w in waiting.items())
