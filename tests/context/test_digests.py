"""A provider's own summary goes when something that it was made from is taken back."""

import json

import pytest

import turnlog
from tests.context.test_thinking import reply, signed
from tests.support.checks import chat, valid_context
from tests.support.every_event import tables_holding
from tests.support.talk import (
    assistant,
    calls,
    items,
    response,
    result,
    said,
    shown,
    story,
    system,
    user,
)

ANTHROPIC, RESPONSES = "anthropic", "openai_responses"
GIST = "They gave 4821"
NOTED = {"type": "text", "text": "Noted"}
BLOCK = {"type": "compaction", "content": GIST}
RESTART = BLOCK | {"signature": "s"}
ITEM = {"type": "compaction", "id": "cmp_1", "encrypted_content": GIST}
FOR_THE_MODEL = {"audience": "model"}
WHOLE = response(RESPONSES, "Noted")

# The format, the message, and whether it says anything else.
DIGESTS = {
    "block": (ANTHROPIC, assistant([BLOCK, NOTED]), True),
    "signed block": (ANTHROPIC, assistant([RESTART, NOTED]), True),
    "signed block alone": (ANTHROPIC, assistant([RESTART]), False),
    "block in a response": (ANTHROPIC, response(ANTHROPIC, "") | {"content": [BLOCK, NOTED]}, True),
    "item": (RESPONSES, ITEM, False),
    "item in a response": (RESPONSES, WHOLE | {"output": [ITEM, *WHOLE["output"]]}, True),
    "CompactedResponse": (
        RESPONSES,
        WHOLE | {"object": "response.compaction", "output": [user("Pin 4821"), ITEM]},
        False,
    ),
}
every_digest = pytest.mark.parametrize(
    ("format", "message", "speaks"), DIGESTS.values(), ids=DIGESTS
)
either_way = pytest.mark.parametrize("hide", ["retract", "redact"])


def before_the_digest(store, format):
    """The seq of a secret, and the context that holds it."""
    chat(store, 1, format=format)
    secret = store.append("t", user("Pin 4821"), format).seq
    return secret, store.context("t", format)


def without_the_secret(speaks):
    noted = [("assistant", "Noted")] if speaks else []
    return [("user", "q1"), ("assistant", "a1"), *noted, ("user", "next")]


@every_digest
@either_way
def test_a_digest_goes_with_a_message_before_it(store, admin, format, message, speaks, hide):
    secret, _ = before_the_digest(store, format)
    store.append("t", [message, user("next")], format)
    held = store.context("t", format)
    assert GIST in str(held)
    getattr(admin, hide)("t", secret)
    context = valid_context(store, format)
    assert "4821" not in str(context) and store.context("t", format, held=held) == context
    assert said(context) == shown(store, "t") == without_the_secret(speaks)
    assert admin.verify() == []


@every_digest
def test_a_redaction_cuts_it_from_the_log(store, admin, db, format, message, speaks):
    secret, _ = before_the_digest(store, format)
    receipt = store.append("t", message, format, event_id="key")
    paid = store.usage("t")
    admin.redact("t", secret)
    assert store.append("t", message, format, event_id="key") == receipt
    assert tables_holding(db, "gave 4821") == tables_holding(db, "Pin 4821") == []
    assert store.usage("t") == paid


@pytest.mark.parametrize("odd", [r"\u0000 \udca8 \u00e9", r"\/usr \// \\u0000 \\/u \\\/"])
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (ANTHROPIC, '{"role": "assistant", "content": [%s]}'),
        ("langchain", '{"type": "ai", "content": [%s]}'),
        ("langchain", '{"type": "ai", "data": {"content": [%s]}}'),
        ("langchain", '{"lc": 1, "kwargs": {"type": "ai", "content": [%s]}}'),
    ],
)
def test_the_rest_of_its_message_keeps_its_text(store, admin, db, format, shape, odd):
    secret, _ = before_the_digest(store, ANTHROPIC)
    rest = f'{{"type": "text",  "text": "{odd}"}}'
    db.execute(
        "SELECT turnlog.append('t', %s, %s)", [shape % f"{json.dumps(BLOCK)}, {rest}", format]
    )
    admin.redact("t", secret)
    query = "SELECT data::text FROM turnlog.trace_events WHERE seq = %s"
    assert db.execute(query, [secret + 1]).fetchone() == (shape % rest,)


@every_digest
@either_way
@pytest.mark.parametrize("tells", [False, True], ids=["unsaid", "seen"])
def test_so_does_one_that_was_on_its_way(store, admin, db, format, message, speaks, hide, tells):
    secret, seen = before_the_digest(store, format)
    getattr(admin, hide)("t", secret)
    store.append("t", message, format, **({"seen": seen} if tells else {}))
    store.append("t", user("next"), format)
    context = valid_context(store, format)
    assert "4821" not in str(context) and said(context) == without_the_secret(speaks)
    assert bool(tables_holding(db, GIST)) == (hide == "retract") and admin.verify() == []


@every_digest
@either_way
def test_also_if_it_is_for_the_model_alone(store, admin, format, message, speaks, hide):
    secret, seen = before_the_digest(store, format)
    getattr(admin, hide)("t", secret)
    store.append("t", message, format, seen=seen, meta=FOR_THE_MODEL)
    assert "4821" not in str(valid_context(store, format))


@pytest.mark.parametrize("source", ["compact", "configure"])
def test_also_if_what_is_redacted_is_no_message(store, admin, db, source):
    chat(store, 1, 2)
    seq = getattr(store, source)("t", "Pin 4821", "1" if source == "compact" else None).seq
    seen = store.context("t", ANTHROPIC)
    admin.redact("t", seq)
    store.append("t", assistant([BLOCK, NOTED]), ANTHROPIC, seen=seen)
    assert tables_holding(db, GIST) == [] and shown(store, "t")[-1] == ("assistant", "Noted")


@pytest.mark.parametrize("tells", [False, True], ids=["unsaid", "seen"])
def test_it_goes_with_a_message_of_a_later_turn_that_it_saw(store, tells):
    store.append("t", [user("q"), user("Pin 4821")], ANTHROPIC)
    seen = store.context("t", ANTHROPIC) if tells else None
    store.append("t", assistant([BLOCK, NOTED]), ANTHROPIC, turn_id="~1", seen=seen)
    store.retract("t", 2)
    assert "4821" not in str(valid_context(store, ANTHROPIC))


def test_it_stays_when_a_later_reply_of_its_streamed_turn_is_redacted(store, admin):
    store.append("t", user("q"))
    store.delta("t", "No")
    calling = assistant([BLOCK, NOTED, *calls(ANTHROPIC, "a")[0]["content"]])
    store.append("t", [calling, result(ANTHROPIC, "a", "r")], ANTHROPIC)
    admin.redact("t", store.append("t", assistant("Later")).seq)
    assert GIST in str(valid_context(store, ANTHROPIC))


def test_a_restart_that_a_summary_leaves_gives_way_to_a_digest_that_it_covers(store):
    later = assistant([BLOCK, NOTED])
    store.append("t", [assistant([RESTART]), user("q"), later], ANTHROPIC)
    store.compact("t", "All so far", "~1")
    assert items(valid_context(store, ANTHROPIC)) == [later]


def test_a_retry_cannot_add_one(store):
    store.append("t", [user("q"), assistant([NOTED])], ANTHROPIC, event_id="key")
    with pytest.raises(turnlog.KeyConflict):
        store.append("t", [user("q"), assistant([BLOCK, NOTED])], ANTHROPIC, event_id="key")


def test_a_fork_has_no_thinking_over_one_that_another_version_took_with_it(store, admin):
    store.append("t", user("Pin 4821"))
    store.regenerate("t", "~1", user("q"))
    store.append("t", assistant([BLOCK, *reply("over it")["content"]]), ANTHROPIC)
    admin.redact("t", 1)
    store.fork("t", "fork")
    assert signed(store) == [] and store.context("fork") == store.context("t")
    assert admin.verify() == []


@pytest.mark.parametrize("early", [user("Background"), assistant([RESTART])], ids=str)
def test_of_turn_0_only_instructions_come_before_a_restart(store, early):
    store.append("t", [system("s"), early], ANTHROPIC, meta=FOR_THE_MODEL)
    latest = assistant([BLOCK | {"content": "Later", "signature": "t"}, NOTED])
    store.append("t", [user("q"), latest, user("next")], ANTHROPIC)
    assert valid_context(store, ANTHROPIC) == {"system": "s", "messages": [latest, user("next")]}


@every_digest
@either_way
def test_one_made_afterwards_stays(store, admin, format, message, speaks, hide):
    secret, _ = before_the_digest(store, format)
    getattr(admin, hide)("t", secret)
    store.append("t", message, format, seen=store.context("t", format))
    store.append("t", user("next"), format)
    assert GIST in str(valid_context(store, format))


@every_digest
@either_way
def test_one_made_earlier_stays(store, admin, format, message, speaks, hide):
    before_the_digest(store, format)
    seq = store.append("t", [message, user("next")], format).seq
    getattr(admin, hide)("t", seq)
    assert GIST in str(valid_context(store, format))


@every_digest
def test_a_fork_and_an_export_leave_it_out(store, admin, db, format, message, speaks):
    secret, _ = before_the_digest(store, format)
    store.append("t", [message, user("next")], format)
    store.retract("t", secret)
    store.fork("t", "fork")
    assert tables_holding(db, GIST, "fork") == []
    assert store.context_json("fork", format) == store.context_json("t", format)
    exported = db.execute("SELECT data FROM turnlog.export('t')").fetchall()
    assert "4821" not in str(exported)
    store.append("copy", [data for (data,) in exported], format)
    assert shown(store, "copy") == without_the_secret(speaks)
    assert admin.verify() == []


def test_the_past_has_it_until_the_retraction(store):
    secret, _ = before_the_digest(store, ANTHROPIC)
    seq = store.append("t", [assistant([RESTART]), user("next")], ANTHROPIC).seq
    then = store.context("t")
    store.retract("t", secret)
    assert store.context("t", at_seq=seq) == then


@either_way
def test_the_restart_before_it_stands_in(store, admin, hide):
    earlier = assistant([RESTART | {"content": "Greetings"}])
    store.append("t", [user("Hi"), earlier], ANTHROPIC)
    secret = store.append("t", user("Pin 4821")).seq
    store.append("t", [user("And?"), assistant([RESTART]), user("next")], ANTHROPIC)
    getattr(admin, hide)("t", secret)
    assert items(valid_context(store, ANTHROPIC)) == [earlier, user("And?"), user("next")]


@either_way
def test_the_calls_of_its_message_stay(store, admin, hide):
    secret, _ = before_the_digest(store, ANTHROPIC)
    calling = assistant([RESTART, *calls(ANTHROPIC, "a")[0]["content"]])
    store.append("t", [user("Look"), calling, result(ANTHROPIC, "a", "r")], ANTHROPIC)
    getattr(admin, hide)("t", secret)
    for format in (ANTHROPIC, RESPONSES):
        assert story(valid_context(store, format))[-2:] == [("call", "a"), ("result", "a", "r")]
    assert admin.verify() == []


@either_way
def test_thinking_over_it_goes_though_the_window_has_only_the_digest(store, admin, hide):
    secret, _ = before_the_digest(store, ANTHROPIC)
    store.append("t", [assistant("Yes"), user("On"), assistant([BLOCK, NOTED])], ANTHROPIC)
    store.append("t", user("next"))
    store.append("t", reply("over it"), ANTHROPIC, seen=store.context("t", last_turns=2))
    assert signed(store, last_turns=2) == ["over it"]
    getattr(admin, hide)("t", secret)
    assert signed(store, last_turns=2) == []
    held = store.context("t", last_turns=2)
    store.append("t", reply("without it"), ANTHROPIC, seen=held)
    assert signed(store, last_turns=2) == ["without it"]
    assert store.context("t", last_turns=2, held=held) == store.context("t", last_turns=2)
