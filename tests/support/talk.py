"""Messages in each format, and what a context says.

To add a format, subclass `Dialect` and list it in DIALECTS. Every test of FORMATS then covers it.
"""

import json
import re

UNKNOWN_OUTCOME = (
    "No result was recorded for this tool call. Its outcome is unknown, and it may have run."
)


def _blocks(content):
    if isinstance(content, dict):  # a whole systemInstruction
        return content["parts"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(content):
    return "".join(block.get("text", "") for block in _blocks(content))


class Dialect:
    """How one format spells things. Subclasses add tools, calls, result, response and told."""

    list_key = "messages"
    preamble_key = "system"
    tools_key = "tools"

    def message(self, role, text):
        return {"role": role, "content": text}

    def spoken(self, item):
        text = _text(item.get("content"))
        return [(item["role"], text)] if text else []


class Chat(Dialect):
    def tools(self, *definitions):
        return [
            {"type": "function", "function": {**tool, "parameters": schema}}
            for tool, schema in definitions
        ]

    def calls(self, ids, text, name, arguments):
        function = {"name": name, "arguments": arguments}
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        return [{"role": "assistant", "content": text, "tool_calls": made}]

    def result(self, id, output):
        return {"role": "tool", "tool_call_id": id, "content": output}

    def response(self, id, text, fresh, cached, output):
        usage = {"prompt_tokens": fresh + cached, "completion_tokens": output}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        choices = [{"index": 0, "finish_reason": "stop", "message": assistant(text)}]
        return {
            "id": f"chatcmpl-{id}",
            "object": "chat.completion",
            "model": "m",
            "choices": choices,
            "usage": usage,
        }

    def told(self, item):
        if "tool_call_id" in item:
            return [("result", item["tool_call_id"], _text(item["content"]))]
        if item.get("tool_calls"):
            return self.spoken(item) + [("call", call["id"]) for call in item["tool_calls"]]
        return None


class Responses(Dialect):
    list_key = "input"

    def tools(self, *definitions):
        return [
            {"type": "function", **tool, "parameters": schema, "strict": False}
            for tool, schema in definitions
        ]

    def calls(self, ids, text, name, arguments):
        made = [
            {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
            for id in ids
        ]
        return [assistant(text), *made] if text else made

    def result(self, id, output):
        return {"type": "function_call_output", "call_id": id, "output": output}

    def response(self, id, text, fresh, cached, output):
        usage = {"input_tokens": fresh + cached, "output_tokens": output}
        usage["input_tokens_details"] = {"cached_tokens": cached}
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item = {"type": "message", "id": f"msg_{id}", **assistant(content)}
        return {
            "id": f"resp_{id}",
            "object": "response",
            "model": "m",
            "output": [item],
            "usage": usage,
        }

    def told(self, item):
        if item.get("type") == "function_call":
            return [("call", item["call_id"])]
        if item.get("type") == "function_call_output":
            return [("result", item["call_id"], _text(item["output"]))]
        return None


class Anthropic(Dialect):
    def tools(self, *definitions):
        return [{**tool, "input_schema": schema} for tool, schema in definitions]

    def calls(self, ids, text, name, arguments):
        blocks = [{"type": "text", "text": text}] if text else []
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
            for id in ids
        ]
        return [assistant(blocks)]

    def result(self, id, output):
        return user([{"type": "tool_result", "tool_use_id": id, "content": output}])

    def response(self, id, text, fresh, cached, output):
        usage = {"input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": output}
        reply = assistant([{"type": "text", "text": text}])
        return {
            "id": f"msg_{id}",
            "type": "message",
            **reply,
            "model": "m",
            "stop_reason": "end_turn",
            "usage": usage,
        }

    def told(self, item):
        blocks = _blocks(item.get("content")) if "role" in item else []
        results = [
            ("result", block["tool_use_id"], _text(block.get("content")))
            for block in blocks
            if block.get("type") == "tool_result"
        ]
        made = [("call", block["id"]) for block in blocks if block.get("type") == "tool_use"]
        return results + self.spoken(item) + made if results or made else None


def _either(part, camel):
    """Gemini spells a field in two ways."""
    return part.get(camel) or part.get(re.sub("[A-Z]", lambda c: f"_{c[0].lower()}", camel))


class Gemini(Dialect):
    list_key = "contents"
    preamble_key = "systemInstruction"

    def tools(self, *definitions):
        declared = [{**tool, "parametersJsonSchema": schema} for tool, schema in definitions]
        return [{"functionDeclarations": declared}]

    def message(self, role, text):
        parts = [{"text": text}] if isinstance(text, str) else text
        return {"role": "model" if role == "assistant" else role, "parts": parts}

    def calls(self, ids, text, name, arguments):
        made = [
            {"functionCall": {"id": id, "name": name, "args": json.loads(arguments)}} for id in ids
        ]
        for first in made[:1]:
            first["thoughtSignature"] = "skip_thought_signature_validator"
        return [self.message("assistant", [{"text": text}, *made] if text else made)]

    def result(self, id, output):
        response = {"output": output} if isinstance(output, str) else output
        answer = {"id": id, "name": "look_up", "response": response}
        return self.message("user", [{"functionResponse": answer}])

    def response(self, id, text, fresh, cached, output):
        usage = {"promptTokenCount": fresh + cached, "cachedContentTokenCount": cached}
        return {
            "candidates": [{"content": self.message("assistant", text), "finishReason": "STOP"}],
            "usageMetadata": usage | {"candidatesTokenCount": output},
            "modelVersion": "m",
            "responseId": id,
        }

    def told(self, item):
        if "parts" not in item:
            return None
        role = "assistant" if item.get("role") == "model" else item.get("role", "user")
        results, made = [], []
        for part in item["parts"]:
            if call := _either(part, "functionCall"):
                made.append(("call", call.get("id")))
            elif answer := _either(part, "functionResponse"):
                output = answer["response"].get("output", answer["response"].get("error"))
                whole = json.dumps(answer["response"], separators=(",", ":"))
                text = output if isinstance(output, str) else whole
                results.append(("result", answer.get("id"), text))
        spoken = [
            (role, p["text"]) for p in item["parts"] if p.get("text") and not p.get("thought")
        ]
        return results + spoken + made


class Bedrock(Dialect):
    tools_key = "toolConfig"

    def tools(self, *definitions):
        specs = [{**tool, "inputSchema": {"json": schema}} for tool, schema in definitions]
        return {"tools": [{"toolSpec": spec} for spec in specs]}

    def message(self, role, text):
        return {"role": role, "content": [{"text": text}] if isinstance(text, str) else text}

    def calls(self, ids, text, name, arguments):
        made = [
            {"toolUse": {"toolUseId": id, "name": name, "input": json.loads(arguments)}}
            for id in ids
        ]
        return [assistant([{"text": text}, *made] if text else made)]

    def result(self, id, output):
        content = [{"text": output}] if isinstance(output, str) else output
        return user([{"toolResult": {"toolUseId": id, "content": content}}])

    def response(self, id, text, fresh, cached, output):
        usage = {"inputTokens": fresh, "cacheReadInputTokens": cached, "outputTokens": output}
        message = self.message("assistant", text)
        return {"output": {"message": message}, "stopReason": "end_turn", "usage": usage}

    def told(self, item):
        """Neighbours of one side are merged here, so each text block counts as a message."""
        blocks = item.get("content")
        if not isinstance(blocks, list) or any("type" in block for block in blocks):
            return None
        told = []
        for block in blocks:
            if "toolUse" in block:
                told.append(("call", block["toolUse"]["toolUseId"]))
            elif answer := block.get("toolResult"):
                told.append(("result", answer["toolUseId"], _text(answer["content"])))
            elif text := _text(block.get("citationsContent", {}).get("content", [block])):
                told.append((item["role"], text))
        return told


DIALECTS = {
    "openai_chat": Chat(),
    "openai_responses": Responses(),
    "anthropic": Anthropic(),
    "gemini": Gemini(),
    "bedrock": Bedrock(),
}
FORMATS = list(DIALECTS)
TYPED_FORMATS = ["openai_chat", "openai_responses", "anthropic"]
"""Those whose content is a string, or a list of blocks that each have a "type"."""


def user(text, format="openai_chat"):
    return DIALECTS[format].message("user", text)


def assistant(text, format="openai_chat"):
    return DIALECTS[format].message("assistant", text)


def system(text, format="openai_chat"):
    return DIALECTS[format].message("system", text)


def spelled(format, messages):
    """These messages, with each plain one as the format writes it."""
    plain = [m.keys() == {"role", "content"} and isinstance(m["content"], str) for m in messages]
    return [
        DIALECTS[format].message(m["role"], m["content"]) if is_plain else m
        for m, is_plain in zip(messages, plain, strict=True)
    ]


def text_block(format, text):
    kind = "input_text" if format == "openai_responses" else "text"
    return {"type": kind, "text": text} if format in TYPED_FORMATS else {"text": text}


def blocks(message):
    """A message's own list of blocks, whatever the format calls it."""
    return message["parts" if "parts" in message else "content"]


def calls(format, *ids, text=None, name="look_up", arguments='{"q":1}'):
    """One reply that makes these calls, as a list of items."""
    return DIALECTS[format].calls(ids, text, name, arguments)


def result(format, id, output):
    return DIALECTS[format].result(id, output)


def tools(format, *names):
    """The definitions of these tools, as a request has them."""
    schema = {"type": "object", "properties": {"q": {"type": "integer"}}}
    return DIALECTS[format].tools(*(({"name": n, "description": "Finds."}, schema) for n in names))


def response(format, text, id="1", fresh=7, cached=0, output=2):
    """A provider's whole response, to a prompt of `fresh` tokens and `cached` ones."""
    return DIALECTS[format].response(id, text, fresh, cached, output)


def items(context):
    """The list of a request fragment, whatever the format calls it."""
    return next(context[d.list_key] for d in DIALECTS.values() if d.list_key in context)


def untyped(context):
    """Without the "type" that Responses gives the messages which it has not got as stored."""
    if "input" not in context:
        return context
    typed = {"type", "role", "content"}
    return context | {
        "input": [
            {"role": m["role"], "content": m["content"]} if m.keys() == typed else m
            for m in context["input"]
        ]
    }


def preamble(context):
    """The system prompt, in a format that has it beside the list."""
    keys = (dialect.preamble_key for dialect in DIALECTS.values())
    return next((context[key] for key in keys if key in context), None)


def _told(item):
    """What the first dialect to know the item makes of it. Plain text is no dialect's own."""
    for dialect in DIALECTS.values():
        if (told := dialect.told(item)) is not None:
            return told
    return Dialect().spoken(item) if "role" in item else []


def story(context):
    """A context in any format as (role, text), ("call", id) and ("result", id, text), in order."""
    return [entry for item in items(context) for entry in _told(item)]


def said(context):
    """The (role, text) of each user and assistant message that the model gets."""
    return [entry for entry in story(context) if entry[0] in ("user", "assistant")]


def shown(store, task_id):
    """The (role, text) of each message that the user sees."""
    return [(message.role, message.content) for message in store.messages(task_id)]
