"""max_tokens: what gives way, in which order, and how seldom the cut moves."""

import base64
import json
import os
import random
from itertools import pairwise

import pytest

from tests.context.texts import KINDS
from tests.support.checks import every_format, valid_context
from tests.support.talk import FORMATS, assistant, calls, items, result, said, story, system, user
from turnlog import InvalidInput

LEFT_OUT = "[This result was left out to save space.]"


def step(format, n, size=600):
    return [*calls(format, f"c{n}"), result(format, f"c{n}", f"r{n}".ljust(size, "."))]


def long_turn(store, format, steps, size=600):
    work = [m for n in range(steps) for m in step(format, n, size)]
    store.append("t", [system("rules", format), user("question", format), *work], format)


def results(context):
    return [entry[2] for entry in story(context) if entry[0] == "result"]


def size(store, format, **window):
    return len(store.context_json("t", format, **window).encode())


@every_format
@pytest.mark.parametrize("target", FORMATS)
def test_the_oldest_results_give_way_first(store, format, target):
    long_turn(store, format, 30, 3000)
    context = valid_context(store, target, max_tokens=12_000, bytes_per_token=3)
    kept = [text for text in results(context) if text != LEFT_OUT]
    assert 3 <= len(kept) < 12
    assert results(context) == [LEFT_OUT] * (30 - len(kept)) + kept
    assert kept[1:] == results(store.context("t", target))[1 - len(kept) :]
    assert size(store, target, max_tokens=12_000, bytes_per_token=3) <= 36_000


@every_format
def test_a_context_that_fits_exactly_is_whole(store, format):
    long_turn(store, format, 12)
    whole = size(store, format)
    assert size(store, format, max_tokens=whole, bytes_per_token=1) == whole
    assert LEFT_OUT in results(store.context("t", format, max_tokens=whole - 1, bytes_per_token=1))


@every_format
def test_then_old_turns_go_and_then_old_steps_of_this_one(store, format):
    store.append("t", system("rules", format), format)
    for n in range(20):
        store.append("t", [user(f"q{n}" + "." * 300, format), assistant(f"a{n}", format)], format)
    work = [m for n in range(20) for m in step(format, n)]
    store.append("t", [user("question", format), *work], format)

    context = valid_context(store, format, max_tokens=3500, bytes_per_token=3)
    assert len(results(context)) == 20
    assert said(context) == said(store.context("t", format))[-len(said(context)) :]
    assert 1 < len(said(context)) < 41
    assert said(context)[0][0] == "user"

    context = valid_context(store, format, max_tokens=1000, bytes_per_token=3)
    assert said(context) == [("user", "question")]
    assert 1 <= len(results(context)) < 20
    assert results(context)[-1].startswith("r19")
    assert "rules" in json.dumps(context)


@every_format
def test_a_result_that_alone_is_too_large_keeps_its_head_its_tail_and_its_size(store, format):
    big = "HEAD " + "word " * 20_000 + "TAIL"
    answers = [result(format, "big", big), result(format, "small", "42")]
    store.append("t", [user("q", format), *calls(format, "big", "small"), *answers], format)
    context = valid_context(store, format, max_tokens=1000)
    clipped, small = results(context)
    assert clipped.startswith("HEAD word") and clipped.endswith("word TAIL")
    assert f" of {len(big)} characters were left out" in clipped
    assert small == "42" and 600 < context.tokens <= 1000


@every_format
@pytest.mark.parametrize("target", FORMATS)
def test_arguments_that_pass_the_budget_give_way(store, format, target):
    arguments = json.dumps({"path": "a.txt", "content": KINDS["prose"](random.Random(0), 50_000)})
    store.append("t", [user("q", format), *calls(format, "c", arguments=arguments)], format)
    for more in ([], [result(format, "c", "saved")], step(format, 1, 9), step(format, 2, 9)):
        for message in more:
            store.append("t", message, format)
        text = json.dumps(valid_context(store, target, max_tokens=1000))
        assert "a.txt" in text and "characters were left out" in text and len(text) < 6000


@every_format
def test_the_summary_stays(store, format):
    store.append("t", [user("old", format), assistant("a", format)], format, turn_id="1")
    store.compact("t", "the gist", "1")
    work = [m for n in range(30) for m in step(format, n)]
    store.append("t", [user("question", format), *work], format)
    assert "the gist" in said(valid_context(store, format, max_tokens=800))[0][1]


def picture(n):
    png = b"\x89PNG\r\n\x1a\n" + random.Random(n).randbytes(200_000)
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    return user(
        [{"type": "text", "text": f"q{n}"}, {"type": "image_url", "image_url": {"url": url}}]
    )


@every_format
def test_an_image_has_a_fixed_cost_and_the_oldest_give_way(store, format):
    for n in range(6):
        store.append("t", [picture(n), assistant(f"a{n}")])
    assert store.context("t", format, max_tokens=6 * 1900) == store.context("t", format)
    context = valid_context(store, format, max_tokens=6000)
    has_image = ["iVBOR" in json.dumps(item) for item in items(context)[::2]]
    assert len(has_image) == 6
    assert has_image == sorted(has_image)
    assert 1 <= sum(has_image) <= 3


@pytest.mark.sweep(sample=1)
@every_format
def test_the_cut_moves_about_once_in_each_fifth_of_the_budget(store, format):
    store.append("t", user("question", format), format)
    contexts = []
    for n in range(150):
        store.append("t", step(format, n), format)
        contexts.append(items(store.context("t", format, max_tokens=10_000, bytes_per_token=3)))
    moves = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(contexts))
    fifths = (size(store, format) - 30_000) / 6000
    assert 1 <= moves <= 1.2 * fifths + 2


@pytest.mark.seeded
@pytest.mark.sweep(sample=3)
@every_format
@pytest.mark.parametrize("target", FORMATS)
def test_a_growing_conversation_always_fits_and_a_held_read_equals_a_cold_one(
    store, format, target
):
    choose = random.Random(os.environ["TURNLOG_SEED"] + format + target)
    budget, context = choose.choice([700, 1500, 4000]), None
    store.append("t", [system("rules", format), user("question", format)], format)
    for n in range(60):
        if choose.random() < 0.2:
            more = [assistant("a" * choose.randint(1, 400), format), user(f"q{n}", format)]
        else:
            more = step(format, n, choose.choice([5, 50, 500, 1500, 20_000]))
        for message in more:
            store.append("t", message, format)
            context = store.context("t", target, max_tokens=budget, held=context)
            assert context == valid_context(store, target, max_tokens=budget)
            assert context.tokens == store.context("t", target, max_tokens=budget).tokens <= budget


@pytest.mark.parametrize("after", ["failure", "stream"])
def test_a_read_held_since_a_failure_or_a_stream_is_cut_like_a_cold_one(store, after):
    choose, context = random.Random(0), None
    for n in range(25):
        store.append("t", user(f"q{n}".ljust(choose.choice([5, 200, 700]), ".")))
        words = "w" * choose.choice([5, 600])
        if after == "failure":
            store.fail("t", step="model", reason=words)
        else:
            store.append_event("t", "delta", {"text": words})
        context = store.context("t", max_tokens=1000, held=context)
        assert context == store.context("t", max_tokens=1000)


def test_a_budget_too_small_for_what_must_stay_is_refused(store):
    store.append("t", [system("1234 " * 100), user("5678 " * 100)])
    with pytest.raises(InvalidInput, match="max_tokens is too small"):
        store.context("t", max_tokens=400)
    assert store.context("t", max_tokens=400, bytes_per_token=4) == store.context("t")


def test_instructions_alone_can_be_too_large(store):
    store.append("t", system("rules " * 200))
    with pytest.raises(InvalidInput, match="max_tokens is too small"):
        store.context("t", max_tokens=100)


def test_the_refusal_names_steps_that_come_before_any_question(store):
    store.append("t", [message for n in range(20) for message in step("openai_chat", n)])
    with pytest.raises(InvalidInput, match="before the first user message"):
        store.context("t", max_tokens=1000)


def test_an_empty_task_fits(store):
    assert store.context("t", max_tokens=100) == {"messages": []}


@pytest.mark.parametrize(
    "budget", [{"max_tokens": 0}, *({"max_tokens": 9, "bytes_per_token": n} for n in (0, -1, 1e9))]
)
def test_a_budget_that_means_nothing_is_refused(store, budget):
    with pytest.raises(InvalidInput, match="max_tokens must be"):
        store.context("t", **budget)


def thinking_step(n):
    [reply] = calls("anthropic", f"c{n}")
    reply["content"].insert(0, {"type": "thinking", "thinking": f"t{n}", "signature": f"s{n}"})
    return reply, result("anthropic", f"c{n}", "." * 900)


@pytest.mark.parametrize("names_what_it_saw", [True, False])
def test_thinking_is_sent_only_after_the_prefix_that_it_was_signed_over(store, names_what_it_saw):
    store.append("t", user("question"), "anthropic")
    signed_over, sent_under_a_cut = {}, 0
    for n in range(40):
        context = store.context("t", "anthropic", max_tokens=5000, bytes_per_token=3)
        for place, message in enumerate(context["messages"]):
            if isinstance(block := message["content"][0], dict) and "signature" in block:
                assert context["messages"][:place] == signed_over[block["signature"]]
                sent_under_a_cut += LEFT_OUT in results(context)
        signed_over[f"s{n}"] = context["messages"]
        reply, answer = thinking_step(n)
        store.append("t", reply, "anthropic", seen=context.cursor if names_what_it_saw else None)
        store.append("t", answer, "anthropic")
    assert sent_under_a_cut > 10
