"""The laws, checked after every step of random event sequences."""

import itertools
import re
from contextlib import suppress

import psycopg
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
)

import turnlog
from tests.laws.agent_rules import AgentRules
from tests.laws.chat_rules import ChatRules
from tests.laws.feed_rules import FeedRules
from tests.laws.life_rules import LifeRules
from tests.laws.past_rules import PastRules
from tests.support import talk
from tests.support.every_event import tables_holding
from tests.support.search import search
from tests.support.talk import FORMATS, items
from tests.support.wire import assert_valid

REFUSALS = (turnlog.TurnEnded, turnlog.StaleAttempt, turnlog.WrongState, turnlog.NotFound)
WINDOWS = [
    {"last_turns": 1},
    {"last_turns": 3, "step": 2},
    {"max_bytes": 700},
    {"max_tokens": 1500},
]
SAID = "said~"
MODEL_ONLY = ("instruction", "Summary of", "(no text)", "In another version", "The tool calls that")
FAILED = "Previous execution failed"

numbers = itertools.count()
picks = st.integers(0, 30)
call_ids = st.sampled_from(["a", "a", "b", "c", "x" * 70, "not valid!", ""])
endings = st.sampled_from(["", "", "", " ", "\0", "\ud83d", "\x1b[0m", '"\\u0000', "é😀"])
# Mostly the run's own format, so that whole turns stay in one.
formats = st.sampled_from([None, None, None, None, None, *FORMATS])
types = st.sampled_from([None, None, None, "draft"])


def thought(format):
    if format == "anthropic":
        return {"type": "thinking", "thinking": "hm", "signature": "signed"}
    if format == "bedrock":
        return {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "signed"}}}
    if format == "gemini":
        return {"text": "hm", "thought": True, "thoughtSignature": "c2lnbmVk"}
    return {"type": "reasoning", "id": f"rs_{next(numbers) // 3}", "summary": []}


def with_id(item):
    """Ids repeat, and some are such as a bridge makes up."""
    number = next(numbers) // 2
    prefix = "fc" if "call_id" in item else "msg"
    return {**item, "id": f"{prefix if number % 4 else 'id'}_{number}"}


def reply(format, text, ids, thinks):
    made = talk.calls(format, *ids, text=text) if ids else [talk.assistant(text or "")]
    if not thinks or format == "openai_chat":
        return made
    if format == "openai_responses":
        return [thought(format), *(with_id(item) for item in made)]
    blocks = talk.blocks(made[0]) if ids else [talk.text_block(format, text or "")]
    return [talk.assistant([thought(format), *blocks], format)]


class Conversation(AgentRules, ChatRules, FeedRules, LifeRules, PastRules, RuleBasedStateMachine):
    def __init__(self, store, reader, connection, owner, format):
        super().__init__()
        self.owner, self.tasks, self.once_answered = owner, [], set()
        self.store, self.reader, self.connection, self.format = store, reader, connection, format
        self.connection.execute("DELETE FROM turnlog.allowed_types")
        self.start(f"task {next(numbers)}")

    def start(self, task):
        self.task, self.claim, self.sent = task, None, []
        self.held, self.screen, self.cursor = {}, {}, 0
        self.retracted = set()
        self.tasks.append(task)
        self.start_chat()

    def teardown(self):
        for task in set(self.tasks) & set(self.reader.task_ids()):
            self.store.erase(task)
        assert tables_holding(self.owner, SAID) == []

    def words(self, ending=""):
        """A text that is part of no other, so that a search for it finds only its copies."""
        return f"{SAID}{next(numbers)}w{ending}"

    def key(self):
        return f"k{next(numbers)}"

    def beside_turn_zero(self, window):
        """Turn 0 always stays, so a budget has a token more for each of its characters."""
        if "max_tokens" not in window:
            return window
        events = self.reader.events(self.task)
        kept = sum(len(str(event.data)) for event in events if event.turn_id == "~0" and event.data)
        return {"max_tokens": window["max_tokens"] + kept}

    def assert_in_no_row(self, texts):
        assert {
            text: held for text in texts if (held := tables_holding(self.owner, text, self.task))
        } == {}

    def attempt(self, method, *args, **options):
        """A refused event leaves nothing behind. An accepted one can be retried later."""
        before = self.reader.events(self.task)
        try:
            receipt = method(self.task, *args, **options)
        except REFUSALS:
            assert self.reader.events(self.task) == before
            return None
        if options.get("event_id"):
            self.sent.append((method, args, options, receipt))
        return receipt

    def append(self, messages, format, **options):
        fence = self.claim.attempt if self.claim else None
        options = {"attempt": fence, "event_id": self.key(), **options}
        return self.attempt(self.store.append, messages, format or self.format, **options)

    def pick(self, choices, index):
        return choices[-1 - index % len(choices)] if choices else None

    def turn(self, index):
        turns = list(dict.fromkeys(m.turn_id for m in self.reader.messages(self.task)))
        return self.pick([turn for turn in turns if turn != "~0"], index)

    @rule(format=formats, ending=endings, marked=st.booleans())
    def user_speaks(self, format, ending, marked):
        message = talk.user(self.words(ending))
        marked = marked and (format or self.format) in ("anthropic", "bedrock")
        if marked and (format or self.format) == "bedrock":
            message["content"] = [{"text": message["content"]}, {"cachePoint": {"type": "default"}}]
        elif marked:
            block = {"type": "text", "text": message["content"]}
            message["content"] = [{**block, "cache_control": {"type": "ephemeral"}}]
        before = {f: items(self.reader.context(self.task, f)) for f in FORMATS}
        self.append(message, format)
        for f, earlier in before.items():
            # Anthropic's rules for a last message, and its four marks, beat a stable prefix.
            # So does Bedrock's, that neighbours of one side are one message.
            if f in ("anthropic", "bedrock"):
                earlier = [] if marked else [m for m in earlier if m["role"] != "system"][:-1]
            now = items(self.reader.context(self.task, f))
            now = [m for m in now if f != "anthropic" or m["role"] != "system"]
            assert now[: len(earlier)] == earlier

    @rule(format=formats, ending=endings)
    def user_submits(self, format, ending):
        message = talk.user(self.words(ending))
        self.attempt(self.store.submit, message, format=format or self.format, event_id=self.key())

    @rule(
        format=formats,
        ending=endings,
        speaks=st.booleans(),
        ids=st.lists(call_ids, max_size=3),
        thinks=st.booleans(),
        type=types,
    )
    def assistant_replies(self, format, ending, speaks, ids, thinks, type):
        made = reply(format or self.format, self.words(ending) if speaks else None, ids, thinks)
        self.append(made, format, meta=type and {"message_type": type})

    @rule(ending=endings, thinks=st.booleans())
    def whole_exchange(self, ending, thinks):
        id, format = self.key(), self.format
        made = [*reply(format, None, [id], thinks), talk.result(format, id, self.words(ending))]
        self.append([*made, *reply(format, self.words(), [], thinks)], format)

    @precondition(lambda self: self.format != "openai_chat")
    @rule()
    def worker_dies_after_thinking(self):
        made = thought(self.format)
        is_item = self.format == "openai_responses"
        self.append(made if is_item else talk.assistant([made], self.format), None)

    @rule(format=formats, id=call_ids, ending=endings, speaks=st.booleans())
    def tool_answers(self, format, id, ending, speaks):
        made = talk.result(format or self.format, id, self.words(ending))
        if speaks and made.get("role") == "user":
            talk.blocks(made).append(talk.text_block(format or self.format, self.words()))
        self.append(made, format)

    @rule(format=formats)
    def service_instructs(self, format):
        self.append(talk.system(f"instruction {self.words()}"), format)

    @rule(format=formats, instructs=st.booleans(), names=st.sets(st.sampled_from(["a", "b c"])))
    def service_configures(self, format, instructs, names):
        format = format or self.format
        tools = talk.tools(format, *sorted(names)) if names else None
        arguments = self.words() if instructs else None, tools, format
        assert self.store.configure(self.task, *arguments) == self.store.configure(
            self.task, *arguments
        )

    @rule(ending=endings, offset=st.sampled_from([None, None, None, 0, 2]), type=types)
    def worker_streams(self, ending, offset, type):
        fence = self.claim.attempt if self.claim else None
        meta = type and {"message_type": type}
        key = self.key() if offset is None and type is None else None
        text = self.words(ending)
        self.attempt(self.store.delta, text, offset=offset, attempt=fence, meta=meta, event_id=key)

    @rule(max_attempts=st.integers(1, 3))
    def worker_claims(self, max_attempts):
        claim = self.store.claim("worker", 600, task_id=self.task, max_attempts=max_attempts)
        self.claim = claim or self.claim

    @precondition(lambda self: self.claim)
    @rule(move=st.sampled_from(["renewed", "dispatched", "suspended", "expired", "requeued"]))
    def claim_moves(self, move):
        fence = {"turn_id": self.claim.turn_id, "attempt": self.claim.attempt}
        self.attempt(self.store.append_event, f"delivery_{move}", **fence)

    @rule(how=st.sampled_from(["complete", "fail", "cancel"]))
    def turn_ends(self, how):
        fence = (self.claim.turn_id, self.claim.attempt) if self.claim else ()
        self.attempt(getattr(self.store, how), *fence)
        self.claim = None

    @rule(index=picks, redacts=st.booleans())
    def message_is_hidden(self, index, redacts):
        if event := self.pick(self.reader.events(self.task), index):
            # A snapshot or a note of hidden effects only quotes other events, which stay.
            quotes = event.event_type == "snapshot" or "effects_of" in (event.meta or {})
            own = "" if quotes else str(event.data)
            texts = re.findall(SAID + r"\d+w", own)
            with suppress(turnlog.InvalidInput):
                if redacts and self.attempt(self.store.redact, event.seq) is not None:
                    self.assert_in_no_row(texts)
                elif not redacts and self.attempt(self.store.retract, event.seq):
                    self.retracted.update(texts)

    @rule(format=formats)
    def service_takes_a_snapshot(self, format):
        self.attempt(self.store.snapshot, self.key(), format)

    @rule(index=picks)
    def user_rewinds(self, index):
        if turn := self.turn(index % 3):
            self.store.rewind(self.task, turn)
            assert turn not in [message.turn_id for message in self.reader.messages(self.task)]

    @rule(index=picks)
    def service_compacts(self, index):
        if turn := self.turn(index):
            self.attempt(self.store.compact, self.words(), turn)

    @rule()
    def dba_edits_the_gate(self):
        if not self.connection.execute("DELETE FROM turnlog.allowed_types").rowcount:
            self.connection.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")

    @precondition(lambda self: self.cursor)
    @rule(job=st.sampled_from(["prune", "rebuild"]))
    def upkeep_changes_nothing(self, job):
        before = self.reader.messages(self.task), self.reader.context_json(self.task, self.format)
        getattr(self.store, job)(self.task)
        after = self.reader.messages(self.task), self.reader.context_json(self.task, self.format)
        assert after == before

    @precondition(lambda self: self.cursor)
    @rule()
    def user_forks(self):
        fork = f"task {next(numbers)}"
        self.store.fork(self.task, fork)
        assert talk.shown(self.reader, fork) == talk.shown(self.reader, self.task)
        assert self.reader.queue(fork) == []
        # A question that was asked again is another message, and may still be shown.
        again = str(self.reader.history(self.task))
        retracted = {text for text in self.retracted if text not in again}
        self.start(fork)
        self.assert_in_no_row(retracted)

    @rule()
    def transaction_rolls_back(self):
        inside = turnlog.Store(self.connection)
        with self.connection.transaction(force_rollback=True):
            inside.append(self.task, [talk.user(self.words()), talk.user(self.words())])
            self.held[self.format,] = inside.context(self.task, self.format)
        self.append([talk.user(self.words()), talk.user(self.words())], None)

    @precondition(lambda self: self.sent)
    @rule(index=picks)
    def client_retries(self, index):
        method, args, options, receipt = self.pick(self.sent, index)
        before = self.reader.events(self.task)
        try:
            assert method(self.task, *args, **options) == receipt
        except turnlog.WrongState:
            assert method == self.store.submit
            assert {"rewound", "switched"} & {event.event_type for event in before}
            assert receipt.turn_id not in [m.turn_id for m in self.reader.messages(self.task)]
        assert self.reader.events(self.task) == before

    @invariant()
    def projections_equal_a_replay(self):
        assert self.reader.verify(self.task) == []

    @invariant()
    def a_follower_holds_exactly_the_messages(self):
        changes = self.reader.changes(self.task, self.cursor)
        self.cursor = changes.cursor
        self.screen |= {message.position: message for message in changes.redraw}
        for position in changes.remove:
            self.screen.pop(position, None)
        assert [self.screen[p] for p in sorted(self.screen)] == self.reader.messages(self.task)

    @invariant()
    def every_context_is_valid_and_a_held_one_equals_a_cold_one(self):
        windows = [(f, {}) for f in FORMATS]
        windows += [(self.format, self.beside_turn_zero(window)) for window in WINDOWS]
        for format, window in windows:
            key = format, *window
            cold = self.reader.context(self.task, format, **window)
            self.held[key] = self.reader.context(
                self.task, format, **window, held=self.held.get(key)
            )
            assert self.held[key] == cold
            if items(cold):
                assert_valid(format, cold)

    @invariant()
    def the_model_reads_what_the_user_sees(self):
        leased = [e for e in self.reader.queue(self.task) if e.lease_until]
        messages = self.reader.messages(self.task)
        if leased:
            claimed = self.connection.execute(
                "SELECT position FROM turnlog.queue WHERE task_id = %s AND lease_until IS NOT NULL",
                [self.task],
            ).fetchone()[0]
            messages = [m for m in messages if m.position >> 32 <= claimed >> 32]
        failures = {
            e.seq: "{}: step={}; reason={}".format(
                FAILED, *((e.data or {}).get(key) or "unknown" for key in ("step", "reason"))
            )
            for e in self.reader.events(self.task)
            if e.seq in {m.seq for m in messages if m.status == "notice"}
        }
        seen = [
            ("user", failures[m.seq]) if m.status == "notice" else (m.role, m.content.strip())
            for m in messages
            if not m.summarised and m.content.strip()
        ]
        for format in FORMATS:
            said = talk.said(self.reader.context(self.task, format))
            assert [(r, t.strip()) for r, t in said if not t.startswith(MODEL_ONLY)] == seen


class LongConversation(Conversation):
    """Starts with many turns, and reaches back into them."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.plain_turns(17, thinks=next(numbers) % 2)

    def pick(self, choices, index):
        return super().pick(choices, index if index % 2 else index * index)

    def plain_turns(self, count, thinks):
        made = []
        for _ in range(count):
            answer = talk.assistant([talk.text_block(self.format, self.words())], self.format)
            if self.format.startswith("openai"):
                answer = talk.assistant(self.words())
            elif thinks:
                talk.blocks(answer).insert(0, thought(self.format))
            made += [talk.user(self.words()), answer]
        self.attempt(self.store.append, made, self.format)

    @precondition(lambda self: len(self.screen) < 80)
    @rule(count=st.sampled_from([1, 1, 2, 16]), thinks=st.booleans())
    def conversation_goes_on(self, count, thinks):
        self.plain_turns(count, thinks)

    @rule(index=picks, ids=st.lists(call_ids, max_size=1), thinks=st.booleans())
    def an_old_turn_goes_on(self, index, ids, thinks):
        made = reply(self.format, self.words(), ids, thinks)
        self.append(made, None, turn_id=self.turn(index), attempt=None)


@pytest.mark.seeded
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("kind", "share"), [(Conversation, 1), (LongConversation, 0.25)])
def test_the_laws_hold_over_random_events(admin, db, dsn_as, format, kind, share, monkeypatch):
    # The numbers shape the events, so they must not depend on which tests ran before.
    monkeypatch.setitem(globals(), "numbers", itertools.count())
    as_admin = dsn_as("turnlog_admin")
    with (
        psycopg.connect(as_admin, autocommit=True) as connection,
        turnlog.Store(f"{as_admin} options=-cdefault_transaction_read_only=on") as reader,
    ):
        search(lambda: kind(admin, reader, connection, db, format), steps=40, share=share)
