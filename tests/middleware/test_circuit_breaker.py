import asyncio
import random
from contextlib import suppress

import pytest

from queuety_async import Bury, Job, acquire, current_job, steps
from queuety_async.middleware import BuryOn, CircuitBreaker, Timeout
from tests.admin.test_overrides import shown
from tests.limits.test_acquire import passes
from tests.support import eventually, has_counts, reaches, sql


class Call(Job, backoff=0.01):
    window: float = 2
    is_poison: bool = False

    def middleware(self):
        return [CircuitBreaker("api", window=self.window), Timeout(20)]

    async def handle(self) -> None:
        state = current_job().app.state
        state.calls += 1
        await asyncio.sleep(0.005)
        if state.is_down or self.is_poison:
            raise ConnectionError


class Hangs(Job, max_attempts=1):
    """Its call hangs while the API is down, until a time limit outside the breaker stops it."""

    stack: str
    min_calls: int = 1

    def breaker(self):
        return CircuitBreaker("api", window=2, min_calls=self.min_calls)

    def middleware(self):
        return {
            "timeout": [Timeout(0.5), self.breaker()],
            "job_timeout": [self.breaker()],
            "bury": [BuryOn(TimeoutError), Timeout(0.5), self.breaker()],
        }.get(self.stack, [Timeout(0.5)])

    async def handle(self) -> None:
        if self.stack == "step":
            await steps.run("call", hang_while_down, middleware=[self.breaker()])
        elif self.stack == "acquire":
            async with acquire(self.breaker()):
                await hang_while_down()
        else:
            await hang_while_down()


class Gone(Job):
    by_layer: bool

    def middleware(self):
        return [CircuitBreaker("api"), BuryOn(KeyError)]

    async def handle(self) -> None:
        raise KeyError if self.by_layer else Bury("there is no such contact")


async def hang_while_down():
    state = current_job().app.state
    if state.is_down:
        state.is_down = False
        await asyncio.Future()


async def call(breaker, error=None):
    with suppress(KeyError, ConnectionError):
        async with acquire(breaker, timeout=0):
            if error:
                raise error


async def test_an_outage_gets_single_probes_and_spends_no_attempts(app, admin):
    app.state.calls, app.state.is_down = 0, True
    await app.dispatch_many([Call()] * 200)
    async with app.worker(concurrency=20):
        await shown(admin, "Breaker", state="tripped")
        await eventually(lambda: sql(app, "SELECT FROM queuety.gates WHERE pause = 1 AND held = 0"))
        assert app.state.calls <= 45
        app.state.is_down = False
        await has_counts(app, completed=200)
    assert not await sql(app, "SELECT FROM queuety.jobs WHERE attempts > 1")


@pytest.mark.parametrize("stack", ["timeout", "job_timeout", "step", "acquire"])
async def test_a_call_that_hangs_in_an_outage_spends_no_attempt_whichever_limit_stops_it(app, stack):
    app.state.is_down = True
    async with app.worker(job_timeout=0.5 if stack == "job_timeout" else 300):
        ref = await Hangs(stack).dispatch()
        await ref.result(timeout=30)
    info = await ref.info()
    assert (info.attempts, info.errors, app.state.is_down) == (1, [], False)


@pytest.mark.parametrize("job", [Hangs("timeout", min_calls=10), Hangs("bury")], ids=["no outage", "BuryOn"])
async def test_a_timeout_outside_the_breaker_still_ends_a_job_that_has_no_excuse(app, job):
    app.state.is_down = True
    async with app.worker():
        info = await reaches(await job.dispatch(), "buried")
    assert info.deferrals == 0
    assert "Timeout of 0.5 s" in info.errors[-1].message


async def test_an_outage_after_a_healthy_spell_spends_no_attempts_while_the_share_still_rises(app):
    breaker = CircuitBreaker("api")
    await asyncio.gather(*[call(breaker) for _ in range(100)])
    for _ in range(10):
        await call(breaker, ConnectionError)
    app.state.calls, app.state.is_down = 0, True
    async with app.worker():
        ref = await Call(window=60).dispatch()
        await eventually(lambda: sql(app, "SELECT FROM queuety.jobs WHERE deferrals > 0 OR status = 'buried'"))
        assert await passes(breaker), "it has yet to trip"
        app.state.is_down = False
        await ref.result(timeout=30)
    assert (await ref.info()).errors == []


async def test_a_job_that_has_often_been_deferred_for_other_reasons_is_still_excused_in_an_outage(app):
    breaker = CircuitBreaker("api", window=2)
    for _ in range(10):
        await call(breaker, ConnectionError)
    app.state.calls, app.state.is_down = 0, True
    ref = await Call().dispatch()
    await sql(app, "UPDATE queuety.live SET deferrals = 50")
    async with app.worker():
        await eventually(lambda: sql(app, "SELECT FROM queuety.jobs WHERE deferrals > 50 OR errors IS NOT NULL"))
        app.state.is_down = False
        await ref.result(timeout=30)
    assert (await ref.info()).errors == []


@pytest.mark.parametrize("by_layer", [False, True])
async def test_jobs_that_bury_themselves_do_not_trip_it(app, by_layer):
    await app.dispatch_many([Gone(by_layer)] * 60)
    async with app.worker(concurrency=5):
        await has_counts(app, buried=60)
    assert await passes(CircuitBreaker("api"))


async def test_a_job_that_fails_while_others_succeed_spends_its_attempts(app):
    app.state.calls, app.state.is_down = 0, False
    await app.dispatch_many([Call(is_poison=n == 20) for n in range(40)])
    async with app.worker():
        await has_counts(app, completed=39, buried=1)
    assert app.state.calls == 42


async def test_a_job_ends_even_if_the_outage_does_not(app):
    app.state.calls, app.state.is_down = 0, True
    await call(CircuitBreaker("api", window=0.2, min_calls=1), KeyError)
    async with app.worker():
        info = await reaches(await Call(window=0.2).dispatch(), "buried", timeout=60)
    assert info.attempts == 3 < app.state.calls


async def test_a_steady_twentieth_of_failures_never_opens_it(app):
    dice = random.Random(1)
    for _ in range(30):
        await asyncio.gather(*[call(CircuitBreaker("api"), dice.random() < 0.05 and KeyError) for _ in range(20)])
    assert await passes(CircuitBreaker("api"))


async def test_a_long_healthy_spell_does_not_hide_an_outage_and_only_its_errors_count(app, admin):
    breaker = CircuitBreaker("api", on=ConnectionError)
    for error in None, KeyError:
        for _ in range(20):
            await asyncio.gather(*[call(breaker, error) for _ in range(25)])
    with suppress(TimeoutError):
        for _ in range(200):
            await call(breaker, ConnectionError)
    assert (await shown(admin, "Breaker")).state in ("tripped", "probing")
