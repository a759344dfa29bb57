"""Messages in each format, and what a context says."""

import json

FORMATS = ["openai_chat", "openai_responses", "anthropic"]
UNKNOWN_OUTCOME = (
    "No result was recorded for this tool call. Its outcome is unknown, and it may have run."
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def calls(format, *ids, text=None, name="look_up", arguments='{"q":1}'):
    """One reply that makes these calls, as a list of items."""
    if format == "openai_chat":
        function = {"name": name, "arguments": arguments}
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        return [{"role": "assistant", "content": text, "tool_calls": made}]
    if format == "anthropic":
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
            for id in ids
        ]
        return [{"role": "assistant", "content": blocks}]
    made = [
        {"type": "function_call", "call_id": id, "name": name, "arguments": arguments} for id in ids
    ]
    return [assistant(text), *made] if text else made


def result(format, id, output):
    if format == "openai_chat":
        return {"role": "tool", "tool_call_id": id, "content": output}
    if format == "anthropic":
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": id, "content": output}],
        }
    return {"type": "function_call_output", "call_id": id, "output": output}


def items(context):
    """The list of a request fragment, whatever the format calls it."""
    return context["input"] if "input" in context else context["messages"]


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content):
    return "".join(block.get("text", "") for block in _blocks(content))


def story(context):
    """A context in any format as (role, text), ("call", id) and ("result", id, text), in order."""
    told = []
    for item in items(context):
        if item.get("type") == "function_call":
            told.append(("call", item["call_id"]))
        elif item.get("type") == "function_call_output":
            told.append(("result", item["call_id"], _text(item["output"])))
        elif item.get("role") == "tool":
            told.append(("result", item["tool_call_id"], _text(item["content"])))
        elif "role" in item:
            blocks = _blocks(item.get("content"))
            told += [
                ("result", block["tool_use_id"], _text(block.get("content")))
                for block in blocks
                if block["type"] == "tool_result"
            ]
            if text := _text(blocks):
                told.append((item["role"], text))
            told += [("call", block["id"]) for block in blocks if block["type"] == "tool_use"]
            told += [("call", call["id"]) for call in item.get("tool_calls") or []]
    return told


def said(context):
    """The (role, text) of each user and assistant message that the model gets."""
    return [entry for entry in story(context) if entry[0] in ("user", "assistant")]


def shown(store, task_id):
    """The (role, text) of each message that the user sees."""
    return [(message.role, message.content) for message in store.messages(task_id)]
