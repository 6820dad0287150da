from __future__ import annotations

from typing import Any

from ..core.checks import key_of, whole_number
from ..core.context import current_job
from ..core.gates import Gate, Wait, shared_gate
from ..core.job import Job, Next
from .pipeline import transparent


class ConcurrencyLimited:
    """Run at most `max` jobs at a time per key, across all workers; the rest wait.

    `key` defaults to the job's name.
    """

    def __init__(self, max: int, key: str | None = None) -> None:
        self.max = whole_number("max", max)
        self.key = None if key is None else key_of("key", key)

    def gate(self, job: Job) -> Gate:
        return shared_gate("ConcurrencyLimited", self.key or job.__job__.name, limit=self.max)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        slot = await current_job().take(self.gate(job))
        if not slot:
            raise Wait(slot.gate)
        with slot:
            return await next(job)
