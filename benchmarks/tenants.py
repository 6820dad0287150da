"""How fairly tenants are served, and what order costs: `python -m benchmarks.tenants`."""

import argparse
import asyncio
from time import monotonic

import uvloop

from queuety_async import Job, Queuety
from queuety_async.middleware import RateLimited

from .fleet import database_share, fresh_app, until, value, workers
from .harness import server

MODULE = "benchmarks.tenants"
QUIET = "--log-level", "warning"
COMPLETED = "SELECT coalesce(sum(n), 0)::bigint FROM queuety.job_counts WHERE status = 'completed'"
LIMIT = 200


class Plain(Job, name="plain"):
    shop: int = 0

    async def handle(self) -> None:
        pass


class OfShop(Plain, name="of_shop", tenant="shop {shop}"):
    pass


class Stamp(Job, name="stamp"):
    async def handle(self) -> float:
        return monotonic()


class Shared(Stamp, name="shared", tenant="shop {shop}"):
    """Shop 0 spreads its jobs over many lines, with a limit for each of its users."""

    shop: int
    user: int

    def middleware(self):
        return [RateLimited(LIMIT, 1, "api"), RateLimited(LIMIT, 1, f"user {self.shop} {self.user}")]


class Broken(Job, name="broken", max_attempts=1000, backoff=3600):
    async def handle(self) -> None:
        raise ConnectionError("the endpoint is down")


async def start_delay(app: Queuety, **options: str) -> float:
    sent = monotonic()
    return 1000 * (await (await app.dispatch(Stamp(), **options)).result() - sent)


async def flood(dsn: str, kind: type[Plain], jobs: int, tenants: int) -> tuple[float, list[float]]:
    """A backlog's drain rate, and the milliseconds until other tenants' jobs start, the first just after it."""
    async with fresh_app(dsn) as app, workers(app, MODULE, *QUIET):
        await start_delay(app)
        await app.dispatch_many(kind(n % tenants) for n in range(jobs))
        began, delays = monotonic(), []
        for n in range(10):
            delays.append(await start_delay(app, tenant=f"late {n}"))
            await asyncio.sleep(0.1)
        await until(app, f"SELECT ({COMPLETED}) > {jobs}", 0.05)
        return jobs / (monotonic() - began), delays


async def floods(dsn: str, jobs: int) -> None:
    plain, _ = await flood(dsn, Plain, jobs, 1)
    print(f"{jobs:,} jobs with no tenant: {plain:,.0f}/s")
    for tenants in 1, 10_000:
        rate, delays = await flood(dsn, OfShop, jobs, tenants)
        print(
            f"{jobs:,} jobs of {tenants:,} tenants: {rate:,.0f}/s, {rate / plain:.0%} of that. "
            f"Another tenant's job, sent just after, starts in {delays[0]:.0f} ms; "
            f"nine more in {min(delays[1:]):.0f} to {max(delays[1:]):.0f} ms"
        )


async def shares(dsn: str, tenants: int = 5, seconds: int = 10) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, *QUIET, count=3):
        for shop in range(tenants):
            await app.dispatch_many(Shared(shop, 0 if shop else n % 100) for n in range(2000 * (tenants - shop)))
        await asyncio.sleep(3)
        began = monotonic()
        await asyncio.sleep(seconds + 1)
        counts = await value(
            app,
            """SELECT array_agg(n ORDER BY tenant) FROM (
                   SELECT tenant, count(*) AS n FROM queuety.jobs
                   WHERE result::text::float BETWEEN $1 AND $2 GROUP BY tenant) shares""",
            began,
            began + seconds,
        )
        starts = await value(app, "SELECT array_agg(result::text::float) FROM queuety.jobs WHERE result IS NOT NULL")
    # Starts come in bursts, so the rate is taken over a whole number of them.
    firsts = sorted(start for start in starts if start >= began)[::LIMIT]
    used = (len(firsts) - 1) / (firsts[-1] - firsts[0])
    print(
        f"{tenants} backlogs at one limit, on three workers: {', '.join(map(str, counts))} starts, within "
        f"{max(counts) / min(counts) - 1:.1%} of one another; the limit is {used:.1%} used"
    )


async def blocked_key(dsn: str, jobs: int) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, *QUIET):
        before = sorted([await start_delay(app, in_order="other") for _ in range(31)])[15]
        await app.dispatch_many([Broken()] * jobs, in_order="endpoint")
        await until(app, "SELECT count(*) > 0 FROM queuety.job_counts WHERE status = 'failed'")
        busy = await database_share(app, 10)
        after = sorted([await start_delay(app, in_order="other") for _ in range(31)])[15]
    print(
        f"{jobs:,} jobs behind a failing head: the database uses {busy:.1%} of a core, "
        f"and a job of another key starts in {after:.1f} ms ({before:.1f} without them)"
    )


async def main(dsn: str, jobs: int) -> None:
    await floods(dsn, jobs)
    await shares(dsn)
    await blocked_key(dsn, jobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="jobs in each backlog (default: %(default)s)")
    with server() as server_dsn:
        uvloop.run(main(server_dsn, parser.parse_args().jobs))
