"""Appends a second from eight clients, with pgbench in place of Python."""

import json
import re
import subprocess
import uuid

from tests.bench.contenders import floor
from tests.bench.report import print_table
from tests.bench.text import MESSAGES_A_TURN
from tests.bench.timing import expect, medians

CLIENTS = 8
TURNS_A_CONVERSATION = 50
TASK = ":run::text || :client_id::text || '-' || :conversation::text"
FLOOR = floor.Floor.name
STATEMENTS = {
    FLOOR: "INSERT INTO messages (conversation, message) VALUES ({task}, {message});",
    "turnlog.append": "SELECT turnlog.append({task}, {message});",
    "plain INSERT": "INSERT INTO turnlog.trace_events (task_id, event_type, data) "
    "VALUES ({task}, 'message', {message});",
}


def _script(statement):
    """One turn, each message in a transaction of its own, under a new call id."""
    lines = [r"\set turn :turn + 1", rf"\set conversation :turn / {TURNS_A_CONVERSATION}"]
    for number in range(MESSAGES_A_TURN):
        message = f"replace(:message{number}, :call, :call::text || :turn::text)::json"
        lines.append(statement.format(task=TASK, message=message))
    return "\n".join(lines)


def _pgbench(lab, dsn, statement, turn, seconds):
    """The messages appended, and how many a second."""
    variables = {"run": uuid.uuid4().hex, "turn": 0, "call": turn.call_id}
    for number, message in enumerate(turn.messages()):
        variables[f"message{number}"] = json.dumps(message, ensure_ascii=False)
    options = ["--no-vacuum", "--protocol=prepared", f"--client={CLIENTS}", "--jobs=2", "--file=-"]
    options += [f"--define={name}={value}" for name, value in variables.items()]
    output = subprocess.run(
        [lab.server.binaries / "pgbench", *options, f"--time={seconds}", dsn],
        input=_script(statement),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    turns = int(re.search(r"actually processed: (\d+)", output)[1])
    rate = float(re.search(r"tps = ([\d.]+)", output)[1])
    return turns * MESSAGES_A_TURN, rate * MESSAGES_A_TURN


async def run(lab):
    seconds, rounds = lab.size(2), lab.rounds(5)
    turns = lab.author.turns(rounds)

    async def sample(way, number):
        with lab.database(migrated=way != FLOOR) as database:
            if way == FLOOR:
                database.execute(floor.TABLE)
                database.execute("GRANT INSERT ON messages TO turnlog_service")
            appended, rate = _pgbench(
                lab, database.service, STATEMENTS[way], turns[number], seconds
            )
            table = "messages" if way == FLOOR else "turnlog.trace_events"
            expect(f"rows of {way}", database.execute(f"SELECT count(*) FROM {table}"), appended)
        return rate

    rates = await medians(STATEMENTS, rounds, sample)
    note = f"Median of {rounds} runs of {seconds} s. Each client writes its own conversations."
    print_table(f"{CLIENTS} clients", ["", *rates], [["appends a second", *rates.values()]], note)
    bare = rates.pop(FLOOR)
    for way, rate in rates.items():
        lab.report.compare(f"appends from {CLIENTS} clients, {way}", rate, FLOOR, bare, "a second")
