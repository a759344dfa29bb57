"""Search finds what an owner can see and nothing else, with the DBA's index and without."""

import base64
import random
import re

import pytest

import turnlog
from tests.support.needs import CHECKOUT
from tests.support.talk import assistant, calls, result, system, user

(INDEX,) = re.findall(r"^CREATE INDEX .*?;", (CHECKOUT / "docs/chat.md").read_text(), re.S | re.M)


@pytest.fixture(params=["scan", "index"], autouse=True)
def indexed(request, db):
    if request.param == "index":
        db.execute(INDEX)
    assert db.execute("SELECT turnlog._has_search_index()").fetchone() == (
        request.param == "index",
    )


def found(store, query, owner=turnlog.ALL, **options):
    return [hit.snippet for hit in store.search(query, owner, **options)]


def test_a_hit_names_its_message_and_the_latest_comes_first(store, dsn_as):
    store.describe("t", owner="ann", title="Trip")
    store.append("t", [user("Trains to Kyoto?"), assistant("Kyoto has a station."), user("Thanks")])
    with turnlog.Store(dsn_as("turnlog_ui")) as ui:
        hits = ui.search("kyoto", "ann")
    assert [(h.task_id, h.position, h.snippet, h.title) for h in hits] == [
        ("t", m.position, m.content, "Trip") for m in store.messages("t")[1::-1]
    ]
    assert found(store, "kyoto", "ann", max_rows=1) == ["Kyoto has a station."]


def test_every_term_must_begin_a_word_in_any_order(store):
    texts = ["Unpaid invoices, March", "An invoice", "a cat's concatenation", "scatter"]
    store.append("t", [user(text) for text in texts])
    assert found(store, "march INVOICE") == [texts[0]]
    assert found(store, "inv") == found(store, "in") == [texts[1], texts[0]]
    assert found(store, "cat") == found(store, "cat's") == [texts[2]]
    assert found(store, "voice") == found(store, "invoice april") == found(store, " \n") == []


def test_words_are_found_in_any_script(store):
    wanted = {
        "明日は東京で会議があります。": ["東京", "議", "会議 明日"],
        "我们用Postgres数据库保存": ["数据库", "postgres", "用postgres数"],
        "서울에서 만나요": ["서울"],
        "ฉันชอบกินข้าวผัด": ["ข้าว"],
        "«МОСКВА» — столица": ["москва", "Столица"],
        "ΟΔΟΣΤΡΩΜΑ και οδός": ["οδος", "ΟΔΌΣ"],
        "مرحبا،صديقي": ["صديقي"],
        "नमस्ते दुनिया।": ["दुनिया"],
        "Ärger in Köln 🎉party": ["ärger KÖLN", "🎉", "party"],
    }
    store.append("t", [user(text) for text in wanted])
    for text, queries in wanted.items():
        assert {query: found(store, query) for query in queries} == {q: [text] for q in queries}
    assert found(store, "京東") == []


def test_any_text_is_a_query_that_means_itself(store):
    odd = ["100%", "a_b", "c:\\dir", "'; --", "(x|y)*", "c++", "[z", "!w&", "nul\0", "half\ud83d"]
    store.append("t", [user("1000 aXb c:dir xy c z w nul half"), *(user(text) for text in odd)])
    assert [[hit.seq for hit in store.search(text)] for text in odd] == [[n] for n in range(2, 12)]
    assert found(store, "word " * 100_000) == found(store, "x" * 100_000) == found(store, "") == []


def test_what_the_user_cannot_see_is_never_found(admin, db):
    admin.describe("t", owner="ann")
    admin.append("t", [system("needle"), user("q")])
    admin.append("t", calls("openai_chat", "c1", arguments='{"q":"needle"}'))
    admin.spawn("t", admin.open_calls("t")[0].call, "child", user("needle"))
    admin.append("t", result("openai_chat", "c1", "needle"))
    admin.append("t", assistant("needle gated"), meta={"message_type": "internal"})
    admin.retract("t", admin.append("t", assistant("needle")).seq)
    admin.redact("t", admin.append("t", assistant("needle")).seq)
    admin.annotate("t", 3, {"note": "needle"})
    admin.append("t", user("needle rewound"), turn_id="old")
    admin.regenerate("t", "old", user("new"))
    for task, owner, tenant in (("bob's", "bob", None), ("acme's", "ann", "acme")):
        admin.for_tenant(tenant).describe(task, owner=owner)
        admin.for_tenant(tenant).append(task, user("needle " + task))
    for remove in (admin.erase, admin.delete):
        admin.describe(remove.__name__, owner="ann")
        admin.append(remove.__name__, user("needle"))
        remove(remove.__name__)
    assert found(admin, "needle", "ann") == found(admin, "available", "ann") == []
    assert found(admin, "needle") == ["needle bob's"]
    admin.switch("t", "old")
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('internal')")
    assert found(admin, "needle", "ann") == ["needle rewound", "needle gated"]


def test_a_reply_is_found_while_it_streams(store):
    store.append("t", user("q"))
    for piece in ("A nee", "dle"):
        store.delta("t", piece)
    assert found(store, "needle") == ["A needle"]


@pytest.mark.parametrize("size", [70_000, 3_000_000])
def test_a_huge_message_is_stored_and_found_with_a_short_snippet(store, size):
    noise = base64.b64encode(random.Random(0).randbytes(size)).decode()
    store.append("t", user(f"{noise} a needle here {'x' * 5000}"))
    (snippet,) = found(store, "needle here")
    assert " a needle here " in snippet
    assert (snippet[0], snippet[-1], len(snippet)) == ("…", "…", 162)
