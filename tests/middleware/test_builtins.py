"""Every row of the built-in middleware table, on three worker processes."""

import asyncio
import math
from datetime import timedelta

import pytest

from queuety_async import Job, current_job
from queuety_async.middleware import (
    BuryOn,
    ConcurrencyLimited,
    RateLimited,
    ThrottlesExceptions,
    Timeout,
    UniqueJob,
    WithoutOverlapping,
)
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql

BUILT_INS = {kind.__name__: kind for kind in (
    ConcurrencyLimited, RateLimited, ThrottlesExceptions, Timeout, UniqueJob, WithoutOverlapping
)}  # fmt: skip


def layer(kind, **arguments):
    return kind.__name__, arguments


class Guarded(Job, max_attempts=1, backoff=0):
    layers: list[tuple[str, dict]]
    seconds: float = 0
    fails: bool = False
    held: bool = False
    tag: str = ""

    def middleware(self):
        return [BUILT_INS[name](**arguments) for name, arguments in self.layers]

    async def handle(self):
        note("start", id=current_job().id, tag=self.tag)
        try:
            await (held_until() if self.held else asyncio.sleep(self.seconds))
        finally:
            note("end", id=current_job().id, tag=self.tag)
        if self.fails:
            raise ConnectionError("the supplier is down")


class OtherClass(Guarded):
    pass


class ImportProducts(Job, queue="imports", max_attempts=5):
    supplier_id: int

    async def handle(self):
        note("start", supplier=self.supplier_id)
        await held_until()

    def middleware(self):
        return [
            Timeout(seconds=300),
            WithoutOverlapping(key=f"import_supplier_{self.supplier_id}", release_after=600),
            RateLimited(max=5, window=60),
        ]


@pytest.fixture
async def three(workers):
    """So few slots each that a handful of jobs is spread over all of them."""
    return await workers.start_many(3, "--concurrency", "3")


async def test_three_layers_together(app, three, journal):
    await ImportProducts(7).dispatch()
    await journal.wait("start")
    twin = await ImportProducts(7).dispatch()
    assert "import_supplier_7" in (await reaches(twin, "skipped")).reason
    await app.dispatch_many([ImportProducts(n) for n in range(10, 17)])
    await has_counts(app, processing=5, waiting=3, skipped=1)
    journal.release()
    await has_counts(app, completed=5, waiting=3, skipped=1)
    assert len(journal("start")) == 5


async def test_timeout_cancels_and_fails_the_attempt(app, three, journal):
    refs = await app.dispatch_many([Guarded([layer(Timeout, seconds=0.2)], held=True)] * 9, max_attempts=2)
    for ref in refs:
        assert [error.type for error in (await reaches(ref, "buried")).errors] == ["JobTimeout"] * 2
    assert len(journal("end")) == 18


async def test_rate_limit_counts_starts_whether_they_succeed_or_not(app, three, journal):
    limit = [layer(RateLimited, max=5, window=2)]
    await app.dispatch_many([Guarded(limit, seconds=0.3, fails=n % 2 == 0) for n in range(16)])
    await has_counts(app, completed=8, buried=8)
    assert journal.most_starts_within(2) == 5
    assert len({entry["pid"] for entry in journal()}) > 1


async def test_rate_limit_spends_no_attempt(app, three):
    await app.dispatch_many([Guarded([layer(RateLimited, max=2, window=0.2)])] * 20)
    await has_counts(app, completed=20)
    assert await sql(app, "SELECT DISTINCT attempts FROM queuety.jobs") == [(1,)]


async def test_rate_limit_can_spend_attempts(app, three):
    limit = [layer(RateLimited, max=2, window=600, spend_attempt=True)]
    refs = await app.dispatch_many([Guarded(limit)] * 9, max_attempts=2)
    await has_counts(app, completed=2, buried=7)
    errors = [error.type for ref in refs for error in (await ref.info()).errors]
    assert errors == ["RateLimitExceeded"] * 14


async def test_a_slot_goes_back_when_an_inner_layer_stops_the_job(app, three, journal):
    await Guarded([layer(UniqueJob, key="k")], held=True).dispatch()
    await journal.wait("start")
    limit = layer(RateLimited, max=1, window=600)
    await app.dispatch_many([Guarded([limit, layer(UniqueJob, key="k")])] * 5)
    await has_counts(app, processing=1, skipped=5)
    await reaches(await Guarded([limit]).dispatch(), "completed")


async def test_keys_default_to_the_class_and_explicit_ones_are_shared(app, three):
    own, shared = [layer(RateLimited, max=1, window=600)], [layer(RateLimited, max=1, window=600, key="api")]
    await app.dispatch_many([Guarded(own), OtherClass(own), Guarded(shared), OtherClass(shared)])
    await has_counts(app, completed=3, waiting=1)


async def test_throttle_trips_and_a_success_does_not_clear_it(app, three, journal):
    throttle = [layer(ThrottlesExceptions, max_attempts=3)]
    for fails in True, True, False, True:
        info = await reaches(await Guarded(throttle, fails=fails).dispatch(), "buried" if fails else "completed")
    assert 'raise ConnectionError("the supplier is down")' in info.errors[0].traceback
    assert any("raise ConnectionError" in process.log for process in three)
    refs = await app.dispatch_many([Guarded(throttle)] * 9)
    await has_counts(app, buried=3, completed=1, waiting=9)
    info = await refs[0].info()
    assert (info.attempts, "ThrottlesExceptions" in info.reason, len(journal("start"))) == (0, True, 4)


async def test_each_exception_restarts_the_throttles_window(app, three, journal):
    throttle = [layer(ThrottlesExceptions, max_attempts=1, decay_minutes=3 / 60)]
    await Guarded(throttle, fails=True, held=True, tag="late").dispatch()
    await journal.wait("start")
    await reaches(await Guarded(throttle, fails=True).dispatch(), "buried")
    waiter = await Guarded(throttle, tag="waiter").dispatch()
    await reaches(waiter, "waiting")
    journal.release()
    await reaches(waiter, "completed")
    assert journal("start", tag="waiter")[0]["at"] - journal("end", tag="late")[0]["at"] >= 3


@pytest.mark.parametrize("order", [1, -1])
async def test_a_timeout_counts_against_the_throttle_from_either_side(app, three, order):
    layers = [layer(Timeout, seconds=1), layer(ThrottlesExceptions, max_attempts=1)][::order]
    await reaches(await Guarded(layers, held=True).dispatch(), "buried")
    await reaches(await Guarded(layers).dispatch(), "waiting")


async def test_throttle_can_spend_attempts(app, three):
    throttle = [layer(ThrottlesExceptions, max_attempts=1, spend_attempt=True)]
    info = await reaches(await Guarded(throttle, fails=True).dispatch(max_attempts=3), "buried")
    assert [error.type for error in info.errors] == ["ConnectionError", "Throttled", "Throttled"]


@pytest.mark.parametrize("lock", [UniqueJob, WithoutOverlapping])
async def test_a_lock_skips_its_twins_and_is_free_once_the_job_is_over(app, three, journal, lock):
    await app.dispatch_many([Guarded([layer(lock, key="k")], held=True)] * 30)
    await has_counts(app, processing=1, skipped=29)
    journal.release()
    await has_counts(app, completed=1, skipped=29)
    for _ in range(20):
        await (await Guarded([layer(lock, key="k")]).dispatch()).result(30)
    assert journal.most_at_once() == 1


@pytest.mark.parametrize("lock", [UniqueJob, WithoutOverlapping])
async def test_with_wait_every_job_takes_its_turn(app, three, journal, lock):
    await app.dispatch_many([Guarded([layer(lock, key="k", wait=True)], seconds=0.002)] * 60)
    await has_counts(app, completed=60)
    assert journal.most_at_once() == 1


async def test_a_waiting_unique_job_waits_for_one_that_does_not(app, three, journal):
    await Guarded([layer(UniqueJob, key="k")], held=True).dispatch()
    await journal.wait("start")
    await reaches(await Guarded([layer(UniqueJob, key="k", wait=True)]).dispatch(), "waiting")
    journal.release()
    await has_counts(app, completed=2)
    assert journal.most_at_once() == 1


async def test_a_holder_is_cancelled_when_its_lock_expires(app, three, journal):
    lock = [layer(WithoutOverlapping, key="k", release_after=0.5, wait=True)]
    refs = await app.dispatch_many([Guarded(lock, held=True)] * 3)
    for ref in refs:
        assert (await reaches(ref, "buried")).errors[0].type == "LockExpired"
    assert journal.most_at_once() == 1


async def test_concurrency_limit_holds_across_workers(app, three, journal):
    await app.dispatch_many([Guarded([layer(ConcurrencyLimited, max=4)], held=True)] * 40)
    await has_counts(app, processing=4, waiting=36)
    journal.release()
    await has_counts(app, completed=40)
    assert journal.most_at_once() == 4


async def test_a_dead_workers_slots_come_free(app, workers, journal):
    doomed = await workers.start()
    await app.dispatch_many([Guarded([layer(ConcurrencyLimited, max=2)], held=True)] * 6)
    await has_counts(app, processing=2, waiting=4)
    await workers.start()
    doomed.kill()
    await doomed.exited()
    journal.release()

    async def all_done():
        return await counts(app) == {"completed": 6}

    assert await eventually(all_done)


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, "5", None, True])
@pytest.mark.parametrize(
    ("argument", "build"),
    [
        ("seconds", lambda bad: Timeout(bad)),
        ("max", lambda bad: RateLimited(bad, 1)),
        ("window", lambda bad: RateLimited(1, bad)),
        ("max_attempts", lambda bad: ThrottlesExceptions(bad)),
        ("decay_minutes", lambda bad: ThrottlesExceptions(1, bad)),
        ("on", lambda bad: ThrottlesExceptions(on=bad)),
        ("release_after", lambda bad: WithoutOverlapping("k", bad)),
        ("max", lambda bad: ConcurrencyLimited(bad)),
        ("BuryOn", lambda bad: BuryOn(bad)),
    ],
)
def test_bad_arguments_are_refused_by_name(argument, build, bad):
    with pytest.raises((TypeError, ValueError), match=f"^{argument}"):
        build(bad)


def test_durations_may_be_timedeltas():
    assert RateLimited(1, timedelta(minutes=1)).window == 60
    assert ThrottlesExceptions(1, timedelta(seconds=30)).decay == ThrottlesExceptions(1, 0.5).decay == 30
