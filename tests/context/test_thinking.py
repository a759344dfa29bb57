"""Signed thinking is sent exactly when all before it is what the model had when it wrote it."""

import json

import pytest

from tests.support.checks import chat, valid_context
from tests.support.talk import assistant, calls, items, result, system, user

FORMAT = "anthropic"
with_and_without_seen = pytest.mark.parametrize("tells", [False, True], ids=["unsaid", "seen"])


def reply(name, calling=False):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": name}
    rest = calls(FORMAT, name)[0]["content"] if calling else [{"type": "text", "text": name}]
    return assistant([thought, *rest])


def answer(store, name, context, tells, calling=False):
    store.append("t", reply(name, calling), FORMAT, **({"seen": context} if tells else {}))


def signed(store, **window):
    blocks = [
        block
        for message in items(valid_context(store, FORMAT, **window))
        if isinstance(message["content"], list)
        for block in message["content"]
    ]
    return [block["signature"] for block in blocks if block["type"] == "thinking"]


def ask(store, text="q", **window):
    store.append("t", user(text), FORMAT)
    return store.context("t", FORMAT, **window)


@with_and_without_seen
@pytest.mark.parametrize(
    "window",
    [{"last_turns": 1}, {"last_turns": 2}, {"last_turns": 4, "step": 3}, {"max_bytes": 2000}],
    ids=str,
)
def test_under_a_window_thinking_stays_while_its_prefix_does(store, window, tells):
    """A worker's tool loops, judged against the requests that it really made."""
    store.append("t", system("Be brief."), FORMAT)
    requests, held = {}, None

    def read():
        context = store.context("t", FORMAT, held=held, **window)
        assert context == valid_context(store, FORMAT, **window)
        messages = items(context)
        sound = [
            name
            for name, request in requests.items()
            if messages[: len(request)] == request and len(messages) > len(request)
        ]
        assert signed(store, **window) == sound
        return context

    for turn in range(7):
        store.append("t", user(f"q{turn}"), FORMAT)
        for step in "abc":
            name, held = f"{step}{turn}", read()
            requests[name] = items(held)
            answer(store, name, held, tells, calling=step != "c")
            if step != "c":
                store.append("t", result(FORMAT, name, "r"), FORMAT)
    assert "q0" not in str(read())


EARLY = {
    "escape": lambda s: s.append("t", [user("\x1b[0m"), assistant("a")], FORMAT),
    "NUL in a reply": lambda s: s.append("t", [user("q"), assistant("a\0")], FORMAT),
    "surrogate": lambda s: s.append("t", [user("\ud800"), assistant("a")], FORMAT),
    "gated": lambda s: s.append(
        "t", [user("q"), assistant("a")], FORMAT, meta={"message_type": "draft"}
    ),
    "translated": lambda s: chat(s, 1, format="openai_responses"),
    "open call": lambda s: s.append("t", [user("q"), *calls(FORMAT, "x")], FORMAT),
    "aliased id": lambda s: s.append(
        "t", [user("q"), *calls(FORMAT, "x.y"), result(FORMAT, "x.y", "r")], FORMAT
    ),
    "failure": lambda s: (s.append("t", user("q"), FORMAT), s.fail("t")),
    "cut stream": lambda s: (s.append("t", user("q"), FORMAT), s.delta("t", "Hel"), s.cancel("t")),
    "retraction": lambda s: (chat(s, 1, format=FORMAT), s.retract("t", 2)),
}


@with_and_without_seen
@pytest.mark.parametrize("early", EARLY.values(), ids=EARLY)
def test_a_repair_that_the_model_always_saw_costs_no_thinking(store, early, tells):
    early(store)
    for name in "ab":
        answer(store, name, ask(store), tells)
    assert signed(store) == ["a", "b"]


CHANGES = {
    "summary": lambda s: s.compact("t", "So far.", "1"),
    "late result": lambda s: s.append("t", result(FORMAT, "x", "late"), FORMAT),
    "late reply": lambda s: s.append("t", assistant("late"), FORMAT, turn_id="1"),
    "retraction": lambda s: s.retract("t", 2),
    "redaction": lambda s: s.redact("t", 2),
}
every_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@pytest.fixture
def begun(admin):
    admin.append("t", [user("q1"), assistant("a1"), *calls(FORMAT, "x")], FORMAT, turn_id="1")
    return admin


@with_and_without_seen
@every_change
def test_thinking_is_dropped_if_its_prefix_changed_while_the_model_answered(begun, change, tells):
    context = ask(begun)
    change(begun)
    answer(begun, "stale", context, tells)
    assert signed(begun) == []
    answer(begun, "fresh", ask(begun), tells)
    assert signed(begun) == ["fresh"]


@every_change
def test_thinking_stays_if_the_change_came_before_the_context_that_it_saw(begun, change):
    ask(begun)
    change(begun)
    answer(begun, "a", begun.context("t", FORMAT), tells=True)
    assert signed(begun) == ["a"]


@with_and_without_seen
def test_events_that_the_model_never_gets_cost_no_thinking(store, tells):
    context = ask(store)
    store.describe("t", title="Title")
    store.append_event("t", "trace.note")
    store.snapshot("t", "saved")
    store.delta("t", "a")
    answer(store, "a", context, tells)
    assert signed(store) == ["a"]


WINDOWS = [{}, {"last_turns": 2}, {"last_turns": 1}]


@pytest.mark.parametrize("made_under", WINDOWS, ids=str)
def test_thinking_is_sent_only_under_a_window_that_cuts_where_its_own_did(admin, made_under):
    chat(admin, 1, 2, 3, format=FORMAT)
    answer(admin, "a", ask(admin, **made_under), tells=True)
    for _ in range(2):
        for window in WINDOWS:
            assert signed(admin, **window) == (["a"] if window == made_under else [])
        admin.rebuild("t")


def test_from_sql_a_reply_names_what_it_saw_by_the_cursor(store, db):
    chat(store, 1, 2, format=FORMAT)
    ask(store)
    read = "SELECT next_cursor FROM turnlog.context_since('t', format => %s, last_turns => 1)"
    [(cursor,)] = db.execute(read, [FORMAT])
    write = "SELECT turnlog.append('t', %s, %s, seen => %s)"
    db.execute(write, [json.dumps(reply("a")), FORMAT, cursor])
    assert (signed(store, last_turns=1), signed(store)) == (["a"], [])


@with_and_without_seen
@pytest.mark.parametrize(("streamed", "kept"), [("\n\n", ["a"]), ("Let me", [])])
def test_a_stream_that_no_reply_completed_counts_only_if_it_says_something(
    store, tells, streamed, kept
):
    context = ask(store)
    store.delta("t", streamed)
    answer(store, "a", context, tells, calling=True)
    store.append("t", result(FORMAT, "a", "found"), FORMAT)
    held = store.context("t", FORMAT)
    ask(store)
    assert signed(store) == kept
    assert store.context("t", FORMAT, held=held) == store.context("t", FORMAT)


@with_and_without_seen
@pytest.mark.parametrize("hide", ["retract", "redact"])
def test_thinking_goes_with_the_reply_that_it_went_on_from(store, admin, tells, hide):
    answer(store, "a", ask(store), tells)
    answer(store, "b", store.context("t"), tells)
    answer(store, "c", store.context("t"), tells)
    assert signed(store) == ["a", "b", "c"]
    getattr(admin, hide)("t", 3)
    assert signed(store) == ["a"]


@with_and_without_seen
def test_thinking_over_an_unknown_outcome_goes_when_the_result_comes(store, tells):
    answer(store, "a", ask(store), tells, calling=True)
    answer(store, "b", store.context("t"), tells)
    assert signed(store) == ["a", "b"]
    store.append("t", result(FORMAT, "a", "r"), FORMAT)
    assert signed(store) == ["a"]


def test_a_reply_that_only_thought_does_not_come_back_before_the_next(store):
    ask(store)
    store.append("t", assistant(reply("a")["content"][:1]), FORMAT)
    assert signed(store) == []
    answer(store, "b", store.context("t"), tells=True)
    assert signed(store) == ["b"]


def test_thinking_for_the_model_alone_goes_with_its_prefix_too(store):
    chat(store, 1)
    store.append("t", reply("a"), FORMAT, seen=ask(store), meta={"audience": "model"})
    assert signed(store) == ["a"]
    store.retract("t", 1)
    assert signed(store) == []
