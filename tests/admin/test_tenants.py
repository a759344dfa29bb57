"""To another tenant a task does not exist, or is refused: by every table, view and function."""

import psycopg
import pytest
from psycopg import sql
from psycopg_pool import ConnectionPool

import turnlog
from tests.support.catalog import functions, outcome, sample_arguments
from tests.support.cluster import ROLES
from tests.support.every_event import contents, fill, relations, rows_of
from tests.support.talk import assistant, calls, said, shown, user

OTHER_TENANT = "TL009"
NOT_FOUND = "TL008"
ACROSS_TENANTS = {"verify", "rebuild", "erase", "redact", "prune", "task_ids"}
WHOLE_DATABASE = {
    "status",
    "all_queue",
    "all_usage",
    "allowed_types",
    "placeholders",
    "alembic_version",
}
INSERT = """INSERT INTO turnlog.trace_events (task_id, event_type, data)
            VALUES ('t', 'message', '{"role": "user", "content": "Hi"}')"""
UNFORWARDED = pytest.mark.not_on_citus(
    "reaches a table with a setting that stays on the coordinator"
)
READERS = [ROLES[0], *(pytest.param(role, marks=UNFORWARDED) for role in ROLES[1:])]


@pytest.fixture
def acme(store):
    return store.for_tenant("acme")


@pytest.fixture
def service(dsn_as):
    with psycopg.connect(dsn_as("turnlog_service"), autocommit=True) as connection:
        yield connection


def serve(connection, tenant):
    if tenant is not None:
        connection.execute("SELECT set_config('turnlog.tenant', %s, false)", [tenant])


def readable(db, role):
    query = "SELECT has_any_column_privilege(%s, 'turnlog.' || %s, 'SELECT')"
    granted = [name for name in relations(db) if db.execute(query, [role, name]).fetchone()[0]]
    return set(granted) - WHOLE_DATABASE


def work_for_the_rest(store):
    """By function, arguments for those that have nothing to do with the sample ones."""
    store.submit("unclaimed", user("Hi"))
    store.submit("cancelled", user("Hi"))
    store.cancel("cancelled")
    for task in ("asking", "parked"):
        store.submit(task, user("Hi"), "working")
        attempt = store.claim("worker", 3600, task_id=task).attempt
        store.append(task, calls("openai_chat", "open"), attempt=attempt)
    store.suspend("parked", "working", attempt)
    (asked,) = (call.call for call in store.open_calls("asking"))
    store.request_approval("asking", "working", attempt, [asked])
    return {
        "claim": {"task_id": "unclaimed"},
        "retry": {"task_id": "cancelled"},
        "decide": {"task_id": "asking", "call": asked},
        "requeue": {"task_id": "parked", "attempt": attempt},
        "snapshot": {"name": "new"},
        "submit": {"turn_id": "new"},
        "wake": {"turn_id": "new"},
    }


def test_every_function_that_takes_a_task_takes_a_tenant_or_is_the_admins(db):
    without = {
        function.name: function.roles
        for function in functions(db)
        if function.roles and "tenant" not in function.parameters
        if any("task" in name for name in function.parameters)
    }
    del without["nudge"]  # it reads no task, as the next test shows
    assert without == {name: ["turnlog_admin"] for name in ACROSS_TENANTS}


def test_nudge_and_fitting_formats_need_no_tenant_because_they_touch_no_table(db, service):
    """With every table locked, they would wait."""
    service.execute("SET lock_timeout = '1s'")
    with db.transaction():
        for table in relations(db, "rp"):
            db.execute(sql.SQL("LOCK turnlog.{}").format(sql.Identifier(table)))
        assert outcome(service, "SELECT turnlog.nudge('{t}')") == [("",)]
        gemini = """'[{"role": "model", "parts": [{"text": "Hi"}]}]'"""
        fitting = f"SELECT format FROM turnlog.fitting_formats({gemini})"
        assert outcome(service, fitting) == [("gemini",)]
        assert outcome(service, "SELECT turnlog.context('t')") == "55P03"


@pytest.mark.parametrize("role", READERS)
@pytest.mark.parametrize(("owner", "other"), [("acme", "globex"), ("acme", None), (None, "globex")])
def test_every_table_and_view_serves_one_tenant(db, dsn_as, store, role, owner, other):
    fill(store.for_tenant(owner), "t", "text")
    names = readable(db, role)
    for tenant, expected in ((owner, names), (other, set())):
        with psycopg.connect(dsn_as(role)) as connection:
            serve(connection, tenant)
            assert {name for name in names if rows_of(connection, name)} == expected


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("setting", "argument"),
    [("globex", None), (None, None), (None, "globex"), ("acme", "globex"), ("acme", "")],
)
def test_every_function_serves_one_tenant(db, dsn_as, acme, role, setting, argument):
    filled = fill(acme, "t", "text")
    arguments = sample_arguments("t", filled)
    instead = work_for_the_rest(acme)
    acme.configure("t", "Be brief.")
    acme.spawn("t", arguments["call"], "spawned", user("Hi"), queued=False)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    acme.append("t", user([image]))
    arguments["handle"] = acme.messages("t")[-1].attachments[0]["handle"]
    acme.append("pictured", user([image]))
    (sent,) = acme.explain_request("pictured")
    hidden = acme.append("versioned", user("Hi"))
    acme.regenerate("versioned", hidden.turn_id)
    own_arguments = {
        "request_media": {"task_id": "pictured", "seq": 1, "sha256": sent.media[0]["sha256"]},
        "explain_version": {"task_id": "versioned", "at_seq": hidden.seq},
    }
    tried = [f for f in functions(db) if role in f.roles and "tenant" in f.parameters]
    before = contents(db)

    with psycopg.connect(dsn_as(role), autocommit=True) as connection:
        serve(connection, setting)
        for function in tried:
            assert set(function.parameters[: function.required]) <= set(arguments), function.name
            sample = arguments | instead.get(function.name, {})
            task = sample["task_id"]
            for task_id in (
                (task, None) if "task_id" in function.parameters[function.required :] else (task,)
            ):
                given = sample | {"task_id": task_id, "tenant": argument}
                given |= own_arguments.get(function.name, {})
                own = outcome(connection, function.call(given | {"tenant": "acme"}))
                nowhere = {"task_id": "absent", "owner": "absent", "tenant": "initech"}
                nowhere["turns"] = sample_arguments("absent", filled)["turns"]
                absent = outcome(connection, function.call(given | nowhere))
                if function.name == "beat":  # it names the task that it reports as lost
                    absent = [(row.replace("absent", task),) for (row,) in absent]
                foreign = outcome(connection, function.call(given), keep=True)
                assert isinstance(own, list), f"{function.name} refuses its own tenant: {own}"
                assert own != absent, f"the arguments do not exercise {function.name}"
                assert foreign in (OTHER_TENANT, NOT_FOUND, absent), function.name

    assert tried
    assert contents(db) == before


@pytest.mark.parametrize("role", READERS)
def test_a_filter_that_fails_does_not_quote_another_tenants_row(db, dsn_as, acme, role):
    """A mistaken cast in a WHERE clause must not be evaluated on rows that the view hides."""
    fill(acme, "t", "text")
    failed = []
    with psycopg.connect(dsn_as(role), autocommit=True) as connection:
        for relation in sorted(readable(db, role)):
            empty = sql.SQL("SELECT * FROM turnlog.{} LIMIT 0").format(sql.Identifier(relation))
            for column in connection.execute(empty).description:
                query = sql.SQL(
                    "SELECT FROM turnlog.{} WHERE {}::text::date IS NULL AND {} IS NOT NULL"
                )
                names = map(sql.Identifier, (relation, column.name, column.name))
                if outcome(connection, query.format(*names)) != []:
                    failed.append(f"{relation}.{column.name}")
    assert failed == []


def test_a_plain_insert_takes_its_tenant_from_the_setting(service, store, acme):
    serve(service, "acme")
    service.execute(INSERT)
    assert shown(acme, "t") == [("user", "Hi")]
    assert shown(store, "t") == []
    serve(service, "globex")
    assert outcome(service, INSERT) == OTHER_TENANT


@UNFORWARDED
def test_a_plain_insert_cannot_name_a_tenant_other_than_the_settings(db, service, acme):
    acme.append("t", user("Hi"))
    before = contents(db)
    serve(service, "globex")
    insert = """INSERT INTO turnlog.trace_events (task_id, event_type, tenant)
                VALUES ('t', 'trace.note', 'acme')"""
    assert outcome(service, insert, keep=True) in ("42501", OTHER_TENANT)
    assert contents(db) == before


def test_another_tenant_gets_no_receipt_by_repeating_a_retry_key(store, acme):
    for messages in (user("Hi"), [user("Hi"), assistant("Hello")]):
        key = str(len(messages)) + type(messages).__name__
        acme.append("t", messages, event_id=key)
        with pytest.raises(turnlog.OtherTenant):
            store.append("t", messages, event_id=key)


def test_a_held_context_is_no_use_to_another_tenant(store, acme):
    acme.append("t", [user("Hi"), assistant("Hello")])
    assert store.context("t", held=acme.context("t")) == {"messages": []}


def test_a_fork_stays_with_its_tenant_and_cannot_land_on_anothers_task(store, acme):
    acme.append("t", user("Hi"))
    store.append("theirs", user("Mine"))
    acme.fork("t", "copy")
    assert (shown(acme, "copy"), shown(store, "copy")) == ([("user", "Hi")], [])
    with pytest.raises(turnlog.OtherTenant):
        acme.fork("t", "theirs")


def test_a_worker_takes_other_tenants_work_only_by_asking(store, acme):
    acme.submit("t", user("Hi"))
    assert store.claim("worker") is None
    claim = store.claim("worker", any_tenant=True)
    assert claim.tenant == "acme"
    with pytest.raises(turnlog.OtherTenant):
        store.complete("t", claim.turn_id, claim.attempt)
    store.for_tenant(claim.tenant).complete("t", claim.turn_id, claim.attempt)
    assert [message.delivery_status for message in acme.messages("t")] == ["completed"]


def test_the_admin_works_across_tenants_and_leaves_each_task_with_its_own(store, acme, admin):
    seqs = fill(acme, "t", "text").seqs
    assert admin.task_ids() == ["t"]
    assert admin.prune() > 0
    assert admin.redact("t", seqs["answer"]) > 0
    visible = shown(acme, "t")
    assert admin.rebuild("t") > 0
    assert admin.verify() == []
    assert (shown(acme, "t"), shown(store, "t")) == (visible, [])
    assert admin.erase("t")
    with pytest.raises(turnlog.OtherTenant):
        store.append("t", user("Hi"))


def test_tenants_take_turns_on_one_pooled_connection(dsn_as):
    """Often enough for statements to be prepared, and their plans to become generic."""
    tenants = ["acme", "globex", None]
    with ConnectionPool(dsn_as("turnlog_service"), min_size=1, max_size=1) as pool:
        stores = {str(tenant): turnlog.Store(pool, tenant) for tenant in tenants}
        for turn in range(1, 13):
            for name, store in stores.items():
                store.append(name, user(name))
                for task in stores:
                    expected = [("user", name)] * turn if task == name else []
                    assert shown(store, task) == expected
                    assert said(store.context(task)) == expected
                assert [task.task_id for task in store.tasks()] == [name]


@UNFORWARDED
def test_a_local_setting_ends_with_its_transaction_even_under_a_prepared_statement(service, store):
    for tenant in ("acme", "globex", ""):
        store.for_tenant(tenant).append(f"of {tenant}", user("Hi"))
    service.execute("SET plan_cache_mode = force_generic_plan")
    for relation in ("messages", "tasks", "trace_events", "transcript"):
        query = f"SELECT task_id FROM turnlog.{relation}"
        for tenant in ("acme", "globex"):
            with service.transaction():
                service.execute("SELECT set_config('turnlog.tenant', %s, true)", [tenant])
                assert service.execute(query, prepare=True).fetchall() == [(f"of {tenant}",)]
            assert service.execute(query, prepare=True).fetchall() == [("of ",)]


def test_a_store_in_the_callers_transaction_leaves_the_setting_alone(service):
    with service.transaction():
        service.execute("SET LOCAL turnlog.tenant = 'acme'")
        turnlog.Store(service).append("a", user("Hi"))
        turnlog.Store(service, "globex").append("g", user("Hi"))
        assert service.execute("SELECT task_id FROM turnlog.tasks").fetchall() == [("a",)]
