import asyncio

import pytest

from queuety_async import Job, SlowDown, acquire
from queuety_async.admin import NotFound
from queuety_async.middleware import (
    CircuitBreaker,
    ConcurrencyLimited,
    HonoursRetryAfter,
    RateLimited,
    ThrottlesExceptions,
    WithoutOverlapping,
)
from tests.limits.test_acquire import lines_are, passes, tokens
from tests.support import eventually, has_counts, reaches


class Costly(Job):
    cost: int

    def middleware(self):
        return [tokens(self.cost)]

    async def handle(self) -> None:
        pass


async def shown(admin, kind, **fields):
    """Wait until the limit of this kind has these fields."""

    async def check():
        found = (await admin.limits(search=kind)).limits
        return next((it for it in found if all(getattr(it, name) == fields[name] for name in fields)), None)

    return await eventually(check)


async def fail(guard, error=KeyError):
    with pytest.raises(error):
        async with acquire(guard):
            raise error


async def test_raising_a_limit_serves_its_waiters_and_outlasts_their_worker(app, admin):
    await app.dispatch_many([Costly(50)] * 6)
    async with app.worker():
        await has_counts(app, completed=2, waiting=4)
        limit = await admin.override_limit("tokens", 200)
        assert (limit.capacity, limit.declared, limit.override) == (200, 100, 200)
        assert limit.rule == "200 per 3600 s (overridden; the code says 100)"
        await has_counts(app, completed=4, waiting=2)
    async with app.worker():
        await shown(admin, "RateLimited", capacity=200, used=200, waiters=2, state="full")
        assert await admin.remove_override("tokens")
        assert not await admin.remove_override("tokens")
        await shown(admin, "RateLimited", capacity=100, override=None)


@pytest.mark.parametrize(
    ("guard", "name"),
    [(RateLimited(9, 60, "k"), {"window": 60}), (ConcurrencyLimited(9, "k"), {"kind": "ConcurrencyLimited"})],
)
async def test_a_limit_can_be_overridden_before_its_first_use(app, admin, guard, name):
    assert "not used yet" in (await admin.override_limit("k", 1, **name)).rule
    async with acquire(guard):
        assert not await passes(guard)
        waiter = asyncio.create_task(passes(guard, timeout=30))
        await shown(admin, "", declared=9, waiters=1)
        await admin.remove_override("k")
        assert await waiter


async def test_an_unused_override_leaves_nothing_behind(admin):
    await admin.override_limit("k", 1, window=60)
    assert await admin.remove_override("k")
    assert (await admin.limits()).total == 0


async def test_a_throttle_and_an_adaptive_limit_obey_overrides(app, admin):
    await admin.override_limit("k", 1, kind="ThrottlesExceptions")
    await fail(throttle := ThrottlesExceptions(10, key="k"))
    assert not await passes(throttle)

    assert await passes(paced := RateLimited(1, 3600, "paced", adaptive=True))
    assert not await passes(paced)
    assert (await admin.override_limit("paced", 360_000)).rate == 360_000
    assert all([await passes(paced, timeout=30) for _ in range(3)])


async def test_what_costs_more_than_a_lowered_override_does_not_block_its_gate(app, admin):
    assert await passes(tokens(30))
    large, *_ = await app.dispatch_many([Costly(80), Costly(5), Costly(90), Costly(5)])
    async with app.worker():
        await has_counts(app, waiting=4)
        caller = asyncio.create_task(passes(tokens(80), timeout=30))
        await lines_are(app, 2)
        await admin.override_limit("tokens", 50)
        await has_counts(app, completed=2, pending=2)
        with pytest.raises(ValueError, match="over the override of 50"):
            await caller
    assert "over the override of 50" in (await reaches(large, "pending")).reason


async def test_any_closed_gate_shows_its_state_and_can_be_reopened(app, admin):
    guards = {
        HonoursRetryAfter("k", max_wait=3600): "paused",
        RateLimited(1000, 3600, "k", adaptive=True): "paused",
        ThrottlesExceptions(1, key="k"): "tripped",
        CircuitBreaker("k", min_calls=1, window=3600): "tripped",
    }
    for guard, state in guards.items():
        await fail(guard, SlowDown if state == "paused" else KeyError)
        await shown(admin, type(guard).__name__, state=state, is_full=True)
    assert "adapted to" in (await shown(admin, "RateLimited")).rule
    await shown(admin, "CircuitBreaker", state="probing", rule="under 50% failures in 3600 s")
    waiter = asyncio.create_task(passes(*guards, timeout=30))
    await lines_are(app, 1)
    await admin.reopen("k")
    assert await waiter
    await shown(admin, "RateLimited", rate=1000)
    await shown(admin, "CircuitBreaker", state="admitting")


async def test_a_rested_throttle_is_on_probation(app, admin):
    await fail(ThrottlesExceptions(1, decay_minutes=0.001, key="k"))
    assert (await shown(admin, "Throttles", state="probation")).used == 0


async def test_a_limit_that_is_not_named_clearly_is_refused(app, admin):
    async with acquire(RateLimited(1, 1, "k"), RateLimited(9, 60, "k"), WithoutOverlapping("lock")):
        for arguments, name, error, words in [
            (("k", 5), {}, ValueError, "RateLimited per 1 s, RateLimited per 60 s"),
            (("k", 0), {"window": 1}, ValueError, "max must be from 1"),
            (("lock", 5), {}, NotFound, "no limit with a max"),
            (("lock", 5), {"kind": "WithoutOverlapping"}, ValueError, "no max"),
            (("new", 5), {"kind": "RateLimited"}, NotFound, "window"),
            (("new", 5), {"kind": "ConcurrencyLimited", "window": 1}, ValueError, "no window"),
        ]:
            with pytest.raises(error, match=words):
                await admin.override_limit(*arguments, **name)
        assert (await admin.override_limit("k", 5, window=60)).declared == 9
    with pytest.raises(NotFound):
        await admin.reopen("nope")
