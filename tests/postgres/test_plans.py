"""Queue tables go from empty to huge under plans that were made, and cached, while they were small."""

import asyncio

import pytest

from queuety_async import Batch, Job, Queuety, current_job
from queuety_async.middleware import ConcurrencyLimited, RateLimited, WithoutOverlapping
from tests.support import eventually, sql

JOBS = 4000
READS_PER_JOB = 60


class Busy(Job, backoff=0):
    n: int

    def middleware(self):
        return [WithoutOverlapping(str(self.n)), RateLimited(1000, 60, str(self.n % 500)), ConcurrencyLimited(200)]

    async def handle(self):
        current_job().progress(1)
        await asyncio.sleep(0.01)
        if self.n % 4 == 0 and current_job().attempt == 1:
            raise ValueError


async def work(app, count):
    batch = await Batch([Busy(n) for n in range(count)]).dispatch()
    waiting = asyncio.gather(*(ref.result(100) for ref in batch.jobs))
    await sql(app, "SELECT queuety.notify('workers', 'cancelled')")
    await waiting


@pytest.mark.parametrize("statistics", ["none", "empty", "few rows"])
async def test_rows_read_grow_with_the_jobs_and_not_with_the_tables(dsn, schema, statistics, caplog):
    caplog.set_level("ERROR")
    async with Queuety(dsn, schema=schema) as app:
        tables = [name for (name,) in await sql(app, "SELECT tablename FROM pg_tables WHERE schemaname = $1", schema)]
        for table in tables:
            await sql(app, f"ALTER TABLE queuety.{table} SET (autovacuum_enabled = false)")
        if statistics == "few rows":
            await Busy(1).dispatch()
            await app.worker().drain()
            await Busy(1).dispatch(delay=600)
        if statistics != "none":
            await sql(app, f"VACUUM ANALYZE {', '.join(f'queuety.{table}' for table in tables)}")
        async with app.worker(concurrency=500):
            for _ in range(8):
                await work(app, 6)
            await work(app, JOBS)

    # A connection reports its counts as it closes.
    counts = "SELECT relname, seq_tup_read + idx_tup_fetch, n_tup_del FROM pg_stat_user_tables WHERE schemaname = $1"
    async with Queuety(dsn, schema=schema) as app:

        async def reported():
            rows = await sql(app, counts, schema)
            return any(name == "live" and deleted >= JOBS + 48 for name, _, deleted in rows) and rows

        rows = await eventually(reported)
    assert {name: read // JOBS for name, read, _ in rows if read > READS_PER_JOB * JOBS} == {}
