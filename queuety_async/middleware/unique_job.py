from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..core.checks import key_of
from ..core.context import current_job
from ..core.errors import Skip
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job, Next
from ..limits.guard import Guard, Scope
from .pipeline import transparent

_RETRY_AFTER = 0.25


class UniqueJob(Guard):
    """Run one job at a time per key, under a PostgreSQL advisory lock, which dies with its worker.

    If the lock is held the job is skipped or, with `wait`, takes its turn. `key` defaults to the job's name.
    An advisory lock keeps no line, so those that wait for it queue at a gate first.
    """

    def __init__(self, key: str | None = None, *, wait: bool = False) -> None:
        self.key = None if key is None else key_of("key", key)
        self.wait = wait
        self.joins_others = bool(wait) and type(self).handle is UniqueJob.handle

    def gate(self, job: Job | None) -> Gate:
        return Gate("UniqueJob", self.key_for(job), limit=1)

    @transparent
    async def handle(self, job: Job, next: Next) -> Any:
        run = current_job()
        # The lock that a rescued job finds held may be its own, on a session that could not be ended.
        if not self.wait and run.may_be_skipped:
            lock = await run.try_lock(self.gate(job))
            if lock:
                with lock:
                    return await next(job)
            if lock.taken:
                raise Skip(f"locked by another job: {lock.gate}")
        return await super().handle(job, next)

    def admitted(self, slot: Slot, holder: Holder) -> Scope:
        return _advisory_lock(slot.gate, holder)


@asynccontextmanager
async def _advisory_lock(gate: Gate, holder: Holder) -> AsyncIterator[None]:
    lock = await holder.try_lock(gate)
    if not lock:
        # The holder is a job that does not wait, and will not tell the gate when it is done.
        holder.close(gate, _RETRY_AFTER)
        raise Wait(gate)
    with lock:
        yield
