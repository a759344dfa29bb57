"""The providers' side of the wire, for their real clients: replies, streams and request types."""

import json
import types
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal, Union, get_args, get_origin

import httpx2
from anthropic.types import MessageParam, TextBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

TEXT = '{"city": "Tromsø"}'  # JSON, so that the clients can parse it
ARGUMENTS = '{"city":"Tromsø"}'
MODEL = "model-1"
INPUT_TOKENS, OUTPUT_TOKENS = 11, 7


def halves(text):
    return text[:5], text[5:]


def chat_reply(n):
    function = {"name": "weather", "arguments": ARGUMENTS}
    message = {
        "role": "assistant",
        "content": TEXT,
        "refusal": None,
        "annotations": [],
        "tool_calls": [{"id": f"call_{n}", "type": "function", "function": function}],
    }
    return {
        "id": f"chatcmpl-{n}",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def chat_stream(reply):
    chunk = reply | {"object": "chat.completion.chunk", "usage": None}
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    deltas = [
        {"role": "assistant", "content": "", "refusal": None},
        *({"content": half} for half in halves(TEXT)),
        {"tool_calls": [call | {"index": 0, "function": call["function"] | {"arguments": ""}}]},
        *({"tool_calls": [{"index": 0, "function": {"arguments": h}}]} for h in halves(ARGUMENTS)),
    ]
    for delta in deltas:
        yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}
    yield chunk | {"choices": [], "usage": reply["usage"]}


def responses_reply(n):
    done = {"status": "completed"}
    summary = [{"type": "summary_text", "text": "Look it up."}]
    search = {"type": "search", "query": "weather"}
    cited = {"url": "https://example.com", "title": "Rain", "start_index": 0, "end_index": 4}
    text = {"type": "output_text", "text": TEXT, "annotations": [{"type": "url_citation", **cited}]}
    call = {"call_id": f"call_{n}", "name": "weather", "arguments": ARGUMENTS}
    return {
        "id": f"resp_{n}",
        "object": "response",
        "created_at": 1,
        "model": MODEL,
        "status": "completed",
        "output": [
            {"id": f"rs_{n}", "type": "reasoning", "summary": summary, "encrypted_content": "seal"},
            {"id": f"ws_{n}", "type": "web_search_call", "action": search, **done},
            {"id": f"msg_{n}", "type": "message", "role": "assistant", "content": [text], **done},
            {"id": f"fc_{n}", "type": "function_call", **call, **done},
        ],
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def responses_stream(reply):
    begun = reply | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        empty = {"content": []} if item["type"] == "message" else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        for part in item.get("content", []):
            yield {"type": "response.content_part.added", "part": part | {"text": ""}, **at}
            for half in halves(part["text"]):
                yield {"type": "response.output_text.delta", "delta": half, "logprobs": [], **at}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": reply}


def anthropic_reply(n):
    search = f"srvtoolu_{n}"
    page = {"type": "web_search_result", "url": "https://example.com", "title": "Rain"}
    citation = {
        "type": "char_location",
        "cited_text": "north",
        "document_index": 0,
        "document_title": None,
        "start_char_index": 0,
        "end_char_index": 5,
        "file_id": None,
    }
    return {
        "id": f"msg_{n}",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [
            {"type": "thinking", "thinking": "Look it up.", "signature": "seal"},
            {
                "type": "server_tool_use",
                "id": search,
                "name": "web_search",
                "input": {"query": "q"},
            },
            {
                "type": "web_search_tool_result",
                "tool_use_id": search,
                "content": [page | {"encrypted_content": "page"}],
            },
            {"type": "text", "text": TEXT, "citations": [citation]},
            {"type": "tool_use", "id": f"call_{n}", "name": "weather", "input": json.loads(TEXT)},
        ],
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
    }


def _anthropic_pieces(block):
    """What a block lacks when it starts, and the deltas that bring it."""
    if block["type"] == "text":
        deltas = [{"type": "citations_delta", "citation": cited} for cited in block["citations"]]
        deltas += [{"type": "text_delta", "text": half} for half in halves(block["text"])]
        return {"text": "", "citations": []}, deltas
    if block["type"] == "thinking":
        keys = ("thinking", "signature")
        return dict.fromkeys(keys, ""), [{"type": f"{k}_delta", k: block[k]} for k in keys]
    if "input" in block:
        pieces = halves(json.dumps(block["input"]))
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
    return {}, []


def anthropic_stream(reply):
    begun = {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": reply | begun}
    for index, block in enumerate(reply["content"]):
        empty, deltas = _anthropic_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stopped = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stopped, "usage": {"output_tokens": OUTPUT_TOKENS}}
    yield {"type": "message_stop"}


ENDPOINTS = {
    "/v1/chat/completions": (chat_reply, chat_stream),
    "/v1/responses": (responses_reply, responses_stream),
    "/v1/messages": (anthropic_reply, anthropic_stream),
}


class Provider:
    """Answers request N in process with TEXT and the call `call_N`, and keeps the requests."""

    def __init__(self):
        self.requests = []
        self.http_client = httpx2.Client(transport=httpx2.MockTransport(self.answer))

    def answer(self, request):
        self.requests.append(json.loads(request.content))
        reply_to, stream_of = ENDPOINTS[request.url.path]
        reply = reply_to(len(self.requests))
        if not self.requests[-1].get("stream"):
            return httpx2.Response(200, json=reply)
        text = "".join(
            (f"event: {event['type']}\n" if "type" in event else "")
            + f"data: {json.dumps(event | {'sequence_number': number})}\n\n"
            for number, event in enumerate(stream_of(reply))
        )
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})


REQUEST_TYPES = {
    "openai_chat": {"messages": list[ChatCompletionMessageParam]},
    "openai_responses": {"input": list[ResponseInputItemParam]},
    "anthropic": {"system": str | list[TextBlockParam], "messages": list[MessageParam]},
}


@cache
def _fields(kind):
    marked = get_type_hints(kind, include_extras=True)
    required = {key for key, hint in marked.items() if str(get_origin(hint)).endswith(".Required")}
    return get_type_hints(kind), required


def misfits(value, kind, path=""):
    """Each place where JSON departs from a request type: unknown or missing keys, wrong values."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        tried = (misfits(value, member, path) for member in arguments)
        return min(tried, key=lambda found: sum(1000 / (1 + len(at)) for at, _ in found))
    if is_typeddict(kind) and isinstance(value, dict):
        fields, required = _fields(kind)
        found = [(f"{path}.{key}", "missing") for key in required - value.keys()]
        for key, inner in value.items():
            at = f"{path}.{key}"
            found += misfits(inner, fields[key], at) if key in fields else [(at, "unknown")]
        return found
    if origin in (list, Iterable, Sequence) and isinstance(value, list):
        inside = (misfits(item, arguments[0], f"{path}[{n}]") for n, item in enumerate(value))
        return [found for each in inside for found in each]
    if origin is Literal:
        fits = value in arguments
    elif origin in (list, Iterable, Sequence) or is_typeddict(kind):
        fits = False
    else:
        fits = isinstance(value, int | float if kind is float else origin or kind)
    return [] if fits else [(path, f"cannot be {value!r:.40}")]
