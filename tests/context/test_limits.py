"""A provider's limits on images, documents and bytes, and what a file takes of a budget."""

import base64
import json
import random
import zlib
from itertools import pairwise

import pytest

from tests.context.texts import KINDS
from tests.support.checks import every_format, valid_context
from tests.support.talk import assistant, calls, items, result, user
from turnlog import InvalidInput

LINE = "[An image or file was left out to save space.]"


def encoded(content):
    return base64.b64encode(content).decode()


def png(n):
    return encoded(b"\x89PNG\r\n\x1a\n" + b"%07d" % n)


def image(n):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + png(n)}}


def file(name, media_type, content):
    data = f"data:{media_type};base64,{encoded(content)}"
    return {"type": "file", "file": {"filename": name, "file_data": data}}


def screenshot(n):
    source = {"type": "base64", "media_type": "image/png", "data": png(n)}
    blocks = [{"type": "text", "text": f"screen {n}"}, {"type": "image", "source": source}]
    return [*calls("anthropic", f"c{n}"), result("anthropic", f"c{n}", blocks)]


def sent(context, count):
    text = json.dumps(context, default=encoded)
    return [n for n in range(count) if png(n) in text]


def attach_pdfs(store, count, size):
    for n in range(count):
        pdf = file(f"{n}.pdf", "application/pdf", b"%PDF-" + bytes(size))
        store.append("t", [assistant("Next."), user([{"type": "text", "text": f"q{n}"}, pdf])])


@pytest.mark.parametrize(("format", "limit"), [("anthropic", 100), ("bedrock", 20)])
def test_the_newest_screenshots_are_sent_and_a_line_for_the_rest(store, format, limit):
    steps = [message for n in range(105) for message in screenshot(n)]
    store.append("t", [user("Go"), *steps], "anthropic")
    context = valid_context(store, format)
    kept, text = sent(context, 105), json.dumps(context)
    assert 0.75 * limit <= len(kept) <= limit and kept == list(range(105 - len(kept), 105))
    assert text.count(LINE) == 105 - len(kept) and "screen 0" in text
    assert len(sent(store.context("t", format, limits={"images": None}), 105)) == 105


@every_format
@pytest.mark.parametrize("budget", [None, 9000])
def test_a_held_read_and_seen_follow_the_limits_and_the_prefix_mostly_holds(store, format, budget):
    store.append("t", user("Go"))
    window, context, made = {"limits": {"images": 8}, "max_tokens": budget}, None, {}
    for n in range(20):
        context = store.context("t", format, held=context, **window)
        assert context == valid_context(store, format, **window)
        assert len(sent(context, 20)) <= 8
        call, answer = screenshot(n)
        made[store.append("t", call, "anthropic", seen=context).seq] = context
        store.append("t", answer, "anthropic")
    assert all(store.seen("t", seq) == context for seq, context in made.items())
    lists = [items(context) for context in made.values()]
    assert budget or sum(new[: len(old)] != old for old, new in pairwise(lists)) == 4


@every_format
def test_one_message_with_too_many_images_keeps_its_last(store, format):
    store.append("t", user([image(n) for n in range(7)]))
    assert sent(valid_context(store, format, limits={"images": 4}), 7) == [3, 4, 5, 6]
    assert store.explain("t", format, limits={"images": 4})[0].reason == "media_over_limit"


def test_a_retracted_image_does_not_count(store):
    store.append("t", user([image(0)]))
    store.retract("t", store.append("t", user([image(1)])).seq)
    assert sent(store.context("t", limits={"images": 1}), 2) == [0]


def test_documents_have_a_limit_of_their_own(store):
    attach_pdfs(store, 6, 10)
    assert json.dumps(valid_context(store, "bedrock")).count("JVBER") == 4
    assert json.dumps(valid_context(store, "anthropic")).count("JVBER") == 6


@pytest.mark.sweep
def test_large_files_give_way_to_a_budget_and_to_the_limit_on_bytes(store):
    attach_pdfs(store, 10, 3_000_000)
    budgeted = store.context_json("t", "anthropic", max_tokens=20_000)
    assert budgeted.count("JVBER") == 1 and budgeted.rindex(LINE) < budgeted.index("JVBER")
    assert 20e6 < len(store.context_json("t", "anthropic")) < 32e6


def test_a_file_is_priced_by_its_size_and_a_text_file_by_its_words(store):
    def tokens(task, block):
        store.append(task, user([block]))
        return store.context(task, max_tokens=10**6).tokens

    small, large = (file("a.pdf", "application/pdf", b"%PDF-" + bytes(n)) for n in (9, 900_000))
    assert tokens("large", large) > 2 * tokens("small", small)
    table = KINDS["csv"](random.Random(0), 20_000).encode()
    assert 20_000 < tokens("table", file("a.csv", "text/csv", table)) < 25_000


def pdf(pages, compresses_objects):
    """The objects of a PDF with a font and so many pages of text, as far as their count needs."""

    def stream(content, keys=b""):
        packed = zlib.compress(content)
        head = b"<< /Length %d /Filter /FlateDecode %s>>" % (len(packed), keys)
        return b"%s\nstream\n%s\nendstream" % (head, packed)

    chance = random.Random(0)
    named = [b"<< /Type /Pages >>", *[b"<</Type/Page/Parent 1 0 R>>"] * pages]
    objects = [stream(b" ".join(named), b"/Type /ObjStm")] if compresses_objects else named
    objects += [stream(chance.randbytes(1500)) for _ in range(pages)]
    objects += [stream(chance.randbytes(9000), b"/Length1 9000"), stream(b"begincmap endcmap")]
    return b"%PDF-1.5\n" + b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects))


@pytest.mark.parametrize("compresses_objects", [False, True])
def test_a_small_pdf_of_many_pages_is_priced_by_its_pages(store, compresses_objects):
    store.append("t", user([file("a.pdf", "application/pdf", pdf(30, compresses_objects))]))
    assert 30 * 3100 <= store.context("t", max_tokens=10**6).tokens < 32 * 3100
    store.append("t", [assistant("Read."), user("And now?")])
    assert LINE in store.context_json("t", max_tokens=50_000)


def test_the_ai_sdk_has_limits_though_its_provider_is_unknown(store):
    store.append("t", user([image(n) for n in range(101)]))
    assert sent(store.context("t", "ai_sdk"), 101) == list(range(1, 101))


def test_what_was_stored_with_no_bulk_is_read_alike_and_rebuild_fills_it(store, admin, db):
    store.append("t", [user([image(n)]) for n in range(6)])
    window = {"limits": {"images": 4}, "max_tokens": 6000}
    expected = store.context("t", **window)
    db.execute("UPDATE turnlog.trace_events SET bulk = NULL")
    db.execute("UPDATE turnlog.task_heads SET has_media = NULL")
    assert store.context("t", **window) == expected
    assert {tuple(found.columns) for found in admin.verify("t")} == {("bulk",)}
    admin.rebuild("t")
    assert admin.verify("t") == []


@pytest.mark.parametrize("limits", [{"image": 3}, {"images": -1}, {"bytes": "9"}, [3]])
def test_limits_that_mean_nothing_are_refused(store, limits):
    with pytest.raises(InvalidInput, match="limits must be"):
        store.context("t", limits=limits)


def test_a_held_read_is_cut_like_a_cold_one_while_a_step_gains_images(store):
    store.append("t", [user([image(n)]) for n in range(8)])
    store.append("t", calls("anthropic", "c8", "c9"), "anthropic")
    context = None
    for n in (8, 9):
        store.append("t", screenshot(n)[1], "anthropic")
        context = store.context("t", "anthropic", limits={"images": 8}, held=context)
        assert context == store.context("t", "anthropic", limits={"images": 8})


def test_a_task_knows_whether_a_read_need_look_for_media(store, db):
    for message, expected in ((user("words"), False), (user([image(0)]), True)):
        store.append("t", message)
        assert db.execute("SELECT has_media FROM turnlog.task_heads").fetchall() == [(expected,)]
