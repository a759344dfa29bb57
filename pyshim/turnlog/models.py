"""What the store returns. Each field is a column of the SQL function or view behind it."""

from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Literal, TypedDict

Format = Literal[
    "openai_chat",
    "openai_responses",
    "anthropic",
    "gemini",
    "bedrock",
    "openai_compatible",
    "ai_sdk",
]
StoredFormat = Literal[Format, "pydantic_ai", "langchain"]
"""A `Format`, or a framework's, which `context` reads but cannot write."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """Where an append landed: its first and last event, and the turn of the last."""

    task_id: str
    turn_id: str
    first_seq: int
    seq: int


@dataclass(frozen=True, slots=True)
class Claim:
    """A turn to answer. Pass `attempt` with every write."""

    task_id: str
    turn_id: str
    attempt: int
    tenant: str
    claims: int
    lease_until: datetime
    meta: Any = None
    """The question's."""
    traceparent: str | None = None
    alone: bool = False
    """It may be what kills its workers, so run no other turn in the same process meanwhile."""
    more: bool = field(default=False, compare=False)
    """Other work may be due, so it is worth claiming again at once."""


@dataclass(frozen=True, slots=True)
class Message:
    """One row of what the user sees. `position` identifies and orders it."""

    position: int
    seq: int
    turn_id: str
    role: str
    content: str
    status: str
    delivery_status: str | None
    turn_ending: str | None
    attachments: Any
    interactions: Any
    message_type: str | None
    gated: bool
    summarised: bool
    created_at: datetime
    annotations: list[Any] | None = None
    finish: str | None = None
    """`length` on a reply that was cut off, and `refusal` on one that was refused."""


@dataclass(frozen=True, slots=True)
class Changes:
    """Rows to redraw, positions to remove, and the cursor to ask with next."""

    redraw: list[Message]
    remove: list[int]
    cursor: int


@dataclass(frozen=True, slots=True)
class Task:
    """One entry of the conversation list."""

    task_id: str
    owner: str | None
    title: str | None
    details: Any
    created_at: datetime
    updated_at: datetime
    last_seq: int
    preview: str | None


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call's name and state, without its payload."""

    position: int
    seq: int
    turn_id: str
    name: str
    state: str
    result_seq: int | None
    created_at: datetime
    call: str
    approval: Literal["asked", "approved", "denied"] | None
    dispatched: bool
    handed_off: bool


@dataclass(frozen=True, slots=True)
class OpenCall:
    """A call with no result. Name it by `call`."""

    call: str
    turn_id: str
    name: str
    arguments: Any
    """A dict, or a `str` if what the model wrote is no JSON object."""
    approval: Literal["asked", "approved"] | None
    dispatched: bool
    provider_id: str | None
    handed_off: bool = False


@dataclass(frozen=True, slots=True)
class Setback:
    """A turn whose part of a `beat` did not go through."""

    task_id: str | None
    attempt: int | None
    outcome: Literal["lost", "locked", "refused"]
    problem: str | None


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Readable reasoning, from a message or from deltas."""

    position: int
    seq: int
    turn_id: str
    content: str
    streamed: bool
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Call(ToolCall):
    """A call in the feed. Unless payloads were asked for, it has arguments only while it waits."""

    arguments: Any
    output: str | None


@dataclass(frozen=True, slots=True)
class TurnState:
    """How far a turn has come."""

    turn_id: str
    delivery_status: str | None
    ending: str | None
    waits_for: str | None = None
    due_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Extension:
    """Text to add to a row's content, after taking back its last `drop` characters."""

    text: str
    drop: int = 0

    def added_to(self, content: str) -> str:
        """Return the row's new content."""
        return content[: len(content) - self.drop] + self.text


@dataclass(frozen=True, slots=True)
class Removal:
    """The rows of the part's kind are gone, from its position through this one."""

    through: int


@dataclass(frozen=True, slots=True)
class Part:
    """One change at a position: the row that is now there, text added to it, or its removal."""

    kind: str
    position: int
    data: Message | Call | Reasoning | TurnState | Extension | Removal


@dataclass(frozen=True, slots=True)
class Feed:
    """Parts to apply in order, and the cursor to ask with next."""

    parts: list[Part]
    cursor: int


@dataclass(frozen=True, slots=True)
class Usage:
    """What one response cost. The input includes the cached tokens, and the output reasoning."""

    seq: int
    turn_id: str
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    usage: Any
    cached_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    task_id: str
    owner: str | None
    day: date
    root_task_id: str


@dataclass(frozen=True, slots=True)
class Hit:
    """A message that a search found."""

    task_id: str
    position: int
    snippet: str
    seq: int
    turn_id: str
    role: str
    title: str | None
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Subtask:
    """A sub-agent's task, and the call that it is listed under."""

    task_id: str
    call: str
    turn_id: str
    position: int
    title: str | None


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or file that came inside a message."""

    name: str | None
    media_type: str
    content: bytes


@dataclass(frozen=True, slots=True)
class Version:
    """One version of a turn, and whether it is the one shown."""

    turn_id: str
    current: bool


@dataclass(frozen=True, slots=True)
class QueueEntry:
    """A turn that is scheduled, or was submitted and has not ended."""

    task_id: str
    turn_id: str
    delivery_status: str
    worker: str | None
    attempt: int | None
    claims: int
    pending_since: datetime | None
    lease_until: datetime | None
    since: datetime
    waits_for: str | None = None
    due_at: datetime | None = None
    claimed_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """One row of the log, as it was sent."""

    seq: int
    event_id: str | None
    turn_id: str
    event_type: str
    format: str | None
    data: Any
    meta: Any
    attempt: int | None
    created_at: datetime


@dataclass(frozen=True, slots=True)
class Stored:
    """An event as a framework may load it. `data` is None if it is redacted or gated."""

    seq: int
    turn_id: str
    event_type: str
    key: str | None
    format: str | None
    data: Any
    meta: Any
    rewound: bool
    retraction: Any
    placeholder: str | None


@dataclass(frozen=True, slots=True)
class Records:
    """Records by key and events by seq, as of `seq`. If `stale`, earlier reads no longer hold."""

    seq: int
    cursor: str | None
    stale: bool
    records: list[Stored]
    events: list[Stored]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A context as it once was, and how far the log has moved on."""

    name: str
    format: str | None
    seq: int
    sha256: str
    created_at: datetime
    events_behind: int
    turns_behind: int
    context: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Explanation:
    """Whether the model gets a message. `reason` is None if it gets it as the user sees it."""

    position: int
    seq: int
    turn_id: str
    role: str
    sent: bool
    reason: str | None
    explanation: str | None


@dataclass(frozen=True, slots=True)
class RequestPart:
    """A part of a request, and where it came from; or a call that is not `sent`, and why."""

    item: int | None
    sent: bool
    seq: int | None
    position: int | None
    call: str | None
    role: str
    kind: str
    name: str | None
    text: str | None
    media: list[dict[str, Any]] | None
    reason: str | None
    explanation: str | None


@dataclass(frozen=True, slots=True)
class RequestFacts:
    """How a reply's request was made, and how much of it the request before it shared."""

    exact: bool
    seq: int
    format: str
    last_turns: int | None
    max_bytes: int | None
    step: int | None
    max_tokens: int | None
    bytes_per_token: float | None
    tokens: int | None
    items: int
    bytes: int
    previous_reply: int | None
    previous_exact: bool | None
    shared_items: int | None
    shared_bytes: int | None
    broken_by: str | None


class Limits(TypedDict, total=False):
    """How much media a request may have, in place of its format's limits. None lifts one."""

    images: int | None
    documents: int | None
    bytes: int | None


@dataclass(frozen=True, slots=True)
class Difference:
    """A place where a projection is not what the log says."""

    task_id: str
    projection: str
    key: str
    problem: str
    columns: list[str]


@dataclass(frozen=True, slots=True)
class Status:
    """Backlog, leases and sizes of the whole database."""

    revision: str
    pending: int
    oldest_pending_at: datetime | None
    leased: int
    expired_leases: int
    waiting: int
    outcome_unknown: int
    log_bytes: int
    projection_bytes: int
    postponed: int
    scheduled: int
    longest_running_since: datetime | None
    longest_running_task: str | None


class Context(dict[str, Any]):
    """A request fragment, for `**context`. Pass it back as `held` to be sent only what changed."""

    __slots__ = ("awaits_reply", "cursor", "exact", "received", "seq", "tokens")

    seq: int
    """The last event that it reflects."""
    awaits_reply: bool
    """False if it ends in a finished reply, so that the model has nothing to answer."""
    tokens: int | None
    """The estimate of its size, if it was read with `max_tokens`."""
    exact: bool
    """False if it is `seen` of a reply that named no request, and so a reconstruction."""
    cursor: str | None
    received: dict[str, Any]
    """The fragment with a list of its own, so that a caller may add to or cut the other."""


Action = Literal["run", "reply", "complete", "stop"]


@dataclass(frozen=True, slots=True)
class Next:
    """What a worker does next: `run` the calls, `reply` to the context, `complete` or `stop`."""

    action: Action
    reason: str | None
    """Why it stops: completed, failed, cancelled, waiting, lost or deleted."""
    claim: Claim | None
    """The claim in force, which is new after a steering message. None if it stops."""
    calls: list[OpenCall]
    context: Context | None
    more: bool = field(default=False, compare=False)
    """It stops, and that may have made another turn claimable."""
