"""at_seq, seen and explain: what the model had, and why it did not have the rest."""

import pytest

from tests.support.checks import PLACEHOLDER, chat, every_format, exchanges, held
from tests.support.talk import FORMATS, assistant, calls, result, said, system, user
from turnlog import InvalidInput, NotFound


@every_format
def test_at_seq_gives_what_was_read_at_the_time(store, format):
    read = []

    def then(receipt):
        read.extend((store.context("t", f, **w), f, w) for f in FORMATS for w in windows)
        return receipt

    def assert_as_read():
        for context, target, window in read:
            assert store.context("t", target, at_seq=context.seq, **window) == context

    windows = [{}, {"last_turns": 1}, {"max_tokens": 400}]
    then(store.append("t", system("rules", format), format))
    then(store.append("t", user("q1", format), format, turn_id="1"))
    then(store.append("t", calls(format, "a", "b"), format))
    then(store.append("t", result(format, "b", "x" * 900), format))
    wrong = then(store.append("t", [assistant("wrong", format)], format))
    then(store.retract("t", wrong.seq))
    then(store.submit("t", user("q2", format), format=format, turn_id="2"))
    claim = then(store.claim("w"))
    then(store.submit("t", user("q3", format), format=format, turn_id="3"))
    first = then(store.delta("t", "par", attempt=claim.attempt))
    then(store.append("t", result(format, "a", "late"), format))
    then(store.delta("t", "tial", attempt=claim.attempt))
    whole = assistant("partial reply", format)
    reply = then(store.append("t", whole, format, attempt=claim.attempt))
    assert_as_read()
    then(store.complete(*held(claim)))
    read[:] = [each for each in read if not first.seq <= each[0].seq < reply.seq]  # reclaimed
    then(store.compact("t", "gist", "1"))
    then(store.rewind("t", "2"))
    then(store.append("t", user("q4", format), format))
    assert_as_read()


def assert_the_past_stays(store, *moves):
    """What was read after any of these moves is what `at_seq` gives after each later one."""
    read = []
    for move in moves:
        move()
        for format, context in read:
            assert store.context("t", format, at_seq=context.seq) == context
        read += [(format, store.context("t", format)) for format in FORMATS]


@pytest.mark.parametrize("meta", [None, {"message_type": "draft"}], ids=["shown", "gated"])
def test_a_stream_is_in_the_past_only_while_it_was_more_than_blank(store, meta):
    assert_the_past_stays(
        store,
        lambda: store.append("t", user("q")),
        lambda: store.delta("t", " ", meta=meta),
        lambda: store.delta("t", "words"),
        lambda: store.delta("t", "\n", offset=0),
        lambda: store.append_event("t", "trace.note", {}),
        lambda: store.delta("t", "more"),
        lambda: store.append("t", assistant("more words")),
    )


@pytest.mark.parametrize("first", ["words", " "])
def test_thinking_in_the_past_is_judged_by_the_streams_as_they_were(store, first):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "signed"}
    reply = assistant([thought, {"type": "text", "text": "a2"}], "anthropic")
    store.append("t", user("q1"), turn_id="1")
    store.append("t", user("q2"), turn_id="2")
    assert_the_past_stays(
        store,
        lambda: store.append("t", reply, "anthropic", seen=store.context("t", "anthropic")),
        lambda: store.delta("t", first, turn_id="1"),
        lambda: store.delta("t", "other words", turn_id="1", offset=0),
        lambda: store.delta("t", " ", turn_id="1", offset=0),
        lambda: store.append("t", assistant("a1"), turn_id="1"),
    )


def test_a_call_is_open_in_the_past_if_its_result_came_later_among_the_users_words(store):
    late = result("anthropic", "b", "late")
    late["content"].append({"type": "text", "text": "and also"})
    assert_the_past_stays(
        store,
        lambda: store.append("t", [user("q"), *calls("anthropic", "a", "b")], "anthropic"),
        lambda: store.append("t", result("anthropic", "a", "soon"), "anthropic"),
        lambda: store.append("t", assistant("Still waiting."), "anthropic"),
        lambda: store.append("t", late, "anthropic"),
    )


def test_the_past_has_nothing_that_was_redacted_since(store, admin):
    chat(store, 1)
    secret = store.append("t", [user("secret")])
    reply = store.append("t", [assistant("a2")])
    admin.redact("t", secret.seq)
    assert said(store.context("t", at_seq=secret.seq)) == exchanges(1)
    assert said(store.seen("t", reply.seq)) == exchanges(1)


def test_the_past_is_read_through_the_gate_as_it_is_now(store, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    store.append("t", user("q"))
    reply = store.append("t", assistant("a"), meta={"message_type": "draft"})
    chat(store, 2)
    db.execute("DELETE FROM turnlog.allowed_types")
    assert said(store.context("t", at_seq=reply.seq))[-1] == ("assistant", PLACEHOLDER)


def test_before_the_first_event_there_is_nothing_and_beyond_the_last_all(store):
    chat(store, 1)
    assert store.context("t", at_seq=0) == {"messages": []}
    assert store.context("t", at_seq=99) == store.context("t")
    with pytest.raises(InvalidInput):
        store.context("t", at_seq=-1)


@every_format
@pytest.mark.parametrize("window", [{}, {"last_turns": 2}, {"max_bytes": 900}, {"max_tokens": 500}])
def test_seen_is_the_request_that_a_reply_names(store, format, window):
    made_from = {}
    store.append("t", system("rules", format), format)
    for n in range(8):
        store.append("t", user(f"q{n}", format), format)
        for reply in (calls(format, f"c{n}"), [assistant(f"a{n}", format)]):
            context = store.context("t", format, **window)
            made_from[store.append("t", reply, format, seen=context).seq] = context
            if store.open_calls("t"):
                store.append("t", result(format, f"c{n}", "." * 200), format)
    for seq, context in made_from.items():
        assert store.seen("t", seq) == context


def test_a_reply_that_names_no_request_was_made_from_all_up_to_its_last_input(store):
    chat(store, 1)
    store.submit("t", user("q2"))
    claim = store.claim("w")
    context = store.context("t")
    store.submit("t", user("q3"))
    first = store.delta("t", "a", attempt=claim.attempt)
    reply = store.append("t", assistant("a2"), attempt=claim.attempt)
    assert store.seen("t", first.seq) == context
    assert store.seen("t", reply.seq) == context


@pytest.mark.parametrize("seq", [0, 1, 99])
def test_only_a_reply_was_made_from_a_request(store, seq):
    chat(store, 1)
    with pytest.raises(NotFound, match="no reply"):
        store.seen("t", seq)


def reasons(store, **arguments):
    rows = store.explain("t", **arguments)
    assert [row.position for row in rows] == [m.position for m in store.messages("t")]
    assert all(bool(row.reason) == bool(row.explanation) for row in rows)
    sent = [
        (m.role, m.content) for m, row in zip(store.messages("t"), rows, strict=True) if row.sent
    ]
    reply = arguments.get("seen_by")
    context = store.seen("t", reply) if reply else store.context("t", **arguments)
    assert sent == [line for line in said(context) if not line[1].startswith("Summary")]
    return [row.reason for row in rows]


def test_explain_says_why_each_message_is_left_out(store):
    chat(store, 1, 2, 3)
    store.compact("t", "gist", "1")
    store.submit("t", user("q4"))
    store.claim("w")
    store.submit("t", user("q5"))
    assert reasons(store) == [*["summarised"] * 2, *[None] * 5, "queued"]
    assert reasons(store, last_turns=2) == [
        *["summarised"] * 2,
        *["window"] * 2,
        *[None] * 3,
        "queued",
    ]
    assert reasons(store, at_seq=3) == [None] * 3 + ["later"] * 5


def test_explain_knows_the_budget_that_a_reply_was_made_under(store):
    for n in range(10):
        store.append("t", [user(f"q{n}" * 200), assistant(f"a{n}")])
    store.append("t", user("q"))
    expected = reasons(store, max_tokens=600)
    assert set(expected) == {"max_tokens", None}
    reply = store.append("t", assistant("a"), seen=store.context("t", max_tokens=600).cursor)
    assert reasons(store, seen_by=reply.seq) == [*expected, "later"]


def test_explain_says_that_a_providers_own_summary_stands_for_what_came_before(store):
    summary = assistant([{"type": "compaction", "content": "Summary", "signature": "signed"}])
    store.append("t", [user("covered"), summary, user("next")], "anthropic")
    assert [row.reason for row in store.explain("t")] == ["summarised", None]
    assert [row.reason for row in store.explain("t", "openai_chat")] == [None, None]


def test_explain_marks_what_the_model_gets_in_other_words(store):
    store.submit("t", user("q"))
    store.fail(*held(store.claim("w")), step="tool", reason="timeout")
    assert [(row.sent, row.reason) for row in store.explain("t")] == [
        (True, None),
        (True, "failure"),
    ]
