"""Tools, handlers and databases that misbehave."""

import asyncio
import sys
import threading

import psycopg
import pytest

import turnlog
from tests.support.checks import lapse
from tests.support.talk import shown, user
from tests.worker.scripts import (
    Script,
    agent,
    calling,
    drain,
    events,
    outputs,
    states,
    until,
    working,
)

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("question")]


@pytest.fixture
def go_on():
    event = threading.Event()
    yield event
    event.set()


def waiting_for(event, is_async):
    async def awaiting(q):
        await until(event.is_set)
        return "Refunded"

    return awaiting if is_async else lambda q: event.wait() and "Refunded"


either_kind = pytest.mark.parametrize("is_async", [True, False], ids=["async", "blocking"])


@either_kind
async def test_a_tool_that_hangs_gets_an_error_result(store, async_store, go_on, is_async):
    tool = waiting_for(go_on, is_async)
    await drain(async_store, agent(Script(calling("a"), "Sorry"), tool, timeout=0.05))
    assert outputs(store) == ["The tool gave no result within 0.05 seconds. It may have run."]
    assert (store.tool_calls("t")[0].state, states(store)) == ("error", ["completed"])


@either_kind
async def test_a_guarded_tool_that_hangs_frees_its_slot_and_its_late_result_counts(
    store, async_store, go_on, is_async
):
    model = Script(calling("a"), "Meanwhile", "Done")
    handler = agent(model, waiting_for(go_on, is_async), once=True, timeout=0.05)
    async with working(async_store, handler, concurrency=1):
        await until(lambda: [entry.waits_for for entry in store.queue()] == ["outcome"])
        store.submit("other", user("Go"))
        await until(lambda: states(store, "other") == ["completed"])
        go_on.set()
        await until(lambda: states(store) == ["completed"])
    assert outputs(store) == ["Refunded"]


@either_kind
@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize(
    ("error", "told"),
    [
        (StopIteration, "RuntimeError"),
        (SystemExit, "SystemExit"),
        (TimeoutError, "TimeoutError"),
        (asyncio.CancelledError, "CancelledError"),
    ],
)
async def test_whatever_a_tool_raises_fails_only_its_call(
    store, async_store, is_async, once, error, told
):
    def blocking(q):
        raise error

    async def awaiting(q):
        raise error

    model = Script(calling("a"), "Sorry")
    await drain(async_store, agent(model, awaiting if is_async else blocking, once=once))
    assert (outputs(store), states(store)) == ([f"The tool failed: {told}."], ["completed"])


async def own_database_error(turn):
    raise psycopg.OperationalError("the shop's database is down")


async def exits(turn):
    sys.exit(1)


async def leaves_a_call_open(turn):
    await turn.step(Script(calling("a")), "openai_chat")


@pytest.mark.parametrize("handler", [own_database_error, exits, leaves_a_call_open])
async def test_a_broken_handler_fails_its_turn_at_the_first_attempt(store, async_store, handler):
    await drain(async_store, handler)
    assert (states(store), len(events(store, "delivery_claimed"))) == (["failed"], 1)


@pytest.mark.not_on_citus("ends a backend of one server")
async def test_a_handler_whose_store_is_cut_off_is_postponed(store, async_store, superuser_dsn):
    blocked = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
    blocked += " AND datname = current_database() AND wait_event_type = 'Lock'"

    async def handler(turn):
        with psycopg.connect(superuser_dsn, autocommit=True) as dba, store.transaction() as other:
            other.append("busy", user("Hi"))
            writing = asyncio.create_task(turn.store.append("busy", user("Hi")))
            await until(lambda: dba.execute(blocked).fetchall())
            await writing

    await drain(async_store, handler)
    assert [entry.waits_for for entry in store.queue("t")] == ["time"]


async def test_a_turn_that_its_handler_suspends_stays_so(store, async_store):
    async def handler(turn):
        await turn.store.suspend("t", "q", turn.claim.attempt)

    await drain(async_store, handler)
    assert [entry.waits_for for entry in store.queue()] == ["requeue"]


async def test_a_model_that_calls_without_end_is_stopped(store, async_store, caplog):
    model = Script(*(calling(f"c{n}") for n in range(9)))
    await drain(async_store, agent(model, lambda q: "Again"), max_steps=3)
    assert (len(model.told), states(store), caplog.text) == (3, ["failed"], "")


async def test_the_result_of_a_stalled_worker_stands_and_fails_nobody(store, async_store):
    stalled = store.claim("stalled")
    store.append("t", calling("a"), attempt=stalled.attempt)
    lapse(store, stalled)

    def overtaken(q):
        store.answer("t", store.open_calls("t")[0].call, "first")
        return "second"

    await drain(async_store, agent(Script("Done"), overtaken))
    assert (outputs(store), states(store)) == (["first"], ["completed"])


async def test_ten_parents_and_their_sub_agents_finish_on_two_slots(store, async_store):
    store.cancel("t", "q")
    parents = [f"p{n}" for n in range(10)]
    for parent in parents:
        store.submit(parent, user("Delegate"))

    def model(context):
        said = context["messages"][-1]["content"]
        return calling("a") if said == "Delegate" else f"<{said}>"

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            task = turn.claim.task_id
            await turn.spawn(calls[0], f"{task}/sub", user(task))

    await drain(async_store, handler, concurrency=2)
    assert [shown(store, parent)[-1][1] for parent in parents] == [f"<<{p}>>" for p in parents]


async def test_one_reply_may_run_ask_and_hand_off(store, async_store):
    made = [*calling("a", name="ask"), *calling("b", name="away"), *calling("c")]
    model = Script(made, "Done")

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            for call in calls:
                if call.name == "away":
                    await turn.hand_off(call)
                else:
                    await turn.run(call, lambda q: "ran", ask=call.name == "ask")

    await drain(async_store, handler)
    asked, away = store.open_calls("t")
    store.decide("t", asked.call, True)
    await drain(async_store, handler)
    assert states(store) == ["waiting"]
    store.answer("t", away.call, "sent")
    await drain(async_store, handler)
    assert (sorted(outputs(store)), states(store)) == (["ran", "ran", "sent"], ["completed"])


async def test_a_turn_that_has_lost_two_workers_runs_with_no_other(store, async_store):
    running, company, go_on = set(), {}, asyncio.Event()
    lapse(store, store.claim("lost"))
    second = store.claim("lost", 3600)
    store.submit("before", user("Go"))

    async def handler(turn):
        task = turn.claim.task_id
        running.add(task)
        await go_on.wait()
        await asyncio.sleep(0.05)
        company[task] = set(running)
        running.remove(task)

    async with working(async_store, handler):
        await until(lambda: running)
        lapse(store, second)
        await until(lambda: store.queue("t")[0].claims == 3)
        store.submit("after", user("Go"))
        await asyncio.sleep(0.1)
        go_on.set()
        await until(lambda: not store.queue())
    assert list(company.items()) == [(task, {task}) for task in ("before", "t", "after")]


async def test_of_several_such_turns_only_one_is_held_at_a_time(store, async_store):
    suspects, held = ["s1", "s2", "s3"], []
    store.cancel("t", "q")
    for task in suspects:
        store.submit(task, user("Go"))
        lapse(store, store.claim("lost", task_id=task))
    lost = [store.claim("lost", task_id=task) for task in suspects]
    for n in range(4):
        store.submit(f"t{n}", user("Go"))
    for claim in lost:
        lapse(store, claim)

    async def handler(turn):
        if turn.claim.alone:
            held.append([entry.task_id for entry in store.queue() if entry.worker == "ours"])

    await drain(async_store, handler, name="ours")
    assert sorted(held) == [[task] for task in suspects]
    assert [len(events(store, "delivery_expired", task)) for task in suspects] == [2] * 3


@pytest.mark.fresh_database
@pytest.mark.not_on_citus("changes a setting of one server's database")
async def test_a_worker_outlasts_a_read_only_database(store, dsn_as, cluster, dbname, go_on):
    """As after a failover, the sessions that began meanwhile stay read-only for good."""
    setting = "ALTER DATABASE {} SET default_transaction_read_only = "
    sessions = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
    sessions += f" WHERE datname = '{dbname}' AND application_name = 'worker'"
    handler = agent(Script(calling("a"), "Done", "Done"), waiting_for(go_on, True))
    dsn = dsn_as("turnlog_service") + " application_name=worker"
    async with turnlog.AsyncStore(dsn) as own, working(own, handler):
        await until(lambda: store.open_calls("t"))
        cluster.execute(setting + "on", dbname)
        cluster.execute(sessions)
        go_on.set()
        await asyncio.sleep(1)
        assert store.open_calls("t")
        cluster.execute(setting + "off", dbname)
        await until(lambda: states(store) == ["completed"])
    assert (outputs(store), len(events(store, "delivery_claimed"))) == (["Refunded"], 1)
