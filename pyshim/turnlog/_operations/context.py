"""What the model gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from turnlog._operations.base import Base, operation
from turnlog._operations.statement import Statement, many, one, query, write
from turnlog._shared.codec import decoder
from turnlog.models import (
    Context,
    Explanation,
    Format,
    Limits,
    RequestFacts,
    RequestPart,
    Snapshot,
)


@dataclass(frozen=True, slots=True)
class Trailer:
    key: str
    seq: int
    awaits_reply: bool
    system: Any = None
    system_key: str = "system"
    tools: Any = None
    tools_key: str = "tools"
    replaces: int | None = None
    cursor: str | None = None
    tokens: int | None = None
    exact: bool = True


_decode_list = decoder(list[Any])


def _context(rows: list[bytes], held: Context | None) -> Context:
    trailer = decoder(Trailer)(rows.pop())
    messages = []
    for start in range(0, len(rows), 32):  # pieces this small never need fresh pages of memory
        messages += _decode_list(b"[%b]" % b",".join(rows[start : start + 32]))
    beside = {trailer.system_key: trailer.system, trailer.tools_key: trailer.tools}
    fragment = {key: value for key, value in beside.items() if value is not None}
    return assembled(fragment, messages, trailer, held)


def assembled(
    fragment: dict[str, Any], messages: list[Any], trailer: Trailer, held: Context | None
) -> Context:
    """The context that an answer stands for, with what it left out because the caller holds it."""
    if held is not None and trailer.replaces is not None:
        fragment = dict(held.received)
        earlier = fragment[trailer.key]
        changed, messages = messages, earlier[: len(earlier) - trailer.replaces]
        messages += changed
    context = Context(fragment, **{trailer.key: messages})
    context.received = {**fragment, trailer.key: list(messages)}
    context.seq, context.cursor = trailer.seq, trailer.cursor
    context.awaits_reply = trailer.awaits_reply
    context.tokens, context.exact = trailer.tokens, trailer.exact
    return context


_WINDOW = (
    "task_id",
    "format",
    "last_turns",
    "max_bytes",
    "step",
    "max_tokens",
    "bytes_per_token",
    "limits",
)


class Contexts(Base):
    def _window(self, *values: Any) -> dict[str, Any]:
        return dict(zip(_WINDOW, values, strict=True), tenant=self.tenant)

    def _read(self, arguments: dict[str, Any], held: Context | None) -> Statement[Context]:
        template = "SELECT r.messages FROM turnlog.context_rows({}) AS r"
        return Statement(template, arguments, lambda rows: _context(rows, held))

    @operation
    def context(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
        held: Context | None = None,
        at_seq: int | None = None,
    ) -> Statement[Context]:
        """Return the request fragment. Given the one you hold, only what changed is sent."""
        arguments = self._window(
            task_id, format, last_turns, max_bytes, step, max_tokens, bytes_per_token, limits
        )
        arguments.update(cursor=None if held is None else held.cursor, at_seq=at_seq)
        return self._read(arguments, held)

    @operation
    def context_json(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
        at_seq: int | None = None,
    ) -> Statement[str]:
        """Return the request fragment as JSON text, each stored message byte for byte."""
        arguments = self._window(
            task_id, format, last_turns, max_bytes, step, max_tokens, bytes_per_token, limits
        )
        return query("context", {**arguments, "at_seq": at_seq}, lambda rows: rows[0].decode())

    @operation
    def seen(self, task_id: str, seq: int) -> Statement[Context]:
        """Return the request that the reply at `seq` was made from."""
        return self._read({"task_id": task_id, "seen_by": seq or 0, "tenant": self.tenant}, None)

    @operation
    def explain(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
        at_seq: int | None = None,
        seen_by: int | None = None,
    ) -> Statement[list[Explanation]]:
        """Say of each message whether the model gets it and, if not, why.

        The arguments are `context`'s, or `seen_by` is a reply's `seq`.
        """
        arguments = self._window(
            task_id, format, last_turns, max_bytes, step, max_tokens, bytes_per_token, limits
        )
        return many(Explanation, "explain", **arguments, at_seq=at_seq, seen_by=seen_by)

    @operation
    def explain_request(
        self,
        task_id: str,
        format: Format | None = None,
        last_turns: int | None = None,
        *,
        max_bytes: int | None = None,
        step: int | None = None,
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
        at_seq: int | None = None,
        seen_by: int | None = None,
    ) -> Statement[list[RequestPart]]:
        """List a request's parts with their events and repairs, then the calls left out of it."""
        arguments = self._window(
            task_id, format, last_turns, max_bytes, step, max_tokens, bytes_per_token, limits
        )
        return many(RequestPart, "explain_request", **arguments, at_seq=at_seq, seen_by=seen_by)

    @operation
    def explain_reply(self, task_id: str, seq: int) -> Statement[RequestFacts]:
        """Say how a reply's request was made, and how much of it the one before it shared."""
        return one(RequestFacts, "explain_reply", task_id=task_id, seq=seq, tenant=self.tenant)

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
        max_tokens: int | None = None,
        bytes_per_token: float | None = None,
        limits: Limits | None = None,
    ) -> Statement[Snapshot]:
        """Keep the context as it is now, under a name that can never hold another."""
        arguments = self._window(
            task_id, format, last_turns, max_bytes, step, max_tokens, bytes_per_token, limits
        )
        return write(Snapshot, "snapshot", {"name": name, **arguments})

    @operation
    def load_snapshot(self, task_id: str, name: str | None = None) -> Statement[Snapshot]:
        """Return a snapshot by name, or the latest, with how far behind it is."""
        return one(Snapshot, "load_snapshot", task_id=task_id, name=name, tenant=self.tenant)
