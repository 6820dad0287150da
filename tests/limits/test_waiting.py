"""Jobs behind limits and locks wait once, in order, and no wake-up is lost."""

import asyncio
import time

import pytest

from queuety_async import Gate, Job, Wait, current_job
from queuety_async.middleware import (
    ConcurrencyLimited,
    RateLimited,
    ThrottlesExceptions,
    UniqueJob,
    WithoutOverlapping,
)
from tests.support import eventually, has_counts, reaches, sql


class Limited(Job, max_attempts=1):
    """Its layers are whatever the test has put in `app.state`, so that a test can deploy new ones."""

    tag: int | str = 0

    def middleware(self):
        return current_job().app.state.layers(self)

    async def handle(self):
        state = current_job().app.state
        state.starts.append(self.tag)
        state.times.append(time.monotonic())
        await state.work(self)


class Unrelated(Job):
    async def handle(self):
        pass


@pytest.fixture
def state(app):
    app.state.starts, app.state.times, app.state.release = [], [], asyncio.Event()
    app.state.work = lambda job: app.state.release.wait() if job.tag == "held" else asyncio.sleep(0)
    return app.state


async def claims(app):
    ((total,),) = await sql(app, "SELECT sum(claims) FROM queuety.jobs")
    return total


async def test_a_backlog_is_claimed_once_and_holds_nothing_else_up(app, state):
    state.layers = lambda job: [RateLimited(5, 600)]
    refs = await app.dispatch_many([Limited()] * 1000)
    async with app.worker():
        await has_counts(app, completed=5, waiting=995)
        await (await Unrelated().dispatch()).result(30)
        assert await claims(app) == 1001
    info = await refs[-1].info()
    assert (info.reason, info.attempts) == ("RateLimited 'tests.limits.test_waiting.Limited': 5 per 600 s", 0)


@pytest.mark.parametrize("layer", [WithoutOverlapping("k", wait=True), UniqueJob(wait=True), ConcurrencyLimited(1)])
async def test_waiters_start_by_priority_then_age(app, state, layer):
    state.layers = lambda job: [layer]
    async with app.worker():
        await Limited("held").dispatch()
        await eventually(lambda: state.starts)
        await app.dispatch_many([Limited(n) for n in range(50)])
        await Limited("late").dispatch(priority=-1)
        await Limited("urgent").dispatch(priority=1)
        await has_counts(app, processing=1, waiting=52)
        state.release.set()
        await has_counts(app, completed=53)
    assert state.starts == ["held", "urgent", *range(50), "late"]


async def test_a_thousand_jobs_on_one_lock_run_in_order(app, state):
    state.layers = lambda job: [WithoutOverlapping("k", wait=True)]
    await app.dispatch_many([Limited(n) for n in range(1000)])
    await app.worker().drain()
    assert state.starts == list(range(1000))


async def test_a_stream_of_newcomers_does_not_starve_waiters(app, state):
    state.layers = lambda job: [RateLimited(1, 0.05)]
    await app.dispatch_many([Limited(n) for n in range(10)])
    async with app.worker():
        while len(state.starts) < 10:
            await Limited("new").dispatch()
    assert state.starts[:10] == list(range(10))


async def test_a_tenants_backlog_does_not_use_up_the_global_limit(app, state):
    state.layers = lambda job: [RateLimited(10, 600, "all"), RateLimited(1, 600, f"tenant:{job.tag}")]
    await app.dispatch_many([Limited("A")] * 50 + [Limited("B")])
    async with app.worker():
        await has_counts(app, completed=2, waiting=49)
        await reaches(await Limited("C").dispatch(), "completed")
    assert state.starts == ["A", "B", "C"]


@pytest.mark.parametrize("order", [1, -1])
async def test_stacked_limits_both_hold_and_the_backlog_does_not_shuttle_between_them(app, state, order):
    state.layers = lambda job: [RateLimited(3, 0.1), RateLimited(10, 0.8)][::order]
    await app.dispatch_many([Limited()] * 1000)
    async with app.worker():
        await eventually(lambda: len(state.starts) >= 40)
    for most, window in (3, 0.1), (10, 0.8):
        assert min(b - a for a, b in zip(state.times, state.times[most:], strict=False)) >= window
    assert await claims(app) < 3000


async def test_a_job_that_needs_two_busy_gates_is_not_starved(app, state):
    state.layers = lambda job: [ConcurrencyLimited(1, key) for key in job.tag]
    state.work = lambda job: asyncio.sleep(0.005)
    await app.dispatch_many([Limited(tag) for tag in ["a", "b", "ab", *"ab" * 100]])
    await app.worker().drain()
    assert state.starts.index("ab") < 60


async def test_the_turn_of_a_cancelled_waiter_is_handed_on(app, state):
    state.layers = lambda job: [ConcurrencyLimited(1), RateLimited(1, 3)]
    refs = await app.dispatch_many([Limited(n) for n in range(4)])
    async with app.worker():
        await has_counts(app, completed=1, waiting=3)
        await refs[1].cancel()
        await has_counts(app, timeout=20, completed=3, cancelled=1)


async def test_a_waiter_whose_worker_is_full_lets_the_next_pass_and_runs_later(app, state):
    class Blocker(Job):
        async def handle(self):
            await unblock.wait()

    unblock = asyncio.Event()
    state.layers = lambda job: [ConcurrencyLimited(1)]
    async with app.worker(["a"]), app.worker(["b"], concurrency=1):
        await Limited("held").dispatch(queue="a")
        await eventually(lambda: state.starts)
        first = await Limited("first").dispatch(queue="b")
        second = await Limited("second").dispatch(queue="a")
        await has_counts(app, processing=1, waiting=2)
        await reaches(await Blocker().dispatch(queue="b"), "processing")
        state.release.set()
        await reaches(second, "completed")
        await eventually(lambda: sql(app, "SELECT FROM queuety.jobs WHERE reason LIKE '%waits for a worker%'"))
        unblock.set()
        await reaches(first, "completed")


async def test_waiters_whose_queue_has_no_worker_do_not_block_the_line(app, state):
    state.layers = lambda job: [ConcurrencyLimited(1)]
    async with app.worker(["served"]):
        await Limited("held").dispatch(queue="served")
        await eventually(lambda: state.starts)
        await app.dispatch_many([Limited()] * 300, queue="abandoned")
        async with app.worker(["abandoned"]):
            await has_counts(app, processing=1, waiting=300)
        last = await Limited().dispatch(queue="served")
        await reaches(last, "waiting")
        state.release.set()
        await reaches(last, "completed")


@pytest.mark.parametrize("deployed", [[], [RateLimited(1000, 86_400)], [RateLimited(50, 0.1)]], ids=len)
async def test_a_deploy_that_changes_the_limit_frees_its_waiters(app, state, deployed):
    state.layers = lambda job: [RateLimited(1, 86_400)]
    await app.dispatch_many([Limited()] * 200)
    async with app.worker():
        await has_counts(app, completed=1, waiting=199)
    state.layers = lambda job: deployed
    async with app.worker():
        await has_counts(app, completed=200)


async def test_a_throttles_backlog_is_let_in_gradually(app, state):
    async def work(job):
        if job.tag == "bad":
            raise OSError
        await state.release.wait()
        await barrier.wait()

    barrier = asyncio.Barrier(1)
    state.layers, state.work = lambda job: [ThrottlesExceptions(3, decay_minutes=1 / 60)], work
    async with app.worker():
        await app.dispatch_many([Limited("bad")] * 3)
        await has_counts(app, buried=3)
        await app.dispatch_many([Limited()] * 23)
        await has_counts(app, buried=3, processing=3, waiting=20)
        await eventually(lambda: len(state.starts) == 6)
        state.work = lambda job: crowd.wait()
        crowd = asyncio.Barrier(20)  # Passed only if, after a success, the rest all run together.
        state.release.set()
        await has_counts(app, buried=3, completed=23)


async def test_a_policy_of_ones_own_can_close_a_gate(app, state):
    async def polite(job, next):
        run, gate = current_job(), Gate("RetryAfter", "api")
        if not await run.take(gate):
            raise Wait(gate)
        try:
            await next(job)
        except ConnectionRefusedError:
            run.close(gate, 1)
            raise Wait(gate) from None

    async def refuse_once(job):
        if len(state.starts) == 1:
            raise ConnectionRefusedError

    state.layers, state.work = lambda job: [polite], refuse_once
    async with app.worker():
        first = await Limited().dispatch()
        await eventually(lambda: sql(app, "SELECT FROM queuety.gates WHERE closed_until IS NOT NULL"))
        await app.dispatch_many([Limited()] * 10)
        await has_counts(app, completed=11)
    assert state.times[1] - state.times[0] >= 1
    assert (await first.info()).attempts == 1


async def test_the_rows_of_idle_keys_are_cleaned_up(app, state):
    async def rows():
        return (await sql(app, "SELECT (SELECT count(*) FROM queuety.gates), count(*) FROM queuety.charges"))[0]

    async def only_the_long_window_is_left():
        return await rows() == (1, 1)

    state.layers = lambda job: [
        RateLimited(1, 600 if job.tag == 0 else 0.1, f"t{job.tag}"),
        ThrottlesExceptions(key=f"t{job.tag}"),
        WithoutOverlapping(f"t{job.tag}"),
    ]
    app.retention = 1
    await app.dispatch_many([Limited(n) for n in range(100)])
    async with app.worker() as worker:
        await worker.drain()
        assert (await rows())[0] > 1
        await eventually(only_the_long_window_is_left)
