"""The methods of `Store` and `AsyncStore`, written once: one statement each, and no rules."""

from turnlog.operations.admin import Admin
from turnlog.operations.agent import Agent
from turnlog.operations.chat import Chat
from turnlog.operations.context import Contexts
from turnlog.operations.delivery import Delivery
from turnlog.operations.records import Recording
from turnlog.operations.views import Views
from turnlog.operations.writing import Writing


class Operations(Writing, Delivery, Agent, Contexts, Views, Chat, Recording, Admin):
    """Wherever JSON is wanted, a `str` is taken as JSON text and stored as it is."""
