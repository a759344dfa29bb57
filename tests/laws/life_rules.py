"""The state machine's rules for a turn's life: it proceeds, waits, wakes and is tried again."""

import time
from datetime import UTC, datetime

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import turnlog
from tests.agent.test_finish import LIMIT
from tests.support import talk
from tests.support.checks import INSTANT, held
from tests.support.finishes import stopped

picks = st.integers(0, 30)
PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
HOUR = 3600


class LifeRules(RuleBasedStateMachine):
    """Mixed into `Conversation`, whose task, claim and helpers it uses."""

    def entry(self, turn_id):
        return next((e for e in self.reader.queue(self.task) if e.turn_id == turn_id), None)

    def holds(self):
        """Whether the claim is in force."""
        entry = self.claim and self.entry(self.claim.turn_id)
        return bool(entry and entry.lease_until and entry.attempt == self.claim.attempt)

    def has_a_turn(self):
        if not self.holds():
            if not any(entry.pending_since for entry in self.reader.queue(self.task)):
                self.store.submit(self.task, talk.user(self.words()))
            self.worker_claims(3)
        return self.holds()

    def fresh_call(self):
        """The handle of a call that the claimed turn has just made, if a turn can be claimed."""
        if self.has_a_turn() and self.append(talk.calls(self.format, self.key()), None):
            return self.own_calls()[-1].call
        return None

    def state(self, call):
        return next(c.state for c in self.reader.tool_calls(self.task) if c.call == call)

    def pause(self):
        """Within a rule of several moves, the checks that are cheap."""
        self.projections_equal_a_replay()
        self.the_feed_gives_exactly_the_rows()
        self.every_unfinished_turn_is_claimable_or_listed_with_its_cause()

    @precondition(lambda self: self.claim)
    @rule(done=st.booleans(), max_steps=st.sampled_from([None, None, 1]))
    def worker_proceeds(self, done, max_steps):
        had, key = self.holds(), (self.format,)
        options = {"held": self.held.get(key), "max_steps": max_steps, "done": done}
        if self.claim.task_id != self.task:
            return
        todo = self.store.proceed(*held(self.claim), self.format, **options)
        self.claim = todo.claim or self.claim
        assert (todo.action != "stop") == self.holds()
        assert todo.action == "stop" or not done
        assert not had or todo.reason != "lost"
        if todo.action == "run":
            ready = [c for c in self.own_calls() if not c.dispatched and c.approval != "asked"]
            assert todo.calls == ready != []
        elif todo.action != "stop":
            cold = self.reader.context(self.task, self.format)
            assert (todo.context, todo.action == "reply") == (cold, cold.awaits_reply)
            assert self.own_calls() == []

    @rule(delay=st.sampled_from([0, HOUR]), tries=st.sampled_from([None, 1, 2]))
    def worker_postpones(self, delay, tries):
        if not self.has_a_turn():
            return
        turn, reason = self.claim.turn_id, tries and "busy"
        assert self.twice(
            self.store.postpone, *held(self.claim)[1:], delay, reason=reason, max_tries=tries
        )
        assert not self.holds()
        if delay and (entry := self.entry(turn)):
            assert (entry.waits_for, entry.pending_since) == ("time", None)
            assert self.store.claim("worker", task_id=self.task) is None
            self.pause()
            if tries:
                assert self.twice(self.store.requeue, turn)

    @rule(how=st.sampled_from([None, "fail", "cancel"]), streams=st.booleans())
    def user_retries(self, how, streams):
        if how and self.has_a_turn():
            if streams:
                self.worker_streams("", None, None)
            getattr(self.store, how)(*held(self.claim))
            self.pause()
        results = [(c.call, c.result_seq) for c in self.reader.tool_calls(self.task)]
        if receipt := self.twice(self.store.retry):
            assert receipt.turn_id == self.line()[-1]
            rows = [m for m in self.reader.messages(self.task) if m.turn_id == receipt.turn_id]
            assert all(m.status != "notice" and m.turn_ending is None for m in rows)
        assert [(c.call, c.result_seq) for c in self.reader.tool_calls(self.task)] == results

    @rule(at=st.sampled_from([None, None, PAST, FUTURE]), queued=st.booleans())
    def service_wakes(self, at, queued):
        name, line = self.key(), self.line()
        before = [text for _, text in talk.shown(self.reader, self.task)]
        note = f"instruction {self.words()}"
        if not self.twice(self.store.wake, note, at, name, queued=queued):
            return
        assert [text for _, text in talk.shown(self.reader, self.task)] == before
        assert self.line() == (line if at else [*line, name])
        status = "scheduled" if at else "pending" if queued else None
        assert getattr(self.entry(name), "delivery_status", None) == status
        if not at and not queued:
            assert self.append(talk.assistant(self.words()), None, turn_id=name, attempt=None)

    @rule(index=picks)
    def service_withdraws_a_scheduled_turn(self, index):
        scheduled = [e for e in self.reader.queue(self.task) if e.delivery_status == "scheduled"]
        if entry := self.pick(scheduled, index):
            assert self.twice(self.store.cancel, entry.turn_id)
            self.worker_claims(3)
            assert self.entry(entry.turn_id) is None
            assert entry.turn_id not in self.line()

    @rule(then=st.sampled_from([None, "result", "timeout"]), user_writes=st.booleans())
    def worker_hands_off(self, then, user_writes):
        if not (call := self.fresh_call()):
            return
        timeout = INSTANT if then == "timeout" else HOUR
        assert self.twice(self.store.hand_off, call, self.claim.attempt, timeout)
        self.waits_for_a_result(user_writes)
        if then == "result":
            self.a_late_result_is_taken_up(lambda: self.store.answer(self.task, call, self.words()))
            assert self.state(call) == "answered"
        elif then == "timeout":
            time.sleep(2 * INSTANT)
            for _ in range(3):  # each fires only a few timers
                self.worker_claims(3)
            assert self.state(call) == "error"

    def waits_for_a_result(self, user_writes):
        self.worker_proceeds(False, None)
        self.pause()
        if user_writes:
            self.user_submits(None, "")
            self.worker_claims(3)
            self.pause()

    def a_late_result_is_taken_up(self, deliver):
        """If nothing else is outstanding, some turn is then due to tell the user of it."""
        is_last = len(self.reader.open_calls(self.task)) == 1
        deliver()
        self.worker_claims(3)
        if is_last:
            assert any(e.lease_until or e.pending_since for e in self.reader.queue(self.task))

    @rule(
        how=st.sampled_from([None, "complete", "fail", "cancel", "delete"]),
        user_writes=st.booleans(),
    )
    def worker_spawns_and_waits(self, how, user_writes):
        if not (call := self.fresh_call()):
            return
        child, question = f"child {self.key()}", talk.user(self.words())
        assert self.twice(self.store.spawn, call, child, question, wait=True)
        self.waits_for_a_result(user_writes)
        claim = how and self.store.claim("worker", 600, task_id=child)
        if not claim:
            return
        self.store.append(child, talk.assistant(self.words()), attempt=claim.attempt)
        self.a_late_result_is_taken_up(
            lambda: getattr(self.store, how)(*held(claim)[: 1 if how == "delete" else 3])
        )
        assert self.state(call) == ("answered" if how == "complete" else "error")
        assert self.reader.verify(child) == []

    @rule(answered=st.booleans(), edits=st.booleans())
    def user_regenerates_over_a_guarded_call(self, answered, edits):
        if not (call := self.fresh_call()):
            return
        output = self.words()
        self.store.dispatch(*held(self.claim), call)
        if answered:
            self.store.answer(self.task, call, output)
        message = talk.user(self.words()) if edits else None
        self.remember_line()
        if self.twice(self.store.regenerate, self.claim.turn_id, message):
            told = str(self.reader.context(self.task, self.format))
            assert (output if answered else "its outcome is unknown") in told
            assert output not in str(self.reader.messages(self.task))

    @rule(speaks=st.booleans(), calls=st.booleans())
    def a_reply_is_cut_off(self, speaks, calls):
        if not self.has_a_turn():
            return
        text, id = self.words() if speaks else None, self.key() if calls else None
        before = self.reader.open_calls(self.task)
        receipt = self.append(stopped(self.format, LIMIT[self.format], text, id), None)
        assert all(call in before for call in self.reader.open_calls(self.task))
        assert self.holds() or not (speaks or calls)
        if speaks and not calls:
            [row] = [m for m in self.reader.messages(self.task) if m.content == text]
            assert (row.turn_id, row.finish) == (receipt.turn_id, "length")

    @invariant()
    def every_unfinished_turn_is_claimable_or_listed_with_its_cause(self):
        queue = self.reader.queue(self.task)
        unfinished = {
            m.turn_id
            for m in self.reader.messages(self.task)
            if m.delivery_status and not m.turn_ending
        }
        assert unfinished <= {entry.turn_id for entry in queue}
        for place, entry in enumerate(queue):
            assert entry.lease_until or entry.pending_since or entry.waits_for
            if entry.waits_for == "earlier_turn":
                assert any(
                    e.lease_until or e.waits_for in ("approval", "time") for e in queue[:place]
                )
            elif entry.waits_for == "time":
                assert entry.due_at
        if any(entry.pending_since and not entry.waits_for for entry in queue):
            with self.connection.transaction(force_rollback=True):
                assert turnlog.Store(self.connection).claim("worker", task_id=self.task)
