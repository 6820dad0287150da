"""`acquire`, with no worker unless a test says so."""

import asyncio
import math
import random
from time import monotonic

import pytest

from queuety_async import (
    ConfigurationError,
    Job,
    LimitTimeout,
    LockExpired,
    Queuety,
    SlowDown,
    acquire,
    current_job,
)
from queuety_async.middleware import (
    CircuitBreaker,
    ConcurrencyLimited,
    HonoursRetryAfter,
    RateLimited,
    ThrottlesExceptions,
    Timeout,
    UniqueJob,
    WithoutOverlapping,
)
from tests.support import eventually, reaches, sql

LOCKS = [ConcurrencyLimited(1, "k"), WithoutOverlapping("k"), UniqueJob("k")]


def tokens(cost):
    return RateLimited(100, 3600, "tokens", cost=cost)


async def passes(*guards, timeout=0, through=None, **options):
    try:
        async with (through.acquire if through else acquire)(*guards, timeout=timeout, **options):
            return True
    except LimitTimeout:
        return False


async def lines_are(app, count):
    async def check():
        return len(await sql(app, "SELECT FROM queuety.lines")) == count

    await eventually(check)


async def nothing_is_held(app):
    async def check():
        return not await sql(app, "SELECT FROM queuety.gates WHERE held <> 0 UNION ALL SELECT FROM queuety.lines")

    await eventually(check)


class Crowd:
    def __init__(self):
        self.inside = self.most = 0

    async def visit(self, *guards, through=None):
        async with (through.acquire if through else acquire)(*guards):
            self.inside += 1
            self.most = max(self.most, self.inside)
            try:
                await asyncio.sleep(0.002)
            finally:
                self.inside -= 1


async def test_a_rate_limit_paces_callers(app):
    async def start():
        async with acquire(RateLimited(5, 0.2, "api")):
            return monotonic()

    starts = sorted(await asyncio.gather(*[start() for _ in range(20)]))
    assert min(b - a for a, b in zip(starts, starts[5:], strict=False)) >= 0.199


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: type(lock).__name__)
async def test_a_lock_excludes_the_callers_of_two_apps(app, lock):
    crowd = Crowd()
    async with Queuety(app.dsn, schema=app.schema) as other:
        await asyncio.gather(*[crowd.visit(lock, through=each) for each in [app, other] * 8])
    assert crowd.most == 1
    await nothing_is_held(app)


async def test_an_uncontended_acquire_waits_for_one_statement(app, monkeypatch):
    connection, calls = app.callers._connection, []
    monkeypatch.setattr(connection, "run", lambda *args, run=connection.run: calls.append(1) or run(*args))
    async with acquire(HonoursRetryAfter("a"), CircuitBreaker("a"), tokens(5), WithoutOverlapping("a")):
        assert len(calls) == 1


async def test_no_timeout_is_too_short_for_room_that_has_just_come_free(app):
    async with acquire(LOCKS[0]):
        assert not await asyncio.create_task(passes(LOCKS[0]))
    assert await passes(LOCKS[0])


async def test_a_caller_that_times_out_takes_nothing_and_leaves_its_line(app):
    assert await passes(tokens(60))
    with pytest.raises(LimitTimeout, match=r"0\.1 s .* RateLimited 'tokens'"):
        async with acquire(LOCKS[0], tokens(60), timeout=0.1):
            pytest.fail("it was let in")
    await nothing_is_held(app)
    assert await passes(LOCKS[0], tokens(40))


async def test_waiters_go_by_priority_and_then_in_turn(app):
    order = []

    async def wait(name, priority):
        async with acquire(LOCKS[0], priority=priority):
            order.append(name)

    async with asyncio.TaskGroup() as tasks, acquire(LOCKS[0]):
        for count, (name, priority) in enumerate([("a", 0), ("b", 0), ("urgent", 1), ("c", 0)], 1):
            tasks.create_task(wait(name, priority))
            await lines_are(app, count)
    assert order == ["urgent", "a", "b", "c"]


async def test_a_refund_frees_room_at_once_and_an_overrun_is_a_debt(app):
    async with acquire(tokens(90)) as permit:
        waiter = asyncio.create_task(passes(tokens(50), timeout=30))
        await lines_are(app, 1)
        permit.settle("tokens", 10)
        assert await waiter
    assert await passes(tokens(1))
    permit.settle("tokens", 70)
    assert not await passes(tokens(0))


async def test_callers_that_are_cancelled_at_any_point_leak_nothing(app):
    crowd, dice = Crowd(), random.Random(1)
    guards = ConcurrencyLimited(2, "k"), RateLimited(10**6, 1, "k"), CircuitBreaker("k")

    async def visit_and_give_up():
        for _ in range(25):
            task = asyncio.create_task(crowd.visit(*guards))
            for _ in range(dice.randrange(4)):
                await asyncio.sleep(dice.choice([0, 0, 0.001, 0.01]))
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None

    await crowd.visit(*guards)
    await asyncio.gather(*[visit_and_give_up() for _ in range(12)])
    await nothing_is_held(app)
    assert crowd.most <= 2 and not app.callers.limiter.accounts.levels


async def test_a_block_is_cancelled_when_its_lock_expires(app):
    with pytest.raises(LockExpired):
        async with acquire(WithoutOverlapping("k", release_after=0.2)):
            await asyncio.sleep(30)
    assert await passes(WithoutOverlapping("k"))


async def test_outside_a_job_the_block_keeps_its_own_error_and_others_are_held(app):
    with pytest.raises(SlowDown):
        async with acquire(HonoursRetryAfter("api")):
            raise SlowDown(600)
    assert not await passes(HonoursRetryAfter("api"))
    with pytest.raises(KeyError):
        async with acquire(throttle := ThrottlesExceptions(1, key="api")):
            raise KeyError
    assert not await passes(throttle)


async def test_a_nested_block_is_told_that_it_would_wait_for_itself(app):
    async with acquire(pair := ConcurrencyLimited(2, "k")), acquire(pair):
        with pytest.raises(RuntimeError, match="wait for itself"):
            await passes(pair, timeout=None)
        assert not await passes(pair, timeout=0)


async def test_closing_the_app_ends_its_callers(app):
    async def hold():
        async with other.acquire(LOCKS[0]):
            held.set()
            await asyncio.sleep(60)

    held = asyncio.Event()
    async with Queuety(app.dsn, schema=app.schema) as other:
        holder = asyncio.create_task(hold())
        await held.wait()
        waiter = asyncio.create_task(passes(LOCKS[0], timeout=None, through=other))
        await lines_are(app, 1)
        late = other.acquire(LOCKS[0])
    with pytest.raises(LockExpired, match="closed"):
        await holder
    for attempt in waiter, late.__aenter__():
        with pytest.raises(ConfigurationError, match=r"closed|not open"):
            await attempt
    assert await passes(LOCKS[0], timeout=30)


@pytest.mark.parametrize(
    ("slip", "error", "words"),
    [
        (lambda: tokens(-1), ValueError, "cost must be from 0"),
        (lambda: tokens(-0.5), ValueError, "cost must be from 0"),
        (lambda: tokens(math.nan), ValueError, "cost must be from 0"),
        (lambda: tokens("3"), TypeError, "cost must be a number"),
        (lambda: tokens(101), ValueError, "can never fit"),
        (lambda: ConcurrencyLimited(2, cost=3), ValueError, "can never fit"),
        (lambda: acquire(RateLimited(1, 1)), ConfigurationError, "needs a key"),
        (lambda: acquire(), TypeError, "at least one guard"),
        (lambda: acquire(Timeout(1)), TypeError, "takes limits"),
        (lambda: acquire([tokens(1)]), TypeError, "each as one argument"),
        (lambda: acquire(tokens(1), timeout=-1), ValueError, "timeout"),
        (lambda: acquire(tokens(1), priority="high"), TypeError, "priority"),
        (lambda: CircuitBreaker(failure_rate=50), ValueError, "failure_rate"),
    ],
)
async def test_bad_input_names_its_cause(app, slip, error, words):
    with pytest.raises(error, match=words):
        slip()


async def test_settling_needs_a_known_key_and_a_cost(app):
    async with acquire(tokens(1)) as permit:
        with pytest.raises(LookupError, match="the keys are 'tokens'"):
            permit.settle("token", 1)
        with pytest.raises(ValueError, match="cost"):
            permit.settle("tokens", math.nan)


class FanOut(Job):
    def middleware(self):
        return [LOCKS[0]]

    async def handle(self) -> int:
        crowd = Crowd()
        await asyncio.gather(*[crowd.visit(LOCKS[0], tokens(1)) for _ in range(5)])
        return crowd.most


class Refused(Job, max_attempts=1):
    async def handle(self) -> int:
        async with acquire(HonoursRetryAfter("api")):
            if not getattr(current_job().app.state, "was_refused", False):
                current_job().app.state.was_refused = True
                raise SlowDown(0.2)
        return current_job().attempt


class Locked(Job):
    kind: int

    def middleware(self):
        return [LOCKS[self.kind]]

    async def handle(self) -> None:
        pass


class Paced(Job):
    def middleware(self):
        return [RateLimited(2, 0.2, "api")]

    async def handle(self) -> None:
        pass


async def test_a_jobs_blocks_take_turns_with_the_slot_that_its_middleware_holds(app):
    async with app.worker():
        assert await (await FanOut().dispatch()).result(timeout=30) == 1


async def test_a_block_that_is_slowed_down_defers_its_job(app):
    async with app.worker():
        assert await (await Refused().dispatch()).result(timeout=30) == 1


@pytest.mark.parametrize(("kind", "status"), [(0, "waiting"), (1, "skipped"), (2, "skipped")])
async def test_a_callers_lock_excludes_jobs(app, kind, status):
    async with app.worker():
        async with acquire(LOCKS[kind]):
            ref = await Locked(kind).dispatch()
            await reaches(ref, status)
        await reaches(ref if status == "waiting" else await Locked(kind).dispatch(delay=0.2), "completed")


async def test_a_backlog_does_not_starve_a_caller(app):
    await app.dispatch_many([Paced()] * 2000)
    async with app.worker():
        await lines_are(app, 1)
        for _ in range(3):
            assert await passes(RateLimited(2, 0.2, "api"), timeout=20)


class Probe(Job, max_attempts=1):
    def middleware(self):
        return [CircuitBreaker("api", min_calls=1, window=0.4)]

    async def handle(self) -> list[bool]:
        return await asyncio.gather(*[passes(*self.middleware(), tokens(1), timeout=10) for _ in range(2)])


@pytest.mark.parametrize("in_job", [True, False])
async def test_the_blocks_inside_a_breakers_one_probe_pass_it_too(app, in_job):
    with pytest.raises(KeyError):
        async with acquire(*Probe().middleware()):
            raise KeyError
    if in_job:
        async with app.worker():
            assert await (await Probe().dispatch()).result(timeout=30) == [True, True]
    else:
        async with acquire(*Probe().middleware()):
            assert await Probe().handle() == [True, True]
