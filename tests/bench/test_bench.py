"""The benchmark still runs. Its figures are never asserted."""

import statistics
import subprocess
import sys

import pytest

from tests.bench.text import Author
from tests.support.needs import CHECKOUT


@pytest.mark.not_on_citus("starts servers of its own")
def test_the_benchmark_judges_turnlog_against_the_bare_table():
    sections = ["held", "append", "scaling"]
    options = ["--peer=none", "--size=0.002", "--rounds=0.01"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.bench", *sections, *options],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    verdicts = done.stdout.partition("### Targets")[2].splitlines()
    for row in ("| append one message |", "| append a turn in one call |", "| claim, when large |"):
        [verdict] = [line for line in verdicts if line.startswith(row)]
        assert verdict.endswith(("| met |", "| **missed** |"))


def test_generated_turns_are_repeatable_distinct_and_of_the_stated_size():
    turns = Author(1).turns(300)
    assert turns == Author(1).turns(300)
    assert len({turn.call_id for turn in turns}) == len(turns)
    for part, stated in (("question", 200), ("result", 2000), ("reply", 600)):
        mean = statistics.mean(len(getattr(turn, part).encode()) for turn in turns)
        assert 0.95 * stated < mean < 1.05 * stated
