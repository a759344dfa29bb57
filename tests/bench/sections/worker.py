"""How many statements a worker sends for one turn."""

import re
from collections import Counter

import turnlog
from tests.bench.report import print_table
from tests.bench.timing import expect
from tests.support import talk

TARGET = 9


async def statements(lab):
    sent, (turn,) = Counter(), lab.author.turns(1)
    replies = [talk.calls("openai_chat", turn.call_id, name=turn.tool), turn.reply]

    class Counted(turnlog.AsyncStore):
        async def _run(self, statement):
            outcome = await super()._run(statement)
            function = re.search(r"turnlog\.(\w+)", statement.template)[1]
            if function != "beat" and (function != "claim" or outcome):
                sent[function] += 1
            return outcome

    async def handler(held):
        while calls := await held.step(lambda context: replies.pop(0), "openai_chat"):
            await held.run(calls[0], lambda q: turn.result)

    with lab.database() as database, turnlog.Store(database.service) as store:
        store.submit("t", talk.user(turn.question))
        async with Counted(database.service) as counted:
            await turnlog.Worker(counted, handler).run(until_idle=True)
        expect("the turn", store.messages("t")[0].delivery_status, "completed")
    title = "statements from claim to end, for a turn with one tool call"
    note = "Without the beats and nudges, which all of a worker's turns share."
    print_table(title.capitalize(), list(sent), [list(map(str, sent.values()))], note)
    lab.report.compare(title, sent.total(), "the target", TARGET, "statements")
