"""What each way into turnlog costs."""

import turnlog
from tests.bench import workloads
from tests.bench.bulk import write_turns
from tests.bench.command import run_command
from tests.bench.contenders.floor import Floor
from tests.bench.contenders.ours import Turnlog, interfaces
from tests.bench.report import figure, print_table
from tests.bench.timing import expect, medians, timed
from tests.support.needs import SHARED
from tests.support.talk import FORMATS, preamble
from tests.support.wire import recorded


def _rows(columns):
    """A row for each contender, every figure also as a multiple of the first one's."""
    first = next(iter(columns[0]))
    return [
        [
            "Store" if each.name == Turnlog.name else each.name,
            *(
                f"{figure(column[each])} ({column[each] / column[first]:.2f}x)"
                for column in columns
            ),
        ]
        for each in columns[0]
    ]


async def run(lab):
    turns = lab.size(100)
    async with lab.opened(interfaces("openai_responses")) as opened:
        columns = [
            await workloads.append(lab, opened, together=False),
            await workloads.cold_context(lab, opened, turns),
            await workloads.agent_turn(lab, opened, turns),
        ]
    header = ["ms", "append one message", f"cold context at {turns} turns", "agent turn"]
    note = "In the Responses format. With SQLAlchemy, each call has its own BEGIN and COMMIT."
    print_table("Interfaces", header, _rows(columns), note)


async def command(lab):
    turns = lab.size(100)
    with lab.database() as database:
        with turnlog.Store(database.service) as store:
            write_turns(store, "task", lab.author.turns(turns))

        async def sample(line, _):
            return run_command(database.service, *line.split())[0]

        figures = await medians(["--help", "context task", "show task"], lab.rounds(5), sample)
    rows = [[f"`turnlog {line}`", elapsed] for line, elapsed in figures.items()]
    print_table("The command", ["", "ms"], rows, f"From start to exit. The task has {turns} turns.")


async def _round_trips(lab, contenders, conversations):
    """Milliseconds to append all the conversations, each in one call, and to load them all."""

    async def write(contender, number):
        for name, messages in conversations:
            await contender.append(f"{number}-{name}", None, messages)

    async def read(contender, number):
        return [await contender.load(f"{number}-{name}") for name, _ in conversations]

    async def writing(contender, number):
        return (await timed(write, contender, number))[0]

    async def reading(contender, number):
        elapsed, states = await timed(read, contender, number)
        for state, (name, messages) in zip(states, conversations, strict=True):
            # A system prompt is stored as a message, and in some formats comes back beside them.
            is_beside = isinstance(state, dict) and preamble(state) is not None
            loaded = contender.count(state) + is_beside
            expect(f"messages of {name} in {contender.name}", loaded, len(messages))
        return elapsed

    for contender in contenders:
        await write(contender, "warm-up")
        await read(contender, "warm-up")
    return [await medians(contenders, lab.rounds(3), sample) for sample in (writing, reading)]


async def on_recorded(lab):
    if not SHARED.is_dir():
        print("\nThe recorded conversations were not timed: ../shared is absent.")
        return
    for format in FORMATS:
        conversations = list(recorded(format))
        conversations = conversations[: lab.size(len(conversations))]
        async with lab.opened([*interfaces(format), Floor()]) as opened:
            columns = await _round_trips(lab, opened, conversations)
        count = sum(len(messages) for _, messages in conversations)
        title = f"{len(conversations)} recorded {format} conversations, {count:,} messages"
        print_table(title, ["ms for all", "append", "cold context"], _rows(columns))
        ours, *_, floor = columns[1].values()
        lab.report.compare(f"read the recorded {format} conversations", ours, Floor.name, floor)
