import asyncio
import random
from contextlib import suppress

from queuety_async import Job, acquire, current_job
from queuety_async.middleware import CircuitBreaker, Timeout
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
