"""What each role may do, tried on every object in the catalog."""

import psycopg
import pytest
from psycopg import sql

import turnlog
from tests.support.catalog import functions, outcome, sample_arguments
from tests.support.cluster import ROLES
from tests.support.every_event import PLACES, SHOWN, contents, fill, places_in, relations, rows_of
from tests.support.talk import user

DENIED = "42501"

UI_READS = {"messages", "tasks", "tool_calls", "alembic_version"}
SERVICE_READS = UI_READS | {"trace_events", "transcript", "queue", "reasoning", "usage"}
GATE = {"allowed_types", "placeholders"}
READS = dict(
    zip(
        ROLES,
        [UI_READS, SERVICE_READS, SERVICE_READS | GATE | {"status", "all_queue", "all_usage"}],
        strict=True,
    )
)

UI_CALLS = {
    *("changes", "feed", "list_messages", "list_tasks", "list_tool_calls"),
    *("current_tenant", "require_revision", "all_owners"),
    *("versions", "search", "subtasks"),
}
SERVICE_CALLS = UI_CALLS | {
    *("append", "append_event", "retract", "rewind", "compact", "fork", "submit", "claim"),
    *("renew", "dispatch", "suspend", "requeue", "complete", "fail", "cancel"),
    *("append_events", "records", "branch", "beat", "nudge"),
    *("context", "context_since", "context_rows", "snapshot", "load_snapshot"),
    *("history", "list_events", "list_queue", "list_reasoning", "list_usage", "full_feed"),
    *("proceed", "postpone", "retry", "stop", "wake", "hand_off"),
    *("seen", "explain", "explain_request", "explain_reply"),
    *("explain_version", "reply_outcome", "request_media"),
    *("open_calls", "answer", "answer_json", "request_approval", "decide", "advance"),
    *("fail_json", "compact_json", "pop", "clear", "export", "configure", "configured"),
    *(
        "regenerate",
        "switch",
        "delete",
        "delete_owner",
        "record_usage",
        "annotate",
        "spawn",
        "attachment",
        "fitting_formats",
    ),
}
ADMIN_CALLS = SERVICE_CALLS | {
    *("verify", "rebuild", "erase", "redact", "prune", "task_ids", "expire", "finish_upgrade"),
    "_projections",  # for the view status, whose Citus form does without it
}
CALLS = dict(zip(ROLES, [UI_CALLS, SERVICE_CALLS, ADMIN_CALLS], strict=True))

# A view's helper has its caller's rights, but for these, which work on their arguments alone.
DEFINER_HELPERS = {"_join_deltas", "_reasoning_text", "_usage_of", "_counts_of"}

CALLERS_COLUMNS = {
    *("task_id", "event_id", "turn_id", "event_type", "format", "data", "meta", "attempt"),
    *("created_at", "tenant", "expected_seq", "delivery", "seen"),
}

GRANTS = """
SELECT o.name, a.grantee::regrole::text, a.is_grantable FROM (
    SELECT nspname::text, nspowner, coalesce(nspacl, acldefault('n', nspowner))
    FROM pg_namespace WHERE nspname = 'turnlog'
    UNION ALL
    SELECT relname, relowner, relacl FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace
    UNION ALL
    SELECT attname, relowner, attacl FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace = 'turnlog'::regnamespace
    UNION ALL
    SELECT proname, proowner, coalesce(proacl, acldefault('f', proowner))
    FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace
) AS o (name, owner, acl), aclexplode(o.acl) a WHERE a.grantee <> o.owner
"""

VIEW_HELPERS = """
WITH RECURSIVE used (oid) AS (
    SELECT refobjid FROM pg_depend WHERE refclassid = 'pg_proc'::regclass
        AND classid IN ('pg_rewrite'::regclass, 'pg_policy'::regclass, 'pg_constraint'::regclass)
    UNION
    SELECT d.refobjid FROM pg_depend d JOIN used ON d.objid = used.oid
    WHERE d.classid = 'pg_proc'::regclass AND d.refclassid = 'pg_proc'::regclass
) SELECT oid FROM used
"""


@pytest.fixture
def filled(store):
    return fill(store, "t", "text")


@pytest.fixture(params=ROLES)
def role(request):
    return request.param


@pytest.fixture
def connection(dsn_as, role):
    with psycopg.connect(dsn_as(role), autocommit=True) as opened:
        yield opened


def helpers(db):
    used = {oid for (oid,) in db.execute(VIEW_HELPERS)}
    return {function.name for function in functions(db) if function.oid in used}


def columns(db, relation):
    query = sql.SQL("SELECT * FROM turnlog.{} LIMIT 0").format(sql.Identifier(relation))
    return [column.name for column in db.execute(query).description]


def permitted(connection, template, *names):
    query = sql.SQL(template).format(*map(sql.Identifier, names))
    return outcome(connection, query) != DENIED


def test_only_the_three_roles_are_granted_anything_and_none_can_pass_it_on(db):
    grants = db.execute(GRANTS).fetchall()
    assert {grantee for _, grantee, _ in grants} == set(ROLES)  # PUBLIC would show as "-"
    assert [name for name, _, grantable in grants if grantable] == []


def test_the_roles_have_no_login_and_no_special_power(db):
    query = """SELECT rolcanlogin OR rolsuper OR rolcreaterole OR rolcreatedb OR rolbypassrls
               FROM pg_roles WHERE rolname = ANY (%s)"""
    assert db.execute(query, [list(ROLES)]).fetchall() == [(False,)] * 3


def test_every_definer_pins_its_search_path_with_pg_temp_last(db):
    definers = [function for function in functions(db) if function.definer]
    assert definers
    assert [f.name for f in definers if "search_path=pg_catalog, pg_temp" not in f.settings] == []


@pytest.mark.not_on_citus("there each view reads through a definer function")
def test_every_granted_object_has_a_comment_or_only_serves_a_view(db):
    bare = {function.name for function in functions(db) if function.roles and not function.comment}
    assert bare - helpers(db) == set()
    query = "SELECT obj_description(('turnlog.' || %s)::regclass, 'pg_class')"
    granted = {name for name, _, _ in db.execute(GRANTS)} & set(relations(db))
    assert [name for name in granted if not db.execute(query, [name]).fetchone()[0]] == []


@pytest.mark.not_on_citus("there each view reads through a definer function")
def test_no_granted_helper_lends_the_owners_rights_unnoticed(db):
    granted = {function.name for function in functions(db) if function.roles and function.definer}
    assert granted - ADMIN_CALLS <= DEFINER_HELPERS


@pytest.mark.not_on_citus("reaches a table with a setting that stays on the coordinator")
def test_a_role_reads_its_own_tables_and_views_and_no_column_of_any_other(
    db, connection, role, filled
):
    readable = {
        relation
        for relation in relations(db)
        if permitted(connection, "SELECT count(*) FROM turnlog.{}", relation)
    }
    assert readable == READS[role]
    for relation in readable:
        assert rows_of(connection, relation) or relation in GATE


def test_a_role_calls_its_own_functions_and_no_other(db, connection, role, filled):
    arguments = sample_arguments("t", filled)
    allowed = {
        function.name
        for function in functions(db)
        if outcome(connection, function.call(arguments if function.roles else {})) != DENIED
    }
    assert allowed >= CALLS[role]
    assert allowed - CALLS[role] - helpers(db) == set()


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO turnlog.{0} DEFAULT VALUES",
        pytest.param(
            "UPDATE turnlog.{0} SET {1} = NULL",
            marks=pytest.mark.not_on_citus("refuses to update task_id before it checks rights"),
        ),
        "DELETE FROM turnlog.{0}",
        "TRUNCATE turnlog.{0}",
        "ALTER TABLE turnlog.{0} DISABLE TRIGGER USER",
    ],
    ids=lambda change: change.split()[0],
)
def test_a_role_can_only_append_to_the_log_and_the_admin_edit_the_gate(
    db, connection, role, change
):
    verb = change.split()[0]
    expected = set()
    if verb == "INSERT" and role != "turnlog_ui":
        expected |= {"trace_events"}
    if verb in ("INSERT", "UPDATE", "DELETE") and role == "turnlog_admin":
        expected |= GATE
    assert expected == {
        table
        for table in relations(db, "rp")
        for column in columns(db, table)
        if permitted(connection, change, table, column)
    }


def test_no_role_can_write_through_a_view_or_create_in_the_schema(db, connection):
    query = "SELECT has_table_privilege('turnlog.' || %s, 'INSERT, UPDATE, DELETE, TRIGGER')"
    assert [v for v in relations(db, "v") if connection.execute(query, [v]).fetchone()[0]] == []
    assert outcome(connection, "CREATE TABLE turnlog.mine ()") == DENIED


@pytest.mark.parametrize("role", ["turnlog_ui"])
def test_the_ui_reaches_no_payload_meta_reasoning_or_failure_detail(db, connection, role, filled):
    db.execute("ANALYZE")
    arguments = sample_arguments("t", filled)
    queries = [f"SELECT r::text FROM turnlog.{relation} r" for relation in relations(db)]
    queries += [function.call(arguments) for function in functions(db)]
    queries += ["SELECT s::text FROM pg_stats s WHERE schemaname = 'turnlog'"]
    reached = str([outcome(connection, query) for query in queries])
    assert places_in(str(contents(db)), "text") == PLACES
    assert places_in(reached, "text") == SHOWN


@pytest.mark.parametrize("role", ["turnlog_service", "turnlog_admin"])
def test_an_insert_cannot_set_a_stamp(db, connection, role):
    insert = "INSERT INTO turnlog.trace_events ({}) VALUES (NULL)"
    settable = {c for c in columns(db, "trace_events") if permitted(connection, insert, c)}
    assert settable == CALLERS_COLUMNS


@pytest.mark.parametrize("role", ["turnlog_service", "turnlog_admin"])
@pytest.mark.parametrize(
    ("event_type", "data", "delivery"),
    [
        ("erased", "{}", None),
        ("deleted", "{}", None),
        ("spawned", '{"parent": "t"}', None),
        ("redacted", '{"seq": 1}', None),
        ("stream_settled", "{}", None),
        ("message", '{"role": "user", "content": "Hi"}', "claimed"),
        ("trace.note", "{}", "completed"),
        ("turn_completed", "{}", "pending"),
    ],
)
def test_an_insert_cannot_pose_as_one_of_turnlogs_own(
    db, store, connection, role, event_type, data, delivery
):
    store.submit("t", user("Hi"))
    before = contents(db)
    for statement in (
        """INSERT INTO turnlog.trace_events (task_id, event_type, data, delivery)
           VALUES ('t', {}, {}, {})""",
        "SELECT turnlog.append_event('t', {}, {}, delivery => {})",
    ):
        query = sql.SQL(statement).format(event_type, data, delivery)
        assert outcome(connection, query, keep=True) == "TL001"
    assert contents(db) == before


def test_a_backdated_event_is_no_earlier_in_the_queue(dsn_as, store):
    store.submit("first", user("Hi"))
    with psycopg.connect(dsn_as("turnlog_service")) as service:
        service.execute(
            """INSERT INTO turnlog.trace_events (task_id, event_type, data, delivery, created_at)
               VALUES ('second', 'message', '{"role": "user", "content": "Hi"}', 'pending',
                       '2000-01-01')"""
        )
    assert [store.claim("worker").task_id for _ in range(2)] == ["first", "second"]


def test_a_login_with_no_role_reaches_nothing(cluster, dbname):
    cluster.execute("CREATE ROLE bystander LOGIN")
    bystander = turnlog.Store(cluster.dsn(dbname, "bystander"))
    with bystander, pytest.raises(turnlog.PermissionDenied):
        bystander.messages("t")
    cluster.execute("DROP ROLE bystander")


def test_the_shim_names_a_missing_privilege(dsn_as, store):
    store.append("t", user("Hi"))
    with turnlog.Store(dsn_as("turnlog_ui")) as ui:
        assert [message.content for message in ui.messages("t")] == ["Hi"]
        with pytest.raises(turnlog.PermissionDenied, match="context"):
            ui.context("t")
    with pytest.raises(turnlog.PermissionDenied, match="erase"):
        store.erase("t")
