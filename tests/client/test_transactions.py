"""Dispatch and completion in the caller's transaction, on every kind of connection."""

import asyncio
import math
from datetime import UTC, datetime, timedelta

import asyncpg
import psycopg
import pytest
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine

from queuety_async import ConfigurationError, Job, JobNotFound, PayloadError, Superseded, current_job
from tests.support import counts, eventually, held_until, note, reaches, sql

from .drivers import DRIVERS

each_driver = pytest.mark.parametrize("driver", DRIVERS)

AWKWARD = "100% 'quoted' \"$1\" %s :name {a,b} \\ NULL \x00 é 🙂"


class Echo(Job):
    text: str = ""
    number: float = 0

    async def handle(self) -> str:
        return self.text


class Pay(Job, backoff=0):
    """Writes a row and completes itself, in one transaction. The first attempt goes wrong as `fault` says."""

    driver: str
    fault: str = ""

    async def handle(self) -> str:
        job = current_job()
        fault = self.fault if job.attempt == 1 else ""
        try:
            async with DRIVERS[self.driver](job.app.dsn) as transaction:
                await transaction.execute(f"INSERT INTO {job.app.schema}.payments VALUES ({job.attempt})")
                if fault == "superseded":
                    await sql(job.app, "UPDATE queuety.live SET claims = claims + 1")
                await job.complete(transaction.connection, AWKWARD)
                if fault == "rollback":
                    raise RuntimeError("before the commit")
                if fault == "slow":
                    note("uncommitted")
                    await held_until()
        except Superseded:
            note("superseded")
            raise
        if fault == "raise":
            raise RuntimeError("after the commit")
        if fault == "linger":
            note("committed")
            await held_until()
        return AWKWARD

    async def failed(self, error):
        note("failed")


@pytest.fixture
async def payments(app, journal):
    await sql(app, "CREATE TABLE queuety.payments (attempt int)")

    async def attempts():
        return [attempt for (attempt,) in await sql(app, "SELECT attempt FROM queuety.payments")]

    return attempts


@each_driver
async def test_a_job_exists_only_if_its_transaction_commits(app, dsn, driver):
    async with app.worker():
        with pytest.raises(ZeroDivisionError):
            async with DRIVERS[driver](dsn) as transaction:
                lost = await Echo().dispatch(connection=transaction.connection)
                await Echo(AWKWARD).dispatch(connection=transaction.connection, unique=True)
                raise ZeroDivisionError
        with pytest.raises(JobNotFound):
            await lost.result(30)

        async with DRIVERS[driver](dsn) as transaction:
            connection = transaction.connection
            refs = [await Echo(AWKWARD).dispatch(connection=connection, unique=True)]
            twin = await Echo(AWKWARD).dispatch(connection=connection, unique=True)
            refs += await app.dispatch_many([Echo("a"), Echo("b")], connection=connection, queue="50% 'q'", priority=-3)
            refs.append(await Echo("c").dispatch(connection=connection, unique="k", debounce=0.01))
            refs.append(await Echo("d").dispatch(connection=connection, at=datetime.now(UTC) - timedelta(days=1)))
            assert await counts(app) == {}
        assert (refs[0].created, twin.created, twin) == (True, False, refs[0])
        assert [await ref.result(30) for ref in refs] == [AWKWARD, "a", "b", "c", "d"]
        assert await counts(app) == {"completed": 5}


@each_driver
async def test_a_refused_dispatch_leaves_the_transaction_usable(app, dsn, driver, payments):
    refused = [
        (Echo(7), {}),
        (Echo("\ud800"), {}),
        (Echo(number=math.nan), {}),
        (Echo("x" * 3_000_000), {}),
        (Echo(), {"queue": "a\x00"}),
        (Echo(), {"priority": 2**31}),
        (Echo(), {"max_attempts": 2**31}),
        (Echo(), {"delay": math.inf}),
        (Echo(), {"at": datetime.max.replace(tzinfo=UTC)}),
        (Echo(), {"debounce": 1}),
    ]
    async with DRIVERS[driver](dsn) as transaction:
        for job, options in refused:
            with pytest.raises((PayloadError, ValueError)):
                await app.dispatch_many([Echo(), job], connection=transaction.connection, **options)
        await transaction.execute(f"INSERT INTO {app.schema}.payments VALUES (1)")
    assert (await payments(), await counts(app)) == ([1], {})


async def test_the_commit_is_what_wakes_a_worker(app, connection, dsn):
    ((channel,),) = await sql(app, "SELECT queuety.channel('workers')")
    listener, heard = await asyncpg.connect(dsn), []
    await listener.add_listener(channel, lambda *message: heard.append(message))
    async with connection.transaction():
        await Echo().dispatch(connection=connection)
        await listener.execute("SELECT 1")
        assert not heard
    await eventually(lambda: heard)
    await listener.close()


async def test_a_job_committed_late_runs_though_newer_ones_have(app, connection):
    async with app.worker():
        async with connection.transaction():
            old = await Echo("old").dispatch(connection=connection)
            assert await (await Echo("new").dispatch()).result(30) == "new"
        assert await old.result(30) == "old"


@pytest.mark.parametrize("isolation", ["repeatable_read", "serializable"])
async def test_a_twin_that_a_snapshot_cannot_see_is_a_serialization_failure(app, connection, isolation):
    with pytest.raises(asyncpg.SerializationError):
        async with connection.transaction(isolation=isolation):
            await Echo("takes the snapshot").dispatch(connection=connection)
            await Echo().dispatch(unique=True)
            await Echo().dispatch(unique=True, connection=connection)
    assert await counts(app) == {"pending": 1}


async def test_a_savepoint_takes_its_job_with_it(app, connection):
    async with connection.transaction():
        await Echo("kept").dispatch(connection=connection)
        with pytest.raises(ZeroDivisionError):
            async with connection.transaction():
                await Echo("lost").dispatch(connection=connection)
                raise ZeroDivisionError
    assert await sql(app, "SELECT payload ->> 'text' FROM queuety.jobs") == [("kept",)]


async def test_an_unsupported_connection_is_named(app, dsn):
    with psycopg.connect(dsn) as blocking:
        async with asyncpg.create_pool(dsn, min_size=0) as pool:
            for connection in dsn, pool, create_async_engine("postgresql+asyncpg://"):
                with pytest.raises(TypeError, match=rf"not a \S*{type(connection).__name__}$") as caught:
                    await Echo().dispatch(connection=connection)
                assert dsn not in str(caught.value)
        with pytest.raises(TypeError, match="dispatch_sync"):
            await Echo().dispatch(connection=blocking)
    assert await counts(app) == {}


@each_driver
async def test_completion_commits_or_rolls_back_with_the_handlers_writes(app, driver, payments):
    ref = await Pay(driver, "rollback").dispatch()
    async with app.worker():
        assert await ref.result(30) == AWKWARD
    assert await payments() == [2]
    assert [error.message for error in (await ref.info()).errors] == ["before the commit"]


@each_driver
async def test_a_superseded_run_cannot_commit(app, driver, payments, journal):
    await Pay(driver, "superseded").dispatch()
    async with app.worker():
        await journal.wait("superseded")
    assert await payments() == []


async def test_an_error_after_the_commit_changes_nothing(app, payments, journal):
    refs = [await Pay("asyncpg", "raise").dispatch(max_attempts=limit) for limit in (1, 3)]
    await app.worker().drain()
    assert [await ref.result(30) for ref in refs] == [AWKWARD] * 2
    assert (await payments(), journal("failed")) == ([1, 1], [])


async def test_a_worker_killed_after_the_commit_does_not_pay_twice(app, payments, journal, workers):
    ref = await Pay("asyncpg", "linger").dispatch()
    doomed = await workers.start()
    await journal.wait("committed")
    doomed.kill()
    await app.worker().drain()
    assert (await ref.result(30), await payments()) == (AWKWARD, [1])


async def test_an_uncommitted_completion_holds_up_no_other_job_or_waiter(app, payments, journal):
    async with app.worker():
        slow = await Pay("asyncpg", "slow").dispatch()
        await journal.wait("uncommitted")
        # Less than the deadline of a statement that waits for a lock.
        assert await (await Echo("other").dispatch()).result(8) == "other"
        cancelling = asyncio.create_task(slow.cancel())
        journal.release()
        assert (await slow.result(30), await cancelling) == (AWKWARD, False)


class CompleteOutsideTransaction(Job, max_attempts=1):
    driver: str

    async def handle(self):
        dsn = current_job().app.dsn
        if self.driver == "asyncpg":
            connection = await asyncpg.connect(dsn)
        elif self.driver == "psycopg":
            connection = await psycopg.AsyncConnection.connect(dsn, autocommit=True)
        else:
            options = {"async_creator": lambda: asyncpg.connect(dsn), "isolation_level": "AUTOCOMMIT"}
            connection = await create_async_engine("postgresql+asyncpg://", poolclass=NullPool, **options).connect()
        try:
            await current_job().complete(connection)
        finally:
            await connection.close()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "sqlalchemy"])
async def test_completion_outside_a_transaction_is_refused(app, driver):
    ref = await CompleteOutsideTransaction(driver).dispatch()
    async with app.worker():
        (error,) = (await reaches(ref, "buried", 10)).errors
    assert (error.type, "transaction" in error.message) == (ConfigurationError.__name__, True)


@each_driver
async def test_many_payloads_arrive_as_they_were_given(app, dsn, driver):
    texts = [AWKWARD, "", "\\", '","', AWKWARD * 1000]
    async with DRIVERS[driver](dsn) as transaction:
        refs = await app.dispatch_many([Echo(text) for text in texts], connection=transaction.connection)
    assert [(await ref.info()).payload["text"] for ref in refs] == texts
