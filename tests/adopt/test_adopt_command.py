"""`turnlog adopt xagent`: its options, its report, its refusals and its page of the docs."""

import re

import psycopg
import pytest

from tests.support.command import invoke
from tests.support.needs import CHECKOUT
from tests.support.xagent import START, Xagent, shown
from turnlog._tools.adopt import Source
from turnlog._tools.adopt.drift import Drift

pytestmark = pytest.mark.fresh_database

PAGE = CHECKOUT / "docs/adopting.md"


@pytest.fixture
def old(db, dsn):
    source = Xagent(db, dsn)
    source.user("a", "t1")
    return source


@pytest.fixture
def elsewhere(empty_dsn):
    """A source in another database and schema, to which nothing can be written."""
    with psycopg.connect(empty_dsn, autocommit=True) as connection:
        connection.execute('CREATE SCHEMA "old %s"; SET search_path = "old %s"')
        source = Xagent(connection, empty_dsn)
        for source.task in range(1, 13):
            source.user("a", "t1", only="trace")
        connection.execute("INSERT INTO tasks VALUES (1, 7, 'First', %s)", [START])
    read_only = f"{empty_dsn} options='-c default_transaction_read_only=on'"
    return "--source-dsn", read_only, "--source-schema", "old %s"


def test_the_dry_run_needs_no_turnlog_and_names_rows_and_tasks(elsewhere):
    report = invoke("adopt", "xagent", "--dry-run", *elsewhere).stdout
    assert re.search(r"only in the trace +12  1, 2, 3, 4, 5, 6, 7, 8, 9, 10 and 2 more", report)
    assert "12 tasks: 12 surveyed. Nothing was written." in report


def test_an_admin_adopts_from_another_database_into_a_tenant(elsewhere, dsn_as, store):
    invoke("adopt", "xagent", "--dsn", dsn_as("turnlog_admin"), "--tenant", "acme", *elsewhere)
    assert shown(store) == []
    assert shown(store.for_tenant("acme")) == ["u:a"]
    (task,) = store.for_tenant("acme").tasks(owner="7")
    assert (task.task_id, task.title, task.created_at) == ("1", "First", START)


def test_the_source_is_read_in_a_read_only_transaction(old, db):
    db.execute(
        """ALTER TABLE task_chat_messages RENAME TO chat;
           CREATE VIEW task_chat_messages AS
           SELECT id, task_id, role, message_type,
                  current_setting('transaction_read_only') AS content
           FROM chat"""
    )
    with psycopg.connect(old.dsn, autocommit=True) as connection:
        assert Source(connection).read(1).rows[0].columns["content"] == "on"


def test_every_task_is_listed_once_across_pages(old, db):
    db.execute("INSERT INTO tasks (id) SELECT generate_series(2, 1400, 2)")
    db.execute("INSERT INTO trace_events (task_id) SELECT generate_series(1, 1400, 2)")
    with psycopg.connect(old.dsn, autocommit=True) as connection:
        assert list(Source(connection).task_ids()) == list(range(1, 1401))


def test_a_task_id_in_use_is_refused_and_the_others_are_adopted(old, store):
    store.append("1", {"role": "user", "content": "mine"})
    old.task = 2
    old.user("b", "t1")
    assert "another conversation with this id" in old.adopt(exit_code=1).stderr
    assert (shown(store), shown(store, "2")) == (["u:mine"], ["u:b"])


def test_a_task_of_another_tenant_is_refused(old):
    old.adopt()
    assert "another tenant" in old.adopt("--tenant", "acme", exit_code=1).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--source-schema", "turnlog"], 'no table "task_chat_messages"'),
        (["--source-dsn", ""], "the source DSN is empty"),
        (["--source-dsn", "hunter2"], "the source DSN is neither a URL"),
    ],
)
def test_a_bad_source_is_named(old, options, cause):
    message = old.adopt(*options, exit_code=2).stderr
    assert cause in message
    assert "hunter2" not in message


def test_a_missing_schema_or_role_is_named(elsewhere, empty_dsn, dsn_as):
    for dsn, cause in (
        (empty_dsn, "turnlog migrate"),
        (dsn_as("turnlog_service"), "turnlog_admin"),
    ):
        assert cause in invoke("--dsn", dsn, "adopt", "xagent", *elsewhere, exit_code=2).stderr


def test_the_docs_list_every_kind_of_drift():
    page = PAGE.read_text()
    assert [kind for kind in Drift if f"`{kind.name.lower()}`" not in page] == []


def test_the_docs_examples_run(old, store, db):
    old.task = 42
    old.user("Hi", "t1")
    old.chat("assistant", "Hello", "chat_response")
    section = PAGE.read_text().partition("## From xagent")[2]
    for language, code in re.findall(r"```(sh|sql)\n(.*?)```", section, re.DOTALL):
        if language == "sql":
            db.execute(code)
        for line in code.splitlines() if language == "sh" else []:
            invoke("--dsn", old.dsn, *line.split()[1:])
    assert shown(store, "42") == ["u:Hi", "a:Hello", "u:Is it in stock?", "a:Yes, two."]
