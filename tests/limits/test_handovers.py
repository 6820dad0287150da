"""Short jobs on one worker pass a lock between them. It still excludes, and nobody is kept waiting for long."""

import asyncio
from collections import Counter

import pytest

from queuety_async import Job, current_job, steps
from queuety_async.limits import handovers
from queuety_async.middleware import ConcurrencyLimited, RateLimited, Timeout, UniqueJob, WithoutOverlapping
from tests.support import eventually, has_counts, reaches, sql

from .limited import Limited, claims, hold


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine is, no wait counts as long. It returns the options of a worker with time for that."""
    for name in "TERM", "SHORT_WAIT", "PATIENCE":
        monkeypatch.setattr(handovers, name, 600)
    return {"job_timeout": 100_000}


def lock(key="k"):
    return WithoutOverlapping(key, release_after=100_000, wait=True)


async def test_runs_of_short_jobs_are_claimed_once_and_start_in_order(app, state, patient):
    state.layers = lambda job: [lock(f"key {job.tag // 50}")]
    await app.dispatch_many([Limited(n) for n in range(1000)])
    await app.worker(**patient).drain()
    assert await claims(app) < 1200  # A slow machine may give back some that it claimed ahead.
    assert sorted(state.starts) == list(range(1000))
    assert [n for n in state.starts if n < 50] == list(range(50))


@pytest.mark.parametrize("guard", [lock, lambda key: UniqueJob(key, wait=True), lambda key: ConcurrencyLimited(1, key)])
async def test_it_excludes_across_workers_and_beside_a_rate_limit(app, state, guard):
    inside, most = Counter(), Counter()

    async def work(job):
        inside[key := job.tag // 40] += 1
        most[key] = max(most[key], inside[key])
        await asyncio.sleep(0)
        inside[key] -= 1

    state.layers, state.work = lambda job: [RateLimited(10**6, 600), guard(f"key {job.tag // 40}")], work
    await app.dispatch_many([Limited(n) for n in range(1200)])
    async with app.worker(concurrency=70), app.worker(concurrency=70):
        await has_counts(app, 60, completed=1200)
    assert set(most.values()) == {1}


async def test_those_behind_a_slow_holder_are_parked_and_free_their_slots(app, state):
    state.layers = lambda job: [] if job.tag == "other" else [lock()]
    async with app.worker(concurrency=10):
        await hold(state)
        await app.dispatch_many([Limited()] * 30)
        await (await Limited("other").dispatch()).result(30)
        await has_counts(app, processing=1, waiting=30, completed=1)
        state.release.set()
        await has_counts(app, completed=32)


async def test_an_endless_stream_on_one_worker_does_not_keep_the_lock_from_another(app, state):
    state.layers = lambda job: [lock()]
    await app.dispatch_many([Limited()] * 30_000, queue="stream")
    async with app.worker(["stream"], shutdown_grace=0), app.worker(["other"]):
        await eventually(lambda: state.starts)
        await (await Limited("other").dispatch(queue="other")).result(60)
    assert state.starts.index("other") < 29_000


async def test_a_waiter_can_be_cancelled_and_the_next_gets_the_lock(app, state, patient):
    state.layers = lambda job: [lock()]
    async with app.worker(**patient):
        await hold(state)
        first, second = await app.dispatch_many([Limited("first"), Limited("second")])
        await has_counts(app, processing=3)
        await first.cancel()
        await reaches(first, "cancelled")
        state.release.set()
        await second.result(30)
    assert state.starts == ["held", "second"]


async def test_a_job_that_does_not_wait_is_still_skipped(app, state, patient):
    state.layers = lambda job: [WithoutOverlapping("k", release_after=100_000, wait=job.tag != "impatient")]
    async with app.worker(**patient):
        await hold(state)
        await reaches(await Limited("impatient").dispatch(), "skipped")
        state.release.set()


@pytest.mark.parametrize("limit", ["Timeout", "job_timeout"])
async def test_the_wait_uses_up_no_time_limit(app, state, patient, limit):
    state.layers = lambda job: [Timeout(5), lock()] if limit == "Timeout" and job.tag == "timed" else [lock()]
    async with app.worker(**(patient if limit == "Timeout" else {})):
        await hold(state)
        await reaches(await Limited("timed").dispatch(), "waiting")
        state.release.set()
        await has_counts(app, completed=2)


class Approved(Job):
    def middleware(self):
        return [lock()]

    async def handle(self):
        state = current_job().app.state
        state.starts.append("approved")
        await state.release.wait()
        await steps.wait_for("approval")


async def test_a_lock_that_a_suspended_job_keeps_is_not_passed_on(app, state, patient):
    state.layers = lambda job: [lock()]
    async with app.worker(**patient):
        holder = await Approved().dispatch()
        await eventually(lambda: state.starts)
        await Limited("next").dispatch()
        await has_counts(app, processing=2)
        state.release.set()
        await has_counts(app, waiting=2)
        await holder.signal("approval")
        await has_counts(app, completed=2)
    assert state.starts == ["approved", "approved", "next"]


@pytest.mark.parametrize("cost", [0, 3, 30])
@pytest.mark.parametrize("guard", [lock, lambda key: ConcurrencyLimited(10, key, cost=10)])
async def test_settling_a_cost_leaks_no_room(app, state, patient, guard, cost):
    async def settle(job):
        await asyncio.sleep(0)
        current_job().settle("api", cost)

    state.layers, state.work = lambda job: [guard("api")], settle
    await app.dispatch_many([Limited()] * 5)
    async with app.worker(**patient):
        await has_counts(app, 10, completed=5)
        await (await Limited().dispatch()).result(10)
        assert not await sql(app, "SELECT FROM queuety.gates WHERE held <> 0")


async def test_settling_a_cost_to_nothing_does_not_free_a_lock_with_the_same_key(app, state):
    async def settle(job):
        current_job().settle("api", 0)
        await state.release.wait()

    state.layers, state.work = lambda job: [RateLimited(100, 600, "api", cost=10), lock("api")], settle
    async with app.worker():
        await hold(state)
        await reaches(await Limited("next").dispatch(), "waiting")
        state.release.set()
        await has_counts(app, completed=2)
