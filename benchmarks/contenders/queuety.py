import asyncio
from contextlib import AsyncExitStack
from typing import ClassVar

from queuety_async import Job, Queuety, steps
from queuety_async.middleware import RateLimited, ThrottlesExceptions, Timeout, UniqueJob, WithoutOverlapping

from . import STEPS, Contender

NEVER_REACHED = 100_000_000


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


async def nothing() -> None:
    pass


class Stepped(Plain):
    async def handle(self) -> None:
        for step in range(STEPS):
            await steps.run(f"step {step}", nothing)
        Adapter.started(self.number)


class Adapter(Contender):
    package = "queuety-async"
    modes: ClassVar = {
        "plain": "concurrency 1,000",
        "defaults": "no settings",
        "guarded": "concurrency 1,000, `UniqueJob` (distinct keys) and `RateLimited` (one key)",
        "all-guards": "concurrency 1,000, distinct lock keys, one limit key and one throttle key",
        "steps": "concurrency 1,000",
    }
    busy = "SELECT max(id) IS NOT NULL FROM queuety.live"
    queued = "SELECT count(*) FROM queuety.jobs WHERE status = 'pending'"
    succeeded = "SELECT count(*) FROM queuety.jobs WHERE status = 'completed'"

    async def connect(self) -> None:
        self.job = {"guarded": TwoGuards, "all-guards": FiveGuards, "steps": Stepped}.get(self.mode, Plain)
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
