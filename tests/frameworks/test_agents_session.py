"""TurnlogSession under the real Runner, with the SDK's SQLiteSession as the reference."""

import asyncio
import gc
import json
import random
import re
import time
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

import httpx2
import openai
import psycopg
import pytest
from agents import Agent, Runner, RunState, SQLiteSession, function_tool, set_tracing_disabled
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession, Session
from agents.testing import ScriptedModel, assistant_message, function_call
from cryptography.fernet import InvalidToken
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import AsyncConnectionPool
from sqlalchemy import URL
from sqlalchemy.ext.asyncio import create_async_engine

import turnlog
from tests.frameworks.copies import copies
from tests.support.cluster import OWNER
from tests.support.needs import CHECKOUT
from tests.support.talk import (
    FORMATS,
    UNKNOWN_OUTCOME,
    assistant,
    calls,
    result,
    said,
    shown,
    story,
    system,
    user,
)
from tests.upgrade.old import old_database
from turnlog import migrate
from turnlog.agents import TurnlogSession

pytestmark = pytest.mark.anyio
RESPONSES = "openai_responses"
set_tracing_disabled(True)


@pytest.fixture
def service_dsn(dsn_as):
    return dsn_as("turnlog_service")


@pytest.fixture
async def pooled(service_dsn):
    async with turnlog.AsyncStore(service_dsn) as opened:
        yield opened


@pytest.fixture
def session(pooled):
    return TurnlogSession("t", pooled)


@pytest.fixture
def reference():
    opened = SQLiteSession("t")
    yield opened
    opened.close()


@pytest.fixture
def both_views(store, admin):
    """The conversation, once the user's view, the model's and the log are seen to agree."""

    def check():
        for format in FORMATS:
            assert said(store.context("t", format)) == shown(store, "t")
        assert admin.verify("t") == []
        return shown(store, "t")

    return check


def url_of(dsn, driver="asyncpg"):
    parts = conninfo_to_dict(dsn)
    query = {key: parts[key] for key in ("host", "port") if key in parts}
    return URL.create(f"postgresql+{driver}", parts["user"], database=parts["dbname"], query=query)


@function_tool
def weather(city: str) -> str:
    return f"Rain in {city}"


@function_tool(needs_approval=True)
def refund(order: int) -> str:
    return f"Refunded {order}"


def reply(text):
    return [assistant_message(text, item_id=f"msg_{text}")]


def forecaster():
    asks = [function_call("weather", {"city": city}, call_id=city) for city in ("Oslo", "Lima")]
    model = ScriptedModel([asks, reply("Wet"), reply("Yes")])
    return Agent("forecaster", model=model, tools=[weather])


async def tools(session):
    agent = forecaster()
    for question in ("Weather?", "Sure?"):
        await Runner.run(agent, question, session=session)
    return agent.model


async def streaming(session):
    agent = forecaster()
    for question in ("Weather?", "Sure?"):
        async for _ in Runner.run_streamed(agent, question, session=session).stream_events():
            pass
    return agent.model


async def handoff(session):
    transfer = function_call("transfer_to_billing", {}, call_id="h1")
    model = ScriptedModel([[transfer], reply("Paid"), reply("Bye")])
    triage = Agent("triage", model=model, handoffs=[Agent("billing", model=model)])
    first = await Runner.run(triage, "My bill?", session=session)
    assert first.last_agent.name == "billing"
    await Runner.run(first.last_agent, "Thanks", session=session)
    return model


async def approval(session):
    model = ScriptedModel([[function_call("refund", {"order": 7}, call_id="r1")], reply("Done")])
    agent = Agent("clerk", model=model, tools=[refund])
    paused = await Runner.run(agent, "Refund 7", session=session)
    state = await RunState.from_string(agent, paused.to_state().to_string())
    state.approve(*state.get_interruptions())
    await Runner.run(agent, state, session=session)
    assert model.calls[-1].input[-1]["output"] == "Refunded 7"
    return model


async def same_words_twice(session):
    agent = Agent("echo", model=ScriptedModel([reply("Hello")]))
    await Runner.run(agent, [user("Hi"), user("Hi")], session=session)
    return agent.model


async def limited(session):
    session.session_settings.limit = 2  # cuts between the calls and a result
    return await tools(session)


def compacting(session, should=lambda state: False):
    """As OpenAI does, it gives back the user's messages with new ids, and then its summary."""

    def compact(request):
        asked = [
            i["content"] for i in json.loads(request.content)["input"] if i.get("role") == "user"
        ]
        blocks = [[{"type": "input_text", "text": c}] if isinstance(c, str) else c for c in asked]
        output = [{"id": "msg_k", "type": "message", "role": "user", "content": b} for b in blocks]
        output.append({"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"})
        return httpx2.Response(200, json={"id": "r", "output": output})

    transport = httpx2.AsyncClient(transport=httpx2.MockTransport(compact))
    return OpenAIResponsesCompactionSession(
        "t",
        session,
        client=openai.AsyncOpenAI(api_key="unused", http_client=transport),
        model="gpt-5",
        compaction_mode="input",
        should_trigger_compaction=should,
    )


async def compaction(session):
    wrapper = compacting(session, lambda state: user("Weather?") in state["session_items"])
    model = await tools(wrapper)
    assert [item.get("type") for item in model.calls[-1].input] == ["message", "compaction", None]
    await wrapper.run_compaction({"force": True})
    return model


async def limited_compaction(session):
    session.session_settings.limit = 2
    model = await tools(compacting(session, lambda state: user("Sure?") in state["session_items"]))
    assert "function_call_output" not in [item.get("type") for item in model.calls[-1].input]
    assert (await session.get_items())[-1]["type"] == "compaction"
    return model


@pytest.mark.parametrize(
    ("run", "texts"),
    [
        (tools, ["Weather?", "Wet", "Sure?", "Yes"]),
        (streaming, ["Weather?", "Wet", "Sure?", "Yes"]),
        (handoff, ["My bill?", "Paid", "Thanks", "Bye"]),
        (approval, ["Refund 7", "Done"]),
        (same_words_twice, ["Hi", "Hi", "Hello"]),
        (limited, ["Weather?", "Wet", "Sure?", "Yes"]),
        (compaction, ["Weather?", "Wet", "Sure?", "Yes"]),
        (limited_compaction, ["Weather?", "Wet", "Sure?", "Yes"]),
    ],
)
async def test_the_runner_behaves_as_on_sqlite(run, texts, session, reference, store, admin):
    ours, theirs = await run(session), await run(reference)
    assert [call.input for call in ours.calls] == [call.input for call in theirs.calls]
    assert json.dumps(await session.get_items(99)) == json.dumps(await reference.get_items(99))
    assert [text for _, text in shown(store, "t")] == texts
    assert said(store.context("t", RESPONSES)) == shown(store, "t")
    assert {call.state for call in store.tool_calls("t")} <= {"answered"}
    assert admin.verify("t") == []


@pytest.mark.parametrize("seed", range(5))
async def test_any_mix_of_calls_matches_sqlite(seed, session, reference, store, admin):
    chance = random.Random(seed)
    for step in range(60):
        id = chance.choice("ab")
        menu = [user(f"u{step}"), assistant(f"a{step}"), system(f"s{step}")]
        menu += [*calls(RESPONSES, id), result(RESPONSES, id, f"r{step}")]
        method, *arguments = chance.choices(
            [
                ("add_items", chance.choices(menu, k=chance.randrange(4))),
                ("pop_item",),
                ("clear_session",),
                ("get_items", chance.randrange(6)),
            ],
            weights=[8, 5, 1, 2],
        )[0]
        expected = await getattr(reference, method)(*arguments)
        assert await getattr(session, method)(*arguments) == expected
        items = await reference.get_items()
        assert await session.get_items() == items
        assert shown(store, "t") == said({"input": items})
        assert said(store.context("t", RESPONSES)) == shown(store, "t")
    assert admin.verify("t") == []


async def test_items_come_back_as_written(session):
    items = [
        {"content": "nul \0, half \ud83d, '); DROP TABLE x; -- :p1 {0} %s", "role": "user"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "status": None},
        {"type": "not_invented_yet", "z": 1e23, "a": -0.0, "big": 2**70},
        {"type": "item_reference", "id": "msg_1"},
        result(RESPONSES, "orphan", "out"),
    ]
    await session.add_items(items)
    assert json.dumps(await session.get_items()) == json.dumps(items)
    assert json.dumps([await session.pop_item() for _ in items]) == json.dumps(items[::-1])


async def test_a_popped_result_reopens_its_call_and_only_the_context_is_repaired(session, store):
    asked = [user("Go"), *calls(RESPONSES, "c")]
    await session.add_items([*asked, result(RESPONSES, "c", "first")])
    await session.pop_item()
    assert await session.get_items() == asked
    assert story(store.context("t", RESPONSES))[-1] == ("result", "c", UNKNOWN_OUTCOME)
    await session.add_items([result(RESPONSES, "c", "second")])
    assert story(store.context("t", RESPONSES))[-1] == ("result", "c", "second")


@pytest.mark.parametrize(
    ("limit", "count"), [(None, 2), (1, 1), (3, 3), (0, 0), (-1, 4), (2**63, 4)]
)
async def test_a_limit_overrides_the_settings(limit, count, pooled):
    session = TurnlogSession("t", pooled, session_settings={"limit": 2})
    items = [user(text) for text in "abcd"]
    await session.add_items(items)
    assert await session.get_items(limit) == items[4 - count :]


async def test_an_empty_session_writes_nothing(session, store):
    assert isinstance(session, Session)
    await session.add_items([])
    await session.clear_session()
    assert await session.pop_item() is None
    assert store.tasks() == []


async def test_clearing_deletes_and_the_id_starts_again(session, store, db, both_views):
    items = [system("Be brief"), assistant("Welcome"), user("a"), assistant("b"), user("secret")]
    await session.add_items(items)
    await session.clear_session()
    assert both_views() == store.events("t") == []
    assert copies(db, "secret") == 0
    await session.add_items(items[1:4])
    assert await session.get_items() == items[1:4]
    assert shown(store, "t") == [("assistant", "Welcome"), ("user", "a"), ("assistant", "b")]


@pytest.mark.parametrize("hide", ["clear", "rewind"])
async def test_a_reply_may_follow_a_clear_or_a_rewind(hide, session, store, both_views):
    await session.add_items([user("a")])
    getattr(store, hide)(*["t", "~1"][: 1 + (hide == "rewind")])
    with pytest.raises(turnlog.TurnEnded):
        store.append("t", assistant("late"))
    await session.add_items([assistant("b"), assistant("c")])
    assert await session.get_items() == [assistant("b"), assistant("c")]
    assert shown(store, "t") == [("assistant", "b"), ("assistant", "c")]


class Logged:
    """A wrapper of someone's own, which hides from the SDK how the session can be compacted."""

    def __init__(self, session):
        self.session_id, self.session_settings = session.session_id, session.session_settings
        self.get_items, self.add_items = session.get_items, session.add_items
        self.pop_item, self.clear_session = session.pop_item, session.clear_session


@pytest.mark.parametrize("wrap", [lambda session: session, Logged])
async def test_compaction_stores_no_message_twice_and_hides_none(wrap, session, store, db):
    await tools(session)
    await compacting(wrap(session)).run_compaction({"force": True})
    assert [item["type"] for item in await session.get_items()] == [*["message"] * 2, "compaction"]
    assert [copies(db, text) for text in ("Weather?", "Sure?", "Rain in Oslo")] == [1, 1, 1]
    assert [text for _, text in shown(store, "t")] == ["Weather?", "Wet", "Sure?", "Yes"]
    assert ("result", "Oslo", "Rain in Oslo") in story(store.context("t", "anthropic"))
    await compacting(wrap(session)).clear_session()
    assert store.events("t") == []


async def test_compaction_goes_through_a_subclass_that_changes_what_it_stores(pooled, store):
    class Marking(TurnlogSession):
        async def add_items(self, items):
            await super().add_items([item | {"marked": True} for item in items])

    session = Marking("t", pooled)
    await session.add_items([user("a"), assistant("b")])
    await compacting(session).run_compaction({"force": True})
    items = await session.get_items()
    assert [(i["type"], i["marked"]) for i in items] == [("message", True), ("compaction", True)]
    assert shown(store, "t") == [("user", "a"), ("assistant", "b")]


async def test_a_redaction_takes_the_text_and_any_summary_of_it(session, admin, db):
    await session.add_items([user("a"), assistant("secret"), user("b")])
    await compacting(session).run_compaction({"force": True})
    await session.add_items([assistant("c")])
    assert len(await session.get_items()) == 4
    admin.redact("t", 2)
    assert await session.get_items() == [user("a"), user("b"), assistant("c")]
    assert copies(db, "secret") == copies(db, "opaque") == 0


@pytest.mark.parametrize(
    ("hide", "what", "lasts"),
    [("retract", 2, False), ("rewind", "~2", False), ("retract", 5, True), ("rewind", "~3", True)],
)
async def test_a_compaction_lasts_until_what_it_covers_is_hidden(session, store, hide, what, lasts):
    await session.add_items([user("a"), assistant("b"), user("c")])
    await compacting(session).run_compaction({"force": True})
    await session.add_items([user("d")])
    getattr(store, hide)("t", what)
    items = await session.get_items()
    assert ("opaque" in str(items)) is lasts
    assert lasts or [item["content"] for item in items] == [text for _, text in shown(store, "t")]


@pytest.mark.parametrize("hide", ["redact", "retract"])
async def test_a_compaction_item_goes_with_a_message_before_it(session, admin, hide):
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    await session.add_items([user("a"), assistant("secret"), user("b"), item, assistant("c")])
    assert item in await session.get_items()
    getattr(admin, hide)("t", 2)
    assert await session.get_items() == [user("a"), user("b"), assistant("c")]


async def test_a_gated_reply_is_loaded_as_its_placeholder(session, store, db):
    store.append("t", [user("a"), assistant("secret")], meta=[None, {"message_type": "draft"}])
    assert (await session.get_items())[1] == assistant("This message is not available.")
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    assert (await session.get_items())[1] == assistant("secret")


async def test_changing_what_was_loaded_changes_nothing_held(session):
    await session.add_items([user([{"type": "input_text", "text": "a"}])])
    (await session.get_items())[0]["content"][0]["text"] = "b"
    assert (await session.get_items())[0]["content"][0]["text"] == "a"


async def test_a_limit_finds_items_far_back_in_the_log(session, store):
    await session.add_items([user(str(n)) for n in range(60)])
    for seq in range(51, 61):
        store.retract("t", seq)
    assert await session.get_items(2) == [user("48"), user("49")]


async def test_encrypted_items_are_in_neither_view(session, store, db, both_views):
    encrypted = EncryptedSession("t", session, "key")
    model = await tools(encrypted)
    assert model.calls[-1].input[0] == user("Weather?")
    assert both_views() == [] and copies(db, "Weather?") == 0
    assert all(story(store.context("t", format)) == [] for format in FORMATS)
    with pytest.raises(InvalidToken):
        await EncryptedSession("t", session, "another key").pop_item()
    assert (await encrypted.pop_item())["content"][0]["text"] == "Yes"


async def test_a_url_may_have_asyncpgs_options(service_dsn):
    url = url_of(service_dsn).update_query_dict({"prepared_statement_cache_size": "0"})
    session = TurnlogSession.from_url("t", url=url)
    await use_every_method(session)
    await session.close()


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_with_compaction_matches_sqlite(seed, session, reference, store, admin):
    chance = random.Random(seed)
    for step in range(50):
        added = chance.choices([user(f"u{step}"), assistant(f"a{step}"), user("same")], k=2)
        action, start = (
            chance.choice(["add", "add", "pop", "compact", "suffix"]),
            chance.randrange(3),
        )
        before, results = shown(store, "t"), []
        for each in (reference, session):
            if action == "add":
                results.append(await each.add_items(added))
            elif action == "pop":
                results.append(await each.pop_item())
            elif action == "compact":
                results.append(await compacting(each).run_compaction({"force": True}))
            else:
                snapshot = await each._get_compaction_snapshot(4)
                results.append((snapshot.complete, await snapshot.replace_suffix(start, added)))
        assert results[0] == results[1]
        assert await session.get_items() == await reference.get_items()
        assert action in ("add", "pop") or shown(store, "t") == before
    assert admin.verify("t") == []


async def test_clearing_reaches_a_late_reply_in_a_turn_whose_opener_is_gone(session, store):
    await session.add_items([user("a"), user("b")])
    store.retract("t", 1)
    store.append("t", assistant("late"), turn_id="~1")
    await session.clear_session()
    assert await session.get_items() == shown(store, "t") == []


async def test_a_clear_that_fails_halfway_removes_nothing(session, db):
    items = [system("Be brief"), user("a")]
    await session.add_items(items)
    db.execute("ALTER TABLE turnlog.trace_events ADD CHECK (event_type <> 'deleted')")
    with pytest.raises(psycopg.errors.CheckViolation):
        await session.clear_session()
    assert await session.get_items() == items


async def test_a_bad_item_stores_none_of_its_batch(session):
    with pytest.raises(turnlog.InvalidInput):
        await session.add_items([user("a"), {"role": "robot", "content": "b"}])
    assert await session.get_items() == []


async def test_another_formats_message_is_not_passed_off_as_an_item(session, store):
    store.append("t", user("plain text is an item in every format"))
    assert len(await session.get_items()) == 1
    store.append("t", calls("openai_chat", "c"))
    with pytest.raises(turnlog.WrongState, match="seq 2"):
        await session.get_items()


async def test_concurrent_pops_each_get_their_own_item(session, both_views):
    await session.add_items([user(str(n)) for n in range(30)])
    popped = await asyncio.gather(*(session.pop_item() for _ in range(32)))
    assert sorted(int(item["content"]) for item in popped if item) == list(range(30))
    assert both_views() == []


async def test_pops_among_appends_always_take_the_latest(session, store):
    await session.add_items([user("old")] * 30)
    adds = [session.add_items([user(str(n))]) for n in range(30)]
    await asyncio.gather(*(call for add in adds for call in (add, session.pop_item())))
    stack = []
    for event in store.events("t"):
        if event.event_type == "message":
            stack.append(event.seq)
        elif event.event_type == "retracted":
            assert event.data["seq"] == stack.pop()
    assert len(stack) == 30


async def test_a_clear_among_appends_never_splits_a_batch(session, both_views):
    batch = [system("s"), user("u"), assistant("a")]
    for _ in range(15):
        work = [session.add_items(batch), session.clear_session()]
        work += [session.add_items(batch), session.clear_session(), session.get_items()]
        for items in ((await asyncio.gather(*work))[-1], await session.get_items()):
            assert items == batch * (len(items) // 3)
    await session.clear_session()
    await session.add_items(batch)
    both_views()


@pytest.mark.not_on_citus("watches one node's locks")
async def test_a_clear_takes_in_a_batch_that_commits_while_it_waits(session, service_dsn, db):
    waiting = "SELECT FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    await session.add_items([*calls(RESPONSES, "c"), user("a")])
    with psycopg.connect(service_dsn) as writer:
        late = [result(RESPONSES, "c", "out"), assistant("late")]
        turnlog.Store(writer).append("t", late, RESPONSES)
        clearing = asyncio.create_task(session.clear_session())
        while not db.execute(waiting, [writer.info.backend_pid]).rowcount:
            assert not clearing.done()
            await asyncio.sleep(0.01)
    await clearing
    assert await session.get_items() == []


async def test_pops_in_callers_transactions_queue_and_roll_back(session, service_dsn):
    async def pop(keep):
        async with (
            await psycopg.AsyncConnection.connect(service_dsn) as connection,
            connection.transaction(force_rollback=not keep),
        ):
            return await TurnlogSession("t", connection).pop_item()

    items = [user(text) for text in "abcdef"]
    await session.add_items(items)
    assert all(await asyncio.gather(*(pop(keep) for keep in [True, False] * 4)))
    assert await session.get_items() == items[:2]


async def use_every_method(session):
    await session.add_items([system("s"), user("a"), user("b")])
    assert await session.pop_item() == user("b")
    await session.clear_session()
    await session.add_items([user("c")])
    assert await session.get_items() == [user("c")]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_an_engine_serves(driver, service_dsn, store):
    engine = create_async_engine(url_of(service_dsn, driver))
    await use_every_method(TurnlogSession("t", engine=engine, tenant="acme"))
    assert engine.pool.checkedout() == 0
    await engine.dispose()
    assert shown(store.for_tenant("acme"), "t") == [("user", "c")]


async def test_a_pool_serves(service_dsn):
    async with AsyncConnectionPool(service_dsn, open=False) as pool:
        await use_every_method(TurnlogSession("t", pool))


async def test_tenants_are_kept_apart(pooled):
    await use_every_method(TurnlogSession("t", pooled.for_tenant("acme")))
    with pytest.raises(turnlog.OtherTenant):
        await TurnlogSession("t", pooled, tenant="other").add_items([user("x")])
    await TurnlogSession("t", pooled, tenant="acme").pop_item()
    assert await pooled.for_tenant("acme").messages("t") == []


def test_arguments_that_cannot_work_are_refused():
    with pytest.raises(turnlog.InvalidInput, match="not sqlite"):
        TurnlogSession.from_url("t", url="sqlite+aiosqlite:///x.db")
    with pytest.raises(TypeError, match="source or an engine"):
        TurnlogSession("t")


def connections_settle_at_most(db, most):
    query = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
               AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
    for _ in range(200):  # a backend outlives its socket for a moment
        if db.execute(query).fetchone()[0] <= most:
            return True
        time.sleep(0.05)
    return False


def test_a_session_per_request_shares_one_pool_which_ends_with_its_loop(service_dsn, db):
    async def serve():
        sessions = [TurnlogSession(f"t{n}", service_dsn) for n in range(40)]
        await asyncio.gather(*(session.add_items([user("Hi")]) for session in sessions))
        assert connections_settle_at_most(db, 10)

    gc.disable()
    try:
        for _ in range(3):
            asyncio.run(serve())
        assert connections_settle_at_most(db, 0)
    finally:
        gc.enable()


def test_one_session_serves_run_sync_again_and_again(service_dsn, both_views):
    agent, session = forecaster(), TurnlogSession("t", service_dsn)
    for question in ("Weather?", "Sure?"):
        Runner.run_sync(agent, question, session=session)
    assert len(both_views()) == 4


def test_the_example_in_the_docs_runs_on_an_empty_database(empty_dsn):
    page = (CHECKOUT / "docs/agents-sdk.md").read_text()
    code = compile(
        re.search(r"```python\n(.*?)```", page, re.S)[1], "docs", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT
    )
    url = url_of(empty_dsn).update_query_dict({"ssl": "disable"}).render_as_string()
    asyncio.run(eval(code, {"agent": forecaster(), "url": url}))
    with turnlog.Store(empty_dsn) as store:
        assert shown(store, "user-123") == [("user", "Will it rain?"), ("assistant", "Wet")]


async def test_create_tables_never_upgrades(cluster):
    with old_database(cluster) as name:
        dsn = cluster.dsn(name, OWNER)
        with pytest.raises(turnlog.SchemaError, match="turnlog migrate"):
            await TurnlogSession("t", dsn, create_tables=True).get_items()
        assert migrate.current(dsn) == "0001"
