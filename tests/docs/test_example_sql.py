"""The turns that docs/example does through SQL alone, from psql and from Node."""

import os
import shutil
import subprocess

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.needs import CHECKOUT, npm_install
from tests.support.talk import shown

EXAMPLE = CHECKOUT / "docs/example"
AWKWARD = "it's \"é\" \\gset :chat $1 `id` '); --\n\x1b[31m😀"


@pytest.fixture
def psql(pg_bin):
    def command(chat, turn, text):
        variables = [f"--set=chat={chat}", f"--set=turn={turn}", f"--set=text={text}"]
        return [pg_bin / "psql", "-X", *variables, "-f", EXAMPLE / "turn.sql"]

    return command


@pytest.fixture
def node(tmp_path):
    npm_install(tmp_path, "pg@8")
    script = shutil.copy(EXAMPLE / "turn.mjs", tmp_path)
    return lambda *arguments: ["node", script, *arguments]


@pytest.mark.parametrize("client", ["psql", "node"])
def test_a_turn_is_answered_once_and_its_text_stays_text(client, request, dsn_as, store, admin):
    command = request.getfixturevalue(client)
    server = conninfo_to_dict(dsn_as("turnlog_service"))
    server["database"] = server.pop("dbname")
    env = os.environ | {f"PG{key.upper()}": value for key, value in server.items()}
    env["PGCLIENTENCODING"] = "UTF8"

    for turn, text in [("1", "Hi"), ("1", "Hi"), ("o'2", AWKWARD)]:
        ran = subprocess.run(command("c'1", turn, text), env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr

    assert "You said: Hi" in ran.stdout
    assert "\x1b" not in ran.stdout
    sanitised = AWKWARD.replace("\x1b", "\ufffd")
    assert shown(store, "c'1") == [
        ("user", "Hi"),
        ("assistant", "You said: Hi"),
        ("user", sanitised),
        ("assistant", f"You said: {sanitised}"),
    ]
    assert store.queue() == []
    assert admin.verify() == []
