"""What it costs to read a context as it once was."""

import turnlog
from tests.bench.report import print_table
from tests.bench.timing import expect, medians, timed
from tests.support import talk

FORMAT = "openai_chat"


def _claimed_turn(store, task, turn):
    store.submit(task, talk.user(turn.question))
    claim = store.claim("worker", task_id=task)
    call = talk.calls(FORMAT, turn.call_id, name=turn.tool)
    store.append(
        task, [*call, talk.result(FORMAT, turn.call_id, turn.result)], attempt=claim.attempt
    )
    context = store.context(task, FORMAT, last_turns=1)
    store.append(task, talk.assistant(turn.reply), attempt=claim.attempt)
    store.complete(task, claim.turn_id, claim.attempt)
    return context.seq


async def run(lab):
    count = lab.size(100, 2)
    turns = lab.author.turns(2 * count)
    with lab.database() as database, turnlog.Store(database.service) as store:
        seqs = [_claimed_turn(store, "longer", turn) for turn in turns]
        for turn in turns[:count]:
            _claimed_turn(store, "same size", turn)
        database.settle()
        then = seqs[count - 1]
        reads = {
            "cold": lambda: store.context("same size", FORMAT),
            "at_seq": lambda: store.context("longer", FORMAT, at_seq=then),
            "seen": lambda: store.seen("longer", then + 1),
        }

        async def sample(name, _):
            elapsed, context = await timed(reads[name])
            expect("messages", len(talk.items(context)), 4 * count - (name != "cold"))
            return elapsed

        figures = await medians(reads, lab.rounds(40), sample)
    note = f"{count} claimed turns, in a task that has since had as many again."
    print_table("Reading the past", ["", "ms"], list(map(list, figures.items())), note)
    for name in ("at_seq", "seen"):
        lab.report.compare(name, figures[name], "a cold read of the same size", figures["cold"])
