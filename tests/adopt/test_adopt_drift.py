"""Each way in which xagent's two tables can disagree."""

import json
from datetime import timedelta

import pytest

from tests.support.xagent import FAILED, START, TICK, Xagent, sent, shown

pytestmark = pytest.mark.fresh_database

FILE = {"file_id": "f1", "name": "a.png", "size": 3, "type": "image/png"}
APPENDIX = "\n\n\nPlease answer the following questions:\n- Sure"


@pytest.fixture(params=[0, -3600], ids=["one clock", "two clocks"])
def old(db, dsn, request):
    source = Xagent(db, dsn)
    source.skew = timedelta(seconds=request.param)
    return source


def test_a_task_without_traces_keeps_its_chat_and_its_times(old, store):
    old.answer("Welcome", only="chat")
    old.user("hi", "t1", only="chat")
    old.answer("hello", only="chat")
    assert len(old.drift()["traces_purged"]) == 3
    old.adopt()
    assert shown(store) == ["a:Welcome", "u:hi", "a:hello"]
    assert [(line.created_at - START) / TICK for line in store.messages("1")] == [0, 1, 2]


def test_history_older_than_the_chat_table_is_kept_though_its_text_repeats(old, store):
    for answer, only in (("one", "trace"), ("two", "trace"), ("three", None), ("four", "chat")):
        old.user("next", only=only)
        old.answer(answer, only=only)
    old.adopt()
    assert shown(store) == [
        x for a in ("one", "two", "three", "four") for x in ("u:next", f"a:{a}")
    ]


@pytest.mark.parametrize("sides", [("trace", "chat"), ("chat", "trace")])
@pytest.mark.parametrize("second_user", [None, "like its answer"])
def test_equal_answers_of_separate_turns_are_never_merged(old, store, sides, second_user):
    old.user("a", "t1")
    old.answer("OK", only=sides[0])
    old.user("b", "t2", only=second_user and sides[1])
    if not second_user:
        old.trace("react_task_start")
    old.answer("OK", only=sides[1])
    old.adopt()
    assert shown(store) == ["u:a", "a:OK", "u:b", "a:OK"]


def test_a_turn_id_that_only_the_trace_has_is_used(old, store):
    old.chat("user", "Sum it")
    old.trace("user_message", {"message": "Sum it\n\n## FILES", "turn_id": "t1", "files": [FILE]})
    old.exchange("add", 3, turn_id="t1")
    old.answer("3")
    old.adopt()
    assert sent(store) == ["u:Sum it", "call:add", "t:3", "a:3"]
    assert (store.messages("1")[0].turn_id, store.messages("1")[0].attachments) == ("t1", [FILE])


def test_duplicate_chat_rows_stay_and_are_reported(old, store):
    old.user("hi", "t1")
    twin = old.chat("user", "hi")
    old.answer("hello")
    assert old.drift()["duplicate_chat"] == [f"task_chat_messages/{twin}"]
    old.adopt()
    assert shown(store) == ["u:hi", "u:hi", "a:hello"]


@pytest.mark.parametrize("new_event_id", [False, True])
@pytest.mark.parametrize("turn_id", [None, "t1"])
def test_duplicate_traces_count_once_however_late_they_were_written(
    old, store, new_event_id, turn_id
):
    rows = [old.user("a", turn_id), *old.exchange("f", 1, "tool_call_0", turn_id=turn_id)]
    rows.append(old.answer("b"))
    old.user("c", "t2")
    for row in rows:
        old.duplicate(row, new_event_id)
    assert len(old.drift()["duplicate_trace"]) == 4
    old.adopt()
    assert sent(store) == ["u:a", "call:f", "t:1", "a:b", "u:c"]


def test_one_event_id_on_different_rows_is_no_duplicate(old, store):
    old.trace("user_message", {"message": "a"}, event_id="same")
    old.trace("ai_message", {"content": "b"}, event_id="same")
    old.adopt()
    assert shown(store) == ["u:a", "a:b"]


def test_the_chat_row_wins_and_the_losing_text_is_a_trace(old, store, db):
    old.chat("user", "typed", turn_id="t1", attachments="null")
    old.trace("user_message", {"message": "prompt", "turn_id": "t1", "attachments": [FILE]})
    loser = old.trace("ai_message", {"content": "draft"})
    old.chat("assistant", "final")
    assert {"text_differs", "attachments_differ"} <= old.drift().keys()
    old.adopt()
    assert sent(store) == shown(store) == ["u:typed", "a:final"]
    assert store.messages("1")[0].attachments is None
    copy = db.execute(
        """SELECT data #>> '{data,content}', meta ->> 'fate', turn_id FROM turnlog.trace_events
           WHERE event_type = 'trace.xagent.trace_events' AND (data ->> 'id')::int = %s""",
        [loser],
    )
    assert copy.fetchall() == [("draft", "merged", "t1")]


def test_a_gated_row_stays_gated_until_its_type_is_allowed(old, store, db):
    old.user("a", "t1")
    old.trace("ai_message", {"content": "raw"})
    old.chat("assistant", "raw", "never_seen_before", attachments=[FILE])
    old.adopt()
    assert sent(store) == shown(store) == ["u:a", f"a:{FAILED}"]
    assert store.messages("1")[1].attachments is None
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('never_seen_before')")
    assert shown(store) == ["u:a", "a:raw"]


def test_a_failure_in_the_chat_beats_a_success_in_the_trace(old, store):
    old.user("a", "t1")
    old.trace("ai_message", {"content": "done"})
    old.chat("assistant", FAILED, "task_failure")
    old.user("b", "t2")
    old.trace("task_error_general", {"error_message": "secret"})
    assert len(old.drift()["outcome_differs"]) == 2
    old.adopt()
    assert shown(store) == ["u:a", f"a:{FAILED}", "u:b"]
    assert [line.turn_ending for line in store.messages("1")] == ["failed", None, "completed"]


def test_a_turn_may_fail_and_then_be_answered(old, store):
    old.chat("assistant", FAILED, "task_failure")
    old.user("a", "t1")
    old.chat("assistant", "a traceback", "task_failure")
    old.answer("b")
    old.adopt()
    assert shown(store) == [f"a:{FAILED}", "u:a", f"a:{FAILED}", "a:b"]


def test_a_message_sent_while_an_answer_is_saved_does_not_double_it(old, store):
    old.user("a", "t1")
    old.trace("ai_message", {"content": "b"})
    old.user("wait", "t2")
    old.chat("assistant", "b")
    assert "order_differs" in old.drift()
    old.adopt()
    assert shown(store) == ["u:a", "u:wait", "a:b"]


def test_chat_ids_decide_the_order_and_turn_ids_the_place_of_tools(old, store):
    old.user("a", "t1", only="chat")
    old.chat("user", "b", turn_id="t2", created_at=None)
    old.user("b", "t2", only="trace")
    old.user("a", "t1", only="trace")
    old.exchange("for_b", 2, turn_id="t2")
    old.exchange("for_a", 1, turn_id="t1")
    old.adopt()
    assert sent(store) == ["u:a", "call:for_a", "t:1", "u:b", "call:for_b", "t:2"]


def test_sub_agents_and_odd_rows_stay_out_of_both_views(old, store, db):
    old.user("a", "t1")
    old.trace("user_message", {"message": "delegated"}, build_id="b1")
    old.trace("tool_execution_start", {"tool_name": "f"}, build_id="b1")
    old.trace("action_end_compact", {"summary": "s", "watermark_message_id": 1}, build_id="b1")
    old.trace("ai_message", {"content": "audit", "__audit_only__": True})
    old.trace("ai_message", {"_serialization_error": "x", "content": "stub"})
    old.trace("ai_message", ["an array"])
    old.trace("ai_message", {"content": {"not": "text"}})
    old.trace("tool_execution_start", {"tool_name": ["f"]})
    old.trace("agent_progress", {"message": "working"})
    old.trace("agent_message", {"message": "hidden", "visible": False})
    old.trace("Made up: type", {"message": "?", "deep": json.loads("[" * 300 + "]" * 300)})
    old.chat("system", "a note", interactions='[1e999, "\\u0000 \\ud800"]')
    counts = {kind: len(rows) for kind, rows in old.drift().items() if kind != "clocks_differ"}
    assert counts == {"sub_agent": 3, "audit_only": 1, "unreadable": 4, "unknown_type": 2}
    old.adopt()
    assert sent(store) == shown(store) == ["u:a"]
    copies = "SELECT count(*) FROM turnlog.trace_events WHERE event_type LIKE 'trace.xagent.%'"
    assert db.execute(copies).fetchone() == (14,)


def test_a_trace_from_before_jsonb_may_hold_what_text_cannot(old, store, db):
    db.execute("ALTER TABLE trace_events ALTER data TYPE json")
    old.user("a\0b", "t\0", only="trace")
    old.exchange("f", "\ud800", turn_id="t\0")
    old.adopt()
    assert sent(store) == ["u:a\ufffdb", "call:f", "t:\ufffd"]


def test_attachments_that_jsonb_refuses_carry_over(old, store):
    old.chat("user", "", turn_id="~7", attachments='[{"name": "a\\u0000b"}]')
    old.adopt()
    assert store.messages("1")[0].attachments == [{"name": "a\ufffdb"}]


@pytest.mark.parametrize("source_event_id", ["q", "points at nothing", None])
def test_a_question_is_shown_once_with_its_interactions(old, store, source_event_id):
    asked = [{"type": "confirm", "label": "Sure"}]
    old.user("a", "t1")
    old.trace("agent_message", {"message": "Go?", "expect_response": True}, event_id="q")
    old.chat(
        "assistant",
        "Go?" + APPENDIX,
        "question",
        interactions=asked,
        source_event_id=source_event_id,
    )
    assert ("question_unlinked" in old.drift()) == (source_event_id != "q")
    old.adopt()
    assert shown(store) == ["u:a", "a:Go?" + APPENDIX]
    assert store.messages("1")[1].interactions == asked


def test_tool_rows_pair_whatever_is_missing_or_out_of_order(old, store):
    old.user("a", "t1")
    old.tool("end", "early", "c1", result=1)
    old.tool("start", "early", "c1")
    old.tool("end", "startless", "c2", result=2)
    old.exchange("poll", 3, "tool_call_0", turn_id="t1")
    old.exchange("poll", 3, "tool_call_0", turn_id="t1")
    old.exchange("stray", 4, "c3", turn_id="withdrawn")
    old.tool("start", "broken", "c4")
    old.tool("failed", "broken", "c4", error="secret", error_type="Boom")
    old.tool("start", "stopped", "c5")
    old.tool("end", "stopped", "c5", interrupted=True)
    old.exchange("final_answer", {}, "c6")
    old.tool("start", "endless", "c7")
    assert {kind for kind in old.drift() if kind.startswith("tool")} == {
        *("tool_end_first", "tool_without_start", "tool_without_end"),
        *("tool_id_reused", "tool_without_turn"),
    }
    old.adopt()
    assert [(call.name, call.state) for call in store.tool_calls("1")] == [
        *((name, "answered") for name in ("early", "poll", "poll", "stray")),
        ("broken", "error"),
        ("stopped", "error"),
        ("endless", "open"),
    ]
    assert 't:{"success":false,"status":"failed","error_type":"Boom"}' in sent(store)


@pytest.mark.parametrize("ids", [{}, {"invocation_id": "i1"}])
def test_a_settlement_replaces_the_waiting_result(old, store, ids):
    old.user("pay", "t1")
    old.tool("start", "pay", turn_id="t1", **ids)
    old.tool("end", "pay", turn_id="t1", success=False, status="waiting_for_user", **ids)
    old.user("yes", "t2")
    old.exchange("pay", "paid", turn_id="t2", settlement_delivery=True, **ids)
    old.adopt()
    assert sent(store) == ["u:pay", "call:pay", "t:paid", "u:yes"]


def test_tools_without_a_turn_id_find_a_turn_whose_user_trace_was_lost(old, store):
    old.user("a", "t1")
    old.exchange("f", 1)
    old.answer("b")
    old.user("c", only="chat")
    old.exchange("g", 2)
    old.answer("d", only="chat")
    old.adopt()
    assert sent(store) == ["u:a", "call:f", "t:1", "a:b", "u:c", "call:g", "t:2", "a:d"]


@pytest.mark.parametrize(("watermark", "summarised"), [(1, 0), (2, 2), (3, 2), (4, 4)])
def test_a_summary_covers_only_whole_turns_under_its_watermark(old, store, watermark, summarised):
    for number in "123":
        old.user(f"q{number}", f"t{number}")
        old.answer(f"a{number}")
    old.trace("action_end_compact", {"summary": "so far", "watermark_message_id": watermark})
    old.trace("action_end_compact", {"strategy": "truncate"})
    old.adopt()
    assert sum(line.summarised for line in store.messages("1")) == summarised


def test_a_watermark_at_a_withdrawn_row_still_covers_what_is_below_it(old, store, db):
    old.user("a", "t1")
    old.answer("b")
    withdrawn = old.chat("user", "oops", turn_id="t2")
    db.execute("DELETE FROM task_chat_messages WHERE id = %s", [withdrawn])
    old.user("c", "t3")
    old.trace("action_end_compact", {"summary": "so far", "watermark_message_id": withdrawn})
    assert "watermark_lost" in old.drift()
    old.adopt()
    assert [line.summarised for line in store.messages("1")] == [True, True, False]
