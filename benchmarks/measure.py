"""The measurements, each on an empty database, and the child processes that they run.

Processes compare readings of the monotonic clock, which they share on Linux and macOS.
"""

import asyncio
import random
import statistics
from time import monotonic

from .contenders import STEPS, Contender, load
from .harness import Parent, child, connect

BATCH = 1000
DISPATCH_SECONDS = 1.5
LATENCY_SAMPLES = 50
WARM_UP = 10


def drain_size(name: str, jobs: int) -> int:
    return max(1, round(jobs * load(name).share))


async def drain(dsn: str, name: str, mode: str, jobs: int) -> float:
    """Jobs a second, from starting a connected worker until the database shows them all finished."""
    adapter, jobs = load(name), drain_size(name, jobs)
    async with child(_filler, dsn, name, mode, jobs) as filler:
        await filler.receive()
    async with connect(dsn) as db, child(_worker, dsn, name, mode, jobs) as worker:
        await worker.receive()
        if adapter.analyze:
            await db.execute("ANALYZE")
        await db.execute("CHECKPOINT")
        start = monotonic()
        worker.send("go")
        # Polling begins only after the last handler has run, so it takes no time from any contender.
        await worker.receive()
        async with asyncio.timeout(60):
            while await db.fetchval(adapter.busy.format(jobs=jobs)):
                await asyncio.sleep(0.005)
        elapsed = monotonic() - start
        _check(name, "succeeded", await db.fetchval(adapter.succeeded), jobs)
    return jobs / elapsed


async def steps(dsn: str, name: str, mode: str, jobs: int) -> float:
    """Steps a second, in a drain."""
    return STEPS * await drain(dsn, name, mode, jobs)


async def dispatch(dsn: str, name: str, mode: str, jobs: int, *, tasks: int = 1, many: bool = False) -> float:
    """Jobs committed a second, until there are `jobs` of them or DISPATCH_SECONDS have passed."""
    async with connect(dsn) as db, child(_producer, dsn, name, mode, jobs, tasks, many) as producer:
        before = await producer.receive()
        await db.execute("CHECKPOINT")
        producer.send("go")
        count, elapsed = await producer.receive()
        _check(name, "were stored", await db.fetchval(load(name).queued), before + count)
    return count / elapsed


async def latency(dsn: str, name: str, mode: str, jobs: int) -> float:
    """Median milliseconds from calling dispatch in one process to the handler's start in another."""
    jobs = WARM_UP + LATENCY_SAMPLES
    async with connect(dsn) as db, child(_pacer, dsn, name, mode, jobs) as pacer:
        await pacer.receive()
        async with child(_worker, dsn, name, mode, jobs, True) as worker:
            await worker.receive()
            worker.send("go")
            await db.execute("CHECKPOINT")
            await asyncio.sleep(0.3)  # Time for the worker to start listening and fall idle.
            pacer.send("go")
            sent, started = await pacer.receive(), await worker.receive()
    return 1000 * statistics.median(started[n] - sent[n] for n in range(WARM_UP, jobs))


def _check(name: str, what: str, found: int, expected: int) -> None:
    if found != expected:
        raise RuntimeError(f"{name}: the database shows that {found} jobs {what}, not {expected}")


async def _open(dsn: str, name: str, mode: str, *, install: bool = True) -> Contender:
    contender = load(name)(dsn, mode)
    await contender.connect()
    if install:
        await contender.install()
    return contender


async def _filler(parent: Parent, dsn: str, name: str, mode: str, jobs: int) -> None:
    contender = await _open(dsn, name, mode)
    for first in range(0, jobs, BATCH):
        await contender.dispatch_many(range(first, min(first + BATCH, jobs)))
    parent.send("filled")


async def _worker(parent: Parent, dsn: str, name: str, mode: str, jobs: int, timings: bool = False) -> None:
    times: dict[int, float] = {}

    def started(number: int) -> None:
        times[number] = monotonic()
        if len(times) == jobs:
            parent.send([times[n] for n in range(jobs)] if timings else "handled")

    load(name).started = staticmethod(started)
    contender = await _open(dsn, name, mode, install=False)
    parent.send("ready")
    await parent.receive()
    await contender.work()
    raise RuntimeError(f"{name}: the worker stopped by itself")


async def _producer(parent: Parent, dsn: str, name: str, mode: str, jobs: int, tasks: int, many: bool) -> None:
    contender = await _open(dsn, name, mode)
    # Pools grow and statements are prepared on first use.
    await asyncio.gather(*(contender.dispatch(number) for number in range(tasks)))
    parent.send(tasks)
    await parent.receive()
    count, start = 0, monotonic()

    async def produce() -> None:
        nonlocal count
        while count < jobs and monotonic() - start < DISPATCH_SECONDS:
            count += BATCH if many else 1
            await (contender.dispatch_many(range(count - BATCH, count)) if many else contender.dispatch(count))

    await asyncio.gather(*(produce() for _ in range(tasks)))
    parent.send([count, monotonic() - start])


async def _pacer(parent: Parent, dsn: str, name: str, mode: str, jobs: int) -> None:
    contender = await _open(dsn, name, mode)
    parent.send("ready")
    await parent.receive()
    times = []
    for number in range(jobs):
        # Uneven gaps cannot fall into step with a worker's timer.
        await asyncio.sleep(random.uniform(0.015, 0.035))
        times.append(monotonic())
        await contender.dispatch(number)
    parent.send(times)
