"""google-genai and boto3 send the context, and what they return goes back in, bytes and all."""

import base64
import io
import json
import struct
import zlib

import boto3
import httpx
import pytest
from botocore.awsrequest import AWSResponse
from botocore.stub import Stubber
from google import genai
from google.genai import types

import turnlog
from tests.support.every_event import tables_holding
from tests.support.talk import DIALECTS, calls, result, shown, story, tools, user
from tests.support.wire import assert_valid, recorded

SEAL = b"\xfb\xff\xfe seal"  # its base64 differs between the two alphabets
PNG = b"\x89PNG\r\n\x1a\n\xfb\xff\xfe"
SECRET = "a-session-cookie"
TOLD = [("user", "Weather?"), ("assistant", "Let me look.")]


def encoded(raw):
    return base64.b64encode(raw).decode()


def decoded(text):
    return base64.urlsafe_b64decode(text.replace("+", "-").replace("/", "_"))


CALL = {"name": "look_up", "args": {"city": "Tromsø", "zone_id": None}}
STREAMED_PARTS = [
    {"text": "Hm", "thought": True},
    {"text": "m.", "thought": True},
    {"text": "Let me "},
    {"text": "look."},
    {"functionCall": CALL, "thoughtSignature": encoded(SEAL)},
    {"text": ""},
]
PARTS = [{"text": "Hmm.", "thought": True}, {"text": "Let me look."}, STREAMED_PARTS[4]]


def gemini_response(parts, finished=True):
    candidate = {"content": {"role": "model", "parts": parts}}
    return {
        "candidates": [candidate | ({"finishReason": "STOP"} if finished else {})],
        "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 7 if finished else 1},
        "modelVersion": "m",
        "responseId": "r",
    }


@pytest.fixture
def sent():
    """The body of each request that an SDK has made."""
    return []


@pytest.fixture
def gemini(sent):
    def answer(request):
        sent.append(json.loads(request.content))
        headers = {"set-cookie": SECRET}
        if "stream" not in request.url.path:
            return httpx.Response(200, json=gemini_response(PARTS), headers=headers)
        chunks = [gemini_response([p], p is STREAMED_PARTS[-1]) for p in STREAMED_PARTS]
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return httpx.Response(200, text=text, headers=headers)

    with httpx.Client(transport=httpx.MockTransport(answer)) as transport:
        options = types.HttpOptions(httpx_client=transport)
        with genai.Client(vertexai=False, api_key="unused", http_options=options) as client:
            yield client.models


GEMINI_FORMS = {
    "object": lambda value: value,
    "model_dump": lambda value: value.model_dump(),
    "by alias": lambda value: value.model_dump(by_alias=True, exclude_none=True),
    "json mode": lambda value: value.model_dump(mode="json"),
    "to_json_dict": lambda value: value.to_json_dict(),
}


def ask_gemini(gemini, store, task, stream=False):
    arguments = turnlog.gemini_arguments(store.context(task, "gemini"), temperature=0)
    method = gemini.generate_content_stream if stream else gemini.generate_content
    return method(model="m", **arguments)


@pytest.mark.parametrize("given", ["response", "content", "stream"])
def test_what_google_genai_returns_goes_into_its_next_call(gemini, sent, store, db, given):
    for task, form in GEMINI_FORMS.items():
        store.configure(task, "Be brief.", tools("openai_chat", "look_up"))
        store.append(task, user("Weather?"), "gemini")
        reply = ask_gemini(gemini, store, task, stream=given == "stream")
        if given == "stream":
            store.append(task, map(form, reply), "gemini")
        else:
            whole = given == "response"
            store.append(task, form(reply if whole else reply.candidates[0].content), "gemini")
        answer = types.Part.from_function_response(name="look_up", response={"output": "Rain"})
        store.append(task, form(types.Content(role="user", parts=[answer])), "gemini")

        assert shown(store, task) == TOLD
        ask_gemini(gemini, store, task)
        request = sent[-1]
        assert_valid("gemini", request, strict=True)
        parts = request["contents"][1]["parts"]
        assert decoded(parts[2].pop("thoughtSignature")) == SEAL
        assert parts == [*PARTS[:2], {"functionCall": CALL}]
        assert request["systemInstruction"]["parts"] == [{"text": "Be brief."}]
        assert request["tools"][0]["functionDeclarations"][0]["name"] == "look_up"
        assert "null" not in store.context_json(task, "gemini").replace('"zone_id":null', "")
        for format in DIALECTS:
            context = store.context(task, format)
            assert_valid(format, context, strict=True)
            assert story(context)[-1][::2] == ("result", "Rain")
        counted = [(row.input_tokens, row.output_tokens) for row in store.usage(task)]
        assert counted == ([] if given == "content" else [(11, 7)])
    assert tables_holding(db, SECRET) == []


def test_gemini_s_headers_are_not_stored_from_json_text_either(gemini, store, db):
    store.append("t", user("Weather?"))
    text = ask_gemini(gemini, store, "t").model_dump_json()
    assert SECRET in text
    store.append("t", text, "gemini")
    assert (shown(store, "t"), tables_holding(db, SECRET)) == (TOLD, [])


def test_google_genai_s_own_tool_objects_can_be_configured(store):
    schema = types.Schema(type="OBJECT", properties={"q": types.Schema(type="INTEGER")})
    declared = types.FunctionDeclaration(name="a", description="Finds.", parameters=schema)
    store.configure("t", None, [types.Tool(function_declarations=[declared])], "gemini")
    assert store.context("t", "anthropic")["tools"] == tools("anthropic", "a")


BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": "Hmm.", "signature": "seal"}}},
    {"reasoningContent": {"redactedContent": SEAL}},
    {"text": "Let me look."},
    {"toolUse": {"toolUseId": "a", "name": "look_up", "input": {"city": "Tromsø"}}},
]
COST = {
    "usage": {"inputTokens": 11, "outputTokens": 7, "totalTokens": 18},
    "metrics": {"latencyMs": 1},
}


def bedrock_events():
    yield "messageStart", {"role": "assistant"}
    deltas = [
        [{"reasoningContent": piece} for piece in ({"text": "Hm"}, {"text": "m."})]
        + [{"reasoningContent": {"signature": "seal"}}],
        [{"reasoningContent": {"redactedContent": encoded(b)}} for b in (SEAL[:2], SEAL[2:])],
        [{"text": "Let me "}, {"text": "look."}],
        [{"toolUse": {"input": piece}} for piece in ('{"city": "Tro', 'msø"}')],
    ]
    for index, block in enumerate(deltas):
        at = {"contentBlockIndex": index}
        if "toolUse" in block[0]:
            start = {"toolUse": {"toolUseId": "a", "name": "look_up", "type": "tool_use"}}
            yield "contentBlockStart", at | {"start": start}
        yield from (("contentBlockDelta", at | {"delta": delta}) for delta in block)
        yield "contentBlockStop", at
    yield "messageStop", {"stopReason": "tool_use"}
    yield "metadata", COST


def event_frame(kind, body):
    """One message of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", kind.encode()))
    )
    payload = json.dumps(body).encode()
    frame = struct.pack("!II", len(headers) + len(payload) + 16, len(headers))
    frame += struct.pack("!I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack("!I", zlib.crc32(frame))


class Body(io.BytesIO):
    def stream(self):
        yield self.read()


@pytest.fixture
def bedrock(sent, monkeypatch):
    """A client whose requests are answered in process, after they have been checked and written."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = boto3.Session("unused", "unused", region_name="us-east-1").client("bedrock-runtime")

    def answer(request, **_):
        sent.append(json.loads(request.body))
        reply = {"output": {"message": {"role": "assistant", "content": BLOCKS}}, **COST}
        body = json.dumps(reply | {"stopReason": "tool_use"}, default=encoded).encode()
        if request.url.endswith("stream"):
            body = b"".join(event_frame(*event) for event in bedrock_events())
        return AWSResponse(request.url, 200, {"set-cookie": SECRET}, Body(body))

    client.meta.events.register("before-send", answer)
    return client


def ask_bedrock(method, store, task):
    return method(modelId="m", **turnlog.bedrock_arguments(store.context(task, "bedrock")))


@pytest.mark.parametrize("given", ["response", "message", "stream", "events"])
def test_what_boto3_returns_goes_into_its_next_call(bedrock, sent, store, db, given):
    store.configure("t", "Be brief.", tools("openai_chat", "look_up"))
    store.append("t", user("Weather?"), "bedrock")
    streams = given in ("stream", "events")
    reply = ask_bedrock(bedrock.converse_stream if streams else bedrock.converse, store, "t")
    assert SECRET in str(reply)
    if given == "events":
        reply = list(reply["stream"])
    store.append("t", reply["output"]["message"] if given == "message" else reply, "bedrock")
    store.append("t", result("bedrock", "a", "Rain"), "bedrock")

    assert shown(store, "t") == TOLD
    ask_bedrock(bedrock.converse, store, "t")
    assert sent[-1] == store.context("t", "bedrock")
    assert sent[-1]["messages"][1]["content"] == json.loads(json.dumps(BLOCKS, default=encoded))
    assert sent[-1]["toolConfig"] == tools("bedrock", "look_up")
    assert_valid("bedrock", sent[-1], strict=True)
    counted = [(row.input_tokens, row.output_tokens) for row in store.usage("t")]
    assert counted == ([] if given == "message" else [(11, 7)])
    assert tables_holding(db, SECRET) == []


def test_a_history_with_calls_gets_the_tools_that_converse_insists_on(bedrock, store):
    store.append("t", [user("q"), *calls("openai_chat", "a")])
    context = store.context("t", "bedrock")
    arguments = turnlog.bedrock_arguments(context, modelId="m")
    with Stubber(bedrock) as stubber:
        reply = {"output": {"message": {"role": "assistant", "content": BLOCKS[2:3]}}, **COST}
        stubber.add_response("converse", reply | {"stopReason": "end_turn"}, arguments)
        store.append("t", bedrock.converse(**arguments), "bedrock")
    assert shown(store, "t")[-1] == TOLD[-1]
    assert [tool["toolSpec"]["name"] for tool in arguments["toolConfig"]["tools"]] == ["look_up"]
    own = tools("bedrock", "other")
    assert turnlog.bedrock_arguments(context, toolConfig=own)["toolConfig"] == own


@pytest.mark.parametrize(
    ("format", "block"),
    [
        ("gemini", types.Part.from_bytes(data=PNG, mime_type="image/png")),
        ("gemini", {"inline_data": {"data": PNG, "mime_type": "image/png"}}),
        ("bedrock", {"image": {"format": "png", "source": {"bytes": PNG}}}),
    ],
)
def test_an_image_given_as_bytes_reaches_each_sdk_as_those_bytes(
    gemini, bedrock, sent, store, format, block
):
    store.submit("t", user([block], format), format=format)
    ask_gemini(gemini, store, "t")
    ask_bedrock(bedrock.converse, store, "t")
    assert decoded(sent[0]["contents"][0]["parts"][0]["inlineData"]["data"]) == PNG
    assert sent[1]["messages"][0]["content"][0]["image"]["source"]["bytes"] == encoded(PNG)


@pytest.mark.parametrize(
    ("format", "block", "field"),
    [
        ("gemini", {"text": b"q"}, "text"),
        ("gemini", {"functionResponse": {"response": {"inlineData": {"data": b"q"}}}}, "data"),
        ("bedrock", {"toolResult": {"content": [{"json": {"source": {"bytes": b"q"}}}]}}, "bytes"),
        ("anthropic", {"type": "image", "source": {"bytes": b"q"}}, "bytes"),
    ],
)
def test_bytes_anywhere_else_are_refused_by_name(store, format, block, field):
    with pytest.raises(turnlog.InvalidInput, match=rf"\.{field} is of type bytes"):
        store.append("t", user([block], format), format)


@pytest.mark.parametrize("format", DIALECTS)
def test_both_sdks_accept_every_recording(gemini, bedrock, sent, store, format):
    for task, messages in recorded(format):
        if "REDACTED" not in json.dumps(messages):  # a signature that is not base64
            store.append(task, messages, format)
            store.append(task, user("And then?"), format)
            ask_gemini(gemini, store, task)
            ask_bedrock(bedrock.converse, store, task)
            assert sent[-1]["messages"] == store.context(task, "bedrock")["messages"]
    assert len(sent) > 50
