"""What blocking code and the worker's log cost: `python -m benchmarks.blocking`."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from time import monotonic, process_time

import uvloop

from queuety_async import Job, Queuety

from .harness import connect, fresh_database, server

THREADS = 16


class Nothing(Job, name="nothing"):
    async def handle(self) -> None:
        pass


# Each worker has one of these modules, so that it knows one kind of handler.
MODULE = """
from queuety_async import Job
class Nothing(Job, name="nothing"):
    {} handle(self): pass
"""


async def dispatch_async(dsn: str, options: argparse.Namespace) -> float:
    async with Queuety(dsn) as app:
        await app.dispatch(Nothing())
        start, cpu = monotonic(), process_time()
        for _ in range(options.dispatches):
            await app.dispatch(Nothing())
        return _rate(options.dispatches, start, cpu)


def dispatch_sync(threads: int) -> Callable:
    def from_threads(app: Queuety, each: int) -> float:
        app.dispatch_sync(Nothing())
        start, cpu = monotonic(), process_time()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: [app.dispatch_sync(Nothing()) for _ in range(each)], range(threads)))
        rate = _rate(threads * each, start, cpu)
        app.close_sync()
        return rate

    async def measure(dsn: str, options: argparse.Namespace) -> float:
        rate = await asyncio.to_thread(from_threads, Queuety(dsn), options.dispatches // min(threads, 4))
        async with connect(dsn) as db:
            shared = await db.fetchval("SELECT count(*)::float8 / count(DISTINCT xmin::text) FROM queuety.live")
        print(f"  {shared:.1f} jobs to a statement", file=sys.stderr)
        return rate

    return measure


def _rate(count: int, start: float, cpu: float) -> float:
    print(f"  {(process_time() - cpu) / count * 1e6:.0f} µs of CPU each", file=sys.stderr)
    return count / (monotonic() - start)


def drain(keyword: str, *arguments: str) -> Callable:
    """The worker command, with its log in a file. It is timed by the database, from first claim to last outcome."""

    async def measure(dsn: str, options: argparse.Namespace) -> float:
        async with Queuety(dsn) as app, connect(dsn) as db:
            await app.dispatch_many([Nothing()] * options.jobs)
            await db.execute("ANALYZE")
            await db.execute("CHECKPOINT")
            with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
                with open(f"{folder}/jobs.py", "w") as module:
                    module.write(MODULE.format(keyword))
                command = [sys.executable, "-m", "queuety_async", "worker", "jobs", "--drain", "--dsn", dsn, *arguments]
                await asyncio.to_thread(subprocess.run, command, cwd=folder, stderr=log, check=True)
            completed, elapsed = await db.fetchrow(
                "SELECT count(*), max(finished_at) - min(started_at) FROM queuety.jobs WHERE status = 'completed'"
            )
        if completed != options.jobs:
            raise RuntimeError(f"{completed:,} jobs completed, not {options.jobs:,}")
        return completed / (elapsed / timedelta(seconds=1))

    return measure


MEASURES = {
    "await dispatch, one task": dispatch_async,
    "dispatch_sync, one thread": dispatch_sync(1),
    f"dispatch_sync, {THREADS} threads": dispatch_sync(THREADS),
    "def handle": drain("def"),
    "async handle, log off": drain("async def", "--log-level", "warning"),
    "async handle, text log": drain("async def"),
    "async handle, JSON log": drain("async def", "--log-format", "json"),
}


async def compare(server_dsn: str, options: argparse.Namespace) -> bool:
    samples: dict[str, list[float]] = {name: [] for name in MEASURES}
    for run in range(1, options.runs + 1):
        for name, measure in MEASURES.items():
            print(f"[{run}/{options.runs}] {name}", file=sys.stderr)
            async with fresh_database(server_dsn) as dsn:
                samples[name].append(await measure(dsn, options))
    rates = {name: statistics.median(values) for name, values in samples.items()}
    targets = {
        "dispatch_sync, one thread": 0.8 * rates["await dispatch, one task"],
        "def handle": 10_000,
        "async handle, text log": 0.85 * rates["async handle, log off"],
    }
    for name, rate in rates.items():
        print(f"{name:<28}{rate:>10,.0f}/s" + (f"   (target: {targets[name]:,.0f})" if name in targets else ""))
    return all(rates[name] >= target for name, target in targets.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsn", help="a server on which to make and drop databases (default: an embedded one)")
    for name, default in {"dispatches": 5000, "jobs": 200_000, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with server(options.dsn) as dsn:
        sys.exit(0 if uvloop.run(compare(dsn, options)) else 1)


if __name__ == "__main__":
    main()
