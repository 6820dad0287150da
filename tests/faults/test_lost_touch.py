"""A worker that loses an answer, or is given up for dead, leaves no job stuck and starts none that it has lost."""

import asyncio
import signal

import asyncpg
import pytest

from queuety_async import Job, Queuety, current_job
from tests.rig import Proxy, Server
from tests.support import eventually, has_counts, held_until, note, reaches, sql

from .jobs import CLEAN, Task, ended, session_pid


class CompletesSlowly(Job):
    async def handle(self):
        connection = await asyncpg.connect(current_job().app.dsn)
        async with connection.transaction():
            await current_job().complete(connection)
            note("uncommitted")
            await held_until()
        await connection.close()


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def dsn(server):
    return server.dsn


async def claim_unheard(app, proxy, worker):
    """Have the worker behind the proxy claim a job, and hold its answer back. Returns the job."""
    await (await app.dispatch(Task("warm"))).result(30)
    # The result may get here before the worker's own answer has passed the proxy.
    await worker._runtime.exchange.batcher.idle()
    proxy.stall(requests=False)
    ref = await app.dispatch(Task("lost"), in_order="k")
    await reaches(ref, "processing")
    return ref


async def test_a_claim_whose_answer_is_lost_is_undone_even_if_its_row_is_locked(app, proxy, connection, journal):
    async with Queuety(proxy.dsn, schema=app.schema, direct_dsn=app.dsn).worker() as worker:
        ref = await claim_unheard(app, proxy, worker)
        async with connection.transaction():
            await connection.execute(f"SELECT FROM {app.schema}.live FOR UPDATE")
            proxy.drop()
            proxy.resume()
            await eventually(lambda: sql(app, "SELECT FROM queuety.workers WHERE generation > 0"))
        assert await ended(ref, 10) == CLEAN


async def test_a_claim_that_is_answered_after_the_worker_was_given_up_starts_nothing(app, proxy, journal):
    async with Queuety(proxy.dsn, schema=app.schema, direct_dsn=app.dsn).worker() as worker:
        ref = await claim_unheard(app, proxy, worker)
        await eventually(lambda: sql(app, "SELECT FROM queuety.workers, queuety.rescue(id, seen_at) r WHERE r = 1"))
        await eventually(lambda: sql(app, "SELECT FROM queuety.workers WHERE id = 2"))
        proxy.resume()
        assert await ended(ref) == CLEAN
    assert len(journal("start", tag="lost")) == 1


async def test_a_worker_that_is_cut_off_stops_its_ordered_job_before_another_takes_over(app, server, journal):
    async with Proxy(server) as proxy, Queuety(proxy.dsn, schema=app.schema).worker(shutdown_grace=0):
        await app.dispatch_many([Task("first", until="go"), Task("second")], in_order="k")
        await journal.wait("start")
        async with app.worker():
            proxy.stall()
            await asyncio.gather(*proxy.drop(), return_exceptions=True)
            await journal.wait("start", 2)
            journal.release()
            await has_counts(app, completed=2)
        proxy.resume()
    assert journal.most_at_once() == 1


async def test_the_open_completion_of_a_frozen_worker_does_not_keep_its_job_from_being_rescued(app, workers, journal):
    frozen = await workers.start()
    ref = await CompletesSlowly().dispatch()
    await journal.wait("uncommitted")
    frozen.send_signal(signal.SIGSTOP)
    journal.release()
    await sql(app, "SELECT pg_terminate_backend($1)", await session_pid(app, frozen))
    async with app.worker():
        assert await ended(ref, 15) == CLEAN
