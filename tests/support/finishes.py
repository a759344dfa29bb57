"""Whole responses that end with a chosen stop reason."""

from tests.support.talk import assistant, calls, response


def stopped(format, reason, text=None, call=None, arguments='{"q":1}'):
    """A response with this text, the call of this id, both or neither."""
    whole = response(format, "unused", id=str(reason))
    if call:
        said = calls(format, call, text=text, arguments=arguments)
    else:
        said = [assistant(text, format)] if text else []
    if format == "openai_chat":
        message = said[0] if said else {"role": "assistant", "content": None}
        return whole | {"choices": [{"index": 0, "message": message, "finish_reason": reason}]}
    if format == "openai_responses":
        if reason in ("completed", "failed", "cancelled", "in_progress", "queued"):
            return whole | {"output": said, "status": reason}
        details = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return whole | {"output": said} | details
    if format == "anthropic":
        return whole | {"content": said[0]["content"] if said else [], "stop_reason": reason}
    if format == "gemini":
        content = {"content": said[0]} if said else {}
        return whole | {"candidates": [content | {"finishReason": reason}]}
    message = said[0] if said else {"role": "assistant", "content": []}
    return whole | {"output": {"message": message}, "stopReason": reason}
