"""Stands in for the database behind `acquire`, under the fake. The guards and the permit are the real ones."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from time import monotonic

from ..core.gates import FREE, Gate, GateState, Slot
from ..limits.callers import Callers
from ..limits.limiter import Limiter
from ..limits.requests import Need


class _PassingLimiter(Limiter):
    async def take(self, needs: Sequence[Need], priority: int, handover_class: str | None = None) -> list[Slot]:
        return [Slot(gate, FREE, cost, monotonic()) for gate, cost in needs]

    def look(self, gate: Gate) -> asyncio.Future[GateState]:
        (future := self._new_future()).set_result(GateState())
        return future


class PassingCallers(Callers):
    """Grants whatever is asked, and sends nothing."""

    def __init__(self) -> None:
        self.is_closed = False
        self.limiter = _PassingLimiter(lambda: None)
        self.lock_holders = set()

    @property
    def is_trusted(self) -> bool:
        return True

    async def is_advisory_lock_free(self, gate: Gate) -> bool:
        return True
