"""`turnlog demo`: a scripted model, and the real triggers."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import click

from turnlog import (
    Claim,
    KeyConflict,
    OpenCall,
    Receipt,
    StaleAttempt,
    Store,
    TurnEnded,
    TurnlogError,
)
from turnlog._tools.cli import database
from turnlog._tools.cli.failures import Failure
from turnlog._tools.cli.terminal import say
from turnlog._tools.cli.verify import verify_tasks
from turnlog._tools.cli.views import print_views
from turnlog._tools.comparison import View, compare

_SHORT_LEASE = 0.5


@contextmanager
def _refused(kind: type[TurnlogError], who: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        say(f"- {who} gets {kind.__name__}: {error}")
    else:
        raise Failure(f"the database should have refused {who.lower()}")


@dataclass(frozen=True)
class _Play:
    store: Store
    task: str

    def ask(self, turn_id: str, text: str, if_busy: Literal["steer"] | None = None) -> Receipt:
        message = {"role": "user", "content": text}
        return self.store.submit(self.task, message, turn_id, if_busy=if_busy)

    def claim(self, worker: str) -> Claim:
        # Naming the task keeps the demo away from any real work in the queue.
        claim = self.store.claim(worker, task_id=self.task)
        if claim is None:
            raise Failure(f"another worker took the turn of task {self.task}")
        return claim

    def write(self, claim: Claim, **message: object) -> None:
        self.store.append(self.task, message, turn_id=claim.turn_id, attempt=claim.attempt)

    def call(self, claim: Claim, name: str, arguments: str) -> OpenCall:
        function = {"name": name, "arguments": arguments}
        call = {"id": f"call_{name}", "type": "function", "function": function}
        self.write(claim, role="assistant", tool_calls=[call])
        return self.store.open_calls(self.task, claim.turn_id)[0]

    def stream(self, claim: Claim, text: str) -> None:
        self.store.delta(self.task, text, turn_id=claim.turn_id, attempt=claim.attempt)

    def answer(self, claim: Claim, text: str) -> None:
        self.write(claim, role="assistant", content=text)
        self.store.complete(self.task, claim.turn_id, claim.attempt)


def _retry(play: _Play) -> None:
    say("1. A retry: the browser sends its question twice.")
    first, again = (play.ask("weather", "What is the weather in Lisbon?") for _ in range(2))
    say(f"- The receipts say seq {first.seq} and seq {again.seq}.")


def _tool_call(play: _Play) -> None:
    say("2. A tool call: the model gets the exchange, and the user only the answer.")
    claim = play.claim("worker-a")
    call = play.call(claim, "forecast", '{"city":"Lisbon"}')
    play.store.answer(play.task, call.call, {"celsius": 21, "sky": "clear"})
    play.answer(claim, "It is 21 degrees and clear.")


def _failure(play: _Play) -> None:
    say("3. A failure: the user gets a fixed notice, and the model the step and reason.")
    play.ask("booking", "Book me a table for tonight.")
    claim = play.claim("worker-a")
    play.store.fail(play.task, claim.turn_id, claim.attempt, step="book_table", reason="timeout")


def _cancel(play: _Play) -> None:
    say("4. A cancel: the user stops a reply, and what was streamed stays.")
    play.ask("history", "Tell me the city's history.")
    claim = play.claim("worker-a")
    play.stream(claim, "It all began with")
    play.store.cancel(play.task, claim.turn_id)
    with _refused(TurnEnded, "The worker"):
        play.stream(claim, " a harbour")


def _dead_worker(play: _Play) -> None:
    say("5. A worker dies in mid-reply: its lease lapses, and another takes the turn.")
    play.ask("packing", "Do I need a coat?")
    dead = play.claim("worker-a")
    play.stream(dead, "Let me th")
    play.store.renew(play.task, dead.turn_id, dead.attempt, _SHORT_LEASE)
    time.sleep(_SHORT_LEASE + 0.05)
    successor = play.claim("worker-b")
    with _refused(StaleAttempt, "The first worker's late write"):
        play.stream(dead, "ink")
    play.answer(successor, "No, a light jacket will do.")


def _approval(play: _Play) -> None:
    say("6. An approval: a call waits for the user, and holds no worker meanwhile.")
    play.ask("hotel", "Cancel my hotel.")
    claim = play.claim("worker-a")
    call = play.call(claim, "cancel_hotel", '{"booking":7}')
    play.store.request_approval(play.task, claim.turn_id, claim.attempt, [call.call])
    (parked,) = play.store.queue(play.task)
    say(f"- The turn is {parked.delivery_status} until the user approves {call.name}.")
    play.store.decide(play.task, call.call, approved=True)
    claim = play.claim("worker-b")
    with _refused(KeyConflict, "A second, different decision"):
        play.store.decide(play.task, call.call, approved=False)
    play.store.dispatch(play.task, claim.turn_id, claim.attempt, call.call)
    play.store.answer(play.task, call.call, "Booking 7 is cancelled.")
    play.answer(claim, "Your hotel is cancelled.")


def _steering(play: _Play) -> None:
    say("7. Steering: the user writes while a tool runs, and the model gets it at its next step.")
    play.ask("train", "Find me a train to Porto.")
    claim = play.claim("worker-a")
    call = play.call(claim, "timetable", '{"to":"Porto"}')
    play.ask("afternoon", "Not before noon, please.", if_busy="steer")
    play.store.answer(play.task, call.call, ["09:00", "14:00"])
    steered = play.store.advance(play.task, claim.turn_id, claim.attempt)
    say(f"- The worker goes from turn {claim.turn_id} straight on to turn {steered.turn_id}.")
    play.answer(steered, "There is one at 14:00.")


@click.command()
def demo() -> None:
    """Play a short conversation, show both views, and verify.

    Each run adds one new task, and touches no other.
    """
    play = _Play(database.open_store(), f"demo-{secrets.token_hex(4)}")
    play.store.verify(play.task)  # Fails before anything is written if the role is too weak.
    play.store.append(play.task, {"role": "system", "content": "You are a travel assistant."})
    for scene in (_retry, _tool_call, _failure, _cancel, _dead_worker, _approval, _steering):
        scene(play)
    print_views(compare(play.store, play.task, View()))
    verify_tasks(play.store, [play.task])
    say(f"Next: turnlog context {play.task} --format anthropic")
