"""Store and AsyncStore behave alike on everything that they can be made from."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
import sqlalchemy as sa

import turnlog
from tests.shim.sources import COMMITTING, JOINING, done, every_source, url
from tests.support.checks import chat, held
from tests.support.talk import assistant, calls, result, shown, user
from turnlog import AsyncStore, Receipt, Store, tables
from turnlog.agents import TurnlogSession

pytestmark = pytest.mark.anyio

AWKWARD = "é 😀 ' \" \\ %s %(x)s $1 :p1 {} ?"


@every_source
async def test_every_kind_of_value_makes_the_round_trip(caller, store):
    task, clock = AWKWARD, datetime(2020, 1, 2, 3, 4, 5, 6, UTC)
    sent = [user(AWKWARD) | {"n": [1.0, 10**30, None]}, *calls("openai_chat", "a")]
    assert await caller.append(task, sent, created_at=clock) == Receipt(task, "~1", 1, 2)
    await caller.append(task, result("openai_chat", "a", AWKWARD), meta={"usage": {}})
    await caller.submit(task, user("q"), "2")
    claim = await caller.claim(AWKWARD, timedelta(hours=1), any_tenant=True)
    await caller.renew(*held(claim), 90.5)
    await caller.delta(task, "Hmm", kind="reasoning", attempt=claim.attempt)
    await caller.snapshot(task, AWKWARD)
    await caller.end("commit")
    assert repr((await caller.context(task))["messages"][:2]) == repr(sent)
    assert (await caller.messages(task, first=1))[0].created_at == clock
    reads = "messages changes context context_json tool_calls reasoning usage history events queue"
    for read in [*reads.split(), "load_snapshot"]:
        expected = getattr(store, read)(task)
        assert expected and await getattr(caller, read)(task) == expected, read
    assert await caller.tasks() == store.tasks()
    assert (await caller.verify(), await caller.task_ids()) == ([], [task])


@pytest.mark.parametrize("kind", COMMITTING)
async def test_a_dsn_or_a_pool_commits_each_call(caller, store):
    await caller.append("t", user("q"))
    with pytest.raises(turnlog.InvalidInput):
        await caller.append("t", {})
    await caller.append("t", assistant("a"))
    assert shown(store, "t") == [("user", "q"), ("assistant", "a")]


@pytest.mark.parametrize("kind", JOINING)
async def test_the_caller_s_rows_and_the_event_commit_or_roll_back_together(
    connect, dsn, db, store
):
    db.execute("CREATE TABLE orders (fate text)")
    caller = await connect(dsn)
    for fate in ("rollback", "commit"):
        await caller.append("t", user(fate))
        await caller.execute(f"INSERT INTO orders VALUES ('{fate}')")
        assert await caller.context("t") == {"messages": [user(fate)]}
        assert store.messages("t") == []
        await caller.end(fate)
    assert db.execute("SELECT * FROM orders").fetchall() == [("commit",)]
    assert shown(store, "t") == [("user", "commit")]


@pytest.mark.parametrize("kind", [kind for kind in COMMITTING + JOINING if "dsn" not in kind])
async def test_closing_a_store_leaves_the_caller_s_source_open(caller):
    await caller.close()
    assert await done(type(caller.store)(caller.source).messages("t")) == []


@every_source
async def test_each_refusal_is_its_own_exception(caller, admin):
    chat(admin, 1, task_id="erased")
    admin.erase("erased")
    chat(admin.for_tenant("other"), 1, task_id="theirs")
    chat(admin, 1)
    admin.complete("t")
    admin.submit("t", user("q"), "2")
    admin.claim("w")
    refusals = [
        (turnlog.InvalidInput, lambda: caller.append("t", '{"SECRET')),
        (turnlog.InvalidInput, lambda: caller.append("t", {"role": "SECRET"})),
        (turnlog.InvalidInput, lambda: caller.context("t", last_turns=2**40)),
        (turnlog.InvalidInput, lambda: caller.messages("nul\0")),
        (turnlog.TooLarge, lambda: caller.append("x" * 513, user("SECRET"))),
        (turnlog.KeyConflict, lambda: caller.append("t", user("SECRET"), turn_id="1")),
        (turnlog.SeqMismatch, lambda: caller.append("t", user("SECRET"), expected_seq=0)),
        (turnlog.TurnEnded, lambda: caller.delta("t", "SECRET", turn_id="1")),
        (turnlog.StaleAttempt, lambda: caller.delta("t", "SECRET", attempt=1)),
        (turnlog.WrongState, lambda: caller.requeue("t", "2")),
        (turnlog.NotFound, lambda: caller.load_snapshot("t")),
        (turnlog.OtherTenant, lambda: caller.append("theirs", user("SECRET"))),
        (turnlog.TaskErased, lambda: caller.append("erased", user("SECRET"))),
    ]
    for error, call in refusals:
        with pytest.raises(error) as refusal:
            await call()
        assert str(refusal.value) and "SECRET" not in str(refusal.value)
        await caller.end("rollback")


@every_source
async def test_a_missing_schema_or_right_is_named(connect, empty_dsn, dsn_as):
    for dsn, error, named in [
        (empty_dsn, turnlog.SchemaError, "turnlog migrate"),
        (dsn_as("turnlog_ui"), turnlog.PermissionDenied, "append"),
    ]:
        caller = await connect(dsn)
        with pytest.raises(error, match=named):
            await caller.append("t", user("q"))
        await caller.end("rollback")


@pytest.mark.parametrize("kind", ["dsn", "async dsn"])
async def test_no_server_is_unavailable(connect, tmp_path):
    caller = await connect(f"host={tmp_path}")
    with pytest.raises(turnlog.Unavailable, match="cannot connect"):
        await caller.messages("t")


@pytest.mark.parametrize("kind", JOINING[:6])
async def test_a_source_of_the_other_colour_is_refused(caller):
    other = Store if isinstance(caller.store, AsyncStore) else AsyncStore
    with pytest.raises(TypeError, match=other.__name__):
        other(caller.source)


@pytest.fixture
def connection(dsn):
    with sa.create_engine(url(dsn, "psycopg"), poolclass=sa.NullPool).connect() as opened:
        yield opened


def test_the_table_objects_match_the_views(connection):
    def described(name, kind):
        return name, kind.compile(connection.dialect)

    inspector = sa.inspect(connection)
    names = {table.name for table in tables.metadata.tables.values()}
    assert names >= {"messages", "tasks", "tool_calls", "reasoning", "usage", "queue"}
    for table in tables.metadata.tables.values():
        view = inspector.get_columns(table.name, "turnlog")
        ours = {described(column.name, column.type) for column in table.columns}
        theirs = {described(column["name"], column["type"]) for column in view}
        assert ours == {(name, kind.split(" COLLATE")[0]) for name, kind in theirs}, table.name


def test_the_caller_s_tables_join_against_the_views(connection):
    tickets = sa.Table("tickets", sa.MetaData(), sa.Column("task_id", sa.Text))
    tickets.metadata.create_all(connection)
    connection.execute(tickets.insert().values(task_id="t"))
    store = Store(connection)
    for task in "tu":
        store.append(task, [user("q"), assistant("a")], meta={"attachments": [{"name": task}]})
    messages = tables.messages
    query = sa.select(messages).join(tickets, tickets.c.task_id == messages.c.task_id)
    rows = connection.execute(query.order_by(messages.c.position)).mappings()
    keys = {"task_id": "t", "tenant": ""}
    assert list(map(dict, rows)) == [asdict(message) | keys for message in store.messages("t")]


@pytest.mark.parametrize("kind", [Store, AsyncStore])
def test_a_malformed_dsn_is_refused_without_quoting_its_password(kind):
    with pytest.raises(turnlog.InvalidInput, match="neither a URL") as refusal:
        kind("postgresql+psycopg://app:hunter2@/app")
    assert "hunter2" not in str(refusal.value)


def test_plain_text_in_place_of_a_message_says_what_to_pass(store):
    with pytest.raises(turnlog.InvalidInput, match="pass a message as a dict"):
        store.append("t", "Hi")


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_connection_in_another_encoding_reads_the_same_text(dsn, store, encoding):
    message = {"role": "user", "content": "café"}
    store.append("t", message)
    with psycopg.connect(dsn, client_encoding=encoding) as connection:
        assert turnlog.Store(connection).context("t") == {"messages": [message]}


@pytest.mark.anyio
async def test_a_connection_in_pipeline_mode_works(dsn, db):
    with db.pipeline():
        assert Store(db).append("t", user("q")).seq == 1
    async with await psycopg.AsyncConnection.connect(dsn) as connection, connection.pipeline():
        assert await AsyncStore(connection).context("t") == {"messages": [user("q")]}


async def test_a_session_takes_a_url_with_asyncpg_s_settings_and_can_be_closed(dsn):
    address = url(dsn, "asyncpg").update_query_string("prepared_statement_cache_size=0")
    session, other = (TurnlogSession.from_url("t", url=address) for _ in range(2))
    await session.add_items([user("Hi")])
    await session.close()
    assert await other.get_items() == [user("Hi")]
