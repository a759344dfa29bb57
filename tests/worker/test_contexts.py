"""A worker keeps the contexts of its recent tasks."""

import asyncio
import copy

import pytest

import turnlog
from tests.support.talk import assistant, story, user
from tests.worker.scripts import Script, agent, drain

pytestmark = pytest.mark.anyio


@pytest.fixture
def received(monkeypatch):
    """The text that the database has sent for each statement."""
    reads, run = [], turnlog.AsyncStore._run

    def recording(store, statement):
        read = statement.read
        statement.read = lambda rows: reads.append(b"".join(rows).decode()) or read(rows)
        return run(store, statement)

    monkeypatch.setattr(turnlog.AsyncStore, "_run", recording)
    return reads


@pytest.fixture
def talk(store, async_store):
    """Makes one worker, and returns a function that has it answer a message."""

    def with_worker(model=lambda context: "Yes", **options):
        worker = turnlog.Worker(async_store, agent(model), any_tenant=True, **options)

        async def say(task, text):
            store.submit(task, user(text))
            await worker.run(until_idle=True)

        return say

    return with_worker


@pytest.mark.parametrize(("held_contexts", "is_sent_again"), [(2, False), (1, True)])
async def test_the_next_turn_reads_only_what_is_new_if_its_task_is_recent(
    talk, received, held_contexts, is_sent_again
):
    model = Script(*["Yes"] * 4)
    say = talk(model, held_contexts=held_contexts)
    for task, text in ("t", "First"), ("t", "Second"), ("other", "Hi"):
        await say(task, text)
    received.clear()
    await say("t", "Third")
    assert ("First" in "".join(received)) == is_sent_again
    assert [text for _, text in model.told[-1]] == ["First", "Yes", "Second", "Yes", "Third"]


@pytest.mark.parametrize("change", ["retract", "redact", "delete"])
async def test_what_was_taken_back_between_turns_is_not_sent(talk, store, admin, change):
    model = Script(*["Yes"] * 3)
    say = talk(model)
    await say("t", "Secret")
    await say("t", "Second")
    getattr(admin, change)("t", *([] if change == "delete" else [1]))
    await say("t", "Third")
    assert model.told[-1] == story(store.context("t"))[:-1]
    assert "Secret" not in str(model.told[-1])


async def test_a_models_edit_of_one_request_is_not_in_the_next(talk):
    requests = []

    def editing(context):
        requests.append(copy.deepcopy(context["messages"]))
        context["messages"][0]["content"] += "!"
        return "Yes"

    say = talk(editing)
    for _ in range(4):
        await say("t", "Hi")
    assert [messages[0] for messages in requests] == [user("Hi")] * 4


async def test_a_worker_holds_the_contexts_of_all_the_turns_that_it_runs(
    store, async_store, received
):
    count = 120
    everyone = asyncio.Barrier(count)
    for number in range(count):
        store.append(f"t{number}", [user("Earlier"), assistant("Yes")])
        store.submit(f"t{number}", user("Go"))

    async def model(context):
        await everyone.wait()
        return "Done"

    await drain(async_store, agent(model), concurrency=count)
    assert sum("Earlier" in read for read in received) == count
