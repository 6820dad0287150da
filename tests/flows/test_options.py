"""Tenants, order, deadlines and locks in chains, batches and callbacks."""

import asyncpg
import pytest

from queuety_async import Batch, Chain, Job, current_job
from queuety_async.middleware import UniqueJob, WithoutOverlapping
from tests.support import reaches

from .test_chains import Step, started


class Ship(Job, tenant="shop {shop}", in_order="parcels of {shop}", retry_for=60, expires=3600):
    shop: int

    async def handle(self): ...


class LockedStep(Job):
    key: str
    lock: str

    def middleware(self):
        return [{"overlap": WithoutOverlapping, "unique": UniqueJob}[self.lock](self.key)]

    async def handle(self):
        run = current_job()
        async with run.app.state.pool.acquire() as connection, connection.transaction():
            await run.complete(connection)


async def options_of(ref):
    info = await ref.info()
    return info.tenant, info.in_order, info.retry_for, round((info.expires_at - info.created_at).total_seconds())


@pytest.mark.parametrize("kind", [Chain, Batch])
async def test_each_job_has_its_classs_options_unless_the_dispatch_gives_others(app, kind):
    own = await kind([Ship(1), Ship(2)]).dispatch()
    given = await kind([Ship(1), Ship(2)]).dispatch(tenant="t", in_order="k", retry_for=5, expires=600)
    await app.worker().drain()
    assert [await options_of(job) for job in own.jobs] == [(f"shop {n}", f"parcels of {n}", 60, 3600) for n in (1, 2)]
    assert [await options_of(job) for job in given.jobs] == [("t", "k", 5, 600)] * 2
    assert [(await ref.info()).status for ref in (own, given)] == ["completed"] * 2


async def test_a_callback_has_its_classs_options(app):
    ref = await Batch([Ship(1)], then=Ship(2)).dispatch(tenant="t", expires=600)
    await app.worker().drain()
    callback = app.job((await ref.info()).callbacks["then"])
    assert await options_of(callback) == ("shop 2", "parcels of 2", 60, 3600)
    assert (await callback.info()).status == "completed"


@pytest.mark.parametrize("kind", [Chain, Batch])
async def test_a_flow_keeps_its_place_among_the_jobs_of_its_order_key(app, journal, kind):
    await Step("a", "fail once").dispatch(in_order="k", max_attempts=2)
    await kind([Step("b"), Step("c")]).dispatch(in_order="k")
    await Step("d").dispatch(in_order="k", priority=9)
    await app.worker().drain()
    assert started(journal) == "aabcd"


@pytest.mark.parametrize(("blocks", "expected"), [(True, "a"), (False, "ab")])
async def test_a_burial_in_a_batch_blocks_its_order_key_unless_told_not_to(app, journal, blocks, expected):
    batch = Batch([Step("a", "fail once"), Step("b")], allow_failures=True)
    await batch.dispatch(in_order="k", block_on_burial=blocks)
    await app.worker().drain()
    assert started(journal) == expected


async def test_a_step_that_expires_while_it_waits_ends_its_chain_there(app, journal):
    class Urgent(Step, expires=0.05):
        pass

    ref = await Chain([Step("a", "wait"), Urgent("b"), Step("c")]).dispatch()
    async with app.worker():
        await reaches(ref.jobs[1], "skipped")
        journal.release()
        info = await ref.wait(30)
    assert (started(journal), info.completed, info.cancelled) == ("a", 1, 1)


@pytest.mark.parametrize("lock", ["overlap", "unique"])
async def test_steps_that_share_a_lock_and_complete_in_their_own_transactions_all_run(app, dsn, lock):
    async with asyncpg.create_pool(dsn, min_size=1, max_size=4) as app.state.pool, app.worker(), app.worker():
        refs = [await Chain([LockedStep(f"key {n}", lock)] * 4).dispatch() for n in range(30)]
        assert [(await ref.wait(60)).completed for ref in refs] == [4] * 30
