"""A conversation with every kind of event, whose texts each say where they were put."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

from psycopg import sql

from tests.support.talk import assistant, calls, result, system, user

SHOWN = {"title", "question", "attachment", "answer", "partial", "working", "queued"}
WITHHELD = {
    *("instructions", "meta", "musing", "thinking", "arguments", "result", "gated", "retracted"),
    *("rewound", "abandoned", "step", "reason", "detail", "summary", "trace"),
    *("postponed", "reminder"),
}
PLACES = SHOWN | WITHHELD
FAR_OFF = datetime(2200, 1, 1, tzinfo=UTC)


@dataclass
class Filled:
    """The seq of the event that holds each place's text, and turn "working"'s claim and call."""

    seqs: dict
    attempt: int
    call: str


def places_in(text, mark):
    return {place for place in PLACES if f"{mark}-{place}" in text}


def fill(store, task, mark):
    """Each text is `mark`, a hyphen and one of PLACES."""
    say = {place: f"{mark}-{place}" for place in PLACES}
    receipts = {
        "instructions": store.append(task, system(say["instructions"])),
        "title": store.describe(task, owner="owner", title=say["title"]),
        **_answered_turn(store, task, say),
        **_failed_turn(store, task, say),
        **_hidden_messages(store, task, say),
        "trace": store.append_event(task, "trace.note", {"note": say["trace"]}),
        "reminder": store.wake(task, say["reminder"], FAR_OFF, "scheduled"),
    }
    store.snapshot(task, "whole")
    receipts["summary"] = store.compact(task, say["summary"], "failed")
    store.snapshot(task, "summarised")
    receipts["working"] = store.submit(task, user(say["working"]), "working")
    claim = store.claim("worker", 3600, task_id=task)
    receipts["queued"] = store.submit(task, user(say["queued"]), "queued")
    store.append(task, calls("openai_chat", "open"), attempt=claim.attempt)
    seqs = {place: receipt.seq for place, receipt in receipts.items()}
    return Filled(seqs, claim.attempt, store.open_calls(task)[0].call)


def _answered_turn(store, task, say):
    meta = {"private": say["meta"], "attachments": [{"name": say["attachment"]}]}
    receipts = {"question": store.submit(task, user(say["question"]), "answered", meta=meta)}
    lost = store.claim("worker", 3600, task_id=task).attempt
    store.delta(task, say["abandoned"], attempt=lost)
    store.append_event(task, "delivery_expired", attempt=lost)
    refused = store.claim("worker", 3600, task_id=task).attempt
    receipts["postponed"] = store.postpone(task, "answered", refused, 0, reason=say["postponed"])

    attempt = store.claim("worker", 3600, task_id=task).attempt
    store.delta(task, say["thinking"], kind="reasoning", attempt=attempt)
    (call,) = calls("anthropic", "toolu_1", arguments=json.dumps({"q": say["arguments"]}))
    call["content"].insert(0, {"type": "thinking", "thinking": say["thinking"], "signature": "c2"})
    receipts["thinking"] = store.append(task, call, "anthropic", attempt=attempt)
    store.dispatch(task, "answered", attempt)
    store.hand_off(task, store.open_calls(task)[0].call, attempt, 3600)
    receipts["result"] = store.append(
        task, result("anthropic", "toolu_1", say["result"]), "anthropic"
    )
    store.delta(task, say["answer"], attempt=attempt)
    store.delta(task, ".", attempt=attempt)
    paid = {"model": "m", "usage": {"input_tokens": 7, "output_tokens": 3}}
    receipts["answer"] = store.append(
        task, assistant(say["answer"] + "."), attempt=attempt, meta=paid
    )
    store.complete(task, "answered", attempt)
    return receipts


def _failed_turn(store, task, say):
    store.append(task, user("Go on"), turn_id="failed")
    store.cancel(task, "failed")
    store.retry(task)
    failure = {"step": say["step"], "reason": say["reason"], "detail": {"stack": say["detail"]}}
    return {
        "musing": store.delta(task, say["musing"], kind="reasoning"),
        "partial": store.delta(task, say["partial"]),
        "detail": store.fail(task, **failure),
    }


def _hidden_messages(store, task, say):
    store.append(task, user("And then?"), turn_id="hidden")
    receipts = {
        "gated": store.append(task, assistant(say["gated"]), meta={"message_type": "internal"}),
        "retracted": store.append(task, assistant(say["retracted"])),
        "rewound": store.append(task, user(say["rewound"]), turn_id="rewound"),
    }
    store.retract(task, receipts["retracted"].seq)
    store.rewind(task, "rewound")
    return receipts


def relations(db, kinds="rvmp"):
    """The names of the schema's tables (r) and views (v), from the catalog."""
    query = """SELECT relname FROM pg_class
               WHERE relnamespace = 'turnlog'::regnamespace AND strpos(%s, relkind::text) > 0"""
    return sorted(name for (name,) in db.execute(query, [kinds]))


def rows_of(connection, relation):
    query = sql.SQL("SELECT to_json(r)::text FROM turnlog.{} r").format(sql.Identifier(relation))
    return sorted(row for (row,) in connection.execute(query))


def contents(db):
    """Every row of every table."""
    return {table: rows_of(db, table) for table in relations(db, "rp")}


def tables_holding(db, text, task=None):
    """The tables with `text` in some row, plainly or as bytes. With `task`, in a row of that."""
    forms = text, text.encode().hex()
    return [
        table
        for table, rows in contents(db).items()
        if any(
            any(form in row for form in forms)
            and (task is None or f'"task_id":{json.dumps(task)}' in row)
            for row in rows
        )
    ]
