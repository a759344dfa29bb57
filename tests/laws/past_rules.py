"""The state machine's rules for reading the past, and for summaries within a turn."""

from contextlib import suppress

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

import turnlog
from tests.support import talk

WINDOWS = [{}, {}, {"last_turns": 2}, {}, {"max_bytes": 700}, {}, {"max_tokens": 1500}]


class PastRules:
    """`past` has each context read since the last redaction, prune or change of the gate."""

    def gate(self):
        return self.connection.execute("SELECT * FROM turnlog.allowed_types").fetchall()

    @rule()
    def worker_summarises_its_turn(self):
        with suppress(turnlog.InvalidInput):  # there is no turn yet
            through_seq = self.reader.context(self.task).seq
            self.attempt(self.store.compact, self.words(), through_seq=through_seq)

    @rule(window=st.sampled_from([{}, {"last_turns": 2}, {"max_tokens": 1500}]))
    def a_reply_remembers_its_request(self, window):
        context = self.reader.context(self.task, self.format, **self.beside_turn_zero(window))
        if receipt := self.append(talk.assistant(self.words(), self.format), None, seen=context):
            assert self.reader.seen(self.task, receipt.seq) == context

    @invariant()
    def the_past_is_what_was_read_at_the_time(self):
        events = self.reader.events(self.task)
        redactions = sum(event.event_type == "redacted" for event in events)
        deltas = [event for event in events if event.event_type == "delta"]
        pruned = sum(not delta.data for delta in deltas), events and events[-1].seq - len(events)
        # A reply's type also gates what was streamed of it before.
        typed = sum(bool(event.meta and event.meta.get("message_type")) for event in events)
        conditions = self.task, redactions, pruned, typed, self.gate()
        if conditions != getattr(self, "conditions", None):
            self.conditions, self.past = conditions, []
        format = talk.FORMATS[len(events) % len(talk.FORMATS)]
        window = self.beside_turn_zero(WINDOWS[len(events) % len(WINDOWS)])
        self.past.append((format, window, self.reader.context(self.task, format, **window)))
        for format, window, context in (
            self.past[0],
            *self.past[len(self.past) // 2 :][:1],
            *self.past[-2:-1],
        ):
            assert self.reader.context(self.task, format, at_seq=context.seq, **window) == context

    @invariant()
    def explain_accounts_for_every_message(self):
        rows = self.reader.explain(self.task)
        messages = self.reader.messages(self.task)
        assert [row.position for row in rows] == [message.position for message in messages]
        assert {row.reason for row in rows if not row.sent} <= {"summarised", "queued"}
        summarised = [row.reason == "summarised" for row in rows]
        assert summarised == [message.summarised for message in messages]
