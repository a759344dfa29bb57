"""Times turnlog on a PostgreSQL of its own, and prints Markdown."""

import asyncio
import os
import time
from pathlib import Path

import click

from tests.bench.chats.script import Load
from tests.bench.contenders import PEERS, peer_class
from tests.bench.lab import running_lab
from tests.bench.machine import print_machine
from tests.bench.report import print_table
from tests.bench.sections import SECTIONS
from tests.bench.sections.rivals import contenders
from tests.bench.text import Author
from tests.support.needs import CHECKOUT

POSITIVE = click.FloatRange(0, min_open=True)
COUNT = click.IntRange(1)


async def run_sections(lab, names):
    for name in names:
        started = time.monotonic()
        lab.author = Author(name)  # A section gets the same text alone as in a whole run.
        await SECTIONS[name](lab)
        click.echo(f"[{name}: {time.monotonic() - started:.0f} s]", err=True)


@click.command(help=f"{__doc__} With no section named, runs all: {', '.join(SECTIONS)}.")
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)), metavar="[SECTION]...")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEERS, "dbos", "none"]),
    default=[*PEERS, "dbos"],
    help="A store to compare with; may be repeated. Default: all.",
)
@click.option("--size", type=POSITIVE, default=1.0, help="Multiplies every size, as in 0.1.")
@click.option("--rounds", type=POSITIVE, default=1.0, help="Multiplies the number of samples.")
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    is_flag=False,
    flag_value=CHECKOUT / "docs" / "performance.svg",
    help="Draw turn, held, context and append, to docs/performance.svg unless given a file.",
)
@click.option(
    "--chats", type=COUNT, multiple=True, default=Load.chats, help="For live; may be repeated."
)
@click.option("--token-rate", type=POSITIVE, default=Load.token_rate, help="Tokens a second.")
@click.option("--workers", type=COUNT, default=Load.workers, help="Worker processes, for live.")
@click.option("--webs", type=COUNT, default=Load.webs, help="Web processes, for live.")
@click.option("--sync-followers", is_flag=True, help="Follow with Store and threads, for live.")
def main(sections, peers, size, rounds, chart, **load):
    for name in [name for name in os.environ if name.startswith("PG")]:
        del os.environ[name]  # They could lead a client to another server, or change its settings.
    kinds = [peer_class(name) for name in dict.fromkeys(peers) if name in PEERS]
    with running_lab(kinds, size, rounds) as lab:
        lab.load, lab.with_dbos = Load(**load), "dbos" in peers
        print_machine(lab)
        usages = [[each.name, each.usage] for each in contenders(lab)]
        print_table("Contenders", ["", "used as"], usages)
        asyncio.run(run_sections(lab, sections or SECTIONS))
    lab.report.print_ratios()
    if chart:
        if not lab.report.charted:
            raise click.UsageError("none of the sections that ran is in the chart")
        from tests.bench.chart import draw  # matplotlib is only in the bench extra.

        draw(lab.report.charted, chart)


if __name__ == "__main__":
    main()
