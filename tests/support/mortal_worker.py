"""A producer and worker to be killed. It prints each write that the server has acknowledged.

Usage: python -m tests.support.mortal_worker DSN NAME
"""

import itertools
import json
import os
import sys
import time
from contextlib import suppress

import psycopg

import turnlog
from tests.support.talk import assistant, said, user

TASKS = ["chat-1", "chat-2", "chat-3", "chat-4", "payment-1", "payment-2"]
LEASE_SECONDS = 1


def report(receipt, event_type, data):
    """One write to a file opened for appending, so a kill leaves whole lines."""
    line = [receipt.task_id, receipt.seq, receipt.turn_id, event_type, data]
    os.write(1, json.dumps(line).encode() + b"\n")


def answer(store, claim, report=report):
    """No write has a retry key: only the fence keeps a turn from being answered twice."""
    task, turn, attempt = claim.task_id, claim.turn_id, claim.attempt
    if task.startswith("payment"):
        report(store.dispatch(task, turn, attempt), "delivery_dispatched", {})
    if said(store.context(task, last_turns=1))[-1][0] == "user":
        for piece in ("re ", turn):
            report(store.delta(task, piece, attempt=attempt), "delta", {"text": piece})
        reply = assistant(f"re {turn}")
        report(store.append(task, reply, attempt=attempt), "message", reply)
    report(store.complete(task, turn, attempt), "turn_completed", {})


def work(store, name, report=report):
    while claim := store.claim(name, LEASE_SECONDS, max_attempts=1000):
        with suppress(turnlog.StaleAttempt, turnlog.TurnEnded):
            answer(store, claim, report)


def main(dsn, name):
    turns = ((TASKS[n % len(TASKS)], f"{name}.{n}") for n in itertools.count())
    task, turn = next(turns)
    while True:
        try:
            with psycopg.connect(dsn, autocommit=True) as connection:
                store = turnlog.Store(connection)
                while True:
                    # After a lost connection, this repeats a submit that may have committed.
                    report(store.submit(task, user(turn), turn), "message", user(turn))
                    task, turn = next(turns)
                    work(store, name)
        except (psycopg.OperationalError, turnlog.Unavailable):
            time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
