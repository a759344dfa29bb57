"""TurnlogConversationStore under a real Agent, with Pydantic AI's own store as the reference."""

import asyncio
import random
import re
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from dataclasses import asdict

import psycopg
import pytest
from pydantic_ai import Agent, Conversation, DeferredToolRequests, DeferredToolResults
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import (
    BinaryContent,
    CompactionPart,
    ImageUrl,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RunUsage

import turnlog
from tests.frameworks.copies import copies
from tests.support.needs import CHECKOUT
from tests.support.talk import FORMATS, assistant, calls, said, shown, story, user
from turnlog.pydantic_ai import TurnlogConversationStore

pytestmark = pytest.mark.anyio
PNG = b"\x89PNG\r\n\x1a\n\xff\xfe\xfd"


@pytest.fixture
async def ours(dsn_as):
    async with turnlog.AsyncStore(dsn_as("turnlog_service")) as pooled:
        yield TurnlogConversationStore(pooled)


def script(messages, info):
    last = messages[-1].parts[-1]
    if isinstance(last, UserPromptPart) and last.content in ("Weather?", "Refund?"):
        tool = last.content[:-1].lower()
        return ModelResponse([ToolCallPart(tool, {"of": "Oslo"}, f"c{len(messages)}")])
    return ModelResponse([TextPart(f"Reply {len(messages)}")])


def clerk(**options):
    agent = Agent(FunctionModel(script), output_type=[str, DeferredToolRequests], **options)
    agent.tool_plain(name="weather")(lambda of: f"Rain in {of}")
    agent.tool_plain(name="refund", requires_approval=True)(lambda of: f"Refunded {of}")
    return agent


async def talk(conversations, *questions, agent=None, **options):
    for question in questions:
        conversation = await conversations.load("t") or Conversation(conversation_id="t")
        result = await (agent or clerk()).run(question, conversation=conversation, **options)
        await conversations.save(result)
    return result.conversation


def ask(text):
    return ModelRequest([UserPromptPart(text)])


def say(text, **fields):
    return ModelResponse([TextPart(text)], **fields)


def texts(store, task="t"):
    return [text for _, text in shown(store, task)]


def words(conversation):
    return [getattr(part, "content", "call") for m in conversation.messages for part in m.parts]


async def test_a_run_is_stored_once_and_continues_with_any_provider(ours, store, admin, db):
    agent = clerk(system_prompt="Be brief.", instructions="Be kind.")
    ran = await talk(ours, "Weather?", "Sure?", agent=agent)
    loaded = await ours.load("t")
    assert (loaded.messages, loaded.usage) == (ran.messages, ran.usage)
    assert [copies(db, text) for text in ("Weather?", "Rain in Oslo", "Reply 3")] == [1, 1, 1]
    assert texts(store) == ["Weather?", "Reply 3", "Sure?", "Reply 5"]
    for format in FORMATS:
        context = store.context("t", format)
        assert said(context) == shown(store, "t")
        assert ("result", "c1", "Rain in Oslo") in story(context)
        assert "Be brief.\\n\\nBe kind." in str(context)
    assert sum(row.input_tokens for row in store.usage("t")) == ran.usage.input_tokens
    store.append("t", [user("And then?"), assistant("Sun")], "anthropic")
    with pytest.raises(ConversationConflict):
        await ours.save(loaded)
    assert words(await talk(ours, "Thanks"))[-4:] == ["And then?", "Sun", "Thanks", "Reply 9"]
    assert admin.verify("t") == []


async def test_a_paused_run_is_resumed_by_another_process(ours, store, dsn_as, db):
    paused = await talk(ours, "Refund?")
    other = TurnlogConversationStore(dsn_as("turnlog_service"), tenant="")
    assert (await other.load("t")).deferred_tool_requests == paused.deferred_tool_requests
    assert (await other.list_conversations())[0].deferred_tool_requests is not None
    assert copies(db, '"tool-call"') == 1
    assert [call.name for call in store.open_calls("t")] == ["refund"]
    done = await talk(
        other, None, deferred_tool_results=DeferredToolResults(approvals={"c1": True})
    )
    assert "Refunded Oslo" in words(done)
    assert (await ours.load("t")).deferred_tool_requests is None
    assert store.open_calls("t") == []


async def test_a_branch_is_a_version_of_a_turn(ours, store, admin):
    first = await talk(ours, "Hi", "Old", "Later", agent=clerk(system_prompt="Be brief."))
    await ours.branch("t", at=2, expected_revision=first.revision)
    edited = await talk(ours, "New")
    assert texts(store) == ["Hi", "Reply 1", "New", "Reply 3"]
    assert [version.current for version in store.versions("t", "~2")] == [False, True]
    (tip,) = (await ours.read_record("t")).branches
    back = await ours.branch("t", from_entry=tip, expected_revision=edited.revision)
    assert back.messages == first.messages
    assert texts(store) == ["Hi", "Reply 1", "Old", "Reply 3", "Later", "Reply 5"]
    assert admin.verify("t") == []


async def test_a_branch_within_a_turn_is_billed_once_and_redacted_whole(ours, store, admin, db):
    first = await talk(ours, "Weather?")
    await ours.branch("t", at=3, expected_revision=first.revision)
    again = await talk(ours, None)
    assert len(store.versions("t", "~1")) == 2
    assert texts(store) == ["Weather?", "Reply 3"]
    assert sum(row.input_tokens for row in store.usage("t")) == again.usage.input_tokens
    admin.redact("t", store.history("t")[2].seq)
    assert copies(db, "Rain in Oslo") == 0
    assert "Rain in Oslo" not in words(await ours.load("t"))
    assert admin.verify("t") == []


async def test_the_users_own_regenerate_reaches_what_is_loaded(ours, store):
    await talk(ours, "Hi", "Old")
    store.regenerate("t", "~2")
    assert words(await talk(ours, None)) == texts(store) == ["Hi", "Reply 1", "Old", "Reply 3"]
    store.rewind("t", "~1")
    assert words(await ours.load("t")) == []


@pytest.mark.parametrize("summary", [[], [ask("In short")]])
async def test_the_user_keeps_what_is_trimmed_or_summarised(summary, ours, store, admin, db):
    conversation = await talk(ours, "Secret", "Recent")
    conversation.messages = [*summary, *conversation.messages[2:]]
    conversation.new_message_index = None
    await ours.save(conversation)
    assert (await ours.load("t")).messages == conversation.messages
    await talk(ours, "Next")
    assert texts(store)[:5] == ["Secret", "Reply 1", "Recent", "Reply 3", "Next"]
    assert copies(db, "Recent") == 1
    admin.retract("t", 1)
    assert words(await ours.load("t"))[0] == "Recent"
    admin.redact("t", 1)
    assert words(await ours.load("t"))[0] == "Recent"
    assert copies(db, "In short") == 0


@pytest.mark.parametrize(("hide", "left"), [("redact", 0), ("retract", 2)])
async def test_hidden_text_is_gone_from_what_is_loaded(ours, admin, db, hide, left):
    summed_up = ModelResponse([CompactionPart("They have a Secret"), TextPart("Fine")])
    messages = [ask("My Secret"), say("Noted"), ask("And?"), summed_up]
    await ours.save(Conversation(conversation_id="t", messages=messages))
    assert (await ours.load("t")).messages == messages
    getattr(admin, hide)("t", 1)
    assert words(await ours.load("t")) == ["Noted", "And?", "Fine"]
    assert copies(db, "Secret") == left


@pytest.mark.parametrize("hide", ["redact", "retract"])
async def test_a_run_that_began_before_a_message_was_hidden_cannot_save(ours, admin, db, hide):
    await ours.save(Conversation(conversation_id="t", messages=[ask("My Secret"), say("Noted")]))
    running = await ours.load("t")
    getattr(admin, hide)("t", 1)
    summed_up = ModelResponse([CompactionPart("They have a Secret"), TextPart("Fine")])
    running.messages.extend([ask("And?"), summed_up])
    with pytest.raises(ConversationConflict):
        await ours.save(running)
    again = await ours.load("t")
    again.messages.extend([ask("And?"), say("Fine")])
    await ours.save(again)
    assert words(await ours.load("t")) == ["Noted", "And?", "Fine"]


async def test_redacting_a_deferred_call_takes_its_arguments(ours, admin, db):
    await talk(ours, "Refund?")
    admin.redact("t", 2)
    assert (await ours.load("t")).deferred_tool_requests is None
    assert copies(db, "Oslo") == 0


async def test_the_gate_reaches_what_is_loaded_and_forked(ours, db):
    draft = say("Secret", metadata={"message_type": "draft"})
    await ours.save(Conversation(conversation_id="t", messages=[ask("Hi"), draft]))
    await ours.fork("t", new_conversation_id="f")
    for id in "tf":
        assert words(await ours.load(id)) == ["Hi", "This message is not available."]
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    assert (await ours.load("t")).messages[1] == (await ours.load("f")).messages[1] == draft


async def test_delete_removes_the_text_but_not_a_forks(ours, store, db):
    stale = await talk(ours, "Hi", "Secret")
    await ours.fork("t", at=2, new_conversation_id="f")
    await ours.delete("t")
    assert await ours.load("t") is None and copies(db, "Secret") == 0
    assert words(await ours.load("f")) == texts(store, "f") == ["Hi", "Reply 1"]
    assert store.usage("f") == []
    assert words(await talk(ours, "Again")) == ["Again", "Reply 1"]
    with pytest.raises(ConversationConflict):
        await ours.save(stale)


async def test_of_two_saves_at_once_one_wins(ours):
    await talk(ours, "Hi")
    rivals = [await ours.load("t") for _ in range(4)]
    for number, rival in enumerate(rivals):
        rival.messages.append(ask(str(number)))
    outcomes = await asyncio.gather(*map(ours.save, rivals), return_exceptions=True)
    assert sorted(type(o).__name__ for o in outcomes) == [*["ConversationConflict"] * 3, "list"]
    assert len((await ours.load("t")).messages) == 3


async def test_a_save_that_is_rolled_back_is_not_held(ours, dsn_as):
    await talk(ours, "Hi")
    async with await psycopg.AsyncConnection.connect(dsn_as("turnlog_service")) as connection:
        inside = TurnlogConversationStore(connection)
        await talk(inside, "Undone")
        assert len((await inside.load("t")).messages) == 4
        await connection.rollback()
    assert words(await talk(ours, "Kept")) == ["Hi", "Reply 1", "Kept", "Reply 3"]


async def test_tenants_are_kept_apart(ours, dsn_as):
    await talk(ours, "Hi")
    other = TurnlogConversationStore(dsn_as("turnlog_service"), tenant="other")
    assert await other.load("t") is None and await other.list_conversations() == []


async def test_a_change_to_what_was_loaded_changes_nothing_held(ours):
    ran = await talk(ours, "Weather?")
    loaded = await ours.load("t")
    loaded.messages[1].parts[0].args["of"] = "Lima"
    loaded.messages[0].parts.clear()
    assert (await ours.load("t")).messages == ran.messages


async def test_another_formats_call_is_not_passed_off(ours, store):
    store.append("t", [user("Hi"), *calls("openai_chat", "c")])
    with pytest.raises(turnlog.WrongState, match="seq 2"):
        await ours.load("t")


def every_sort():
    image = BinaryContent(PNG, media_type="image/png")
    made = [
        ToolCallPart("look", args, id) for args, id in ((None, "a"), ('{"n": 1}', "b"), ({}, "c"))
    ]
    results = [ToolReturnPart("look", ["A cat", image], "a"), ToolReturnPart("look", None, "b")]
    return [
        ModelRequest([SystemPromptPart("Be brief.")]),
        ask(["What's \0 this \\u0041?", image, ImageUrl("https://example.com/a.png")]),
        ModelResponse([ThinkingPart("Hm"), *made]),
        ModelRequest([*results, RetryPromptPart("Bad", tool_name="look", tool_call_id="c")]),
        say("A dog"),
        ModelRequest([RetryPromptPart("Look again")]),
        say("A cat"),
    ]


async def test_every_sort_of_message_comes_back_as_it_was(ours):
    messages = every_sort()
    await ours.save(Conversation(conversation_id="t", messages=messages))
    dump, load = ModelMessagesTypeAdapter.dump_json, ModelMessagesTypeAdapter.validate_json
    assert dump((await ours.load("t")).messages) == dump(load(dump(messages)))


def test_the_format_is_shown_and_translated_but_not_written(store, admin):
    store.append("t", ModelMessagesTypeAdapter.dump_json(every_sort()).decode(), "pydantic_ai")
    question, *replies = store.messages("t")
    assert [reply.content for reply in replies] == ["A dog", "A cat"]
    assert store.attachment("t", question.attachments[0]["handle"]).content == PNG
    context = store.context("t", "anthropic")
    assert "Be brief." in str(context["system"]) and ("user", "Look again") in story(context)
    with_image, _, failed = context["messages"][2]["content"]
    assert with_image["content"][1]["source"]["data"] == "iVBORw0KGgr//v0=" and failed["is_error"]
    with pytest.raises(turnlog.InvalidInput, match="unknown format"):
        store.context("t", "pydantic_ai")
    for bad in ({"parts": []}, {"kind": "request", "parts": [1]}, {"kind": "response"}):
        with pytest.raises(turnlog.InvalidInput, match="not a message in format pydantic_ai"):
            store.append("t", bad, "pydantic_ai")
    assert admin.verify("t") == []


async def act(conversations, seen_ids, choice):
    """Do one thing, and return its outcome with each entry's id as its order of appearance."""
    action, id, other, number, added, scope = choice
    loaded = await conversations.load(id)
    entry = seen_ids[-1 - number % len(seen_ids)] if seen_ids else "none"
    revision = loaded and loaded.revision
    if action in ("save", "rewrite", "stale"):
        loaded = loaded or Conversation(conversation_id=id)
        if action == "rewrite":
            loaded.messages, loaded.new_message_index = loaded.messages[number % 3 :], None
        loaded.revision = "old" if action == "stale" else revision
        loaded.messages += added
        loaded.usage += RunUsage(requests=1)
        seen_ids += [new.id for new in await conversations.save(loaded, scope=scope)]
    elif action == "at":
        return words(await conversations.branch(id, at=number, expected_revision=revision))
    elif action == "back":
        return words(await conversations.branch(id, from_entry=entry, expected_revision=revision))
    elif action == "fork":
        return words(await conversations.fork(id, at=number or None, new_conversation_id=other))
    elif action == "update":
        await conversations.update(id, title=str(number), metadata={"n": number}, scope=scope)
    elif action == "entry" and loaded and loaded.messages:
        (last,) = await conversations.load_entries(id, limit=1)
        return (await conversations.read_entry(last.id)).message
    elif action == "delete":
        await conversations.delete(id, scope=scope)


async def state(conversations, seen_ids):
    def place(id):
        return id and seen_ids.index(id)

    found = {}
    for record in await conversations.list_conversations():
        fields = asdict(record) | {"revision": None, "updated_at": None}
        fields |= {key: place(fields[key]) for key in ("head_id", "forked_at")}
        fields["branches"] = [place(tip) for tip in record.branches]
        entries = await conversations.load_entries(record.conversation_id)
        fields["entries"] = [(place(e.id), place(e.parent_id), e.message) for e in entries]
        found[record.conversation_id] = fields
    return list(found.items())


@pytest.mark.parametrize("seed", range(8))
async def test_any_mix_of_calls_matches_the_reference(seed, ours, store, admin):
    chance = random.Random(seed)
    sides = [(InMemoryConversationStore(), []), (ours, [])]
    weights = {"save": 9, "at": 3, "back": 4, "fork": 1, "update": 1, "delete": 1, "stale": 1}
    weights |= {"entry": 1, "rewrite": seed % 2}
    for step in range(60):
        added = [ask(f"q{step}"), say(f"a{step}"), say(f"b{step}")]
        added = chance.choice([added[:2], added[:2], added[:1], added[1:2], added, []])
        (action,) = chance.choices(list(weights), list(weights.values()))
        id, other = chance.choice("tttf"), chance.choice("fg")
        choice = (
            action,
            id,
            other,
            chance.randrange(7),
            added,
            chance.choice([None] * 5 + ["ann"]),
        )
        outcomes = []
        for conversations, seen_ids in sides:
            try:
                outcome = await act(conversations, seen_ids, choice)
            except UserError as error:
                outcome = type(error)
            outcomes.append((outcome, await state(conversations, seen_ids)))
        assert outcomes[0] == outcomes[1], (step, action)
        if not weights["rewrite"] and (loaded := await ours.load(id)):
            assert texts(store, id) == words(loaded), (step, action)
    assert admin.verify() == []


async def test_the_example_in_the_docs_runs(dsn_as, store):
    page = (CHECKOUT / "docs/pydantic-ai.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    names = {"agent": clerk(), "dsn": dsn_as("turnlog_service"), "Conversation": Conversation}
    await eval(compile(code, "docs", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert texts(store, "trip") == ["Will it snow?", "Reply 1"]
