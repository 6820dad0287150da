"""A busy process is granted room at rate limits ahead of need. The limits stay exact, and no room is lost."""

import asyncio

import pytest

from queuety_async import Gate, Guard, acquire, current_job
from queuety_async.admin import Admin
from queuety_async.limits import advances
from queuety_async.middleware import RateLimited
from tests.support import eventually, has_counts, sql

from .limited import Limited


@pytest.fixture
def lasting(monkeypatch):
    """Advances do not lapse, so whatever else should end them has to."""
    monkeypatch.setattr(advances, "TERM", 600)


async def usage(app):
    return tuple(*await sql(app, "SELECT sum(used)::int, sum(held)::int FROM queuety.gates"))


async def has_usage(app, used, held):
    await eventually(lambda: _is_usage(app, used, held))


async def _is_usage(app, *expected):
    return await usage(app) == expected


async def drain_with_an_advance(app, jobs):
    await app.dispatch_many([Limited(n) for n in range(jobs)])
    await has_counts(app, completed=jobs)
    assert (await usage(app))[1] > 0


async def test_two_busy_workers_use_all_of_a_limit_and_no_more(app, state):
    state.layers = lambda job: [RateLimited(3000, 600, "all"), RateLimited(10_000, 600, f"tenant {job.tag % 10}")]
    await app.dispatch_many([Limited(n) for n in range(4000)])
    async with app.worker(), app.worker():
        await has_counts(app, completed=3000, waiting=1000)
        await has_usage(app, 6000, 0)


async def test_many_keys_are_each_charged_for_many_jobs_at_once(app, state, lasting):
    state.layers = lambda job: [RateLimited(10_000, 600, f"tenant {job.tag % 200}")]
    await app.dispatch_many([Limited(n) for n in range(4000)])
    await app.worker().drain()
    assert await usage(app) == (4000, 0)
    ((charges,),) = await sql(app, "SELECT count(*) FROM queuety.charges")
    assert charges < 1000


async def test_a_worker_that_is_not_busy_takes_none(app, state, lasting):
    state.layers = lambda job: [RateLimited(10_000, 600)]
    async with app.worker():
        for _ in range(3):
            await (await Limited().dispatch()).result(30)
        assert await usage(app) == (3, 0)


async def test_a_burst_that_uses_much_of_a_limit_is_reported_at_once(app, state, lasting):
    """Or its window would begin late, and the next burst would find no room."""
    state.layers = lambda job: [RateLimited(100, 600)]
    await app.dispatch_many([Limited()] * 60)
    async with app.worker():
        await has_counts(app, completed=60)
        assert await usage(app) == (60, 0)


async def test_starts_that_an_advance_did_not_pay_for_are_reported_at_once(app, state, lasting):
    state.layers = lambda job: [RateLimited(10_000, 600, cost=9000 if job.tag == "large" else 1)]
    async with app.worker():
        await drain_with_an_advance(app, 100)
        await (await Limited("large").dispatch(priority=-1)).result(30)
        assert (await usage(app))[0] == 9100


async def test_an_override_takes_an_advance_back(app, state, lasting):
    state.layers = lambda job: [RateLimited(100_000, 600, "api")]
    async with app.worker():
        await drain_with_an_advance(app, 100)
        await Admin(app).override_limit("api", 110)
        await has_usage(app, 100, 0)
        await app.dispatch_many([Limited()] * 100)
        await has_counts(app, completed=110, waiting=90)


async def test_closing_a_gate_anywhere_takes_an_advance_back(app, state, lasting):
    gate = Gate("Quota", "api", limit=100_000, window=600)

    class Quota(Guard):
        key = "api"

        def gate(self, job):
            return gate

        def admitted(self, slot, holder):
            holder.on_start(slot.count)

    state.layers = lambda job: [Quota()]
    async with app.worker():
        await drain_with_an_advance(app, 100)
        async with acquire(Quota()) as permit:
            permit.close(gate, 600)
        await has_usage(app, 101, 0)
        await app.dispatch_many([Limited()] * 5)
        await has_counts(app, completed=100, waiting=5)


async def test_a_stricter_limit_on_the_same_key_does_not_use_it(app, state, lasting):
    state.layers = lambda job: [RateLimited(50 if job.tag == "strict" else 100_000, 600, "api")]
    async with app.worker():
        await drain_with_an_advance(app, 100)
        await Limited("strict").dispatch()
        await has_counts(app, completed=100, waiting=1)


async def test_refunds_are_made_in_full(app, state):
    async def use_less(job):
        await asyncio.sleep(job.tag % 3 / 100)
        current_job().settle("tokens", 3)

    state.layers, state.work = lambda job: [RateLimited(10**8, 600, "tokens", cost=10)], use_less
    await app.dispatch_many([Limited(n) for n in range(1000)])
    async with app.worker():
        await has_counts(app, completed=1000)
        await has_usage(app, 3000, 0)


async def test_busy_callers_are_charged_for_what_they_used_once_their_app_closes(app, lasting):
    async def call():
        for _ in range(10):
            async with acquire(RateLimited(100_000, 600, "api")):
                pass

    await asyncio.gather(*(call() for _ in range(50)))
    assert (await usage(app))[1] > 0
    await app.callers.close()
    assert await usage(app) == (500, 0)


async def test_a_loop_of_callers_lets_other_tasks_run(app, lasting):
    async def call():
        async with acquire(RateLimited(100_000, 600, "api")):
            pass

    await asyncio.gather(*(call() for _ in range(50)))
    assert (await usage(app))[1] > 0
    other = asyncio.create_task(asyncio.sleep(0))
    for _ in range(5):
        await call()
    assert other.done()
