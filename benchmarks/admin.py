"""Time the commands and the dashboard's pages on a large database, and a worker while they are polled."""

import argparse
import asyncio
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import asyncpg

from queuety_async import Job, Queuety

from .harness import Parent, child, connect, fresh_database, server
from .report import machine

EXECUTABLE = str(Path(sys.executable).with_name("queuety-async"))
TOKEN = "a-token-for-the-benchmark"
KEYS = 10_000

# Twenty classes on five queues, and one class that ran once in 500,000 jobs. One job in a thousand is buried.
FINISHED = """
INSERT INTO queuety.history (
    id, created_at, run_at, started_at, finished_at, attempts, max_attempts, claims, priority,
    status, name, queue, payload)
SELECT n, at, at, at, at, 1, 3, 1, 0, CASE WHEN n % 1000 = 7 THEN 'buried' ELSE 'completed' END,
       CASE WHEN n % 500000 = 1 THEN 'app.Rare' ELSE 'app.Job' || n % 20 END, 'queue' || n % 5,
       format('{"user_id":%s,"template":"welcome"}', n)
FROM generate_series($1::int, $2::int) n, LATERAL (SELECT now() - interval '1 day' + n * interval '1 ms') t(at)
"""
# Nine in ten wait, spread over the keys, each of which has one line.
LIVE = f"""
INSERT INTO queuety.live (run_at, max_attempts, priority, status, place, line, name, queue, payload)
SELECT now(), 3, 0, CASE WHEN n % 10 = 0 THEN 'pending' ELSE 'waiting' END,
       CASE WHEN n % 10 = 0 THEN 'lane' ELSE 'line' END, CASE WHEN n % 10 <> 0 THEN n / 10 % {KEYS} END,
       'app.Job' || n / 10 % 20, 'queue' || n / 10 % 5, format('{{"user_id":%s,"template":"welcome"}}', n)
FROM generate_series(1, $1::int) n
"""
GATES = f"""
INSERT INTO queuety.gates (id, version, used, capacity, kind, key, holders, span, frees_at, waiting, wake_at)
SELECT n, now, 5, 5, 'RateLimited', 'tenant_' || n, '{{}}', 86400, now + 86400, 0, now + 86400
FROM generate_series(0, {KEYS - 1}) n, date_part('epoch', now()) now;
INSERT INTO queuety.charges (gate, expires_at, amount) SELECT id, frees_at, used FROM queuety.gates;
INSERT INTO queuety.lines (id, gate, first_job, checked_at, priority, tenant, queue, name, gates, capacities, needs)
SELECT id, id, 0, version, 0, '', 'queue' || id % 5, 'app.Job' || id % 20, ARRAY[id], '{{5}}',
       jsonb_build_array(jsonb_build_object('id', id, 'reason', kind || ' ' || key))
FROM queuety.gates
"""
TO_DRAIN = """
INSERT INTO queuety.live (run_at, max_attempts, priority, name, queue, payload)
SELECT now(), 3, 0, 'noop', 'drain', '{}' FROM generate_series(1, $1::int)
"""
DRAINED = "SELECT coalesce(sum(n), 0)::bigint FROM queuety.job_counts WHERE queue = 'drain'"

COMMANDS = [
    "--help",
    "status",
    "list",
    "list --status completed",
    "list --status buried",
    "list --status processing",
    "list --name app.Rare",
    "list --name app.Nothing",
    "list --queue queue1 --name app.Job2",
    "limits",
    "inspect {waiting}",
]
PAGES = [
    "/",
    "/jobs",
    "/jobs?status=buried",
    "/jobs?name=app.Rare",
    "/jobs/{waiting}",
    "/workers",
    "/limits",
    "/flows",
    "/schedules",
]
TABS = ["/", "/jobs", "/limits"]

Reading = Callable[[], Awaitable[None]]


class Noop(Job, name="noop"):
    async def handle(self) -> None:
        pass


async def work(parent: Parent, dsn: str) -> None:
    async with Queuety(dsn).worker(["drain"], concurrency=1000):
        parent.send()
        await asyncio.Future()


async def load(db: asyncpg.Connection, finished: int, live: int) -> None:
    for first in range(1, finished + 1, 250_000):
        await db.execute(FINISHED, first, min(first + 249_999, finished))
    await db.execute(f"ALTER TABLE queuety.live ALTER id RESTART {finished + 1}")
    await db.execute(LIVE, live)
    await db.execute(GATES)
    await db.execute("VACUUM ANALYZE")
    await db.execute("CHECKPOINT")


async def command(arguments: str) -> None:
    process = await asyncio.create_subprocess_exec(
        EXECUTABLE, *arguments.split(), stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
    )
    _, errors = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"`{arguments}` failed: {errors.decode()}")


@asynccontextmanager
async def dashboard() -> AsyncIterator[Callable[[str], Awaitable[None]]]:
    process = await asyncio.create_subprocess_exec(EXECUTABLE, "dashboard", "--port=0", stdout=asyncio.subprocess.PIPE)
    try:
        site = re.search(r"http://[^/\s]+", (await process.stdout.readline()).decode())[0]

        def get(path: str) -> None:
            with urlopen(f"{site}{path}{'&' if '?' in path else '?'}token={TOKEN}") as response:
                response.read()

        yield partial(asyncio.to_thread, get)
    finally:
        process.send_signal(signal.SIGTERM)
        await process.wait()


async def timed(reading: Reading) -> float:
    began = time.perf_counter()
    await reading()
    return time.perf_counter() - began


async def time_readings(waiting: int, runs: int) -> None:
    print("| Reading | Median, s | Slowest, s |\n|---|--:|--:|")

    def show(label: str, times: list[float]) -> None:
        print(f"| {label} | {statistics.median(times):.2f} | {max(times):.2f} |", flush=True)

    for arguments in COMMANDS:
        reading = partial(command, arguments.format(waiting=waiting))
        show(f"`{arguments.format(waiting='ID')}`", [await timed(reading) for _ in range(runs)])
    for path in PAGES:
        times = []
        for _ in range(runs):
            async with dashboard() as get:  # A new one each time, so that nothing is reused.
                times.append(await timed(partial(get, path.format(waiting=waiting))))
        show(f"page `{path.format(waiting='ID')}`", times)


async def poll(reading: Reading, every: float) -> None:
    while True:
        await reading()
        await asyncio.sleep(every)


async def drain_rate(db: asyncpg.Connection, dsn: str, jobs: int, pollers: list[tuple[Reading, float]]) -> float:
    await db.execute(TO_DRAIN, jobs)
    await db.execute("VACUUM ANALYZE queuety.live")
    await db.execute("CHECKPOINT")
    goal = await db.fetchval(DRAINED) + jobs
    async with child(work, dsn) as worker, asyncio.TaskGroup() as group:
        await worker.receive()
        began = time.perf_counter()
        tasks = [group.create_task(poll(*poller)) for poller in pollers]
        while await db.fetchval(DRAINED) < goal:
            await asyncio.sleep(0.05)
        for task in tasks:
            task.cancel()
        return jobs / (time.perf_counter() - began)


async def time_drains(db: asyncpg.Connection, dsn: str, jobs: int, runs: int) -> None:
    async with dashboard() as get:
        cases = {
            "nothing": [],
            "three dashboard pages, each every 2 s": [(partial(get, path), 2) for path in TABS],
            "`status` and `list`, each every 10 s": [(partial(command, name), 10) for name in ("status", "list")],
        }
        rates: dict[str, list[float]] = {label: [] for label in cases}
        for _ in range(runs):
            for label, pollers in cases.items():
                rates[label].append(await drain_rate(db, dsn, jobs, pollers))
    print(f"\n| Polled while a worker drains {jobs:,} jobs | Median, jobs/s | Each run |\n|---|--:|--:|")
    for label, each in rates.items():
        print(f"| {label} | {statistics.median(each):,.0f} | {', '.join(f'{rate:,.0f}' for rate in each)} |")


async def main(server_dsn: str, args: argparse.Namespace) -> None:
    async with fresh_database(server_dsn) as dsn, connect(dsn) as db:
        os.environ.update(QUEUETY_DSN=dsn, QUEUETY_DASHBOARD_TOKEN=TOKEN)
        await command("migrate")
        await load(db, args.finished, args.live)
        print(f"{args.finished:,} finished jobs and {args.live:,} live ones, of which 90% wait at {KEYS:,} limits.")
        print(await machine(server_dsn), end="\n\n")
        await time_readings(args.finished + 1, args.runs)
        await time_drains(db, dsn, args.drain, args.runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.admin", description=__doc__)
    for name, default in ("finished", 5_000_000), ("live", 1_000_000), ("drain", 500_000), ("runs", 3):
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    parser.add_argument("--dsn", help="a superuser's postgresql:// URL (default: a temporary embedded server)")
    arguments = parser.parse_args()
    with server(arguments.dsn) as server_dsn:
        asyncio.run(main(server_dsn, arguments))
