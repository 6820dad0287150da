"""Limits that users write: subclasses of `Guard`, and layers that call `take`, `Wait` and `close`."""

import asyncio
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import pytest

from queuety_async import Gate, Guard, Skip, Wait, acquire, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited
from queuety_async.testing import drain
from tests.support import counts, eventually, has_counts, reaches, sql

from .limited import Limited, claims, hold

T = TypeVar("T")


class Seats(Guard):
    def __init__(self, key, seats=1, cost=1):
        self.key, self.seats, self.cost = key, seats, cost

    def gate(self, job):
        return Gate("Seats", self.key_for(job), limit=self.seats)


def taking(key, **options):
    async def layer(job, next):
        gate = Gate("Own", key, **options)
        if not (slot := await current_job().take(gate)):
            raise Wait(gate)
        with slot:
            await next(job)

    return layer


async def test_a_guard_is_passed_together_with_the_built_ins_and_its_backlog_waits_once(app, state):
    state.layers = lambda job: [RateLimited(21, 3600), Seats("hall")]
    async with app.worker():
        await hold(state)
        refs = await app.dispatch_many([Limited(n) for n in range(20)])
        await has_counts(app, processing=1, waiting=20)
        assert (await refs[0].info()).reason == "Seats 'hall': 1 at a time"
        state.release.set()
        await has_counts(app, completed=21)
    assert state.starts == ["held", *range(20)]
    assert await claims(app) == 41


async def test_the_hooks_of_guards_nest_as_layers_do(app, state):
    class Noting(Seats):
        @asynccontextmanager
        async def admitted(self, slot, holder):
            state.starts.append(f"enter {self.key}")
            try:
                yield
            finally:
                state.starts.append(f"leave {self.key}")

        def ended(self, slot, holder, error):
            state.starts.append(f"{self.key} saw {type(error).__name__}")
            raise Skip(self.key)

    async def fail(job):
        raise OSError

    state.layers, state.work = lambda job: [Noting("a"), Noting("b")], fail
    ref = await Limited("job").dispatch()
    await drain(app)
    assert state.starts == ["enter a", "enter b", "job", "leave b", "b saw OSError", "leave a", "a saw Skip"]
    assert (await ref.info()).reason == "a"
    assert not await sql(app, "SELECT FROM queuety.gates WHERE held > 0")


@pytest.mark.parametrize(("order", "status"), [(1, "skipped"), (-1, "waiting")])
async def test_the_outermost_guard_that_refuses_decides(app, state, order, status):
    class Impatient(Seats):
        waits = False

        def refusal(self, slot, holder):
            return Skip("full")

    state.layers = lambda job: [Impatient("a"), Seats("b")][::order]
    async with app.worker(shutdown_grace=0):
        await hold(state)
        await reaches(await Limited().dispatch(), status)


@pytest.mark.parametrize(("cost", "words"), [(4, "can never fit"), (-1, "from 0 to"), ("2", "must be a number")])
async def test_a_guards_bad_cost_fails_only_its_own_job(app, state, cost, words):
    state.layers = lambda job: [Seats("hall", 3, cost if job.tag == "bad" else 1.5)]
    bad, _ = await app.dispatch_many([Limited("bad"), Limited("good")])
    await drain(app, timeout=10)
    assert await counts(app) == {"buried": 1, "completed": 1}
    assert words in (await bad.info()).errors[0].message


async def test_a_bad_cost_is_found_in_a_backlog_that_is_parked_unasked(app, state):
    state.layers = lambda job: [Seats("hall", 3, 4 if job.tag == "bad" else 3)]
    async with app.worker(concurrency=10):
        await hold(state)
        await app.dispatch_many([Limited()] * 50 + [Limited("bad")])
        await has_counts(app, processing=1, waiting=50, buried=1)
        state.release.set()


async def test_a_handle_from_a_mixin_or_a_wrapper_is_not_bypassed(app, state):
    class Noting:
        async def handle(self, job, next):
            state.starts.append("mixin")
            return await super().handle(job, next)

    class Mixed(Noting, ConcurrencyLimited):
        pass

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        async def handle(self, job, next):
            state.starts.append("wrapper")
            return await self.inner.handle(job, next)

    state.layers = lambda job: [Mixed(1), Wrapper(RateLimited(1, 1))]
    await Limited("job").dispatch()
    await drain(app)
    assert state.starts == ["mixin", "wrapper", "job"]


def test_a_guard_may_be_generic():
    class Typed(Seats, Generic[T]):
        pass

    assert Typed[int]("hall").gate(None).key == "hall"


async def test_layers_that_take_their_own_slots_exclude_and_are_not_starved(app, state):
    busy = set()

    async def work(job):
        assert busy.isdisjoint(job.tag)
        busy.update(job.tag)
        await asyncio.sleep(0.003)
        busy.difference_update(job.tag)

    state.layers, state.work = lambda job: [taking(key, limit=1) for key in job.tag], work
    await app.dispatch_many([Limited(tag) for tag in ["a", "b", "ab", "ba", *"ab" * 100]])
    await app.worker().drain()
    assert await counts(app) == {"completed": 204}
    assert max(state.starts.index("ab"), state.starts.index("ba")) < 120


async def test_a_handler_that_takes_two_busy_gates_in_turn_is_not_starved(app, state):
    gates = {key: Gate("Own", key, limit=1) for key in "ab"}
    done = []

    async def work(job):
        for key in job.tag:
            if not await current_job().take(gates[key]):
                raise Wait(gates[key])
        await asyncio.sleep(0.003)
        done.append(job.tag)

    state.layers, state.work = lambda job: [], work
    await app.dispatch_many([Limited(tag) for tag in ["a", "b", "ab", *"ab" * 100]])
    await app.worker().drain()
    assert done.index("ab") < 120


async def test_a_window_and_a_closed_gate_of_ones_own_are_skipped_by_drain(app, state):
    async def work(job):
        if len(state.starts) == 1:
            current_job().close(gate := Gate("Own", "api"), 86_400)
            raise Wait(gate)

    async def counting(job, next):
        gate = Gate("Own", "quota", limit=2, window=3600)
        if not (slot := await current_job().take(gate)):
            raise Wait(gate)
        slot.release(count=True)
        await next(job)

    state.layers, state.work = lambda job: [taking("api"), counting], work
    await app.dispatch_many([Limited()] * 6)
    await drain(app)
    assert await counts(app) == {"completed": 6}


async def test_settling_a_slot_that_was_never_counted_refunds_nobody_elses_cost(app, state):
    async def work(job):
        run = current_job()
        counted = await run.take(gate := Gate("Own", "tokens", limit=100, window=3600), 50)
        uncounted = await run.take(gate, 40)
        counted.release(count=True)
        uncounted.release()
        run.settle("tokens", 5)

    state.layers, state.work = lambda job: [], work
    await Limited().dispatch()
    await drain(app)
    assert await eventually(lambda: sql(app, "SELECT used FROM queuety.gates")) == [(55,)]


async def test_workers_hear_when_a_callers_charge_gives_a_window_its_end(app, state, monkeypatch):
    class Quota(Guard):
        def gate(self, job):
            return Gate("Quota", "search", limit=1, window=0.2)

        def ended(self, slot, holder, error):
            slot.release(count=True)

    monkeypatch.setattr("queuety_async.worker.poller.POLL_EVERY", 30)
    state.layers = lambda job: [Quota()]
    async with app.worker():
        async with acquire(Quota()):
            await reaches(ref := await Limited().dispatch(), "waiting")
        await reaches(ref, "completed", timeout=10)
