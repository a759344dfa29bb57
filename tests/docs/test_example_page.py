"""The page of docs/example, in a real browser."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.durable import PATIENCE_SECONDS
from tests.support.talk import said, shown, story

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
        self.page.get_by_role("button", name=name).click()

    def shows(self, kind, *texts):
        expect(self.page.locator(f"main .{kind}")).to_have_text(list(texts), **PATIENTLY)

    def call_states(self):
        return self.page.locator(".call").evaluate_all("calls => calls.map(c => c.dataset.state)")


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
    words = chat.page.locator(".assistant").inner_text().split()
    chat.shows("assistant", reply_through(f"w{len(words) + 3}"))

    chat.press("Stop")
    expect(chat.page.locator("output")).to_have_text("Stopped.", **PATIENTLY)
    _, partial = store.messages(chat.id)
    assert partial.status == "interrupted"
    chat.shows("assistant", partial.content)
    assert shown(store, chat.id) == said(store.context(chat.id))

    with chat.page.expect_response(re.compile("/events$")):
        chat.press("Regenerate")
    chat.shows("assistant", reply_through("w1"))
    assert len(store.versions(chat.id, partial.turn_id)) == 2
    assert admin.verify() == []


@pytest.mark.parametrize(("decision", "state"), [("Approve", "answered"), ("Deny", "denied")])
def test_a_refund_waits_through_a_reload_for_the_users_decision(
    chat, start, store, decision, state
):
    start("worker.py", "--delay=0.02")
    chat.send("Refund order 7")
    for _ in range(2):
        chat.shows("call", "look_up", re.compile(r'^refund {"order": 7}ApproveDeny$'))
        chat.page.reload()
    assert [call.approval for call in store.open_calls(chat.id)] == ["asked"]

    chat.press(decision)
    while store.queue(chat.id):
        time.sleep(0.05)
    chat.shows("assistant", store.messages(chat.id)[-1].content)
    chat.shows("call", "look_up", "refund")
    assert chat.call_states() == ["answered", state]
    assert ("Refunded order 7." in store.context_json(chat.id)) == (decision == "Approve")


def test_writing_again_withdraws_the_request_for_approval(chat, start):
    first = start("worker.py", "--delay=0")
    chat.send("Refund order 7")
    chat.shows("call", "look_up", re.compile("ApproveDeny$"))
    first.kill()  # so that the page is following before the new turn is claimed
    chat.send("Never mind")
    chat.shows("user", re.compile("^Refund"), re.compile("^Never mind"))
    start("worker.py", "--delay=0")
    chat.shows("assistant", "You said: Never mind")
    assert chat.call_states() == ["answered", "error"]


def test_a_message_during_a_tool_steers_the_next_step(chat, start, store):
    start("worker.py", "--delay=0.5")
    chat.send("Refund order 7")
    chat.shows("call", "look_up")
    chat.send("Wait")
    chat.shows("assistant", "You said: Wait")
    assert chat.call_states() == ["answered"]
    assert story(store.context(chat.id))[2:4] == [
        ("result", "look_up_7", "Order 7 can be refunded."),
        ("user", "Wait"),
    ]


def test_markup_stays_text_and_another_visitor_sees_none_of_it(chat, start, browser, web):
    text = '<img src=x onerror="document.title=1"></p><script>document.title=2</script> &lt; é😀'
    start("worker.py", "--delay=0.1")
    chat.send(text)
    for _ in ("as it streams", "from the snapshot"):
        chat.shows("assistant", f"You said: {text}")
        chat.shows("user", f"{text}Regenerate")
        assert chat.page.locator("main :not(p, button)").count() == 0
        assert chat.page.title() == "turnlog chat"
        chat.page.reload()

    with browser.new_context() as elsewhere:
        other = Chat(elsewhere.new_page(), web.base_url)
        other.send("Hi")
        other.shows("assistant", "You said: Hi")
        other.shows("user", "HiRegenerate")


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
