"""Workloads that the headline figures leave out: `python -m benchmarks.breadth [--share FRACTION] [PART OF A TITLE…]`.

Each is timed small and large, on a worker inside a program (logs off) and as the command (logging every job).
"""

import argparse
import asyncio
import logging
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from time import monotonic

import uvloop

from queuety_async import Job, Queuety

from .fleet import cpu_share, fresh_app, megabytes, until, value, workers
from .harness import Parent, child, connect, server
from .proxy import distant

MODULE = "benchmarks.breadth"


class Work(Job, name="work", max_attempts=1):
    n: int
    text: str = ""
    seconds: float = 0
    fails: bool = False
    answers: bool = False

    async def handle(self) -> dict[str, int] | None:
        if self.seconds:
            await asyncio.sleep(self.seconds)
        if self.fails:
            raise ConnectionError("the supplier is down")
        return {"n": self.n} if self.answers else None


class NestedWork(Work, name="nested work"):
    items: list[dict] | None = None


@dataclass
class Load:
    title: str
    large: int = 100_000
    fields: dict[str, object] = field(default_factory=dict)
    groups: int = 1
    options: Callable[[int], dict[str, object]] = lambda group: {}
    job: type[Work] = Work
    #: A statement that adds `$1` rows beforehand, and how many.
    before: tuple[str, int] | None = None
    workers: int = 1
    round_trip: float = 0


def filler(table: str, count: int, columns: str, values: str) -> tuple[str, int]:
    return (
        f"""INSERT INTO queuety.{table} (id, name, queue, priority, max_attempts, payload, {columns})
               SELECT 1e9 + n, 'work', 'default', 0, 1, '{{"n": 0}}', {values} FROM generate_series(1, $1) n""",
        count,
    )


LOADS = [
    Load("Plain"),
    Load("1,000,000 queued", 1_000_000),
    Load(
        "5,000,000 in history",
        before=filler(
            "history", 5_000_000, "created_at, run_at, attempts, claims, status", "now(), now(), 1, 1, 'completed'"
        ),
    ),
    Load("1,000,000 due tomorrow", before=filler("live", 1_000_000, "run_at", "now() + interval '1 day'")),
    Load("100 kB payloads", 5_000, {"text": " ".join(f"{n * 2654435761 % 10**9:09}" for n in range(10_000))}),
    Load(
        "100 kB nested payloads",
        5_000,
        {"items": [{"id": n, "price": {"net": n / 7, "tax": None}, "tags": ["a", "b"]} for n in range(1400)]},
        job=NestedWork,
    ),
    Load("100 queues", groups=100, options=lambda group: {"queue": f"q{group}"}),
    Load("100 priorities", groups=100, options=lambda group: {"priority": group}),
    Load("Every job fails", 20_000, {"fails": True}),
    Load("Results", fields={"answers": True}),
    Load("5 ms jobs", 50_000, {"seconds": 0.005}),
    Load("Four workers", workers=4),
    Load("2 ms to the database", 50_000, round_trip=0.002),
]
SMALL = 1000


async def api_worker(parent: Parent, dsn: str) -> None:
    logging.disable()
    async with Queuety(dsn).worker():
        parent.send()
        await asyncio.Future()


async def measure(app: Queuety, load: Load, jobs: int, command: bool) -> tuple[float, float]:
    """Jobs a second, dispatched and then drained. The workers wait behind paused queues until all are in."""
    async with AsyncExitStack() as stack:
        dsn = await stack.enter_async_context(distant(app.dsn, load.round_trip))
        await value(app, "DELETE FROM queuety.workers")
        await value(app, "INSERT INTO queuety.paused SELECT 'q' || generate_series(0, 99) UNION SELECT 'default'")
        began, size = monotonic(), min(1000, max(jobs // load.groups, 1))
        for first in range(0, jobs, size):
            batch = [load.job(n, **load.fields) for n in range(first, first + size)]
            refs = await app.dispatch_many(batch, **load.options(first // size % load.groups))
        dispatched = jobs / (monotonic() - began)
        if command:
            await stack.enter_async_context(workers(app, MODULE, count=load.workers, dsn=dsn))
        for _ in range(0 if command else load.workers):
            await (await stack.enter_async_context(child(api_worker, dsn))).receive()
        await value(app, "CHECKPOINT")
        began = monotonic()
        await value(
            app,
            "WITH resumed AS (DELETE FROM queuety.paused) SELECT queuety.notify('workers', 'poll')",
        )
        await until(app, f"SELECT NOT EXISTS (SELECT FROM queuety.live WHERE id = {refs[-1].id})", 0.005)
        await until(app, "SELECT coalesce(min(id), 1e9) >= 1e9 FROM queuety.live", 0.005)
        return dispatched, jobs / (monotonic() - began)


async def drain_row(dsn: str, load: Load, share: float) -> None:
    load = replace(load, large=max(round(load.large * share), SMALL))
    async with fresh_app(dsn) as app:
        if load.before:
            await value(app, load.before[0], round(load.before[1] * share))
            await value(app, "VACUUM")
        runs = [await measure(app, load, jobs, command) for jobs in (SMALL, load.large) for command in (False, True)]
    rates = " | ".join(f"{float(f'{rate:.3g}'):,.0f}" for rate in [runs[2][0], *(drained for _, drained in runs)])
    print(f"| {load.title} | {load.large:,} | {rates} |", flush=True)


async def per_second(title: str, count: int, *work: Awaitable[object]) -> None:
    began = monotonic()
    await asyncio.gather(*work)
    print(f"{title}: {count / (monotonic() - began):,.0f} a second", flush=True)


async def dispatches(dsn: str) -> None:
    async def repeat(numbers: range, **options: object) -> None:
        for n in numbers:
            await Work(n).dispatch(**options)

    async def in_transactions() -> None:
        for n in range(2000):
            async with connection.transaction():
                await Work(n).dispatch(connection=connection)

    async with fresh_app(dsn) as app, connect(app.dsn) as connection:
        await per_second("Unique, one task", 2000, repeat(range(-2000, 0), unique=True))
        await per_second("Unique, 64 tasks", 32_000, *(repeat(range(t, 32_000, 64), unique=True) for t in range(64)))
        await per_second("Debounced on one key", 2000, repeat(range(2000), unique="key", debounce=60))
        await per_second("One to a transaction", 2000, in_transactions())
        for count in 1, 100_000:
            command = [sys.executable, "-m", "queuety_async", "dispatch", "work", "--app", MODULE, "--dsn", app.dsn]
            lines = "".join(f'{{"n": {n}}}\n' for n in range(count)).encode()
            began = monotonic()
            subprocess.run(command, input=lines, check=True, capture_output=True)
            print(f"`queuety-async dispatch`, {count:,} lines: {monotonic() - began:.2f} s")
    async with fresh_app(dsn) as app, workers(app, MODULE):
        refs = await app.dispatch_many(Work(n, answers=True) for n in range(20_000))
        await per_second("Awaiting 20,000 results at once", len(refs), *(ref.result() for ref in refs))


async def footprint(dsn: str) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, "--concurrency", "10000") as (worker,):
        await asyncio.sleep(1)
        print(f"An idle worker: {await cpu_share([worker], 15):.2%} of a core, {megabytes(worker):.0f} MB")
        await app.dispatch_many(Work(n, seconds=60) for n in range(10_000))
        await until(app, "SELECT bool_and(status = 'processing') FROM queuety.live")
        print(f"10,000 sleeping jobs: {await cpu_share([worker], 5):.2%} of a core, {megabytes(worker):.0f} MB")
    times = []
    for _ in range(5):
        began = monotonic()
        subprocess.run([sys.executable, "-m", "queuety_async", "--help"], check=True, capture_output=True)
        times.append(monotonic() - began)
    print(f"`queuety-async --help`: {statistics.median(times):.2f} s")


async def main(dsn: str, words: list[str], share: float) -> None:
    def wanted(title: str) -> bool:
        return not words or any(word in title for word in words)

    print("| Work | Large is | `dispatch_many` | Small, API | Small, CLI | Large, API | Large, CLI |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for load in LOADS:
        if wanted(load.title):
            await drain_row(dsn, load, share)
    for part in dispatches, footprint:
        if wanted(part.__name__):
            await part(dsn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose titles have one of these")
    parser.add_argument("--share", type=float, default=1, help="use this fraction of each row's jobs")
    arguments = parser.parse_args()
    with server() as server_dsn:
        uvloop.run(main(server_dsn, arguments.words, arguments.share))
