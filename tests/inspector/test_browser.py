"""`turnlog inspect`, in a browser."""

import os
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.inspector.conftest import row
from tests.inspector.trip import plan_a_trip
from tests.support.talk import assistant, calls, result, user

CHAT = "openai_chat"
HOSTILE = (
    "</p></title></svg>\"'><script>window.ran=1</script><img class=planted src=x "
    "onerror=window.ran=1>{{7*7}}&amp;"
)


def test_from_a_search_to_the_request_that_lacked_the_message(page, visit, store):
    seq = plan_a_trip(store)
    store.append("other", user("Something else"))
    visit("/")
    page.get_by_label("Search").fill("vega")
    page.keyboard.press("Enter")
    expect(page.locator(".list > a")).to_have_count(1)
    page.get_by_text("Three days in Lisbon", exact=True).click()
    expect(page.locator(".focus .model-side")).to_contain_text("I am vegan")
    expect(page.locator(".user-side .aside").last).to_contain_text("I told you")

    page.locator(".user-side").get_by_text("Try the steak house").click()
    expect(page.locator(".headings")).to_contain_text(f"The request behind reply {seq}")
    told = row(page, "by the way").locator(".model-side")
    expect(told).to_have_text("window It is before the window.")
    expect(page.get_by_role("note")).to_contain_text("last_turns 2")
    expect(page.get_by_role("note")).to_contain_text("The prefix broke because the window moved.")
    expect(page.locator("main")).not_to_contain_text("reconstruction")
    if picture := os.environ.get("TURNLOG_SCREENSHOT"):
        page.mouse.move(0, 0)
        page.evaluate("scrollTo(0, 0)")
        page.screenshot(path=picture, full_page=True)


def test_the_format_and_the_window_can_be_chosen(page, visit, store):
    plan_a_trip(store)
    visit("/task?id=trip")
    expect(page.locator("[data-reason=window]")).to_have_count(0)
    page.get_by_label("Format").select_option("gemini")
    page.get_by_label("Last turns").fill("1")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("[data-reason=window]")).to_have_count(4)
    page.get_by_role("link", name="JSON").click()
    expect(page.locator("pre")).to_contain_text("systemInstruction")


def test_steps_and_sub_agents_open(page, visit, store):
    plan_a_trip(store)
    visit("/task?id=trip")
    expect(page.get_by_text("09:41")).to_have_count(0)
    page.get_by_text("2 tool calls").click()
    expect(row(page, "call timetable")).to_contain_text("09:41")
    expect(row(page, "call book_train")).to_have_attribute("data-reason", "no_result")
    page.get_by_text("Find a table near Alfama").click()
    expect(page.locator(".subtask .user-side").first).to_contain_text("Who has a table")
    store.append("tables", user("And at nine?"))
    expect(page.locator(".subtask .user-side").last).to_contain_text("And at nine?")


def test_the_page_follows_the_conversation_and_keeps_a_fold_open(page, visit, store, admin):
    asked = store.append("t", [user("My secret"), *calls(CHAT, "c")])
    visit("/task?id=t")
    page.get_by_text("1 tool call").click()
    expect(row(page, "call look_up")).to_contain_text("outcome is unknown")
    store.append("t", result(CHAT, "c", "found it"))
    expect(page.get_by_text("found it")).to_be_visible()
    for text, shown in (("Hel", "Hel"), ("lo", "Hello")):
        store.delta("t", text)
        expect(page.locator(".user-side .text").last).to_have_text(shown)
    expect(page.get_by_text("found it")).to_be_visible()
    admin.redact("t", asked.first_seq)
    expect(page.get_by_text("My secret")).to_have_count(0)
    store.delete("t")
    expect(page.get_by_role("status")).to_contain_text("Not live")


@pytest.mark.sweep
def test_a_turn_of_2000_steps_is_folded_and_paged(page, visit, store):
    store.append("t", user("Go"))
    for first in range(0, 2000, 200):
        ids = [f"c{n}" for n in range(first, first + 200)]
        store.append(
            "t", [m for id in ids for m in (*calls(CHAT, id), result(CHAT, id, f"<{id}>"))]
        )
    visit("/task?id=t")
    expect(page.locator("div.row[data-key]")).to_have_count(1)
    page.get_by_text("2,000 tool calls").click()
    expect(page.locator(".steps div.row")).to_have_count(100)
    page.get_by_role("button", name="Last").first.click()
    row(page, "<c1999>").get_by_text("its request").click()
    expect(page.locator(".focus")).to_have_attribute("data-reason", "reply")
    expect(page.locator(".focus")).to_be_in_viewport()
    expect(page.get_by_text("<c1998>")).to_be_visible()


def test_a_long_conversation_opens_at_its_end_and_a_long_text_is_clipped(page, visit, store):
    store.append("t", [user(f"m{n}.") for n in range(250)] + [user("x " * 3000 + "the end")])
    visit("/task?id=t")
    expect(page.locator(".pager")).to_contain_text("rows 152 to 251 of 251")
    page.get_by_role("button", name="First").click()
    expect(row(page, "m0.")).to_be_visible()
    visit("/task?id=t&focus=20")
    expect(page.locator(".focus")).to_contain_text("m19.")
    visit("/task?id=t")
    page.get_by_text("2,007 more characters").first.click()
    expect(page.locator(".user-side")).to_contain_text("the end")


def test_the_queue_names_its_stuck_turns(page, visit, store):
    for task in ("running", "lapsed", "parked", "fresh"):
        store.describe(task, title=f"Title of {task}")
        store.submit(task, user("Hi"), f"turn-{task}")
    store.submit("parked", user("Hello?"), "turn-behind")
    store.claim("w", 600, task_id="running")
    store.suspend("parked", "turn-parked", store.claim("w", task_id="parked").attempt)
    store.claim("dead-worker", 0.001, task_id="lapsed")
    visit("/queue")
    expect(page.locator("tbody tr")).to_have_count(5)
    expect(page.locator(".stuck code")).to_have_count(2)
    expect(page.locator(".stuck", has_text="Title of lapsed")).to_contain_text("dead-worker")
    expect(page.locator(".stuck", has_text="turn-parked")).to_contain_text("someone to requeue it")


def test_the_chart_has_a_bar_for_each_day_and_model(page, visit, store):
    now = datetime.now(UTC)
    for ago, model, tokens in ((0, "big", 300), (0, "big", 100), (2, "small", 100), (40, "old", 9)):
        meta = {"model": model, "usage": {"input_tokens": tokens - 5, "output_tokens": 5}}
        store.append_event("t", "trace.cost", {}, meta=meta, created_at=now - timedelta(ago))
    visit("/usage")
    expect(page.locator("figcaption > span")).to_have_text(["big 400", "small 100"])
    small, big = (bar.bounding_box() for bar in page.locator("figure rect").all())
    assert small["x"] < big["x"] and big["height"] == pytest.approx(4 * small["height"])


def test_hostile_text_is_shown_as_text_everywhere(page, visit, store):
    task = f"../{HOSTILE}?#"
    data = f"data:text/html;base64,{b64encode(HOSTILE.encode()).decode()}"
    file = {"type": "file", "file": {"filename": f"{HOSTILE}\r\n.html", "file_data": data}}
    store.describe(task, owner=HOSTILE, title=HOSTILE)
    store.configure(task, HOSTILE)
    words = {"type": "text", "text": f"{HOSTILE} findme \u202eabc \ud800"}
    store.submit(task, user([words, file]), HOSTILE)
    attempt = store.claim(HOSTILE).attempt
    store.append(task, calls(CHAT, HOSTILE, name=HOSTILE, arguments=HOSTILE), attempt=attempt)
    (call,) = store.open_calls(task)
    store.spawn(task, call.call, HOSTILE, user(HOSTILE), queued=False)
    store.answer(task, call.call, HOSTILE)
    listed = [{"handle": f"{HOSTILE}\ud800", "name": [1]}, {"url": "javascript:window.ran=1"}, 7]
    meta = {"model": HOSTILE, "usage": {"input_tokens": 1}, "attachments": listed}
    reply = store.append(task, assistant(HOSTILE), attempt=attempt, meta=meta | {"interactions": 7})
    store.annotate(task, reply.seq, {HOSTILE: HOSTILE})
    store.fail(task, attempt=attempt, step=HOSTILE, detail={HOSTILE: HOSTILE})
    store.wake(task, HOSTILE, datetime.now(UTC) + timedelta(1), f"timer {HOSTILE}")

    def assert_inert():
        expect(page.locator("main")).to_contain_text(HOSTILE)
        expect(page.locator(".planted, main script, [href^=javascript]")).to_have_count(0)
        assert page.evaluate("window.ran") is None

    for path in ("/queue", "/usage", "/?q=findme", f"/?q={quote(HOSTILE)}", "/?only=failed", "/"):
        visit(path)
        assert_inert()
    page.locator(".list > a").click()
    page.get_by_role("button", name="Show").click()
    page.get_by_text("1 tool call").click()
    page.get_by_text("sub-agent").click()
    expect(page.locator(".steps .text")).to_have_text([HOSTILE] * 2)
    expect(page.locator(".subtask .text")).to_have_text([HOSTILE] * 2)
    store.submit(task, user(f"live {HOSTILE}"))
    expect(page.locator(".user-side .text").last).to_have_text(f"live {HOSTILE}")
    expect(page.locator(".user-side .text").first).to_contain_text(r"\u202eabc")
    assert_inert()
    with page.expect_download() as download:
        page.locator(".aside a").first.click()
    assert download.value.path().read_text() == HOSTILE


def test_markup_that_got_into_the_page_could_not_run(page, visit):
    violated = page.evaluate("""() => new Promise((resolve) => {
        addEventListener("securitypolicyviolation", (event) => resolve(event.effectiveDirective));
        const script = document.body.appendChild(document.createElement("script"));
        script.text = "window.ran = 1";
        if (window.ran) resolve("it ran");
    })""")
    assert violated == "script-src-elem"
