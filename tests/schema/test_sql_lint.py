"""Static checks of the SQL: plpgsql_check for mistakes, pgspot for unsafe definitions."""

import re
import subprocess
import sys

import psycopg
import pytest
from pglast import ast, parse_sql, split
from pglast.stream import RawStream

from tests.support.needs import CHECKOUT, require
from turnlog._schema.sources import Sources

# A trigger function is checked once for each table that it is attached to. Two warnings are left
# out. One is raised for every untyped literal, as in `parts turnlog.part[] := '{}'`, and the other
# for a SELECT INTO that fills a row's first fields and leaves the rest NULL.
PLPGSQL_FINDINGS = """
SELECT format('%s line %s: %s: %s', p.oid::regprocedure, found.lineno, found.level, found.message)
FROM pg_proc AS p
LEFT JOIN (SELECT DISTINCT tgfoid, tgrelid FROM pg_trigger) AS t ON t.tgfoid = p.oid,
    plpgsql_check_function_tb(p.oid::regprocedure, coalesce(t.tgrelid, 0), fatal_errors => false,
                              extra_warnings => false, security_warnings => true) AS found
WHERE p.pronamespace = 'turnlog'::regnamespace
    AND p.prolang = (SELECT oid FROM pg_language WHERE lanname = 'plpgsql')
    AND (found.level = 'warning' AND found.detail LIKE 'cast "text" value to %') IS NOT TRUE
    AND found.message <> 'too few attributes for composite variable'
"""

# Internal functions set no search_path, so that they can be inlined: only entry points that pin
# it call them. A SECURITY DEFINER function with no path (PS003) or a bad one (PS004) still fails.
INHERITS_SEARCH_PATH = {
    "PS001": "unqualified operator",
    "PS005": "function without explicit search_path",
    "PS009": "CASE with an unqualified operator",
    "PS016": "unqualified function call",
    "PS017": "unqualified object reference",
}


@pytest.fixture
def checker(superuser_dsn):
    with psycopg.connect(superuser_dsn, autocommit=True) as connection:
        available = "SELECT 1 FROM pg_available_extensions WHERE name = 'plpgsql_check'"
        has_it = connection.execute(available).fetchone()
        if not has_it and connection.info.server_version // 10000 != 15:
            pytest.skip("this server has no plpgsql_check; CI runs it on PostgreSQL 15")
        require(has_it, "this server has no plpgsql_check")
        connection.execute("CREATE EXTENSION plpgsql_check")
        yield connection


def plpgsql_findings(connection):
    return [finding for (finding,) in connection.execute(PLPGSQL_FINDINGS)]


def for_pgspot(statement):
    """pgspot fails on a RETURN or BEGIN ATOMIC body, so it gets such a function's options alone.

    Nothing is lost: the names in those bodies are bound when the function is created.
    """
    node = parse_sql(statement)[0].stmt
    if not (isinstance(node, ast.CreateFunctionStmt) and node.sql_body):
        return statement
    node.sql_body = node.parameters = node.returnType = None
    node.options += (ast.DefElem(defname="as", arg=(ast.String(sval="SELECT"),)),)
    return RawStream()(node)


def pgspot_findings(sql):
    # Without the catalog it cannot parse row variables; plpgsql_check reads those bodies.
    options = ["--no-plpgsql", *(f"--ignore={code}" for code in INHERITS_SEARCH_PATH)]
    command = [sys.executable, "-c", "from pgspot.cli import run; run()", *options]
    script = "\n;\n".join(map(for_pgspot, split(sql)))
    done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
    return "" if done.returncode == 0 else done.stdout + done.stderr


def test_plpgsql_check_finds_nothing(checker):
    assert plpgsql_findings(checker) == []


def test_plpgsql_check_would_find_a_missing_column(checker):
    checker.execute(
        """CREATE FUNCTION turnlog.broken() RETURNS void LANGUAGE plpgsql
           AS 'BEGIN PERFORM nonesuch FROM turnlog.trace_events; END'"""
    )
    assert any(re.search("broken.*nonesuch", finding) for finding in plpgsql_findings(checker))


def test_pgspot_finds_nothing():
    assert pgspot_findings("CREATE SCHEMA turnlog;\n" + Sources(CHECKOUT).install()) == ""


@pytest.mark.parametrize("body", ["AS 'SELECT 1'", "RETURN 1"])
def test_pgspot_would_find_a_definer_function_without_a_search_path(body):
    unsafe = f"CREATE FUNCTION turnlog.f() RETURNS int SECURITY DEFINER LANGUAGE sql {body}"
    assert "PS003" in pgspot_findings(unsafe)


def test_the_manifest_lists_every_file_once():
    folder = CHECKOUT / "sql"
    listed = re.findall(r"^[^#\s]+", (folder / "manifest.txt").read_text(), re.MULTILINE)
    assert sorted(folder / name for name in listed) == sorted(folder.glob("*/**/*.sql"))
