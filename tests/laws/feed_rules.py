"""The state machine's rules for the feed."""

import copy

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.screen import Screen

pieces = st.sampled_from(["", " ", "\n", "a", "\ud83d", "\ude00", "\ude00b\ud83d", "\\", "\0"])


class FeedRules(RuleBasedStateMachine):
    """Mixed into `Conversation`, whose task, claim and helpers it uses."""

    screens = ()
    """A reader as it was after each step."""

    @rule(
        texts=st.lists(pieces, min_size=1, max_size=4),
        kind=st.sampled_from(["text", "reasoning"]),
        offset=st.sampled_from([None, None, None, 0, 1]),
    )
    def worker_streams_scraps(self, texts, kind, offset):
        fence = self.claim.attempt if self.claim else None
        for text in texts:
            start = offset if text == texts[-1] else None
            self.attempt(self.store.delta, text, kind=kind, offset=start, attempt=fence)
            self.the_feed_gives_exactly_the_rows()

    @precondition(lambda self: self.screens)
    @rule(index=st.integers(0, 60))
    def a_reader_returns_with_an_old_cursor(self, index):
        copy.deepcopy(self.screens[index % len(self.screens)]).assert_is_current(self.reader)

    @invariant()
    def the_feed_gives_exactly_the_rows(self):
        if not self.screens or self.screens[0].task != self.task:
            self.screens = [Screen(self.task, reasoning=True, payloads=True)]
        self.screens.append(copy.deepcopy(self.screens[-1]))
        for screen in self.screens[-1], copy.deepcopy(self.screens[-4:][0]):
            screen.assert_is_current(self.reader)
