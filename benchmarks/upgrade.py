"""Time the upgrade of a large version 1 schema, which the released commit's own code installs."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time

from queuety_async import Queuety

from .environment import ROOT
from .harness import connect, fresh_database, server
from .report import machine

RELEASED_COMMIT = "6da3607"
KEYS = 10_000

FINISHED = """
INSERT INTO queuety.history (
    id, created_at, run_at, started_at, attempts, max_attempts, claims, priority, status, name, queue, payload)
SELECT n, now(), now(), now(), 1, 3, 1, 0, CASE WHEN n % 1000 = 7 THEN 'buried' ELSE 'completed' END,
       'app.Job' || n % 20, 'queue' || n % 5, format('{"user_id":%s,"template":"welcome"}', n)
FROM generate_series(1, $1::int) n
"""
# The upgrade rewrites the jobs that wait at a limit, and leaves the pending ones as they are.
LIVE = f"""
INSERT INTO queuety.live (run_at, max_attempts, priority, status, gate, name, queue, payload)
SELECT now(), 3, 0, CASE WHEN waits THEN 'waiting' ELSE 'pending' END, CASE WHEN waits THEN n % {KEYS} END,
       'app.Job' || n % 20, 'queue' || n % 5, format('{{"user_id":%s,"template":"welcome"}}', n)
FROM generate_series(1, $1::int) n, LATERAL (SELECT n % 100 < $2::int) w(waits)
"""
USED_WINDOWS = f"""
INSERT INTO queuety.gates (id, visited_at, total, capacity, kind, key, holders, span, head)
SELECT n, queuety.epoch(now()), 5, 5, 'RateLimited', 'tenant_' || n, '{{}}', 86400, 0
FROM generate_series(0, {KEYS - 1}) n;
INSERT INTO queuety.counts SELECT id, visited_at + span, 0 FROM queuety.gates
"""


def released_script() -> str:
    archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "queuety_async"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        command = [sys.executable, "-m", "queuety_async", "migrate", "--sql"]
        return subprocess.check_output(command, cwd=folder, text=True)


async def time_upgrade(server_dsn: str, live: int, finished: int, waiting_percent: int) -> float:
    """Seconds to open the app, for nearly all of which dispatches would wait."""
    async with fresh_database(server_dsn) as dsn:
        async with connect(dsn) as db:
            await db.execute(released_script())
            await db.execute(FINISHED, finished)
            await db.execute("SELECT setval('queuety.live_id_seq', $1)", finished + 1)
            await db.execute(LIVE, live, waiting_percent)
            for statement in USED_WINDOWS, "VACUUM ANALYZE", "CHECKPOINT":
                await db.execute(statement)
        started = time.perf_counter()
        async with Queuety(dsn) as app:
            seconds = time.perf_counter() - started
            jobs = sum(sum(queue.values()) for queue in (await app.stats()).values())
        if jobs != live + finished:
            sys.exit(f"The upgrade left {jobs:,} of {live + finished:,} jobs.")
        return seconds


async def main(server_dsn: str, live: int, finished: int, waiting: list[int]) -> None:
    print(f"{await machine(server_dsn)}\n")
    print("| Unfinished jobs | Of which wait at a limit | Finished jobs | Upgrade |\n|--:|--:|--:|--:|")
    for percent in waiting:
        seconds = await time_upgrade(server_dsn, live, finished, percent)
        print(f"| {live:,} | {percent}% | {finished:,} | {seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.upgrade", description=__doc__)
    parser.add_argument("--dsn", help="a superuser's URL (default: an embedded server)")
    parser.add_argument("--live", type=int, default=1_000_000, help="unfinished jobs")
    parser.add_argument("--finished", type=int, default=5_000_000, help="finished jobs")
    parser.add_argument("--waiting", type=int, nargs="+", default=[0, 90], help="percent that wait; one run for each")
    options = parser.parse_args()
    with server(options.dsn) as server_dsn:
        asyncio.run(main(server_dsn, options.live, options.finished, options.waiting))
