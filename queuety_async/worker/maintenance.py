"""The upkeep that every worker shares in. Each task is a service of its own, so one that fails stops no other."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from time import monotonic

from ..core.job import registry
from ..core.logs import get_logger
from ..core.service import Alarm, Service
from ..limits.lease import LEASE
from ..postgres.connection import Connection

log = get_logger("queuety_async")

MAINTAIN_EVERY = 10
PROMPTLY = 1
NEVER = 86_400
# Checking 100 lines makes 100 claims, which must leave time for the jobs that can run.
RECHECK_PAUSE = 0.05
WAITS_PAUSE = 0.02
PROMPT_TASKS = {
    "expire_jobs": "ending expired jobs",
    "continue_flows": "continuing flows",
}
_FIRST_LINE = -(2**63)


class Maintenance:
    def __init__(self, connection: Connection, queues: list[str] | None, retention: float | None) -> None:
        self._connection = connection
        self._queues = queues
        self._pause = min(MAINTAIN_EVERY, max(retention or MAINTAIN_EVERY, 0.5))
        self._dead: list[tuple[int, datetime]] = []
        self._deployed_at = monotonic()
        self._last_line: int | None = _FIRST_LINE
        self._rescue = Service("rescuing jobs", self._rescue_dead)
        self._recheck = Service("checking lines for changed limits", self._recheck_lines)
        self._outbox = Service("delivering the outbox", partial(self._step, "deliver_outbox", pause=PROMPTLY))
        self._sleepers = Service("waking jobs that sleep", self._wake_sleepers)
        self._waits = Alarm(self._look_at_waits)
        self._prompt = [
            self._outbox,
            self._sleepers,
            *(
                Service(activity, partial(self._step, query, pause=PROMPTLY))
                for query, activity in PROMPT_TASKS.items()
            ),
        ]
        self.gates = Service("maintaining gates", partial(self._step, "maintain_gates"))
        self.services = [
            self._rescue,
            self._recheck,
            self.gates,
            *self._prompt,
            Service("freeing dead callers' slots", self._forget_dead_holders),
            Service("compacting the counts of jobs", partial(self._step, "compact_job_counts")),
        ]
        if retention is not None:
            self.services.append(Service("pruning history", partial(self._step, "prune_history", retention)))

    def rescue(self, dead: list[tuple[int, datetime]]) -> None:
        """Give these workers up, each unless it has been heard from since the time beside it."""
        self._dead = dead
        if dead:
            self._rescue.wake()

    def catch_up(self) -> None:
        """Do now what is otherwise done each second."""
        for service in self._prompt:
            service.wake()

    def look_at_waits(self) -> None:
        """A suspended job may have to go on before the next second. One look serves all who ask for it meanwhile."""
        self._waits.set(WAITS_PAUSE)

    def _look_at_waits(self) -> None:
        self._outbox.wake()
        self._sleepers.wake()

    def recheck_lines(self) -> None:
        """A worker has come or gone, so the limits in the code may have changed."""
        self._deployed_at, self._last_line = monotonic(), _FIRST_LINE
        self._recheck.wake()

    async def _step(self, query: str, *args: object, pause: float | None = None) -> float:
        ((has_more,),) = await self._connection.fetch(query, *args)
        return 0.01 if has_more else pause or self._pause

    async def _wake_sleepers(self) -> float:
        ((next_in,),) = await self._connection.fetch("wake_sleepers")
        return PROMPTLY if next_in is None else min(max(float(next_in), WAITS_PAUSE), PROMPTLY)

    async def _rescue_dead(self) -> float:
        while self._dead:
            id, seen_at = self._dead.pop()
            ((returned,),) = await self._connection.fetch("rescue", id, seen_at)
            if returned is not None:
                log.warning("worker %d was lost; %d jobs go back in their queues", id, returned)
        return NEVER

    async def _forget_dead_holders(self) -> float:
        await self._connection.fetch("forget_dead_holders", LEASE)
        return 2

    async def _recheck_lines(self) -> float:
        deployed_at = self._deployed_at
        if self._last_line is not None:
            arguments = list(registry), self._queues, monotonic() - deployed_at, self._last_line
            ((last_line,),) = await self._connection.fetch("recheck_lines", *arguments)
            if self._deployed_at == deployed_at:
                self._last_line = last_line
        return NEVER if self._last_line is None else RECHECK_PAUSE
