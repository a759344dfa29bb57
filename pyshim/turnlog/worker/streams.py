"""Reads what a provider's client returns. The SDKs, SQL or `chunks` join a stream's pieces."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from functools import partial
from typing import Any

from turnlog import Context, Format
from turnlog.worker.chunks import add_chunk, empty_completion, words_of
from turnlog.worker.deltas import Kind
from turnlog.worker.threads import in_thread, read_in_thread

Model = Callable[[Context], Any]
Show = Callable[[Kind, str | None], None]


class UnfinishedReply(Exception):
    """A stream ended before its provider had finished the reply."""


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class Reply:
    """One call of a model. A subclass knows one provider's events."""

    response: Any = None
    """The response so far, which may tell what it has cost."""
    is_finished = False

    def __init__(self, format: Format) -> None:
        self.format = format
        self._texts: list[str] = []

    async def read(self, model: Model, context: Context, show: Show) -> tuple[Any, Format]:
        """Return the messages to store, and their format. The stream is closed in any case."""
        async with AsyncExitStack() as stack:
            source = await self.ask(model, context, stack)
            if isinstance(source, AbstractAsyncContextManager):
                source = await stack.enter_async_context(source)
            elif hasattr(source, "aclose"):
                await stack.enter_async_context(aclosing(source))
            if isinstance(source, str):
                self._texts.append(source)
            elif isinstance(source, AsyncIterable):
                await self._read_stream(source, show)
            else:
                self.response = source
                return source, self.format
        if self._texts:
            return {"role": "assistant", "content": "".join(self._texts)}, "openai_chat"
        if not self.is_finished:
            raise UnfinishedReply(f"the {self.format} stream ended before its reply did")
        return self.messages(), self.format

    async def _read_stream(self, stream: AsyncIterable[Any], show: Show) -> None:
        async for event in self.events(stream):
            if isinstance(event, str):
                self._texts.append(event)
                show("text", event)
            else:
                show("text", None)  # any event shows that the model is not silent
                self.take(event, show)

    async def ask(self, model: Model, context: Context, stack: AsyncExitStack) -> Any:
        return await _awaited(model(context))

    def events(self, stream: Any) -> Any:
        return stream

    def take(self, event: Any, show: Show) -> None:
        raise TypeError(f"a stream in format {self.format} must yield str, not {type(event)}")

    def messages(self) -> Any:
        return self.response


class _OpenAIChat(Reply):
    def __init__(self, format: Format) -> None:
        super().__init__("openai_chat")  # in which the replies to openai_compatible are too

    def events(self, stream: Any) -> Any:
        """The chunks under `.stream()`, which raises at those of many hosts, and at a cut-off."""
        return getattr(stream, "_raw_stream", stream)

    def take(self, event: Any, show: Show) -> None:
        if not isinstance(event, Mapping):
            chunk = getattr(event, "chunk", event)
            event = chunk.model_dump(mode="json", exclude_none=True, warnings=False)
        if "choices" not in event and "usage" not in event:
            return
        self.response = self.response or empty_completion()
        for kind, words in words_of(add_chunk(self.response, event)):
            show(kind, words)
        self.is_finished = self.response["choices"][0]["finish_reason"] not in (None, "", "error")


class _OpenAIResponses(Reply):
    def take(self, event: Any, show: Show) -> None:
        match event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                show("text", event.delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                show("reasoning", event.delta)
            case "completed" | "incomplete":
                self.response, self.is_finished = event.response, True
            case "failed":
                self.response = event.response
                raise UnfinishedReply(f"the response failed: {event.response.error}")


class _Anthropic(Reply):
    def events(self, stream: Any) -> Any:
        if hasattr(stream, "response") and not hasattr(stream, "get_final_message"):
            from anthropic import NOT_GIVEN  # from create(stream=True)
            from anthropic.lib.streaming import AsyncMessageStream, BetaAsyncMessageStream

            is_beta = "beta" in stream.response.url.params
            stream = (BetaAsyncMessageStream if is_beta else AsyncMessageStream)(stream, NOT_GIVEN)
        self._stream = stream
        return stream

    def take(self, event: Any, show: Show) -> None:
        match event.type:
            case "text":
                show("text", event.text)
            case "thinking":
                show("reasoning", event.thinking)
            case "message_start" | "message_delta":
                self.response = self._stream.current_message_snapshot
            case "message_stop":
                self.response, self.is_finished = event.message, True


class _Gemini(Reply):
    """Given Python functions, the SDK runs them and asks again, and notes that in a history."""

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._messages: list[Any] = []
        self._calls: list[Any] = []
        self._history_length = 0

    async def read(self, model: Model, context: Context, show: Show) -> tuple[Any, Format]:
        messages, format = await super().read(model, context, show)
        if history := getattr(messages, "automatic_function_calling_history", None):
            return [*_exchanges_after(context["contents"], history), messages], format
        return messages, format

    def take(self, event: Any, show: Show) -> None:
        candidate = next((each for each in event.candidates or () if not each.index), None)
        parts = (candidate and candidate.content and candidate.content.parts) or ()
        self._note_results(event.automatic_function_calling_history or [], parts)
        self._messages.append(event.model_copy(update={"automatic_function_calling_history": None}))
        if event.usage_metadata:
            self.response = self._messages[-1]
        for part in parts:
            show("reasoning" if part.thought else "text", part.text)
        self._calls += [part.function_call for part in parts if part.function_call]
        is_blocked = event.prompt_feedback and event.prompt_feedback.block_reason
        self.is_finished |= bool(is_blocked or (candidate and candidate.finish_reason))

    def _note_results(self, history: list[Any], parts: Iterable[Any]) -> None:
        """With `ignore_call_history`, only a further reply shows that the calls have run."""
        goes_on = self.is_finished and any(part.text or part.function_call for part in parts)
        if len(history) > self._history_length or (self._calls and goes_on):
            unkept = {"output": "This tool call has run, but its result was not kept."}
            results = [{"id": c.id, "name": c.name, "response": unkept} for c in self._calls]
            stand_in = {"role": "user", "parts": [{"functionResponse": r} for r in results]}
            self._messages.append(history[-1] if history else stand_in)
            self._calls, self._history_length, self.is_finished = [], len(history), False

    def messages(self) -> Any:
        return self._messages


def _exchanges_after(sent: list[Any], history: list[Any]) -> list[Any]:
    """The end of a history, from the first call whose result the context did not have."""
    keys = {"functionResponse", "function_response"}
    known = sum(any(keys & part.keys() for part in content["parts"]) for content in sent)
    results = [n for n, c in enumerate(history) if any(p.function_response for p in c.parts or ())]
    return history[results[min(known, len(results) - 1)] - 1 :] if results else []


class _Bedrock(Reply):
    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._events: list[Any] = []

    async def ask(self, model: Model, context: Context, stack: AsyncExitStack) -> Any:
        """boto3 has no async client, so both its call and its stream block."""
        source = await _awaited(await in_thread(partial(model, context)))
        if isinstance(source, Mapping):
            source = source.get("stream", source)
        if isinstance(source, AsyncIterable):
            if hasattr(source, "close"):
                stack.callback(source.close)
            return source
        is_stream = isinstance(source, Iterable) and not isinstance(source, str | Mapping | list)
        return read_in_thread(source) if is_stream else source

    def take(self, event: Any, show: Show) -> None:
        self._events.append(event)
        match event:
            case {"contentBlockDelta": {"delta": {"text": text}}}:
                show("text", text)
            case {"contentBlockDelta": {"delta": {"reasoningContent": {"text": text}}}}:
                show("reasoning", text)
            case {"messageStop": _}:
                self.is_finished = True
            case {"metadata": metadata}:
                self.response = metadata

    def messages(self) -> Any:
        return self._events


_READERS: dict[str, type[Reply]] = {
    "openai_chat": _OpenAIChat,
    "openai_compatible": _OpenAIChat,
    "openai_responses": _OpenAIResponses,
    "anthropic": _Anthropic,
    "gemini": _Gemini,
    "bedrock": _Bedrock,
}


def reply_in(format: Format) -> Reply:
    """Return a reader for one reply in this format."""
    return _READERS.get(format, Reply)(format)
