from __future__ import annotations

from typing import Any

from ..core.checks import key_of
from ..core.context import current_job
from ..core.errors import Skip
from ..core.gates import Gate, Wait
from ..core.job import Job, Next
from .pipeline import transparent

_RETRY_AFTER = 0.25


class UniqueJob:
    """Run one job at a time per key, under a PostgreSQL advisory lock, which dies with its worker.

    If the lock is held the job is skipped or, with `wait`, takes its turn. `key` defaults to the job's name.
    """

    def __init__(self, key: str | None = None, *, wait: bool = False) -> None:
        self.key = None if key is None else key_of("key", key)
        self.wait = wait

    def gate(self, job: Job) -> Gate:
        return Gate("UniqueJob", self.key or job.__job__.name, limit=1)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        run, gate = current_job(), self.gate(job)
        # The lock that a rescued job finds held may be its own, on a session that could not be ended.
        if not self.wait and not run.losses:
            lock = await run.try_lock(gate)
            if not lock:
                raise Skip(f"locked by another job: {gate}")
            with lock:
                return await next(job)

        # An advisory lock keeps no line, so those that wait for it queue at a gate.
        turn = await run.take(gate)
        if not turn:
            raise Wait(gate)
        with turn:
            lock = await run.try_lock(gate)
            if not lock:
                # The holder is a job that does not wait, and will not tell the gate when it is done.
                run.close(gate, _RETRY_AFTER)
                raise Wait(gate)
            with lock:
                return await next(job)
