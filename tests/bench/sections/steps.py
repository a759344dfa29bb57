"""What a worker's calls cost in one long turn, and with the SDK's whole response."""

import json
import math
import re
import statistics
from pathlib import Path

import psycopg

import turnlog
from tests.bench.report import print_table
from tests.bench.timing import expect, medians, timed
from tests.support import talk
from tests.support.talk import FORMATS, items, story

FORMAT = "openai_chat"
WIDE, SHORT_STEPS, LARGE_BYTES, STEPS_A_BATCH = 12, 20, 50_000, 100
WARM_UP_ROUNDS = 8
BUDGET = 16_000


def _step(turn, output=None):
    call = talk.calls(FORMAT, turn.call_id, name=turn.tool, arguments=json.dumps(turn.arguments))
    return [*call, talk.result(FORMAT, turn.call_id, output or turn.result)]


def _irregular():
    """A wide parallel call, then one that is never answered."""
    ids = [f"wide_{n}" for n in range(WIDE)]
    answers = [talk.result(FORMAT, id, "Done.") for id in ids]
    return [*talk.calls(FORMAT, *ids), *answers, *talk.calls(FORMAT, "open")]


def _write_turn(store, task, steps, irregular):
    store.append(task, [talk.user("Fix the build."), *(_irregular() if irregular else [])], FORMAT)
    for start in range(0, len(steps), STEPS_A_BATCH):
        batch = steps[start : start + STEPS_A_BATCH]
        store.append(task, [message for step in batch for message in step], FORMAT)


async def _time_steps(lab, lengths, rounds, summary=statistics.median, **window):
    """For each length of turn, the milliseconds of two appends and a held read."""
    news = [_step(turn) for turn in lab.author.turns(WARM_UP_ROUNDS + rounds)]
    # A turn grows by at most a fifth while it is timed, so a short one needs several tasks.
    uses = {length: length // 5 for length in lengths}
    with lab.database() as database, turnlog.Store(database.service) as store:
        held = {}
        for length in lengths:
            steps = [_step(turn) for turn in lab.author.turns(length)]
            for number in range(math.ceil(len(news) / uses[length])):
                _write_turn(store, f"{length} {number}", steps, irregular=True)
                held[f"{length} {number}"] = store.context(f"{length} {number}", FORMAT, **window)
        database.settle()

        def step(task, messages):
            for message in messages:
                store.append(task, message, FORMAT)
            return store.context(task, FORMAT, held=held[task], **window)

        async def sample(length, number):
            task = f"{length} {number // uses[length]}"
            elapsed, held[task] = await timed(step, task, news[number])
            expect("the step", items(held[task])[-2:], news[number])
            return elapsed

        await medians(lengths, WARM_UP_ROUNDS, sample)
        figures = await medians(
            lengths, rounds, lambda length, n: sample(length, n + WARM_UP_ROUNDS), summary
        )
        for task, context in held.items():
            expect("a held context is a cold one", context == store.context(task, **window), True)
    return figures


def _report_steps(lab, title, figures, note):
    rows = [[f"{length:,} steps", figure] for length, figure in figures.items()]
    print_table(title.capitalize(), ["in a turn of", "ms"], rows, note)
    short, long = min(figures), max(figures)
    lab.report.compare(
        f"{title} in a turn of {long:,}", figures[long], f"of {short}", figures[short]
    )


async def long_turn(lab):
    lengths = [SHORT_STEPS, lab.size(2000, 2 * SHORT_STEPS)]
    note = f"Two appends and a held read. The turn has a {WIDE}-way parallel call and an open one."
    _report_steps(lab, "one step", await _time_steps(lab, lengths, lab.rounds(40)), note)


async def under_a_budget(lab):
    lengths = [lab.size(200, SHORT_STEPS), lab.size(2000, 2 * SHORT_STEPS)]
    figures = await _time_steps(lab, lengths, lab.rounds(120), statistics.mean, max_tokens=BUDGET)
    note = f"The mean, so that it includes the steps that move the cut. The budget is {BUDGET:,}."
    _report_steps(lab, "one step under max_tokens", figures, note)


def _peak_private_megabytes(connection):
    """The backend's peak memory, less the shared buffers and libraries that it has touched."""
    status = Path(f"/proc/{connection.info.backend_pid}/status").read_text()
    sizes = {name: int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", status)}
    return (sizes["VmHWM"] - sizes["RssShmem"] - sizes["RssFile"]) / 1024


async def large_results(lab):
    count = lab.size(2000)
    outputs = [lab.author.prose(LARGE_BYTES) for _ in range(min(count, 20))]
    turns = lab.author.turns(count, shrink=10)
    steps = [_step(turn, outputs[n % len(outputs)]) for n, turn in enumerate(turns)]
    extra_results = {"regular": 0, "one wide call and one open": WIDE + 1}
    peaks = dict.fromkeys(extra_results, 0)
    with lab.database() as database:
        with turnlog.Store(database.service) as store:
            for task, extra in extra_results.items():
                _write_turn(store, task, steps, irregular=extra > 0)
        database.settle()

        async def sample(task, _):
            with psycopg.connect(database.service, autocommit=True) as connection:
                elapsed, context = await timed(turnlog.Store(connection).context, task, FORMAT)
                peaks[task] = max(peaks[task], _peak_private_megabytes(connection))
            results = sum(entry[0] == "result" for entry in story(context))
            expect("results", results, count + extra_results[task])
            return elapsed

        times = await medians(extra_results, lab.rounds(3), sample)
    title = f"cold read of {count:,} results of {LARGE_BYTES // 1000} KB"
    rows = [[task, times[task], peaks[task]] for task in extra_results]
    note = "Each on a new connection. Memory is that backend's peak, without shared buffers."
    print_table(f"A {title}", ["", "ms", "server MB"], rows, note)
    regular, irregular = extra_results
    for figures, unit in ((times, "ms"), (peaks, "MB")):
        what = f"{title}, {irregular}"
        lab.report.compare(what, figures[irregular], regular, figures[regular], unit)


async def _plain_reply(store, task, turn, format):
    store.append(task, talk.user(turn.question), format)
    return await timed(store.append, task, talk.assistant(turn.reply), format)


async def _claimed_response(store, task, turn, format):
    store.submit(task, talk.user(turn.question), format=format)
    claim = store.claim("worker", task_id=task)
    reply = talk.response(format, turn.reply, id=turn.call_id, fresh=200, cached=9000, output=150)
    outcome = await timed(store.append, task, reply, format, attempt=claim.attempt)
    store.complete(task, claim.turn_id, claim.attempt)
    return outcome


async def whole_response(lab):
    ways = {"plain message": _plain_reply, "whole response in a claimed turn": _claimed_response}
    cases = [(way, format) for way in ways for format in FORMATS]
    turns = lab.author.turns(WARM_UP_ROUNDS + lab.rounds(100))
    with lab.database() as database, turnlog.Store(database.service) as store:

        async def sample(case, number):
            way, format = case
            task = f"{way} {format} {number // 10}"
            elapsed, _ = await ways[way](store, task, turns[number], format)
            expect("the reply", store.messages(task, last=1)[0].content, turns[number].reply)
            return elapsed

        await medians(cases, WARM_UP_ROUNDS, sample)
        rounds = len(turns) - WARM_UP_ROUNDS
        figures = await medians(cases, rounds, lambda case, n: sample(case, n + WARM_UP_ROUNDS))
    rows = [[format, *(figures[way, format] for way in ways)] for format in FORMATS]
    note = "The response has usage, and is appended with `attempt`."
    print_table("Appending a reply", ["ms", *ways], rows, note)
    for format, plain, whole in rows:
        lab.report.compare(f"append a whole {format} response", whole, "plain message", plain)
