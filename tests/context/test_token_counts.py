"""max_tokens by real tokenizers. The model is scripted, and reports what it was truly sent."""

import json
import random
from functools import cache
from importlib.resources import files
from itertools import pairwise

import pytest

from tests.context.texts import KINDS, syllables
from tests.support.talk import calls, result, user

BUDGET = 6000
CHARACTERS = {"prose": 4, "code": 4, "russian": 3, "chinese": 3, "ids": 2, "letters": 2}
"""About how many make a token, so that steps of each kind are of a like size."""
TOKENIZERS = ["tekken_240911.json", "mistral_instruct_tokenizer_240323.model.v3"]


@cache
def counter(name):
    """Counts a request as Mistral's chat template spells it, less its own checks of ids."""
    from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    path = str(files("mistral_common") / "data" / name)
    tokenizer = Tekkenizer.from_file(path) if "tekken" in name else SentencePieceTokenizer(path)
    tokens = cache(lambda text: len(tokenizer.encode(text, bos=False, eos=False)))

    def spelled(message):
        made = [{**call["function"], "id": call["id"]} for call in message.get("tool_calls", [])]
        return json.dumps(made) if made else message["content"] + message.get("tool_call_id", "")

    return lambda context: sum(3 + tokens(spelled(message)) for message in context["messages"])


def reply(n, reported, model="m"):
    [message] = calls("openai_chat", f"c{n}")
    choices = [{"index": 0, "finish_reason": "tool_calls", "message": message}]
    usage = {"prompt_tokens": reported, "completion_tokens": 9}
    return {"object": "chat.completion", "model": model, "choices": choices, "usage": usage}


def send(store, count, texts):
    """A step with each text as its result. Returns each request with its true count."""
    store.append("t", user("Go through the records."))
    context, requests = None, []
    for n, text in enumerate(texts):
        context = store.context("t", max_tokens=BUDGET, held=context)
        requests.append((context, count(context)))
        store.append("t", reply(n, requests[-1][1]), seen=context)
        store.append("t", json.dumps(result("openai_chat", f"c{n}", text)))  # with \u escapes
    assert context == store.context("t", max_tokens=BUDGET, at_seq=context.seq)
    return requests


def run(store, count, kinds, choose):
    texts = [KINDS[k](choose, choose.randint(250, 500) * CHARACTERS.get(k, 1)) for k in kinds]
    return send(store, count, texts)


def assert_holds(requests):
    cut = [tokens for context, tokens in requests if "left out" in json.dumps(context)]
    assert len(cut) > 3
    assert min(cut) >= 0.6 * BUDGET and max(tokens for _, tokens in requests) <= BUDGET


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep(sample=3)
def test_a_context_is_never_over_its_budget_and_a_cut_one_fills_most(store, tokenizer, kind):
    requests = run(store, counter(tokenizer), [kind] * 28, random.Random(kind))
    assert_holds(requests)
    last, tokens = requests[-1]
    assert tokens <= last.tokens <= 1.3 * tokens


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("seed", range(4))
def test_the_budget_holds_when_the_kind_of_text_changes(store, tokenizer, seed):
    choose = random.Random(seed)
    kinds = [kind for kind in choose.sample(list(KINDS), 5) for _ in range(14)]
    assert_holds(run(store, counter(tokenizer), kinds, choose))


def test_reports_do_not_move_the_cut_between_anchors(store):
    requests = run(store, counter(TOKENIZERS[0]), ["prose"] * 40, random.Random(0))
    lists = [context["messages"] for context, _ in requests]
    assert sum(later[: len(earlier)] != earlier for earlier, later in pairwise(lists)) <= 12


def test_the_first_report_of_a_costlier_model_counts_at_once(store):
    choose, count = random.Random(0), counter(TOKENIZERS[0])
    store.append("t", user("Go"))
    for n in range(30):
        text = KINDS["prose"](choose, 1500)
        store.append(
            "t", [*calls("openai_chat", f"old{n}"), result("openai_chat", f"old{n}", text)]
        )
    context = store.context("t", max_tokens=BUDGET)
    for n, (model, factor) in enumerate([("m", 1), ("m", 1), ("costly", 1.8)]):
        store.append("t", reply(n, int(factor * count(context)), model), seen=context)
        store.append("t", result("openai_chat", f"c{n}", "done"))
        context = store.context("t", max_tokens=BUDGET, held=context)
        assert context == store.context("t", max_tokens=BUDGET)
        assert 0.6 * BUDGET <= factor * count(context) <= BUDGET


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("size", [1800, 20000])
@pytest.mark.parametrize("kind", ["letters", "slugs", "emoji", "amharic", "base64"])
def test_text_that_tokenizes_badly_fits_the_first_time(store, tokenizer, kind, size):
    choose = random.Random(kind)
    texts = [KINDS[k](choose, 1500) for k in ("prose", "russian", "prose")]
    texts += [KINDS[kind](choose, size) for _ in range(5)]
    assert max(tokens for _, tokens in send(store, counter(tokenizer), texts)) <= BUDGET


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("sizes", "overruns"),
    [([20000] + [300] * 5, 1), ([2500] * 12, 1), ([900] * 24, 1), ([20000] * 4, 2)],
)
@pytest.mark.parametrize("before", [3, 20])
def test_a_report_above_the_estimate_is_believed_at_once(store, before, sizes, overruns):
    """Syllables look like words, and cost four times as much. A report on a request that is half
    prose shows only part of that, so a next one that is all syllables can be over too."""
    choose = random.Random(0)
    texts = [KINDS["prose"](choose, 1500) for _ in range(before)]
    texts += [syllables(choose, size) for size in sizes]
    requests = send(store, counter(TOKENIZERS[0]), texts)
    assert any(tokens > context.tokens for context, tokens in requests[before:])
    assert sum(tokens > BUDGET for _, tokens in requests) <= overruns
    for context, _ in requests[before:]:
        assert context == store.context("t", max_tokens=BUDGET, at_seq=context.seq)
