"""Each released package and the examples in its docs work against today's schema."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.talk import shown
from tests.upgrade.old import COMMITS, released_files

# Every method that the fixture's conversations use, and then every read.
EXERCISE = """
import sys, psycopg, turnlog
from tests.upgrade import record_{revision} as recorded

with psycopg.connect(sys.argv[1], autocommit=True) as db:
    recorded.write(db, [])
    store = turnlog.Store(db)
    for task in store.tasks():
        for read in "messages changes tool_calls reasoning usage history events".split():
            getattr(store, read)(task.task_id)
    held = store.context("long")
    store.append("long", dict(role="user", content="Again"))
    assert store.context("long", held=held) == store.context("long") != held
    assert store.load_snapshot("summary", "whole").events_behind > 0
    assert len(store.queue()) > 0 and store.status().pending > 0
"""


@pytest.fixture(scope="module", params=COMMITS)
def revision(request):
    return request.param


@pytest.fixture(scope="module")
def released(revision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    files = released_files(revision, "pyshim", "migrations", "docs", "README.md")
    files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def python(released, request):
    def run(program, dsn):
        imported = f"import turnlog; assert turnlog.__file__.startswith({str(released)!r})\n"
        environment = os.environ | {"PYTHONPATH": str(released / "pyshim"), "TURNLOG_DSN": dsn}
        command = [sys.executable, "-c", imported + program, dsn]
        done = subprocess.run(
            command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    return run


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    assert found
    return "\n".join(found)


def test_the_released_store_writes_and_reads_every_kind_of_event(revision, python, dsn_as, admin):
    python(EXERCISE.format(revision=revision), dsn_as("turnlog_admin"))
    assert admin.messages("long")[-1].content == "Again"
    assert admin.verify() == []


# Two turns: one streams, runs a tool and asks before another, and one fails.
WORK = """
import asyncio, sys, turnlog

def call(name):
    return dict(id=name, type="function", function=dict(name=name, arguments="{}"))

async def words():
    for word in ("All ", "done"):
        yield word

def model(context):
    if context["messages"][-1]["content"] == "Break":
        raise ValueError
    if context["messages"][-1]["role"] == "tool":
        return words()
    return dict(role="assistant", content=None, tool_calls=[call("look"), call("refund")])

async def handler(turn):
    while calls := await turn.step(model, "openai_chat"):
        for each in calls:
            await turn.run(each, lambda: "ran", ask=each.name == "refund")

async def main():
    async with turnlog.AsyncStore(sys.argv[1]) as store, asyncio.timeout(120):
        await store.submit("t", dict(role="user", content="Refund me"))
        await store.submit("broken", dict(role="user", content="Break"))
        working = asyncio.create_task(turnlog.Worker(store, handler).run())
        while await store.queue():
            for each in await store.open_calls("t"):
                if each.approval == "asked":
                    await store.decide("t", each.call, True)
            await asyncio.sleep(0.05)
        working.cancel()

asyncio.run(main())
"""


def test_the_released_worker_answers_its_turns(revision, python, dsn_as, admin):
    if revision == "0001":
        pytest.skip("that release has no worker")
    python(WORK, dsn_as("turnlog_service"))
    assert shown(admin, "t") == [("user", "Refund me"), ("assistant", "All done")]
    assert [(call.name, call.state, call.approval) for call in admin.tool_calls("t")] == [
        ("look", "answered", None),
        ("refund", "answered", "approved"),
    ]
    endings = [admin.messages(task)[0].delivery_status for task in ("t", "broken")]
    assert endings == ["completed", "failed"]
    assert admin.verify() == []


# The README of 0002 calls a provider.
PAGES = {"0001": ["README.md", "docs/python.md"], "0002": ["docs/python.md", "docs/chat.md"]}


@pytest.mark.parametrize("nth", [0, 1])
def test_the_released_python_examples_run(nth, revision, released, python, dsn_as, admin):
    page = released / PAGES[revision][nth]
    program = "import sys; dsn = sys.argv[1]\n" + examples(page, "python")
    python(program + "\nstore.close()", dsn_as("turnlog_service"))
    assert admin.task_ids() != []
    assert admin.verify() == []


ONE_SERVER = pytest.mark.not_on_citus("makes roles, a publication and a NOTIFY trigger")


@pytest.mark.parametrize(
    "page", ["docs/sql.md", "docs/context.md", pytest.param("docs/operations.md", marks=ONE_SERVER)]
)
def test_the_released_sql_examples_run(page, revision, released, pg_bin, dsn, admin):
    # Roles span the cluster, and today's docs make the same two.
    script = examples(released / page, "sql").replace("CREATE ROLE ", f"CREATE ROLE of_{revision}_")
    command = [pg_bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", dsn]
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert admin.task_ids() != []
    assert admin.verify() == []
