"""The work that contenders are timed on. Each gives every contender's median, in milliseconds."""

import math
import uuid

from tests.bench.text import MESSAGES_A_TURN
from tests.bench.timing import expect, medians, timed

SHORT_TURNS = 10
# A conversation of "N turns" is timed while it grows from 5% under N to 5% over.
DRIFT = 0.05


class Conversation:
    """The same conversation in every contender, and what each one's worker holds of it."""

    def __init__(self):
        self.id = str(uuid.uuid4())
        self.held = {}

    @classmethod
    async def seeded(cls, contenders, turns):
        conversation = cls()
        for contender in contenders:
            await contender.seed(conversation.id, turns)
        await conversation.load(contenders, len(turns))
        return conversation

    async def load(self, contenders, turns):
        for contender in contenders:
            self.held[contender] = state = await contender.load(self.id)
            expect_turns(contender, contender.count(state), turns)


def expect_turns(contender, messages, turns):
    expect(f"messages loaded by {contender.name}", messages, turns * MESSAGES_A_TURN)


async def warm_up(lab, contenders):
    """Give the planner other conversations to see, then let every statement get prepared."""
    for _ in range(lab.size(20)):
        conversation = await Conversation.seeded(contenders, lab.author.turns(3))
    for contender in contenders:
        contender.database.settle()
        state = None
        for turn in lab.author.turns(8):
            _, state = await contender.turn(conversation.id, state, contender.native(turn))


async def _growing(lab, contenders, first, steps, rounds, take):
    """Time `take(contender, conversation, turns so far, new messages)`, `steps` a conversation."""
    steps = min(steps, rounds)
    conversations = [
        await Conversation.seeded(contenders, lab.author.turns(first))
        for _ in range(math.ceil(rounds / steps))
    ]
    turns = lab.author.turns(len(conversations) * steps)
    await warm_up(lab, contenders)

    async def sample(contender, number):
        which, step = divmod(number, steps)
        messages = contender.native(turns[number])
        return await take(contender, conversations[which], first + step, messages)

    result = await medians(contenders, len(turns), sample)
    for conversation in conversations:
        await conversation.load(contenders, first + steps)
    return result


async def agent_turn(lab, contenders, turns, holding=False):
    async def take(contender, conversation, so_far, messages):
        held = conversation.held[contender] if holding else None
        elapsed, (loaded, state) = await timed(contender.turn, conversation.id, held, messages)
        expect_turns(contender, loaded, so_far)
        conversation.held[contender] = state
        return elapsed

    rounds = lab.rounds(20 if holding else 40)
    steps = min(rounds, max(1, round(2 * DRIFT * turns)))
    return await _growing(lab, contenders, turns - steps // 2, steps, rounds, take)


async def append(lab, contenders, together):
    """A sample is one turn: in one call, or the mean of its four messages in a call each."""

    async def take(contender, conversation, _, messages):
        calls = [messages] if together else [[message] for message in messages]
        held, total = conversation.held[contender], 0
        for call in calls:
            elapsed, _ = await timed(contender.append, conversation.id, held, call)
            total += elapsed
        return total / len(calls)

    return await _growing(lab, contenders, 1, SHORT_TURNS, lab.rounds(100), take)


async def cold_context(lab, contenders, turns):
    conversation = await Conversation.seeded(contenders, lab.author.turns(turns))
    conversation.held.clear()
    await warm_up(lab, contenders)

    async def sample(contender, _):
        elapsed, state = await timed(contender.load, conversation.id)
        expect_turns(contender, contender.count(state), turns)
        return elapsed

    return await medians(contenders, lab.rounds(100 if turns < 500 else 20), sample)
