"""The measurements, each on an empty database."""

import asyncio
import statistics
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

from .contenders import STEPS, load
from .harness import Child, connect
from .proxy import distant

DISPATCH_SECONDS = 1
SAMPLES = 50
WARM_UP = 10
HOT_LOCK_BACKLOG = 1000


def drain_size(name: str, jobs: int) -> int:
    return max(1, round(jobs * load(name).share))


@asynccontextmanager
async def _worker_at_backlog(
    dsn: str, name: str, mode: str, jobs: int, round_trip: float, **options: object
) -> AsyncIterator[Child]:
    """Yield a worker that has connected, and waits to be told to go."""
    adapter = load(name)
    # The worker starts up while the queue is filled.
    async with distant(dsn, round_trip) as far_dsn, adapter.start("worker", far_dsn, mode, **options) as worker:
        async with adapter.start("filler", dsn, mode, jobs=jobs) as filler:
            await filler.receive()
        worker.send("connect")
        await worker.receive()
        async with connect(dsn) as db:
            if adapter.analyze:
                await db.execute("ANALYZE")
            await db.execute("CHECKPOINT")
        yield worker


async def drain(dsn: str, name: str, mode: str, jobs: int, *, round_trip: float = 0) -> float:
    """Jobs a second, from starting a connected worker until the database shows them all finished."""
    adapter, jobs = load(name), drain_size(name, jobs)
    async with connect(dsn) as db, _worker_at_backlog(dsn, name, mode, jobs, round_trip, starts=jobs) as worker:
        start = monotonic()
        worker.send("go")
        # Polling begins only after the last handler has run, so it takes no time from any contender.
        await worker.receive()
        async with asyncio.timeout(60):
            while await db.fetchval(adapter.busy.format(jobs=jobs)):
                await asyncio.sleep(0.005)
        elapsed = monotonic() - start
        _check(name, "succeeded", await db.fetchval(adapter.succeeded.format(jobs=jobs)), jobs)
    return jobs / elapsed


async def steps(dsn: str, name: str, mode: str, jobs: int) -> float:
    """Steps a second, in a drain."""
    return STEPS * await drain(dsn, name, mode, jobs)


async def handovers(dsn: str, name: str, mode: str, jobs: int, *, round_trip: float) -> float:
    """Starts a second, once a backlog that runs one job at a time is under way."""
    options = {"starts": WARM_UP + SAMPLES, "timings": True}
    async with _worker_at_backlog(dsn, name, mode, HOT_LOCK_BACKLOG, round_trip, **options) as worker:
        worker.send("go")
        times = [time for _, time in await worker.receive()]
    return SAMPLES / (times[-1] - times[WARM_UP - 1])


async def dispatch(dsn: str, name: str, mode: str, jobs: int, *, tasks: int = 1, many: bool = False) -> float:
    """Jobs committed a second, until there are `jobs` of them or DISPATCH_SECONDS have passed."""
    adapter = load(name)
    options = {"jobs": jobs, "seconds": DISPATCH_SECONDS, "tasks": tasks, "many": many}
    async with connect(dsn) as db, adapter.start("producer", dsn, mode, **options) as producer:
        before = await producer.receive()
        await db.execute("CHECKPOINT")
        producer.send("go")
        count, elapsed = await producer.receive()
        _check(name, "were stored", await db.fetchval(adapter.queued), before + count)
    return count / elapsed


async def latency(dsn: str, name: str, mode: str, jobs: int) -> float:
    """Median milliseconds from calling dispatch in one process to the handler's start in another."""
    adapter, jobs = load(name), WARM_UP + SAMPLES
    async with (
        connect(dsn) as db,
        adapter.start("pacer", dsn, mode, jobs=jobs) as pacer,
        adapter.start("worker", dsn, mode, starts=jobs, timings=True) as worker,
    ):
        await pacer.receive()
        worker.send("connect")
        await worker.receive()
        worker.send("go")
        await db.execute("CHECKPOINT")
        await asyncio.sleep(0.3)  # Time for the worker to start listening and fall idle.
        pacer.send("go")
        sent, started = await pacer.receive(), dict(await worker.receive())
    return 1000 * statistics.median(started[n] - sent[n] for n in range(WARM_UP, jobs))


def _check(name: str, what: str, found: int, expected: int) -> None:
    if found != expected:
        raise RuntimeError(f"{name}: the database shows that {found} jobs {what}, not {expected}")
