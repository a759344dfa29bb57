"""turnlog beside the bare table and the other conversation stores."""

from tests.bench import workloads
from tests.bench.contenders.base import Contender
from tests.bench.contenders.floor import Floor
from tests.bench.contenders.ours import Turnlog
from tests.bench.report import print_table

# Every table, TOAST table and index that did not come with PostgreSQL.
DATABASE_BYTES = "SELECT sum(pg_relation_size(oid))::bigint FROM pg_class WHERE oid >= 16384"


class Race:
    """One measurement of every contender, where less is better."""

    def __init__(self, lab, title, figures, unit="ms"):
        self.report, self.title, self.unit = lab.report, title, unit
        self.figures = {contender.name: value for contender, value in figures.items()}
        self.peers = dict(self.figures)
        self.ours, self.floor = self.peers.pop(Turnlog.name), self.peers.pop(Floor.name)

    def against(self, rival, speedup=False):
        self.report.compare(self.title, self.ours, rival, self.figures[rival], self.unit, speedup)

    def against_fastest(self, peers):
        if peers:
            self.against(min(peers, key=self.figures.get), speedup=True)

    def chart(self):
        self.report.charted[self.title] = self.figures


def contenders(lab):
    return [kind() for kind in (Turnlog, Floor, *lab.peers)]


async def _race(lab, title, workload, *arguments, unit="ms", **keywords):
    async with lab.opened(contenders(lab)) as opened:
        return Race(lab, title, await workload(lab, opened, *arguments, **keywords), unit)


def _print(title, races, note=""):
    rows = [[race.title, *race.figures.values()] for race in races]
    print_table(title, [races[0].unit, *races[0].figures], rows, note)


async def turn(lab):
    turns = lab.size(100)
    race = await _race(lab, f"agent turn at {turns:,} turns", workloads.agent_turn, turns)
    race.against_fastest(race.peers)
    race.against(Floor.name, speedup=True)
    race.chart()
    _print("Agent turn", [race], "Load the whole context, then commit four messages one by one.")


async def held_short(lab):
    turns = lab.size(100)
    title = f"agent turn at {turns:,} turns, holding the previous context"
    race = await _race(lab, title, workloads.agent_turn, turns, holding=True)
    race.against_fastest([peer.name for peer in lab.peers if peer.resume is Contender.resume])
    race.against(Floor.name, speedup=True)
    _print("Agent turn of a worker that stays", [race], "The ratio is to peers that must reload.")


async def held(lab):
    turns = lab.size(1000)
    title = f"agent turn at {turns:,} turns, holding the previous context"
    race = await _race(lab, title, workloads.agent_turn, turns, holding=True)
    race.against_fastest(race.peers)
    race.against(Floor.name, speedup=True)
    race.chart()
    note = "\n".join(f"- {each.name}: {each.holding}." for each in contenders(lab))
    _print("Agent turn of a worker that stays", [race], note)


async def context(lab):
    races = []
    for stated in (10, 100, 1000):
        turns = lab.size(stated)
        title = f"cold context at {turns:,} turns"
        races.append(await _race(lab, title, workloads.cold_context, turns))
        races[-1].against_fastest(races[-1].peers)
    races[1].chart()
    _print("Cold context", races, "The client holds nothing. The server's cache is warm.")


async def append(lab):
    one = await _race(lab, "append one message", workloads.append, together=False)
    one.against(Floor.name)
    one.against_fastest(one.peers)
    one.chart()
    whole = await _race(lab, "append a turn in one call", workloads.append, together=True)
    whole.against(Floor.name)
    note = (
        f"On conversations of 1 to {workloads.SHORT_TURNS} turns. "
        "One message is the mean of a turn's four."
    )
    _print("Appending", [one, whole], note)


async def _bytes_a_turn(lab, opened, conversations, turns):
    script = [lab.author.turns(conversations) for _ in range(turns)]
    ids = [workloads.Conversation().id for _ in range(conversations)]
    figures = {}
    for contender in opened:
        empty = contender.database.execute(DATABASE_BYTES)
        states = [await contender.create(each) for each in ids]
        for simultaneous in script:
            for messages in zip(*map(contender.native, simultaneous), strict=True):
                for each, state, message in zip(ids, states, messages, strict=True):
                    await contender.append(each, state, [message])
        workloads.expect_turns(contender, contender.count(await contender.load(ids[-1])), turns)
        contender.database.settle()
        grown = contender.database.execute(DATABASE_BYTES) - empty
        figures[contender] = grown / (conversations * turns)
    return figures


async def disk(lab):
    conversations, turns = lab.size(50), 10
    race = await _race(lab, "on disk a turn", _bytes_a_turn, conversations, turns, unit="bytes")
    race.against(Floor.name)
    note = (
        f"Growth of tables, TOAST and indexes, after a plain VACUUM, from {conversations} "
        f"interleaved conversations of {turns} turns, written a message at a time under UUIDs."
    )
    _print("Disk", [race], note)
