"""Many stored schedules: their idle cost, edits, and how late they tick. Run `python -m benchmarks.schedules`."""

import argparse
import asyncio
import sys
from datetime import UTC, datetime, timedelta
from time import monotonic, process_time
from zoneinfo import ZoneInfo, available_timezones

import asyncpg

from queuety_async import Job, Queuety

from .harness import Child, Parent, child, connect, fresh_database, server

ZONES = sorted(available_timezones())
IDLE_SECONDS = 10
FEW = 10
# An idle worker's share of a core is so small that this much of it is noise.
IDLE_TOLERANCE = 0.002


class Nothing(Job):
    number: int

    async def handle(self) -> None:
        pass


async def put_daily(app: Queuety, count: int, moment: datetime) -> None:
    """Store schedules that all next tick at `moment`, each by a cron expression in its own time zone."""

    async def put_some(numbers: range) -> None:
        for number in numbers:
            local = moment.astimezone(zone := ZoneInfo(ZONES[number % len(ZONES)]))
            cron = f"{local.minute} {local.hour} * * *"
            await app.schedules.put(str(number), Nothing(number), cron=cron, timezone=zone, tenant=str(number))

    await asyncio.gather(*(put_some(range(first, count, 4)) for first in range(4)))


async def idle_cost(worker: Child, db: asyncpg.Connection) -> tuple[float, float]:
    """The worker's share of a core, and how many pages of the schedules' tables are read each second."""

    async def sample() -> tuple[float, int]:
        worker.send("cpu")
        pages = await db.fetchval(
            "SELECT sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read)::bigint "
            "FROM pg_statio_user_tables WHERE relname LIKE 'schedule%'"
        )
        return await worker.receive(), pages

    await db.execute("VACUUM ANALYZE")
    await asyncio.sleep(11)  # A connection that has gone idle reports its statistics within 10 s.
    cpu_before, pages_before = await sample()
    await asyncio.sleep(IDLE_SECONDS)
    cpu, pages = await sample()
    return (cpu - cpu_before) / IDLE_SECONDS, (pages - pages_before) / IDLE_SECONDS


async def slowest_edit(app: Queuety) -> float:
    """Seconds from storing a schedule that is due at once to its first job, at worst."""
    delays = []
    for number in range(10):
        await asyncio.sleep(0.09 * number)  # The edits fall at different points between two polls.
        await app.schedules.put("edited", Nothing(-1), every=0.01, queue="edits")
        start = monotonic()
        while (await app.schedules.get("edited")).last_job is None:
            await asyncio.sleep(0.005)
        delays.append(monotonic() - start)
        await app.schedules.delete("edited")
    return max(delays)


async def lateness(db: asyncpg.Connection, count: int, spread: float) -> list[float]:
    """Make every schedule fall due within `spread` seconds. Returns how late the median and the latest tick were."""
    await db.execute("TRUNCATE queuety.live; UPDATE queuety.schedules SET last_tick = NULL")
    start = await db.fetchval("SELECT clock_timestamp()") + timedelta(seconds=2 + count / 10_000)
    due = "$1::timestamptz + {}::int * $2::float8 * interval '1 second'"
    move = "UPDATE queuety.schedule_rules SET next_run = {0}, check_at = {0}"
    await db.execute(move.format(due.format("name")), start, spread / count)
    async with asyncio.timeout(600):
        while await db.fetchval(
            "SELECT min(check_at) <= $1 FROM queuety.schedule_rules WHERE stored", start + timedelta(seconds=spread)
        ):
            await asyncio.sleep(0.2)
    jobs, tenants, late = await db.fetchrow(
        "SELECT count(*), count(DISTINCT tenant), percentile_disc(ARRAY[0.5, 1]) WITHIN GROUP "
        f"(ORDER BY date_part('epoch', created_at - ({due.format('tenant')}))) FROM queuety.live",
        start,
        spread / count,
    )
    if (jobs, tenants) != (count, count):
        raise RuntimeError(f"{count:,} ticks made {jobs:,} jobs, of {tenants:,} schedules")
    return list(late)


async def measure(dsn: str, count: int) -> bool:
    far_off = datetime.now(UTC) + timedelta(hours=12)
    async with Queuety(dsn) as app, connect(dsn) as db, child(_worker, dsn) as worker:
        await worker.receive()
        costs = []
        for stored in FEW, count:
            start = monotonic()
            await put_daily(app, stored, far_off)
            rate = stored / (monotonic() - start)
            costs.append(cost := await idle_cost(worker, db))
            print(f"Idle with {stored:,} schedules: {cost[0]:.2%} of a core, and {cost[1]:.0f} pages read a second.")
        print(f"Schedules were stored at {rate:,.0f} a second.")
        edit = await slowest_edit(app)
        print(f"The slowest of ten edits took effect in {edit:.2f} s (target: 1 s).")
        spread = count / 2000
        median, worst = await lateness(db, count, spread)
        print(f"Due over {spread:g} s: the median tick was {median:.3f} s late, the worst {worst:.3f} s (target: 1 s).")
        _, last = await lateness(db, count, 0)
        print(f"All due at once: the last was dispatched after {last:.2f} s, at {count / last:,.0f} a second.")
    return costs[1][0] <= costs[0][0] + IDLE_TOLERANCE and edit <= 1 and worst <= 1


async def _worker(parent: Parent, dsn: str) -> None:
    """It serves none of the queues that the schedules fill, so that only ticking is measured."""
    async with Queuety(dsn).worker(["idle"]):
        parent.send("ready")
        while await parent.receive():
            parent.send(process_time())


async def _measure_in_new_database(server_dsn: str, count: int) -> bool:
    async with fresh_database(server_dsn) as dsn:
        return await measure(dsn, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsn", help="a server on which to make and drop databases (default: an embedded one)")
    parser.add_argument("--schedules", type=int, default=100_000, help="default: 100000")
    options = parser.parse_args()
    with server(options.dsn) as dsn:
        sys.exit(0 if asyncio.run(_measure_in_new_database(dsn, options.schedules)) else 1)


if __name__ == "__main__":
    main()
