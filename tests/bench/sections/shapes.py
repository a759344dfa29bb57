"""What a conversation's format and history cost."""

import itertools
from dataclasses import replace

import turnlog
from tests.bench import workloads
from tests.bench.contenders.ours import Turnlog
from tests.bench.report import print_table
from tests.bench.text import MESSAGES_A_TURN, flatten
from tests.bench.timing import expect, medians, timed
from tests.support.cluster import CITUS_DSN, citus_cluster
from tests.support.talk import FORMATS, items, said, text_block, user

DELTA_CHARACTERS = 20
STORED = [*FORMATS, "ai_sdk"]
WRITTEN = [*STORED, "openai_compatible"]


async def formats(lab):
    async with lab.opened([Turnlog(format) for format in FORMATS]) as opened:
        appends = await workloads.append(lab, opened, together=False)
    rows = [[each.format, appends[each]] for each in opened]
    print_table("Formats", ["ms", "append one message"], rows)


async def translated(lab, where=""):
    turns = lab.author.turns(lab.size(100))
    with lab.database() as database, turnlog.Store(database.service) as store:
        for format in FORMATS:
            store.append(format, flatten(turns, format), format)
        store.append("ai_sdk", items(store.context("openai_chat", "ai_sdk")), "ai_sdk")
        database.settle()

        async def sample(pair, _):
            elapsed, context = await timed(store.context, *pair)
            expect(f"messages of {pair}", len(items(context)), len(turns) * MESSAGES_A_TURN)
            return elapsed

        reads = await medians(list(itertools.product(STORED, WRITTEN)), lab.rounds(20), sample)
    header = ["ms; stored as", *(f"context as {each}" for each in WRITTEN)]
    rows = [[stored, *(reads[stored, to] for to in WRITTEN)] for stored in STORED]
    print_table(f"Translation{where}", header, rows, f"A cold context at {len(turns)} turns.")
    for stored, to in (pair for pair in reads if pair[0] != pair[1]):
        what = f"{len(turns)} turns of {stored} as {to}{where}"
        native = to if to in STORED else "openai_chat"
        lab.report.compare(what, reads[stored, to], f"stored as {native}", reads[native, native])


async def rendered(lab):
    """Questions that no gist can stand for, so that each is parsed for a translation."""
    turns = lab.author.turns(lab.size(100))
    with lab.database() as database, turnlog.Store(database.service) as store:
        for format in ("anthropic", "openai_chat"):
            for turn in turns:
                question = user([text_block(format, text) for text in ("Today.", turn.question)])
                store.append(format, [question, *turn.messages(format)[1:]], format)
        database.settle()

        async def sample(task, _):
            elapsed, context = await timed(store.context, task, "openai_chat")
            expect(f"messages of {task}", len(items(context)), len(turns) * MESSAGES_A_TURN)
            return elapsed

        reads = await medians(["anthropic", "openai_chat"], lab.rounds(20), sample)
    what = f"{len(turns)} turns of anthropic with two texts in each question, as openai_chat"
    lab.report.compare(what, reads["anthropic"], "stored as openai_chat", reads["openai_chat"])


async def on_citus(lab):
    if not CITUS_DSN:
        print("\nTranslation was not timed on Citus: TURNLOG_TEST_CITUS names no cluster.")
        return
    with citus_cluster(CITUS_DSN) as cluster:
        await translated(replace(lab, cluster=cluster), " on Citus")


def _plain(store, task, turn, _):
    store.append(task, turn.messages())


def _streamed(store, task, turn, _, ending=None):
    """A worker's turn: submitted, claimed, streamed and ended."""
    question, call, result, reply = turn.messages()
    store.submit(task, question)
    claim = store.claim("worker", task_id=task)
    fence = {"turn_id": claim.turn_id, "attempt": claim.attempt}
    store.append(task, call, **fence)
    if ending == "failed":
        store.fail(task, **fence, step="tool", reason="timeout")
        return
    store.append(task, result, **fence)
    spoken = turn.reply[: len(turn.reply) // 2] if ending == "cancelled" else turn.reply
    for start in range(0, len(spoken), DELTA_CHARACTERS):
        store.delta(task, spoken[start : start + DELTA_CHARACTERS], **fence)
    if ending == "cancelled":
        store.cancel(task, claim.turn_id)
        return
    store.append(task, reply, **fence)
    store.complete(task, **fence)


def _troubled(store, task, turn, number):
    _streamed(
        store, task, turn, number, {3: "cancelled", 13: "cancelled", 8: "failed"}.get(number % 20)
    )


HISTORIES = {
    "appended whole": _plain,
    "claimed and streamed": _streamed,
    "and 10% cancelled, 5% failed": _troubled,
}


async def streamed(lab):
    turns = lab.author.turns(lab.size(100))
    with lab.database() as database, turnlog.Store(database.service) as store:

        async def write(history, number):
            return (await timed(HISTORIES[history], store, history, turns[number], number))[0]

        def reading(read, spoken):
            async def sample(history, _):
                elapsed, result = await timed(read, history)
                expect(f"messages, {history}", len(spoken(result)), 2 * len(turns))
                return elapsed

            return medians(HISTORIES, lab.rounds(50), sample)

        columns = [await medians(HISTORIES, len(turns), write)]
        database.settle()
        columns += [await reading(store.context, said), await reading(store.messages, list)]
    header = ["ms", "write a turn", f"cold context at {len(turns)} turns", "all messages"]
    rows = [[history, *(column[history] for column in columns)] for history in HISTORIES]
    note = (
        f"A streamed reply commits every {DELTA_CHARACTERS} characters. A cancel comes halfway "
        "through the reply, and a failure leaves the tool call unanswered. Nothing is pruned."
    )
    print_table("Streamed, cancelled and failed turns", header, rows, note)
    plain, *others = HISTORIES
    for history, what in zip(others, ("streamed", "with 15% failed or cancelled"), strict=True):
        lab.report.compare(
            f"{len(turns)} turns {what}", columns[1][history], plain, columns[1][plain]
        )
