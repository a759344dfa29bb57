"""How a worker uses the beat."""

import asyncio
from contextlib import suppress

import pytest

import turnlog
from tests.support.talk import shown, user
from tests.worker.scripts import Script, agent, drain, events, states, until, working
from turnlog.worker import beat

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("question")]


@pytest.fixture
def beats(monkeypatch):
    """The turns of each beat. `beats.send(real)` may be replaced, to delay or lose one."""

    class Beats(list):
        async def send(self, real):
            return await real()

    async def recorded(store, turns, lease):
        sent.append(turns)
        return await sent.send(lambda: original(store, turns, lease))

    sent, original = Beats(), turnlog.AsyncStore.beat
    monkeypatch.setattr(turnlog.AsyncStore, "beat", recorded)
    return sent


def streamed(beats):
    return [delta["text"] for turns in beats for turn in turns for delta in turn.get("deltas", [])]


def streaming(store, task="t"):
    return "".join(m.content for m in store.messages(task) if m.status == "streaming")


async def test_the_turns_of_all_tenants_share_their_beats(store, async_store, beats):
    store.cancel("t", "q")
    tenants = {f"t{n}": store.for_tenant(f"tenant {n % 2}") for n in range(8)}
    for task, own in tenants.items():
        own.submit(task, user("Go"))
    together = asyncio.Barrier(len(tenants))

    async def handler(turn):
        async def tokens(context, task=turn.claim.task_id):
            for text in ("a", "ab"):
                await together.wait()
                yield text[-1]
                await until(lambda text=text: streaming(tenants[task], task) == text)

        await turn.step(tokens, "openai_chat")

    await drain(async_store, handler, any_tenant=True)
    assert [sum("deltas" in turn for turn in turns) for turns in beats if "deltas" in turns[0]] == [
        8,
        8,
    ]
    assert {shown(own, task)[-1][1] for task, own in tenants.items()} == {"ab"}


async def test_a_first_piece_does_not_wait_for_the_beat(store, async_store, beats, monkeypatch):
    monkeypatch.setattr(beat, "_BEAT_SECONDS", 3600)
    monkeypatch.setattr(beat, "_WATCH_SECONDS", 3600)

    async def tokens():
        yield "First"
        await until(lambda: streaming(store))
        yield " and second"
        await asyncio.sleep(0.1)

    await drain(async_store, agent(Script(tokens)), lease=36000)
    assert streamed(beats) == ["First"]


@pytest.mark.parametrize("is_lost", [False, True], ids=["slow", "unanswered"])
async def test_a_reply_waits_for_its_delta_that_is_on_its_way(store, async_store, beats, is_lost):
    async def late(real):
        await asyncio.sleep(0.2)
        setbacks = await real()
        if is_lost and len(beats) == 1:
            raise turnlog.Unavailable("the answer was lost")
        return setbacks

    async def tokens():
        yield "Hel"
        await until(lambda: beats and "deltas" in beats[-1][0])
        yield "lo"

    beats.send = late
    await drain(async_store, agent(Script(tokens)))
    assert [(m.status, m.content) for m in store.messages("t")[1:]] == [("complete", "Hello")]
    assert len(events(store, "delta")) == 1 + is_lost


async def test_a_locked_task_holds_up_no_other_and_loses_no_text(store, async_store):
    store.submit("free", user("Go"))
    begun, go_on, end = [], asyncio.Event(), asyncio.Event()

    async def tokens(context):
        begun.append(True)
        await go_on.wait()
        for piece in "abc":
            yield piece
            await asyncio.sleep(0.06)
        await end.wait()

    async with working(async_store, agent(tokens)):
        await until(lambda: len(begun) == 2)
        with store.transaction() as other:
            other.append_event("t", "trace.note")
            go_on.set()
            await until(lambda: streaming(store, "free") == "abc")
            assert streaming(store) == ""
        await until(lambda: streaming(store) == "abc")
        end.set()
    assert states(store) + states(store, "free") == ["completed"] * 2


async def test_a_reply_whose_delta_is_refused_is_still_stored(store, async_store, caplog):
    async def handler(turn):
        async def tokens(context):
            yield "Hello"
            await until(lambda: streaming(store))
            store.delta("t", "X", offset=0, attempt=turn.claim.attempt)  # the next leaves a gap
            yield " there"
            await until(lambda: "streams no further" in caplog.text)

        await turn.step(tokens, "openai_chat")

    await drain(async_store, handler)
    assert (shown(store, "t")[1:], states(store)) == ([("assistant", "Hello there")], ["completed"])


async def test_a_meta_that_is_no_json_fails_only_its_own_turn(store, async_store, beats):
    await drain(async_store, agent(Script("Hi"), window={"meta": {"at": object()}}))
    assert states(store) == ["failed"]
    assert not any("deltas" in turn for turns in beats for turn in turns)


async def test_a_flood_goes_in_deltas_of_a_bounded_size(store, async_store, beats):
    async def tokens():
        yield "é" * 70_000
        await until(lambda: len(streaming(store)) == 70_000)

    await drain(async_store, agent(Script(tokens)))
    assert [len(text) for text in streamed(beats)] == [32_000, 32_000, 6_000]


async def test_slow_beats_grow_fuller_and_keep_every_lease(store, async_store, beats):
    tasks = ["t", *(f"t{n}" for n in range(19))]
    for task in tasks[1:]:
        store.submit(task, user("Go"))

    async def slow(real):
        await asyncio.sleep(0.3)
        return await real()

    async def tokens(context):
        while len(beats) < 9:  # longer than the lease
            yield "x"
            await asyncio.sleep(0.01)

    beats.send = slow
    await drain(async_store, agent(tokens), lease=2.5, concurrency=20)
    for task in tasks:
        assert (states(store, task), events(store, "delivery_expired", task)) == (["completed"], [])


async def test_a_handler_is_cancelled_when_no_beat_is_answered_for_a_lease(async_store, beats):
    cancelled = asyncio.Event()

    async def handler(turn):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    beats.send = lambda real: asyncio.Future()
    async with working(async_store, handler, lease=0.3, grace=0):
        await cancelled.wait()
    assert len(beats) == 1


async def test_an_idle_worker_sends_no_beat_and_is_woken_by_a_nudge(store, async_store, beats):
    store.cancel("t", "q")
    async with working(async_store, agent(Script("Hi")), poll=3600):
        await asyncio.sleep(0.6)
        assert beats == []
        store.submit("other", user("Go"))
        await until(lambda: states(store, "other") == ["completed"])


@pytest.mark.parametrize("restarts", [False, True], ids=["first try", "second try"])
async def test_a_reply_that_is_unfinished_remembers_its_request(store, async_store, restarts):
    store.cancel("t", "q")
    store.submit("t", user("Go on"), "later")
    told = []

    async def tokens(context):
        told.append(context)
        yield f"Try {len(told)}"
        await until(lambda: streaming(store) == f"Try {len(told)}")
        if restarts and len(told) == 1:
            raise ConnectionError
        yield "."
        await asyncio.Event().wait()

    async def handler(turn):
        with suppress(ConnectionError):
            await turn.step(tokens, "anthropic", last_turns=2)
        await turn.step(tokens, "anthropic", last_turns=1)

    async with working(async_store, handler):
        await until(lambda: streaming(store) == f"Try {1 + restarts}.")
        seq = events(store, "delta")[0].seq
        while_streaming = store.seen("t", seq)
        store.cancel("t", "later")
    for seen in while_streaming, store.seen("t", seq):
        assert (seen, seen.exact) == (told[-1], True)
    assert store.explain_reply("t", seq).last_turns == (1 if restarts else 2)
