"""Whether ten times the work takes ten times as long, and no more client memory."""

import json
import tempfile

import psycopg

import turnlog
from tests.bench.bulk import write_turns
from tests.bench.command import run_command
from tests.bench.report import figure, print_table
from tests.bench.text import MESSAGES_A_TURN, flatten
from tests.bench.timing import expect, medians, timed
from tests.support.talk import assistant, items, user
from tests.support.xagent import Xagent

TASK = "task"
IMPORTED_TURNS = 5
INSERT = "INSERT INTO turnlog.trace_events (task_id, event_type, data) VALUES (%s, 'message', %s)"


def _expect_events(database, count):
    expect("events", database.execute("SELECT count(*) FROM turnlog.trace_events"), count)


async def _one_transaction(lab, database, events):
    messages = flatten(lab.author.turns(events // MESSAGES_A_TURN + 1))[:events]
    rows = [(TASK, json.dumps(message)) for message in messages]
    with psycopg.connect(database.service) as connection:
        inserting, _ = await timed(connection.cursor().executemany, INSERT, rows)
        committing, _ = await timed(connection.commit)
    _expect_events(database, events)
    return {"events in one transaction": inserting + committing}


async def _one_reply(lab, database, deltas):
    pieces = [lab.author.prose(12) for _ in range(deltas)]

    def stream(store):
        for piece in pieces:
            store.delta(TASK, piece)
        partial = store.messages(TASK)[-1].content
        store.append(TASK, assistant(partial))
        return partial

    with turnlog.Store(database.service) as store:
        store.append(TASK, user("Go on."))
        elapsed, reply = await timed(stream, store)
    expect("the reply", reply, "".join(pieces))
    return {"deltas in one reply": elapsed}


async def _one_message(lab, database, blocks):
    content = [{"type": "text", "text": lab.author.prose(40)} for _ in range(blocks)]
    with turnlog.Store(database.service) as store:
        store.append(TASK, user(content[:2]))
        elapsed, _ = await timed(store.append, TASK, user(content))
    _expect_events(database, 2)
    return {"blocks in one message": elapsed}


async def _whole_task(lab, database, turns):
    with turnlog.Store(database.service) as store, turnlog.Store(database.admin) as admin:
        write_turns(store, TASK, lab.author.turns(turns))
        # Each call, what to check of its result, and the right value.
        calls = {
            "turns verified": (lambda: admin.verify(TASK), []),
            "turns translated to Anthropic's format": (
                lambda: len(items(store.context(TASK, "anthropic"))),
                turns * MESSAGES_A_TURN,
            ),
            "turns rebuilt": (lambda: admin.rebuild(TASK) >= 2 * turns, True),
        }

        async def sample(name, _):
            call, wanted = calls[name]
            elapsed, found = await timed(call)
            expect(name, found, wanted)
            return elapsed

        return await medians(calls, lab.rounds(3), sample)


async def _import(lab, database, conversations):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for number in range(conversations):
            messages = flatten(lab.author.turns(IMPORTED_TURNS))
            print(json.dumps({"id": f"c{number}", "messages": messages}), file=file, flush=True)
        elapsed, peak = run_command(database.service, "import", file.name, "--format=openai_chat")
    _expect_events(database, conversations * IMPORTED_TURNS * MESSAGES_A_TURN)
    return {"conversations imported": elapsed, "conversations imported, peak memory": peak}


async def _adopt(lab, database, conversations):
    with psycopg.connect(database.owner) as connection:
        source = Xagent(connection, database.owner)
        for source.task in range(conversations):
            for number, turn in enumerate(lab.author.turns(IMPORTED_TURNS)):
                source.user(turn.question, f"turn-{number}")
                source.exchange(turn.tool, turn.result, turn.call_id)
                source.answer(turn.reply)
        connection.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO turnlog_admin")
        connection.execute("ANALYZE tasks, task_chat_messages, trace_events")
    elapsed, peak = run_command(database.admin, "adopt", "xagent")
    shown = database.execute("SELECT count(*) FROM turnlog.messages")
    expect("messages adopted", shown, conversations * IMPORTED_TURNS * 2)
    return {"conversations adopted": elapsed, "conversations adopted, peak memory": peak}


# Each job and its smaller size.
JOBS = {
    _one_transaction: 10_000,
    _one_reply: 500,
    _one_message: 1000,
    _whole_task: 300,
    _import: 200,
    _adopt: 100,
}


async def _on_new_database(lab, job, size):
    with lab.database() as database:
        return await job(lab, database, size)


async def run(lab):
    rows = []
    for job, stated in JOBS.items():
        size = lab.size(stated)
        small, large = [await _on_new_database(lab, job, each) for each in (size, 10 * size)]
        for name in small:
            unit = "MB" if name.endswith("memory") else "ms"
            before, after = (f"{figure(each[name])} {unit}" for each in (small, large))
            ratio = large[name] / small[name]
            rows.append([name, f"{size:,}", before, after, ratio])
            lab.report.compare(f"{10 * size:,} {name}", large[name], f"{size:,}", small[name], unit)
    note = (
        f"Each on a new, unanalysed database. An imported or adopted conversation has "
        f"{IMPORTED_TURNS} turns, and a command's time includes its start-up."
    )
    print_table("Ten times the work", ["", "n", "at n", "at 10n", "ratio"], rows, note)
