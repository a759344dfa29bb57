"""What revision 0001 let in, or left behind, and today's code would not."""

import json
from datetime import UTC, datetime

import pytest

import turnlog
from tests.support.cluster import OWNER
from tests.support.talk import FORMATS, assistant, said, shown, story, user
from tests.support.wire import assert_valid
from tests.upgrade.old import connect, old_database
from tests.upgrade.record_0001 import calls, result, text, thinking
from turnlog import migrate

SECRET = "pin 4821"
ANTHROPIC = "anthropic"
ODD_MESSAGES = {
    "no content": {"role": "assistant", "text": "Hello"},
    "images beside": {"role": "user", "content": "Look", "images": ["iVBORw0KGgo="]},
    "a call as a part": assistant(
        [{"type": "tool-call", "toolCallId": "c", "toolName": "f", "input": {}}]
    ),
    "a result as a part": {
        "role": "tool",
        "tool_call_id": "c",
        "content": [{"type": "tool-result", "toolCallId": "c", "output": {"value": 1}}],
    },
}


class Old:
    """Calls the functions of revision 0001 on one task, and returns a receipt's seq."""

    def __init__(self, db, task):
        self.db, self.task = db, task

    def call(self, function, *args, **named):
        given = [json.dumps(a) if isinstance(a, dict | list) else a for a in args]
        places = ["%s"] * (len(args) + 1) + [f"{name} => %s" for name in named]
        query = f"SELECT to_json(turnlog.{function}({', '.join(places)}))"
        (value,) = self.db.execute(query, [self.task, *given, *named.values()]).fetchone()
        return value.get("seq", value) if isinstance(value, dict) else value

    def __getattr__(self, function):
        return lambda *args, **named: self.call(function, *args, **named)

    def thoughtful_turn(self, question):
        self.append([user(question), assistant([thinking("Hm."), text("So.")])], ANTHROPIC)


def leaks(task):
    t = task("summarised")
    t.append([user("Hi"), assistant("Hello")], turn_id="1")
    secret = t.append(user(SECRET), event_id="key")
    t.compact(f"They gave {SECRET}", "1")
    t.redact(secret)
    t.thoughtful_turn("Over the summary")

    t = task("digested")
    secret = t.append(user(SECRET))
    t.append(assistant([{"type": "compaction", "content": SECRET}, text("Noted")]), ANTHROPIC)
    t.redact(secret)
    t.append([user("On"), assistant([{"type": "compaction", "content": "Later"}])], ANTHROPIC)

    t = task("summarised later")
    t.redact(t.append([user("Hi"), assistant("Hello"), user(SECRET)]))
    t.compact("Greetings", "~1")
    t.snapshot("clean")

    t = task("two attempts")
    t.submit(user("Tell me"), "1")
    claim = "SELECT attempt FROM turnlog.claim('w', '1 hour', task_id => %s)"
    (lost,) = t.db.execute(claim, [t.task]).fetchone()
    t.append_event("delta", {"text": SECRET}, attempt=lost, event_id="piece")
    t.snapshot("streaming")
    t.append_event("delivery_expired", {}, attempt=lost)
    (attempt,) = t.db.execute(claim, [t.task]).fetchone()
    t.redact(t.append(assistant(SECRET), attempt=attempt))

    t = task("adopted")
    t.append_event("trace.xagent.user_message", {"text": SECRET}, turn_id="1")
    t.redact(t.append(user(SECRET), turn_id="1"))

    t = task("forked")
    secret = t.append([user("Hi"), assistant(SECRET)])
    t.retract(secret)
    t.fork("fork")
    t.redact(secret)
    task("fork").retract(1)


def odd_rows(task):
    for name, message in ODD_MESSAGES.items():
        task(name).append([user("Hi"), message])
        t = task(f"{name}, retracted")
        t.retract(t.append([user("Hi"), message]))
    for time in ("infinity", "-infinity", "57000-01-01"):
        task(time).append(user("When?"), created_at=time)
        task(time).append_event("trace.note", {}, created_at=time)
    for _ in range(8):
        task("doubled").append_event("task_described", '{"title": "a", "title": "b"}')

    t = task("abandoned")
    t.append(user("Hi"))
    t.append_event("delta", {"text": "Hel"})
    t.append([user("Hello?"), assistant("Yes")])

    t = task("thinking")
    t.thoughtful_turn("First")
    t.append(user("Second"), ANTHROPIC, turn_id="2")
    t.compact("One turn", "~1")
    t.append(assistant([thinking("Over the summary."), text("So.")]), ANTHROPIC)
    t.thoughtful_turn("Third")
    t.thoughtful_turn("An escape \x1b")
    t.thoughtful_turn("Last")

    t = task("wide")
    t.append([user("Hi"), *calls(ANTHROPIC, "a", "b", "c")], ANTHROPIC)
    answers = [result(ANTHROPIC, id, f"of {id}")["content"][0] for id in ("c", "nobody", "a")]
    t.append(user([text("First a word"), *answers]), ANTHROPIC)


@pytest.fixture(scope="module")
def upgraded(cluster):
    with old_database(cluster) as name, connect(cluster.dsn(name, OWNER)) as db:
        for write in (leaks, odd_rows):
            write(lambda task: Old(db, task))
        assert holders(db) == ["adopted", "digested", "fork", "summarised", "two attempts"]
        before = {n: Old(db, "thinking").context(ANTHROPIC, last_turns=n) for n in (None, 3)}
        migrate.upgrade(cluster.dsn(name, OWNER))
        with connect(cluster.dsn(name, OWNER)) as after:
            yield after, before


@pytest.fixture
def db(upgraded):
    return upgraded[0]


@pytest.fixture
def store(db):
    return turnlog.Store(db)


def holders(db):
    query = "SELECT DISTINCT task_id FROM turnlog.trace_events e WHERE strpos(e::text, %s) > 0"
    return sorted(task for (task,) in db.execute(query, [SECRET]))


def test_verify_is_clean(store):
    assert store.verify() == []


def test_a_redacted_text_is_in_no_row(db, store):
    assert holders(db) == []
    assert said(store.context("summarised"))[:2] == [("user", "Hi"), ("assistant", "Hello")]


def test_only_a_pruned_event_keeps_a_digest_or_what_is_left_of_a_cut_one(db):
    query = "SELECT DISTINCT task_id FROM turnlog.trace_events WHERE checksum <> '' ORDER BY 1"
    assert db.execute(query).fetchall() == [("digested",), ("pruned",)]


def test_what_was_saved_after_a_redaction_stays(store):
    assert said(store.context("summarised later"))[0][1].endswith("Greetings")
    assert store.load_snapshot("summarised later", "clean").events_behind == 0
    assert all(word in store.context_json("digested") for word in ("Noted", "Later"))


def test_a_fork_keeps_the_payload_of_what_it_hid_itself(store):
    assert store.events("fork")[0].data == user("Hi")


def test_thinking_over_a_summary_that_has_gone_is_not_sent(store):
    assert "signature" not in store.context_json("summarised", ANTHROPIC)


@pytest.mark.parametrize(("last_turns", "blocks"), [(None, 2), (3, 0)])
def test_thinking_is_sent_where_it_was_sent(upgraded, store, last_turns, blocks):
    context = store.context_json("thinking", ANTHROPIC, last_turns=last_turns)
    assert json.loads(context) == upgraded[1][last_turns]
    assert context.count("signature") == blocks


@pytest.mark.parametrize("name", ODD_MESSAGES)
def test_a_message_that_is_refused_today_can_be_read(store, name):
    assert store.events(name)[1].data == ODD_MESSAGES[name]
    for read in (store.messages, store.tool_calls, store.reasoning, store.usage, store.history):
        read(name)
    for format in FORMATS:
        assert said(store.context(name, format))[0] == ("user", "Hi")
        assert said(store.context(f"{name}, retracted", format)) == [("user", "Hi")]
    assert shown(store, f"{name}, retracted") == [("user", "Hi")]


def test_a_time_that_no_client_can_read_becomes_the_nearest_that_it_can(store):
    times = {task.task_id: task.updated_at for task in store.tasks()}
    assert times["infinity"] == times["57000-01-01"] == datetime(9999, 12, 31, tzinfo=UTC)
    assert [e.created_at for e in store.events("-infinity")] == [datetime(1, 1, 2, tzinfo=UTC)] * 2


def test_doubled_details_hold_each_key_once(db):
    query = "SELECT details::text FROM turnlog.tasks WHERE task_id = 'doubled'"
    assert db.execute(query).fetchone() == ('{"title":"b"}',)


def test_a_stream_that_lost_its_worker_is_interrupted(store):
    assert store.messages("abandoned")[1].status == "interrupted"


def test_each_result_of_a_message_keeps_its_call(store):
    for format in FORMATS:
        context = store.context("wide", format)
        assert_valid(format, context)
        assert {("result", "a", "of a"), ("result", "c", "of c")} < set(story(context))
    assert [call.state for call in store.tool_calls("wide")] == ["answered", "open", "answered"]
