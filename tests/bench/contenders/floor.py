"""The least that stores a conversation: a row for each message, one index, and no rules."""

import json

import psycopg

from tests.bench.contenders.base import Contender, one_or_many

TABLE = """
CREATE TABLE messages (
    conversation text COLLATE "C",
    id bigint GENERATED ALWAYS AS IDENTITY,
    message json NOT NULL,
    PRIMARY KEY (conversation, id)
)"""
INSERT_ONE = "INSERT INTO messages (conversation, message) VALUES (%s, %s)"
INSERT_MANY = "INSERT INTO messages (conversation, message) SELECT %s, json_array_elements(%s)"
SELECT = "SELECT message FROM messages WHERE conversation = %s ORDER BY id"


def connect(dsn):
    return psycopg.connect(dsn, autocommit=True, prepare_threshold=0)


class Floor(Contender):
    name = "bare table"
    usage = "a `json` row a message and one index; psycopg, prepared statements, stdlib `json`"

    async def open(self, stack):
        self.connection = stack.enter_context(connect(self.database.owner))
        self.connection.execute(TABLE)

    async def load(self, conversation):
        return [row[0] for row in self.connection.execute(SELECT, [conversation]).fetchall()]

    async def append(self, conversation, state, messages):
        value = json.dumps(one_or_many(messages), ensure_ascii=False)
        self.connection.execute(INSERT_MANY if messages[1:] else INSERT_ONE, [conversation, value])
