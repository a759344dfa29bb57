"""`redact` follows a message's words into titles and sub-agents."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.agent.steps import asked, called
from tests.support.checks import held
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, calls, shown, user

SECRET = "My card is 41x11 1111,\nplease keep it"


@pytest.mark.parametrize(
    "title",
    [
        SECRET,
        "My card is 41x11 1111, ple…",
        "my card is 41x11...",
        f'Re: "{SECRET}"',
        "card is 41x11",
    ],
)
def test_a_title_that_repeats_the_message_goes_and_the_owner_stays(store, admin, db, title):
    store.append("t", user(SECRET))
    store.describe("t", owner="ann", title=title, pinned=True, folder="please keep")
    admin.redact("t", 1)
    [task] = store.tasks("ann")
    assert task.title is None
    assert task.details == {"owner": "ann", "pinned": True, "folder": "please keep"}
    assert tables_holding(db, "41x11") == []


def test_an_earlier_title_goes_from_the_log_and_an_innocent_one_stays(store, admin, db):
    store.describe("t", owner="ann", title=SECRET, first_words=SECRET)
    store.describe("t", title="card")
    admin.redact("t", store.append("t", user(SECRET)).seq)
    assert [task.details for task in store.tasks()] == [{"owner": "ann", "title": "card"}]
    assert tables_holding(db, "41x11") == []


def spawn(store, task, child, text, arguments="{}"):
    claim = store.claim("w", task_id=task)
    made = calls("openai_chat", child, arguments=arguments)
    store.append(task, made, attempt=claim and claim.attempt)
    store.spawn(task, store.open_calls(task)[-1].call, child, user(text))


def test_sub_agents_at_any_depth_lose_what_they_were_told_of_it(store, admin, db):
    store.append("t", user(SECRET))
    spawn(store, "t", "innocent", "Find trains")
    spawn(store, "innocent", "grandchild", f"Check this: {SECRET}")
    spawn(store, "t", "child", SECRET)
    store.describe("innocent", title=SECRET)
    admin.redact("t", 1)
    assert tables_holding(db, "41x11") == []
    assert shown(store, "innocent") == [("user", "Find trains")]
    assert [entry.task_id for entry in store.queue()] == ["innocent"]


def test_redacting_a_call_reaches_the_errand_that_its_arguments_were(store, admin, db):
    store.append("t", user("q"))
    spawn(store, "t", "child", SECRET, json.dumps({"errand": SECRET}))
    admin.redact("t", 2)
    assert tables_holding(db, "41x11") == []


@pytest.mark.parametrize("versions", [10, 100])
def test_a_question_goes_from_every_version_of_its_turn(store, admin, db, versions):
    turn = store.append("t", user(SECRET)).turn_id
    for _ in range(versions - 1):
        store.append("t", assistant("a"))
        turn = store.regenerate("t", turn).turn_id
    assert admin.redact("t", 1) == versions
    assert tables_holding(db, "41x11") == []


def test_a_tool_whose_result_is_redacted_does_not_run_again(store, admin):
    store.submit("t", user("q"))
    claim = store.claim("worker")
    store.append("t", calls("openai_chat", "a"), attempt=claim.attempt)
    admin.redact("t", store.answer("t", store.open_calls("t")[0].call, SECRET).seq)
    told = store.proceed("t", claim.turn_id, claim.attempt)
    assert told.action == "reply"
    assert "has been removed" in told.context["messages"][-1]["content"]


def test_a_failure_a_postponement_and_a_scheduled_note_that_quote_it_go(store, admin, db):
    store.postpone(*held(asked(store, SECRET)), 0, reason=f"429 for {SECRET}")
    store.fail(*held(store.claim("worker")), reason="400", detail=f"invalid: {SECRET}")
    store.wake("t", f"Follow up: {SECRET}", datetime.now(UTC) + timedelta(days=1))
    admin.redact("t", 1)
    assert not tables_holding(db, "41x11")


def test_a_sub_agent_s_redacted_failure_leaves_its_parent_s_result(store, admin, db):
    [call] = called(store, asked(store), "a")
    store.spawn("t", call, "child", user("Help"), wait=True)
    failure = store.fail(*held(store.claim("worker")), reason=SECRET)
    admin.redact("child", failure.seq)
    assert not tables_holding(db, "41x11")
