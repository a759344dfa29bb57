"""Every way to read a task, for the promise that whatever is admitted can be read."""

from psycopg import sql

from tests.support.talk import FORMATS

VIEWS = ("messages", "tasks", "tool_calls", "reasoning", "usage", "queue", "trace_events")
FUNCTIONS = (
    *("list_messages", "list_tool_calls", "list_reasoning", "list_usage", "list_queue"),
    *("list_events", "history", "changes", "context", "context_since", "context_rows"),
)
SUMS = "SELECT model, sum(input_tokens), sum(output_tokens) FROM turnlog.usage GROUP BY 1"


def read_through_store(store, task):
    store.tasks()
    store.queue()
    for read in (store.tool_calls, store.reasoning, store.usage, store.events, store.history):
        read(task)
    assert store.changes(task).redraw == store.messages(task)
    for format in FORMATS:
        context = store.context(task, format)
        assert store.context(task, format, held=context) == context
        store.context(task, format, last_turns=1, max_bytes=500)
        store.context_json(task, format)


def read_from_sql(connection, task):
    """Rows come as text, so that only the server is judged."""
    sources = [sql.Identifier(view) for view in VIEWS]
    sources += [sql.SQL("{}({})").format(sql.Identifier(name), task) for name in FUNCTIONS]
    for source in [*sources, sql.SQL("list_tasks()")]:
        connection.execute(sql.SQL("SELECT to_json(r)::text FROM turnlog.{} r").format(source))
    connection.execute(SUMS)


def read_everything(store, connection, task="t"):
    read_from_sql(connection, task)
    read_through_store(store, task)
