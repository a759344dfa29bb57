"""The trace in which a turn is opened, for its worker to go on with."""

import sys


def current_traceparent() -> str | None:
    """The current span as W3C Trace Context spells it. It costs a process that has none nothing."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if get_current_span is None or not (span := get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
