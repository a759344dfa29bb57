"""Options that several commands share."""

import click

from turnlog._tools.files.conversation import FORMATS

FORMAT = click.Choice(FORMATS)
POSITIVE = click.IntRange(1, 2**31 - 1)

context_format = click.option(
    "--format", type=FORMAT, help="The model's format. Default: that of the last reply."
)
last_turns = click.option("--last-turns", type=POSITIVE, metavar="N", help="Only the last N turns.")
max_bytes = click.option(
    "--max-bytes", type=POSITIVE, metavar="N", help="Only the last turns that fit in N."
)
step = click.option("--step", type=POSITIVE, metavar="N", help="Move the cut N turns at a time.")
batch = click.option(
    "--batch",
    type=POSITIVE,
    default=10_000,
    metavar="N",
    help="Rows in one transaction. Default: 10,000.",
)
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
