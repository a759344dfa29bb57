"""One conversation as a JSON object. A message is only ever cut out or pasted in, as text."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, get_args

from turnlog._tools.files.records import UNDECODABLE, Record
from turnlog._tools.files.shapes import is_message
from turnlog.errors import InvalidInput
from turnlog.models import Format, StoredFormat

FORMATS: tuple[Format, ...] = get_args(Format)
STORED_FORMATS: tuple[StoredFormat, ...] = get_args(StoredFormat)

_KEYS = ("id", "format", "configured", "system", "messages", "message_meta")
_CONFIGURED_KEYS = {"format", "system", "tools"}
# Where a request in another format has its list.
_LIST_KEYS = {"input": "openai_responses", "contents": "gemini"}
# Where requests, and the libraries that make them, have the instructions.
_SYSTEM_KEYS = (
    *("system", "instructions", "systemInstruction", "system_instruction"),
    *("system_prompt", "systemPrompt", "preamble"),
)
# Where Google's SDKs have the instructions and the tools.
_CONFIG_KEY = "config"
# What else a model gets from a request, or from its provider's own store.
SENT_KEYS = (
    *("tools", "functions", "toolConfig", "documents", "prompt", "promptVariables"),
    *("previous_response_id", "conversation", "cachedContent", "cached_content"),
)
# Where a log or a batch file has the request.
_BODY_KEYS = ("body", "request", "params")
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")  # JSON has these only between its tokens.
_SYSTEM_OPENING = '{"role":"system","content":'

Chooser = Callable[[list[str], StoredFormat], StoredFormat]
"""Gives the format of messages that name none, from them and the one that their record suggests."""


class OtherKind(InvalidInput):
    """A record that has no list of messages anywhere that one is looked for."""

    def __init__(self, keys: list[str]) -> None:
        super().__init__("it has no messages")
        self.keys = keys


@dataclass(frozen=True, slots=True)
class Entry:
    """A message and its meta, both as JSON text."""

    format: StoredFormat
    message: str
    meta: str = "null"


@dataclass(frozen=True, slots=True)
class Conversation:
    """A task's messages in order, with the system prompt as the first."""

    id: str | None
    entries: list[Entry]
    configured: str | None = None
    """What `configure` was last given, as JSON text."""
    other_keys: tuple[str, ...] = ()
    """What its record had besides, which is not stored."""


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidInput(f"not JSON: it holds {name}")


_decode = json.JSONDecoder(parse_int=str, parse_constant=_refuse_constant).raw_decode


def _children(text: str) -> Iterator[str]:
    """The text of each element of a well-formed array, or each key and value of an object."""
    end = 1
    while (gap := _PUNCTUATION.match(text, end)) and gap.end() < len(text) - 1:
        end = _decode(text, gap.end())[1]
        yield text[gap.end() : end]


def object_fields(text: str) -> dict[str, str]:
    """An object's values as JSON text, without those that are null."""
    children = list(_children(text.strip()))
    keys = [json.loads(key) for key in children[::2]]
    for key in ("messages", *_LIST_KEYS, *_SYSTEM_KEYS):
        if keys.count(key) > 1:
            raise InvalidInput(f'it has "{key}" twice')
    return {key: value for key, value in zip(keys, children[1::2], strict=True) if value != "null"}


def as_object(fields: dict[str, str]) -> str:
    """The reverse of `object_fields`."""
    return "{" + ",".join(f"{json.dumps(key)}:{value}" for key, value in fields.items()) + "}"


def _id(text: str | None) -> str | None:
    if text is None or re.fullmatch(r"-?\d+", text):
        return text
    if not text.startswith('"'):
        raise InvalidInput('"id" must be a string or a whole number')
    return str(json.loads(text)) or None


def _usual_keys(fields: dict[str, str]) -> dict[str, str] | None:
    """A conversation or a request's body, with its list under "messages". None if it is neither."""
    if "messages" in fields:
        return fields
    for list_key, format in _LIST_KEYS.items():
        given = fields.get(list_key, "")
        if given.startswith('"') and "model" in fields:
            given = f'[{{"role":"user","content":{given}}}]'
        if given.startswith("["):
            rest = {key: text for key, text in fields.items() if key != list_key}
            return {"format": f'"{format}"'} | rest | {"messages": given}
    return None


def _with_one_system(fields: dict[str, str]) -> dict[str, str]:
    """Put the instructions under "system", wherever the request has them."""
    given = list(fields.items())
    if fields.get(_CONFIG_KEY, "").startswith("{"):
        config = object_fields(fields[_CONFIG_KEY]).items()
        given += [(key, text) for key, text in config if key in (*_SYSTEM_KEYS, *SENT_KEYS)]
    prompts = {
        text: key
        for key, text in given
        if key == "system" or (key in _SYSTEM_KEYS and text not in ('""', "[]"))
    }
    if len(prompts) > 1:
        places = " and ".join(f'"{key}"' for key in prompts.values())
        raise InvalidInput(f"it has instructions under both {places}: join them")
    rest = {key: text for key, text in given if key not in _SYSTEM_KEYS}
    return rest | {"system": next(iter(prompts))} if prompts else rest


def _fields(text: str) -> dict[str, str]:
    if text.startswith("[") and is_message(next(iter(_decode(text)[0]), None)):
        return {"messages": text}
    if not text.startswith("{"):
        raise InvalidInput('a conversation must be an object, {"messages": [...]}, or that list')
    fields = object_fields(text)
    if usual := _usual_keys(fields):
        return usual
    for key in _BODY_KEYS:
        body = fields.get(key, "")
        if body.startswith('"{'):  # logged as a string
            with suppress(ValueError):
                body = json.loads(body)[: _decode(json.loads(body))[1]]
        if body.startswith("{") and (usual := _usual_keys(object_fields(body))):
            return {name: text for name, text in fields.items() if name != key} | usual
    raise OtherKind(list(fields))


def _messages(fields: dict[str, str]) -> list[str]:
    if not fields["messages"].startswith("["):
        raise InvalidInput('"messages" must be a list')
    return list(_children(fields["messages"]))


def _one_each(fields: dict[str, str], key: str, count: int) -> list[str]:
    if not fields[key].startswith("[") or len(values := list(_children(fields[key]))) != count:
        raise InvalidInput(f'"{key}" must be a list with one entry for each message')
    return values


def _format(text: str) -> StoredFormat:
    name: StoredFormat = json.loads(text)
    if name not in (*STORED_FORMATS, "neutral"):  # in which `answer` stores a result
        raise InvalidInput(f'"format" must be one of {", ".join(STORED_FORMATS)}')
    return name


def _formats(fields: dict[str, str], messages: list[str], choose: Chooser) -> list[StoredFormat]:
    """One for each message, and at least one."""
    count = len(messages)
    if "format" not in fields:
        usual: StoredFormat = "anthropic" if "system" in fields else "openai_chat"
        if fields.keys() & {"modelId", "inferenceConfig"}:
            usual = "bedrock"
        return [choose([*_system_message(fields), *messages], usual)] * max(count, 1)
    if count and fields["format"].startswith("["):
        return [_format(text) for text in _one_each(fields, "format", count)]
    return [_format(fields["format"])] * max(count, 1)


def _system_message(fields: dict[str, str]) -> list[str]:
    return [f"{_SYSTEM_OPENING}{fields['system']}}}"] if "system" in fields else []


def _system_prompts_apart(first: Entry) -> list[Entry]:
    """Pydantic AI has them in one request with the question, but a message has one role."""
    fields = object_fields(first.message) if first.message.startswith("{") else {}
    if not fields.get("parts", "").startswith("["):
        return [first]
    prompts: list[str] = []
    others: list[str] = []
    for part in _children(fields["parts"]):
        kind = object_fields(part).get("part_kind") if part.startswith("{") else None
        (prompts if kind == '"system-prompt"' else others).append(part)
    if not (prompts and others):
        return [first]
    apart = f'{{"parts":[{",".join(prompts)}],"kind":"request"}}'
    rest = as_object(fields | {"parts": f"[{','.join(others)}]"})
    return [Entry(first.format, apart), Entry(first.format, rest, first.meta)]


def parse(record: Record, choose: Chooser) -> Conversation:
    """Read a record, or say why it is no conversation. The messages are the database's to judge."""
    if record.problem is not None:
        raise InvalidInput(record.problem)
    if UNDECODABLE in record.text:
        raise InvalidInput("it holds bytes that are not Unicode text: save the file as UTF-8")
    fields = _with_one_system(_fields(record.text))
    messages = _messages(fields)
    count = len(messages)
    formats = _formats(fields, messages, choose)
    metas = ["null"] * count
    if "message_meta" in fields:
        metas = _one_each(fields, "message_meta", count)
    entries = list(map(Entry, formats, messages, metas))
    if entries and entries[0].format == "pydantic_ai" and "format" not in fields:  # no export
        entries[:1] = _system_prompts_apart(entries[0])
    entries[:0] = [Entry(formats[0], message) for message in _system_message(fields)]
    if not entries:
        raise InvalidInput('"messages" is empty')
    configured = fields.get("configured")
    if configured and not (
        configured.startswith("{") and object_fields(configured).keys() <= _CONFIGURED_KEYS
    ):
        raise InvalidInput('"configured" must be an object with "format", "system" and "tools"')
    other_keys = tuple(key for key in fields if key not in _KEYS)
    return Conversation(_id(fields.get("id")), entries, configured, other_keys)


def _system_prompt(entries: list[Entry]) -> str | None:
    """The "system" from which `parse` would make the first entry again, if there is one."""
    first = entries[0]
    is_apart = first.format in ("anthropic", "gemini", "bedrock") and first.meta == "null"
    if is_apart and all(entry.format == first.format for entry in entries[:2]):
        prompt = object_fields(first.message).get("content")
        if first.message == f"{_SYSTEM_OPENING}{prompt}}}":
            return prompt
    return None


def as_line(conversation: Conversation) -> str:
    """The one line of JSON that `parse` reads back."""
    entries = conversation.entries
    fields = {"id": json.dumps(conversation.id), "format": json.dumps(entries[0].format)}
    if conversation.configured:
        fields["configured"] = conversation.configured
    if (prompt := _system_prompt(entries)) is not None:
        fields["system"], entries = prompt, entries[1:]
    if len({entry.format for entry in entries}) > 1:
        fields["format"] = json.dumps([entry.format for entry in entries])
    fields["messages"] = f"[{','.join(entry.message for entry in entries)}]"
    if any(entry.meta != "null" for entry in entries):
        fields["message_meta"] = f"[{','.join(entry.meta for entry in entries)}]"
    return _LINE_BREAK.sub(" ", as_object(fields))
