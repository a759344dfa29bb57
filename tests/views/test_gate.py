"""The sanitiser on write, and the one gate on read."""

import pytest

from tests.support.checks import (
    PLACEHOLDER,
    assert_both_views,
    assert_story,
    every_format,
)
from tests.support.talk import assistant, calls, result, user

DRAFT = {"message_type": "draft"}
ALLOW = "INSERT INTO turnlog.allowed_types VALUES ('draft')"


def answered(text):
    return [("user", "q"), ("assistant", text)]


@every_format
@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        ("a\0b\x01\x08\x0b\x0c\x1b[0m", "a\ufffdb" + "\ufffd" * 5 + "[0m"),
        ("a\x7f\x80\x9b", "a" + "\ufffd" * 3),
        ("\ud800 and \udc00", "\ufffd and \ufffd"),
        ("tab\t, LF\n, CR\r.", None),
        ("é 漢字 👩\u200d👩\u200d👧 \u2028 <b>&amp;</b> '; -- %s $1 \\u0000 \\\\ud800 \"", None),
    ],
)
def test_both_views_get_sanitised_text_and_the_log_the_original(store, format, sent, clean):
    store.append("t", [user(sent), assistant(sent)], format)
    assert_both_views(store, [("user", clean or sent), ("assistant", clean or sent)])
    assert [e.data for e in store.events("t")] == [user(sent), assistant(sent)]


@every_format
def test_a_type_shows_a_placeholder_until_the_dba_allows_it(store, db, format):
    store.append("t", [user("q"), assistant("secret")], format, meta=[None, DRAFT])
    assert_both_views(store, answered(PLACEHOLDER))
    db.execute("INSERT INTO turnlog.placeholders VALUES ('draft', 'In review.'), ('other', 'No.')")
    assert_both_views(store, answered("In review."))
    db.execute(ALLOW)
    assert_both_views(store, answered("secret"))
    db.execute("DELETE FROM turnlog.allowed_types")
    assert_both_views(store, answered("In review."))


def test_a_gated_row_has_no_attachments_or_interactions(store, db):
    extras = {"attachments": [{"name": "a.pdf"}], "interactions": [{"type": "confirm"}]}
    store.append("t", [user("q"), assistant("secret")], meta=[None, DRAFT | extras])
    reply = store.messages("t")[1]
    assert (reply.gated, reply.attachments, reply.interactions) == (True, None, None)
    db.execute(ALLOW)
    reply = store.messages("t")[1]
    assert (reply.gated, reply.attachments, reply.interactions) == (False, *extras.values())


def test_the_gate_applies_only_to_assistant_rows_with_a_type(store):
    store.append("t", [user("q"), assistant("a")], meta=[DRAFT, {"message_type": None}])
    assert_both_views(store, answered("a"))


@every_format
def test_a_gated_reply_keeps_its_tool_exchange(store, format):
    store.append("t", user("q"), format)
    store.append("t", calls(format, "a", text="secret"), format, meta=DRAFT)
    store.append("t", result(format, "a", "r"), format)
    assert_story(store, [*answered(PLACEHOLDER), ("call", "a"), ("result", "a", "r")])


@every_format
def test_no_block_of_a_gated_reply_gets_through(store, format):
    kind = "output_text" if format == "openai_responses" else "text"
    blocks = [{"type": kind, "text": "secret one"}, {"type": kind, "text": "secret two"}]
    if format in ("gemini", "bedrock"):
        blocks = [{"text": block["text"]} for block in blocks]
    store.append("t", [user("q"), assistant(blocks, format)], format, meta=[None, DRAFT])
    assert_both_views(store, answered(PLACEHOLDER))
    assert "secret" not in store.context_json("t", format)


def test_a_stream_is_gated_from_its_first_delta(store):
    store.append("t", user("q"))
    store.delta("t", "sec", meta=DRAFT)
    store.delta("t", "ret")
    assert_both_views(store, answered(PLACEHOLDER))


def test_the_feed_and_the_conversation_list_pass_through_the_gate(store, db):
    store.append("t", [user("q"), assistant("secret")], meta=[None, DRAFT])
    changes = store.changes("t")
    assert [m.content for m in changes.redraw] == ["q", PLACEHOLDER]
    assert store.tasks()[0].preview == PLACEHOLDER
    db.execute(ALLOW)
    assert store.changes("t", changes.cursor).redraw[-1].content == "secret"
    assert store.tasks()[0].preview == "secret"


def test_a_finished_message_does_not_lift_the_gate_from_its_stream(store):
    store.append("t", user("q"))
    store.delta("t", "secret", meta=DRAFT)
    store.append("t", assistant("secret"))
    assert_both_views(store, answered(PLACEHOLDER))


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("openai_chat", assistant(None) | {"refusal": "secret"}),
        ("openai_chat", assistant(None) | {"audio": {"id": "a", "transcript": "secret"}}),
        (
            "anthropic",
            assistant([{"type": "text", "text": "a", "citations": [{"cited_text": "secret"}]}]),
        ),
        (
            "openai_responses",
            assistant([{"type": "output_text", "text": "a", "logprobs": [{"token": "secret"}]}]),
        ),
    ],
)
def test_what_quotes_a_gated_reply_goes_with_it(store, format, reply):
    store.append("t", [user("q"), reply], format, meta=[None, DRAFT])
    assert_both_views(store, answered(PLACEHOLDER))
    assert "secret" not in store.context_json("t", format)
