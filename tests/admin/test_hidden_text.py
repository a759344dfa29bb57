"""Text that was redacted, or hidden before a fork, survives in no row and in no other form."""

import json
from collections import defaultdict

import pytest

import turnlog
from tests.support.checks import assert_both_views, chat, every_format, exchanges, lapse
from tests.support.every_event import contents, tables_holding
from tests.support.talk import FORMATS, assistant, calls, response, result, shown, system, user

SECRET = "card 4821"
CHAT = "openai_chat"

# Each stores the text in a task that has a question and an open call.
WRITES = {
    "question": lambda s, text: s.append("t", user(text)),
    "named turn": lambda s, text: s.append("t", user(text), turn_id="two"),
    "submitted": lambda s, text: s.submit("t", user(text), "two"),
    "reply": lambda s, text: s.append("t", assistant(text), event_id="key"),
    "batch": lambda s, text: s.append("t", [user("q"), assistant(text)], event_id="key"),
    "response": lambda s, text: s.append("t", response("anthropic", text), "anthropic"),
    "arguments": lambda s, text: s.append("t", calls(CHAT, "b", arguments=json.dumps({"q": text}))),
    "result": lambda s, text: s.append("t", result(CHAT, "a", text), event_id="key"),
    "instruction": lambda s, text: s.append("t", system(text), event_id="key"),
    "meta": lambda s, text: s.append("t", user("q"), meta={"note": text}, event_id="key"),
    "delta": lambda s, text: s.delta("t", text, event_id="key"),
    "failure": lambda s, text: s.fail("t", "one", reason=text),
    "summary": lambda s, text: s.compact("t", text, "one", event_id="key"),
    "title": lambda s, text: s.describe("t", title=text),
    "trace": lambda s, text: s.append_event("t", "trace.note", [text], event_id="key"),
}


def columns_after_redaction(db, write, text, pruned):
    """The values of every column of every table. Nothing is committed."""
    store, columns = turnlog.Store(db), defaultdict(list)
    with db.transaction(force_rollback=True):
        store.append("t", [user("Hi"), *calls(CHAT, "a")], turn_id="one")
        seq = write(store, text).seq
        store.snapshot("t", "saved")
        if pruned:
            store.prune("t", traces_older_than=0)
        store.redact("t", seq)
        for table, rows in contents(db).items():
            for row in rows:
                for column, value in json.loads(row).items():
                    columns[table, column].append(json.dumps(value))
    return {name: sorted(values) for name, values in columns.items()}


@pytest.mark.parametrize("place", WRITES)
def test_what_redact_leaves_does_not_depend_on_the_text(db, place):
    """Two runs with one text show which columns, such as times, differ anyway."""
    first, again, other = (
        columns_after_redaction(db, WRITES[place], text, pruned=False)
        for text in (SECRET, SECRET, "card 7305")
    )
    assert [name for name in first if first[name] == again[name] != other[name]] == []


def test_nothing_of_a_pruned_delta_outlasts_the_redaction_of_its_reply(db):
    def stream(store, text):
        store.delta("t", text, event_id="piece")
        return store.append("t", assistant(text))

    first, again, other = (
        columns_after_redaction(db, stream, text, pruned=True)
        for text in (SECRET, SECRET, "card 7305")
    )
    assert [name for name in first if first[name] == again[name] != other[name]] == []


@every_format
@pytest.mark.parametrize("restart", ["new attempt", "offset 0"])
def test_redacting_a_reply_reaches_a_snapshot_of_its_abandoned_start(db, admin, format, restart):
    admin.submit("t", user("q"), format=format)
    claim = admin.claim("w")
    admin.delta("t", SECRET, attempt=claim.attempt)
    admin.snapshot("t", "mid-stream", format)
    if restart == "new attempt":
        lapse(admin, claim)
        claim = admin.claim("w")
    admin.delta("t", "It is ", offset=0, attempt=claim.attempt)
    reply = admin.append("t", assistant(f"It is {SECRET}"), format, attempt=claim.attempt)
    admin.redact("t", reply.seq)
    assert tables_holding(db, SECRET) == []


@pytest.mark.parametrize("names_its_seq", [False, True])
@pytest.mark.parametrize(
    "secret",
    [
        [user(SECRET)],
        [user("q2"), assistant(SECRET)],
        [user("q2"), *calls(CHAT, "a"), result(CHAT, "a", SECRET)],
    ],
    ids=["question", "reply", "result"],
)
def test_a_summary_saved_after_a_text_goes_with_it_whatever_turns_it_covers(
    db, admin, secret, names_its_seq
):
    chat(admin, 1)
    seq = admin.append("t", secret).seq
    admin.compact("t", f"They gave {SECRET}", "1", through_seq=seq if names_its_seq else None)
    admin.snapshot("t", "window", last_turns=1)
    admin.redact("t", seq)
    assert tables_holding(db, SECRET) == []
    for format in FORMATS:
        assert SECRET not in admin.context_json("t", format)
        assert "a1" in admin.context_json("t", format)


def test_a_summary_saved_while_a_reply_streamed_goes_with_the_reply(db, admin):
    chat(admin, 1)
    admin.append("t", user("q2"))
    admin.delta("t", SECRET)
    admin.compact("t", f"They were told {SECRET}", "1")
    admin.redact("t", admin.append("t", assistant(SECRET)).seq)
    assert tables_holding(db, SECRET) == []


def test_a_summary_saved_before_a_text_appeared_stays(admin):
    chat(admin, 1)
    admin.compact("t", "Harmless.", "1")
    admin.redact("t", admin.append("t", user(SECRET)).seq)
    assert "Harmless." in admin.context_json("t")


HIDDEN = {
    "question": lambda format: [user(SECRET)],
    "reply": lambda format: [assistant(SECRET)],
    "response": lambda format: [response(format, SECRET)],
    "instruction": lambda format: [system(SECRET)],
    "arguments": lambda format: calls(format, "a", arguments=json.dumps({"q": SECRET})),
    "result": lambda format: [*calls(format, "a"), result(format, "a", SECRET)],
}


@every_format
@pytest.mark.parametrize("place", HIDDEN)
def test_a_fork_copies_no_retracted_message(db, admin, format, place):
    chat(admin, 1, format=format)
    seq = admin.append("t", HIDDEN[place](format), format).seq
    chat(admin, 2, format=format)
    admin.retract("t", seq)
    admin.fork("t", "copy")
    assert shown(admin, "copy") == shown(admin, "t")
    assert admin.context_json("copy") == admin.context_json("t")
    admin.redact("t", seq)
    assert tables_holding(db, SECRET) == []


def retracted_stream(store):
    store.retract("t", store.delta("t", SECRET).seq)


def retracted_finished_stream(store):
    store.delta("t", SECRET)
    store.retract("t", store.append("t", assistant(SECRET)).seq)


def restarted_stream(store):
    store.delta("t", SECRET)
    store.delta("t", "Better", offset=0)
    store.retract("t", store.append("t", assistant("Better")).seq)


def voided_summary(store):
    seq = store.append("t", assistant(SECRET)).seq
    store.compact("t", f"They were told {SECRET}", "1")
    store.retract("t", seq)


def rewound_turn(store):
    store.append("t", [user(SECRET), assistant(SECRET)], turn_id="2")
    store.compact("t", f"They gave {SECRET}", "2")
    store.rewind("t", "2")


def result_of_a_retracted_call(store):
    seq = store.append("t", calls(CHAT, "a")).seq
    store.append("t", result(CHAT, "a", SECRET))
    store.retract("t", seq)


@pytest.mark.parametrize(
    "hide",
    [
        retracted_stream,
        retracted_finished_stream,
        restarted_stream,
        voided_summary,
        rewound_turn,
        result_of_a_retracted_call,
    ],
)
def test_a_fork_copies_nothing_else_that_is_hidden(db, store, hide):
    chat(store, 1)
    hide(store)
    store.fork("t", "copy")
    assert tables_holding(db, SECRET, "t") != []
    assert tables_holding(db, SECRET, "copy") == []
    assert_both_views(store, exchanges(1), "copy")
