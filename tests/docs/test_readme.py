"""The README's agent, on the real SDK."""

import json
from functools import partial

import anthropic
import httpx2

from tests.docs.test_docs import fences
from tests.worker.test_page import claude


def test_the_agent_outlasts_a_rate_limit_and_its_context_is_its_request(
    dsn, store, monkeypatch, capsys
):
    requests = []

    def limited(request):
        requests.append(json.loads(request.content))
        is_limited = len(requests) == 1
        return httpx2.Response(429, headers={"retry-after": "1"}) if is_limited else claude(request)

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(limited))
    client = partial(anthropic.AsyncAnthropic, api_key="unused", http_client=http, max_retries=0)
    monkeypatch.setattr(anthropic, "AsyncAnthropic", client)
    monkeypatch.setenv("TURNLOG_DSN", dsn)
    exec(*fences("README.md", "python"), {"input": lambda question: "y"})

    assert capsys.readouterr().out == "Refunded order 7.\n"
    context = store.context("chat-1", "anthropic")
    assert all(context[key] == requests[-1][key] for key in ("system", "tools"))
