import asyncio
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, ClassVar

from queuety_async import Job, Queuety, steps
from queuety_async.middleware import RateLimited, ThrottlesExceptions, Timeout, UniqueJob, WithoutOverlapping

from ..harness import Child, program
from . import KEYS, STEPS, PythonContender

NEVER_REACHED = 100_000_000
RUN = 50


class Plain(Job):
    number: int

    async def handle(self) -> None:
        Adapter.started(self.number)


class TwoGuards(Plain):
    def middleware(self):
        return [UniqueJob(key=f"job_{self.number}"), RateLimited(max=NEVER_REACHED, window=60, key="shared")]


class FiveGuards(Plain):
    def middleware(self):
        return [
            Timeout(seconds=60),
            UniqueJob(key=f"job_{self.number}"),
            WithoutOverlapping(key=f"job_{self.number}"),
            ThrottlesExceptions(key="shared"),
            RateLimited(max=NEVER_REACHED, window=60, key="shared"),
        ]


class TenantLimits(Plain):
    def middleware(self):
        return [
            RateLimited(max=NEVER_REACHED, window=60, key=f"tenant_{self.number % KEYS}"),
            RateLimited(max=NEVER_REACHED, window=60, key="shared"),
        ]


class InOrder(Plain, in_order="key_{key}"):
    key: int


class InterleavedLocks(Plain):
    def middleware(self):
        return [WithoutOverlapping(key=f"key_{self.number % KEYS}", wait=True)]


class LocksInRuns(Plain):
    def middleware(self):
        return [WithoutOverlapping(key=f"key_{self.number // RUN}", wait=True)]


class HotLock(Plain):
    """Within another layer, each job gets the lock through the database, as slow jobs and other workers' jobs do."""

    def middleware(self):
        return [Timeout(seconds=60), WithoutOverlapping(key="shared", wait=True)]


async def nothing() -> None:
    pass


class Stepped(Plain):
    async def handle(self) -> None:
        for step in range(STEPS):
            await steps.run(f"step {step}", nothing)
        Adapter.started(self.number)


JOBS = {
    "guarded": TwoGuards,
    "all-guards": FiveGuards,
    "tenant-limits": TenantLimits,
    "in-order": lambda number: InOrder(number=number, key=number % KEYS),
    "locks": InterleavedLocks,
    "lock-runs": LocksInRuns,
    "hot-lock": HotLock,
    "hot-key": lambda number: InOrder(number=number, key=0),
    "steps": Stepped,
}


class Adapter(PythonContender):
    package = "queuety-async"
    modes: ClassVar = {
        "plain": "concurrency 1,000, as in every mode but `defaults`",
        "defaults": "no settings",
        "command": "`queuety-async worker`, with a line for each job in a log file",
        "guarded": "`UniqueJob` (distinct keys) and `RateLimited` (one key)",
        "all-guards": "distinct lock keys, one limit key and one throttle key",
        "tenant-limits": "two `RateLimited` that are never reached",
        "in-order": "keys in rotation",
        "locks": "`WithoutOverlapping`, keys in rotation",
        "lock-runs": f"{RUN} jobs of one key, then {RUN} of the next",
        "hot-lock": "one key, within a `Timeout` so that the lock passes through the database",
        "hot-key": "one `in_order` key",
        "steps": f"{STEPS} calls of `steps.run`",
    }
    busy = "SELECT max(id) IS NOT NULL FROM queuety.live"
    queued = "SELECT count(*) FROM queuety.jobs WHERE status = 'pending'"
    succeeded = "SELECT count(*) FROM queuety.jobs WHERE status = 'completed'"

    @classmethod
    def start(cls, role: str, dsn: str, mode: str, **options: Any) -> AbstractAsyncContextManager[Child]:
        if (role, mode) != ("worker", "command"):
            return super().start(role, dsn, mode, **options)
        command = [sys.executable, "-m", "queuety_async", "worker", f"{__name__}_command:app", "--concurrency", "1000"]
        return program(command, options, QUEUETY_DSN=dsn)

    async def connect(self) -> None:
        self.job = JOBS.get(self.mode, Plain)
        self.app = Queuety(self.dsn)
        self.stack = AsyncExitStack()
        await self.stack.enter_async_context(self.app)

    async def install(self) -> None:
        """Opening the app has done it."""

    async def dispatch(self, number: int) -> None:
        await self.job(number=number).dispatch()

    async def dispatch_many(self, numbers: range) -> None:
        await self.app.dispatch_many([self.job(number=number) for number in numbers])

    async def work(self) -> None:
        async with self.app.worker() if self.mode == "defaults" else self.app.worker(concurrency=1000):
            await asyncio.Future()
