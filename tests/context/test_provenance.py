"""explain_request and explain_reply, and the request behind a stream."""

import json

import pytest

from tests.inspector.trip import plan_a_trip
from tests.support.checks import chat, every_format
from tests.support.talk import UNKNOWN_OUTCOME, assistant, calls, items, result, system, user


@every_format
def test_each_part_is_in_the_item_that_it_names(store, format):
    store.append("trip", system("Be kind."))
    plan_a_trip(store)
    store.append("trip", [user("Both"), *calls(format, "x", "y", text="On it")], format)
    store.append("trip", [result(format, id, f"found {id}") for id in "xy"], format)
    listed, parts = items(store.context("trip", format)), store.explain_request("trip", format)
    assert {part.item for part in parts} - {None} == set(range(len(listed)))
    for part in parts:
        if part.item is not None:
            words = part.name if part.kind == "call" else part.text
            assert words in json.dumps(listed[part.item]), part
    assert {part.call for part in parts} - {None} == {c.call for c in store.tool_calls("trip")}


@every_format
def test_a_result_that_quotes_a_stand_in_is_not_taken_for_one(store, format):
    store.append("t", [user("q"), *calls(format, "a", "b")], format)
    real = store.append("t", result(format, "a", UNKNOWN_OUTCOME), format)
    found = [(p.seq, p.reason) for p in store.explain_request("t") if p.kind == "result"]
    assert dict(found) == {real.seq: None, None: "no_result"}


def test_a_call_that_is_left_out_has_the_real_reason(store):
    for n in range(30):
        call, answer = calls("openai_chat", f"c{n}"), result("openai_chat", f"c{n}", "r")
        store.append("t", [user(f"q{n}"), *call, answer], turn_id=str(n))
    store.compact("t", "gist", "2")
    seen = store.context("t", last_turns=20, max_tokens=700)
    seq = store.append("t", calls("openai_chat", "last"), seen=seen).seq
    parts = store.explain_request("t", seen_by=seq)
    reasons = [part.reason for part in parts if not part.sent]
    assert reasons[:11] == ["summarised"] * 3 + ["window"] * 7 + ["max_tokens"]
    assert reasons[-1] == "later"
    facts = store.explain_reply("t", seq)
    assert (facts.exact, facts.last_turns, facts.max_tokens) == (True, 20, 700)
    assert facts.tokens == seen.tokens == store.seen("t", seq).tokens


@pytest.mark.parametrize("ending", ["streaming", "stopped", "finished"])
def test_a_stream_records_its_request(store, ending):
    chat(store, 1, 2)
    store.append("t", user("q3"), turn_id="3")
    context = store.context("t", "anthropic", last_turns=1)
    seqs = [store.delta("t", "a", seen=context).seq, store.delta("t", "3").seq]
    if ending == "stopped":
        store.cancel("t", "3")
    elif ending == "finished":
        seqs.append(store.append("t", assistant("a3")).seq)
    for seq in seqs:
        assert store.seen("t", seq) == context and store.seen("t", seq).exact


def test_a_reply_that_names_no_request_is_a_reconstruction(store):
    store.append("t", user("q"))
    for seq in (store.delta("t", "a").seq, store.append("t", assistant("a")).seq):
        assert not store.seen("t", seq).exact and not store.explain_reply("t", seq).exact
    assert store.context("t").exact


BREAKS = {
    None: lambda store: {},
    "format": lambda store: {"format": "anthropic"},
    "window": lambda store: {"last_turns": 2},
    "max_tokens": lambda store: {"max_tokens": 100},
    "configuration": lambda store: store.configure("t", "New rules.") and {},
    "summary": lambda store: store.compact("t", "gist", "1") and {},
    "edit": lambda store: store.retract("t", 4) and {},
}


@pytest.mark.parametrize("cause", BREAKS)
def test_a_reply_says_what_its_request_shared_with_the_one_before(store, cause):
    chat(store, 1, 2, 3, 4)
    store.append("t", user("q5"))
    first = store.append("t", assistant("a5"), seen=store.context("t"))
    store.append("t", user("q6"))
    context = store.context("t", **BREAKS[cause](store))
    facts = store.explain_reply("t", store.append("t", assistant("a6"), seen=context).seq)
    assert (facts.previous_reply, facts.broken_by) == (first.seq, cause)
    assert (facts.items, facts.shared_items) == (
        len(items(context)),
        {None: 9, "edit": 3}.get(cause, 0),
    )
