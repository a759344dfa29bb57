"""OpenTelemetry spans by the GenAI conventions. Of an error they have the type, never the text."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from turnlog import Claim, OpenCall
from turnlog.worker.fields import field
from turnlog.worker.streams import Reply

_tracer = trace.get_tracer("turnlog")
_PROVIDERS = {"anthropic": "anthropic", "gemini": "gcp.gen_ai", "bedrock": "aws.bedrock"}

# Each count is the sum of these fields. Anthropic and Bedrock leave the cache out of their input.
_COUNTS = {
    "gen_ai.usage.input_tokens": (
        *("prompt_tokens", "prompt_token_count", "input_tokens"),
        *("cache_read_input_tokens", "cache_creation_input_tokens", "cache_write_input_tokens"),
    ),
    "gen_ai.usage.output_tokens": (
        *("completion_tokens", "output_tokens"),
        *("candidates_token_count", "thoughts_token_count"),
    ),
}


def mark_failed(span: Span, error: BaseException) -> None:
    """Record an error's type."""
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", type(error).__name__)


@contextmanager
def _span(
    operation: str, claim: Claim, attributes: dict[str, Any], name: str = "", **options: Any
) -> Iterator[Span]:
    known = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": claim.task_id}
    with _tracer.start_as_current_span(
        f"{operation} {name}".rstrip(),
        attributes=known | {key: value for key, value in attributes.items() if value is not None},
        record_exception=False,
        set_status_on_exception=False,
        **options,
    ) as span:
        try:
            yield span
        except (Exception, SystemExit) as error:
            mark_failed(span, error)
            raise


def turn_span(claim: Claim) -> AbstractContextManager[Span]:
    """One for each claim, under the span in which the turn was submitted."""
    parent = TraceContextTextMapPropagator().extract({"traceparent": claim.traceparent or ""})
    attributes = {"turnlog.turn_id": claim.turn_id, "turnlog.attempt": claim.attempt}
    return _span("invoke_agent", claim, attributes, context=parent)


def tool_span(claim: Claim, call: OpenCall) -> AbstractContextManager[Span]:
    """One for each run of a tool."""
    attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.provider_id}
    return _span("execute_tool", claim, attributes | {"gen_ai.tool.type": "function"}, call.name)


@contextmanager
def model_span(claim: Claim, reply: Reply) -> Iterator[None]:
    """One for each call of a model. Only its response tells the worker which model that was."""
    provider = "openai" if reply.format.startswith("openai") else _PROVIDERS.get(reply.format)
    with _span("chat", claim, {"gen_ai.provider.name": provider}, kind=SpanKind.CLIENT) as span:
        try:
            yield
        finally:
            if span.is_recording():
                _describe(span, reply.response)


def _either_case(value: Any, name: str) -> Any:
    """Gemini's and Bedrock's JSON spell in camel case what the SDKs spell in snake case."""
    found = field(value, name)
    first, *rest = name.split("_")
    return field(value, first + "".join(map(str.title, rest))) if found is None else found


def _describe(span: Span, response: Any) -> None:
    if isinstance(
        model := field(response, "model") or _either_case(response, "model_version"), str
    ):
        span.update_name(f"chat {model}")
        span.set_attribute("gen_ai.response.model", model)
    if isinstance(name := field(response, "id") or _either_case(response, "response_id"), str):
        span.set_attribute("gen_ai.response.id", name)
    usage = field(response, "usage") or _either_case(response, "usage_metadata")
    for attribute, names in _COUNTS.items():
        if counts := [n for name in names if isinstance(n := _either_case(usage, name), int)]:
            span.set_attribute(attribute, sum(counts))
