"""The onion: order, short-circuits, and what layers may swallow."""

import asyncio
from contextvars import ContextVar

import pytest

from queuety_async import Defer, Job, Skip, current_job
from queuety_async.middleware import (
    BuryOn,
    ConcurrencyLimited,
    RateLimited,
    ThrottlesExceptions,
    UniqueJob,
    WithoutOverlapping,
)
from tests.support import counts, has_counts, reaches, sql


async def succeed():
    return "done"


def make_job(layers, work=succeed):
    class Layered(Job, backoff=0):
        n: int = 0

        def middleware(self):
            return layers(self) if callable(layers) else layers

        async def handle(self):
            return await work()

    return Layered


async def run(app, layers, work=succeed, **options):
    ref = await make_job(layers, work)().dispatch(**options)
    await app.worker().drain()
    return await ref.info()


def raising(error):
    async def work():
        raise error

    return work


async def swallow(job, next):
    try:
        await next(job)
    except Exception:
        return "swallowed"


async def test_the_first_layer_is_outermost_and_the_apps_wrap_them_all(app):
    class Trace:
        def __init__(self, name):
            self.name = name

        async def handle(self, job, next):
            events.append(f"{self.name} in")
            await next(job)
            events.append(f"{self.name} out")

    events = []
    app.middleware.append(Trace("app"))
    info = await run(app, [Trace("first"), Trace("second")])
    assert events == ["app in", "first in", "second in", "second out", "first out", "app out"]
    assert info.result == "done"


async def test_a_layer_that_does_not_call_next_skips_the_job_under_its_name(app):
    async def office_hours(job, next):
        pass

    class Maintenance:
        async def handle(self, job, next):
            pass

    infos = [await run(app, [swallow, layer]) for layer in (office_hours, Maintenance())]
    assert [(i.status, i.reason) for i in infos] == [("skipped", "office_hours"), ("skipped", "Maintenance")]


async def test_a_layer_may_catch_an_error_or_try_again(app):
    async def twice(job, next):
        await swallow(job, next)
        await next(job)

    async def second_time_lucky():
        calls.append(1)
        if len(calls) == 1:
            raise Defer(3600)

    calls = []
    assert (await run(app, [swallow], raising(ValueError()))).status == "completed"
    assert (await run(app, [twice, WithoutOverlapping("k"), UniqueJob()], second_time_lucky)).status == "completed"


async def test_a_swallowed_deferral_or_skip_still_counts(app):
    info = await run(app, [swallow], raising(Defer(3600)))
    assert (info.status, info.attempts) == ("pending", 0)
    assert (await run(app, [swallow], raising(Skip("stale")))).reason == "stale"
    job = make_job([swallow, RateLimited(1, 3600)])
    async with app.worker():
        await reaches(await job().dispatch(), "completed")
        await reaches(await job().dispatch(), "waiting")


async def test_bury_on_stores_the_real_error_and_leaves_the_rest_alone(app):
    info = await run(app, [BuryOn(LookupError)], raising(KeyError("sku")))
    assert (info.status, info.attempts, info.errors[0].type) == ("buried", 1, "KeyError")
    assert (await run(app, [BuryOn(LookupError)], raising(ValueError()))).attempts == 3
    assert (await run(app, [BuryOn(Exception)], raising(Defer(3600)))).status == "pending"


@pytest.mark.parametrize("error", [Defer(3600), Skip("no"), asyncio.CancelledError(), KeyError()], ids=repr)
async def test_only_the_chosen_failures_count_against_a_throttle(app, error):
    throttle = ThrottlesExceptions(1, on=OSError) if isinstance(error, KeyError) else ThrottlesExceptions(1)
    await run(app, [throttle], raising(error), max_attempts=1)
    assert (await run(app, [throttle])).status == "completed"


async def test_shutdown_does_not_count_against_a_throttle(app):
    ref = await make_job([ThrottlesExceptions(1)], asyncio.Event().wait)().dispatch()
    async with app.worker(shutdown_grace=0):
        await has_counts(app, processing=1)
    await ref.cancel()
    assert (await run(app, [ThrottlesExceptions(1)])).status == "completed"


@pytest.mark.parametrize("layer", [UniqueJob(), WithoutOverlapping(wait=True), RateLimited(1, 3600)], ids=type)
async def test_a_job_is_not_stopped_by_its_own_outer_layer(app, layer):
    app.middleware.append(layer)
    assert (await run(app, [layer])).status == "completed"


async def test_of_two_limits_on_one_key_and_window_the_stricter_holds(app):
    job = make_job([RateLimited(100, 3600), RateLimited(3, 3600)])
    await app.dispatch_many([job()] * 20)
    async with app.worker():
        await has_counts(app, completed=3, waiting=17)


async def test_one_instance_serves_many_jobs_at_once(app):
    class Remember:
        async def handle(self, job, next):
            value.set(job.n)
            await next(job)

    async def work():
        await barrier.wait()
        return value.get()

    value, barrier, shared = ContextVar("value"), asyncio.Barrier(50), [Remember(), ConcurrencyLimited(50)]
    job = make_job(lambda job: [*shared, UniqueJob(f"k{job.n}"), WithoutOverlapping(f"k{job.n}")], work)
    for _ in range(2):
        refs = await app.dispatch_many([job(n) for n in range(50)])
        await app.worker().drain()
        assert [await ref.result() for ref in refs] == list(range(50))


async def test_a_slot_that_a_layer_forgets_is_released_with_its_run(app):
    async def careless(job, next):
        assert await current_job().take(ConcurrencyLimited(1).gate(job))
        assert await current_job().try_lock(UniqueJob().gate(job))
        await next(job)

    assert [(await run(app, [careless])).status for _ in range(2)] == ["completed"] * 2
    assert await sql(app, "SELECT * FROM queuety.gates") == []


async def test_lock_holders_that_dispatch_use_up_no_pool(app):
    class Child(Job):
        async def handle(self):
            pass

    async def work():
        await barrier.wait()
        await Child().dispatch()

    barrier = asyncio.Barrier(500)
    job = make_job(lambda job: [UniqueJob(f"k{job.n}"), WithoutOverlapping(f"k{job.n}")], work)
    await app.dispatch_many([job(n) for n in range(500)])
    await app.worker(concurrency=500).drain()
    assert await counts(app) == {"completed": 1000}
