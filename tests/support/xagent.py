"""Builds small xagent databases, and reads what adoption made of them."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from psycopg.types.json import Json

from tests.support.command import invoke

START = datetime(2024, 3, 1, tzinfo=UTC)
TICK = timedelta(seconds=0.3)
FAILED = "Task execution failed."

TABLES = """
    CREATE TABLE tasks (id int PRIMARY KEY, user_id int, title text, created_at timestamptz);
    CREATE TABLE task_chat_messages (
        id serial PRIMARY KEY, task_id int, role text, content text, message_type text,
        interactions json, source_event_id text, turn_id text, delivery_status text,
        attachments json, created_at timestamptz, UNIQUE (task_id, role, turn_id));
    CREATE TABLE trace_events (
        id serial PRIMARY KEY, task_id int, build_id text, event_id text, event_type text,
        "timestamp" timestamptz, step_id text, data jsonb);
    CREATE INDEX ON trace_events (task_id, event_type);
"""


class Xagent:
    """Writes to task `task` as xagent would. Each row is a tick later than the last."""

    def __init__(self, db, dsn):
        self.db, self.dsn = db, dsn
        self.task = 1
        self.skew = timedelta()
        self._ticks = itertools.count()
        db.execute(TABLES)

    def _insert(self, table, **columns):
        values = [Json(v) if isinstance(v, list | dict) else v for v in columns.values()]
        names = ", ".join(f'"{name}"' for name in columns)
        marks = ", ".join(["%s"] * len(values))
        query = f"INSERT INTO {table} (task_id, {names}) VALUES (%s, {marks}) RETURNING id"
        return self.db.execute(query, [self.task, *values]).fetchone()[0]

    def _now(self):
        return START + TICK * next(self._ticks)

    def chat(self, role, content, message_type=None, **columns):
        message_type = message_type or ("user_message" if role == "user" else "assistant_response")
        fields = {"role": role, "content": content, "message_type": message_type}
        return self._insert("task_chat_messages", **{"created_at": self._now()} | fields | columns)

    def trace(self, event_type, data=None, **columns):
        at = self._now() + self.skew
        fields = {"event_id": at.isoformat(), "event_type": event_type, "timestamp": at}
        return self._insert("trace_events", data=json.dumps(data or {}), **fields | columns)

    def duplicate(self, trace_id, new_event_id=False):
        """Write a trace row again: the very same, or a millisecond later under a new event_id."""
        self.db.execute(
            """INSERT INTO trace_events (task_id, event_id, event_type, timestamp, step_id, data)
               SELECT task_id, event_id || repeat('+', %(new)s), event_type,
                      timestamp + %(new)s * interval '1 ms', step_id, data
               FROM trace_events WHERE id = %(id)s""",
            {"new": int(new_event_id), "id": trace_id},
        )

    def user(self, text, turn_id=None, status="completed", only=None):
        if only != "trace":
            self.chat("user", text, turn_id=turn_id, delivery_status=turn_id and status)
        if only != "chat":
            return self.trace("user_message", {"message": text, "turn_id": turn_id})

    def answer(self, text, only=None):
        trace_id = self.trace("ai_message", {"content": text}) if only != "chat" else None
        if only != "trace":
            self.chat("assistant", text)
        return trace_id

    def tool(self, kind, name, call_id="c", step=None, **data):
        data = {"tool_name": name, "tool_call_id": call_id, **data}
        return self.trace(f"tool_execution_{kind}", data, step_id=step)

    def exchange(self, name, result, call_id="c", **ids):
        start = self.tool("start", name, call_id, tool_params={}, **ids)
        return start, self.tool("end", name, call_id, result=result, success=True, **ids)

    def settle(self, turn_id, status):
        update = "UPDATE task_chat_messages SET delivery_status = %s WHERE turn_id = %s"
        self.db.execute(update, [status, turn_id])

    def adopt(self, *options, **expectations):
        result = invoke("--dsn", self.dsn, "adopt", "xagent", *options, **expectations)
        assert self.db.execute("SELECT * FROM turnlog.verify()").fetchall() == []
        assert self.db.execute(CLAIMABLE).fetchall() == []
        return result

    def drift(self):
        """The dry run's rows of each kind, for the first task."""
        output = self.adopt("--dry-run", "--details", "-").stdout
        return json.loads(output.splitlines()[0])["drift"]


CLAIMABLE = """
    SELECT task_id, turn_id FROM turnlog.queue
    WHERE delivery_status NOT IN ('waiting', 'outcome_unknown')"""


def shown(store, task="1"):
    return [f"{message.role[0]}:{message.content}" for message in store.messages(task)]


def sent(store, task="1"):
    """The model's context, a short string for each message."""
    return [
        "call:" + ",".join(call["function"]["name"] for call in message["tool_calls"])
        if message.get("tool_calls")
        else f"{message['role'][0]}:{message['content']}"
        for message in store.context(task, "openai_chat")["messages"]
    ]


def event_count(db):
    return db.execute("SELECT count(*) FROM turnlog.trace_events").fetchone()[0]
