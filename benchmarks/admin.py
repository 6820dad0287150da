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

import asyncpg
import httpx

from queuety_async import Job, Queuety

from .admin_data import KEYS, load
from .harness import Parent, child, connect, fresh_database, server
from .report import machine

EXECUTABLE = str(Path(sys.executable).with_name("queuety-async"))
TOKEN = "a-token-for-the-benchmark"

TO_DRAIN = """
INSERT INTO queuety.live (run_at, max_attempts, priority, name, queue, payload)
SELECT now(), 3, 0, 'noop', 'drain', '{}' FROM generate_series(1, $1::int)
"""
DRAINED = "SELECT coalesce(sum(n), 0)::bigint FROM queuety.job_counts WHERE queue = 'drain'"

# {old} is among the oldest jobs, and {waiting} waits at a limit. Each job's order_id is its own id.
COMMANDS = [
    "--help",
    "status",
    "list",
    "list --status buried",
    "list --status processing",
    "list --name-contains rare",
    "list --where user_id=7",
    "list --where order_id={old}",
    "list --where order_id={old} --all",
    "errors",
    "limits",
    "inspect {waiting}",
]
PAGES = [
    "/",
    "/?span=604800",
    "/jobs",
    "/jobs?status=buried",
    "/jobs?status=processing",
    "/jobs?queue=queue1",
    "/jobs?name_contains=rare",
    "/jobs?tenant=shop7",
    "/jobs?order_key=unused",
    "/jobs?limit=key_7",
    "/jobs?flow=1",
    "/jobs?since=5d&until=4d",
    "/jobs?where=user_id=7",
    "/jobs?where=order_id={old}",
    "/jobs?q=nowhere",
    "/jobs?error=order+{old}",
    "/jobs?status=unfinished,buried&name=app.Job10&error_type=ConnectionError&error_place=jobs.py:10+in+handle",
    "/jobs/{waiting}",
    "/errors",
    "/limits",
    "/limit?key=key_7",
    "/blocked",
    "/flows",
    "/flows/1",
    "/schedules",
    "/workers",
]
# The paths that are left open in browsers while a worker drains a queue.
TABS = {
    "the queues, jobs and limits pages": ["/", "/jobs", "/limits"],
    "the errors page, and a payload search that finds nothing": ["/errors", "/jobs?q=nowhere"],
}

Reading = Callable[[], Awaitable[str]]


class Noop(Job, name="noop"):
    async def handle(self) -> None:
        pass


async def work(parent: Parent, dsn: str) -> None:
    async with Queuety(dsn).worker(["drain"], concurrency=1000):
        parent.send()
        await asyncio.Future()


async def command(arguments: str) -> str:
    """Returns what it printed beside its table."""
    process = await asyncio.create_subprocess_exec(
        EXECUTABLE, *arguments.split(), stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
    )
    _, notes = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"`{arguments}` failed: {notes.decode()}")
    return notes.decode()


@asynccontextmanager
async def dashboard() -> AsyncIterator[httpx.AsyncClient]:
    process = await asyncio.create_subprocess_exec(EXECUTABLE, "dashboard", "--port=0", stdout=asyncio.subprocess.PIPE)
    try:
        site = re.search(r"http://[^/\s]+", (await process.stdout.readline()).decode())[0]
        async with httpx.AsyncClient(base_url=site, timeout=60, trust_env=False) as client:
            yield client
    finally:
        process.send_signal(signal.SIGTERM)
        await process.wait()


async def get(client: httpx.AsyncClient, path: str) -> str:
    response = await client.get(httpx.URL(path).copy_add_param("token", TOKEN))
    return response.raise_for_status().text


async def timed(reading: Reading) -> tuple[float, str]:
    began = time.perf_counter()
    text = await reading()
    return time.perf_counter() - began, text


async def time_readings(finished: int, live: int, runs: int) -> None:
    print("| Reading | Median, s | Slowest, s | Jobs looked at, if not all |\n|---|--:|--:|--:|")
    ids = {"old": 1008, "waiting": finished + 1}

    def show(label: str, results: list[tuple[float, str]]) -> None:
        times = [seconds for seconds, _ in results]
        reach = re.search(r"as far as job #?(\d+)", results[-1][1])
        looked = f"{finished + live - int(reach[1]):,}" if reach else ""
        print(f"| `{label.format(**ids)}` | {statistics.median(times):.2f} | {max(times):.2f} | {looked} |", flush=True)

    for arguments in COMMANDS:
        show(arguments, [await timed(partial(command, arguments.format(**ids))) for _ in range(runs)])
    async with dashboard() as client:
        for path in PAGES:
            results = []
            for _ in range(runs):
                # Any action makes the dashboard forget the readings that it would otherwise reuse.
                await client.post("/queues/resume", params={"queue": "queue1", "token": TOKEN})
                results.append(await timed(partial(get, client, path.format(**ids))))
            show(path, results)


async def keep_open(client: httpx.AsyncClient, path: str) -> None:
    """Refresh a page as dashboard.js does."""
    while True:
        seconds, _ = await timed(partial(get, client, path))
        await asyncio.sleep(min(max(2, 20 * seconds), 20))


async def drain_rate(db: asyncpg.Connection, dsn: str, jobs: int, client: httpx.AsyncClient, paths: list[str]) -> float:
    await db.execute(TO_DRAIN, jobs)
    await db.execute("VACUUM ANALYZE queuety.live")
    await db.execute("CHECKPOINT")
    goal = await db.fetchval(DRAINED) + jobs
    async with child(work, dsn) as worker, asyncio.TaskGroup() as group:
        await worker.receive()
        began = time.perf_counter()
        tasks = [group.create_task(keep_open(client, path)) for path in paths]
        while await db.fetchval(DRAINED) < goal:
            await asyncio.sleep(0.05)
        for task in tasks:
            task.cancel()
        return jobs / (time.perf_counter() - began)


async def time_drains(db: asyncpg.Connection, dsn: str, jobs: int, runs: int) -> None:
    async with dashboard() as client:
        cases = {"nothing": [], **TABS}
        rates: dict[str, list[float]] = {label: [] for label in cases}
        for _ in range(runs):
            for label, paths in cases.items():
                rates[label].append(await drain_rate(db, dsn, jobs, client, paths))
    print(f"\n| Open while a worker drains {jobs:,} jobs | Median, jobs/s | Each run |\n|---|--:|--:|")
    for label, each in rates.items():
        print(f"| {label} | {statistics.median(each):,.0f} | {', '.join(f'{rate:,.0f}' for rate in each)} |")


async def main(server_dsn: str, args: argparse.Namespace) -> None:
    async with fresh_database(server_dsn) as dsn, connect(dsn) as db:
        os.environ.update(QUEUETY_DSN=dsn, QUEUETY_DASHBOARD_TOKEN=TOKEN)
        await command("migrate")
        await load(db, dsn, args.finished, args.live)
        print(f"{args.finished:,} finished jobs and {args.live:,} live ones, of which 90% wait at {KEYS:,} limits.")
        print(await machine(server_dsn), end="\n\n")
        await time_readings(args.finished, args.live, args.runs)
        await time_drains(db, dsn, args.drain, args.runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.admin", description=__doc__)
    for name, default in ("finished", 5_000_000), ("live", 1_000_000), ("drain", 1_000_000), ("runs", 3):
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    parser.add_argument("--dsn", help="a superuser's postgresql:// URL (default: a temporary embedded server)")
    arguments = parser.parse_args()
    with server(arguments.dsn) as server_dsn:
        asyncio.run(main(server_dsn, arguments))
