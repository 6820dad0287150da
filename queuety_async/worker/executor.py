"""Runs each claimed job in a task of its own, and hands its outcome to the completer."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from ..core.context import JobContext, running_job
from ..core.errors import Bury, Cancel, DatabaseError, Return, Skip, WorkerLost
from ..core.job import Job, Middleware, registry
from ..core.layers import layers_of
from ..core.logs import get_logger
from ..core.payload import decode
from ..core.propagation import Propagation
from ..limits.lines import Line, line_of, needs_of, stack_of
from ..middleware.pipeline import Pipeline
from ..postgres.connection import Connection
from . import sentry
from .completer import Completer, Entry
from .job_log import log_outcome
from .outcome import Outcome, decide
from .parker import Parker
from .run import EXPIRED, Run, Services
from .slots import Slots
from .tracebacks import format_error, log_error, stored_error
from .wire import NO_DETAILS, Claimed

log = get_logger("queuety_async.jobs")

Observer = Callable[[JobContext, Outcome, float], object]

MAX_LOSSES = 5


@dataclass(frozen=True)
class Settings:
    """What the app and the worker's options say about running a job."""

    concurrency: int
    job_timeout: float
    middleware: Sequence[Middleware]
    observers: Sequence[Observer]
    context: contextvars.Context
    """Each run has a copy of this."""
    propagation: Propagation


class Executor:
    def __init__(
        self, settings: Settings, services: Services, slots: Slots, completer: Completer, connection: Connection
    ) -> None:
        self.concurrency = settings.concurrency
        self.is_abandoned: Callable[[], bool] = lambda: False
        self._settings = settings
        self._services = services
        self._slots = slots
        self._completer = completer
        self._connection = connection
        self._parker = Parker(services.limiter, settings.middleware)
        self._loop = asyncio.get_running_loop()
        self._execute_in_scope = sentry.with_scopes(self._execute)

    def new_runs(self, jobs: Iterable[Claimed]) -> list[Run]:
        services, now = self._services, monotonic()
        return [Run(job, services, now) for job in jobs]

    def launch(self, run: Run) -> None:
        run.task = self._loop.create_task(self._execute_in_scope(run), context=self._settings.context.copy())

    def park_backlog(self, runs: list[Run]) -> list[Run]:
        """Park those of these jobs that are sure to meet a crowded gate, and return the rest."""
        if not self._services.limiter.is_crowded:
            return runs
        rest = []
        for run in runs:
            is_ordinary = run.details is NO_DETAILS and not run.interruptions
            if is_ordinary and (parked := self._settings.context.copy().run(self._parker.line_for, run)):
                self._end(run, parked[1], parked[0], 0)
            else:
                rest.append(run)
        return rest

    def give_back(self, run: Run, reason: str, delay: float | None = None) -> None:
        """Put back a job that has not begun, or that will not stop."""
        if run.task is None:
            run.release_all()
        self._completer.add(Entry(run, Outcome("returned", reason, delay=delay)))

    async def _execute(self, run: Run) -> None:
        running_job.set(run)
        began = monotonic()
        run.deadline = began + self._settings.job_timeout
        error: BaseException | None = None
        pipeline = None
        run.is_interruptible = True
        try:
            if run.interruptions or run.details is not NO_DETAILS:
                if run.details.context:
                    self._settings.propagation.restore(run.details.context)
                _check_that_it_may_run(run)
            run.job = job = decode(registry[run.name], run.payload)
            run.payload = ""
            run.layers = layers = layers_of(job, self._settings.middleware)
            pipeline = Pipeline(layers, run.call_handler, run) if layers else None
            if job.__blocking__:
                await self._services.threads.in_turn(run, pipeline.run if pipeline else run.call_handler, job)
            else:
                await (pipeline.run(job) if pipeline else run.call_handler(job))
        except BaseException as raised:  # Even SystemExit only fails its own job.
            if not self._loop.is_running():
                raise
            error = raised
        run.is_interruptible = False
        seconds = monotonic() - began
        if pipeline and not run.started:
            run.stopped_by = pipeline.stopped_by
        if error or run.interruptions:
            error = self._true_cause(run, error)
            if error and run.failure_callbacks:
                error = await run.reconsider(error)
        outcome = decide(run, error)
        line = self._line_for(run, outcome) if outcome.gate or run.details.line else None
        if run.completing or outcome.kind == "buried":
            outcome = await self._wind_up(run, outcome)
        self._end(run, outcome, line, seconds)
        del error, outcome  # An error's traceback refers to this frame, which only the cycle collector could free.

    def _true_cause(self, run: Run, error: BaseException | None) -> BaseException | None:
        if run.interruptions:
            if error is not run.interruptions[0]:
                run.interruptions[0].__cause__ = error  # Its traceback shows where the job was.
            return run.interruptions[0]
        if isinstance(error, asyncio.CancelledError) and self.is_abandoned():
            return Return("its worker shut down")
        return error

    def _line_for(self, run: Run, outcome: Outcome) -> Line | None:
        """The line that the job joins, if it waits. If it has left one that no longer fits the code, more follow."""
        line, declared = None, run.declared_gates()
        if outcome.gate is not None:
            lane = run.name, run.queue, run.priority, run.tenant
            needs = needs_of(run, outcome.gate)
            if run.kept_locks:
                needs = [need for need in needs if need[0].id not in run.kept_locks]
            line = line_of(lane, declared, needs, outcome.gate)
        if run.details.line is not None and (line or run.started):
            # A job may get past the step that it waited for, and then wait at another.
            is_same_wait = line and not (outcome.is_suspension and run.redeemed)
            stack = line.stack if line and is_same_wait else stack_of([*declared, *run.redeemed])
            if stack != run.details.stack:
                self._services.limiter.recheck(run.details.line)
        return line

    async def _wind_up(self, run: Run, outcome: Outcome) -> Outcome:
        """Do what must come before the outcome is recorded."""
        if run.completing:
            # If `complete()` left the row locked, recording the outcome would wait for it.
            with suppress(DatabaseError, asyncio.CancelledError):
                while (await self._connection.fetch("locked_jobs", [run.id]))[0][0]:
                    await asyncio.sleep(0.05)
        if outcome.kind == "buried" and outcome.error is not None:
            run.release_all()
            cut_short = await self._call_failed(run, outcome.error)
            if isinstance(cut_short, Return):
                return decide(run, cut_short)  # The job goes back, so that failed() has its run.
        return outcome

    async def _call_failed(self, run: Run, error: BaseException) -> Exception | None:
        """Runs before the burial is recorded, and so at least once. Returns what interrupted it, if anything."""
        if run.job is None or run.task is None or type(run.job).failed is Job.failed:
            return None
        with suppress(DatabaseError, asyncio.CancelledError):
            stops = await self._connection.fetch("runs_to_stop", [run.id], [run.claim], [True])
            if any(reason is None for _, reason in stops):
                return None
        while run.task.uncancel():
            pass
        run.interruptions, run.interrupted_at, run.is_interruptible = (), None, True
        run.is_being_buried = True
        run.deadline = monotonic() + self._settings.job_timeout
        try:
            if inspect.iscoroutinefunction(run.job.failed):
                await run.job.failed(error)
            else:
                await self._services.threads.in_turn(run, partial(self._services.threads.call, run.job.failed), error)
        except BaseException as raised:
            log_error("failed() of %s raised", run, raised)
            sentry.report(raised, logging.ERROR)
        run.is_interruptible = False
        return next(iter(run.interruptions), None)

    def _end(self, run: Run, outcome: Outcome, line: Line | None, seconds: float) -> None:
        """The outcome is handed over first, so that nothing in a user's log handler or observer can lose it."""
        run.is_over = True
        if run.slots or run.locks or run.prepaid:
            run.release_all()
        entry, trace = Entry(run, outcome, None, line), ""
        if outcome.error is not None:
            trace = format_error(outcome.error)
            entry.error = stored_error(outcome.error, run.attempt, trace)
        if run.asked_for_lock:
            # Whoever sees the job finished must find its lock free.
            self._services.locks.when_released(partial(self._completer.add, entry))
        else:
            self._completer.add(entry)
        if run.task is not None:
            self._slots.free(run, seconds)
        log_outcome(run, outcome, seconds, trace)
        for observer in self._settings.observers:
            try:
                observer(run, outcome, seconds)
            except Exception:
                log.exception("the observer %r failed", observer)
        run.job = run.result = run.task = run.journal = None


def _check_that_it_may_run(run: Run) -> None:
    details = run.details
    if run.interruptions:
        raise run.interruptions[0]
    if details.cancel_reason is not None:
        raise Cancel(details.cancel_reason)
    if run.has_expired:
        raise Skip(EXPIRED)
    if details.losses >= MAX_LOSSES:
        reason = f"worker lost {details.losses} times in a row"
        cause = WorkerLost(f"{reason}; the job may be crashing its process or using up its memory")
        # With one loss more, it is the job's failed(), or its mere construction, that kills workers.
        _bury(run, reason, cause, may_call_failed=details.losses == MAX_LOSSES)
    if details.deferred and run.retry_time_left <= 0:
        _bury(run, f"its retry_for ended after {details.deferrals:,} deferrals", None, may_call_failed=True)


def _bury(run: Run, reason: str, cause: Exception | None, *, may_call_failed: bool) -> None:
    if may_call_failed:
        with suppress(Exception):
            run.job = decode(registry[run.name], run.payload)
    raise Bury(reason) from cause
