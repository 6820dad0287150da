"""Poolers, roles, schema versions and server settings. Each test has a server of its own."""

import asyncio
import re
from contextlib import AsyncExitStack

import asyncpg
import pytest

from queuety_async import ConfigurationError, Job, Queuety
from queuety_async.middleware import ConcurrencyLimited, RateLimited
from tests.rig import PGBOUNCER, PgBouncer, Proxy, dsn_at
from tests.support import Workers, counts, eventually, has_counts, note, sql

from .jobs import CLEAN, Task, ended


class Contended(Job, max_attempts=1):
    def middleware(self):
        return [RateLimited(1000, 1), ConcurrencyLimited(2)]

    async def handle(self):
        note("start")
        await asyncio.sleep(0.002)
        note("end")


@pytest.fixture
def dsn(server):
    return server.dsn


@pytest.fixture
def pooler(server):
    if PGBOUNCER is None:
        pytest.skip("pgbouncer is not installed")
    with PgBouncer(server) as pooler:
        yield pooler


async def execute(server, script):
    connection = await asyncpg.connect(server.dsn)
    await connection.execute(script)
    await connection.close()


async def test_installing_dispatching_and_results_work_through_pgbouncer(server, pooler, journal):
    async with Queuety(pooler.dsn) as pooled, Queuety(server.dsn).worker():
        refs = []
        for n in range(10):
            refs += await asyncio.gather(
                pooled.dispatch(Task(f"{n}a")), pooled.dispatch(Task(f"{n}b"), unique=True), pooled.stats()
            )
            refs[-1:] = await pooled.dispatch_many([Task(f"{n}c")])
        results = await asyncio.gather(*[ref.result(30) for ref in refs])
    assert results == [f"{n}{letter}" for n in range(10) for letter in "abc"]


@pytest.mark.parametrize("direct_dsn_is_pooled_too", [False, True])
async def test_a_worker_refuses_pgbouncer_without_a_direct_connection(pooler, workers, direct_dsn_is_pooled_too):
    worker = workers.spawn(*["--direct-dsn", pooler.dsn] * direct_dsn_is_pooled_too, dsn=pooler.dsn)
    assert await worker.exited() == 1
    assert "connection pooler" in worker.log and "QUEUETY_DIRECT_DSN" in worker.log
    assert "Traceback" not in worker.log


async def test_locks_and_limits_hold_through_pgbouncer_with_a_direct_dsn(app, server, pooler, workers, journal):
    processes = await workers.start_many(2, "-c", "3", dsn=pooler.dsn, env={"QUEUETY_DIRECT_DSN": server.dsn})
    await app.dispatch_many([Contended()] * 60)
    await has_counts(app, completed=60)
    assert journal.most_at_once() <= 2
    await app.dispatch_many([Task(until="go", lock=lock) for lock in ("row", "unique") * 10])
    await has_counts(app, completed=60, processing=2, skipped=18)
    journal.release()
    await has_counts(app, completed=62, skipped=18)
    assert not any("failed while" in process.log for process in processes)


async def test_limits_hold_on_a_server_whose_default_isolation_is_serializable(app, server, workers, journal):
    await execute(server, "ALTER DATABASE postgres SET default_transaction_isolation = serializable")
    processes = await workers.start_many(2, "-c", "5")
    await app.dispatch_many([Contended()] * 100)
    await has_counts(app, completed=100)
    assert journal.most_at_once() <= 2
    assert not any("failed while" in process.log for process in processes)


async def test_limits_hold_through_a_pooler_whose_default_isolation_is_serializable(
    app, server, pooler, workers, journal
):
    await execute(server, "ALTER DATABASE postgres SET default_transaction_isolation = serializable")
    processes = await workers.start_many(2, "-c", "5", dsn=pooler.dsn, env={"QUEUETY_DIRECT_DSN": server.dsn})
    await app.dispatch_many([Contended()] * 100)
    await has_counts(app, completed=100)
    assert journal.most_at_once() <= 2
    assert not any("failed while" in process.log for process in processes)


async def test_contended_debounces_all_succeed_through_a_pooler_at_repeatable_read(app, server, pooler):
    await execute(server, "ALTER DATABASE postgres SET default_transaction_isolation = 'repeatable read'")

    async def debounce():
        async with Queuety(pooler.dsn) as pooled:
            return [(await pooled.dispatch(Task(), unique="key", debounce=60)).id for _ in range(20)]

    ids = await asyncio.gather(*[debounce() for _ in range(8)])
    assert len({id for some in ids for id in some}) == 1
    assert "could not serialize" not in server.log


@pytest.mark.parametrize("between", ["session pooler", "proxy with its own process ids"])
async def test_workers_lock_and_rescue_where_sessions_last(app, server, workers, journal, between):
    async with AsyncExitStack() as stack:
        if between == "session pooler":
            if PGBOUNCER is None:
                pytest.skip("pgbouncer is not installed")
            route = stack.enter_context(PgBouncer(server, pool_mode="session", default_pool_size=30))
        else:
            route = await stack.enter_async_context(Proxy(server, own_pid=True))
        victim = await workers.start(dsn=route.dsn)
        holder = await Task(until="go", lock="unique").dispatch()
        await journal.wait("start")
        await workers.start(dsn=route.dsn)
        await app.dispatch_many([Task(until="go", lock="unique")] * 10)
        await has_counts(app, processing=1, skipped=10)
        victim.kill()
        await journal.wait("start", 2)
        journal.release()
        assert await ended(holder) == CLEAN


async def test_a_role_without_ddl_is_told_to_migrate_and_then_works_and_rescues(server, journal, tmp_path):
    await execute(server, "CREATE ROLE app LOGIN")
    limited = Queuety(dsn_at(server.port, "app"))
    with pytest.raises(ConfigurationError, match="run `queuety-async migrate` as a role that may"):
        await limited.__aenter__()
    async with Queuety(server.dsn):
        pass
    with pytest.raises(ConfigurationError, match="GRANT USAGE") as raised:
        await limited.__aenter__()
    await execute(server, re.search("GRANT USAGE.*", str(raised.value))[0])

    workers = Workers(limited, __name__, tmp_path)
    async with limited:
        try:
            victim = await workers.start()
            ref = await Task(until="go", lock="row").dispatch(unique=True)
            await journal.wait("start")
        finally:
            workers.stop()
        journal.release()
        await limited.worker().drain()
        assert await ended(ref) == CLEAN
        assert "failed while" not in victim.log


async def test_a_newer_schema_that_is_incompatible_is_refused(app, workers):
    await sql(app, "INSERT INTO queuety.migrations (version, is_breaking) VALUES (999, true)")
    await Task().dispatch()
    worker = workers.spawn()
    assert await worker.exited() == 78
    assert re.search(r"version 999, newer .* upgrade queuety-async", worker.log)
    assert await counts(app) == {"pending": 1}


async def test_eight_processes_install_once_and_an_ordinary_start_is_two_reads(server, tmp_path):
    workers = Workers(Queuety(server.dsn), __name__, tmp_path)
    blocker = await asyncpg.connect(server.dsn)
    await blocker.execute("SELECT pg_advisory_lock(hashtextextended('\"queuety\".migrations', 0))")

    async def all_are_about_to_install():
        return await blocker.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted") == 8

    try:
        processes = [workers.spawn("--drain") for _ in range(8)]
        await eventually(all_are_about_to_install, 90)
        await blocker.close()
        assert [await process.exited() for process in processes] == [0] * 8
    finally:
        workers.stop()
    await execute(server, "ALTER DATABASE postgres SET log_statement = 'all'")
    async with Queuety(server.dsn):
        start = server.log
    assert "$migration$" not in start
    assert len(re.findall(r"LOG: .*(queuety|pg_class)", start)) == 2
    assert "ERROR" not in server.log


async def test_a_busy_worker_has_three_connections_of_its_own_and_no_open_transaction(app, server, workers, journal):
    await execute(server, "CREATE ROLE worker LOGIN SUPERUSER")
    await workers.start("-c", "1000", dsn=dsn_at(server.port, "worker"))
    await app.dispatch_many([Task(until="go")] * 200)
    await journal.wait("start", 200)
    states = await sql(app, "SELECT state FROM pg_stat_activity WHERE usename = 'worker'")
    assert len(states) <= 3 + 1, "the app's pool has one more"
    assert not any(state == "idle in transaction" for (state,) in states)


async def test_one_row_is_claimed_by_index_when_the_statistics_say_the_table_has_one(app):
    await sql(app, "ALTER TABLE queuety.live SET (autovacuum_enabled = false)")
    await Task().dispatch()
    await sql(app, "ANALYZE queuety.live")
    await sql(
        app,
        """INSERT INTO queuety.live (name, queue, priority, max_attempts, run_at, payload)
           SELECT name, queue, priority, max_attempts, run_at, payload FROM queuety.live, generate_series(2, 100000)""",
    )

    reads = "SELECT seq_tup_read, idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'live'"

    async def claim(connection):
        async with connection.transaction():
            await connection.execute(app.db.sql.expand("SELECT queuety.prefer_indexes()"))
            lanes = '[{"queue": "default", "priority": 0, "tenant": "", "run_at": 0, "id": 0, "quota": 1}]'
            statement = app.db.sql.expand(
                "SELECT cardinality((runs).ids) "
                "FROM queuety.claim_all(queuety.worker_process(1, $1, NULL, 0, 0, 0), NULL, false, $2, 1)"
            )
            before = await connection.fetchrow(reads)
            claimed = await connection.fetchval(statement, [Task.__job__.name], lanes)
            return claimed, [b - a for a, b in zip(before, await connection.fetchrow(reads), strict=True)]

    claimed, (scanned, fetched) = await app.db.run(claim)
    assert (claimed, scanned) == (1, 0)
    assert 0 < fetched < 10
    assert await counts(app) == {"pending": 99_999, "processing": 1}
