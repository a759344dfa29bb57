"""The inspector's guards and errors, with no browser."""

import html
import json
import re
import socket
import subprocess
import sys
from datetime import timedelta
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest

from tests.inspector.trip import plan_a_trip
from tests.support.command import runner
from tests.support.talk import user
from turnlog._tools.inspector import reading, turns


def test_nothing_is_served_without_the_token(inspector, store):
    plan_a_trip(store)
    paths = [rule.rule for rule in inspector.app.url_map.iter_rules() if not rule.arguments]
    assert len(paths) > 8
    for path in [*paths, "/static/live.js"]:
        for query in ("", "&token=", "&token=wrong", "&token=é"):
            response = inspector.app.test_client().get(f"{path}?id=trip{query}")
            assert response.status_code == 403 and "Lisbon" not in response.text


def test_the_token_is_refused_under_another_hosts_name(inspector):
    query, client = urlsplit(inspector.url).query, inspector.app.test_client()
    assert client.get(f"/?{query}", headers={"Host": "other.example"}).status_code == 400
    cookie = client.get(f"/?{query}").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie


def test_it_cannot_write_even_as_the_schemas_owner(inspector, client):
    assert client.post("/").status_code == 405
    with inspector.app.test_request_context(), pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        reading.select("SELECT turnlog.append_event('t', 'trace.x')")


def test_the_command_serves_one_tenant_on_the_loopback_address(inspect, store):
    for tenant in ("acme", None):
        own, name = store.for_tenant(tenant), f"of-{tenant}"
        own.submit(name, user(f"hello {name}"), meta={"model": name, "usage": {"input_tokens": 1}})
    url = inspect("--tenant", "acme")
    assert urlsplit(url).hostname == "127.0.0.1"
    with httpx.Client(base_url=url.partition("?")[0], trust_env=False) as http:
        http.get(url)
        for path in ("/", "/?q=hello", "/queue", "/usage", "/task?id=of-acme"):
            text = http.get(path).text
            assert "of-acme" in text and "of-None" not in text
        for path in ("", "/rows", "/request", "/version", "/attachment", "/media"):
            assert http.get(f"/task{path}?id=of-None&turn=~1&handle=1.1").status_code == 404


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/task", 400, "`id`"),
        ("/task?id=tirp", 404, "there is no task tirp"),
        ("/task?id=%00", 400, "NUL"),
        ("/task?id=trip&format=morse", 400, "format"),
        ("/task?id=trip&last_turns=0", 400, "at least 1"),
        ("/task?id=trip&at_seq=99999999999999999999", 400, "range"),
        ("/task?id=trip&max_tokens=1", 400, "max_tokens"),
        ("/task?id=trip&seen_by=3", 404, "no reply at seq 3"),
        ("/task/steps?id=trip&row=gone", 404, "no longer"),
        ("/?before_at=soon", 400, "before_at"),
        ("/usage?days=9999", 400, "days"),
    ],
)
def test_bad_input_gets_a_page_that_names_the_cause(path, status, cause, client, store):
    plan_a_trip(store)
    response = client.get(path)
    assert cause in re.search('role="alert">(.*)', response.text)[1]
    assert response.status_code == status


def test_the_list_pages_through_every_conversation(client, store):
    for n in range(60):
        store.append(f"t{n}", user("Hi"))
    first = client.get("/").text
    second = client.get(html.unescape(re.search('href="([^"]*)">Older', first)[1])).text
    assert re.findall(r"<b>t(\d+)</b>", first + second) == [str(n) for n in reversed(range(60))]
    assert "Older" not in second


def test_an_unclaimed_turn_is_stuck_but_not_the_one_behind_it(client, store, monkeypatch):
    monkeypatch.setattr(turns, "_UNCLAIMED_FOR", timedelta(0))
    for turn in ("first", "second"):
        store.submit("t", user("Hi"), turn)
    rows = re.findall(r'<tr class="(\w*)">.*?<code>(\w+)', client.get("/queue").text, re.S)
    assert rows == [("stuck", "first"), ("", "second")]


def test_the_json_is_the_request(client, store):
    def shown(query):
        text = client.get(f"/task/request?id=trip&{query}").text
        return json.loads(html.unescape(re.search("<pre[^>]*>(.*)</pre>", text, re.S)[1]))

    seq = plan_a_trip(store)
    store.append("trip", user("\x7f\x85\u202e\ud800\r\n<b>"))
    assert shown(f"seen_by={seq}") == store.seen("trip", seq)
    assert shown("format=gemini&last_turns=2") == store.context("trip", "gemini", 2)
    assert shown("") == store.context("trip")


@pytest.mark.not_on_citus("ends backends by their database's name")
def test_it_outlives_its_connections(client, store, superuser_dsn):
    assert client.get("/").status_code == 200
    with psycopg.connect(superuser_dsn) as connection:
        ended = connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE application_name = 'turnlog inspect' AND datname = current_database()"
        )
        assert ended.fetchall()
    assert client.get("/").status_code == 200


def test_what_keeps_it_from_starting_is_one_line(dsn, dsn_as, empty_dsn, monkeypatch):
    assert "turnlog migrate" in runner(empty_dsn)("inspect", exit_code=2).stderr
    assert "permission" in runner(dsn_as("turnlog_ui"))("inspect", exit_code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in runner(dsn)("inspect", "--port", port, exit_code=2).stderr
    monkeypatch.setitem(sys.modules, "turnlog._tools.inspector", None)
    assert "turnlog[inspect]" in runner(dsn)("inspect", exit_code=2).stderr


def test_it_is_loaded_only_when_asked_for():
    code = "import sys, turnlog._tools.cli.inspect, turnlog._tools.cli.show; "
    code += "assert 'flask' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
