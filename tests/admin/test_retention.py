"""Conversations go by age or by owner, and what they cost stays on the bill."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import psycopg
import pytest

from tests.support.checks import every_format, wait_until_blocked_by
from tests.support.command import runner
from tests.support.every_event import tables_holding
from tests.support.talk import assistant, calls, response, shown, user
from turnlog import InvalidInput, PermissionDenied, Store

YEAR = timedelta(days=365)
LONG_AGO = datetime(2020, 5, 17, 23, 30, tzinfo=UTC)
BILL = """SELECT tenant, day, model, sum(input_tokens), sum(output_tokens), sum(cached_tokens)
          FROM turnlog.{} GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"""


def talk(store, task, at=LONG_AGO, owner="ann", format="openai_chat"):
    store.append(task, user(f"secret of {task}", format), format, created_at=at)
    store.append(task, response(format, "a", id=task, cached=3), format, created_at=at)
    if owner:
        store.describe(task, owner=owner)


def spawn_under(store, task, child):
    """A sub-agent that speaks now, under a call that was made long ago."""
    store.append(task, calls("openai_chat", "c1"), created_at=LONG_AGO)
    store.spawn(task, store.open_calls(task)[0].call, child, user("errand"), queued=False)


def listed(store):
    return sorted(task.task_id for task in store.tasks())


REMOVALS = {
    "delete": lambda store, admin: store.delete("t"),
    "delete_owner": lambda store, admin: store.delete_owner("ann"),
    "expire": lambda store, admin: admin.expire(YEAR),
    "erase": lambda store, admin: admin.erase("t"),
    "erase in batches": lambda store, admin: [admin.erase("t", max_rows=1) for _ in range(30)],
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_the_bill_outlives_the_conversation_and_names_nobody(store, admin, db, remove):
    talk(store, "t")
    spawn_under(store, "t", "child")
    store.append("child", response("anthropic", "b", id="2"), "anthropic", created_at=LONG_AGO)
    expected = [("", date(2020, 5, 17), "m", 17, 4, 3)]
    assert db.execute(BILL.format("usage")).fetchall() == expected
    remove(store, admin)
    remove(store, admin)
    for view in ("usage", "all_usage"):
        assert db.execute(BILL.format(view)).fetchall() == expected
    traces = (
        "SELECT DISTINCT task_id, turn_id, seq, owner, root_task_id, usage::text FROM turnlog.usage"
    )
    assert db.execute(traces).fetchall() == [(None,) * 6]
    assert tables_holding(db, "secret") == tables_holding(db, '"ann"') == []
    assert store.usage("t") == []


def test_kept_counts_stay_with_their_tenant(store, db):
    acme = store.for_tenant("acme")
    talk(acme, "t")
    acme.delete("t")
    assert db.execute(BILL.format("usage")).fetchall() == []
    assert [row[0] for row in db.execute(BILL.format("all_usage"))] == ["acme"]


@every_format
def test_redaction_leaves_the_counts_as_they_were(store, admin, format):
    talk(store, "t", format=format)
    before = store.usage("t")
    admin.redact("t", 2)
    assert store.usage("t") == before != []


def test_expire_deletes_only_the_idle_and_across_tenants(store, admin):
    acme = store.for_tenant("acme")
    for task in ("idle", "woken", "busy below"):
        talk(store, task)
    talk(acme, "theirs")
    talk(store, "recent", at=None)
    store.append("woken", user("I am back"))
    spawn_under(store, "busy below", "child")
    assert admin.expire(YEAR) == 2
    assert (listed(store), listed(acme)) == (["busy below", "recent", "woken"], [])
    assert shown(store, "child") == [("user", "errand")]
    store.append("idle", user("a fresh start"))
    assert admin.expire(YEAR) == 0


def test_expire_goes_in_batches_and_keeps_to_a_tenant_that_it_is_given(store, admin):
    for number in range(5):
        talk(store.for_tenant("acme"), f"t{number}", at=LONG_AGO + timedelta(minutes=number))
    talk(store, "ours")
    talk(store.for_tenant("zeta"), "theirs")
    assert [admin.for_tenant("acme").expire(YEAR, max_rows=2) for _ in range(4)] == [2, 2, 1, 0]
    assert admin.expire(YEAR, only_tenant="") == 1
    assert listed(store.for_tenant("zeta")) == ["theirs"]


@pytest.mark.parametrize("written", ["t", "child"])
def test_expire_spares_a_chat_that_is_being_written_to(store, admin, dsn, written):
    talk(store, "t")
    spawn_under(store, "t", "child")
    store.append("child", assistant("done"), created_at=LONG_AGO)
    with psycopg.connect(dsn) as connection:
        Store(connection).append(written, user("wait for me"))
        assert admin.expire(YEAR) == 0
    assert admin.expire(YEAR) == 0
    assert shown(store, written)[-1] == ("user", "wait for me")


@pytest.mark.parametrize("arguments", [(0,), (-5,), (timedelta(0),)])
def test_expire_refuses_a_time_that_would_take_everything(store, admin, arguments):
    talk(store, "t")
    with pytest.raises(InvalidInput):
        admin.expire(*arguments)
    with pytest.raises(PermissionDenied):
        store.expire(YEAR)
    assert listed(store) == ["t"]


def test_the_command_asks_before_it_expires(store, dsn_as):
    talk(store, "t")
    talk(store.for_tenant("acme"), "theirs")
    run = runner(dsn_as("turnlog_admin"))
    run("expire", "--idle-for", 365, input="n\n", exit_code=2)
    assert "Expired 1 conv" in run("expire", "--idle-for", 365, "--tenant", "acme", "-y").output
    assert listed(store) == ["t"]


def test_delete_owner_takes_forks_and_sub_agents_and_nobody_elses(store, db):
    talk(store, "t", owner=None)
    store.fork("t", "early fork")
    store.fork("early fork", "its fork")
    store.describe("t", owner="ann")
    store.fork("t", "late fork")
    spawn_under(store, "t", "child")
    talk(store, "shared", owner="ann")
    store.fork("shared", "bob's copy")
    store.describe("bob's copy", owner="bob")
    talk(store, "nobody's", owner=None)
    talk(store.for_tenant("acme"), "theirs")
    assert store.delete_owner("ann") == 5
    assert listed(store) == ["bob's copy", "nobody's"]
    assert shown(store, "child") == []
    assert listed(store.for_tenant("acme")) == ["theirs"]
    assert store.delete_owner("ann") == 0


def test_delete_owner_finds_a_fork_whose_traces_were_pruned(store, admin):
    talk(store, "t", owner=None)
    store.fork("t", "fork")
    store.describe("t", owner="ann")
    admin.prune(traces_older_than=0)
    assert store.delete_owner("ann") == 2


@pytest.mark.parametrize("owner", [None, ""])
def test_delete_owner_needs_an_owner(store, owner):
    talk(store, "t", owner=None)
    with pytest.raises(InvalidInput):
        store.delete_owner(owner)
    assert listed(store) == ["t"]


@pytest.mark.not_on_citus("watches one node's locks")
def test_delete_owner_sees_a_fork_that_was_made_while_it_waited(store, db, dsn):
    talk(store, "t")
    with psycopg.connect(dsn) as connection, ThreadPoolExecutor() as pool:
        Store(connection).fork("t", "fork")
        deleted = pool.submit(store.delete_owner, "ann")
        wait_until_blocked_by(db, connection)
        connection.commit()
        assert deleted.result() == 2
    assert listed(store) == []


def test_expire_spares_a_chat_until_its_follow_up_is_withdrawn(store, admin):
    talk(store, "t")
    store.wake("t", "Ask how it went.", at=datetime.now(UTC) + YEAR, turn_id="follow-up")
    assert admin.expire(YEAR) == 0
    store.cancel("t", "follow-up")
    assert admin.expire(YEAR) == 1


@pytest.mark.parametrize("how", ["fork", "retry"])
def test_expire_spares_an_old_chat_that_has_just_been_taken_up(store, admin, db, how):
    submit = "SELECT turnlog.append_event('old', 'message', %s, created_at => %s, delivery => %s)"
    db.execute(submit, ['{"role": "user", "content": "Hi"}', LONG_AGO, "pending"])
    store.append_event("old", "turn_cancelled", turn_id="~1", created_at=LONG_AGO)
    kept = store.fork("old", "new") if how == "fork" else store.retry("old")
    admin.expire(YEAR)
    assert [task.task_id for task in store.tasks()] == [kept.task_id]


def test_delete_owner_spares_the_sub_agent_of_a_chat_that_has_changed_hands(store):
    talk(store, "t", owner="guest")
    spawn_under(store, "t", "child")
    store.describe("t", owner="bob")
    assert (store.delete_owner("guest"), len(store.messages("child"))) == (0, 1)
    assert (store.delete_owner("bob"), store.messages("child")) == (1, [])


def test_a_chat_keeps_its_owner_when_its_description_is_redacted(store, admin):
    talk(store, "t", owner=None)
    admin.redact("t", store.describe("t", owner="ann", title="Rude").seq)
    assert [task.title for task in store.tasks("ann")] == [None]
