"""The messages that a channel holds, whichever way the graph keeps them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from turnlog import InvalidInput
from turnlog._shared.held import copier
from turnlog.langgraph.values import are_messages

_SHAPE = "turnlog_shape"  # a field of a message that the graph holds as a dict, a pair or a string


def _converted(item: Any) -> BaseMessage:
    try:
        return convert_to_messages([tuple(item) if type(item) is list else item])[0]
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise InvalidInput(
            f'the graph\'s "messages" are its conversation, but hold a {type(item).__name__} that'
            " LangChain cannot read as a message: keep that under another key"
        ) from error


def _with_shape(item: Any) -> BaseMessage:
    message = _converted(item)
    if type(item) is dict:
        own = message.__dict__
        rest = {key: value for key, value in item.items() if key not in own or own[key] != value}
        return message.model_copy(update={_SHAPE: {"keys": list(item), "rest": rest}})
    if isinstance(item, BaseMessage):
        return message
    return message.model_copy(update={_SHAPE: {"role": None if isinstance(item, str) else item[0]}})


def as_messages(value: Any) -> list[BaseMessage]:
    """Return a channel's value as messages, from which `held_copier` makes it again."""
    if not isinstance(value, list | tuple):
        raise InvalidInput(
            f'the graph\'s "messages" are its conversation, and must be a list, not a'
            f" {type(value).__name__}: keep that under another key"
        )
    return list(value) if are_messages(value) else [_with_shape(item) for item in value]


def held_copier(message: BaseMessage) -> Callable[[], Any]:
    """Return what makes copies of a message, in the shape in which the graph holds it."""
    shape = (message.__pydantic_extra__ or {}).get(_SHAPE)
    if shape is None:
        return copier(message)
    if "keys" in shape:
        fields = message.__dict__ | shape["rest"]
        return copier({key: fields.get(key) for key in shape["keys"]})
    return copier([shape["role"], message.content] if shape["role"] else message.content)


def folded(messages: list[BaseMessage], updates: Iterable[Any]) -> list[BaseMessage]:
    """Apply a `DeltaChannel`'s writes by id. Its checkpoints seldom hold the list itself."""
    by_id: dict[object, BaseMessage] = {m.id or n: m for n, m in enumerate(messages)}
    for update in updates:
        if (whole := _overwritten(update)) is not None:
            by_id, update = {}, whole
        for item in update if type(update) is list else [update] * (update is not None):
            message = _converted(item)
            if not isinstance(message, RemoveMessage):
                by_id[message.id or object()] = message
            elif message.id == REMOVE_ALL_MESSAGES:
                by_id = {}
            else:
                by_id.pop(message.id, None)
    return list(by_id.values())


def _overwritten(update: Any) -> Any:
    if type(update) is dict:
        return update.get("__overwrite__")
    return update.value if type(update).__name__ == "Overwrite" else None


def calls_to_approve(interrupts: Any, reply: BaseMessage | None) -> list[str]:
    """Read what `HumanInTheLoopMiddleware` asks, for one call or for a reply's."""
    calls, ids = getattr(reply, "tool_calls", []), []
    for asked in (getattr(interrupt, "value", None) for interrupt in _listed(interrupts)):
        if not isinstance(asked, dict):
            continue
        if asked.get("type") == "tool_approval":
            ids += [call["id"] for call in calls if call["id"] == asked.get("tool_call_id")]
        elif isinstance(requests := asked.get("action_requests"), list):
            actions = [(r.get("name"), r.get("args")) for r in requests if isinstance(r, dict)]
            ids += [call["id"] for call in calls if (call["name"], call["args"]) in actions]
    return ids


def approved_calls(asked: list[str], answers: Any) -> list[str]:
    """Read what a task was resumed with: one decision, or one for each call that it asked about."""
    answer = next((a for a in _listed(answers) if isinstance(a, dict)), {})
    decisions = zip(asked, _listed(answer.get("decisions", [answer])), strict=False)
    return [id for id, d in decisions if type(d) is dict and d.get("type") in ("approve", "edit")]


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


# These two classes are in beta, and not in every release of langgraph-checkpoint.
def without_snapshot(value: Any) -> Any:
    return value.value if type(value).__name__ == "_DeltaSnapshot" else value


def is_transcript(value: Any) -> bool:
    """A `TranscriptChannel` gives only its new entries. It loads a plain list just as well."""
    return type(value).__name__ in ("_TranscriptWrite", "_TranscriptRef")


def whole_transcript(name: str, value: Any, earlier: list[Any]) -> list[Any]:
    base = getattr(value, "base", value.head)
    if base > len(earlier) or None in earlier[:base]:
        raise InvalidInput(
            f'the transcript "{name}" goes on from messages that this thread does not have:'
            " put its whole list instead"
        )
    return earlier[:base] + [entry.value for entry in getattr(value, "entries", ())]
