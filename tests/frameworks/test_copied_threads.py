"""What another store wrote is copied through an adapter, keeps its times, and goes on."""

from datetime import UTC, datetime

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Conversation
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart

from tests.frameworks.test_langgraph import T, ask, echo, exchanges, graph_on, shown, texts
from turnlog._shared.held import original_time
from turnlog.agents import TurnlogSession
from turnlog.langgraph import TurnlogSaver
from turnlog.pydantic_ai import TurnlogConversationStore

MAY, JUNE = datetime(2024, 5, 1, tzinfo=UTC), datetime(2024, 6, 1, tzinfo=UTC)


def times(store):
    return [message.created_at for message in store.messages("t")]


def test_checkpoints_with_string_versions_are_copied_and_run(store):
    theirs, ours = InMemorySaver(), TurnlogSaver(store)
    ask(graph_on(theirs, echo), 1)
    for saved in reversed(list(theirs.list(T))):
        with original_time(MAY):
            ours.put(saved.parent_config or T, saved.checkpoint, saved.metadata, {})
    assert texts(ask(graph_on(ours, echo), 2, 3)) == shown(store) == exchanges(1, 2, 3)
    assert times(store)[:2] == [MAY, MAY]
    assert times(store)[2] > JUNE


@pytest.mark.anyio
async def test_a_session_s_items_keep_their_times(store, dsn):
    session = TurnlogSession("t", dsn)
    for when, role in ((MAY, "user"), (JUNE.replace(tzinfo=None), "assistant")):
        with original_time(when):
            await session.add_items([{"role": role, "content": "Hello"}])
    assert times(store) == [MAY, JUNE]


@pytest.mark.anyio
async def test_pydantic_ai_s_messages_keep_their_own_times(store, dsn):
    messages = [
        ModelRequest([UserPromptPart("Hello", timestamp=MAY)]),
        ModelResponse([TextPart("Hello")], timestamp=JUNE),
    ]
    with original_time(datetime(2025, 1, 1, tzinfo=UTC)):
        await TurnlogConversationStore(dsn).save(
            Conversation(messages=messages, conversation_id="t")
        )
    assert times(store) == [MAY, JUNE]
