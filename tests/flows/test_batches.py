"""Batches: counts, callbacks, failures, crashes, callers' transactions, and pruning."""

import asyncio
import signal
from contextlib import asynccontextmanager

import asyncpg
import psycopg
import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_async import (
    Batch,
    Chain,
    DispatchError,
    FlowNotFound,
    Job,
    PayloadError,
    Skip,
    current_batch,
    current_job,
)
from queuety_async.admin import Admin
from queuety_async.flows import flow_of, recent_flows
from queuety_async.testing import FakeQueue
from tests.support import counts, eventually, has_counts, held_until, note, reaches, sql


class Part(Job, max_attempts=1):
    does: str = "complete"

    async def handle(self):
        if self.does == "wait":
            await held_until()
        elif self.does == "skip":
            raise Skip
        elif self.does == "fail until mended":
            async with asyncio.timeout(0.001):
                await held_until("mended")


class CompletesItself(Job):
    async def handle(self):
        run = current_job()
        connection = await asyncpg.connect(run.app.dsn)
        async with connection.transaction():
            await run.complete(connection)
            note("completed, not committed")
            await held_until()
        await connection.close()


class Callback(Job):
    role: str

    async def handle(self):
        info = await current_batch()
        note(self.role, seen=(info.status, info.completed, info.skipped, info.buried, info.cancelled))


BROKEN = Part("fail until mended")
CALLBACKS = {"then": Callback("then"), "catch": Callback("catch"), "finally_": Callback("finally")}


def called(journal):
    return sorted(entry["event"] for entry in journal())


async def test_then_and_finally_run_once_after_every_job_and_read_the_counts(app, journal):
    ref = await Batch([Part(), Part(), Part("skip"), Part("wait")], **CALLBACKS).dispatch()
    async with app.worker() as worker:
        await has_counts(app, completed=2, skipped=1, processing=1)
        info = await ref.info()
        assert (info.status, info.total, info.unfinished, info.progress, info.callbacks) == ("running", 4, 1, 0.75, {})
        with pytest.raises(TimeoutError, match="did not finish"):
            await ref.wait(0.01)
        journal.release()
        await worker.drain()
    assert called(journal) == ["finally", "then"]
    assert journal("then")[0]["seen"] == ["completed", 3, 1, 0, 0]
    info = await ref.wait()
    assert await flow_of(app, info.callbacks["then"]) == await flow_of(app, ref.jobs[0].id) == info


async def test_a_burial_cancels_the_jobs_that_are_not_running_and_calls_catch_at_once(app, journal):
    class Later(Part, queue="unserved"):
        pass

    ref = await Batch([Part("wait"), BROKEN, Later(), Later()], **CALLBACKS).dispatch()
    async with app.worker(["default"]) as worker:
        (catch,) = await journal.wait("catch")
        assert (catch["seen"], called(journal)) == (["running", 0, 0, 1, 2], ["catch"])
        journal.release()
        await worker.drain()
    assert called(journal) == ["catch", "finally"]
    assert journal("finally")[0]["seen"] == ["failed", 1, 0, 1, 2]
    assert (await ref.jobs[2].info()).reason == f"job {ref.jobs[1].id} of batch {ref.id} was buried"


async def test_with_allow_failures_every_job_runs_and_each_callback_once(app, journal):
    await Batch([BROKEN, Part()] * 5, **CALLBACKS, allow_failures=True).dispatch()
    await app.worker(concurrency=1).drain()
    assert called(journal) == ["catch", "finally", "then"]
    assert journal("then")[0]["seen"] == ["completed", 5, 0, 5, 0]


async def test_retrying_a_failed_batch_corrects_its_counts_and_repeats_no_callback(app, journal):
    ref = await Batch([Part(), BROKEN], **CALLBACKS).dispatch()
    for _ in range(2):
        await app.worker().drain()
        assert called(journal) == ["catch", "finally"]
        await Admin(app).retry_buried()
    info = await ref.info()
    assert (info.status, info.buried, info.finished_at) == ("running", 0, None)
    journal.release("mended")
    await app.worker().drain()
    assert called(journal) == ["catch", "finally", "then"]
    assert journal("then")[0]["seen"] == ["completed", 2, 0, 0, 0]


async def test_cancelling_stops_running_jobs_too_and_calls_only_finally(app, journal):
    ref = await Batch([Part("wait")] * 5, **CALLBACKS, allow_failures=True).dispatch()
    async with app.worker(concurrency=2) as worker:
        await has_counts(app, processing=2, pending=3)
        assert await app.flow(ref.id).cancel()
        await worker.drain()
    assert called(journal) == ["finally"]
    assert journal("finally")[0]["seen"] == ["cancelled", 0, 0, 0, 5]
    assert (await ref.jobs[0].info()).reason == f"batch {ref.id} was cancelled on request"
    assert not await ref.cancel()


async def test_a_batch_with_a_cancelled_job_does_not_call_then(app, journal):
    ref = await Batch([Part(), Part()], **CALLBACKS).dispatch()
    await ref.jobs[0].cancel()
    await app.worker().drain()
    assert called(journal) == ["finally"]
    assert journal("finally")[0]["seen"] == ["cancelled", 1, 0, 0, 1]


@pytest.mark.parametrize("cause", ["a burial", "cancel()"])
async def test_a_batch_too_large_for_one_step_is_stopped_in_several(app, journal, cause):
    ref = await Batch([BROKEN] + [Part()] * 21_000, finally_=Callback("finally")).dispatch()
    if cause == "cancel()":
        await ref.cancel()
    await app.worker(concurrency=1).drain()
    info = await ref.info()
    assert (info.unfinished, called(journal)) == (0, ["finally"])
    assert (info.completed, info.cancelled + info.buried) == (0, 21_001)


async def test_an_empty_batch_finishes_at_once(app, journal):
    ref = await Batch([], **CALLBACKS).dispatch()
    info = await ref.info()
    assert (info.status, info.progress, list(info.callbacks)) == ("completed", 1, ["then", "finally"])
    await app.worker().drain()
    assert called(journal) == ["finally", "then"]


async def test_options_apply_to_the_jobs_and_not_to_the_callbacks(app, journal):
    ref = await Batch([Part()], then=Callback("then")).dispatch(queue="bulk", priority=-1, max_attempts=7)
    await app.worker(["bulk"]).drain()
    infos = await ref.jobs[0].info(), await app.job((await ref.info()).callbacks["then"]).info()
    assert [(info.queue, info.priority, info.max_attempts) for info in infos] == [("bulk", -1, 7), ("default", 0, 3)]


async def test_jobs_and_callbacks_pass_through_the_apps_middleware(app, journal):
    seen = []

    async def record(job, next):
        seen.append(type(job))
        await next(job)

    app.middleware.append(record)
    await Batch([Part()], then=Callback("then")).dispatch()
    await app.worker().drain()
    assert seen == [Part, Callback]


async def test_interleaved_batches_on_three_workers_count_exactly_and_never_deadlock(app, workers, journal):
    journal.release()
    refs = [await Batch([Part()] * 60, **CALLBACKS).dispatch(delay=3600) for _ in range(40)]
    await app.dispatch_many([Part()] * 600, delay=3600)
    processes = await workers.start_many(3, "--concurrency", "20")
    await sql(app, "UPDATE queuety.live SET run_at = now() - random() * interval '1 minute'")
    await has_counts(app, completed=40 * 62 + 600, timeout=60)
    assert {(await ref.info()).completed for ref in refs} == {60}
    assert called(journal) == ["finally"] * 40 + ["then"] * 40
    assert not [process.log for process in processes if "deadlock" in process.log]


@pytest.mark.parametrize("fate", ["commits", "rolls back"])
async def test_callbacks_are_dispatched_once_if_the_worker_is_killed_as_it_records_the_last_job(
    app, dsn, workers, journal, fate
):
    ref = await Batch([Part()], **CALLBACKS).dispatch()
    blocker = await asyncpg.connect(dsn)
    blocked = "SELECT pid FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"
    async with blocker.transaction():
        # This stalls the worker's commit with `then` dispatched, and `finally` not yet.
        await blocker.execute(f"SELECT FROM {app.schema}.flow_callbacks WHERE callback = 'finally' FOR UPDATE")
        doomed = await workers.start()
        ((backend,),) = await eventually(lambda: sql(app, blocked, blocker.get_server_pid()))
        doomed.send_signal(signal.SIGKILL)
        await doomed.exited()
        if fate == "rolls back":
            await sql(app, "SELECT pg_terminate_backend($1, 10000)", backend)
        assert await counts(app) == {"processing": 1}
    await blocker.close()
    async with app.worker():
        await has_counts(app, completed=3)
    assert (called(journal), (await ref.info()).completed) == (["finally", "then"], 1)


async def test_a_job_that_completes_in_a_long_transaction_holds_up_no_other(app, journal):
    class Follows(Job):
        async def handle(self):
            await journal.wait("completed, not committed")

    ref = await Batch([CompletesItself(), Follows()], then=Callback("then")).dispatch()
    async with app.worker() as worker:
        await reaches(ref.jobs[1], "completed")
        assert (await ref.info()).unfinished == 1
        journal.release()
        await worker.drain()
    assert [entry["seen"] for entry in journal("then")] == [["completed", 2, 0, 0, 0]]


@asynccontextmanager
async def transaction_of(driver, dsn):
    """Commits, unless its block raises."""
    if driver == "asyncpg":
        async with asyncpg.create_pool(dsn, min_size=1) as pool, pool.acquire() as connection, connection.transaction():
            yield connection
    elif driver == "psycopg":
        async with await psycopg.AsyncConnection.connect(dsn) as connection:
            yield connection
    else:
        connect = asyncpg.connect if driver.endswith("asyncpg") else psycopg.AsyncConnection.connect
        engine = create_async_engine(f"{driver}://", async_creator=lambda: connect(dsn))
        try:
            async with AsyncSession(engine) as session, session.begin():
                yield session
        finally:
            await engine.dispose()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "postgresql+asyncpg", "postgresql+psycopg"])
async def test_flows_commit_or_roll_back_with_the_callers_transaction(app, dsn, journal, driver):
    flows = [Batch([Part(), Part()], **CALLBACKS), Chain([Part(), Part()]), Batch([]), Batch([], **CALLBACKS)]
    with pytest.raises(ZeroDivisionError):
        async with transaction_of(driver, dsn) as connection:
            for flow in flows:
                await flow.dispatch(connection=connection)
            raise ZeroDivisionError
    assert (await counts(app), await recent_flows(app)) == ({}, [])

    async with transaction_of(driver, dsn) as connection:
        refs = [await flow.dispatch(connection=connection) for flow in flows]
        assert await counts(app) == {}
    await app.worker().drain()
    assert [(await ref.info()).status for ref in refs] == ["completed"] * 4
    assert await counts(app) == {"completed": 8}


async def test_a_large_batch_is_all_or_nothing_even_with_no_transaction(app, dsn):
    await sql(app, "ALTER TABLE queuety.live ADD CHECK (payload NOT LIKE '%skip%')")
    batch = Batch([Part()] * 6000 + [Part("skip")], **CALLBACKS)
    async with await psycopg.AsyncConnection.connect(dsn, autocommit=True) as connection:
        with pytest.raises(psycopg.errors.CheckViolation):
            await batch.dispatch(connection=connection)
    with pytest.raises(DispatchError, match="not stored"):
        await batch.dispatch()
    assert (await counts(app), await recent_flows(app)) == ({}, [])


async def test_a_batch_outlives_its_pruned_jobs_until_its_callbacks_are_pruned(app, journal):
    empty = await Batch([]).dispatch()
    ref = await Batch([Part(), Part()], **CALLBACKS).dispatch(queue="parts")
    assert [info.id for info in await recent_flows(app, before=ref.id)] == [empty.id]
    await app.worker(["parts"]).drain()
    await app.db.fetch("prune_history", 0)
    await app.worker().drain()
    assert journal("then")[0]["seen"] == ["completed", 2, 0, 0, 0]
    await app.db.fetch("prune_history", 0)
    for table in ("flows", "flow_spans", "flow_callbacks", "flow_changes"):
        assert await sql(app, f"SELECT * FROM queuety.{table}") == []
    for method in (ref.info, ref.wait, ref.cancel, ref.job_ids):
        with pytest.raises(FlowNotFound):
            await method()


async def test_purging_every_job_of_a_batch_still_calls_finally(app, journal):
    await Batch([Part(), Part()], **CALLBACKS).dispatch()
    await Admin(app).purge("pending")
    await app.worker().drain()
    assert [(entry["event"], entry["seen"]) for entry in journal()] == [("finally", ["cancelled", 0, 0, 0, 2])]


async def test_the_fake_records_flows_and_their_jobs_and_checks_their_callbacks():
    with FakeQueue() as fake:
        await Batch([Part(), Part("skip")], then=Callback("then")).dispatch(queue="parts")
        ref = await Chain([Part("wait")]).dispatch()
        with pytest.raises(PayloadError):
            await Batch([Part()], then=Callback(7)).dispatch()
    assert [(flow.kind, flow.callbacks) for flow in fake.flows] == [
        ("batch", {"then": Callback("then")}),
        ("chain", {}),
    ]
    assert fake.dispatched(Part, queue="parts") == [Part(), Part("skip")]
    assert (len(fake.records), len(ref.jobs)) == (3, 1)


async def test_bad_input_is_refused_and_stores_nothing(app):
    with pytest.raises(TypeError, match="then must be an instance of a Job subclass"):
        Batch([Part()], then=print)
    with pytest.raises(TypeError, match="allow_failures must be True or False"):
        Batch([Part()], allow_failures="no")
    with pytest.raises(PayloadError, match="role"):
        await Batch([Part()], catch=Callback(7)).dispatch()
    with pytest.raises(PayloadError, match="over the limit of 200,000,000"):
        await Batch([Part("x" * 2_000_000)] * 101).dispatch()
    with pytest.raises(TypeError, match="connection must be"):
        await Batch([Part()]).dispatch(connection="postgresql://")
    assert (await counts(app), await recent_flows(app)) == ({}, [])
