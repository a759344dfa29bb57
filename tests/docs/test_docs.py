"""The examples in the docs run, and the references name what exists."""

import inspect
import re
import subprocess

import pytest

import turnlog
from tests.support.needs import CHECKOUT
from turnlog._operations import Operations

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def page(name):
    return (CHECKOUT / name).read_text()


def fences(name, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page(name), re.S | re.M)
    assert found
    return found


@pytest.fixture
def psql(pg_bin, dsn):
    def run(script):
        command = [pg_bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", dsn]
        done = subprocess.run(command, input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


@pytest.mark.parametrize("name", ["README.md", "docs/laws.md", "docs/internals.md"])
def test_a_psql_session_prints_what_it_shows(name, psql):
    for session in fences(name, "psql"):
        steps = re.findall(r"^=> (.*?;)\n(.*?)(?=^=> |\Z)", session, re.S | re.M)
        assert len(steps) == len(re.findall("^=> ", session, re.M))
        assert steps[-1][1], "a session ends with what it is there to show"
        for statement, shown in steps:
            printed = psql(statement)
            assert not shown or lines(printed) == lines(shown), statement


def tables(db):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = 'turnlog'"
    return {name for (name,) in db.execute(query)} - {"alembic_version"}


def test_the_internals_name_every_table_and_only_files_and_functions_that_exist(db):
    quoted = set(re.findall(r"`([^`\n]+)`", page("docs/internals.md")))
    assert tables(db) <= quoted

    paths = {name for name in quoted if re.fullmatch(r"[\w/]+(/|\.sql|\.py|\.txt)", name)}
    roots = [CHECKOUT, CHECKOUT / "sql", CHECKOUT / "pyshim/turnlog"]
    assert paths
    assert {path for path in paths if not any((root / path).exists() for root in roots)} == set()

    query = "SELECT proname FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace"
    named = {found[1] for name in quoted if (found := re.fullmatch(r"(_\w+)(\(.*)?", name))}
    assert named - {name for (name,) in db.execute(query)} == {"_admit"}  # which is a prefix


def test_the_publication_has_every_table(db):
    (statement,) = re.findall(r"^CREATE PUBLICATION .*?;", page("docs/operations.md"), re.S | re.M)
    assert set(re.findall(r"turnlog\.(\w+)", statement)) == tables(db)


def test_the_monitoring_table_has_every_column_of_status(db):
    section = page("docs/operations.md").partition("## Monitoring")[2]
    documented = re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", section, re.M)))
    columns = db.execute("SELECT * FROM turnlog.status").description
    assert sorted(documented) == sorted(column.name for column in columns)


ONE_SERVER = pytest.mark.not_on_citus("makes roles, a publication and a NOTIFY trigger")


@pytest.mark.parametrize(
    "name",
    [
        "docs/sql.md",
        "docs/context.md",
        "docs/front-end.md",
        pytest.param("docs/operations.md", marks=ONE_SERVER),
    ],
)
def test_the_sql_examples_run_in_order(name, psql, admin):
    psql("\n".join(fences(name, "sql")))
    assert admin.task_ids() != []
    assert admin.verify() == []


@pytest.mark.parametrize("name", ["docs/python.md", "docs/chat.md"])
def test_the_python_examples_run_in_order(name, dsn_as, admin, monkeypatch):
    names = {"dsn": dsn_as("turnlog_service")}
    monkeypatch.setenv("TURNLOG_DSN", names["dsn"])
    exec("\n".join(fences(name, "python")), names)
    names["store"].close()
    assert admin.task_ids() != []


def signatures(name):
    """Each `function(arguments)` in a page's tables, as a name and its arguments."""
    rows = "\n".join(line for line in page(name).splitlines() if line.startswith(("|", "`c")))
    found = re.findall(r"`(\w+)\(([^`]*)\)`", rows)
    return {function: re.findall(r"\w+", arguments) for function, arguments in found}


def test_the_python_reference_has_every_method_with_its_arguments():
    methods = [name for name in dir(Operations) if not name.startswith("_")]
    methods += ["follow", "watch", "nudge_soon"]
    actual = {m: list(inspect.signature(getattr(turnlog.Store, m)).parameters)[1:] for m in methods}
    documented = signatures("docs/python.md")
    del documented["Store"], documented["close"], documented["work_signal"]
    assert documented == actual


def test_the_sql_reference_has_each_functions_arguments(db):
    documented = signatures("docs/sql.md")
    documented["search_keys"].remove("tenant")
    query = """
        SELECT proname, array_remove(coalesce(proargnames[:pronargs], '{}'), 'tenant') FROM pg_proc
        WHERE pronamespace = 'turnlog'::regnamespace AND obj_description(oid, 'pg_proc') IS NOT NULL
    """
    assert documented == dict(db.execute(query).fetchall())


def test_a_function_or_view_has_no_underscore_exactly_if_the_docs_name_it(db):
    query = """
        SELECT proname FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace
        UNION SELECT viewname FROM pg_views WHERE schemaname = 'turnlog'
    """
    public = {name for (name,) in db.execute(query) if not name.startswith("_")}
    reference = page("docs/sql.md")
    views = re.findall(r"^\| `(\w+)` \|", reference.partition("## Other views")[2], re.M)
    documented = {*signatures("docs/sql.md"), *(view for view in views if view.islower())}
    assert public == documented


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(source):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / path if path else source
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
