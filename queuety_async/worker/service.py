"""`Worker`: starting, draining and stopping."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import TYPE_CHECKING, Self, TypedDict

import anyio

from ..core.checks import Duration, name_of, seconds_of, whole_number
from ..core.errors import DatabaseError
from ..core.job import registry
from .crew import Crew
from .outcome import Outcome

if TYPE_CHECKING:
    from ..app import Queuety

log = logging.getLogger("queuety_async")

MAX_CONCURRENCY = 100_000
# After the grace: for cancelled jobs to clean up, for their outcomes to be written, and to sign off.
CLEAN_UP_FOR, RECORD_FOR, LEAVE_FOR = 2.0, 2.0, 1.0


class WorkerOptions(TypedDict, total=False):
    """The keywords of `Queuety.worker`."""

    queues: Iterable[str] | None
    concurrency: int
    job_timeout: Duration
    shutdown_grace: Duration


class Worker:
    """Works in the background while its `async with` block runs, and opens its app if need be."""

    def __init__(
        self,
        app: Queuety,
        queues: Iterable[str] | None,
        concurrency: int,
        job_timeout: Duration,
        shutdown_grace: Duration,
    ) -> None:
        if isinstance(queues, str):
            raise TypeError(f"queues must be a list: write [{queues!r}]")
        self.app = app
        self.queues = None if queues is None else [name_of("queue", queue) for queue in queues]
        if self.queues == []:
            raise ValueError("queues must not be empty; None means every queue")
        self.concurrency = whole_number("concurrency", concurrency, 1, MAX_CONCURRENCY)
        self.job_timeout = seconds_of("job_timeout", job_timeout)
        self.shutdown_grace = seconds_of("shutdown_grace", shutdown_grace, allow_zero=True)
        self._crew: Crew | None = None
        self._closers = AsyncExitStack()
        self._hurried = False

    async def __aenter__(self) -> Self:
        if self._crew is not None:
            raise RuntimeError("this worker is already running: make another with app.worker()")
        self._hurried = False
        async with AsyncExitStack() as closers:
            await closers.enter_async_context(self.app)
            for hook in self.app.worker_hooks:
                await closers.enter_async_context(hook(self.app))
            crew = Crew(self.app, self.queues, self.concurrency, self.job_timeout)
            closers.push_async_callback(crew.close)
            await crew.session.connect()
            await self.app.db.check_isolation()
            crew.start()
            self._crew, self._closers = crew, closers.pop_all()
        log.info(
            "worker %s started with concurrency %d; queues: %s; jobs: %s",
            crew.session.id,
            self.concurrency,
            ", ".join(self.queues or ["all"]),
            ", ".join(sorted(registry)) or "none defined",
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stop claiming, wait for `shutdown_grace`, then cancel the rest and put them back."""
        crew, self._crew = self._crew, None
        assert crew is not None
        with anyio.CancelScope(shield=True):
            async with self._closers:
                try:
                    await self._let_jobs_finish(crew)
                finally:
                    await self._sign_off(crew)

    def hurry(self) -> None:
        """End the grace of this worker's shutdown now."""
        self._hurried = True

    async def drain(self) -> None:
        """Work until nothing that this worker could run is due, waiting or running, on any worker."""
        async with AsyncExitStack() as stack:
            if self._crew is None:
                await stack.enter_async_context(self)
            pause = 0.005
            while (crew := self._crew) is not None:
                if crew.ledger.unrecorded:
                    pause = 0.005
                else:
                    with suppress(DatabaseError):
                        ((has_work,),) = await self.app.db.fetch("has_work", list(registry), self.queues)
                        if not has_work and not crew.ledger.unrecorded:
                            return
                    pause = min(pause * 1.5, 0.25)
                await asyncio.sleep(pause)

    async def _let_jobs_finish(self, crew: Crew) -> None:
        crew.claimer.stop()
        if crew.executor.running:
            log.info("stopping; %d jobs have %g s to finish", len(crew.executor.running), self.shutdown_grace)
        await _until(lambda: not crew.ledger.unrecorded or self._hurried, self.shutdown_grace)

    async def _sign_off(self, crew: Crew) -> None:
        executor, ledger = crew.executor, crew.ledger
        executor.give_back("its worker shut down")
        await _until(lambda: not executor.running, CLEAN_UP_FOR)
        stubborn = list(executor.running)
        for run in stubborn:
            log.error("%s ignored its cancellation, and is put back while it still runs", run)
            ledger.record(run, Outcome("returned", "its worker shut down", delay=5), None)
        pumps = ledger.batcher, crew.claimer.batcher
        await _until(lambda: not ledger.unrecorded and all(batcher.is_idle for batcher in pumps), RECORD_FOR)
        if ledger.unrecorded:
            log.error("%d outcomes could not be written, so those jobs will run again", len(ledger.unrecorded))
        # With jobs still running, the worker is left to be rescued, which keeps their locks a little longer.
        if not stubborn:
            with suppress(DatabaseError, TimeoutError):
                async with asyncio.timeout(LEAVE_FOR):
                    await crew.leave()
        log.info("worker %s stopped", crew.session.id)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.005)
