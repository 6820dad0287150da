from __future__ import annotations

from ..core.checks import cost_of, key_of, whole_number
from ..core.gates import Gate
from ..core.job import Job
from ..limits.guard import Guard


class ConcurrencyLimited(Guard):
    """Run at most `max` jobs at a time per key, across all workers; the rest wait.

    With `cost`, the costs of those that run add up to at most `max`. `key` defaults to the job's name.
    """

    def __init__(self, max: int, key: str | None = None, *, cost: float = 1) -> None:
        self.max = whole_number("max", max)
        self.key = None if key is None else key_of("key", key)
        self.cost = cost_of(cost, self.max)

    def gate(self, job: Job | None) -> Gate:
        return Gate.cached("ConcurrencyLimited", self.key_for(job), limit=self.max)
