"""Usage means one thing for every provider, counts once, and sums across tenants for an admin."""

import psycopg
import pytest

from tests.support.checks import held, lapse
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, response, shown, user
from turnlog import InvalidInput, TurnEnded

# A prompt of 9,005 tokens, 8,000 of them read from the cache and 1,000 written to it, and a
# reply of 50, 30 of them reasoning.
REPORTED = {
    "openai_chat": {
        "prompt_tokens": 9005,
        "prompt_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
        "completion_tokens": 50,
        "completion_tokens_details": {"reasoning_tokens": 30},
    },
    "openai_responses": {
        "input_tokens": 9005,
        "input_tokens_details": {"cached_tokens": 8000, "cache_write_tokens": 1000},
        "output_tokens": 50,
        "output_tokens_details": {"reasoning_tokens": 30},
    },
    "anthropic": {
        "input_tokens": 5,
        "cache_read_input_tokens": 8000,
        "cache_creation_input_tokens": 1000,
        "output_tokens": 50,
        "output_tokens_details": {"thinking_tokens": 30},
    },
    "gemini": {
        "promptTokenCount": 9000,
        "toolUsePromptTokenCount": 5,
        "cachedContentTokenCount": 8000,
        "candidatesTokenCount": 20,
        "thoughtsTokenCount": 30,
    },
    "bedrock": {
        "inputTokens": 5,
        "cacheReadInputTokens": 8000,
        "cacheReadInputTokenCount": 8000,
        "cacheWriteInputTokens": 1000,
        "outputTokens": 50,
    },
}
UNREPORTED = {"gemini": "cache_write_tokens", "bedrock": "reasoning_tokens"}
every_format = pytest.mark.parametrize("format", REPORTED)
COLUMNS = (
    "input_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
)


def totals(store, task="t"):
    paid = store.usage(task)
    return sum(row.input_tokens for row in paid), sum(row.output_tokens for row in paid)


@pytest.fixture
def as_admin(dsn_as):
    with psycopg.connect(dsn_as("turnlog_admin"), autocommit=True) as connection:
        yield connection


@every_format
@pytest.mark.parametrize("given", ["in the response", "in meta", "then redacted"])
def test_each_count_means_the_same_for_every_provider(admin, db, format, given):
    admin.append("t", user("q", format), format)
    usage = {"usage": REPORTED[format]}
    if given == "in meta":
        admin.append("t", assistant("a", format), format, meta=usage)
    else:
        key = "usageMetadata" if format == "gemini" else "usage"
        admin.append("t", response(format, "a") | {key: REPORTED[format]}, format)
    if given == "then redacted":
        admin.redact("t", 2)
    counts = dict(zip(COLUMNS, (9005, 8000, 1000, 50, 30), strict=True))
    expected = [tuple(None if name == UNREPORTED.get(format) else counts[name] for name in COLUMNS)]
    assert db.execute(f"SELECT {', '.join(COLUMNS)} FROM turnlog.usage").fetchall() == expected
    assert [tuple(getattr(row, name) for name in COLUMNS) for row in admin.usage("t")] == expected


def test_null_cache_counts_take_nothing_from_the_input(store):
    usage = {"input_tokens": 5, "output_tokens": 2, "iterations": None}
    usage |= {"cache_read_input_tokens": None, "cache_creation_input_tokens": None}
    store.append("t", [user("q"), response("anthropic", "a") | {"usage": usage}], "anthropic")
    assert totals(store) == (5, 2)


def test_tokens_spent_on_compaction_count(store):
    reply = response("anthropic", "a", fresh=5, cached=100, output=2)
    compacting = {"input_tokens": 7000, "cache_read_input_tokens": 2000, "output_tokens": 300}
    reply["usage"]["iterations"] = [
        compacting | {"type": "compaction"},
        reply["usage"] | {"type": "message"},
    ]
    store.append("t", [user("q"), reply], "anthropic")
    assert totals(store) == (9105, 302)


@every_format
@pytest.mark.parametrize("together", [False, True])
def test_a_reply_logged_in_two_events_under_one_response_id_counts_once(
    admin, db, format, together
):
    halves = [response(format, text, id="1") for text in ("One.", "Two.")]
    admin.append("t", user("q", format), format)
    for batch in [halves] if together else halves:
        admin.append("t", batch, format, meta={"response_id": "1"} if format == "bedrock" else None)
    assert totals(admin) == (7, 2)
    assert db.execute("SELECT sum(input_tokens) FROM turnlog.usage").fetchone() == (7,)
    admin.redact("t", 2)
    assert totals(admin) == (7, 2)


@every_format
def test_replies_with_other_ids_or_none_each_count(store, format):
    ids = ("id", "responseId")
    nameless = {key: value for key, value in response(format, "a").items() if key not in ids}
    replies = [response(format, "a", id="1"), response(format, "a", id="2"), nameless, nameless]
    for task in "tu":
        store.append(task, [user("q", format), *replies], format)
    assert totals(store, "t") == totals(store, "u") == (28, 8)


@every_format
@pytest.mark.parametrize("ending", ["cancel", "rewind"])
def test_the_cost_of_a_refused_reply_can_be_recorded_without_its_text(store, db, format, ending):
    store.submit("t", user("q", format), "1", format=format)
    claim = store.claim("w")
    getattr(store, ending)("t", "1")
    before = shown(store, "t"), store.context("t", format)
    reply = response(format, "too late", fresh=5, cached=9000)
    if format == "bedrock":
        reply["ResponseMetadata"] = {"RequestId": "1"}
    with pytest.raises(TurnEnded):
        store.append("t", reply, format, attempt=claim.attempt)
    for _ in range(2):
        store.record_usage("t", reply, format, turn_id="1")
    paid = [
        (row.turn_id, row.model, row.input_tokens, row.cached_tokens) for row in store.usage("t")
    ]
    assert paid == [("1", None if format == "bedrock" else "m", 9005, 9000)]
    assert (shown(store, "t"), store.context("t", format)) == before
    assert tables_holding(db, "too late") == []


def test_a_worker_that_lost_its_lease_can_record_its_cost_while_another_answers(store):
    store.submit("t", user("q"), "1")
    lapse(store, store.claim("w"))
    claim = store.claim("next")
    store.record_usage("t", response("openai_chat", "lost", id="1"), "openai_chat", turn_id="1")
    store.append("t", response("openai_chat", "a", id="2"), attempt=claim.attempt)
    assert totals(store) == (14, 4)


def test_an_admin_sums_usage_by_tenant_and_model_in_one_query(store, as_admin):
    for n, (tenant, model) in enumerate([("acme", "m"), ("acme", "m"), ("acme", "n"), ("", "m")]):
        reply = response("openai_chat", "a", id=n) | {"model": model}
        store.for_tenant(tenant).append(f"t{n}", [user("q"), reply])
    query = "SELECT tenant, model, sum(input_tokens) FROM turnlog.all_usage GROUP BY 1, 2"
    assert sorted(as_admin.execute(query)) == [("", "m", 7), ("acme", "m", 14), ("acme", "n", 7)]


def test_an_admin_finds_every_tenants_stuck_turns_in_one_query(store, as_admin):
    for tenant in ("acme", "globex"):
        own = store.for_tenant(tenant)
        own.submit(tenant, user("q"))
        own.suspend(*held(own.claim("w")))
    store.submit("t", user("q"))
    query = """SELECT tenant, task_id FROM turnlog.all_queue
               WHERE delivery_status = 'waiting' AND since < now() ORDER BY since"""
    assert as_admin.execute(query).fetchall() == [("acme", "acme"), ("globex", "globex")]


@pytest.mark.parametrize("role", ["turnlog_service", "turnlog_ui"])
@pytest.mark.parametrize("view", ["all_usage", "all_queue"])
def test_only_an_admin_reads_across_tenants(dsn_as, role, view):
    with (
        psycopg.connect(dsn_as(role)) as connection,
        pytest.raises(psycopg.errors.InsufficientPrivilege),
    ):
        connection.execute(f"SELECT FROM turnlog.{view}")


def test_the_queue_says_since_when_a_turn_has_had_its_status(store):
    def assert_entered(status):
        [entry] = store.queue("t")
        assert (entry.delivery_status, entry.since) == (status, store.events("t")[-1].created_at)
        return entry.since

    store.submit("t", user("q"), "1")
    assert_entered("pending")
    claim = store.claim("w")
    claimed = assert_entered("claimed")
    store.renew(*held(claim))
    store.delta("t", "Hel", attempt=claim.attempt)
    assert store.queue("t")[0].since == claimed
    store.dispatch(*held(claim))
    assert_entered("dispatched")
    store.suspend(*held(claim))
    assert_entered("waiting")
    store.requeue("t", "1")
    assert_entered("pending")


def test_a_gemini_dump_in_snake_case_counts_the_same(store):
    usage = {"prompt_token_count": 9, "candidates_token_count": 2, "thoughts_token_count": None}
    store.record_usage("t", {"usage_metadata": usage, "model_version": "m"}, "gemini")
    assert (totals(store), store.usage("t")[0].model) == ((9, 2), "m")


def test_a_response_that_reports_no_usage_cannot_be_recorded(store):
    with pytest.raises(InvalidInput, match="no usage"):
        store.record_usage("t", assistant("a"))
