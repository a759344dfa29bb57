"""Whether `turnlog adopt` takes time in step with the conversations, and no more memory."""

from tests.bench.command import run_command
from tests.bench.timing import expect

TURNS = 2
# By a peer's name.
COMMANDS = {
    "LangGraph": "langgraph",
    "OpenAI Agents": "openai-agents",
    "Pydantic AI": "pydantic-ai",
}


async def _fill(rival, numbers, turns):
    for number in numbers:
        conversation = f"chat {number}"
        state = await rival.create(conversation)
        for turn in turns:
            await rival.append(conversation, state, rival.native(turn))


def _adopt(lab, command, source, count):
    source.settle()
    with lab.database() as target:
        figures = run_command(target.service, "adopt", command, "--source-dsn", source.owner)
        shown = target.execute("SELECT count(*) FROM turnlog.transcript")
    expect("questions and answers", shown, count * TURNS * 2)
    return figures


async def run(lab):
    few, turns = lab.size(150), lab.author.turns(TURNS)
    for kind in (kind for kind in lab.peers if kind.name in COMMANDS):
        command = COMMANDS[kind.name]
        async with lab.opened([kind()]) as (rival,):
            await _fill(rival, range(few), turns)
            small = _adopt(lab, command, rival.database, few)
            await _fill(rival, range(few, few * 10), turns)
            large = _adopt(lab, command, rival.database, few * 10)
        what, against = f"adopt {command} of {few * 10:,} chats", f"{few:,} chats"
        lab.report.compare(what, large[0], against, small[0])
        lab.report.compare(f"{what}, peak memory", large[1], against, small[1], "MB")
