"""What suspended jobs cost, and how a long job's time grows with its steps: `python -m benchmarks.steps`."""

import argparse
import asyncio
from time import monotonic

import uvloop

from queuety_async import Job, steps
from queuety_async.middleware import RateLimited

from .fleet import database_share, fresh_app, until, value, workers
from .harness import server

MODULE = "benchmarks.steps"
QUIET = "--log-level", "warning"
LIMIT, WINDOW = 20, 0.05


async def nothing() -> None:
    pass


class Waiting(Job, name="waiting"):
    async def handle(self) -> None:
        await steps.wait_for("go", timeout=86_400)


class Long(Job, name="long"):
    pages: int

    async def handle(self) -> None:
        for page in range(self.pages):
            await steps.run(f"page {page}", nothing, middleware=[RateLimited(LIMIT, WINDOW)])


class Child(Job, name="child"):
    async def handle(self) -> int:
        return 1


class Parent(Job, name="parent"):
    async def handle(self) -> None:
        await steps.gather("children", [Child()] * 10)


async def suspended(dsn: str, jobs: int) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, "--concurrency", "1000", *QUIET):
        empty = await database_share(app, 5)
        began = monotonic()
        for first in range(0, jobs, 50_000):
            refs = await app.dispatch_many([Waiting()] * min(50_000, jobs - first))
        await until(app, "SELECT NOT EXISTS (SELECT FROM queuety.live WHERE place = 'lane')", 0.25)
        print(f"Suspending {jobs:,} jobs: {jobs / (monotonic() - began):,.0f} a second")
        await value(app, "VACUUM ANALYZE queuety.live")
        print(f"PostgreSQL then uses {await database_share(app, 10):.1%} of a core, against {empty:.1%} with no jobs")
        began = monotonic()
        await refs[-1].signal("go")
        await refs[-1].result()
        print(f"From a signal to its job's result: {1000 * (monotonic() - began):.0f} ms")


async def long_jobs(dsn: str, pages: int) -> None:
    seconds = []
    async with fresh_app(dsn) as app, workers(app, MODULE, *QUIET):
        for count in pages // 10, pages:
            began = monotonic()
            await (await app.dispatch(Long(count))).result()
            seconds.append(monotonic() - began)
            print(f"One job of {count:,} steps, limited to {LIMIT / WINDOW:,.0f} a second: {seconds[-1]:.2f} s")
            await asyncio.sleep(WINDOW)
    print(f"Ten times the steps took {seconds[1] / seconds[0]:.1f} times as long")


async def families(dsn: str, parents: int) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, "--concurrency", "2", *QUIET):
        began = monotonic()
        await app.dispatch_many([Parent()] * parents)
        await until(app, "SELECT max(id) IS NULL FROM queuety.live", 0.05)
        print(f"{parents:,} parents of 10 children each, at a concurrency of 2: {monotonic() - began:.1f} s")


async def main(dsn: str, arguments: argparse.Namespace) -> None:
    await long_jobs(dsn, arguments.steps)
    await families(dsn, arguments.parents)
    await suspended(dsn, arguments.suspended)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--suspended", type=int, default=1_000_000, help="jobs to suspend (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=10_000, help="steps in the longer job (default: %(default)s)")
    parser.add_argument("--parents", type=int, default=1000, help="jobs that await children (default: %(default)s)")
    parser.add_argument("--dsn", help="a superuser's postgresql:// URL (default: a temporary embedded server)")
    chosen = parser.parse_args()
    with server(chosen.dsn) as server_dsn:
        uvloop.run(main(server_dsn, chosen))
