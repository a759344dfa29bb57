"""Writing for a person: stored text is shown, and never obeyed."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Control characters but for tab and LF, line separators, direction overrides and lone surrogates.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out each character that a terminal would act on."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """`inert`, with no line break."""
    return re.sub(r"\n\s*", " ", inert(text).strip())


def say(text: str) -> None:
    """Write a line of the result, to standard output."""
    print(one_line(text), flush=True)


def note(text: str) -> None:
    """Write a line that is not the result, to standard error."""
    print(one_line(text), file=sys.stderr)


def write_json(text: str) -> None:
    """Write a line of JSON byte for byte. A terminal gets the same value, safely escaped."""
    if sys.stdout.isatty():
        text = _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\r", " "))
    sys.stdout.buffer.write(f"{text}\n".encode())


def counted(number: int, noun: str) -> str:
    """For example "1 task" or "1,200 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(action: str, total: int | None = None) -> Iterator[Callable[[int, str], None]]:
    """Show a bar on a terminal. Yields a function of how much is done, and that in words."""
    if not sys.stderr.isatty():
        yield lambda done, words: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    with Progress(
        TextColumn(action),
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        job = bar.add_task("", total=total)
        yield lambda done, words: bar.update(job, completed=done, description=words)
