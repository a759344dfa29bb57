"""Which of a model's errors may pass, and how long its provider asks us to wait.

The SDKs are known by the shapes and names of their errors, so that none has to be installed.
"""

from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from turnlog.worker.fields import field
from turnlog.worker.streams import UnfinishedReply

_LONGEST_WAIT_SECONDS = 24 * 3600

_LOST_CONNECTION = {
    *("ConnectionError", "TimeoutError"),  # Python's, and botocore's and urllib3's of those names
    "APIConnectionError",  # openai, anthropic
    *("NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"),  # httpx
    *("HTTPClientError", "IncompleteReadError", "ProtocolError"),  # botocore, urllib3
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp, which google-genai may use
}
# Once a stream has begun its status is 200, so an error within it has only a name.
_PASSING_CODES = {
    *("server_error", "rate_limit_exceeded", "server_is_overloaded"),  # OpenAI
    *("api_error", "overloaded_error", "rate_limit_error", "timeout_error"),  # Anthropic
    *("throttlingexception", "serviceunavailableexception", "internalserverexception"),  # Bedrock
    *("modelstreamerrorexception", "modeltimeoutexception"),
}


class Later(Exception):
    """Raise it in a handler or a tool to free the worker, and go on with the turn after a delay."""

    def __init__(self, seconds: timedelta | float) -> None:
        super().__init__(seconds)
        self.seconds = seconds


def model_may_recover(error: BaseException, response: Any) -> bool:
    """Whether it is a 408, a 429, a 5xx or a lost connection. `response` is what had come."""
    if isinstance(error, UnfinishedReply):
        return field(response, "error", "code") in (None, *_PASSING_CODES)
    codes = (
        field(error, "code"),
        field(error, "type"),
        field(error, "body", "error", "type"),
        field(error, "response", "status_code"),
        field(error, "response", "Error", "Code"),
        field(error, "response", "ResponseMetadata", "HTTPStatusCode"),
    )
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_lost = bool(kinds & _LOST_CONNECTION) and "LocalProtocolError" not in kinds
    return is_lost or any(_passes(str(code).lower()) for code in codes)


def _passes(code: str) -> bool:
    is_5xx = len(code) == 3 and code.isdigit() and code.startswith("5")
    return is_5xx or code in ("408", "429") or code in _PASSING_CODES


def retry_after(error: BaseException) -> float | None:
    """The seconds that the provider has asked for, if it has."""
    headers = field(error, "response", "headers")
    headers = headers or field(error, "response", "ResponseMetadata", "HTTPHeaders")
    details = field(error, "details", "error", "details")  # Gemini says it in the body
    asked = [
        _seconds(field(headers, "retry-after-ms")) / 1000,
        _seconds(field(headers, "retry-after")),
        *(_seconds(field(d, "retryDelay")) for d in (details if isinstance(details, list) else ())),
    ]
    return next((min(seconds, _LONGEST_WAIT_SECONDS) for seconds in asked if seconds > 0), None)


def _seconds(said: object) -> float:
    """From a number, a duration such as "7s", or an HTTP date. Anything else asks for no wait."""
    with suppress(ValueError):
        return float(str(said).removesuffix("s"))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(str(said)).timestamp() - time()
    return 0
