"""An id that is None by mistake never widens a call to other users' data."""

import inspect
from contextlib import suppress

import psycopg
import pytest

import turnlog
from tests.shim.sources import done
from tests.support.talk import assistant, calls, user
from turnlog import ALL, AsyncStore, InvalidInput, Store

pytestmark = pytest.mark.anyio

NARROWED = {
    "tasks": lambda store, owner: store.tasks(owner),
    "search": lambda store, owner: store.search("secret", owner),
    "verify": lambda store, task: store.verify(task),
    "prune": lambda store, task: store.prune(task),
    "queue": lambda store, task: store.queue(task),
    "claim": lambda store, task: store.claim("worker", task_id=task),
}


def parameters(name):
    return inspect.signature(getattr(Store, name)).parameters


METHODS = [name for name in dir(Store) if not name.startswith("_")]


@pytest.fixture(autouse=True)
def two_users(store):
    for owner in ("ann", "bob"):
        store.describe(owner, owner=owner)
        store.append(owner, [user("secret"), *calls("openai_chat", "a"), assistant("secret")])
        store.submit(owner, user("secret"))


@pytest.mark.parametrize("kind", [Store, AsyncStore])
async def test_none_for_an_owner_or_a_task_is_refused(dsn, kind):
    store = kind(dsn)
    for call in NARROWED.values():
        with pytest.raises(InvalidInput, match=r"(owner|task_id) is None.*turnlog\.ALL"):
            await done(call(store, None))
    await done(store.close())


def test_leaving_it_out_or_passing_all_means_the_tenant(store):
    assert [task.task_id for task in store.tasks()] == ["bob", "ann"]
    assert (store.tasks(ALL), store.queue(ALL)) == (store.tasks(), store.queue())
    assert [task.task_id for task in store.tasks("ann")] == ["ann"]
    assert store.tasks("") == store.tasks("all") == store.queue("") == []
    assert store.claim("worker", task_id=ALL).task_id == "ann"


def test_a_call_that_needs_only_a_task_finds_nothing_for_none(store):
    def needs(name):
        return [p.name for p in parameters(name).values() if p.default is p.empty][1:]

    names = [name for name in METHODS if needs(name) == ["task_id"]]
    assert {"messages", "context", "events", "usage", "delete"} <= set(names)
    before = store.events("ann"), store.events("bob")
    for name in set(names) - {"follow", "watch"}:
        with suppress(turnlog.TurnlogError):
            found = repr(getattr(store, name)(None))
            assert "secret" not in found and "'ann'" not in found, name
    assert (store.events("ann"), store.events("bob")) == before


def test_no_method_takes_none_for_every_owner_or_task():
    scopes = [(name, parameters(name).get(key)) for name in METHODS for key in ("owner", "task_id")]
    optional = {name: p.default for name, p in scopes if p and p.default is not p.empty}
    assert optional == dict.fromkeys(NARROWED, ALL)


@pytest.mark.parametrize("call", ["list_tasks(NULL)", "search('secret', NULL)"])
def test_sql_refuses_a_missing_owner_too(db, call):
    with pytest.raises(psycopg.Error, match="owner is NULL"):
        db.execute(f"SELECT * FROM turnlog.{call}")
    of_all = call.replace("NULL", "turnlog.all_owners()")
    assert set(db.execute(f"SELECT task_id FROM turnlog.{of_all}")) == {("ann",), ("bob",)}
