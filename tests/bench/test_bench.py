"""The benchmark still runs. Its figures are never asserted."""

import re
import statistics
import subprocess
import sys

import pytest

from tests.bench.text import Author
from tests.support.needs import CHECKOUT


@pytest.mark.sweep
@pytest.mark.not_on_citus("starts servers of its own")
def test_the_benchmark_gives_a_ratio_for_each_measure():
    sections = ["held-short", "append", "response", "step", "large", "translated", "streamed"]
    sections += ["rendered", "idle"]
    sections += ["scaling", "followers", "follower-bytes", "cancelled", "search", "tasks"]
    sections += ["claim", "fairness"]
    options = ["--peer=none", "--size=0.002", "--rounds=0.01"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.bench", *sections, *options],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ratios = done.stdout.partition("### Ratios")[2].splitlines()
    for row in (
        *("| agent turn at", "| append one message", "| append a whole anthropic response"),
        *("| one step", "| cold read of", "| 1 turns of anthropic as openai_chat"),
        *("| 1 turns with 15% failed", "| claim, when large"),
        *("| a delta's commit", "| bytes to a follower", "| feed with a cancelled stream"),
        "| statements a second",
        *("| claim beside", "| claim among", "| a quiet tenant's wait"),
        *("| search for a rare word, indexed", "| an owner's middle page"),
    ):
        assert re.search(r"\| \d+\.\d\dx", next(line for line in ratios if line.startswith(row)))


def test_generated_turns_are_repeatable_distinct_and_of_the_stated_size():
    turns = Author(1).turns(300)
    assert turns == Author(1).turns(300)
    assert len({turn.call_id for turn in turns}) == len(turns)
    for part, stated in (("question", 200), ("result", 2000), ("reply", 600)):
        mean = statistics.mean(len(getattr(turn, part).encode()) for turn in turns)
        assert 0.95 * stated < mean < 1.05 * stated
