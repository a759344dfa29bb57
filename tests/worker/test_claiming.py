"""A worker claims when there is work, with no poll, and seldom when there is none."""

import asyncio

import pytest

import turnlog
from tests.support.durable import NEVER
from tests.support.talk import user
from tests.worker.scripts import Script, agent, calling, drain, states, until, working

pytestmark = pytest.mark.anyio


class Counting(turnlog.AsyncStore):
    def __init__(self, dsn):
        super().__init__(dsn)
        self.claims, self.sending, self.most_at_once = [], 0, 0

    async def _run(self, statement):
        self.sending += 1
        self.most_at_once = max(self.most_at_once, self.sending)
        try:
            return await super()._run(statement)
        finally:
            self.sending -= 1

    def for_tenant(self, tenant):
        return self

    async def claim(self, *arguments, **options):
        self.claims.append(await super().claim(*arguments, **options))
        return self.claims[-1]


def test_a_claim_says_whether_other_work_is_due(store):
    for task in "aab":
        store.submit(task, user("Go"))
    store.for_tenant("other").submit("c", user("Go"))
    assert [store.claim("worker").more for _ in "ab"] == [True, False]
    store.submit("d", user("Go"))
    assert [store.claim("worker", any_tenant=True).more for _ in "cd"] == [True, False]


def test_a_turn_that_runs_out_of_steps_says_that_the_next_is_due(store):
    for _ in range(2):
        store.submit("t", user("Go"))
    claim = store.claim("worker")
    store.append("t", calling("a"), attempt=claim.attempt)
    store.answer("t", store.open_calls("t")[0].call, "1")
    stopped = store.proceed("t", claim.turn_id, claim.attempt, max_steps=1)
    assert (stopped.action, stopped.reason, stopped.more) == ("stop", "failed", True)


async def test_a_turn_takes_one_claim(store, dsn):
    model = Script(*[reply for n in range(4) for reply in (calling(f"c{n}"), "Done")])
    async with Counting(dsn) as counted, working(counted, agent(model, lambda q: q), poll=NEVER):
        await until(lambda: len(counted.claims) == 2)  # at its start, and once it listens
        for number in range(1, 5):
            await counted.submit("t", user("Go"))
            await until(lambda number=number: states(store) == ["completed"] * number)
            await asyncio.sleep(0.05)
    assert [claim is not None for claim in counted.claims[2:]] == [True] * 4


@pytest.mark.parametrize("concurrency", [1, 2, 10])
async def test_a_backlog_and_the_turns_behind_others_need_no_poll(store, dsn, concurrency):
    with turnlog.Store(dsn) as web:
        for task in "abcde" * 3:
            web.submit(task, user("Go"))
    handler = agent(lambda context: "Done")
    async with (
        turnlog.AsyncStore(dsn) as own,
        working(own, handler, poll=NEVER, concurrency=concurrency),
    ):
        await until(lambda: all(states(store, task) == ["completed"] * 3 for task in "abcde"))


async def test_a_backlog_waits_in_the_queue_and_not_for_a_connection(store, dsn):
    for number in range(80):
        store.submit(f"t{number}", user("Go"))

    def model(context):
        return "Done" if context["messages"][-1]["role"] == "tool" else calling("a")

    async with Counting(dsn) as counted:
        await drain(counted, agent(model, lambda q: q), concurrency=80)
    assert sum(claim is not None for claim in counted.claims) == 80
    assert counted.most_at_once < 25  # the pool has 10 connections


async def test_a_sub_agent_s_end_brings_its_parent_back_with_no_poll(store, async_store):
    model = Script(calling("a"), "Found", "Done")

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            await turn.spawn(calls[0], "child", user("Look"))

    store.submit("t", user("Go"))
    async with working(async_store, handler, poll=NEVER, concurrency=1):
        await until(lambda: states(store) == ["completed"])
    assert model.replies == []
