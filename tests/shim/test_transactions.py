"""`transaction()` is atomic on every source, and commits only what is not the caller's to."""

import pytest

import turnlog
from tests.shim.sources import AUTOCOMMIT, COMMITTING, JOINING, done, transaction
from tests.support.talk import shown, user

pytestmark = pytest.mark.anyio


async def write(store, *texts):
    async with transaction(store) as inside:
        for text in texts:
            await done(inside.append("t", user(text), turn_id=text[0]))


@pytest.mark.parametrize("kind", COMMITTING + JOINING + AUTOCOMMIT)
async def test_writes_in_a_transaction_commit_together_or_not_at_all(caller, store):
    with pytest.raises(turnlog.KeyConflict):
        await write(caller.store, "lost", "a first", "a conflict")
    async with transaction(caller.store) as outer:
        with pytest.raises(turnlog.KeyConflict):
            await write(outer, "lost", "a first", "a conflict")
        await write(outer, "one", "two")
        assert store.messages("t") == []
    await caller.end("commit")
    assert shown(store, "t") == [("user", "one"), ("user", "two")]


@pytest.mark.parametrize("kind", JOINING)
async def test_a_transaction_on_a_fresh_source_is_the_caller_s_to_commit(caller, store):
    for fate in ("rollback", "commit"):
        await write(caller.store, fate)
        assert store.messages("t") == []
        await caller.end(fate)
    assert shown(store, "t") == [("user", "commit")]


@pytest.mark.parametrize("kind", COMMITTING)
async def test_a_store_kept_past_its_block_cannot_use_the_returned_connection(caller):
    async with transaction(caller.store) as inside:
        await done(inside.append("t", user("q")))
    with pytest.raises(turnlog.InvalidInput, match="has ended"):
        await done(inside.messages("t"))
