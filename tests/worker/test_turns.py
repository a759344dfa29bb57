"""What a worker makes of a handler."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest

import turnlog
from tests.support.checks import NOTICE, chat, held, lapse
from tests.support.talk import assistant, response, shown, user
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


def test_the_worker_is_loaded_only_when_asked_for():
    code = "import sys, turnlog; assert 'turnlog.worker' not in sys.modules; turnlog.Worker"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'openai' not in sys.modules"], check=True
    )


async def test_tools_run_until_the_model_has_answered(store, async_store, db):
    model = Script(calling("a", "b"), "Done")
    await drain(async_store, agent(model, lambda q: {"got": q}))
    assert outputs(store) == ['{"got":1}'] * 2
    assert [len(told) for told in model.told] == [1, 5]
    assert (shown(store, "t"), states(store)) == (
        [("user", "Go"), ("assistant", "Done")],
        ["completed"],
    )
    seen = "SELECT seen ->> 'format' FROM turnlog.trace_events WHERE role = 'assistant'"
    assert db.execute(seen).fetchall() == [("openai_chat",)] * 2


async def test_a_window_and_meta_pass_through(store, async_store):
    store.cancel("t", "q")
    chat(store, 1)
    store.submit("t", user("Last"))

    async def secret():
        yield "secret"
        await until(lambda: events(store, "delta"))
        assert store.messages("t")[-1].gated

    model = Script(secret)
    await drain(async_store, agent(model, window={"last_turns": 1, "meta": {"message_type": "x"}}))
    assert model.told == [[("user", "Last")]]
    assert (store.messages("t")[-1].gated, states(store)[-1]) == (True, "completed")


@pytest.mark.parametrize("approved", [True, False])
async def test_a_tool_that_asks_runs_only_when_approved(store, async_store, approved):
    ran, finished = [], []
    model = Script([*calling("a", name="pay"), *calling("b")], "Done")

    async def handler(turn):
        while made := await turn.step(model, "openai_chat"):
            for call in made:
                await turn.run(call, lambda q, c=call: ran.append(c.name), ask=call.name == "pay")
        finished.append(True)

    await drain(async_store, handler)
    assert (ran, finished, states(store)) == (["look_up"], [], ["waiting"])
    store.decide("t", store.open_calls("t")[0].call, approved)
    await drain(async_store, handler)
    assert ran == (["look_up", "pay"] if approved else ["look_up"])
    assert [call.dispatched for call in store.tool_calls("t")] == [approved, False]
    assert (finished, states(store)) == ([True], ["completed"])


def refuses(q):
    raise turnlog.ToolError("No such city.")


def breaks(q):
    raise KeyError("password")


@pytest.mark.parametrize(
    ("tool", "arguments", "told"),
    [
        (None, "{}", "There is no tool named look_up."),
        (refuses, '{"q": 1}', "No such city."),
        (breaks, '{"q": 1}', "The tool failed: KeyError."),
        (breaks, '{"q": ', "The arguments are not a JSON object."),
        (breaks, "{}", "The arguments do not fit this tool: missing a required argument: 'q'."),
    ],
)
async def test_the_model_is_told_why_a_call_failed(store, async_store, tool, arguments, told):
    await drain(async_store, agent(Script(calling("a", arguments=arguments), "Sorry"), tool))
    assert (outputs(store), store.tool_calls("t")[0].state) == ([told], "error")
    assert states(store) == ["completed"]


@pytest.mark.parametrize("error", [RuntimeError, turnlog.TurnEnded, asyncio.CancelledError])
async def test_a_failing_handler_fails_the_turn_and_only_the_log_has_its_text(
    store, async_store, caplog, error
):
    async def handler(turn):
        raise error("password")

    await drain(async_store, handler)
    assert (shown(store, "t")[-1], states(store)) == (("assistant", NOTICE), ["failed"])
    assert "password" not in str(store.events("t"))
    assert "failed" in caplog.text
    assert "password" in caplog.text or error is asyncio.CancelledError


async def test_a_handler_that_loses_the_database_is_started_again(store, async_store):
    async def handler(turn):
        if turn.claim.claims == 1:
            raise turnlog.Unavailable("restarting")

    async with working(async_store, handler):
        await until(lambda: not store.queue())
    assert (len(events(store, "delivery_claimed")), states(store)) == (2, ["completed"])


async def test_a_handler_that_ignores_its_calls_fails_rather_than_spins(store, async_store, caplog):
    async def handler(turn):
        while await turn.step(Script(calling("a")), "openai_chat"):
            pass

    await drain(async_store, handler)
    assert states(store) == ["failed"]
    assert "neither ran nor answered" in caplog.text


async def test_an_empty_reply_is_not_asked_for_again(store, async_store):
    model = Script(assistant(None), "Again")
    await drain(async_store, agent(model))
    assert (model.replies, states(store)) == (["Again"], ["failed"])


async def test_the_next_worker_runs_only_what_has_no_result(store, async_store):
    lost = store.claim("lost")
    store.append("t", calling("done", "begun", "open"), attempt=lost.attempt)
    done, begun, _ = store.open_calls("t")
    store.answer("t", done.call, "stored")
    store.dispatch(*held(lost), begun.call)
    lapse(store, lost)
    handler = agent(Script("Done"), lambda q: "ran")
    await drain(async_store, handler)
    assert states(store) == ["outcome_unknown"]
    store.requeue("t", "q")
    await drain(async_store, handler)
    stored, unknown, ran = outputs(store)
    assert (stored, ran, states(store)) == ("stored", "ran", ["completed"])
    assert "may have run" in unknown


async def test_a_finished_reply_is_not_sent_as_a_prefill(store, async_store):
    lost = store.claim("lost")
    store.append("t", assistant("Done"), attempt=lost.attempt)
    lapse(store, lost)
    model = Script()
    await drain(async_store, agent(model))
    assert (model.told, states(store)) == ([], ["completed"])


async def test_a_steering_message_reaches_the_model_at_the_next_step(store, async_store):
    def steer(text):
        store.submit("t", user(text), if_busy="steer")
        return "ok"

    model = Script(calling("a"), lambda: steer("Shorter"), "Done")
    await drain(async_store, agent(model, lambda q: steer("In French")))
    assert [told[-1] for told in model.told] == [
        ("user", t) for t in ("Go", "In French", "Shorter")
    ]
    assert states(store) == ["completed"] * 3


async def test_the_lease_is_kept_through_a_tool_that_blocks(store, async_store):
    def slow(q):
        while len(events(store, "delivery_renewed")) < 4:  # longer than the lease
            time.sleep(0.02)

    await drain(async_store, agent(Script(calling("a"), "Done"), slow), lease=2)
    assert (len(events(store, "delivery_claimed")), states(store)) == (1, ["completed"])


@pytest.mark.parametrize("how", ["cancel", "rewind", "erase"])
async def test_the_handler_is_cancelled_with_no_write_to_tell_it(store, admin, async_store, how):
    began, cancelled = asyncio.Event(), asyncio.Event()

    async def endless(q):
        began.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with working(async_store, agent(Script(calling("a")), endless), lease=3600):
        await began.wait()
        getattr(admin, how)(*(["t"] if how == "erase" else ["t", "q"]))
        await cancelled.wait()
    assert events(store, "turn_failed") == []


async def test_tokens_are_gathered_and_shown_while_they_stream(store, async_store):
    pieces = ["é", "\ud83d", "\ude00", "\0", *"x" * 2000]

    async def tokens():
        for batch in (pieces, ["end"]):
            for piece in batch:
                yield piece
            await until(lambda b=batch: shown(store, "t")[-1][1].endswith(b[-1]))
        deltas.extend(events(store, "delta"))

    deltas = []
    await drain(async_store, agent(Script(tokens)))
    assert len(deltas) == 2
    assert shown(store, "t")[1:] == [("assistant", "é😀\ufffd" + "x" * 2000 + "end")]


async def test_a_handler_that_tries_again_starts_its_stream_over(store, async_store):
    async def broken():
        yield "Hel"
        await until(lambda: events(store, "delta"))
        raise OSError

    async def sound():
        yield "Good"
        await until(lambda: shown(store, "t")[1:] == [("assistant", "Good")])

    async def handler(turn):
        with pytest.raises(OSError):
            await turn.step(Script(broken), "openai_chat")
        await turn.step(Script(sound), "openai_chat")

    await drain(async_store, handler)
    assert states(store) == ["completed"]


async def test_a_reply_that_is_refused_leaves_only_its_cost(store, async_store, caplog):
    def late():
        store.cancel("t", "q")
        return response("openai_chat", "Too late", fresh=7, output=2)

    await drain(async_store, agent(Script(late)))
    assert [(u.turn_id, u.input_tokens, u.output_tokens) for u in store.usage("t")] == [("q", 7, 2)]
    assert "Too late" not in str(store.events("t"))
    assert caplog.text == ""


async def test_no_more_turns_run_at_once_than_asked(store, async_store):
    for n in range(6):
        store.submit(f"t{n}", user("Go"))
    begun, go_on = [], asyncio.Event()

    async def handler(turn):
        begun.append(turn)
        await go_on.wait()

    async with working(async_store, handler, concurrency=3):
        await until(lambda: len(begun) >= 3)
        await asyncio.sleep(0.1)
        assert sum(entry.lease_until is not None for entry in store.queue()) == 3
        go_on.set()
        await until(lambda: store.queue() == [])


async def test_a_worker_serves_its_stores_tenant_or_all(store, async_store):
    acme, globex = store.for_tenant("acme"), store.for_tenant("globex")
    acme.submit("a", user("Go"))
    globex.submit("g", user("Go"))

    async def handler(turn):
        await turn.step(lambda context: f"For {turn.store.tenant}", "openai_chat")

    await drain(async_store.for_tenant("acme"), handler)
    assert (states(acme, "a"), states(globex, "g")) == (["completed"], ["pending"])
    await drain(async_store, handler, any_tenant=True)
    assert (shown(globex, "g")[-1][1], states(store)) == ("For globex", ["completed"])


async def test_a_worker_that_cannot_work_says_so_at_once(store, async_store, tmp_path):
    with pytest.raises(TypeError, match="AsyncStore"):
        turnlog.Worker(store, None)
    with pytest.raises(turnlog.InvalidInput, match="lease"):
        await drain(async_store, None, lease=0)
    async with turnlog.AsyncStore(f"host={tmp_path}") as nowhere:
        with pytest.raises(turnlog.Unavailable):
            await drain(nowhere, None)


async def test_an_output_that_cannot_be_stored_does_not_fail_the_turn(store, async_store, caplog):
    await drain(async_store, agent(Script(calling("a"), "Done"), lambda q: {"when": object()}))
    assert outputs(store) == ["The tool ran, but its output could not be stored: InvalidInput."]
    assert states(store) == ["completed"]
    assert "when is of type object" in caplog.text


async def test_tools_that_block_do_not_wait_for_each_others_threads(store, async_store):
    all_running = threading.Barrier(40, timeout=20)  # asyncio has at most 32 threads
    model = Script(calling(*(f"c{n}" for n in range(40))), "Done")

    async def handler(turn):
        while calls := await turn.step(model, "openai_chat"):
            await asyncio.gather(*(turn.run(call, lambda q: all_running.wait()) for call in calls))

    await drain(async_store, handler)
    assert sorted(map(int, outputs(store))) == list(range(40))
