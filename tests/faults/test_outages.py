"""A server that restarts, crashes, turns read-only or goes silent. Each test has a server of its own."""

import asyncio
import time

import asyncpg
import pytest

from queuety_async import DispatchError, Queuety
from tests.rig import Proxy
from tests.support import counts, eventually, has_counts, sql

from .jobs import CLEAN, Task, ended, heartbeats, session_pid


@pytest.fixture
def dsn(server):
    return server.dsn


async def test_an_outcome_from_during_an_outage_is_written_after_it(app, server, workers, journal):
    busy = await workers.start()
    refs = [await Task("finishes", "go").dispatch(), await Task("outlasts", "later").dispatch()]
    holder = await Task("holder", "later", lock="row").dispatch()
    await journal.wait("start", 3)
    idle = await workers.start("-q", "other")
    result = asyncio.create_task(refs[0].result())

    await asyncio.to_thread(server.stop)
    journal.release()
    await journal.wait("end", tag="finishes")
    await journal.wait("cancelled", tag="holder")
    await asyncio.to_thread(server.start)

    assert await result == "finishes"
    await heartbeats(app, idle, 4)
    journal.release("later")
    assert [await ended(ref) for ref in (*refs, holder)] == [CLEAN] * 3
    assert sorted(entry["tag"] for entry in journal("start")) == ["finishes", "holder", "holder", "outlasts"]
    assert busy.poll() is None


async def test_each_outage_is_one_warning_however_many_activities_fail(app, server, journal, caplog):
    caplog.set_level("DEBUG", "queuety_async")

    def failures():
        return [record for record in caplog.records if record.msg.startswith("failed while")]

    async with app.worker():
        for _ in range(2):
            caplog.clear()
            await asyncio.to_thread(server.stop)
            await eventually(lambda: len({record.args[0] for record in failures()}) >= 6)
            assert [record.levelname for record in failures()].count("WARNING") == 1
            await asyncio.to_thread(server.start)
            await eventually(lambda: any(record.msg.startswith("connected to") for record in caplog.records))
            assert await (await Task("after").dispatch()).result(timeout=30) == "after"


async def test_a_worker_that_is_slower_to_return_from_an_outage_is_not_given_up(app, server, proxy, workers, journal):
    await workers.start(dsn=proxy.dsn)
    ref = await Task(until="go").dispatch()
    await journal.wait("start")
    quick = await workers.start("-q", "other")
    proxy.stall()
    await asyncio.to_thread(server.crash)
    await asyncio.sleep(4)  # The length of the outage.
    await asyncio.to_thread(server.start)
    await heartbeats(app, quick, 4)
    proxy.resume()
    journal.release()
    assert await ended(ref) == CLEAN
    assert len(journal("start")) == 1


async def set_read_only(server, value):
    """As a failover would: the old connections end, and new ones find another kind of server."""
    connection = await asyncpg.connect(server.dsn, server_settings={"default_transaction_read_only": "off"})
    await connection.execute(f"ALTER DATABASE postgres SET default_transaction_read_only = {value}")
    if value:
        await connection.execute(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'queuety-async'"
        )
    await connection.close()


async def test_work_resumes_after_the_server_was_read_only(server, workers, journal):
    worker = await workers.start()
    ref = await Task(until="go").dispatch()
    await journal.wait("start")
    await set_read_only(server, True)
    journal.release()
    await eventually(lambda: "recording and claiming jobs" in worker.log)
    with pytest.raises(DispatchError, match=r"was not stored.*read-only"):
        await Task().dispatch()
    await set_read_only(server, False)
    assert [await ended(ref), await ended(await Task().dispatch())] == [CLEAN] * 2
    assert len(journal("start")) == 2


async def test_dispatch_says_not_stored_while_the_server_is_down(app, server):
    await asyncio.to_thread(server.stop)
    errors = await asyncio.gather(
        *[Task().dispatch() for _ in range(20)], app.dispatch_many([Task()] * 2), return_exceptions=True
    )
    assert {(type(error), error.may_have_committed) for error in errors} == {(DispatchError, False)}
    assert "the job was not stored: cannot connect" in str(errors[0])
    await asyncio.to_thread(server.start)
    await Task().dispatch()
    assert await counts(app) == {"pending": 1}


async def test_a_dispatch_whose_answer_is_lost_says_so_and_is_not_repeated(app, proxy):
    async with Queuety(proxy.dsn, schema=app.schema) as remote:
        await remote.dispatch(Task())
        proxy.stall(requests=False)
        dispatch = asyncio.create_task(remote.dispatch(Task()))
        await has_counts(app, pending=2)
        proxy.drop()
        proxy.resume()
        with pytest.raises(DispatchError, match="may have been stored") as raised:
            await dispatch
        assert raised.value.may_have_committed
        await remote.dispatch(Task())
    assert await counts(app) == {"pending": 3}


async def test_a_silent_network_fails_dispatch_stops_lock_holders_and_does_not_hold_up_shutdown(
    app, proxy, workers, journal
):
    staying = await workers.start("-q", "default", dsn=proxy.dsn)
    leaving = await workers.start("-q", "other", "--shutdown-grace", "1", dsn=proxy.dsn)
    refs = [await Task(lock, "go", lock=lock).dispatch() for lock in ("row", "unique")]
    await Task("leaving", "never").dispatch(queue="other")
    await journal.wait("start", 3)
    async with Queuety(proxy.dsn, schema=app.schema) as remote:
        await remote.dispatch(Task(), queue="unserved")
        proxy.stall()
        leaving.terminate()
        async with asyncio.timeout(30):
            began = time.monotonic()
            sent = asyncio.create_task(remote.dispatch(Task(), queue="unserved"))
            await asyncio.sleep(0.1)
            errors = await asyncio.gather(sent, remote.dispatch(Task(), queue="unserved"), return_exceptions=True)
        print(f"dispatch failed after {time.monotonic() - began:.2f} s")
    assert [error.may_have_committed for error in errors] == [True, False]
    assert "no answer in 9 s" in str(errors[0])
    assert await leaving.exited() == 0
    await journal.wait("cancelled", 2, pid=staying.pid)

    proxy.resume()
    journal.release()
    assert [await ended(ref, 60) for ref in refs] == [CLEAN] * 2
    assert (await app.stats())["unserved"]["pending"] <= 2


async def test_a_job_is_not_skipped_for_the_lock_of_its_own_half_closed_session(app, server, workers, journal):
    async with Proxy(server) as session_path:
        first = await workers.start("--direct-dsn", session_path.dsn)
        ref = await Task(until="go", lock="unique").dispatch()
        await journal.wait("start")
        second = await workers.start()
        ((port,),) = await sql(
            app, "SELECT client_port FROM pg_stat_activity WHERE pid = $1", await session_pid(app, first)
        )
        session_path.stall()
        session_path.sever(port)
        await journal.wait("cancelled")
        await heartbeats(app, second, 1)
        session_path.resume()
        journal.release()
        assert await ended(ref) == CLEAN


async def test_statements_that_were_given_up_do_not_pile_up_on_the_server(app, server):
    blocker = await asyncpg.connect(server.dsn)
    await blocker.execute(f"BEGIN; LOCK {app.schema}.live")
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    stats = asyncio.create_task(app.stats())
    await eventually(lambda: blocker.fetchval(waiting))
    stats.cancel()

    async def nobody_waits():
        return await blocker.fetchval(waiting) == 0

    try:
        await eventually(nobody_waits, 15)
    finally:
        await blocker.close()


@pytest.mark.parametrize("own_connection", [False, True])
async def test_a_dispatch_survives_a_crash_of_a_server_that_is_set_to_commit_lazily(app, server, own_connection):
    server.settings |= {"synchronous_commit": "off", "wal_writer_delay": "10s"}
    await asyncio.to_thread(server.restart)
    connection = await asyncpg.connect(server.dsn)
    for _ in range(3):
        await Task().dispatch(connection=connection if own_connection else None)
    await asyncio.to_thread(server.crash)
    connection.terminate()
    await asyncio.to_thread(server.start)
    assert await counts(app) == {"pending": 3}


async def test_a_cancellation_that_loses_a_deadlock_is_tried_again(app, server):
    await app.dispatch_many([Task()] * 2)
    rival = await asyncpg.connect(server.dsn)
    lock_job = f"SELECT FROM {app.schema}.live WHERE id = $1 FOR UPDATE"
    async with rival.transaction():
        await rival.execute("SET deadlock_timeout = '1min'")
        await rival.execute(lock_job, 2)
        cancel = asyncio.create_task(app.db.fetch("cancel", [1, 2], "unwanted"))
        await eventually(lambda: rival.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        await rival.execute(lock_job, 1)
    await rival.close()
    await cancel
    assert "deadlock detected" in server.log
    assert await counts(app) == {"cancelled": 2}
