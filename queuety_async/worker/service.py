"""`Worker`: starting, draining and stopping."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, suppress
from time import monotonic
from typing import NoReturn, Self, TypedDict

import anyio

from ..core.checks import Duration, name_of, seconds_of, whole_number
from ..core.errors import DatabaseError
from ..core.job import registry
from ..core.logs import get_logger
from ..postgres.compatibility import OutdatedRelease
from .hooks import SetVariables
from .runtime import Host, Runtime
from .thread_pool import DEFAULT_THREADS, MAX_THREADS

log = get_logger("queuety_async")

MAX_CONCURRENCY = 100_000
# After the grace: for cancelled jobs to clean up, for their outcomes to be written, and to sign off.
CLEAN_UP_FOR, RECORD_FOR, LEAVE_FOR = 2.0, 2.0, 1.0


class WorkerOptions(TypedDict, total=False):
    """The keywords of `Queuety.worker`."""

    queues: Iterable[str] | None
    concurrency: int
    job_timeout: Duration
    shutdown_grace: Duration
    threads: int


class Worker:
    """Works in the background while its `async with` block runs, and opens its app if need be.

    If a newer release makes an incompatible change to the schema, the worker logs that, and stops as at a shutdown.
    """

    def __init__(
        self,
        app: Host,
        queues: Iterable[str] | None,
        concurrency: int,
        job_timeout: Duration,
        shutdown_grace: Duration,
        threads: int = DEFAULT_THREADS,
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
        self.threads = whole_number("threads", threads, 1, MAX_THREADS)
        self._runtime: Runtime | None = None
        self._is_entered = False
        self._closers = AsyncExitStack()
        self._hurried = False
        self._outdated: OutdatedRelease | None = None
        self._retiring: asyncio.Task[None] | None = None
        self._has_retired = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("this worker is already running: make another with app.worker()")
        self._hurried, self._outdated, self._retiring, self._has_retired = False, None, None, asyncio.Event()
        async with AsyncExitStack() as app_closer, AsyncExitStack() as closers:
            await app_closer.enter_async_context(self.app)
            # Later hooks and the jobs see the variables that a hook sets. The code around the worker does not.
            with ExitStack() as undo:
                for hook in self.app.worker_hooks:
                    if isinstance(variables := await closers.enter_async_context(hook(self.app)), SetVariables):
                        variables.apply(undo)
                runtime = Runtime(
                    self.app, self.queues, self._usable_concurrency(), self.job_timeout, self.threads, self._retire
                )
            closers.push_async_callback(runtime.close)
            await runtime.start()
            self._runtime, self._closers = runtime, closers.pop_all()
            self._is_entered = True
            app_closer.pop_all()
        log.info(
            "worker %s started with concurrency %d; queues: %s; jobs: %s",
            runtime.session.id,
            runtime.slots.concurrency,
            ", ".join(self.queues or ["all"]),
            ", ".join(sorted(registry)) or "none defined",
        )
        return self

    def _usable_concurrency(self) -> int:
        """Jobs that could only wait here for a thread are better left to other workers."""
        all_block = registry and all(job.__blocking__ for job in registry.values())
        return min(self.concurrency, self.threads) if all_block else self.concurrency

    async def __aexit__(self, *_: object) -> None:
        """Stop claiming, wait for `shutdown_grace`, then cancel the rest and put them back."""
        self._is_entered = False
        with anyio.CancelScope(shield=True):
            try:
                await (self._retiring or self._stop())
            finally:
                await self.app.__aexit__(None, None, None)

    async def _stop(self) -> None:
        runtime, self._runtime = self._runtime, None
        assert runtime is not None
        async with self._closers:
            try:
                await self._let_jobs_finish(runtime)
            finally:
                await self._sign_off(runtime)

    def _retire(self, error: OutdatedRelease) -> None:
        """Stop without waiting for the host to leave the block. The app stays open for the host."""
        if not error.is_pending:
            self.hurry()  # Its jobs have been taken from it, and their outcomes can no longer be written.
        if self._runtime is None or self._outdated is not None:
            return
        log.error("worker %s is stopping, since %s", self._runtime.session.id, error)
        self._outdated = error
        self._retiring = asyncio.create_task(self._stop(), name="queuety-worker-stop")
        self._retiring.add_done_callback(lambda _: self._has_retired.set())

    async def wait(self) -> NoReturn:
        """Wait, inside the block, until an upgrade of the schema stops the worker. Then raise `ConfigurationError`."""
        await self._has_retired.wait()
        assert self._outdated is not None
        raise self._outdated

    def hurry(self) -> None:
        """End the grace of this worker's shutdown now."""
        self._hurried = True

    async def drain(self) -> None:
        """Work until nothing that this worker could run is due, waiting or running, on any worker.

        Raises `ConfigurationError` if an upgrade of the schema stops the worker first.
        """
        async with AsyncExitStack() as stack:
            if not self._is_entered:
                await stack.enter_async_context(self)
            pause = 0.005
            while (runtime := self._runtime) is not None:
                if runtime.unrecorded:
                    pause = 0.005
                else:
                    with suppress(DatabaseError):
                        ((has_work,),) = await self.app.client.db.fetch("has_work", list(registry), self.queues)
                        if not has_work and not runtime.unrecorded:
                            return
                    pause = min(pause * 1.5, 0.25)
                await asyncio.sleep(pause)
            if self._outdated is not None:
                await self.wait()

    async def _let_jobs_finish(self, runtime: Runtime) -> None:
        runtime.stop_claiming()
        if runtime.slots.running:
            log.info("stopping; %d jobs have %g s to finish", len(runtime.slots.running), self.shutdown_grace)
        await _until(lambda: not runtime.unrecorded or self._hurried, self.shutdown_grace)

    async def _sign_off(self, runtime: Runtime) -> None:
        runtime.slots.interrupt_all("its worker shut down")
        await _until(lambda: not runtime.slots.running, CLEAN_UP_FOR)
        stubborn = list(runtime.slots.running)
        for run in stubborn:
            log.error("%s ignored its cancellation, and is put back while it still runs", run)
            runtime.executor.give_back(run, "its worker shut down", delay=5)
        await _until(lambda: not runtime.unrecorded and runtime.exchange.is_idle, RECORD_FOR)
        if runtime.unrecorded:
            log.error("%d outcomes could not be written, so those jobs will run again", len(runtime.unrecorded))
        # With jobs still running, the worker is left to be rescued, which keeps their locks a little longer.
        if not stubborn:
            with suppress(DatabaseError, TimeoutError):
                async with asyncio.timeout(LEAVE_FOR):
                    await runtime.leave()
        log.info("worker %s stopped", runtime.session.id)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.005)
