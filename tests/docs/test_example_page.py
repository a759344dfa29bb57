"""The page of docs/example, in a real browser."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.support.durable import PATIENCE_SECONDS, dsn_of, durable_server, wait_until
from tests.support.talk import said, shown, story
from tests.ui.conftest import PNG

LONG = " ".join(f"w{n}" for n in range(300))
PATIENTLY = {"timeout": PATIENCE_SECONDS * 1000}


class Chat:
    """What a user does with the page, and sees on it."""

    def __init__(self, page, address):
        self.page = page
        page.goto(str(address))
        self.id = page.evaluate("location.hash.slice(1)")

    def send(self, text):
        self.page.get_by_label("Message").fill(text)
        self.press("Send")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def has(self, selector, *texts):
        expect(self.page.locator(selector)).to_have_text(list(texts), **PATIENTLY)

    def shows(self, role, *texts):
        self.has(f"#messages .{role} .text", *texts)

    def calls_are(self, *states):
        self.has(".call .state", *states)

    def comes_to_rest(self):
        expect(self.page.locator("#stop")).to_be_hidden(**PATIENTLY)


def reply_through(word):
    """LONG's echo, at least this far, with no word twice and not yet whole."""
    return re.compile(rf"^You said: {LONG[: LONG.index(word)]}{word}(?!.*\b(w0|w299)\b)")


@pytest.fixture
def chat(page, web):
    return Chat(page, web.base_url)


def test_a_reply_streams_resumes_after_a_reload_and_stops(chat, start, store, admin):
    start("worker.py", "--delay=0.1")
    chat.send(LONG)
    chat.shows("assistant", reply_through("w2"))
    chat.page.reload()
    chat.shows("assistant", reply_through("w2"))
    words = chat.page.locator(".assistant").inner_text().split()
    chat.shows("assistant", reply_through(f"w{len(words) + 3}"))

    chat.press("Stop")
    chat.has("#ending", "Stopped.Retry")
    _, partial = store.messages(chat.id)
    assert partial.status == "interrupted"
    chat.shows("assistant", partial.content)
    assert shown(store, chat.id) == said(store.context(chat.id))

    chat.press("Regenerate")
    chat.has("#ending", "")
    chat.shows("assistant", reply_through("w1"))
    assert [entry.turn_id for entry in store.queue(chat.id)] == [partial.turn_id]
    assert admin.verify() == []


@pytest.mark.parametrize(("decision", "state"), [("Approve", "done"), ("Deny", "denied")])
def test_a_refund_waits_through_a_reload_for_the_users_decision(
    chat, start, store, decision, state
):
    start("worker.py", "--delay=0.02")
    chat.send("Refund order 7")
    for _ in range(2):
        chat.has(".call", re.compile("^look_up"), re.compile('^refund{"order": 7}.*ApproveDeny$'))
        chat.page.reload()
    assert [call.approval for call in store.open_calls(chat.id)] == ["asked"]

    chat.press(decision)
    wait_until(lambda: not store.queue(chat.id))
    chat.shows("assistant", store.messages(chat.id)[-1].content)
    chat.calls_are("done", state)
    assert ("Refunded order 7." in store.context_json(chat.id)) == (decision == "Approve")


def test_a_message_withdraws_the_request_for_approval_unless_it_is_blank(chat, start):
    first = start("worker.py", "--delay=0")
    chat.send("Refund order 7")
    chat.calls_are("done", "needs your approval")
    chat.send(" \n ")
    first.kill()  # so that the page is following before the new turn is claimed
    chat.send("Never mind")
    chat.shows("user", "Refund order 7", "Never mind")
    start("worker.py", "--delay=0")
    chat.shows("assistant", "You said: Never mind")
    chat.calls_are("done", "withdrawn")


@pytest.mark.sweep
def test_a_message_during_a_tool_steers_the_next_step(chat, start, store):
    start("worker.py", "--delay=0.5")
    chat.send("Refund order 7")
    chat.calls_are("running…")
    chat.send("Wait")
    chat.shows("assistant", "You said: Wait")
    chat.calls_are("done")
    assert story(store.context(chat.id))[-3:] == [
        ("result", "look_up_7", "Order 7 can be refunded."),
        ("user", "Wait"),
        ("assistant", "You said: Wait"),
    ]


def test_markup_stays_text_and_another_visitor_sees_none_of_it(chat, start, browser, web):
    text = '<img src=x onerror="document.title=1"></p><script>document.title=2</script> &lt; é😀'
    start("worker.py", "--delay=0.1")
    chat.send(text)
    for _ in ("as it streams", "from the snapshot"):
        chat.shows("assistant", f"You said: {text}")
        chat.shows("user", text)
        assert chat.page.locator(".text *").count() == 0
        assert chat.page.title() == "turnlog chat"
        chat.page.reload()

    with browser.new_context() as elsewhere:
        other = Chat(elsewhere.new_page(), web.base_url)
        other.send("Hi")
        other.shows("assistant", "You said: Hi")
        other.shows("user", "Hi")


def test_an_edit_keeps_its_file_and_the_arrows_lead_back_to_each_version(chat, start):
    start("worker.py", "--delay=0")
    image = {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG)}
    chat.page.locator("#picker").set_input_files(image)
    chat.has("#chosen button", "dot.png ×")
    chat.send("One")
    chat.shows("assistant", "You said: [image_url] One")
    chat.press("Edit")
    chat.send("Two")
    chat.shows("assistant", "You said: [image_url] Two")
    for arrow, text, place in ("Previous", "One", 1), ("Next", "Two", 2):
        chat.press(f"{arrow} version")
        chat.shows("user", text)
        chat.has(".versions", f"‹{place} / 2›")
        expect(chat.page.get_by_alt_text("dot.png")).to_have_js_property("naturalWidth", 1)


def test_retry_takes_a_failure_off_the_page(chat, start):
    start("worker.py", "--delay=0")
    chat.send("Fail")
    chat.shows("assistant", "Task execution failed.")
    chat.page.reload()
    chat.press("Retry")
    chat.shows("assistant", "You said: Fail")
    chat.has("#ending", "")


def test_on_a_phone_text_keeps_its_lines_and_direction_and_the_end_stays_in_view(chat, start):
    start("worker.py", "--delay=0.01")
    chat.page.set_viewport_size({"width": 360, "height": 640})
    text = "שלום\n" * 40 + "x" * 200
    chat.send(text)
    chat.shows("assistant", f"You said: {text}")
    chat.comes_to_rest()
    asked, main = chat.page.locator(".user .text"), chat.page.locator("main")
    assert asked.inner_text() == text
    expect(asked).to_have_css("direction", "rtl")
    wait_until(lambda: main.evaluate("m => m.scrollHeight - m.scrollTop - m.clientHeight") < 2)
    assert main.evaluate("m => [m.scrollTop > 640, m.scrollWidth <= 360]") == [True, True]


def test_a_new_address_in_the_same_tab_is_another_chat(chat, store):
    chat.send("First")
    chat.shows("user", "First")
    with chat.page.expect_event("load"):
        chat.page.evaluate("location.hash = 'other'")
    chat.send("Second")
    chat.shows("user", "Second")
    assert [shown(store, id) for id in (chat.id, "other")] == [
        [("user", "First")],
        [("user", "Second")],
    ]


def test_a_refused_message_returns_to_the_box_and_outlasts_a_reload(chat, admin):
    chat.send("Hi")
    chat.shows("user", "Hi")
    admin.erase(chat.id)
    chat.send("Still there?")
    chat.has("#problem", "This conversation has been deleted.")
    chat.page.reload()
    expect(chat.page.get_by_label("Message")).to_have_value("Still there?")


UNSENT = ("One", "Two", "Three")


def send_in_vain(chat):
    for text in UNSENT:
        chat.send(text)
    chat.has("#unsent .text", *UNSENT)
    chat.has("#problem", re.compile("^The service is not answering. [A-Za-z, ]+.$"))


def they_arrive_in_order(chat):
    chat.shows("user", *UNSENT)
    chat.has("#unsent", "")
    chat.has("#problem", "")


def test_messages_sent_while_the_service_is_down_outlast_their_tab(page, serve):
    service, web = serve()
    chat = Chat(page, web.base_url)
    service.kill()
    service.wait()
    send_in_vain(chat)
    page.goto("about:blank")
    serve(web.base_url.port)
    they_arrive_in_order(Chat(page, f"{web.base_url}#{chat.id}"))


@pytest.mark.not_on_citus("starts a server of its own")
@pytest.mark.sweep
def test_messages_sent_while_the_database_is_down_outlast_a_reload(page, serve):
    with durable_server(fsync="off") as server:
        _, web = serve(dsn=dsn_of(server, "turnlog_service"))
        chat = Chat(page, web.base_url)
        server.stop()
        send_in_vain(chat)
        page.reload()
        chat.has("#unsent .text", *UNSENT)
        server.start()
        they_arrive_in_order(chat)


@pytest.mark.sweep
def test_the_page_outlasts_the_death_of_its_worker_and_its_service(
    page, serve, start, store, admin
):
    service, web = serve()
    chat = Chat(page, web.base_url)
    doomed = start("worker.py", "--lease=2", "--delay=0.2")
    chat.send(LONG)
    chat.shows("assistant", reply_through("w1"))
    doomed.kill()
    service.kill()
    service.wait()

    start("worker.py", "--delay=0")
    serve(web.base_url.port)
    chat.shows("assistant", f"You said: {LONG}")
    assert "delivery_expired" in [event.event_type for event in store.events(chat.id)]
    assert admin.verify() == []
