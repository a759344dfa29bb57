"""What a conversation's format and history cost."""

import turnlog
from tests.bench import workloads
from tests.bench.contenders.ours import Turnlog
from tests.bench.report import print_table
from tests.bench.text import MESSAGES_A_TURN
from tests.bench.timing import expect, medians, timed
from tests.support.talk import FORMATS, items, said

DELTA_CHARACTERS = 20


async def formats(lab):
    turns = lab.size(100)
    async with lab.opened([Turnlog(format) for format in FORMATS]) as opened:
        appends = await workloads.append(lab, opened, together=False)
        conversation = await workloads.Conversation.seeded(opened, lab.author.turns(turns))

        async def sample(pair, _):
            contender, wanted = pair
            elapsed, context = await timed(contender.store.context, conversation.id, wanted)
            expect(f"{wanted} messages", len(items(context)), turns * MESSAGES_A_TURN)
            return elapsed

        pairs = [(contender, wanted) for contender in opened for wanted in FORMATS]
        reads = await medians(pairs, lab.rounds(20), sample)
    header = ["ms; stored as", "append one message", *(f"context as {each}" for each in FORMATS)]
    rows = [[each.format, appends[each], *(reads[each, to] for to in FORMATS)] for each in opened]
    print_table("Formats", header, rows, f"A cold context at {turns} turns.")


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
