"""Timing rivals in alternation, so that the machine's moods fall on all of them alike."""

import gc
import inspect
import random
import statistics
import time


class WrongResult(Exception):
    """What was timed did not do the work."""


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResult(f"{what}: expected {wanted!r}, found {found!r}")


async def timed(function, *arguments, **keywords):
    """The milliseconds that a call takes, awaited if need be, and its result."""
    started = time.perf_counter()
    result = function(*arguments, **keywords)
    if inspect.iscoroutine(result):
        result = await result
    return (time.perf_counter() - started) * 1000, result


async def medians(rivals, rounds, sample, summary=statistics.median):
    """Each rival's median of `await sample(rival, round)`. Every round has a new order."""
    shuffle = random.Random(0).shuffle
    samples = {rival: [] for rival in rivals}
    order = list(samples)
    # Collection stays on, but nobody pays for scanning the others' libraries and fixtures.
    gc.collect()
    gc.freeze()
    try:
        for round_number in range(rounds):
            shuffle(order)
            for rival in order:
                samples[rival].append(await sample(rival, round_number))
    finally:
        gc.unfreeze()
    return {rival: summary(taken) for rival, taken in samples.items()}
