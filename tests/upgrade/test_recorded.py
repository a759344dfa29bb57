"""After the upgrade, an old database gives what it gave, and honours what its clients hold."""

import dataclasses
import json
import re

import pytest

import turnlog
from tests.support.cluster import CITUS_DSN, OWNER
from tests.support.talk import assistant, result, said, shown, story, user
from tests.upgrade.old import COMMITS, connect, notes, old_database, upgrade_by_script
from tests.upgrade.record_0002 import adapters
from turnlog import migrate

LOG = """SELECT task_id, seq, event_id, turn_id, event_type, format, data::text, meta::text,
                attempt, created_at, tenant, delivery
         FROM turnlog.trace_events ORDER BY task_id, seq"""
UNORDERED = ("messages", "tasks", "tool_calls", "reasoning", "usage", "queue")
ORDERED = ("status", "history", "changes", "snapshot")

# All that the upgrade changes in the database of 0002, and why, but for TYPE.

# The open call of a reply that was cut off is void. The model is told so, and its arguments are
# made an object.
CUT_OFF = {"cut-openai_chat", "cut-openai_responses", "cut-anthropic"}
MAY_HAVE_RUN = (
    "No result was recorded for this tool call. Its outcome is unknown, and it may have run."
)
HAS_NOT_RUN = (
    "This tool call has not run, "
    "because the reply that made it was cut off at a limit on its length."
)
HALF = '{"q":'
AS_OBJECT = json.dumps({"input": HALF}, separators=(",", ":"))

# The same for the database of 0001.

# A fork holds nothing that was hidden when it was made: a retracted reply, a retracted stream
# with the reply that went on from it, and a stream that the next attempt discarded.
SCRUBBED = {("fork-retracted", 4), ("fork-streams", 16), ("fork-streams", 18), ("fork-streams", 21)}
# Only what is said moves a task in the list. These end with an edit, a trace, an instruction or a
# claim's move.
NO_LONGER_MOVED = {
    *("edited", "fork-calls", "fork-retracted", "fork-streams", "lapsed", "parked", "redacted"),
    *("retries", "requeued", "summary-exposed", "summary-voided", "thinking-after-edit"),
    "sdk-chat",
}
# Two events report one response id, and only the last counts.
COUNTED_TWICE = ("usage", "sdk-anthropic", 2)
# An inline attachment gains a handle, by which a UI can fetch it.
WITH_HANDLE = ("messages", "sdk-chat", 1)
MARK = ',"cache_control":{"type":"ephemeral"}'
ALIAS = "call_tl2a9c83849ac76a5b0000000e0002"
SPACED = '"content":"Spaced é 🙂 \ufffd"'
KEYS_AS_STORED = (f'{{"role":"user",{SPACED}}}', f'{{{SPACED},"role":"user"}}')
# A message that turnlog writes for Responses has its type, which llama.cpp insists on.
TYPE = re.compile('"type":"message",|,"type":"message"')
# By task and format: each text of the old context, and what stands in its place.
REWRITTEN = {
    # Of more than four cache marks, the system prompt's stays.
    ("cache", "anthropic"): [('"Cached."', '"Cached."' + MARK), ('"q2"' + MARK, '"q2"')],
    # Anthropic refuses a tool_use id that is used again.
    ("calls-anthropic", "anthropic"): [
        (
            '"a","name":"look_up","input":{"q":1}}]},{"role":"user","content":'
            '[{"type":"tool_result","tool_use_id":"a","content":"again"',
            f'"{ALIAS}","name":"look_up","input":{{"q":1}}}}]}},{{"role":"user","content":'
            f'[{{"type":"tool_result","tool_use_id":"{ALIAS}","content":"again"',
        )
    ],
    # A message of only a role and a string goes as stored to each format that accepts it.
    ("sdk-chat", "anthropic"): [KEYS_AS_STORED],
    ("sdk-chat", "openai_responses"): [KEYS_AS_STORED],
}


def expected_context(upgraded, note):
    context = note["rows"][0]["context"]
    _, task, _, format, window = note["query"].split("'")
    if upgraded.from_0001 and "last_turns" not in window:  # those leave out what has changed
        for old, new in REWRITTEN.get((task, format), []):
            assert old in context or "max_bytes" in window
            context = context.replace(old, new)
    if task in CUT_OFF:
        assert MAY_HAVE_RUN in context
        context = context.replace(MAY_HAVE_RUN, HAS_NOT_RUN).replace(
            f'"arguments":{json.dumps(HALF)}', f'"arguments":{json.dumps(AS_OBJECT)}'
        )
    return context


@dataclasses.dataclass
class Upgraded:
    dsn: str
    start: str
    old_log: list

    @property
    def from_0001(self):
        return self.start == "0001"

    def notes(self, kind):
        return notes(self.start, kind)


def upgraded_database(cluster, pg_bin, start, how):
    with old_database(cluster, start) as name:
        dsn = cluster.dsn(name, OWNER)
        with connect(dsn) as db:
            log = db.execute(LOG).fetchall()
        migrate.upgrade(dsn) if how == "online" else upgrade_by_script(pg_bin, dsn, start)
        assert migrate.current(dsn) == migrate.head()
        yield Upgraded(dsn, start, log)


WAYS = [(start, how) for start in COMMITS for how in ("online", "psql")]


@pytest.fixture(scope="module", params=WAYS, ids=" ".join)
def upgraded(request, cluster, pg_bin):
    yield from upgraded_database(cluster, pg_bin, *request.param)


@pytest.fixture(scope="module")
def from_0002(cluster, pg_bin):
    yield from upgraded_database(cluster, pg_bin, "0002", "online")


@pytest.fixture
def db(upgraded):
    """What a test writes is rolled back."""
    with connect(upgraded.dsn) as connection, connection.transaction(force_rollback=True):
        yield connection


def store_for(db, note):
    return turnlog.Store(db, note["tenant"])


def read_again(db, note):
    """The rows of a recorded query, without the columns that have been added since."""
    db.execute("SELECT set_config('turnlog.tenant', %s, true)", [note["tenant"]])
    rows = [row for (row,) in db.execute(f"SELECT to_json(r) FROM ({note['query']}) r")]
    return [{key: row[key] for key in (note["rows"] or rows)[0]} for row in rows]


def test_the_log_is_the_same(db, upgraded):
    assert len(upgraded.old_log) > 400
    assert db.execute(LOG).fetchall() == [
        (*row[:6], "{}", *row[7:]) if upgraded.from_0001 and row[:2] in SCRUBBED else row
        for row in upgraded.old_log
    ]


def test_verify_is_clean(db):
    assert turnlog.Store(db).verify() == []


@pytest.mark.parametrize("view", UNORDERED)
def test_a_view_has_the_same_rows(db, upgraded, view):
    for note in upgraded.notes(view):
        now, then = sorted(read_again(db, note), key=str), sorted(note["rows"], key=str)
        if upgraded.from_0001:
            then = [r for r in then if (view, r["task_id"], r.get("seq")) != COUNTED_TWICE]
            undo_changes_of_0002(view, now, then)
        if view == "tool_calls":
            then = [row | {"state": "error"} if row["task_id"] in CUT_OFF else row for row in then]
        assert now == then


def undo_changes_of_0002(view, now, then):
    for row, old in zip(now, then, strict=True):
        if view == "tasks" and row["task_id"] in NO_LONGER_MOVED:
            assert row["created_at"] <= row["updated_at"] < old["updated_at"]
            row["updated_at"] = old["updated_at"]
        if (view, row["task_id"], row.get("seq")) == WITH_HANDLE:
            assert row["attachments"][0].pop("handle") == "1.1"


@pytest.mark.parametrize("kind", ["all_usage", "search", "versions", "subtasks", "seen", "records"])
def test_a_read_that_came_with_0002_has_the_same_rows(from_0002, kind):
    with connect(from_0002.dsn) as db:
        for note in from_0002.notes(kind):
            assert sorted(read_again(db, note), key=str) == sorted(note["rows"], key=str) != []


def test_each_framework_goes_on_with_its_conversation(cluster):
    (note,) = notes("0002", "adapters")
    with old_database(cluster, "0002") as name, turnlog.Store(cluster.dsn(name, OWNER)) as store:
        migrate.upgrade(cluster.dsn(name, OWNER))
        langgraph, pydantic, agents = note["lengths"]
        # The test model of Pydantic AI calls its tool only in the first run.
        assert adapters(cluster.dsn(name, OWNER)) == [2 * langgraph, pydantic + 2, 2 * agents]
        assert store.verify() == []


@pytest.mark.parametrize("kind", ORDERED)
def test_a_function_returns_the_same_rows(db, upgraded, kind):
    for note in upgraded.notes(kind):
        assert read_again(db, note) == note["rows"], note["query"]


@pytest.mark.parametrize("kind", ["context", "window"])
@pytest.mark.parametrize("read", [json.loads, str], ids=["as JSON", "as bytes"])
def test_every_context_is_the_same(db, upgraded, kind, read):
    changed = []
    for note in upgraded.notes(kind):
        now, then = read_again(db, note)[0]["context"], expected_context(upgraded, note)
        if "'openai_responses', max_bytes" in note["query"] and TYPE.search(now):
            kept, had = (json.loads(TYPE.sub("", text))["input"] for text in (now, then))
            start = next(n for n, item in enumerate(kept) if item.get("role") != "system")
            # The types take room too, so the window may begin later.
            assert kept == had[:start] + had[start - len(kept) :], note["query"]
        elif read(TYPE.sub("", now)) != read(TYPE.sub("", then)):
            changed.append(note["query"])
    assert changed == []


def test_a_rebuild_changes_no_context(db, upgraded):
    before = [read_again(db, note) for note in upgraded.notes("context")]
    store = turnlog.Store(db)
    for task in store.task_ids():
        store.rebuild(task)
    assert [read_again(db, note) for note in upgraded.notes("context")] == before


def test_a_held_context_is_brought_up_to_date(db, upgraded):
    for note in upgraded.notes("held"):
        store, held = store_for(db, note), turnlog.Context(note["context"])
        held.cursor, held.received = note["cursor"], note["context"]
        whole = store.context(note["task"], note["format"])
        assert store.context(note["task"], note["format"], held=held) == whole, note["task"]


def test_a_ui_goes_on_from_its_cursor(db, upgraded):
    for note in upgraded.notes("drawn"):
        store, drawn = store_for(db, note), dict(note["drawn"])
        changes = store.changes(note["task"], note["cursor"])
        drawn |= {message.position: message.content for message in changes.redraw}
        drawn = {
            position: text for position, text in drawn.items() if position not in changes.remove
        }
        assert drawn == {m.position: m.content for m in store.messages(note["task"])}, note["task"]
        assert store.changes(note["task"], changes.cursor).redraw == []


def test_a_retry_gets_its_first_receipt_and_stores_nothing(db, upgraded):
    for note in upgraded.notes("retry"):
        method = getattr(store_for(db, note), note["method"])
        receipt = method(note["task"], *note["args"], **note["options"])
        assert {key: getattr(receipt, key) for key in note["receipt"]} == note["receipt"]
    assert len(db.execute(LOG).fetchall()) == len(upgraded.old_log)


@pytest.mark.parametrize("key", ["single", "batch"])
def test_an_old_key_refuses_other_content(db, key):
    with pytest.raises(turnlog.KeyConflict):
        turnlog.Store(db, "acme").append("retries", user("Something else"), event_id=key)


def test_a_redacted_events_key_cannot_test_a_guess(db):
    store = turnlog.Store(db)
    guesses = [user("My card is 4111"), user("My card is 4112")]
    assert [store.append("redacted", guess, event_id="card").seq for guess in guesses] == [1, 1]


@pytest.mark.parametrize("state", ["claimed", "dispatched"])
def test_a_live_claim_finishes_its_turn_and_fences_the_one_before(db, upgraded, state):
    (note,) = (note for note in upgraded.notes("claim") if note["task"] == state)
    store, task, attempt = store_for(db, note), note["task"], note["attempt"]
    assert store.claim("other", task_id=task) is None
    with pytest.raises(turnlog.StaleAttempt), db.transaction():
        store.append(task, assistant("From a zombie"), attempt=note["stale"])
    store.renew(task, note["turn"], attempt)
    store.append(
        task, [result("openai_chat", note["call"], "ran"), assistant("Done")], attempt=attempt
    )
    assert story(store.context(task))[-2:] == [
        ("result", note["call"], "ran"),
        ("assistant", "Done"),
    ]
    store.complete(task, note["turn"], attempt)
    assert store.claim("other", task_id=task).turn_id == "next"
    assert store.verify(task) == []


def test_waiting_turns_are_handed_out(db):
    store = turnlog.Store(db)
    store.requeue("parked", "unknown")
    claimed = [store.claim("w", task_id=task).turn_id for task in ("pending", "requeued", "parked")]
    assert claimed == ["first", "again", "unknown"]


def test_an_open_stream_and_an_open_call_can_be_finished(db):
    store = turnlog.Store(db)
    position = store.messages("streams")[-1].position
    store.delta("streams", "!")
    assert shown(store, "streams")[-1] == ("assistant", "So far 🙂!")
    store.append("streams", assistant("So far, so good"))
    assert store.messages("streams")[-1].position == position
    store.append("calls-anthropic", result("anthropic", "open", "closed"), "anthropic")
    assert ("result", "open", "closed") in story(store.context("calls-anthropic", "anthropic"))
    assert store.verify() == []


def test_every_task_takes_a_new_turn_but_the_erased_one(db, upgraded):
    store = turnlog.Store(db)
    for task in {row["task_id"] for row in upgraded.notes("tasks")[0]["rows"]} - {
        "lapsed",
        "agent",
    }:
        store.append(task, [user("Still there?"), assistant("Yes")], turn_id="new")
        assert said(store.context(task))[-1] == shown(store, task)[-1] == ("assistant", "Yes"), task
    assert store.verify() == []
    with pytest.raises(turnlog.TaskErased):
        store.append("erased", user("Again"))


@pytest.mark.skipif(not CITUS_DSN, reason="TURNLOG_TEST_CITUS names no cluster")
def test_a_distributed_database_comes_out_as_a_new_one_does(db, dsn):
    layer = """
        SELECT c.relname::text, d.partmethod::text FROM pg_class c
        LEFT JOIN pg_dist_partition d ON d.logicalrelid = c.oid
        WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'r'
        UNION ALL SELECT p.proname, concat(p.prosrc, ARRAY(SELECT unnest(p.proconfig) ORDER BY 1),
                                           p.oid IN (SELECT objid FROM pg_dist_object))
        FROM pg_proc p WHERE p.pronamespace = 'turnlog'::regnamespace
        UNION ALL SELECT viewname, definition FROM pg_views WHERE schemaname = 'turnlog'
        UNION ALL SELECT tablename, concat(qual, with_check) FROM pg_policies"""
    with connect(dsn) as new:
        assert set(db.execute(layer)) == set(new.execute(layer))
    assert ("trace_events", "h") in db.execute(layer).fetchall()
