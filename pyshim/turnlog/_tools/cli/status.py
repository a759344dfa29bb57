"""`turnlog status`."""

import click
import msgspec

from turnlog import Status
from turnlog._tools.cli import database
from turnlog._tools.cli.terminal import note, say, write_json


def _lines(found: Status) -> dict[str, str]:
    from rich.filesize import decimal

    oldest, since = found.oldest_pending_at, found.longest_running_since
    running = since and f"{found.longest_running_task}, since {since.isoformat(' ', 'seconds')}"
    return {
        "revision": found.revision,
        "pending": f"{found.pending:,}",
        "oldest pending": oldest.isoformat(" ", "seconds") if oldest else "none",
        "leased": f"{found.leased:,}",
        "expired leases": f"{found.expired_leases:,}",
        "longest running": running or "none",
        "postponed": f"{found.postponed:,}",
        "scheduled": f"{found.scheduled:,}",
        "waiting": f"{found.waiting:,}",
        "outcome unknown": f"{found.outcome_unknown:,}",
        "log": decimal(found.log_bytes),
        "projections": decimal(found.projection_bytes),
    }


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for a monitor.")
def status(as_json: bool) -> None:
    """Print backlog, leases and sizes."""
    found = database.open_store().status()
    if database.tenant() is not None:
        note("These figures are for the whole database, not for one tenant.")
    if as_json:
        write_json(msgspec.json.encode(found).decode())
        return
    for name, value in _lines(found).items():
        say(f"{name:<17}{value}")
