"""Runs one handler with no database, for a unit test."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from ..app import Queuety
from ..client.rows import NO_OPTIONS
from ..core.checks import cost_of
from ..core.context import JobContext, running_job
from ..core.info import Progress
from ..core.job import Job, Middleware, Returns, result_type
from ..core.payload import decode, decode_value, encode_value
from ..steps import functions
from ..steps.journal import Journal, timed_out

R = TypeVar("R")


class FakeRun(Generic[R]):
    """`await FakeRun(job).run()` calls the job's handler, with this as its `current_job()`. No middleware runs.

    Steps are kept in memory. Sleeps end at once, and children run in place. `steps` gives the results of steps that
    are taken to have finished, and `signals` the values of signals that have come. Any other signal times out.
    `state` is what the handler finds in `current_job().app.state`.
    """

    id, attempt, losses, deferrals, excused_failures, waited = 1, 1, 0, 0, 0, 0.0
    started, is_over, can_retry, may_be_skipped = True, False, True, False
    trace = timeout_error = stopped_by = threads = None
    layer_locks: frozenset[int] = frozenset()

    def __init__(
        self,
        job: Returns[R],
        *,
        steps: Mapping[str, Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        settings, payload = NO_OPTIONS.row(job, None)
        self.job = cast(Job, decode(type(job), payload))
        self.name, self.queue, self.max_attempts = settings.name, settings.queue, settings.max_attempts
        self.tenant = settings.tenant or ""
        self.app = Queuety()
        self.app.state = SimpleNamespace(**(state or {}))
        self.steps = dict(steps or {})
        """The result of each step that has finished. A second `run` replays them."""
        self.signals = dict(signals or {})
        self.sleeps: dict[str, float] = {}
        """The seconds that each sleep asked for."""
        self.children: list[Job] = []
        self.reports: list[Progress] = []
        """Every call of `progress`."""
        self.settled: dict[str, int] = {}
        """The latest cost that was settled for each key."""

    async def run(self) -> R:
        """Return or raise what the handler does."""
        self.journal = _MemoryJournal(self)
        token = running_job.set(cast(JobContext, self))
        try:
            is_async = inspect.iscoroutinefunction(self.job.handle)
            return cast(R, await (self.job.handle() if is_async else anyio.to_thread.run_sync(self.job.handle)))
        finally:
            running_job.reset(token)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        self.reports.append(Progress(done, total, message))

    def settle(self, key: str, cost: float) -> None:
        self.settled[key] = cost_of(cost)

    def check_cancelled(self) -> None:
        """Nothing cancels a fake run."""

    def for_this_thread(self) -> Self:
        return self


class _MemoryJournal(Journal):
    """Values are stored and read back as they would be for real, so one that could not be fails the test."""

    def __init__(self, run: FakeRun[Any]) -> None:
        super().__init__()
        self._run = run

    async def run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], layers: Sequence[Middleware]
    ) -> Any:
        self.use(name)
        is_async, kind = functions.describe(function)
        steps = self._run.steps
        try:
            value = steps[name] if name in steps else await functions.call(name, function, args, is_async)
        except BaseException:
            self.used_names.discard(name)
            raise
        text = functions.encode_result(name, value, kind)
        steps[name] = decode_value(kind, text)
        return decode_value(kind, text)

    async def sleep(self, name: str, seconds: float) -> None:
        self.use(name)
        self._run.sleeps[name] = seconds
        await asyncio.sleep(0)

    async def wait_for(self, name: str, timeout: float | None) -> Any:
        self.use(name)
        if name in self._run.signals:
            return decode_value(Any, encode_value(self._run.signals[name]))
        if timeout is None:
            raise AssertionError(f"the job would wait for ever for the signal {name!r}: pass it in signals=")
        raise timed_out(name)

    async def gather(self, name: str, jobs: list[Any]) -> list[Any]:
        self.use(name)
        if name not in self._run.steps:
            self._run.steps[name] = [await self._run_child(job) for job in jobs]
        return list(self._run.steps[name])

    async def _run_child(self, job: Any) -> Any:
        child: FakeRun[Any] = FakeRun(job, signals=self._run.signals)
        self._run.children.append(child.job)
        child.id = self._run.id * 1_000_000 + len(self._run.children)
        child.app, child.tenant = self._run.app, child.tenant or self._run.tenant
        kind = result_type(type(child.job))
        return decode_value(kind, encode_value(await child.run(), kind))
