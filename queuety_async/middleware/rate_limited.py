from __future__ import annotations

from functools import partial
from typing import Any

from ..core.checks import Duration, key_of, seconds_of, whole_number
from ..core.context import current_job
from ..core.gates import Gate, Wait, shared_gate
from ..core.job import Job, Next
from .pipeline import transparent


class RateLimitExceeded(Wait):
    """A `RateLimited` job found no free slot."""


class RateLimited:
    """Start at most `max` handlers in any `window` seconds, across all workers; the rest wait.

    `key` defaults to the job's name. With `spend_attempt`, a refusal is a failed attempt instead of a wait.
    """

    def __init__(self, max: int, window: Duration, key: str | None = None, *, spend_attempt: bool = False) -> None:
        self.max = whole_number("max", max)
        self.window = seconds_of("window", window)
        self.key = None if key is None else key_of("key", key)
        self.spend_attempt = spend_attempt

    def gate(self, job: Job) -> Gate:
        return shared_gate("RateLimited", self.key or job.__job__.name, limit=self.max, window=self.window)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        run = current_job()
        slot = await run.take(self.gate(job))
        if not slot:
            raise RateLimitExceeded(slot.gate, spend_attempt=self.spend_attempt)
        # The window opens when the handler starts, not when the slot was granted, so that no delay between
        # the two can bunch starts together. If it never starts, the slot goes back uncounted.
        run.on_start(partial(slot.release, count=True))
        with slot:
            return await next(job)
