"""For turnlog_admin, across tenants."""

from __future__ import annotations

from turnlog._operations.base import ALL, All, Base, Duration, narrowed, operation
from turnlog._operations.statement import Statement, many, one, write
from turnlog._shared.codec import decoder
from turnlog.models import (
    Difference,
    Status,
)


class Admin(Base):
    @operation
    def task_ids(
        self, after_task: str = "", *, max_rows: int | None = None
    ) -> Statement[list[str]]:
        """List a page of the ids of every tenant's tasks."""
        return many(str, "task_ids", after_task=after_task, max_rows=max_rows)

    @operation
    def verify(self, task_id: str | All = ALL) -> Statement[list[Difference]]:
        """List each place where a projection differs from a replay of the log: none when sound."""
        return many(Difference, "verify", task_id=narrowed("task_id", task_id))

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
        task_id: str | All = ALL,
        *,
        traces_older_than: Duration | None = None,
        max_rows: int | None = None,
    ) -> Statement[int]:
        """Reclaim a batch of completed deltas, and of traces if given an age. Returns how many."""
        arguments = {"traces_older_than": traces_older_than, "max_rows": max_rows}
        return write(int, "prune", {"task_id": narrowed("task_id", task_id), **arguments})

    @operation
    def expire(
        self, idle_for: Duration, *, max_rows: int | None = None, only_tenant: str | All = ALL
    ) -> Statement[int]:
        """Delete the conversations in which nothing was said for that long. Returns how many.

        It reaches every tenant, unless it or the store is given one.
        """
        tenant = self.tenant if only_tenant is ALL else narrowed("only_tenant", only_tenant)
        return one(int, "expire", idle_for=idle_for, max_rows=max_rows, only_tenant=tenant)

    @operation
    def finish_upgrade(self, max_rows: int | None = None) -> Statement[bool]:
        """Bring some tasks up to date after an upgrade. Call it again until it returns True."""
        return one(bool, "finish_upgrade", max_rows=max_rows)

    @operation
    def status(self) -> Statement[Status]:
        """Return backlog, leases and sizes."""
        template = "SELECT CAST(to_json(r) AS text) FROM turnlog.status AS r"
        return Statement(template, {}, lambda rows: decoder(Status)(rows[0]))
