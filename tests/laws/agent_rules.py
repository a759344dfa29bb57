"""The state machine's rules for calls, approvals and steering."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import turnlog
from tests.support import talk
from tests.support.checks import held

picks = st.integers(0, 30)


class AgentRules(RuleBasedStateMachine):
    """Mixed into `Conversation`, whose task, claim and helpers it uses."""

    def twice(self, method, *args, **options):
        """Like `attempt`, and whatever is accepted is at once retried, which changes nothing."""
        first = self.attempt(method, *args, **options)
        if first is not None:
            before = self.reader.events(self.task)
            assert method(self.task, *args, **options) == first
            assert self.reader.events(self.task) == before
        return first

    def provider_id(self, call):
        """Of a call that `open_calls` does not list."""
        query = """
            SELECT id FROM turnlog.calls
            WHERE task_id = %s AND turnlog._call_handle(key, seq, part_no) = %s"""
        return self.owner.execute(query, [self.task, call.call]).fetchone()[0]

    def own_calls(self):
        return self.reader.open_calls(self.task, self.claim.turn_id)

    @rule(if_busy=st.sampled_from(["reject", "interrupt", "steer", "steer"]))
    def user_submits_to_a_task_that_may_be_busy(self, if_busy):
        due = [
            entry
            for entry in self.reader.queue(self.task)
            if entry.lease_until
            or (entry.delivery_status == "pending" and entry.waits_for != "earlier_turn")
        ]
        message = talk.user(self.words())
        receipt = self.twice(self.store.submit, message, event_id=self.key(), if_busy=if_busy)
        assert (receipt is None) == (if_busy == "reject" and due != [])
        if if_busy == "interrupt":
            assert not any(entry.lease_until for entry in self.reader.queue(self.task))

    @precondition(lambda self: self.claim)
    @rule()
    def worker_advances(self):
        before = talk.shown(self.reader, self.task)
        if claim := self.twice(self.store.advance, *held(self.claim)[1:]):
            self.claim = claim
            leased = [e.turn_id for e in self.reader.queue(self.task) if e.lease_until]
            assert leased == [claim.turn_id]
        assert talk.shown(self.reader, self.task) == before

    @rule(count=st.integers(1, 2), asks=st.booleans())
    def worker_reaches_tools(self, count, asks):
        """Several moves at once, since chance alone seldom gets this far."""
        if not self.reader.queue(self.task):
            self.store.submit(self.task, talk.user(self.words()))
        self.worker_claims(3)
        ids = [self.key() for _ in range(count)]
        if self.claim and self.append(talk.calls(self.format, *ids), None) and asks:
            made = [call.call for call in self.own_calls()[-count:]]
            assert self.twice(self.store.request_approval, *held(self.claim)[1:], made)

    @rule(approved=st.sampled_from([True, True, False]), depth=st.sampled_from([5, 4, 3, 2]))
    def an_approval_runs_its_course(self, approved, depth):
        moves = [
            lambda: self.worker_reaches_tools(1, asks=True),
            lambda: self.user_decides(0, approved, resumes=True),
            lambda: self.worker_dispatches_a_call(0),
            lambda: self.a_call_is_answered(0, is_error=False),
            self.user_steers,
        ]
        for move in moves[:depth]:
            move()
            if not self.claim:
                return
            self.every_context_is_valid_and_a_held_one_equals_a_cold_one()
            self.the_model_is_told_of_exactly_the_calls_that_have_not_run()

    @precondition(lambda self: self.claim)
    @rule()
    def user_steers(self):
        self.user_submits_to_a_task_that_may_be_busy("steer")
        self.worker_advances()

    @rule(index=picks, approved=st.booleans(), resumes=st.booleans())
    def user_decides(self, index, approved, resumes):
        call = self.pick(self.reader.open_calls(self.task), index)
        if call is None:
            return
        try:
            receipt = self.twice(self.store.decide, call.call, approved)
        except turnlog.KeyConflict:
            assert call.approval == "approved"
        else:
            assert call.approval or receipt is None
        if resumes:
            self.worker_claims(3)

    @precondition(lambda self: self.claim)
    @rule(index=picks)
    def worker_dispatches_a_call(self, index):
        call = self.pick(self.own_calls(), index)
        if call and not call.dispatched:
            receipt = self.twice(self.store.dispatch, *held(self.claim)[1:], call.call)
            assert call.approval != "asked" or receipt is None

    @rule(index=picks, is_error=st.booleans())
    def a_call_is_answered(self, index, is_error):
        if call := self.pick(self.reader.open_calls(self.task), index):
            assert self.twice(self.store.answer, call.call, self.words(), is_error)
            assert call.call not in [c.call for c in self.reader.open_calls(self.task)]

    @invariant()
    def the_model_is_told_of_exactly_the_calls_that_have_not_run(self):
        calls = self.reader.open_calls(self.task)
        states = self.reader.tool_calls(self.task)
        listed = [c for c in states if c.state in ("open", "stopped", "unknown")]
        assert sorted(c.call for c in calls) == sorted(c.call for c in listed)
        barred = [c for c in states if c.result_seq is None and c not in listed]
        assert all(c.state in ("withdrawn", "error") and not c.dispatched for c in barred)
        unrun = {c.provider_id for c in calls if c.approval and not c.dispatched}
        unrun |= {self.provider_id(c) for c in barred}
        running = {c.provider_id for c in calls if c.handed_off}
        told = [e for e in talk.story(self.reader.context(self.task, "openai_chat")) if len(e) == 3]
        self.once_answered |= {self.provider_id(c) for c in states if c.approval and c.result_seq}
        for _, id, text in told:
            # A call whose result is hidden has an unknown outcome, until it is moved again.
            if not (id in self.once_answered and text == talk.UNKNOWN_OUTCOME):
                assert text.startswith("This tool call has not run") == (id in unrun)
            assert not text.startswith("This tool call is still running") or running

    @invariant()
    def no_turn_waits_for_approval_behind_a_claimed_one(self):
        queue = self.reader.queue(self.task)
        requests = [
            e for e in self.reader.events(self.task) if e.event_type == "approval_requested"
        ]
        asking = {event.attempt for event in requests}
        for place, entry in enumerate(queue):
            if entry.delivery_status == "waiting" and entry.attempt in asking:
                assert not any(later.lease_until for later in queue[place:])
