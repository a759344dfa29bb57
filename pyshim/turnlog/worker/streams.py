"""Reads what a provider's client returns. The SDKs, or SQL, put a stream's pieces together."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from functools import partial
from typing import Any

from turnlog import Context, Format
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
            elif isinstance(source, AsyncGenerator):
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
            show("text", None)  # any event shows that the model is not silent
            if isinstance(event, str):
                self._texts.append(event)
                show("text", event)
            else:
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
    _state: Any = None

    async def _read_stream(self, stream: AsyncIterable[Any], show: Show) -> None:
        """With a strict tool or a schema, `.stream()` raises at a reply that was cut short."""
        try:
            await super()._read_stream(stream, show)
        except Exception as error:
            stopped = ("LengthFinishReasonError", "ContentFilterFinishReasonError")
            completion = getattr(error, "completion", None)
            if type(error).__name__ not in stopped or completion is None:
                raise
            self.response, self.is_finished = completion, True

    def take(self, event: Any, show: Show) -> None:
        if hasattr(event, "choices"):  # from create(stream=True)
            from openai.lib.streaming.chat import ChatCompletionStreamState

            self._state = self._state or ChatCompletionStreamState()
            self._state.handle_chunk(event)
            chunk, self.response = event, self._state.current_completion_snapshot
        elif event.type == "chunk":
            chunk, self.response = event.chunk, event.snapshot
        else:
            return
        for choice in chunk.choices:
            if choice.index == 0:
                show("reasoning", getattr(choice.delta, "reasoning_content", None))
                show("text", choice.delta.content or choice.delta.refusal)
                self.is_finished |= choice.finish_reason is not None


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
    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self._chunks: list[Any] = []

    def take(self, event: Any, show: Show) -> None:
        self._chunks.append(event)
        if event.usage_metadata:
            self.response = event
        if event.prompt_feedback and event.prompt_feedback.block_reason:
            self.is_finished = True
        for candidate in event.candidates or ():
            if not candidate.index:
                for part in (candidate.content and candidate.content.parts) or ():
                    show("reasoning" if part.thought else "text", part.text)
                self.is_finished |= candidate.finish_reason is not None

    def messages(self) -> Any:
        return self._chunks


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
    "openai_responses": _OpenAIResponses,
    "anthropic": _Anthropic,
    "gemini": _Gemini,
    "bedrock": _Bedrock,
}


def reply_in(format: Format) -> Reply:
    """Return a reader for one reply in this format."""
    return _READERS.get(format, Reply)(format)
