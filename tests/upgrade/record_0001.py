"""Writes 0001/: a database at revision 0001, and what its reads gave.

It runs the code of commit 669a3ff, and no later code:

    mkdir released && git archive 669a3ff | tar -x -C released
    PYTHONPATH=released/pyshim python tests/upgrade/record_0001.py
"""

import json
from pathlib import Path

import psycopg
from psycopg import sql

from turnlog import Store, migrate
from turnlog.local import LocalServer

CHAT, RESPONSES, ANTHROPIC = FORMATS = ("openai_chat", "openai_responses", "anthropic")
TABLES = """SELECT tablename FROM pg_tables
            WHERE schemaname = 'turnlog' AND tablename <> 'alembic_version'"""
VIEWS = ("messages", "tasks", "tool_calls", "reasoning", "usage", "queue")
WINDOWS = ("last_turns => 2", "last_turns => 5, step => 4", "max_bytes => 900")
WINDOWED = ("long", "summary", "calls-anthropic", "cache")
RECEIPT = ("task_id", "turn_id", "first_seq", "seq")
DECADES = 30 * 365 * 86400
MARK = {"cache_control": {"type": "ephemeral"}}
PIXEL = "iVBORw0KGgo="


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "c2lnbmVk"}


def tool_use(id):
    return {"type": "tool_use", "id": id, "name": "look_up", "input": {"q": 1}}


def calls(format, *ids):
    function = {"name": "look_up", "arguments": '{"q":1}'}
    if format == CHAT:
        made = [{"id": id, "type": "function", "function": function} for id in ids]
        return [{"role": "assistant", "content": "Looking.", "tool_calls": made}]
    if format == ANTHROPIC:
        return [assistant([text("Looking."), *map(tool_use, ids)])]
    return [{"type": "function_call", "call_id": id, **function} for id in ids]


def result(format, id, output, **more):
    if format == CHAT:
        return {"role": "tool", "tool_call_id": id, "content": output}
    if format == ANTHROPIC:
        return user([{"type": "tool_result", "tool_use_id": id, "content": output, **more}])
    return {"type": "function_call_output", "call_id": id, "output": output}


class Recorder:
    """A store for one task, which notes what a client might still hold at the upgrade."""

    def __init__(self, db, notes, task, tenant=""):
        self.db, self.notes, self.task, self.tenant = db, notes, task, tenant
        self.store = Store(db, tenant)

    def __getattr__(self, method):
        return lambda *args, **options: getattr(self.store, method)(self.task, *args, **options)

    def note(self, kind, **facts):
        self.notes.append({"kind": kind, "tenant": self.tenant, "task": self.task, **facts})

    def keyed(self, method, *args, **options):
        receipt = getattr(self, method)(*args, **options)
        facts = {"method": method, "args": args, "options": options}
        self.note("retry", **facts, receipt={name: getattr(receipt, name) for name in RECEIPT})
        return receipt

    def chat(self, *numbers):
        for n in numbers:
            self.append([user(f"q{n}"), assistant(f"a{n}")], turn_id=str(n))

    def claim(self, **options):
        return self.store.claim("worker", DECADES, task_id=self.task, **options).attempt

    def take(self, turn, **options):
        self.keyed("submit", user(f"Do {turn}"), turn)
        return self.claim(**options)

    def give_up(self, attempt):
        self.append_event("delivery_expired", attempt=attempt)

    def hold(self, format=CHAT):
        context = self.context(format)
        self.note("held", format=format, cursor=context.cursor, context=dict(context))
        drawn = {message.position: message.content for message in self.messages()}
        self.note("drawn", cursor=self.changes().cursor, drawn=list(drawn.items()))


def tool_calls(t, format):
    t.append({"role": "system", "content": "Be brief."}, format)
    t.append([user("Parallel"), *calls(format, "a", "b", "c")], format)
    t.append([result(format, id, f"of {id}") for id in "cab"] + [assistant("Three.")], format)
    t.append([user("Late"), *calls(format, "late")], format)
    t.hold(format)
    t.append([user("Meanwhile"), assistant("Yes?")], format)
    t.append(result(format, "late", "at last", is_error=True), format)
    t.append([user("Reused"), *calls(format, "a"), result(format, "a", "again")], format)
    t.append([user("Orphan"), result(format, "nobody", "lost"), assistant("Hm.")], format)
    t.append([user("Interim"), *calls(format, "slow"), assistant("Still waiting.")], format)
    t.append([result(format, "slow", "10%"), result(format, "slow", "100%")], format)
    t.append([user("Aliased"), *calls(format, "odd id/" + "x" * 70)], format)
    other = CHAT if format == ANTHROPIC else ANTHROPIC
    alias = "call_tl" + t.context_json(other).rsplit('"call_tl', 1)[1].split('"')[0]
    t.append([result(other, alias, "by alias"), assistant("Done.")], other)
    t.append([user("Open"), *calls(format, "done", "open"), result(format, "done", "ok")], format)
    t.hold(format)


def whole_responses(task):
    t = task("sdk-chat")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    t.append(user([text("What is this?"), image]))
    usage = {"prompt_tokens": 9, "completion_tokens": 4}
    for message in (calls(CHAT, "call_1")[0], assistant("A pixel.")):
        choice = {"index": 0, "message": {**message, "refusal": None, "annotations": []}}
        t.append({"object": "chat.completion", "model": "m", "choices": [choice], "usage": usage})
        if "tool_calls" in message:
            t.append(result(CHAT, "call_1", "one pixel"))
    t.append('{ "content" : "Spaced \\u00e9 \\ud83d\\ude42 \\u0000",\n\t"role" : "user" }')
    t.append(assistant("Paid"), meta={"model": "m", "usage": usage, "interactions": [{"b": 1}]})
    t.append(user("For the model"), meta={"audience": "model"})
    t.append([assistant(" "), {"role": "system", "content": "A later instruction."}])

    t = task("sdk-responses")
    usage = {"input_tokens": 7, "output_tokens": 3}
    summary = [{"type": "summary_text", "text": "Pondering."}]
    words = [{"type": "output_text", "text": "Found.", "annotations": [], "logprobs": None}]
    reasoning = {"type": "reasoning", "summary": summary, "encrypted_content": "ZW5j"}
    reply = {"type": "message", "id": "msg_1", "status": "completed", **assistant(words)}
    response = {"object": "response", "model": "m", "usage": usage}
    call = {**calls(RESPONSES, "call_1")[0], "id": "fc_1", "status": None}
    t.append(user("Find it"), RESPONSES)
    t.append({**response, "output": [{**reasoning, "id": "rs_1"}, call]}, RESPONSES)
    t.append(result(RESPONSES, "call_1", "here"), RESPONSES)
    t.append({**response, "output": [{**reasoning, "id": "rs_2"}, reply]}, RESPONSES)
    t.append([user("The same item id"), reply], RESPONSES)
    t.append([user("Reasoning alone"), {**reasoning, "id": "rs_3"}], RESPONSES)

    t = task("sdk-anthropic")
    message = {"type": "message", "id": "msg_1", "model": "m", "usage": usage}
    t.append(user("Think"), ANTHROPIC, meta={"attachments": [{"name": "a.pdf"}]})
    t.append({**message, **assistant([thinking("First."), tool_use("toolu_1")])}, ANTHROPIC)
    t.append(result(ANTHROPIC, "toolu_1", [text("seen")]), ANTHROPIC)
    hidden = {"type": "redacted_thinking", "data": "b3BhcXVl"}
    t.append({**message, **assistant([hidden, text("So.", citations=None)])}, ANTHROPIC)
    t.append([user("More"), assistant([thinking("Second."), text("Thus.")])], ANTHROPIC)

    t = task("thinking-after-edit")
    for n in range(3):
        t.append([user(f"q{n}"), assistant([thinking(f"t{n}"), text(f"a{n}")])], ANTHROPIC)
    t.retract(4)

    t = task("cache")
    t.append({"role": "system", "content": [text("Cached.", **MARK)]}, ANTHROPIC)
    for n in range(6):
        t.append([user([text(f"q{n}", **MARK)]), assistant(f"a{n}")], ANTHROPIC)


def streams(t):
    t.append(user("Completed"))
    t.delta("Weighing", kind="reasoning")
    t.delta("Hel", offset=0)
    t.hold()
    t.keyed("delta", "lo", offset=3, event_id="piece")
    t.append(assistant("Hello"))
    t.complete()
    for ending in ("fail", "cancel"):
        t.append(user(f"Interrupted by {ending}"), turn_id=ending)
        t.delta("Musing", kind="reasoning")
        t.delta("Half a")
        t.keyed(ending, ending, **({"step": "model", "reason": "down"} if ending == "fail" else {}))
    t.append(user("Retracted"))
    t.retract(t.delta("Oops").seq)
    t.append(assistant("Oops, and more"))
    lost = t.take("discarded")
    t.delta("Lost", attempt=lost)
    t.give_up(lost)
    attempt = t.claim()
    t.append(assistant("Second try"), attempt=attempt)
    t.complete("discarded", attempt)
    t.append(user("Still streaming"))
    t.delta("False start")
    t.delta("So far ", offset=0)
    t.append_event("delta", '{"text": "\\ud83d"}')
    t.append_event("delta", '{"text": "\\ude42"}')
    t.hold()


def gate(t):
    t.db.execute("INSERT INTO turnlog.allowed_types VALUES ('answer')")
    t.db.execute("INSERT INTO turnlog.placeholders VALUES ('debug', 'Details are hidden.')")
    for kind in ("answer", "debug", "internal", "later"):
        t.append(user(f"Say {kind}"))
        t.append(assistant(f"Of type {kind}"), meta={"message_type": kind, "attachments": [1]})
    t.db.execute("INSERT INTO turnlog.allowed_types VALUES ('later')")
    t.hold()


def delivery(task):
    t = task("ended")
    attempt = t.take("completed")
    t.renew("completed", attempt)
    t.append(assistant("Done"), attempt=attempt)
    t.keyed("complete", "completed", attempt)
    t.fail("failed", t.take("failed"), step="tool", reason="broke", detail={"stack": "trace"})
    t.take("cancelled")
    t.cancel("cancelled")
    t.give_up(t.take("exhausted", max_attempts=1))

    t = task("parked")
    t.suspend("waiting", t.take("waiting"))
    attempt = t.take("unknown")
    t.append(calls(CHAT, "pay"), attempt=attempt)
    t.dispatch("unknown", attempt)
    t.give_up(attempt)

    t = task("requeued")
    t.suspend("again", t.take("again"))
    t.requeue("again")
    task("pending").keyed("submit", user("Anyone?"), "first", event_id="key")
    t = task("lapsed")
    t.renew("lapsed", t.take("lapsed"), 0.001)

    for state in ("claimed", "dispatched"):
        t = task(state, "acme")
        t.chat(1)
        stale = t.take("live")
        t.give_up(stale)
        attempt = t.claim()
        t.append(calls(CHAT, "running"), attempt=attempt)
        if state == "dispatched":
            t.dispatch("live", attempt)
        t.submit(user("Next"), "next")
        t.note("claim", turn="live", attempt=attempt, stale=stale, call="running")


def retries(t):
    t.describe(owner="ann", title="First", colour="red")
    t.keyed("append", user("Once"), event_id="single")
    t.keyed("append", [*calls(CHAT, "x"), result(CHAT, "x", "y"), assistant("z")], event_id="batch")
    t.keyed("append", [user("By turn"), assistant("Yes")], turn_id="named")
    t.keyed("append", [user("1"), assistant("2"), user("3")], event_id="turns", meta={"mine": 1})
    t.keyed("append_event", "trace.note", [1, "two"], event_id="trace")
    t.describe(title="Second")


def summaries(task):
    t = task("summary")
    t.append({"role": "system", "content": "Be brief."})
    t.chat(1, 2, 3)
    t.snapshot("whole")
    t.hold()
    t.keyed("compact", "One and two", "2", event_id="summary")
    t.snapshot("short", ANTHROPIC, 1)
    t.chat(4)

    t = task("summary-voided")
    t.chat(1, 2, 3, 4)
    t.compact("One", "1")
    t.compact("One to three", "3")
    t.retract(4)

    t = task("summary-exposed")
    t.chat(1)
    t.append([user("q2"), *calls(CHAT, "late")], turn_id="2")
    t.chat(3, 4)
    seen = t.context().seq
    t.append(result(CHAT, "late", "unseen"))
    t.compact("One to three", "3", through_seq=seen)


def edits(task):
    t = task("edited")
    t.chat(1, 2)
    t.keyed("append", [user("q3"), *calls(CHAT, "gone")], turn_id="3")
    t.submit(user("Never answered"), "4")
    t.hold()
    t.rewind("3")
    t.append(user("q5"), turn_id="5")
    t.delta("Stre")
    t.append(assistant("Streamed"))
    t.fork("fork-whole")
    t.retract(4)
    t.fork("fork-retracted", "2")
    task("fork-whole").chat(6)
    task("streams").fork("fork-streams")
    task("calls-openai_chat").fork("fork-calls", "~4")

    t = task("redacted")
    secret = t.keyed("append", user("My card is 4111"), event_id="card")
    t.delta("I see ")
    reply = t.append(assistant("I see 4111"), meta={"model": "m", "usage": {"input_tokens": 1}})
    t.append([user("Check"), *calls(CHAT, "c")], turn_id="check")
    output = t.append(result(CHAT, "c", "4111 is valid"))
    t.snapshot("tainted")
    t.compact("About 4111", "check")
    t.chat(3)
    for receipt in (secret, reply, output):
        t.redact(receipt.seq)

    t = task("pruned")
    t.append(user("Stream"))
    t.delta("Wh")
    t.keyed("delta", "ole", event_id="piece")
    t.append(assistant("Whole"))
    t.append_event("trace.old", {"n": 1})
    t.keyed("append_event", "trace.old", {"n": 2}, event_id="trace")
    t.chat(2)
    t.prune(traces_older_than=0)

    t = task("erased")
    t.chat(1)
    t.erase()


def write(db, notes):
    def task(name, tenant=""):
        return Recorder(db, notes, name, tenant)

    for format in FORMATS:
        tool_calls(task(f"calls-{format}"), format)
    whole_responses(task)
    streams(task("streams"))
    gate(task("gate"))
    delivery(task)
    retries(task("retries", "acme"))
    summaries(task)
    edits(task)
    task("only-traces").append_event("trace.note", {"n": 1})
    t = task("long")
    t.chat(*range(1, 39))
    t.hold()
    t.chat(39, 40)


def reads(db):
    """Each (kind, tenant, query) whose rows are recorded."""
    yield "status", "", "SELECT pending, leased, waiting, outcome_unknown FROM turnlog.status"
    for tenant in ("", "acme"):
        for view in VIEWS:
            yield view, tenant, f"SELECT * FROM turnlog.{view}"
    tasks = db.execute("SELECT task_id, tenant FROM turnlog.task_heads WHERE NOT erased ORDER BY 1")
    for task, tenant in tasks.fetchall():
        yield "history", tenant, f"SELECT seq, data FROM turnlog.history('{task}')"
        columns = "next_seq, removed, position, content, status"
        yield "changes", tenant, f"SELECT {columns} FROM turnlog.changes('{task}')"
        for format in FORMATS:
            yield "context", tenant, f"SELECT turnlog.context('{task}', '{format}')::text"
            for window in WINDOWS if task in WINDOWED else ():
                query = f"SELECT turnlog.context('{task}', '{format}', {window})::text"
                yield "window", tenant, query
    for name in ("'whole'", "'short'", "NULL"):
        yield "snapshot", "", f"SELECT * FROM turnlog.load_snapshot('summary', {name})"


def record(revision, write, reads):
    assert migrate.head() == revision, f"this is not the release that has revision {revision}"
    folder = Path(__file__).with_name(revision)
    folder.mkdir(exist_ok=True)
    notes = []
    with LocalServer.temporary() as server:
        migrate.upgrade(server.dsn())
        with psycopg.connect(server.dsn(), autocommit=True, options="-c TimeZone=UTC") as db:
            write(db, notes)
            assert Store(db).verify() == []
            for kind, tenant, query in list(reads(db)):
                db.execute("SELECT set_config('turnlog.tenant', %s, false)", [tenant])
                rows = [row for (row,) in db.execute(f"SELECT to_json(r) FROM ({query}) r")]
                notes.append({"kind": kind, "tenant": tenant, "query": query, "rows": rows})
            for (table,) in db.execute(TABLES).fetchall():
                dump = sql.SQL("COPY (TABLE turnlog.{} ORDER BY 1, 2) TO STDOUT (HEADER)")
                with db.cursor().copy(dump.format(sql.Identifier(table))) as copy:
                    (folder / f"{table}.tsv").write_bytes(b"".join(copy))
    lines = (json.dumps(note, separators=(",", ":")) + "\n" for note in notes)
    (folder / "recorded.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    record("0001", write, reads)
