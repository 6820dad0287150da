"""Jobs behind limits and locks wait once, in order, and no wake-up is lost."""

import asyncio
import random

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

from .limited import Limited, all_claimed, claims, hold


class Unrelated(Job):
    async def handle(self):
        pass


async def test_a_backlog_is_claimed_once_and_holds_nothing_else_up(app, state):
    state.layers = lambda job: [RateLimited(5, 600)]
    refs = await app.dispatch_many([Limited()] * 1000)
    async with app.worker():
        await has_counts(app, completed=5, waiting=995)
        await (await Unrelated().dispatch()).result(30)
        assert await claims(app) == 1001
    info = await refs[-1].info()
    assert (info.reason, info.attempts) == ("RateLimited 'tests.limits.limited.Limited': 5 per 600 s", 0)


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


@pytest.mark.parametrize("order", [1, -1])
async def test_a_tenant_that_has_run_out_does_not_hold_a_shared_lock(app, state, order):
    state.layers = lambda job: [
        WithoutOverlapping("erp", wait=True),
        RateLimited(2 if job.tag == "small" else 1000, 3600, job.tag),
    ][::order]
    await app.dispatch_many([Limited(tag) for tag in ["small", "b", "c"] * 40])
    async with app.worker():
        await has_counts(app, completed=82, waiting=38)


@pytest.mark.parametrize("order", [1, -1])
async def test_a_parked_backlog_is_not_walked_to_reach_another_tenants_job(app, state, order):
    state.layers = lambda job: [RateLimited(10, 1, "api"), RateLimited(2, 1, job.tag)][::order]
    await app.dispatch_many([Limited("big")] * 3000)
    async with app.worker():
        await all_claimed(app)
        ref = await Limited("small").dispatch()
        before = len(state.starts)
        await reaches(ref, "completed")
        assert state.starts.index("small") <= before + 4
        assert await claims(app) < 3100


async def test_small_backlogs_take_turns_with_those_that_fill_a_shared_limit(app, state):
    state.layers = lambda job: [RateLimited(20, 0.2, "api"), RateLimited(10, 0.2, job.tag)]
    await app.dispatch_many([Limited(f"big {n % 3}") for n in range(1500)])
    async with app.worker():
        await eventually(lambda: len(state.starts) >= 40)
        refs = await app.dispatch_many([Limited(f"small {n % 5}") for n in range(50)])
        await asyncio.gather(*(ref.result(30) for ref in refs))
    small = [position for position, tag in enumerate(state.starts) if tag.startswith("small")]
    assert small[-1] - small[0] < 110  # Equal turns among all eight make it 80.


async def test_checking_many_lines_after_a_deploy_does_not_hold_other_limits_up(app, state):
    state.layers = lambda job: [RateLimited(1, 3600, f"user {job.tag}") if job.tag != "api" else ConcurrencyLimited(1)]
    await app.dispatch_many([Limited(n) for n in range(1500)] * 2)
    async with app.worker():
        await has_counts(app, completed=1500, waiting=1500)
    await app.dispatch_many([Limited("api")] * 3000, queue="api")
    state.work = lambda job: asyncio.sleep(0.005)
    checked = "FROM queuety.jobs WHERE queue = 'default' AND claims > 1"
    async with app.worker():
        await eventually(lambda: sql(app, f"SELECT {checked} HAVING count(*) >= 1500"))
    # The other limit started jobs in each third of the checks, by the order in which the database saw them.
    thirds = await sql(
        app,
        f"""SELECT (SELECT count(*) FROM queuety.history WHERE queue = 'api' AND started_at BETWEEN first AND last)
            FROM (SELECT min(started_at) AS first, max(started_at) AS last
                  FROM (SELECT started_at, ntile(3) OVER (ORDER BY started_at) AS third {checked}) c
                  GROUP BY third) t""",
    )
    assert len(thirds) == 3
    assert all(starts for (starts,) in thirds), thirds


async def test_a_job_is_not_stranded_if_a_silent_holders_lock_expires_just_as_it_parks(app, state):
    lock = WithoutOverlapping("k", wait=True)
    await sql(
        app,
        """INSERT INTO queuety.gates (id, version, kind, key, capacity, expires, held, holders)
           VALUES ($1, 0, 'WithoutOverlapping', 'k', 1, 300, 1, '{"999999": [1, 9000000000000]}')""",
        lock.gate(None).id,
    )

    async def expire_after_refusal(job, next):
        try:
            return await next(job)
        except Wait:
            await sql(app, """UPDATE queuety.gates SET holders = '{"999999": [1, 0]}'""")
            raise

    state.layers = lambda job: [expire_after_refusal, lock]
    async with app.worker():
        await (await Limited().dispatch()).result(30)


async def test_after_the_clock_steps_forward_and_back_a_limit_goes_on(app, state):
    state.layers = lambda job: [RateLimited(5, 1)]
    await app.dispatch_many([Limited()] * 100)
    async with app.worker():
        await eventually(lambda: state.starts)
    await sql(
        app,
        """WITH later AS (UPDATE queuety.charges SET expires_at = expires_at + 3600)
           UPDATE queuety.gates SET version = version + 3600, frees_at = frees_at + 3600, wake_at = wake_at + 3600""",
    )
    before = len(state.starts)
    async with app.worker():
        await eventually(lambda: len(state.starts) >= before + 10)
    assert min(b - a for a, b in zip(state.times, state.times[5:], strict=False)) >= 1


async def test_a_throttle_that_has_tripped_stays_on_probation_when_idle_rows_are_pruned(app, state):
    async def work(job):
        if job.tag == "bad":
            raise OSError
        await state.release.wait()

    state.layers, state.work = lambda job: [ThrottlesExceptions(3, decay_minutes=1)], work
    await app.dispatch_many([Limited("bad")] * 3)
    await app.worker().drain()
    await sql(app, "UPDATE queuety.gates SET version = version - 3600, frees_at = frees_at - 3600")
    await sql(app, "SELECT queuety.maintain_gates()")
    await app.dispatch_many([Limited()] * 30)
    async with app.worker():
        await has_counts(app, buried=3, processing=3, waiting=27)
        state.release.set()
        await has_counts(app, buried=3, completed=30)


async def test_the_many_lines_of_a_paused_queue_step_aside_together(app, state, admin):
    state.layers = lambda job: [ConcurrencyLimited(1, "shared"), ConcurrencyLimited(1, f"own {job.tag}")]
    async with app.worker():
        await hold(state)
        await app.dispatch_many([Limited(n) for n in range(1000)], queue="paused")
        await has_counts(app, processing=1, waiting=1000)
        await reaches(last := await Limited("last").dispatch(), "waiting")
        await admin.pause("paused")
        state.release.set()
        await last.result(30)
        # Each statement stamps the lines that it shelves with its own time.
        assert len(await sql(app, "SELECT DISTINCT lapses_at FROM queuety.lines")) < 5
        await admin.resume("paused")
        await eventually(lambda: len(state.starts) > 20)


async def test_a_large_cost_is_not_starved_by_small_ones(app, state):
    state.layers = lambda job: [ConcurrencyLimited(5, "k", cost=5 if job.tag == "large" else 1)]
    state.work = lambda job: asyncio.sleep(random.random() / 100)
    await app.dispatch_many([Limited("small")] * 1000, tenant="small")
    async with app.worker():
        await eventually(lambda: len(state.starts) > 20)
        await (await Limited("large").dispatch(tenant="large")).result(30)
    assert state.starts.index("large") < 500


async def test_two_guards_on_one_gate_never_ask_for_more_than_can_fit(app, state):
    state.layers = lambda job: [ConcurrencyLimited(10, "k", cost=8), ConcurrencyLimited(5, "k")]
    async with app.worker():
        await app.dispatch_many([Limited()] * 3)
        await has_counts(app, timeout=10, completed=3)


async def test_backlogs_that_are_served_together_get_equal_shares_of_a_window(app, state):
    state.layers = lambda job: [RateLimited(7, 0.1, "api"), ConcurrencyLimited(100, job.tag)]
    await app.dispatch_many([Limited(tag) for tag in "abc" * 500])
    async with app.worker(concurrency=500):
        await all_claimed(app)
        state.starts.clear()
        await eventually(lambda: len(state.starts) >= 150)
    shares = [state.starts[:150].count(tag) for tag in "abc"]
    assert max(shares) - min(shares) <= 8, shares


async def test_backlogs_on_different_workers_take_turns_at_a_window(app, state):
    state.layers = lambda job: [RateLimited(6, 0.1, "api"), ConcurrencyLimited(100, job.tag)]
    for tag, queue in ("a", "north"), ("b", "north"), ("c", "south"):
        await app.dispatch_many([Limited(tag)] * 500, queue=queue)
    async with app.worker(["north"], 500), app.worker(["south"], 500):
        await all_claimed(app)
        state.starts.clear()
        await eventually(lambda: len(state.starts) >= 150)
    shares = [state.starts[:150].count(tag) for tag in "abc"]
    assert min(shares) >= 0.2 * max(shares), shares
