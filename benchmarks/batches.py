"""How fast one large batch drains, against as many plain jobs: `python -m benchmarks.batches`."""

import argparse
import asyncio
import statistics
import sys
from contextlib import AsyncExitStack
from time import monotonic

from queuety_async import Batch, Job, Queuety

from .harness import Parent, child, connect, fresh_database, server

TARGET = 0.8


class Nothing(Job):
    number: int

    async def handle(self) -> None:
        pass


async def drain(dsn: str, mode: str, jobs: int, workers: int, concurrency: int) -> float:
    """Jobs a second, from starting the workers until the database shows every job finished, callback and all."""
    async with Queuety(dsn) as app, connect(dsn) as db, AsyncExitStack() as stack:
        members = [Nothing(number) for number in range(jobs)]
        await (Batch(members, then=Nothing(-1)).dispatch() if mode == "batch" else app.dispatch_many(members))
        children = [await stack.enter_async_context(child(_worker, dsn, concurrency)) for _ in range(workers)]
        for worker in children:
            await worker.receive()
        await db.execute("ANALYZE")
        await db.execute("CHECKPOINT")
        start = monotonic()
        for worker in children:
            worker.send("go")
        async with asyncio.timeout(600):
            while await db.fetchval("SELECT max(id) IS NOT NULL FROM queuety.live"):
                await asyncio.sleep(0.01)
        elapsed = monotonic() - start
        completed, expected = (await app.stats())["default"]["completed"], jobs + (mode == "batch")
        if completed != expected:
            raise RuntimeError(f"{completed:,} jobs completed, not {expected:,}")
    return jobs / elapsed


async def _worker(parent: Parent, dsn: str, concurrency: int) -> None:
    async with Queuety(dsn) as app:
        parent.send("ready")
        await parent.receive()
        async with app.worker(concurrency=concurrency):
            await asyncio.Future()


async def compare(server_dsn: str, options: argparse.Namespace) -> bool:
    rates: dict[str, list[float]] = {"plain": [], "batch": []}
    for run in range(1, options.runs + 1):
        for mode, samples in rates.items():
            async with fresh_database(server_dsn) as dsn:
                samples.append(await drain(dsn, mode, options.jobs, options.workers, options.concurrency))
            print(f"[{run}/{options.runs}] {mode}: {samples[-1]:,.0f}/s", file=sys.stderr)
    plain, batch = map(statistics.median, rates.values())
    print(f"Plain jobs: {plain:,.0f}/s. One batch: {batch:,.0f}/s, or {batch / plain:.0%} (target: {TARGET:.0%}).")
    return batch >= TARGET * plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsn", help="a server on which to make and drop databases (default: an embedded one)")
    for name, default in {"jobs": 100_000, "workers": 3, "concurrency": 100, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with server(options.dsn) as dsn:
        sys.exit(0 if asyncio.run(compare(dsn, options)) else 1)


if __name__ == "__main__":
    main()
