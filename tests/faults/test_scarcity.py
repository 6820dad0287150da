"""A worker that is short of connections, of room in the lock table, or of time on its event loop."""

import asyncio
import time

import pytest

from queuety_async import DatabaseError, Job, Queuety
from tests.rig import Server, dsn_at
from tests.support import counts, eventually, has_counts, held_until, note, sql

from .jobs import Task, session_pid


class Computes(Job):
    slices: int

    async def handle(self):
        note("start")
        for _ in range(self.slices):
            time.sleep(0.02)
            await asyncio.sleep(0)
        note("end")


class ComputesOnCue(Job):
    async def handle(self):
        note("start")
        await held_until()
        for _ in range(6):
            time.sleep(0.02)
            await asyncio.sleep(0)


@pytest.fixture(scope="module")
def small_server():
    with Server(max_connections=20, max_locks_per_transaction=10) as server:
        yield server


@pytest.fixture
def dsn(small_server):
    return small_server.dsn


@pytest.fixture
async def limited(app, small_server):
    """An app whose role has a connection limit. It has no connection open."""
    await sql(app, f"CREATE ROLE {app.schema} LOGIN IN ROLE postgres")
    async with Queuety(dsn_at(small_server.port, app.schema), schema=app.schema) as limited:
        await end_connections(app)
        yield limited


async def allow(app, connections):
    await sql(app, f"ALTER ROLE {app.schema} CONNECTION LIMIT {connections}")


async def end_connections(app, query="%"):
    backends = "FROM pg_stat_activity WHERE usename = $1 AND query LIKE $2"
    assert await sql(app, f"SELECT pg_terminate_backend(pid, 5000) {backends}", app.schema, query)


async def test_jobs_that_compute_are_recorded_as_they_end(app, workers, journal):
    await app.dispatch_many([Computes(1 + n % 10) for n in range(1000)])
    await workers.start("--concurrency", "30")
    await journal.wait("end", 60, timeout=60)
    assert (await counts(app))["completed"] >= 30


async def test_a_worker_whose_jobs_compute_keeps_them_when_its_session_drops(app, workers, journal):
    busy = await workers.start()
    await app.dispatch_many([ComputesOnCue()] * 60)
    await journal.wait("start", 60)
    async with app.worker(queues=["none"]):
        session = await session_pid(app, busy)
        journal.release()
        await asyncio.sleep(0.2)
        await sql(app, "SELECT pg_terminate_backend($1)", session)
        await has_counts(app, completed=60, timeout=60)
    assert len(journal("start")) == 60


async def test_a_worker_that_cannot_open_its_connections_refuses_to_start(app, limited, journal):
    await allow(app, 2)
    await Task().dispatch()
    with pytest.raises(DatabaseError, match="too many connections"):
        await limited.worker().drain()
    assert journal() == []


async def test_a_worker_that_loses_its_connection_for_outcomes_borrows_another(app, limited, journal):
    async with limited.worker():
        await (await app.dispatch(Task())).result(10)
        await allow(app, 2)
        await end_connections(app, "%CALL%")
        await app.dispatch_many([Task()] * 200)
        await has_counts(app, completed=201)
    assert len(journal("start")) == 201


async def test_a_worker_opens_its_own_connection_again_when_it_may(app, limited, journal):
    async with limited.worker():
        await app.dispatch(Task(until="go"))
        await journal.wait("start")
        await end_connections(app, "%CALL%")
        journal.release()
        await has_counts(app, completed=1)

        async def has_its_three_and_one_for_schedules():
            return len(await sql(app, "SELECT FROM pg_stat_activity WHERE usename = $1", app.schema)) == 4

        await eventually(has_its_three_and_one_for_schedules)


async def test_a_worker_with_no_connection_for_outcomes_takes_no_more_jobs(app, limited, journal, caplog):
    caplog.set_level("DEBUG", "queuety_async")  # Another activity may be the one that warns.
    async with limited.worker(concurrency=5):
        await app.dispatch_many([Task(until="go")] * 200)
        await journal.wait("start", 5)
        await allow(app, 1)
        session = "SELECT pid FROM pg_locks WHERE classid = 'queuety.workers'::regclass"
        others = f"FROM pg_stat_activity WHERE usename = $1 AND pid NOT IN ({session})"
        await sql(app, f"SELECT pg_terminate_backend(pid, 5000) {others}", app.schema)
        journal.release()
        await eventually(lambda: "failed while recording" in caplog.text)
        assert await counts(app) == {"pending": 195, "processing": 5}
        await allow(app, -1)
        await has_counts(app, completed=200)
    assert len(journal("start")) == 200


async def test_workers_keep_to_half_of_the_servers_lock_table(app, journal):
    async with app.worker(concurrency=200), app.worker(concurrency=200):
        await eventually(
            lambda: sql(app, "SELECT FROM queuety.workers HAVING min(seen_at) > max(started_at) + '0.5 s'")
        )
        await app.dispatch_many([Task(until="go", lock="unique", key=str(n)) for n in range(300)])
        await eventually(
            lambda: sql(app, "SELECT FROM queuety.live HAVING count(*) FILTER (WHERE deferrals > 1) >= 200")
        )
        await journal.wait("start", 100)
        started = len(journal("start"))
        journal.release()
        await has_counts(app, completed=300)
    assert started == 20 * 10 / 2
