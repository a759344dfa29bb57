"""One statement for all the turns that a worker holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from turnlog._operations.base import Base, Duration, operation
from turnlog._operations.statement import Json, Statement, many
from turnlog.models import Setback


class Beats(Base):
    @operation
    def beat(
        self, turns: Iterable[Mapping[str, Any]], lease: Duration | None = None
    ) -> Statement[list[Setback]]:
        """Store the turns' deltas and renew the leases that are due. List those that failed.

        Each turn has `task_id` and `attempt`, and may have `tenant`, `deltas`, `meta` and `seen`.
        """
        return many(Setback, "beat", turns=Json(list(turns)), lease=lease, tenant=self.tenant)
