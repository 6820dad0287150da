"""What one job or caller gets wrong, or holds on to, stays its own problem."""

import asyncpg
import pytest

from queuety_async import Defer, Job, Skip, Wait, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited, UniqueJob, WithoutOverlapping
from tests.support import counts, eventually, has_counts, reaches, sql

from .jobs import Held


class Marked(str):
    def __str__(self):
        return self


class Number(int):
    pass


class HalfMadeDefer(Defer):
    def __init__(self):
        pass


class HalfMadeSkip(Skip):
    def __init__(self):
        pass


async def test_subclasses_of_str_and_int_work_as_keys_limits_and_messages(app, release):
    class Odd(Held):
        def middleware(self):
            return [UniqueJob(Marked("k")), RateLimited(Number(5), 1, Marked("k"))]

        async def handle(self):
            current_job().progress(Number(0), Number(0), Marked("<b>"))
            await super().handle()

    ref = await Odd().dispatch()
    async with app.worker():
        await eventually(lambda: sql(app, "SELECT FROM queuety.workers WHERE locks <> '[]'"))
        release.set()
        assert (await reaches(ref, "completed")).progress.message == "<b>"


@pytest.mark.parametrize("signal", [lambda: Wait("crm"), HalfMadeDefer, HalfMadeSkip])
async def test_a_badly_made_signal_fails_only_its_own_job(app, release, signal):
    class Confused(Held):
        async def handle(self):
            raise signal()

    release.set()
    await app.dispatch_many([Held(), Confused(), Held()])
    await app.worker().drain()
    assert await counts(app) == {"completed": 2, "buried": 1}


async def test_cancelling_a_running_job_frees_its_unique_key_at_once(app, release):
    class SlowToStop(Held):
        async def handle(self):
            try:
                await super().handle()
            finally:
                await release.wait()

    async with app.worker():
        first = await SlowToStop().dispatch(unique=True)
        await reaches(first, "processing")
        await first.cancel()
        assert (await SlowToStop().dispatch(unique=True)).created
        release.set()


async def test_a_failed_hook_that_shutdown_cuts_short_runs_again(app, release):
    class Mourns(Job, max_attempts=1):
        async def handle(self):
            raise ValueError

        async def failed(self, error):
            calls.append("began")
            await release.wait()
            calls.append("ended")

    calls = []
    await Mourns().dispatch()
    async with app.worker(shutdown_grace=0):
        await eventually(lambda: calls)
    release.set()
    await app.worker().drain()
    assert (calls, await counts(app)) == (["began", "began", "ended"], {"buried": 1})


async def test_a_debounce_in_an_open_transaction_does_not_hold_up_a_running_twin(app, release, connection):
    async with app.worker():
        running = await Held(1).dispatch(unique="k")
        await reaches(running, "processing")
        async with connection.transaction():
            later = await Held(2).dispatch(unique="k", debounce=600, connection=connection)
            release.set()
            await reaches(running, "completed")
    assert later.created
    assert await Held(3).dispatch(unique="k") == later == await Held(4).dispatch(unique="k", debounce=600)


async def test_a_waiter_whose_row_is_locked_is_passed_over_and_woken_later(app, release, connection):
    class OneAtATime(Held):
        def middleware(self):
            return [ConcurrencyLimited(1)]

    async with app.worker():
        await reaches(await OneAtATime().dispatch(), "processing")
        await eventually(lambda: sql(app, "SELECT FROM queuety.gates"))
        locked, behind = await app.dispatch_many([OneAtATime()] * 2)
        await has_counts(app, processing=1, waiting=2)
        async with connection.transaction():
            await connection.execute(f"SELECT FROM {app.schema}.live WHERE id = $1 FOR UPDATE", locked.id)
            release.set()
            await reaches(behind, "completed")
        await reaches(locked, "completed")


async def test_a_trickle_of_jobs_on_one_lock_runs_in_order(app):
    class Turn(Job):
        n: int

        def middleware(self):
            return [WithoutOverlapping(wait=True)]

        async def handle(self):
            order.append(self.n)

    order = []
    async with app.worker() as worker:
        for n in range(0, 300, 2):
            await app.dispatch_many([Turn(n), Turn(n + 1)])
            await eventually(lambda n=n: len(order) > n - 2)
        await worker.drain()
    assert order == list(range(300))


async def test_a_large_dispatch_on_an_autocommit_connection_is_all_or_nothing(app, connection):
    await sql(app, "ALTER TABLE queuety.live ADD CHECK (payload <> '{\"n\":-1}')")
    with pytest.raises(asyncpg.CheckViolationError):
        await app.dispatch_many([Held()] * 11_000 + [Held(-1)], connection=connection)
    assert await counts(app) == {}
