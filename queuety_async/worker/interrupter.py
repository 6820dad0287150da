"""Stops the runs that must stop: those past their deadlines, and those whose jobs were cancelled or taken."""

from __future__ import annotations

import asyncio
from time import monotonic

from ..core.errors import Cancel, JobTimeout, Return
from ..core.logs import get_logger
from ..core.service import Service
from ..postgres.connection import Connection
from .run import Run
from .session import SILENCE
from .slots import Slots

log = get_logger("queuety_async.jobs")

CHECK_EVERY = 5


class Interrupter:
    def __init__(self, slots: Slots, connection: Connection, job_timeout: float) -> None:
        self._slots = slots
        self._connection = connection
        self._job_timeout = job_timeout
        self._loop = asyncio.get_running_loop()
        self._overrunning: set[Run] = set()
        self._check_again = False
        self._checks = Service("checking for cancelled jobs", self._stop_unwanted)
        self.services = [self._checks, Service("enforcing job_timeout", self._enforce_deadlines)]

    def check_soon(self) -> None:
        """Word of a cancellation can overtake the answer to the claim, so it is followed by a second look."""
        self._check_again = True
        self._checks.wake()

    def on_blocked(self) -> float:
        """Called from the watchdog's thread. Returns when the job that blocks the loop is past its deadline."""
        task = asyncio.current_task(self._loop)
        run = next((run for run in self._slots.running.copy() if run.task is task), None)
        log.warning("%s is blocking the event loop, so no job can go on or be stopped", run or "something")
        return max(monotonic() + SILENCE, run.deadline if run else monotonic() + self._job_timeout)

    async def _stop_unwanted(self) -> float:
        again, self._check_again = self._check_again, False
        runs = [*self._slots.running, *self._slots.ready]
        if runs:
            columns = [run.id for run in runs], [run.claim for run in runs], [run.started for run in runs]
            for position, reason in await self._connection.fetch("runs_to_stop", *columns):
                run = runs[position - 1]
                if reason is not None:
                    run.interrupt(Cancel(reason))
                elif not run.completing:
                    run.interrupt(Return("the job is no longer this worker's"))
        return 0.25 if again else CHECK_EVERY

    async def _enforce_deadlines(self) -> float:
        """One timer serves every job, since nearly all of them finish long before `job_timeout`."""
        now = monotonic()
        soonest = now + min(self._job_timeout, 1)
        self._overrunning &= self._slots.running
        for run in self._slots.running:
            if run.deadline <= now:
                run.interrupt(JobTimeout(f"the job ran past the worker's job_timeout of {self._job_timeout:g} s"))
            elif run.deadline < soonest:
                soonest = run.deadline
            for limit in run.time_limits:
                limit.arm_if_near()
            if (run.interrupted_at or run.time_limits) and run not in self._overrunning:
                self._warn_if_overrunning(run, now)
        return max(soonest - now, 0.02)

    def _warn_if_overrunning(self, run: Run, now: float) -> None:
        overdue = max([now - (run.interrupted_at or now), *(limit.overdue_for for limit in run.time_limits)])
        if overdue > 0.5:
            self._overrunning.add(run)
            log.warning("%s overran, and goes on %.1f s after it was cancelled; it keeps its locks", run, overdue)
