"""The methods of `Store` and `AsyncStore`, written once: one statement each, and no rules."""

from turnlog._operations.admin import Admin
from turnlog._operations.agent import Agent
from turnlog._operations.beat import Beats
from turnlog._operations.chat import Chat
from turnlog._operations.context import Contexts
from turnlog._operations.delivery import Delivery
from turnlog._operations.loop import Loop
from turnlog._operations.records import Recording
from turnlog._operations.views import Views
from turnlog._operations.writing import Writing


class Operations(Writing, Delivery, Beats, Agent, Loop, Contexts, Views, Chat, Recording, Admin):
    """Wherever JSON is wanted, a `str` is taken as JSON text and stored as it is."""
