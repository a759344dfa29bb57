"""Static checks of the SQL: plpgsql_check for mistakes, pgspot for unsafe definitions."""

import re
import subprocess
import sys

import psycopg
import pytest

from tests.support.needs import CHECKOUT, require
from turnlog import revisions

# A trigger function is checked once for each table that it is attached to.
PLPGSQL_FINDINGS = """
SELECT format('%s line %s: %s: %s', p.oid::regprocedure, found.lineno, found.level, found.message)
FROM pg_proc AS p
LEFT JOIN (SELECT DISTINCT tgfoid, tgrelid FROM pg_trigger) AS t ON t.tgfoid = p.oid,
    plpgsql_check_function_tb(p.oid::regprocedure, coalesce(t.tgrelid, 0), fatal_errors => false,
                              extra_warnings => false, security_warnings => true) AS found
WHERE p.pronamespace = 'turnlog'::regnamespace
    AND p.prolang = (SELECT oid FROM pg_language WHERE lanname = 'plpgsql')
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


def pgspot_findings(sql):
    ignored = [f"--ignore={code}" for code in INHERITS_SEARCH_PATH]
    command = [sys.executable, "-c", "from pgspot.cli import run; run()", *ignored]
    done = subprocess.run(command, input=sql, capture_output=True, encoding="utf-8")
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
    assert pgspot_findings("CREATE SCHEMA turnlog;\n" + revisions.current_sql(CHECKOUT)) == ""


def test_pgspot_would_find_a_definer_function_without_a_search_path():
    unsafe = "CREATE FUNCTION turnlog.f() RETURNS int SECURITY DEFINER LANGUAGE sql AS 'SELECT 1';"
    assert "PS003" in pgspot_findings(unsafe)
