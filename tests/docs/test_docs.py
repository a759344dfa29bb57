"""The examples in the docs run, and the references name what exists."""

import inspect
import re
import subprocess

import pytest

import turnlog
from tests.support.needs import CHECKOUT
from turnlog._operations import Operations

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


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


def test_the_readme_session_prints_what_it_shows(psql):
    (session,) = fences("README.md", "psql")
    steps = re.findall(r"^=> (.*?;)\n(.*?)(?=^=> |\Z)", session, re.S | re.M)
    assert len(steps) == 3
    for statement, output in steps:
        assert lines(psql(statement)) == lines(output)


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
    tables = "\n".join(line for line in page(name).splitlines() if line.startswith(("|", "`c")))
    found = re.findall(r"`(\w+)\(([^`]*)\)`", tables)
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
        SELECT proname, array_remove(proargnames[:pronargs], 'tenant') FROM pg_proc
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
