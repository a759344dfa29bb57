"""The UI's side: pages, the conversation list, calls, reasoning and the live feed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import anyio
import pytest

from tests.support.checks import (
    chat,
    every_format,
    held,
    lapse,
)
from tests.support.talk import assistant, calls, result, user
from turnlog import AsyncStore, Changes, InvalidInput, Store

ENABLE_NOTIFY = "ALTER TABLE turnlog.trace_events ENABLE TRIGGER notify"
# With notifications on, the poll is so long that only a wake-up can end the wait.
WAYS_TO_FOLLOW = pytest.mark.parametrize(
    ("notify", "options"),
    [
        (False, {"poll": 0.01}),
        (False, {"poll": 0.01, "listen": True}),
        pytest.param(
            True,
            {"poll": 120, "listen": True},
            marks=pytest.mark.not_on_citus("NOTIFY stays on the worker"),
        ),
    ],
    ids=["polling", "listening in vain", "notified"],
)


@pytest.fixture
def ui(dsn_as):
    with Store(dsn_as("turnlog_ui")) as opened:
        yield opened


class Browser:
    """Knows only what the feed has told it."""

    def __init__(self, ui):
        self.ui, self.rows, self.cursor = ui, {}, 0

    def catch_up(self):
        changes = self.ui.changes("t", self.cursor)
        for position in changes.remove:
            self.rows.pop(position, None)
        self.rows |= {message.position: message for message in changes.redraw}
        self.cursor = changes.cursor
        return [self.rows[position] for position in sorted(self.rows)]


def contents(messages):
    return [message.content for message in messages]


@pytest.mark.parametrize("size", [1, 3, 8, 9])
def test_pages_cover_the_conversation_once_in_either_direction(store, ui, size):
    chat(store, 1, 2, 3, 4)
    store.append("t", assistant("late"), turn_id="1")
    store.retract("t", 4)
    forwards, backwards = [], []
    while page := ui.messages("t", after=forwards[-1].position if forwards else None, first=size):
        assert len(page) == min(size, 8 - len(forwards))
        forwards += page
    while page := ui.messages("t", before=backwards[0].position if backwards else None, last=size):
        assert len(page) == min(size, 8 - len(backwards))
        backwards[:0] = page
    assert contents(forwards) == ["q1", "a1", "late", "q2", "q3", "a3", "q4", "a4"]
    assert backwards == forwards


def test_a_page_lies_strictly_between_its_positions(store, ui):
    chat(store, 1, 2, 3)
    rows = ui.messages("t")
    between = {"after": rows[0].position, "before": rows[4].position}
    assert ui.messages("t", **between) == rows[1:4]
    assert ui.messages("t", **between, last=2) == rows[2:4]
    assert ui.messages("unknown") == []


@pytest.mark.parametrize("page", [{"first": -1}, {"last": -1}, {"first": 1, "last": 1}])
def test_an_impossible_page_is_refused(ui, page):
    with pytest.raises(InvalidInput):
        ui.messages("t", **page)


def test_attachments_and_interactions_reach_the_user_and_not_the_model(store, ui):
    meta = {"attachments": [{"name": "a.pdf"}], "interactions": [{"type": "confirm"}]}
    store.append("t", user("q"), meta=meta)
    [row] = ui.messages("t")
    assert {"attachments": row.attachments, "interactions": row.interactions} == meta
    assert store.context("t") == {"messages": [user("q")]}


def test_the_conversation_list_is_latest_first_and_pages(store, ui):
    for task, owner in zip("abc", ["ann", "bob", "ann"], strict=True):
        store.describe(task, owner=owner, title=task.upper())
    chat(store, 1, task_id="a")
    assert [(t.task_id, t.owner, t.title, t.last_seq, t.preview) for t in ui.tasks()] == [
        ("a", "ann", "A", 3, "a1"),
        ("c", "ann", "C", 1, None),
        ("b", "bob", "B", 1, None),
    ]
    assert [task.task_id for task in ui.tasks("ann")] == ["a", "c"]
    page = ui.tasks(max_rows=2)
    assert page + ui.tasks(before=page[-1]) == ui.tasks()


def test_a_description_changes_only_what_it_names(store, ui):
    store.describe("t", owner="ann", title="Old", pinned=True)
    store.describe("t", title="New", folder="work")
    [task] = ui.tasks()
    assert (task.owner, task.title) == ("ann", "New")
    assert (task.details["pinned"], task.details["folder"]) == (True, "work")


def test_the_preview_never_shows_what_was_hidden(store, ui):
    chat(store, 1)
    store.retract("t", 2)
    assert ui.tasks()[0].preview == "q1"


@every_format
def test_tool_calls_lists_names_and_states_in_their_place(store, ui, format):
    store.append("t", [user("q"), *calls(format, "a", "b", name="search")], format)
    answer = store.append("t", result(format, "b", "r"), format)
    store.append("t", assistant("a"), format)
    listed = ui.tool_calls("t")
    assert [(c.name, c.state, c.result_seq) for c in listed] == [
        ("search", "open", None),
        ("search", "answered", answer.seq),
    ]
    question, reply = ui.messages("t")
    assert all(question.position < call.position < reply.position for call in listed)


def test_a_call_whose_result_is_an_error_says_so(store, ui):
    failure = result("anthropic", "a", "boom")
    failure["content"][0]["is_error"] = True
    store.append("t", [user("q"), *calls("anthropic", "a"), failure], "anthropic")
    assert [call.state for call in ui.tool_calls("t")] == ["error"]


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("openai_chat", assistant("a") | {"reasoning_content": "Hmm."}),
        ("anthropic", assistant([{"type": "thinking", "thinking": "Hmm.", "signature": "s"}])),
        (
            "openai_responses",
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        ),
    ],
)
def test_reasoning_is_readable_once_until_it_is_retracted(store, format, message):
    store.append("t", user("q"), format)
    store.delta("t", "Hm", kind="reasoning")
    receipt = store.append("t", message, format)
    assert [(r.content, r.streamed) for r in store.reasoning("t")] == [("Hmm.", False)]
    store.retract("t", receipt.seq)
    assert store.reasoning("t") == []


def test_changes_holds_only_what_changed(store, ui):
    chat(store, 1, 2)
    cursor = ui.changes("t").cursor
    assert ui.changes("t", cursor) == Changes([], [], cursor)
    store.delta("t", "Hel")
    changes = ui.changes("t", cursor)
    assert (contents(changes.redraw), changes.remove) == (["Hel"], [])
    hidden = ui.messages("t")[1]
    store.retract("t", hidden.seq)
    changes = ui.changes("t", changes.cursor)
    assert (changes.redraw, changes.remove) == ([], [hidden.position])


def eventful_day(store, db):
    """Yields after each step of a conversation in which everything happens."""
    yield store.submit("t", user("q1"), "1")
    yield (claim := store.claim("w"))
    yield store.delta("t", "Hel", attempt=claim.attempt)
    yield store.submit("t", user("q2"), "2")
    yield lapse(store, claim)
    yield (claim := store.claim("w"))
    yield store.delta("t", "He", attempt=claim.attempt)
    yield store.delta("t", "llo", attempt=claim.attempt)
    yield (reply := store.append("t", assistant("Hello"), attempt=claim.attempt))
    yield store.complete(*held(claim))
    yield (claim := store.claim("w"))
    yield store.delta("t", "draft", attempt=claim.attempt, meta={"message_type": "draft"})
    yield store.fail(*held(claim), step="s", reason="r")
    yield db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    yield store.compact("t", "So far.", "2")
    yield store.retract("t", reply.seq)
    yield chat(store, 3)
    yield store.rewind("t", "2")
    yield chat(store, 4)


def test_a_browser_that_reconnects_at_any_point_ends_with_exactly_the_messages(store, db, ui):
    always, away = Browser(ui), []
    for _ in eventful_day(store, db):
        away.append(Browser(ui))
        assert always.catch_up() == away[-1].catch_up() == ui.messages("t")
    assert contents(ui.messages("t")) == ["q1", "q4", "a4"]
    for browser in away:
        assert browser.catch_up() == ui.messages("t")


@pytest.mark.not_on_citus("NOTIFY stays on the worker")
def test_notifications_are_off_until_enabled_and_carry_only_the_task_id(store, db):
    db.execute("LISTEN turnlog")
    store.append("before", user("q"))
    db.execute(ENABLE_NOTIFY)
    store.append("after", user("q"))
    assert [notice.payload for notice in db.notifies(timeout=60, stop_after=1)] == ["after"]


@WAYS_TO_FOLLOW
def test_follow_yields_changes_as_they_land(store, db, ui, notify, options):
    if notify:
        db.execute(ENABLE_NOTIFY)
    chat(store, 1)
    cursor = ui.changes("t").cursor
    store.append("t", user("q2"))
    with closing(ui.follow("t", cursor, **options)) as feed, ThreadPoolExecutor() as pool:
        assert contents(next(feed).redraw) == ["q2"]
        for piece, text in [("Hel", "Hel"), ("lo", "Hello")]:
            waiting = pool.submit(next, feed)
            chat(store, piece, task_id="another")
            store.delta("t", piece)
            assert contents(waiting.result(60).redraw) == [text]


@WAYS_TO_FOLLOW
@pytest.mark.anyio
async def test_async_follow_yields_changes_as_they_land(store, db, dsn_as, notify, options):
    if notify:
        db.execute(ENABLE_NOTIFY)
    store.append("t", user("q"))
    async with AsyncStore(dsn_as("turnlog_ui")) as ui, aclosing(ui.follow("t", **options)) as feed:
        assert contents((await anext(feed)).redraw) == ["q"]
        for piece, text in [("Hel", "Hel"), ("lo", "Hello")]:
            with anyio.fail_after(60):
                async with anyio.create_task_group() as group:
                    group.start_soon(anyio.to_thread.run_sync, store.delta, "t", piece)
                    assert contents((await anext(feed)).redraw) == [text]
