"""Running a state machine from this run's seed."""

import math
import os

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test


def search(make_machine, steps, share=1):
    """Runs `share` of TURNLOG_EXAMPLES machines, each for up to `steps`."""
    effort = settings(
        max_examples=math.ceil(int(os.environ.get("TURNLOG_EXAMPLES", 8)) * share),
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    seeded = seed(int(os.environ["TURNLOG_SEED"]))(make_machine)
    run_state_machine_as_test(seeded, settings=effort)
