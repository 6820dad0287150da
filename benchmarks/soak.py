"""Run one worker at a steady rate, and sample what must not grow: its memory, connections and live table."""

import argparse
import asyncio
import statistics
from contextlib import AsyncExitStack
from time import monotonic

import asyncpg
import psutil

from queuety_async import Job, Queuety
from queuety_async.middleware import RateLimited

from .harness import Parent, child, connect, fresh_database, server

TICKS = 20  # dispatches a second
SAMPLES = 20
BURSTS = 3

COLUMNS = ["Seconds", "Jobs/s", "Worker RSS, MB", "Connections", "Live rows", "Live table, MB", "Limit tables, MB"]
SAMPLE = """
    SELECT (SELECT count(*) FROM pg_stat_activity
            WHERE datname = current_database() AND application_name = 'queuety-async'),
           (SELECT count(*) FROM queuety.live),
           pg_total_relation_size('queuety.live'),
           pg_total_relation_size('queuety.gates') + pg_total_relation_size('queuety.charges')"""
COMPLETED = "SELECT coalesce(sum(n), 0)::bigint FROM queuety.job_counts WHERE status = 'completed'"


class Plain(Job):
    async def handle(self) -> None:
        pass


class Limited(Plain):
    """Counted against a limit that is never reached. Bursts use the counter that the steady phase has worn."""

    def middleware(self):
        return [RateLimited(max=100_000_000, window=60)]


class Waiting(Plain):
    """A second's worth arrives at once, so most of them wait for their turn."""

    per_second: int

    def middleware(self):
        return [RateLimited(max=self.per_second // 5 + 1, window=0.1)]


async def _worker(parent: Parent, dsn: str) -> None:
    async with Queuety(dsn).worker():
        parent.send("ready")
        await parent.receive()
    parent.send("stopped")


async def _producer(parent: Parent, dsn: str, rate: int) -> None:
    """Half plain jobs, four tenths limited and one tenth waiting."""
    async with Queuety(dsn) as app:
        parent.send("ready")
        next_tick = monotonic()
        while True:
            await app.dispatch_many([Waiting(rate // 10)] * (rate // 10))
            for _ in range(TICKS):
                await app.dispatch_many([Plain()] * (rate // 2 // TICKS) + [Limited()] * (rate * 2 // 5 // TICKS))
                next_tick += 1 / TICKS
                await asyncio.sleep(next_tick - monotonic())


async def _burst(parent: Parent, dsn: str, limited: bool, jobs: int) -> None:
    """Sends the jobs a second, from starting a worker until the last has run."""
    left, drained = jobs, asyncio.Event()

    def observe(run, outcome, _seconds) -> None:
        nonlocal left
        left -= run.queue == "burst" and outcome.kind == "completed"
        if not left:
            drained.set()

    async with Queuety(dsn) as app, connect(dsn) as db:
        app.observers.append(observe)
        await app.dispatch_many([Limited() if limited else Plain()] * jobs, queue="burst")
        await db.execute("CHECKPOINT")
        start = monotonic()
        async with app.worker(["burst"]):
            await drained.wait()
            elapsed = monotonic() - start
    parent.send(jobs / elapsed)


async def drain_rates(dsn: str, jobs: int) -> list[float]:
    """The medians for plain and for rate-limited jobs."""
    rates: dict[bool, list[float]] = {False: [], True: []}
    for limited in [False, True] * BURSTS:
        async with child(_burst, dsn, limited, jobs) as burst:
            rates[limited].append(await burst.receive())
    return [statistics.median(figures) for figures in rates.values()]


async def steady(dsn: str, db: asyncpg.Connection, seconds: float, rate: int) -> None:
    async with child(_worker, dsn) as worker:
        await worker.receive()
        process = psutil.Process(worker.process.pid)
        async with child(_producer, dsn, rate) as producer:
            await producer.receive()
            heading(COLUMNS)
            start = then = monotonic()
            before = await db.fetchval(COMPLETED)
            for sample in range(1, SAMPLES + 1):
                await asyncio.sleep(start + seconds * sample / SAMPLES - monotonic())
                now, completed = monotonic(), await db.fetchval(COMPLETED)
                connections, rows, live, limits = await db.fetchrow(SAMPLE)
                memory, live, limits = (f"{size / 1e6:.1f}" for size in (process.memory_info().rss, live, limits))
                speed = f"{(completed - before) / (now - then):,.0f}"
                row(COLUMNS, [f"{now - start:.0f}", speed, memory, connections, rows, live, limits])
                then, before = now, completed
        worker.send("stop")
        await worker.receive()
    print("\nThe connections are the worker's and the dispatching process's. Sizes include indexes.")


def heading(columns: list[str]) -> None:
    row(columns, columns)
    row(columns, ["-" * (len(column) - 1) + ":" for column in columns])


def row(columns: list[str], cells: list[object]) -> None:
    print("|", *(f"{cell:>{len(column)}} |" for column, cell in zip(columns, cells, strict=True)), flush=True)


async def soak(server_dsn: str, args: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        dsn = await stack.enter_async_context(fresh_database(server_dsn))
        db = await stack.enter_async_context(connect(dsn))
        if not args.snapshot:
            return await steady(dsn, db, args.minutes * 60, args.rate)

        normal = await drain_rates(dsn, args.burst)
        await db.execute("VACUUM FULL")  # So that the sizes start afresh.
        reader = await stack.enter_async_context(connect(dsn))
        await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        await steady(dsn, db, args.minutes * 60, args.rate)
        held = await drain_rates(dsn, args.burst)
        await reader.execute("COMMIT")  # Fails if the server has ended the snapshot meanwhile.

    print(f"\nThe median of {BURSTS} bursts of {args.burst:,} jobs, on a worker with default settings:\n")
    columns = ["Jobs a second", "Before the snapshot", "With it still held", "Ratio"]
    heading(columns)
    for name, before, after in zip(["plain", "rate-limited"], normal, held, strict=True):
        row(columns, [name, f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.0%}"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=10, help="how long the steady phase lasts (default: %(default)s)")
    add("--rate", type=int, default=1000, help="jobs a second in the steady phase (default: %(default)s)")
    add("--snapshot", action="store_true", help="hold a snapshot open, and compare drain rates before and under it")
    add("--burst", type=int, default=50_000, help="jobs in each drain of --snapshot (default: %(default)s)")
    add("--dsn", help="a superuser's postgresql:// URL (default: a temporary embedded server)")
    args = parser.parse_args()
    if not (args.minutes > 0 and args.rate >= 100 and args.burst > 0):
        parser.error("--minutes and --burst must be positive, and --rate at least 100")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    with server(arguments.dsn) as chosen:
        asyncio.run(soak(chosen, arguments))
