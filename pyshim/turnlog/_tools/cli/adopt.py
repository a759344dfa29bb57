"""`turnlog adopt xagent`."""

import json
from collections.abc import Iterable
from typing import TextIO

import click

from turnlog._tools.adopt import Report, Result, Source, adopt_tasks, survey_tasks
from turnlog._tools.adopt.rows import Fate, Table
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import FOUND_PROBLEMS
from turnlog._tools.cli.terminal import counted, note, progress, say


@click.group()
def adopt() -> None:
    """Bring in the conversations of another store."""


@adopt.command()
@click.option("--dry-run", is_flag=True, help="Report the drift, and write nothing.")
@click.option("--source-dsn", help="xagent's database. Default: the same as --dsn.")
@click.option("--source-schema", default="public", show_default=True, help="xagent's schema.")
@click.option(
    "--details",
    type=click.File("w", encoding="utf-8", lazy=False),
    help="Write a line of JSON for each task, naming every row that has drifted.",
)
def xagent(
    dry_run: bool, source_dsn: str | None, source_schema: str, details: TextIO | None
) -> None:
    """Adopt an xagent database, or report how its two tables disagree.

    The source is only read. Run it again to resume, or to pick up what has changed.
    """
    source = Source(database.connect(source_dsn), source_schema)
    if dry_run:
        results = survey_tasks(source)
    else:
        results = adopt_tasks(source, database.connect(), database.tenant())
    report = _collect(results, details)
    _print_drift(report)
    _print_fates(report)
    states = ", ".join(f"{count:,} {state}" for state, count in sorted(report.states.items()))
    written = "Nothing was written" if dry_run else f"{counted(report.events, 'event')} added"
    say(f"{counted(report.states.total(), 'task')}{states and ': '}{states}. {written}.")
    if report.states["refused"]:
        raise SystemExit(FOUND_PROBLEMS)


def _collect(results: Iterable[Result], details: TextIO | None) -> Report:
    report = Report()
    with progress("Reading xagent") as advance:
        for done, result in enumerate(results, 1):
            report.add(result)
            if result.reason:
                note(f"task {result.task_id} was left as it was: {result.reason}")
            if details:
                print(json.dumps(result.details()), file=details)
            advance(done, counted(done, "task"))
    return report


def _print_drift(report: Report) -> None:
    found = {kind: tally for kind, tally in report.drift.items() if tally.rows}
    say(f"{'Drift':<44}{'rows':>10}  tasks" if found else "No drift was found.")
    for kind, tally in found.items():
        tasks = ", ".join(map(str, tally.first_tasks))
        more = tally.tasks - len(tally.first_tasks)
        say(f"{kind.value:<44}{tally.rows:>10,}  {tasks}{f' and {more:,} more' if more else ''}")
    say("")


def _print_fates(report: Report) -> None:
    say(f"{'Source':<24}" + "".join(f"{column:>10}" for column in ["rows", *Fate]))
    for table in Table:
        counts = [report.fates[table, fate] for fate in Fate]
        say(f"{table:<24}" + "".join(f"{count:>10,}" for count in [sum(counts), *counts]))
    say("")
