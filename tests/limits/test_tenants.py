"""Tenants take turns, in the queue and at the limits that they share."""

import asyncio
from collections import Counter

import pytest

from queuety_async.middleware import ConcurrencyLimited, RateLimited
from queuety_async.testing import drain
from tests.support import counts, eventually, has_counts, sql

from .limited import Limited, hold, park_behind_one


async def test_tenants_take_turns_in_the_queue_and_jobs_with_none_count_as_one(app, state):
    state.layers = lambda job: []
    for tenant in "a", "b", None:
        await app.dispatch_many([Limited(f"{tenant} {n}") for n in range(10)], tenant=tenant)
    await app.worker(concurrency=1).drain()
    for tenant in "a", "b", None:
        positions = [state.starts.index(f"{tenant} {n}") for n in range(10)]
        assert positions == sorted(positions)
        assert all(abs(position - 3 * n) <= 5 for n, position in enumerate(positions)), state.starts


async def test_a_late_tenants_job_is_the_next_but_one_at_most(app, state):
    state.layers = lambda job: []
    await Limited("held").dispatch(tenant="big")
    await app.dispatch_many([Limited("big")] * 500, tenant="big")
    async with app.worker(concurrency=1):
        await eventually(lambda: state.starts)
        late = await Limited("late").dispatch(tenant="small")
        state.release.set()
        await late.result(30)
    assert state.starts.index("late") <= 3


async def test_priority_comes_before_turns(app, state):
    state.layers = lambda job: []
    await app.dispatch_many([Limited("low")] * 5, tenant="a")
    for tenant in "b", "c":
        await app.dispatch_many([Limited("high")] * 5, tenant=tenant, priority=1)
    await app.worker(concurrency=1).drain()
    assert state.starts == ["high"] * 10 + ["low"] * 5


@pytest.mark.parametrize("layers", [[], [ConcurrencyLimited(20)]], ids=["queue", "limit"])
async def test_a_tenant_alone_gets_all_the_capacity(app, state, layers):
    crowd = asyncio.Barrier(20)
    state.layers, state.work = lambda job: layers, lambda job: crowd.wait()
    await app.dispatch_many([Limited()] * 100, tenant="alone")
    async with app.worker(concurrency=20):
        await has_counts(app, completed=100)


async def test_tenants_take_turns_at_a_lock_and_each_goes_by_age(app, state):
    state.layers = lambda job: [ConcurrencyLimited(1)]
    async with app.worker():
        await park_behind_one(app, state, {t: [Limited(f"{t} {n}") for n in range(10)] for t in "abc"})
        await has_counts(app, completed=31)
    turns = [sorted(state.starts[first : first + 3]) for first in range(0, 30, 3)]
    assert turns == [[f"{t} {n}" for t in "abc"] for n in range(10)]


@pytest.mark.parametrize("window", [None, 0.05])
async def test_turns_at_a_weighted_limit_go_by_cost(app, state, window):
    def layers(job):
        cost = 10 if job.tag == "held" else job.tag
        return [ConcurrencyLimited(10, cost=cost), *([RateLimited(10, window, cost=cost)] if window else [])]

    state.layers = layers
    async with app.worker():
        await park_behind_one(app, state, {f"by {cost}": [Limited(cost)] * (300 // cost) for cost in (1, 2, 5)})
        await eventually(lambda: sum(state.starts) >= 450)
    first = [cost for n, cost in enumerate(state.starts) if sum(state.starts[:n]) < 450]
    shares = [cost * first.count(cost) for cost in (1, 2, 5)]
    assert min(shares) >= 0.9 * max(shares), shares


@pytest.mark.parametrize(("limit", "concurrency"), [(1, 100), (8, 100), (8, 4)])
async def test_a_tenant_with_many_lines_gets_no_more_than_one_with_one(app, state, limit, concurrency):
    state.layers = lambda job: [
        ConcurrencyLimited(limit, "shared", cost=limit if job.tag == "held" else 1),
        ConcurrencyLimited(100, f"own {job.tag}"),
    ]
    jobs = {"many": [Limited(n % 30) for n in range(240)], "one": [Limited("one")] * 240}
    async with app.worker(concurrency=concurrency):
        await park_behind_one(app, state, jobs)
        await eventually(lambda: len(state.starts) >= 200)
    shares = Counter(state.starts[:200])
    assert 90 <= shares.pop("one") <= 110
    assert len(shares) == 30


async def test_tenants_share_a_limit_across_workers_and_queues(app, state):
    state.layers = lambda job: [ConcurrencyLimited(3, cost=3 if job.tag == "held" else 1)]
    async with app.worker(["a"]), app.worker(["b"]), app.worker(["b", "c"]):
        await hold(state, queue="a")
        for tenant, queue in ("x", "a"), ("y", "b"), ("z", "a"), ("z", "c"):
            await app.dispatch_many([Limited(tenant)] * 150, tenant=tenant, queue=queue)
        await has_counts(app, processing=1, waiting=600)
        state.release.set()
        await eventually(lambda: len(state.starts) > 240)
    shares = Counter(state.starts[1:241])
    assert all(68 <= shares[tenant] <= 92 for tenant in "xyz"), shares


async def test_idle_tenants_and_keys_leave_no_rows(app, state):
    state.layers = lambda job: [RateLimited(1, 3600, f"own {job.tag}"), ConcurrencyLimited(2)]
    for n in range(20):
        await app.dispatch_many([Limited(n)] * 3, tenant=f"tenant {n}", in_order=f"key {n}" if n % 2 else None)
    await drain(app)
    assert await counts(app) == {"completed": 60}
    await sql(app, app.db.sql["pass_time"], 7200)
    await sql(app, "UPDATE queuety.gates SET version = version - 7200")
    await sql(app, "SELECT queuety.maintain_gates()")
    for table in "gates", "charges", "lines", "order_keys", "outbox":
        assert not await sql(app, f"SELECT FROM queuety.{table}"), table
