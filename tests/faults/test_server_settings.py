"""Settings that hosted servers have, and that must change no result."""

from contextlib import ExitStack

import pytest

from queuety_async import Batch, Chain, Job, Queuety
from queuety_async.middleware import RateLimited, ThrottlesExceptions, UniqueJob, WithoutOverlapping
from tests.rig import PGBOUNCER, PgBouncer, Server
from tests.support import eventually, has_counts, sql


class Mixed(Job):
    n: int = 0

    def middleware(self):
        guards = [RateLimited(10, 0.1), WithoutOverlapping(wait=True), UniqueJob(wait=True), ThrottlesExceptions()]
        return [guards[self.n % 4]] if self.n % 3 == 0 else []

    async def handle(self): ...


@pytest.fixture(scope="module")
def shared_server():
    with Server(hostile=False) as server:
        yield server


@pytest.fixture
def dsn(shared_server):
    return shared_server.dsn


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("digits", [0, -15])
async def test_every_job_runs_whatever_the_float_digits(app, shared_server, digits, pooled):
    if pooled and PGBOUNCER is None:
        pytest.skip("pgbouncer is not installed")
    await sql(app, f"ALTER ROLE postgres SET extra_float_digits = {digits}")
    with ExitStack() as stack:
        dsn = stack.enter_context(PgBouncer(shared_server)).dsn if pooled else app.dsn
        async with Queuety(dsn, schema=app.schema, direct_dsn=app.dsn) as hosted, hosted.worker(concurrency=3):
            for n in range(12):
                await (await hosted.dispatch(Mixed(n), delay=n % 2 / 100)).result(10)
            await hosted.dispatch_many([Mixed(n) for n in range(150)])
            await has_counts(app, completed=162)


@pytest.mark.skipif(PGBOUNCER is None, reason="pgbouncer is not installed")
async def test_limited_jobs_run_through_a_pooler_where_arrays_have_no_nulls(app, shared_server):
    await sql(app, "ALTER ROLE postgres SET array_nulls = off")
    with PgBouncer(shared_server) as pooler:
        async with Queuety(pooler.dsn, schema=app.schema, direct_dsn=app.dsn) as hosted, hosted.worker():
            await hosted.dispatch_many([Mixed(n) for n in range(30)])
            await has_counts(app, 10, completed=30)
            await eventually(lambda: sql(app, "SELECT FROM queuety.gates HAVING sum(held) = 0"), 10)


async def test_jobs_run_and_are_pruned_under_a_publication_of_all_tables(app, connection, caplog):
    await sql(app, "CREATE PUBLICATION everything FOR ALL TABLES")
    app.retention = 0.01
    await app.dispatch_many([Mixed(n) for n in range(30)])
    await Mixed().dispatch(connection=connection, in_order="k")
    await Chain([Mixed(), Mixed()]).dispatch()
    await Batch([Mixed()], then=Mixed()).dispatch()
    async with app.worker():
        await has_counts(app)
        await eventually(lambda: sql(app, "SELECT FROM queuety.job_counts HAVING bool_and(compacted) IS NOT false"))
    assert [record.getMessage() for record in caplog.records if record.levelname != "INFO"] == []
    unidentified = """SELECT relname FROM pg_class c WHERE relnamespace = $1::text::regnamespace AND relkind = 'r'
        AND relpersistence = 'p' AND relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert await sql(app, unidentified, app.schema) == []
