"""What the workloads ask of a store. All run on one event loop, and blocking ones just block."""

from abc import ABC, abstractmethod

from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL


def sqlalchemy_url(dsn, driver):
    parts = conninfo_to_dict(dsn)
    return URL.create(
        f"postgresql+{driver}",
        username=parts["user"],
        database=parts["dbname"],
        query={"host": parts["host"], "port": parts["port"]},
    )


def one_or_many(messages):
    return messages if messages[1:] else messages[0]


class Contender(ABC):
    name: str
    usage: str
    """How it is called, for the report."""
    holding = "loads everything again: it cannot tell whether what it holds is stale"
    """What a worker that holds the previous state does, for the report."""
    packages = ()
    migrated = False
    """Whether its database has turnlog's schema."""
    format = "openai_chat"
    database = None

    @abstractmethod
    async def open(self, stack):
        """Connect to `self.database`, make the tables, and leave the closing to `stack`."""

    @abstractmethod
    async def load(self, conversation):
        """The whole conversation, as the store's own Python objects."""

    @abstractmethod
    async def append(self, conversation, state, messages):
        """Commit the messages, in one call if the store has one."""

    def native(self, turn):
        """A turn's four messages in the store's own types. Never timed."""
        return turn.messages(self.format)

    def count(self, state):
        return len(state)

    async def create(self, conversation):
        """The state of a new conversation, for a store whose writes need one."""
        return None

    async def resume(self, conversation, held):
        """A state that is safe to continue from, for a worker that holds the previous one."""
        return await self.load(conversation)

    async def seed(self, conversation, turns):
        messages = [message for turn in turns for message in self.native(turn)]
        await self.append(conversation, await self.create(conversation), messages)

    async def turn(self, conversation, held, messages):
        """Get the context, then commit each message. Returns how many it got, and the state."""
        state = await (self.load(conversation) if held is None else self.resume(conversation, held))
        loaded = self.count(state)
        for message in messages:
            await self.append(conversation, state, [message])
        return loaded, state
