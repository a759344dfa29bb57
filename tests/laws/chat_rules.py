"""The state machine's rules for versions, delete, annotations and search."""

import re

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import turnlog
from tests.support import talk

picks = st.integers(0, 30)
TEXT = r"said~\d+w"


class ChatRules(RuleBasedStateMachine):
    """Mixed into `Conversation`, whose task, claim and helpers it uses."""

    def start_chat(self):
        self.line_of = {}
        """By turn, the turns that were shown when it last was."""

    def line(self):
        """The turns that are shown, even those with nothing left to show."""
        parts = self.reader.feed(self.task).parts
        return [part.data.turn_id for part in parts if part.kind == "turn"]

    def remember_line(self):
        line = self.line()
        self.line_of |= dict.fromkeys(line, line)
        return line

    @rule(index=picks, edits=st.booleans(), keyed=st.booleans(), answers=st.booleans())
    def user_regenerates(self, index, edits, keyed, answers):
        line = self.line()
        turn = self.pick(line, index % 3)
        message = talk.user(self.words()) if edits else None
        key = self.key() if keyed else None
        if turn and (made := self.twice(self.store.regenerate, turn, message, event_id=key)):
            assert self.remember_line() == [*line[: line.index(turn)], made.turn_id]
            versions = self.reader.versions(self.task, turn)
            assert [v.turn_id for v in versions if v.current] == [versions[-1].turn_id]
            assert turn in [version.turn_id for version in versions]
            if answers:
                self.assistant_replies(None, "", True, [], thinks=True, type=None)

    @precondition(lambda self: len(self.line_of) > len(self.line()))
    @rule(index=picks)
    def user_switches(self, index):
        line = self.line()
        turn = self.pick([turn for turn in self.line_of if turn not in line], index)
        assert self.twice(self.store.switch, turn, event_id=self.key())
        assert self.line() == self.line_of[turn]

    @rule(index=picks)
    def user_annotates(self, index):
        if message := self.pick(self.reader.messages(self.task), index):
            note, context = {"note": self.words()}, self.reader.context(self.task)
            assert self.twice(self.store.annotate, message.seq, note, event_id=self.key())
            [now] = self.reader.messages(self.task, after=message.position - 1, first=1)
            assert now.annotations == (None if now.gated else [*(message.annotations or []), note])
            assert self.reader.context(self.task) == context

    @rule(index=picks)
    def user_searches(self, index):
        texts = re.findall(TEXT, str([event.data for event in self.reader.events(self.task)]))
        if text := self.pick(texts, index):
            begins_a_word = re.compile(r"(?<![^\W_])" + text)
            messages = self.reader.messages(self.task)
            hits = [hit for hit in self.reader.search(text) if hit.task_id == self.task]
            assert sorted(hit.position for hit in hits) == [
                m.position for m in messages if begins_a_word.search(m.content) and not m.gated
            ]

    @precondition(lambda self: len(self.sent) > 3)
    @rule()
    def user_deletes(self):
        sent, held, claim = self.sent, self.held, self.claim
        assert self.store.delete(self.task)
        self.assert_in_no_row(["said~"])
        if self.cursor:  # else the follower has nothing to be told of
            with pytest.raises(turnlog.TaskErased):
                self.reader.changes(self.task, self.cursor)
        self.start(self.task)
        self.held, self.screens, self.conditions = held, (), None
        self.append(talk.user(self.words()), None)
        before = self.reader.events(self.task)
        for method, args, options, _ in sent:
            with pytest.raises((turnlog.KeyConflict, turnlog.TurnEnded, turnlog.NotFound)):
                method(self.task, *args, **options)
        if claim:
            with pytest.raises(turnlog.TurnEnded):
                self.store.delta(self.task, self.words(), attempt=claim.attempt)
        assert self.reader.events(self.task) == before

    @invariant()
    def messages_are_on_the_line_and_a_task_with_an_event_is_listed(self):
        assert {m.turn_id for m in self.reader.messages(self.task)} <= {"~0", *self.remember_line()}
        listed = self.task in [task.task_id for task in self.reader.tasks(max_rows=50)]
        assert listed == bool(self.reader.events(self.task, max_rows=1))
