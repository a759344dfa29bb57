"""`turnlog adopt`."""

import json
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, TextIO

import click

from turnlog import migrate
from turnlog._tools.adopt import Report, Result, Source, adopt_tasks, survey_tasks
from turnlog._tools.adopt.frameworks.run import Adoption
from turnlog._tools.adopt.rows import Fate, Table
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import FOUND_PROBLEMS, Failure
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
    report = _collect("xagent", results, details)
    _print_drift(report)
    _print_fates(report)
    _conclude(report, dry_run)


def _framework_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag, is_flag, text in (
        ("--delete-missing", True, "Delete untouched copies of what the source no longer has."),
        ("--source-schema", False, "The store's schema. Default: the search path."),
        ("--source-dsn", False, "The store's database. Default: the same as --dsn."),
        ("--dry-run", True, "Report what would happen, and write nothing."),
    ):
        command = click.option(flag, is_flag=is_flag, help=text)(command)
    return command


@adopt.command()
@_framework_options
def langgraph(**options: Any) -> None:
    """Copy the threads of LangGraph's PostgresSaver.

    The source is only read. Run it again to resume, or to pick up what is new.
    """
    _adopt_store("langgraph", "checkpoints", **options)


@adopt.command("openai-agents")
@_framework_options
@click.option("--table", default="agent_messages", show_default=True, help="Its messages_table.")
def openai_agents(**options: Any) -> None:
    """Copy the sessions of the OpenAI Agents SDK's SQLAlchemySession.

    The source is only read. Run it again to resume, or to pick up what is new.
    """
    _adopt_store("openai_agents", **options)


@adopt.command("pydantic-ai")
@_framework_options
@click.option("--table", default="step_persistence", show_default=True, help="Its table.")
def pydantic_ai(**options: Any) -> None:
    """Copy the conversations of Pydantic AI's PostgresConversationStore.

    The source is only read. Run it again to resume, or to pick up what is new.
    """
    _adopt_store("pydantic_ai", **options)


# By module, the packages that it reads its framework's store with.
_NEEDS = {
    "langgraph": '"turnlog[langgraph]" langgraph-checkpoint-postgres',
    "openai_agents": '"turnlog[agents]"',
    "pydantic_ai": '"turnlog[pydantic-ai]" pydantic-ai-harness',
}


def _adopt_store(
    module: str,
    table: str,
    dry_run: bool,
    source_dsn: str | None,
    source_schema: str | None,
    delete_missing: bool,
) -> None:
    try:
        reader = import_module(f"turnlog._tools.adopt.frameworks.{module}").Reader
    except ImportError as error:
        raise Failure(f"{error}: pip install {_NEEDS[module]}") from None
    source = reader(
        database.connect(source_dsn), source_dsn or database.dsn(), source_schema, table
    )
    target = database.given_dsn() if dry_run else database.dsn()
    if dry_run and target is not None and migrate.current(target) is None:
        target = None
    adoption = Adoption(source, database.tenant(), dry_run, delete_missing)
    _conclude(_collect(source.name, adoption.results(target)), dry_run)


def _conclude(report: Report, dry_run: bool) -> None:
    states = ", ".join(f"{count:,} {state}" for state, count in sorted(report.states.items()))
    written = "Nothing was written" if dry_run else f"{counted(report.events, 'event')} added"
    say(f"{counted(report.states.total(), 'task')}{states and ': '}{states}. {written}.")
    if report.states["refused"]:
        raise SystemExit(FOUND_PROBLEMS)


def _collect(source: str, results: Iterable[Result], details: TextIO | None = None) -> Report:
    report = Report()
    with progress(f"Reading {source}") as advance:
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
