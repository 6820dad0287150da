import asyncio

import pytest

from queuety_async import ConfigurationError, Job, SlowDown, acquire, current_job
from queuety_async.middleware import CircuitBreaker, HonoursRetryAfter, RateLimited, UniqueJob, WithoutOverlapping
from queuety_async.testing import drain


class Hourly(Job):
    async def handle(self) -> int:
        async def call():
            async with acquire(RateLimited(1, 3600, "api")):
                return 1

        return await call() + sum(await asyncio.gather(call(), call()))


class SlowedDown(Job, max_attempts=1):
    def middleware(self):
        return [HonoursRetryAfter("api"), RateLimited(2, 3600, "api", adaptive=True)]

    async def handle(self) -> None:
        if next(current_job().app.state.refusals, False):
            raise SlowDown(3000)


async def test_acquire_passes_under_the_fake_and_still_checks_its_input(fake_queue):
    guards = RateLimited(1, 3600, "k"), WithoutOverlapping("k"), UniqueJob("k"), CircuitBreaker("k")
    for _ in range(3):
        async with acquire(*guards, timeout=0) as permit:
            permit.settle("k", 5)
            with pytest.raises(LookupError):
                permit.settle("other", 5)
    with pytest.raises(SlowDown):
        async with acquire(HonoursRetryAfter("k"), *guards):
            raise SlowDown(60)
    with pytest.raises(ConfigurationError, match="needs a key"):
        acquire(RateLimited(1, 1))


async def test_drain_skips_the_waits_of_blocks(queuety):
    refs = await queuety.dispatch_many([Hourly(), Hourly()])
    await drain(queuety)
    assert [await ref.result() for ref in refs] == [3, 3]


async def test_drain_skips_the_pauses_that_an_api_asks_for(queuety):
    queuety.state.refusals = iter([True] * 2)
    await queuety.dispatch_many([SlowedDown()] * 3)
    await drain(queuety)
    assert (await queuety.stats())["default"]["completed"] == 3
