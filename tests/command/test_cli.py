"""The `turnlog` command, but for import and export."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import psycopg
import pytest

import turnlog
from tests.support.command import invoke, runner, spawn
from tests.support.needs import CHECKOUT
from tests.support.talk import assistant, user
from turnlog._tools.cli import main, tasks
from turnlog.local import LocalServer

HOSTILE = "[bold red]x[/] [/nope] :smile: \x1b]0;title\x07 \x9b2J \u202eabc \r"


def error_of(result):
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ") and result.stdout == ""
    return line


def table(output):
    """The lines of the drawing, as (left, right)."""
    rows = (line.split("│") for line in output.splitlines() if line.startswith("│"))
    return [(left.strip(), right.strip()) for _, left, right, _ in rows]


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    output = b""
    with spawn(*arguments, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    return output.decode()


@pytest.fixture
def cli(dsn_as):
    return runner(dsn_as("turnlog_admin"))


def test_the_dsn_may_come_before_or_after_the_command_or_from_the_environment(dsn, empty_dsn):
    wrong = {"TURNLOG_DSN": empty_dsn}
    for result in (
        invoke("--dsn", dsn, "verify", env=wrong),
        invoke("verify", "--dsn", dsn, env=wrong),
        invoke("verify", env={"TURNLOG_DSN": dsn}),
    ):
        assert (result.stdout, result.stderr) == ("Verified 0 tasks: no differences.\n", "")


@pytest.mark.not_on_citus("starts servers of its own")
def test_with_no_dsn_the_private_server_is_announced_and_keeps_its_data(private_home):
    assert "is not running" in invoke("server", "stop").stdout
    first = invoke("demo")
    assert f"using the private server in {private_home}" in first.stderr
    assert "has stopped" in invoke("server", "stop").stdout
    assert LocalServer(private_home).pid is None
    with turnlog.Store(invoke("server", "dsn").stdout.strip()) as store:
        assert store.tasks()[0].task_id in first.stdout


@pytest.mark.parametrize(
    "command",
    ["demo", "import -", "export", "show t", "context t", "status", "verify", "erase -y t"],
)
def test_no_schema_and_no_server_are_one_line_each(command, empty_dsn, tmp_path):
    options = {"exit_code": 2, "input": json.dumps({"messages": [user("a")]})}
    assert "turnlog migrate" in error_of(runner(empty_dsn)(*command.split(), **options))
    assert "cannot connect" in error_of(runner(f"host={tmp_path}")(*command.split(), **options))


@pytest.mark.parametrize("bad", ["", "postgresql+psycopg://me:hunter2@/db", "hunter2"])
def test_a_bad_dsn_is_refused_and_not_quoted(bad):
    error = error_of(invoke("migrate", "--dsn", bad, exit_code=2))
    assert "the DSN is" in error and "hunter2" not in error


@pytest.mark.parametrize(
    "command", ["show", "context", "export", "verify", "rebuild", "prune", "erase -y"]
)
def test_a_mistyped_task_or_another_tenants_is_an_error(command, cli, store):
    store.append("t1", user("a"))
    for rest in (["t"], ["t2"], ["t1", "--tenant", "acme"]):
        assert "there is no task" in error_of(cli(*command.split(), *rest, exit_code=2))
    assert len(store.messages("t1")) == 1


def test_a_weak_role_is_told_so_before_the_demo_writes(dsn_as, store):
    assert "permission" in error_of(runner(dsn_as("turnlog_service"))("demo", exit_code=2))
    assert store.tasks() == []


def test_the_demo_runs_twice_and_leaves_real_work_alone(cli, store):
    store.submit("real", user("a"))
    cli("demo")
    output = cli("demo").stdout
    rows = table(output)
    assert rows.count(("What is the weather in Lisbon?",) * 2) == 1
    failure = "Previous execution failed: step=book_table; reason=timeout"
    assert ("Task execution failed.", failure) in rows
    assert ("It all began with",) * 2 in rows
    assert ("", '{"celsius":21,"sky":"clear"}') in rows
    assert "Let me th" not in output and "StaleAttempt" in output and "no differences" in output
    assert len(store.tasks()) == 3
    assert [(entry.task_id, entry.claims) for entry in store.queue()] == [("real", 0)]


def test_the_demo_shows_an_approval_and_a_steering_message(cli):
    output = cli("demo").stdout
    assert "The turn is waiting until the user approves cancel_hotel." in output
    assert "A second, different decision gets KeyConflict" in output
    assert "from turn train straight on to turn afternoon." in output
    rows = table(output)
    assert ("", "Booking 7 is cancelled.") in rows
    steps = [
        ("", '["09:00","14:00"]'),
        ("Not before noon, please.",) * 2,
        ("There is one at 14:00.",) * 2,
    ]
    assert [row for row in rows if row in steps] == steps


def test_migrate_and_downgrade(empty_dsn):
    cli = runner(empty_dsn)
    assert cli("migrate").stdout.startswith("Migrated")
    assert cli("migrate").stdout.startswith("Already")
    cli("demo")
    error_of(cli("downgrade", "base", exit_code=2))
    assert "1 task" in cli("verify").stdout
    assert cli("downgrade", "base", "--drop-conversations").stdout == "The schema is removed.\n"


def test_the_migration_script_needs_no_database(private_home, empty_dsn, pg_bin):
    script = invoke("migrate", "--sql").stdout_bytes
    assert list(private_home.iterdir()) == []
    subprocess.run(
        [pg_bin / "psql", "-qXv", "ON_ERROR_STOP=1", empty_dsn], input=script, check=True
    )
    assert runner(empty_dsn)("migrate").stdout.startswith("Already")


def test_context_prints_the_stored_bytes_within_its_window(cli, store):
    last = '{"content":"é\u202e" ,"role":"user","n":1.0}'
    store.append("t", f"[{json.dumps(user('a' * 500))},{json.dumps(assistant('b'))},{last}]")
    for window in (["--last-turns", 1], ["--max-bytes", 200]):
        assert cli("context", "t", *window).stdout == f'{{"messages":[{last}]}}\n'
    assert len(json.loads(cli("context", "t", "--format", "openai_responses").stdout)["input"]) == 3


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses", "anthropic"])
def test_show_puts_each_message_beside_itself(format, cli, store):
    store.append("t", [{"role": "system", "content": "r" * 400}, user("old"), assistant("yes")])
    store.append("t", [user("new"), assistant("yes")])
    rows = table(cli("show", "t", "--format", format).stdout)
    assert [left for left, right in rows if left == right] == ["old", "yes", "new", "yes"]
    assert "100 more" in " ".join(right for _, right in rows)
    window = cli("show", "t", "--format", format, "--last-turns", 1).stdout
    assert "old" not in window and "2 earlier messages" in window
    full = cli("show", "t", "--format", format, "--last-turns", 1, "--full").stdout
    assert "old" in full and "more" not in full


def test_stored_text_never_acts_on_a_terminal(dsn, store):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": HOSTILE}}
    store.append("t", [user(HOSTILE), {"role": "assistant", "tool_calls": [call]}])
    store.append("t", {"role": "tool", "tool_call_id": "c", "content": HOSTILE})
    for command in (["show", "t"], ["context", "t"], ["export"], ["show", HOSTILE]):
        output = re.sub(r"\x1b\[[0-9;]*m|\r\n", "", on_a_terminal(*command, "--dsn", dsn))
        assert "[bold red]x[/] [/nope] :smile:" in output
        assert not re.search("[\x1b\x07\x9b\u202e\r]", output)


def test_import_draws_a_progress_bar_on_a_terminal(dsn, tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": [user("a")]}) + "\nbad\n")
    output = on_a_terminal("import", path, "--dsn", dsn)
    assert "Importing" in output and "line 2: not JSON" in output and "1 new" in output


@pytest.mark.parametrize("command", ["export", "show", "context", "verify"])
def test_a_closed_pipe_ends_the_command_in_silence(command, dsn, store):
    store.append("t", user("a"))
    with spawn(command, "t", "--dsn", dsn) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_verify_finds_damage_on_any_page_and_rebuild_mends_it(
    cli, store, superuser_dsn, monkeypatch
):
    monkeypatch.setattr(tasks, "_PAGE", 2)
    for name in "abcde":
        store.for_tenant("acme" if name == "e" else None).append(name, user("text"))
    with psycopg.connect(superuser_dsn) as connection:
        connection.execute("SET session_replication_role = replica")
        connection.execute("UPDATE turnlog.transcript SET content = 'x' WHERE task_id = 'e'")
    found, summary = cli("verify", exit_code=1).stdout.splitlines()
    assert re.fullmatch(r"e: transcript \d+: differs in content", found)
    assert summary.startswith("Verified 5 tasks: 1 unsound")
    assert "1 task: 1 unsound" in cli("verify", "--tenant", "acme", exit_code=1).stdout
    cli("verify", "a")
    assert cli("rebuild").stdout == "e: 1 transcript row\nRebuilt 1 task.\n"
    cli("verify", "e")


@pytest.mark.not_on_citus("starts servers of its own")
def test_reading_commands_work_on_a_standby(private_home):
    invoke("import", "-", input=json.dumps({"id": "t", "messages": [user("a")]}))
    primary, standby = LocalServer(private_home), LocalServer(private_home / "standby")
    standby.run("pg_basebackup", "-RNc", "fast", "-d", primary.dsn(), "-D", standby.data)
    try:
        standby.start()
        cli = runner(standby.dsn())
        assert cli("verify").stdout == "Verified 1 task: no differences.\n"
        assert json.loads(cli("export").stdout)["messages"] == [user("a")]
        assert "read-only" in error_of(cli("rebuild", "t", exit_code=2))
    finally:
        standby.stop("immediate")


def test_status_counts_the_backlog(cli, store):
    store.submit("a", user("a"))
    store.submit("b", user("b"))
    store.claim("worker")
    assert re.search(
        r"^pending +1\noldest pending +\d{4}-.*\nleased +1$", cli("status").stdout, re.M
    )
    assert json.loads(cli("status", "--json").stdout)["pending"] == 1


def test_erase_asks_first_and_finishes_in_batches(cli, store, db):
    store.append("t", [user("secret"), assistant("secret")] * 5)
    cli("erase", "t", input="n\n", exit_code=2)
    assert len(store.messages("t")) == 10
    cli("erase", "t", "--batch", 3, input="y\n")
    assert db.execute("SELECT event_type FROM turnlog.trace_events").fetchall() == [("erased",)]
    cli("verify")


def test_redact_removes_the_named_events(cli, store):
    store.append("t", [user("a"), assistant("secret"), assistant("b")])
    cli("redact", "t", 2, "--yes")
    assert "secret" not in str(store.events("t"))
    assert [message.content for message in store.messages("t")] == ["a", "b"]
    assert "no event 99" in error_of(cli("redact", "t", 99, "--yes", exit_code=2))


def test_prune_goes_through_every_batch_and_keeps_traces_unless_told(cli, store):
    for task in "ab":
        store.append(task, user("a"))
        store.append_event(task, "trace.step", {})
        for letter in "hello":
            store.delta(task, letter)
        store.append(task, assistant("hello"))
    assert cli("prune", "--batch", 2).stdout == "Pruned 10 events.\n"
    assert cli("prune", "a", "--traces-older-than", 0).stdout == "Pruned 1 event.\n"
    cli("verify")


def test_a_plain_command_imports_no_heavy_library(dsn, store):
    store.append("t", user("a"))
    command = [sys.executable, "-X", "importtime", "-m", "turnlog", "context", "t", "--dsn", dsn]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "psycopg" in imports and not re.search(r"\| +(alembic|sqlalchemy|rich)\b", imports)


def test_the_manual_names_every_command():
    manual = (CHECKOUT / "docs" / "command.md").read_text()
    overview = invoke("--help").stdout
    for name in main.list_commands(None):
        assert f"`{name}" in manual and f"  {name} " in overview


def test_the_manuals_session_prints_what_it_shows(dsn, tmp_path):
    manual = (CHECKOUT / "docs" / "command.md").read_text()
    session = re.search(r"```console\n(.*?)```", manual, re.S)[1].splitlines()
    script = "\n".join(line[2:] for line in session if line.startswith("$ "))
    printed = subprocess.run(
        ["sh", "-ec", f'turnlog() {{ "$PYTHON" -m turnlog "$@"; }}\n{script}'],
        env=os.environ | {"TURNLOG_DSN": dsn, "PYTHON": sys.executable},
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    assert printed.splitlines() == [line for line in session if not line.startswith("$ ")]
