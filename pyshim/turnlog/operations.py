"""The methods of `Store` and `AsyncStore`, written once: one statement each, and no rules."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from turnlog.codec import decoder
from turnlog.models import (
    Changes,
    Claim,
    Context,
    Difference,
    Event,
    Format,
    Message,
    QueueEntry,
    Reasoning,
    Receipt,
    Snapshot,
    Status,
    Task,
    ToolCall,
    Usage,
)
from turnlog.statement import Statement, many, one, query, write

if TYPE_CHECKING:
    from turnlog.store import AsyncStore, Store

P = ParamSpec("P")
T = TypeVar("T")

Duration = timedelta | float
"""A `timedelta`, or seconds."""

if TYPE_CHECKING:

    class operation(Generic[P, T]):
        """To a type checker: gives the result on a `Store`, a coroutine on an `AsyncStore`."""

        def __init__(self, build: Callable[Concatenate[Any, P], Statement[T]]) -> None: ...
        @overload
        def __get__(self, store: Store, owner: Any) -> Callable[P, T]: ...
        @overload
        def __get__(self, store: AsyncStore, owner: Any) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, store: Any, owner: Any) -> Any: ...

else:

    def operation(build):
        """Turn a method that builds a statement into one that runs it."""

        @wraps(build)
        def method(self, *args, **kwargs):
            return self._run(build(self, *args, **kwargs))

        return method


@dataclass(frozen=True, slots=True)
class _ContextTrailer:
    key: str
    seq: int
    system: Any = None
    replaces: int | None = None
    cursor: str | None = None


@dataclass(frozen=True, slots=True)
class _Change:
    next_seq: int
    removed: bool
    position: int


_decode_list = decoder(list[Any])


def _context(rows: list[bytes], held: Context | None) -> Context:
    trailer = decoder(_ContextTrailer)(rows.pop())
    messages = []
    for start in range(0, len(rows), 32):  # pieces this small never need fresh pages of memory
        messages += _decode_list(b"[%b]" % b",".join(rows[start : start + 32]))
    fragment = {} if trailer.system is None else {"system": trailer.system}
    if held is not None and trailer.replaces is not None:
        fragment = dict(held.received)
        earlier = fragment[trailer.key]
        changed, messages = messages, earlier[: len(earlier) - trailer.replaces]
        messages += changed
    context = Context(fragment, **{trailer.key: messages})
    context.received = {**fragment, trailer.key: list(messages)}
    context.seq, context.cursor = trailer.seq, trailer.cursor
    return context


def _changes(rows: list[bytes], cursor: int) -> Changes:
    changes = list(map(decoder(_Change), rows))
    return Changes(
        redraw=[
            decoder(Message)(row)
            for row, change in zip(rows, changes, strict=True)
            if not change.removed
        ],
        remove=[change.position for change in changes if change.removed],
        cursor=changes[0].next_seq if changes else cursor,
    )


def _events(rows: list[bytes]) -> list[Event]:
    return list(map(decoder(Event), rows))


class Operations:
    """Wherever JSON is wanted, a `str` is taken as JSON text and stored as it is."""

    tenant: str | None

    def _write(self, function: str, **arguments: Any) -> Statement[Receipt]:
        arguments["tenant"] = self.tenant
        return write(Receipt, function, arguments)

    def _window(
        self,
        task_id: str,
        format: Format | None,
        last_turns: int | None,
        max_bytes: int | None,
        step: int | None,
    ) -> dict[str, Any]:
        return {
            "task_id": task_id,
            "format": format,
            "last_turns": last_turns,
            "max_bytes": max_bytes,
            "step": step,
            "tenant": self.tenant,
        }

    # Writing

    @operation
    def append(
        self,
        task_id: str,
        messages: Any,
        format: Format | None = None,
        *,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
        created_at: datetime | None = None,
    ) -> Statement[Receipt]:
        """Append one message, a list of them, or an SDK's response, atomically."""
        return self._write(
            "append",
            task_id=task_id,
            messages="null" if messages is None else messages,
            format=format,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
            expected_seq=expected_seq,
            created_at=created_at,
        )

    @operation
    def append_event(
        self,
        task_id: str,
        event_type: str,
        data: Any = None,
        *,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
        created_at: datetime | None = None,
    ) -> Statement[Receipt]:
        """Append one event of any type, such as a `trace.*` of your own."""
        return self._write(
            "append_event",
            task_id=task_id,
            event_type=event_type,
            data=data,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
            expected_seq=expected_seq,
            created_at=created_at,
        )

    @operation
    def delta(
        self,
        task_id: str,
        text: str,
        *,
        offset: int | None = None,
        kind: Literal["text", "reasoning"] | None = None,
        turn_id: str | None = None,
        event_id: str | None = None,
        attempt: int | None = None,
        meta: Any = None,
    ) -> Statement[Receipt]:
        """Stream a piece of the reply. `offset=0` starts it over."""
        data = {
            key: value
            for key, value in (("text", text), ("offset", offset), ("kind", kind))
            if value is not None
        }
        return self._write(
            "append_event",
            task_id=task_id,
            event_type="delta",
            data=data,
            turn_id=turn_id,
            event_id=event_id,
            attempt=attempt,
            meta=meta,
        )

    @operation
    def describe(self, /, task_id: str, **details: Any) -> Statement[Receipt]:
        """Set `owner`, `title` or anything else for the conversation list."""
        return self._write(
            "append_event", task_id=task_id, event_type="task_described", data=details
        )

    @operation
    def retract(self, task_id: str, seq: int) -> Statement[Receipt]:
        """Hide one message from the user and the model."""
        return self._write("retract", task_id=task_id, seq=seq)

    @operation
    def rewind(self, task_id: str, turn_id: str) -> Statement[Receipt]:
        """Hide a turn and all later ones. To edit or regenerate, append a new turn next."""
        return self._write("rewind", task_id=task_id, turn_id=turn_id)

    @operation
    def compact(
        self,
        task_id: str,
        summary: str,
        through_turn: str,
        *,
        through_seq: int | None = None,
        event_id: str | None = None,
    ) -> Statement[Receipt]:
        """Replace those turns, for the model. `through_seq` is the summarised context's `seq`."""
        data = {"summary": summary, "through_turn": through_turn, "through_seq": through_seq}
        return self._write(
            "append_event", task_id=task_id, event_type="compacted", data=data, event_id=event_id
        )

    @operation
    def fork(
        self, task_id: str, new_task_id: str, through_turn: str | None = None
    ) -> Statement[Receipt]:
        """Copy a conversation, or its turns through one, without its claims."""
        return self._write(
            "fork", task_id=task_id, new_task_id=new_task_id, through_turn=through_turn
        )

    # Delivery

    @operation
    def submit(
        self,
        task_id: str,
        message: Any,
        turn_id: str | None = None,
        *,
        format: Format | None = None,
        event_id: str | None = None,
        meta: Any = None,
        expected_seq: int | None = None,
    ) -> Statement[Receipt]:
        """Append a user message and queue it for a worker. `turn_id` makes it safe to retry."""
        return self._write(
            "submit",
            task_id=task_id,
            message="null" if message is None else message,
            turn_id=turn_id,
            format=format,
            event_id=event_id,
            meta=meta,
            expected_seq=expected_seq,
        )

    @operation
    def claim(
        self,
        worker: str,
        lease: Duration | None = None,
        *,
        max_attempts: int | None = None,
        task_id: str | None = None,
        any_tenant: bool = False,
    ) -> Statement[Claim | None]:
        """Take the turn that has waited longest, or None if there is no work."""
        arguments = {
            "worker": worker,
            "lease": lease,
            "max_attempts": max_attempts,
            "task_id": task_id,
        }
        arguments |= {"any_tenant": any_tenant, "tenant": self.tenant}
        return query("claim", arguments, lambda rows: decoder(Claim)(rows[0]) if rows else None)

    @operation
    def renew(
        self, task_id: str, turn_id: str, attempt: int, lease: Duration | None = None
    ) -> Statement[Receipt]:
        """Restart the lease."""
        return self._write("renew", task_id=task_id, turn_id=turn_id, attempt=attempt, lease=lease)

    @operation
    def dispatch(self, task_id: str, turn_id: str, attempt: int) -> Statement[Receipt]:
        """Say that effects which must not be repeated may now begin."""
        return self._write("dispatch", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def suspend(self, task_id: str, turn_id: str, attempt: int) -> Statement[Receipt]:
        """Park the turn, say for an approval, until it is requeued."""
        return self._write("suspend", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def requeue(self, task_id: str, turn_id: str, attempt: int | None = None) -> Statement[Receipt]:
        """Make a waiting or outcome_unknown turn pending again."""
        return self._write("requeue", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def complete(
        self, task_id: str, turn_id: str | None = None, attempt: int | None = None
    ) -> Statement[Receipt]:
        """End the turn well."""
        return self._write("complete", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def fail(
        self,
        task_id: str,
        turn_id: str | None = None,
        attempt: int | None = None,
        *,
        step: str | None = None,
        reason: str | None = None,
        detail: Any = None,
    ) -> Statement[Receipt]:
        """End the turn. The user gets a fixed notice, and the model `step` and `reason`."""
        data = {"step": step, "reason": reason, "detail": detail}
        return self._write(
            "append_event",
            task_id=task_id,
            event_type="turn_failed",
            data=data,
            turn_id=turn_id,
            attempt=attempt,
        )

    @operation
    def cancel(
        self, task_id: str, turn_id: str | None = None, attempt: int | None = None
    ) -> Statement[Receipt]:
        """End the turn and add no message. Its worker's next write raises `TurnEnded`."""
        return self._write("cancel", task_id=task_id, turn_id=turn_id, attempt=attempt)

    @operation
    def queue(
        self, task_id: str | None = None, *, max_rows: int | None = None
    ) -> Statement[list[QueueEntry]]:
        """List the submitted turns that have not ended."""
        return many(
            QueueEntry, "list_queue", task_id=task_id, max_rows=max_rows, tenant=self.tenant
        )

    # What the model gets

    @operation
    def context(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
        held: Context | None = None,
    ) -> Statement[Context]:
        """Return the request fragment. Given the one you hold, only what changed is sent."""
        arguments = self._window(task_id, format, last_turns, max_bytes, step)
        arguments["cursor"] = None if held is None else held.cursor
        template = "SELECT r.messages FROM turnlog.context_rows({}) AS r"
        return Statement(template, arguments, lambda rows: _context(rows, held))

    @operation
    def context_json(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
    ) -> Statement[str]:
        """Return the request fragment as JSON text, each stored message byte for byte."""
        arguments = self._window(task_id, format, last_turns, max_bytes, step)
        return query("context", arguments, lambda rows: rows[0].decode())

    @operation
    def snapshot(
        self,
        task_id: str,
        name: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
    ) -> Statement[Snapshot]:
        """Keep the context as it is now, under a name that can never hold another."""
        arguments = self._window(task_id, format, last_turns, max_bytes, step)
        return write(Snapshot, "snapshot", {"name": name, **arguments})

    @operation
    def load_snapshot(self, task_id: str, name: str | None = None) -> Statement[Snapshot]:
        """Return a snapshot by name, or the latest, with how far behind it is."""
        return one(Snapshot, "load_snapshot", task_id=task_id, name=name, tenant=self.tenant)

    # What the user sees

    @operation
    def messages(
        self,
        task_id: str,
        *,
        after: int | None = None,
        before: int | None = None,
        first: int | None = None,
        last: int | None = None,
    ) -> Statement[list[Message]]:
        """List messages, oldest first: all, or the `first` or `last` few between two positions."""
        page = {"after": after, "before": before, "first": first, "last": last}
        return many(Message, "list_messages", task_id=task_id, **page, tenant=self.tenant)

    @operation
    def changes(self, task_id: str, cursor: int = 0) -> Statement[Changes]:
        """Return what a live UI must redraw or remove since a cursor."""
        arguments = {"task_id": task_id, "after_seq": cursor, "tenant": self.tenant}
        return query("changes", arguments, lambda rows: _changes(rows, cursor))

    @operation
    def tasks(
        self, owner: str | None = None, *, before: Task | None = None, max_rows: int | None = None
    ) -> Statement[list[Task]]:
        """List conversations, latest first. Pass the last of a page as `before` for the next."""
        page = {"before_at": before.updated_at, "before_task": before.task_id} if before else {}
        return many(Task, "list_tasks", owner=owner, **page, max_rows=max_rows, tenant=self.tenant)

    @operation
    def tool_calls(self, task_id: str) -> Statement[list[ToolCall]]:
        """List each call's name and state."""
        return many(ToolCall, "list_tool_calls", task_id=task_id, tenant=self.tenant)

    @operation
    def reasoning(self, task_id: str) -> Statement[list[Reasoning]]:
        """List the readable reasoning."""
        return many(Reasoning, "list_reasoning", task_id=task_id, tenant=self.tenant)

    # The log

    @operation
    def usage(self, task_id: str) -> Statement[list[Usage]]:
        """List the model and tokens of each event that reports them."""
        return many(Usage, "list_usage", task_id=task_id, tenant=self.tenant)

    @operation
    def history(self, task_id: str, last: int | None = None) -> Statement[list[Event]]:
        """List the messages that are not hidden, as appended: no gate and no repair."""
        return query("history", {"task_id": task_id, "last": last, "tenant": self.tenant}, _events)

    @operation
    def events(
        self, task_id: str, after_seq: int = 0, *, max_rows: int | None = None
    ) -> Statement[list[Event]]:
        """List the log itself."""
        arguments = {
            "task_id": task_id,
            "after_seq": after_seq,
            "max_rows": max_rows,
            "tenant": self.tenant,
        }
        return query("list_events", arguments, _events)

    # For turnlog_admin, across tenants

    @operation
    def task_ids(
        self, after_task: str = "", *, max_rows: int | None = None
    ) -> Statement[list[str]]:
        """List a page of the ids of every tenant's tasks."""
        return many(str, "task_ids", after_task=after_task, max_rows=max_rows)

    @operation
    def verify(self, task_id: str | None = None) -> Statement[list[Difference]]:
        """List each place where a projection differs from a replay of the log: none when sound."""
        return many(Difference, "verify", task_id=task_id)

    @operation
    def rebuild(self, task_id: str) -> Statement[int]:
        """Replace a task's projections with a replay of its log. Returns its transcript rows."""
        return write(int, "rebuild", {"task_id": task_id})

    @operation
    def erase(self, task_id: str, *, max_rows: int | None = None) -> Statement[bool]:
        """Delete a task but for a tombstone. With `max_rows`, call again until it returns True."""
        return write(bool, "erase", {"task_id": task_id, "max_rows": max_rows})

    @operation
    def redact(self, task_id: str, seq: int) -> Statement[int]:
        """Hide an event and remove its text from the whole task. Returns the events scrubbed."""
        return write(int, "redact", {"task_id": task_id, "seq": seq})

    @operation
    def prune(
        self,
        task_id: str | None = None,
        *,
        traces_older_than: Duration | None = None,
        max_rows: int | None = None,
    ) -> Statement[int]:
        """Reclaim a batch of completed deltas, and of traces if given an age. Returns how many."""
        arguments = {"traces_older_than": traces_older_than, "max_rows": max_rows}
        return write(int, "prune", {"task_id": task_id, **arguments})

    @operation
    def status(self) -> Statement[Status]:
        """Return backlog, leases and sizes."""
        template = "SELECT CAST(to_json(r) AS text) FROM turnlog.status AS r"
        return Statement(template, {}, lambda rows: decoder(Status)(rows[0]))
