"""When jobs will start, and when backlogs will clear. Windows are long, so that the answers hold still."""

import asyncio
from dataclasses import replace

import pytest

from queuety_async import Job, SlowDown, acquire, steps
from queuety_async.admin import Holder, Limit, estimates
from queuety_async.admin.estimates import Backlog, Demand, Forecast, Waiters
from queuety_async.admin.fleet import Fleet
from queuety_async.middleware import ConcurrencyLimited, HonoursRetryAfter, RateLimited, ThrottlesExceptions
from tests.limits.test_acquire import lines_are, passes
from tests.support import eventually, has_counts, held_until, note, reaches, sql

from .test_overrides import fail, shown

HOUR = 3600


def hours(count):
    return pytest.approx(count * HOUR, abs=100)


class Call(Job):
    cost: int = 1
    is_slowed: bool = False

    def middleware(self):
        api = RateLimited(10, HOUR, "api", cost=self.cost)
        return [api, RateLimited(1, HOUR, "slow")] if self.is_slowed else [api]

    async def handle(self):
        pass


class Quick(Job):
    n: int

    def middleware(self):
        return [RateLimited(4, 1.5, "quick")]

    async def handle(self):
        note("start", n=self.n)


class Render(Job):
    held: bool = False

    def middleware(self):
        return [ConcurrencyLimited(2, "renderer")]

    async def handle(self):
        if self.held:
            await held_until()


class Plain(Job):
    held: bool = False

    async def handle(self):
        if self.held:
            await held_until()


class Sleeper(Job):
    async def handle(self):
        await steps.sleep("nap", HOUR)


async def starts(admin, ref):
    return (await admin.job(ref.id)).starts


async def clears(admin, key):
    return (await admin.limit(key)).limit.clears


async def use_up_the_api():
    assert await passes(RateLimited(10, HOUR, "api", cost=10))


async def test_a_backlog_goes_a_window_at_a_time_and_follows_an_override(app, admin):
    await use_up_the_api()
    refs = await app.dispatch_many([Call()] * 35)
    async with app.worker():
        await has_counts(app, waiting=35)
        assert [(await starts(admin, refs[n])).seconds for n in (0, 9, 10, 34)] == [*map(hours, (1, 1, 2, 4))]
        assert (await clears(admin, "api")).seconds == hours(4)
        assert (await admin.override_limit("api", 5)).clears.seconds == hours(7)


async def test_costs_count_and_so_does_the_room_that_they_cannot_use(app, admin):
    await use_up_the_api()
    await app.dispatch_many([Call(cost=4)] * 5)
    async with app.worker():
        await has_counts(app, waiting=5)
        assert (await clears(admin, "api")).seconds == hours(3)


async def test_a_small_tenant_waits_only_for_its_turns_and_for_higher_priorities(app, admin):
    await use_up_the_api()
    large = await app.dispatch_many([Call()] * 100, tenant="large")
    small = await app.dispatch_many([Call()] * 8, tenant="small")
    async with app.worker():
        await has_counts(app, waiting=108)
        assert [(await starts(admin, ref)).seconds for ref in (small[-1], large[-1])] == [hours(2), hours(11)]
        urgent = await app.dispatch_many([Call()] * 10, priority=1)
        await has_counts(app, waiting=118)
        assert [(await starts(admin, ref)).seconds for ref in (urgent[-1], small[-1])] == [hours(1), hours(3)]
        caller = asyncio.create_task(passes(RateLimited(10, HOUR, "api"), timeout=60))
        await lines_are(app, 4)
        detail = await admin.limit("api")
        caller.cancel()
    assert [(t.tenant, t.waiters, t.callers, t.first_job) for t in detail.tenants] == [
        ("large", 100, 0, large[0].id),
        (None, 10, 0, urgent[0].id),
        ("small", 8, 0, small[0].id),
        (None, 1, 1, None),
    ]


async def test_a_thousand_tenants_are_counted_as_a_few_are(app, admin):
    await use_up_the_api()
    refs = await asyncio.gather(*(Call().dispatch(tenant=str(n % 1005)) for n in range(1010)))
    async with app.worker():
        await has_counts(app, waiting=1010, timeout=90)
        detail = await admin.limit("api")
        assert (await starts(admin, refs[-1])).seconds == hours(101)
    assert (detail.tenant_count, detail.limit.waiters, detail.limit.clears.seconds) == (1005, 1010, hours(101))
    assert [each.waiters for each in detail.tenants] == [2] * 5 + [1] * 45


async def test_a_slower_limit_further_on_sets_the_pace(app, admin):
    await use_up_the_api()
    refs = await app.dispatch_many([Call(is_slowed=True)] * 10)
    async with app.worker():
        await has_counts(app, waiting=10)
        for estimate in await starts(admin, refs[-1]), await clears(admin, "api"):
            assert estimate.seconds == 9 * HOUR and "another limit" in estimate.basis


async def test_the_estimate_comes_true(app, admin, journal):
    refs = await app.dispatch_many([Quick(n) for n in range(16)])
    async with app.worker():
        await reaches(refs[-1], "waiting")
        note("asked")
        estimate = await starts(admin, refs[-1])
        (started,) = await journal.wait("start", n=15)
    assert started["at"] - journal("asked")[0]["at"] == pytest.approx(estimate.seconds, abs=1.4)


async def test_what_no_worker_may_run_has_no_estimate(app, admin):
    await use_up_the_api()
    ref = await Call().dispatch()
    async with app.worker():
        await reaches(ref, "waiting")
        await admin.pause("default")
        assert (await starts(admin, ref)).basis == "the queue 'default' is paused"
        await admin.resume("default")
    for estimate in await starts(admin, ref), await clears(admin, "api"):
        assert (estimate.seconds, estimate.basis) == (None, "no live worker serves the queue 'default'")


async def test_slots_free_up_as_fast_as_jobs_have_run_unless_their_holders_are_stuck(app, admin, journal, monkeypatch):
    async with app.worker(shutdown_grace=0):
        holders = await app.dispatch_many([Render(held=True)] * 2)
        await shown(admin, "Concurrency", used=2)
        await app.dispatch_many([Render()] * 21)
        await has_counts(app, processing=2, waiting=21)
        assert "has completed lately" in (await clears(admin, "renderer")).basis

        await admin.cancel([(earlier := await Render().dispatch(delay=HOUR)).id])
        ran = "UPDATE queuety.history SET status = 'completed', started_at = finished_at - $1 * interval '1 s'"
        await sql(app, ran, HOUR)
        assert (await earlier.info()).status == "completed"
        assert (await clears(admin, "renderer")).seconds == hours(11)

        await sql(app, ran, 0)
        monkeypatch.setattr(estimates, "STUCK_AFTER", 0)

        async def is_stuck():
            return (await clears(admin, "renderer")).seconds is None

        await eventually(is_stuck)
        assert f"job {holders[0].id} has held it" in (await clears(admin, "renderer")).basis


def test_one_stuck_holder_leaves_the_other_slots_and_a_caller_leaves_no_estimate():
    holders = [Holder(1, 1, 7, "render", running_for=500), Holder(1, 1, 8, "render", running_for=4)]
    limit = Limit("ConcurrencyLimited", "k", 2, None, None, 2, holders, 11, None, True, "full")
    backlog = Backlog([Waiters("default", "render", 11, 11, False, 0)])
    forecast, demand = Forecast(limit, backlog, Fleet([], []), {"render": 10}), Demand(11, 11, 0, False)
    assert forecast.serves(demand).seconds == 6 + 10 * 10
    assert "job 7 stays stuck" in forecast.serves(demand).basis
    by_caller = replace(forecast, limit=replace(limit, holders=[Holder(None, 2, None)]))
    assert by_caller.serves(demand).basis == "it is held by a caller of acquire()"


async def test_a_pause_has_an_end_and_a_throttle_has_none(app, admin):
    throttle, polite = ThrottlesExceptions(1, key="throttle"), HonoursRetryAfter("polite")
    await fail(throttle)
    with pytest.raises(SlowDown):
        async with acquire(polite):
            raise SlowDown(HOUR)
    waiters = [asyncio.create_task(passes(guard, timeout=60)) for guard in (throttle, polite)]
    await lines_are(app, 2)
    assert [(await clears(admin, key)).seconds for key in ("throttle", "polite")] == [None, hours(1)]
    for waiter in waiters:
        waiter.cancel()


async def test_a_pending_job_starts_when_it_is_due_or_at_its_queues_rate(app, admin, journal):
    later = await Plain().dispatch(delay=HOUR)
    assert (await starts(admin, later)).seconds is None
    async with app.worker(concurrency=1, shutdown_grace=0):
        assert (await starts(admin, later)).seconds == hours(1)
        await reaches(await Plain(held=True).dispatch(), "processing")
        refs = await app.dispatch_many([Plain()] * 30, tenant="large")
        small = await Plain().dispatch(tenant="small")
        assert "no job of its queue has ended" in (await starts(admin, refs[-1])).basis
        each_second = """INSERT INTO queuety.job_counts (at, queue, status, n)
            SELECT now() + n * interval '1 s', 'default', 'completed', 1 FROM generate_series(-70, 60) n"""
        await sql(app, each_second)
        assert [(await starts(admin, ref)).seconds for ref in (refs[-1], small)] == [31, 2]


async def test_a_sleeping_job_goes_on_when_its_sleep_ends(app, admin):
    async with app.worker():
        await reaches(ref := await Sleeper().dispatch(), "waiting")
        assert (await starts(admin, ref)).seconds == hours(1)
    assert (await starts(admin, ref)).seconds is None


async def test_a_job_that_will_expire_before_its_turn_is_told_so(app, admin):
    await use_up_the_api()
    refs = [await Call().dispatch(expires=seconds) for seconds in (600, 2 * HOUR)]
    async with app.worker():
        await has_counts(app, waiting=2)
        assert ["expires before" in (await starts(admin, ref)).basis for ref in refs] == [True, False]
