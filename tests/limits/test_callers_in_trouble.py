"""Callers of `acquire` that die, freeze, or lose their way to the database."""

import asyncio
import signal
import sys
import time
from contextlib import asynccontextmanager, suppress

import pytest

from queuety_async import DatabaseError, LimitTimeout, LockExpired, Queuety, acquire
from queuety_async.limits.lease import LEASE
from queuety_async.middleware import ConcurrencyLimited, RateLimited
from tests.rig import PGBOUNCER, PgBouncer
from tests.support import ROOT, eventually, sql

from .test_acquire import LOCKS, Crowd, lines_are, nothing_is_held, passes

LOCK = ConcurrencyLimited(1, "k")
HOLDER = """
import asyncio, sys
from queuety_async import LockExpired, Queuety, acquire
from queuety_async.middleware import ConcurrencyLimited

async def hold():
    try:
        async with acquire(ConcurrencyLimited(1, "k")):
            print("held", flush=True)
            await asyncio.sleep(100)
    except LockExpired:
        print("stopped", flush=True)

async def main():
    async with Queuety(sys.argv[1], schema=sys.argv[2]):
        await asyncio.gather(hold(), hold())

asyncio.run(main())
"""


@asynccontextmanager
async def holder_and_waiter(app):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOLDER, app.dsn, app.schema, stdout=asyncio.subprocess.PIPE, cwd=ROOT
    )
    try:
        assert await process.stdout.readline() == b"held\n"
        await lines_are(app, 1)
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.fixture
async def near_and_far(server, proxy):
    async with Queuety(server.dsn) as near, Queuety(proxy.dsn) as far:
        yield near, far


async def test_a_killed_callers_slots_and_lines_come_free_with_no_worker(app):
    async with holder_and_waiter(app) as process:
        process.kill()
        assert await passes(LOCK, timeout=LEASE + 15)
    await nothing_is_held(app)


async def test_a_caller_that_thaws_stops_its_block_and_rejoins_its_line(app):
    async with holder_and_waiter(app) as process:
        process.send_signal(signal.SIGSTOP)
        async with acquire(LOCK, timeout=LEASE + 15):
            process.send_signal(signal.SIGCONT)
            assert await process.stdout.readline() == b"stopped\n"
            await lines_are(app, 1)
        assert await process.stdout.readline() == b"held\n"


async def test_a_block_that_blocks_its_loop_keeps_its_lock(app):
    async with acquire(LOCK):
        time.sleep(LEASE + 0.5)
        await app.db.fetch("forget_dead_holders", LEASE)
        await asyncio.sleep(0.6)
        assert await sql(app, "SELECT FROM queuety.gates WHERE held = 1")


async def test_a_lost_answer_keeps_what_is_held_and_gives_back_what_was_not_heard_of(near_and_far, proxy):
    near, far = near_and_far
    unheard = ConcurrencyLimited(1, "unheard")
    async with far.acquire(LOCK):
        waiter = asyncio.create_task(passes(LOCK, timeout=60, through=far))
        await lines_are(near, 1)
        await far.callers._batcher.idle()
        proxy.stall(requests=False)
        asker = asyncio.create_task(passes(unheard, timeout=None, through=far))
        await eventually(lambda: sql(near, "SELECT FROM queuety.gates WHERE key = 'unheard' AND held = 1"))
        proxy.drop()
        proxy.resume()
        with pytest.raises(DatabaseError):
            await asker
        assert await passes(unheard, timeout=30, through=near)
        assert not await passes(LOCK, priority=1, through=near)
        assert not waiter.done()
    assert await waiter
    await nothing_is_held(near)


async def test_an_outage_stops_holders_and_lets_nobody_in(near_and_far, proxy, server):
    _, far = near_and_far
    with pytest.raises(LockExpired, match="lost touch"):
        async with far.acquire(LOCK):
            waiter = asyncio.create_task(passes(LOCK, timeout=None, through=far))
            await lines_are(far, 1)
            proxy.stall()
            with pytest.raises(LimitTimeout, match="the database"):
                await asyncio.create_task(far.acquire(RateLimited(5, 1, "k"), timeout=0).__aenter__())
            await asyncio.sleep(60)
    await asyncio.to_thread(server.stop)
    proxy.drop()
    proxy.resume()
    for attempt in waiter, passes(LOCK, timeout=None, through=far):
        with pytest.raises(DatabaseError):
            await attempt
    await asyncio.to_thread(server.start)
    await eventually(lambda: far.callers.is_trusted)
    assert await passes(LOCK, timeout=30, through=far)


@pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")
async def test_callers_work_through_a_transaction_pooler(server):
    with PgBouncer(server) as pooler:
        async with Queuety(pooler.dsn) as one, Queuety(pooler.dsn) as two:
            for lock in LOCKS:
                crowd = Crowd()
                await asyncio.gather(*[crowd.visit(lock, RateLimited(5, 0.1, "k"), through=a) for a in [one, two] * 5])
                assert crowd.most == 1
            await nothing_is_held(one)
