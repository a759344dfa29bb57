"""Delete leaves nothing of a conversation, lets its id start again, and refuses what comes late."""

import pytest

from tests.support.checks import assert_both_views, chat, exchanges, held
from tests.support.every_event import contents, fill, tables_holding
from tests.support.talk import assistant, calls, response, result, said, system, user
from turnlog import InvalidInput, KeyConflict, NotFound, SeqMismatch, TaskErased, TurnEnded


def test_nothing_of_the_content_is_left(store, db):
    fill(store, "t", "secret")
    assert store.delete("t") is True
    assert tables_holding(db, "secret") == tables_holding(db, "answered") == []
    assert_both_views(store, [])
    for read in (store.events, store.history, store.usage, store.queue, store.tool_calls):
        assert read("t") == []
    assert (store.tasks(), store.claim("w")) == ([], None)
    with pytest.raises(NotFound):
        store.fork("t", "copy")


def test_deleting_what_is_not_there_changes_nothing(admin, db):
    for task in ("deleted", "erased"):
        chat(admin, 1, task_id=task)
    admin.for_tenant("acme").append("theirs", user("q"))
    admin.delete("deleted")
    admin.erase("erased")
    events = contents(db)["trace_events"]
    assert [admin.delete(task) for task in ("absent", "deleted", "erased", "theirs")] == [False] * 4
    assert contents(db)["trace_events"] == events
    assert "absent" not in admin.task_ids()


def test_the_id_starts_again_as_often_as_wanted(admin):
    for n in (1, 3, 5):
        admin.append("t", system("Be brief."), expected_seq=0)
        admin.describe("t", title=f"title {n}")
        chat(admin, n, n + 1)
        admin.regenerate("t", str(n))
        admin.switch("t", str(n))
        admin.rebuild("t")
        assert_both_views(admin, exchanges(n, n + 1))
        assert said(admin.context("t", last_turns=1)) == exchanges(n + 1)
        [task] = admin.tasks()
        assert (task.title, task.created_at) == (f"title {n}", admin.events("t")[0].created_at)
        admin.fork("t", "copy" + str(n))
        assert_both_views(admin, exchanges(n, n + 1), "copy" + str(n))
        assert admin.delete("copy" + str(n))
        assert admin.delete("t")


@pytest.mark.parametrize("restarted", [False, True])
def test_whatever_names_the_old_conversation_is_refused(store, db, restarted):
    unnamed = store.append("t", user("q"), event_id="first")
    asked = store.submit("t", user("q"), "named")
    claim, seen = store.claim("w"), store.context("t")
    store.delete("t")
    if restarted:
        store.submit("t", user("new"))
        assert store.claim("w").attempt > claim.attempt
    late = assistant("too late")
    for error, write in (
        (TurnEnded, lambda: store.append("t", late, attempt=claim.attempt)),
        (TurnEnded, lambda: store.append("t", late, turn_id=unnamed.turn_id)),
        (TurnEnded, lambda: store.append("t", late, seen=seen)),
        (TurnEnded, lambda: store.delta("t", "too late", attempt=claim.attempt)),
        (TurnEnded, lambda: store.renew(*held(claim))),
        (TurnEnded, lambda: store.append_event("t", "trace.x", '"too late"', turn_id="named")),
        (KeyConflict, lambda: store.submit("t", user("too late"), "named")),
        (KeyConflict, lambda: store.append("t", user("too late"), event_id="first")),
        (KeyConflict, lambda: store.append("t", [user("too late"), late], turn_id="named")),
        (SeqMismatch, lambda: store.append("t", user("too late"), expected_seq=seen.seq)),
        (NotFound, lambda: store.retract("t", asked.seq)),
    ):
        with pytest.raises(error):
            write()
    assert tables_holding(db, "too late") == []


def test_what_names_no_turn_cannot_be_the_first_thing_said(store):
    chat(store, 1)
    store.delete("t")
    for write in (
        lambda: store.append("t", assistant("late")),
        lambda: store.append("t", result("openai_chat", "c1", "late")),
        lambda: store.delta("t", "late"),
        lambda: store.fail("t", reason="late"),
        lambda: store.append("t", assistant("late"), turn_id="~0"),
        lambda: store.describe("t", title="late"),
        lambda: store.describe("t", owner="ann", title="late"),
        lambda: store.append_event("t", "trace.x", '"late"'),
        lambda: store.append_event("t", "trace.x", '"late"', turn_id="never opened"),
        lambda: store.append_event("t", "trace.usage", {"text": "late"}),
        lambda: store.append_events("t", [{"event_type": "record", "meta": {"key": "late"}}]),
        lambda: store.compact("t", "late"),
    ):
        with pytest.raises(TurnEnded):
            write()
    assert store.tasks() == store.events("t") == []
    store.append("t", assistant("Welcome"), expected_seq=0)
    assert [message.content for message in store.messages("t")] == ["Welcome"]


def test_what_needs_the_old_messages_finds_none(store, db):
    store.append("t", [user("q"), *calls("openai_chat", "c1")])
    [call] = store.open_calls("t")
    store.delete("t")
    for write in (
        lambda: store.annotate("t", 1, {"note": "too late"}),
        lambda: store.answer("t", call.call, "too late"),
        lambda: store.spawn("t", call.call, "child", user("too late")),
        lambda: store.fork("t", "copy"),
    ):
        with pytest.raises(NotFound):
            write()
    assert tables_holding(db, "too late") == store.tasks() == store.events("t") == []


@pytest.mark.parametrize("expected_seq", [None, 0])
def test_an_owner_and_instructions_may_come_first_and_list_nothing(admin, expected_seq):
    chat(admin, 1)
    admin.delete("t")
    admin.describe("t", owner="ann")
    admin.configure("t", "Be brief.")
    assert admin.tasks() == admin.tasks("ann") == admin.verify("t") == []
    with pytest.raises(TurnEnded):
        admin.describe("t", title="late")
    with pytest.raises(NotFound):
        admin.fork("t", "copy")
    admin.append("t", user("q"), expected_seq=expected_seq)
    admin.describe("t", title="New")
    assert [(task.owner, task.title) for task in admin.tasks("ann")] == [("ann", "New")]
    assert admin.context("t", "anthropic")["system"] == "Be brief."
    assert admin.verify("t") == []


def test_a_late_reply_s_cost_is_counted_once_and_lists_nothing(admin, db):
    admin.append("t", user("q"), turn_id="old")
    admin.delete("t")
    for _ in range(2):
        admin.record_usage("t", response("openai_chat", "too late"), turn_id="old")
    assert db.execute("SELECT sum(input_tokens) FROM turnlog.all_usage").fetchone() == (7,)
    assert tables_holding(db, "too late") == admin.tasks() == admin.verify("t") == []


@pytest.mark.parametrize("restarted", [False, True])
def test_a_list_of_events_can_name_the_read_that_it_rests_on(store, db, restarted):
    def write(text, read_seq):
        question = {"event_type": "message", "data": [user(text)], "read_seq": read_seq}
        store.append_events(
            "t", [question, {"event_type": "task_described", "data": {"title": text}}]
        )

    write("q", 0)
    before = store.records("t").seq
    store.delete("t")
    if restarted:
        chat(store, 1)
    for read_seq in (0, before):
        with pytest.raises(TurnEnded):
            write("too late", read_seq)
    with pytest.raises(InvalidInput, match="read_seq"):
        write("too late", "soon")
    assert tables_holding(db, "too late") == []
    write("new", store.records("t").seq)
    assert [task.title for task in store.tasks()] == ["new"]


def test_a_reader_of_the_old_conversation_keeps_none_of_it(store):
    chat(store, 1)
    context, cursor = store.context("t"), store.changes("t").cursor
    store.delete("t")
    chat(store, 2, 3)
    assert said(store.context("t", held=context)) == exchanges(2, 3)
    assert said(store.context("t", at_seq=context.seq)) == []
    with pytest.raises(TaskErased, match="deleted"):
        store.changes("t", cursor)
    assert store.changes("t", store.changes("t").cursor).redraw == []


def test_erase_removes_what_delete_kept(admin, db):
    chat(admin, 1)
    admin.delete("t")
    admin.erase("t")
    assert contents(db)["retired_ids"] == []
