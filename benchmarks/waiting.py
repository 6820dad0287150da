"""What waiting behind limits and locks costs: `python -m benchmarks.waiting`."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import pairwise
from statistics import median
from time import monotonic

import uvloop

from queuety_async import Job, Next, Queuety, current_job
from queuety_async.middleware import RateLimited, WithoutOverlapping

from .fleet import database_share, fresh_app, megabytes, until, value, workers
from .harness import server

MODULE = "benchmarks.waiting"


class Stamp(Job, name="stamp"):
    async def handle(self) -> float:
        return monotonic()


class Limited(Stamp, name="limited"):
    max: int
    window: float
    key: int = 0

    def middleware(self):
        return [RateLimited(self.max, self.window, f"tenant:{self.key}")]


class TimedLimit(Limited, name="timed"):
    def middleware(self):
        async def stopwatch(job: Job, next: Next) -> None:
            self.began = monotonic()
            await next(job)

        return [stopwatch, *super().middleware()]

    async def handle(self) -> float:
        return monotonic() - self.began


class Turn(Job, name="turn"):
    def middleware(self):
        return [WithoutOverlapping("one", wait=True)]

    async def handle(self) -> float:
        if current_job().id == 1:
            await asyncio.sleep(2)  # The line forms behind this one.
        return monotonic()


async def results(app: Queuety) -> list[float]:
    return json.loads(await value(app, "SELECT json_agg(result ORDER BY id) FROM queuety.jobs"))


async def start_latency(app: Queuety) -> float:
    delays = []
    for _ in range(60):
        await asyncio.sleep(0.01)
        sent = monotonic()
        delays.append(await (await app.dispatch(Stamp())).result() - sent)
    return 1000 * median(delays)


async def backlog(stack: AsyncExitStack, dsn: str, jobs: int, keys: int) -> asyncio.Task[None]:
    app = await stack.enter_async_context(fresh_app(dsn))
    (worker,) = await stack.enter_async_context(workers(app, MODULE))
    empty_latency, empty_memory = await start_latency(app), megabytes(worker)
    refs = await app.dispatch_many(Limited(5, 60, n % keys) for n in range(jobs))
    began = monotonic()
    await until(app, f"SELECT status = 'waiting' FROM queuety.live WHERE id = {refs[-1].id}", 0.02)
    parked_in = monotonic() - began
    urgent = await app.dispatch(Limited(5, 60), priority=1)
    busy = await database_share(app, 10)
    claims = await value(app, "SELECT avg(claims) FROM queuety.jobs WHERE name = 'limited'")
    print(
        f"{jobs:,} jobs on {keys:,} keys: parked in {parked_in:.1f} s ({jobs / parked_in:,.0f}/s), "
        f"{claims:.3f} claims each, "
        f"database {busy:.1%} of a core; an unrelated job starts in {await start_latency(app):.1f} ms "
        f"({empty_latency:.1f} when empty); worker {megabytes(worker):.0f} MB ({empty_memory:.0f} when empty)"
    )

    async def check_urgent() -> None:
        await urgent.result()
        overtaken = await value(
            app,
            """SELECT count(*) FROM queuety.jobs j, queuety.jobs u WHERE u.id = $1 AND j.payload ->> 'key' = '0'
               AND j.status = 'completed' AND j.started_at > u.created_at
               AND j.result::text::float < u.result::text::float""",
            urgent.id,
        )
        print(f"{jobs:,} jobs on {keys:,} keys: {overtaken} jobs started ahead of an urgent one")

    return asyncio.create_task(check_urgent())


async def delivery(dsn: str) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, count=3):
        await app.dispatch_many([Limited(1000, 1)] * 21_000)
        await until(app, "SELECT max(id) IS NULL FROM queuety.live", 0.5)
        starts = sorted(await results(app))
    shortest = min(b - a for a, b in zip(starts, starts[1000:], strict=False))
    rate = 20_000 / (starts[-1] - starts[999])
    print(f"RateLimited(1000, 1) on three workers: {rate:.0f} a second; any 1,001 starts span {shortest:.4f} s or more")


async def limit_size(dsn: str) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE):
        small, large = TimedLimit(10, 1), TimedLimit(1_000_000, 86_400)
        await (await large.dispatch()).result()
        await asyncio.sleep(1)  # The charges below fall within this second.
        # The worst case: 900,000 of the day's slots were used one at a time, so that each has a row.
        await value(
            app,
            """WITH gate AS (UPDATE queuety.gates SET used = used + 900000 RETURNING id, frees_at)
               INSERT INTO queuety.charges (gate, expires_at, amount)
               SELECT id, frees_at + n / 1e6, 1 FROM gate, generate_series(1, 900000) n""",
        )
        times = []
        for job in [small, large] * 50:
            await asyncio.sleep(0.06)
            times.append(1000 * await (await job.dispatch()).result())
    print(
        f"Passing a limit: {median(times[::2]):.2f} ms at 10 a second, {median(times[1::2]):.2f} ms at 1,000,000 a day"
    )


async def hand_over(dsn: str) -> None:
    async with fresh_app(dsn) as app, workers(app, MODULE, count=3):
        await Turn().dispatch()
        await until(app, "SELECT count(*) = 1 FROM queuety.gates")
        await app.dispatch_many([Turn()] * 999)
        await until(app, "SELECT max(id) IS NULL FROM queuety.live", 0.5)
        starts = await results(app)
    gap = 1000 * median(b - a for a, b in pairwise(starts))
    print(f"1,000 jobs on one lock, three workers: in order {starts == sorted(starts)}, median hand-over {gap:.1f} ms")


async def main(dsn: str) -> None:
    for measure in delivery, limit_size, hand_over:
        await measure(dsn)
    # An urgent job's slot is up to a minute away, so each backlog stays while the next is measured.
    async with AsyncExitStack() as stack:
        sizes = [(100_000, 1), (1_000_000, 1), (100_000, 10_000)]
        await asyncio.gather(*[await backlog(stack, dsn, jobs, keys) for jobs, keys in sizes])


if __name__ == "__main__":
    with server() as server_dsn:
        uvloop.run(main(server_dsn))
