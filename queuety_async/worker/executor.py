"""Runs each claimed job in a task of its own, and hands its outcome to the ledger."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from ..core.context import JobContext, running_job
from ..core.errors import Bury, DatabaseError, JobTimeout, WorkerLost
from ..core.job import Job, registry
from ..core.layers import layers_of
from ..core.payload import decode
from ..middleware.pipeline import Pipeline
from ..postgres.connection import Connection
from .ledger import Ledger
from .locks import AdvisoryLocks
from .outcome import Cancel, Outcome, Return, decide, format_error, report
from .run import Run
from .session import Session

if TYPE_CHECKING:
    import asyncpg

    from ..app import Queuety

log = logging.getLogger("queuety_async.jobs")

Observer = Callable[[JobContext, Outcome, float], object]

MAX_LOSSES = 5


class Executor:
    def __init__(
        self, app: Queuety, concurrency: int, job_timeout: float, link: Connection, session: Session, ledger: Ledger
    ) -> None:
        self.app = app
        self.concurrency = concurrency
        self.job_timeout = job_timeout
        self.session = session
        self.ledger = ledger
        self.locks = AdvisoryLocks(session, app.schema)
        self.running: dict[Run, asyncio.Task[None]] = {}
        self.on_free_slot: Callable[[], None] = lambda: None
        self.is_abandoned: Callable[[], bool] = lambda: False
        self._link = link
        self._loop = asyncio.get_running_loop()
        self._overrunning: set[Run] = set()

    def start(self, rows: Sequence[asyncpg.Record]) -> list[Run]:
        deadline = monotonic() + self.job_timeout
        runs = [Run(row, self, deadline) for row in rows]
        self.ledger.unrecorded.update(runs)
        for run in runs:
            self.running[run] = self._loop.create_task(self._execute(run))
        return runs

    async def _execute(self, run: Run) -> None:
        running_job.set(run)
        began = monotonic()
        error: BaseException | None = None
        pipeline = None
        run.stoppable = True
        try:
            if run.interruptions:
                raise run.interruptions[0]
            if run.losses >= MAX_LOSSES:
                raise _give_up_on(run)
            run.job = job = decode(registry[run.name], run.payload)
            run.layers = layers = layers_of(job, self.app.middleware)
            pipeline = Pipeline(layers, run.call_handler) if layers else None
            await (pipeline.run(job) if pipeline else run.call_handler(job))
        except BaseException as raised:  # Even SystemExit only fails its own job.
            if not self._loop.is_running():
                raise
            error = raised
        run.stoppable = False
        seconds = monotonic() - began
        if pipeline and not run.started:
            run.stopped_by = pipeline.stopped_by
        if run.interruptions:
            error = _true_cause(run.interruptions[0], error)
        elif isinstance(error, asyncio.CancelledError) and self.is_abandoned():
            error = Return("its worker shut down")
        outcome = decide(run, error)
        for slot in run.slots + run.locks:
            slot.release()

        if run.completing:
            await self._outlast_transaction(run)
        if outcome.kind == "buried" and outcome.error is not None:
            cut_short = await self._call_failed(run, outcome.error)
            if isinstance(cut_short, Return):
                outcome = decide(run, cut_short)  # The job goes back, so that failed() has its run.
        del self.running[run]
        self.on_free_slot()
        self._record(run, outcome, seconds)

    def _record(self, run: Run, outcome: Outcome, seconds: float) -> None:
        stored_error = report(run, outcome, seconds)
        if run.asked_for_lock:
            # Whoever sees the job finished must find its lock free.
            self.locks.when_released(self.ledger.record, run, outcome, stored_error)
        else:
            self.ledger.record(run, outcome, stored_error)
        for observer in self.app.observers:
            try:
                observer(run, outcome, seconds)
            except Exception:
                log.exception("the observer %r failed", observer)

    async def _outlast_transaction(self, run: Run) -> None:
        """If `complete()` left the row locked, recording the outcome would stall a whole batch."""
        with suppress(DatabaseError, asyncio.CancelledError):
            while (await self._link.fetch("is_locked", run.id))[0][0]:
                await asyncio.sleep(0.05)

    async def _call_failed(self, run: Run, error: BaseException) -> Exception | None:
        """Runs before the burial is recorded, and so at least once. Returns what interrupted it, if anything."""
        if run.job is None or type(run.job).failed is Job.failed:
            return None
        with suppress(DatabaseError, asyncio.CancelledError):
            if any(reason is None for _, reason in await self._link.fetch("audit", [run.id], [run.claim])):
                return None
        task = self.running[run]
        while task.uncancel():
            pass
        run.interruptions, run.overdue_since, run.stoppable = (), None, True
        run.deadline = monotonic() + self.job_timeout
        try:
            await run.job.failed(error)
        except BaseException as raised:
            log.error("failed() of %s raised\n%s", run, format_error(raised))
        run.stoppable = False
        return next(iter(run.interruptions), None)

    async def enforce_deadlines(self) -> float:
        """One timer serves every job, since nearly all of them finish long before `job_timeout`."""
        now = monotonic()
        soonest = now + min(self.job_timeout, 1)
        self._overrunning.intersection_update(self.running)
        for run in self.running:
            if run.deadline <= now:
                run.interrupt(JobTimeout(f"the job ran past the worker's job_timeout of {self.job_timeout:g} s"))
            elif run.deadline < soonest:
                soonest = run.deadline
            for limit in run.time_limits:
                limit.arm_if_near()
            if (run.overdue_since or run.time_limits) and run not in self._overrunning:
                overdue = max([now - (run.overdue_since or now), *(limit.overdue_for for limit in run.time_limits)])
                if overdue > 0.5:
                    self._overrunning.add(run)
                    log.warning(
                        "%s overran, and goes on %.1f s after it was cancelled; it keeps its locks",
                        run,
                        overdue,
                    )
        return max(soonest - now, 0.02)

    async def audit(self) -> None:
        """Stop the runs whose jobs have been cancelled, deleted or given to another worker."""
        runs = [run for run in self.running if run.stoppable]
        if runs:
            for n, reason in await self._link.fetch("audit", [r.id for r in runs], [r.claim for r in runs]):
                if reason is not None:
                    runs[n - 1].interrupt(Cancel(reason))
                elif not runs[n - 1].completing:
                    runs[n - 1].interrupt(Return("the job is no longer this worker's"))

    def give_back(self, reason: str, which: Callable[[Run], object] = bool) -> None:
        for run in filter(which, self.running):
            run.interrupt(Return(reason))


def _give_up_on(run: Run) -> Bury:
    reason = f"worker lost {run.losses} times in a row"
    # One loss more, and it is the job's failed(), or its mere construction, that kills workers.
    if run.losses == MAX_LOSSES:
        with suppress(Exception):
            run.job = decode(registry[run.name], run.payload)
    signal = Bury(reason)
    signal.__cause__ = WorkerLost(f"{reason}; the job may be crashing its process or using up its memory")
    return signal


def _true_cause(interruption: Exception, error: BaseException | None) -> Exception:
    if error is not interruption:
        interruption.__cause__ = error  # Its traceback shows where the job was.
    return interruption
