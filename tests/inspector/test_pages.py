"""What the pages show of a conversation's state, its media and its growth, in a browser."""

import re
from base64 import b64encode
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.inspector.conftest import row
from tests.inspector.trip import plan_a_trip
from tests.support.talk import assistant, calls, result, user

CHAT = "openai_chat"


def image(content, media_type="image/png"):
    source = {"type": "base64", "media_type": media_type, "data": b64encode(content).decode()}
    return {"type": "image", "source": source}


def test_a_growing_conversation_moves_only_for_a_reader_at_its_end(page, visit, store):
    store.append("t", [user(f"m{n}.") for n in range(25)])
    store.append("t", [*calls(CHAT, "c"), result(CHAT, "c", "found it")])
    store.append("t", [user(f"m{n}.") for n in range(25, 120)])
    visit("/task?id=t")
    page.get_by_text("1 tool call").click()
    read = page.get_by_text("found it")
    place = read.bounding_box()
    store.append("t", [user(f"m{n}.") for n in range(120, 150)])
    expect(row(page, "m149.")).to_be_attached()
    assert read.bounding_box() == place

    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    for text in ("One more", "And another"):
        store.append("t", user(text))
        expect(row(page, text)).to_be_in_viewport()
    expect(page.locator("div.row[data-key]")).to_have_count(100)


def test_an_image_in_a_message_or_a_result_is_a_thumbnail_with_its_size(page, visit, store):
    asked, found = (page.screenshot(clip={"x": 0, "y": 0, "width": n, "height": 9}) for n in (7, 8))
    store.append("t", [user([image(asked)]), *calls("anthropic", "c")], "anthropic")
    store.append("t", result("anthropic", "c", [image(found)]), "anthropic")
    for format in ("anthropic", "gemini", CHAT):
        visit(f"/task?id=t&format={format}")
        page.get_by_text("1 tool call").click()
        expect(page.locator(".file[data-size='7 × 9']")).to_have_count(2)
        sent = page.locator(".model-side .file[data-size='8 × 9']")
        expect(sent).to_contain_text(f"{len(found)} Bytes")
        expect(page.locator("main")).not_to_contain_text("iVBOR")
    with page.expect_download() as download:
        sent.click()
    assert download.value.suggested_filename == "attachment.png"
    assert download.value.path().read_bytes() == found


@pytest.mark.parametrize("how", ["retract", "redact", "gate", "erase"])
def test_media_is_no_longer_served_once_it_is_hidden(how, client, admin, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('drawing')")
    svg = {"inline_data": {"mime_type": "image/svg+xml", "data": b64encode(b"<svg/>").decode()}}
    admin.append("t", user("Draw"))
    admin.append("t", {"role": "model", "parts": [svg]}, "gemini", meta={"message_type": "drawing"})
    path = re.search(r'href="(/task/media[^"]*)', client.get("/task?id=t").text)[1]
    served = client.get(path := path.replace("&amp;", "&"))
    assert (served.data, served.mimetype) == (b"<svg/>", "application/octet-stream")
    if how == "gate":
        db.execute("DELETE FROM turnlog.allowed_types")
    else:
        getattr(admin, how)("t", *([] if how == "erase" else [2]))
    assert client.get(path).status_code == 404


def test_a_sub_agent_appears_when_it_is_spawned_and_links_to_its_parent(page, visit, store):
    store.describe("t", title="The parent")
    store.append("t", [user("Go"), *calls(CHAT, "c")])
    visit("/task?id=t")
    expect(page.get_by_role("status")).to_have_text("live")
    store.spawn("t", store.open_calls("t")[0].call, "child", user("Look"), queued=False)
    page.locator(".subtask").get_by_role("link", name="open").click()
    page.get_by_role("link", name="The parent").click()
    expect(page.locator("h1")).to_contain_text("The parent")
    visit("/?q=child")
    expect(page.locator(".list > a")).to_contain_text("sub-agent")


def test_a_lapsed_lease_shows_without_an_event_and_a_failure_has_its_detail(page, visit, store):
    store.submit("t", user("Hi"), "q")
    attempt = store.claim("w", 600).attempt
    store.delta("t", "Hel", attempt=attempt)
    visit("/task?id=t")
    expect(page.locator(".user-side .tag")).to_have_text(["running", "streaming"])
    store.renew("t", "q", attempt, 2.5)
    expect(page.locator(".user-side .tag")).to_have_text(["lease lapsed"] * 2)
    expect(page.locator(".turn")).to_contain_text("Its worker has gone silent")
    attempt = store.claim("another", 600).attempt
    store.fail("t", "q", attempt, step="handler", reason="overloaded", detail={"status": 529})
    expect(page.locator(".failure")).to_contain_text(["handler", "overloaded", '"status": 529'])
    expect(page.get_by_text("in the worker's log")).to_be_visible()
    expect(page.get_by_text("This is the whole context")).to_be_visible()


def test_the_waiting_states_are_named_and_the_list_has_a_filter(page, visit, store):
    attempts = {}
    for task in ("postponed", "handed", "approval", "lapsed", "failed", "retried"):
        store.submit(task, user("Hi"), "q")
        attempts[task] = store.claim("w", 600, task_id=task).attempt
    store.postpone("postponed", "q", attempts["postponed"], 600, reason="rate limit")
    for task in ("handed", "approval"):
        store.append(task, calls(CHAT, "c"), attempt=attempts[task])
    store.hand_off("handed", store.open_calls("handed")[0].call, attempts["handed"])
    store.proceed("handed", "q", attempts["handed"])
    asked = [store.open_calls("approval")[0].call]
    store.request_approval("approval", "q", attempts["approval"], asked)
    store.renew("lapsed", "q", attempts["lapsed"], 0.001)
    for task in ("failed", "retried"):
        store.fail(task, "q", attempts[task])
    store.retry("retried")
    store.append("timer", user("Remind me"))
    store.wake("timer", "Remind them.", datetime(2100, 1, 1, tzinfo=UTC))
    store.wake("note", "Say good morning.")

    for task, words in {
        "postponed": "The last try failed: rate limit",
        "handed": "the result of a call that was handed off",
        "approval": "approve or deny",
        "timer": "A timer will open this turn. Due at 2100-01-01 00:00:00 UTC.",
        "note": "waits for a worker",
    }.items():
        visit(f"/task?id={task}")
        expect(page.locator(".turn")).to_contain_text(words)
    expect(row(page, "Say good morning.")).to_have_attribute("data-reason", "model_only")
    visit("/queue")
    assert sorted(page.locator("td .tag").all_inner_texts()) == [
        *("handed off", "lease lapsed", "needs approval", "postponed"),
        *("ready", "ready", "scheduled"),
    ]
    visit("/")
    for only, task in (("failed", "failed"), ("stuck", "lapsed")):
        page.get_by_label("Only").select_option(only)
        page.get_by_role("button", name="Search").click()
        expect(page.locator(".list b")).to_have_text([task])


def test_a_search_finds_an_id_and_a_title_and_shows_a_hit_in_a_long_message(page, visit, store):
    store.describe("Order-4711", title="A late parcel")
    store.append("Order-4711", user("Hi"))
    store.append("long", [user("filler\n" * 2000 + "Needle\n" + "more\n" * 200), assistant("Yes")])
    for words in ("order-47", "LATE parcel"):
        visit(f"/?q={words}")
        expect(page.locator(".list b")).to_have_text(["A late parcel"])
    visit("/?q=needle")
    page.locator(".list mark").click()
    expect(page.locator(".focus mark")).to_have_text("Needle")
    expect(page.locator(".focus mark")).to_be_in_viewport()


def test_on_a_phone_tables_scroll_and_no_page_does(page, visit, store):
    seq = plan_a_trip(store)
    store.submit("trip", user("Hi"))
    page.set_viewport_size({"width": 390, "height": 800})
    for path in ("/", "/task?id=trip", f"/task?id=trip&seen_by={seq}", "/queue", "/usage"):
        visit(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        for table in page.locator("table").all():
            last = table.locator("th").last
            table.hover(position={"x": 9, "y": 9})
            page.mouse.wheel(1000, 0)
            expect(last).to_be_in_viewport(ratio=0.9)
