"""What a dispatch in the caller's transaction costs that caller: `python -m benchmarks.transactions`.

A slow disk is stood in for by `commit_delay`, which makes every flush of the log take 5 ms longer.
"""

import asyncio
import json
from statistics import median, quantiles
from time import monotonic

import uvloop

from queuety_async import Job, Queuety

from .fleet import until, value, workers
from .harness import connect, fresh_database, server

CONNECTIONS = 16
SECONDS = 5


class Stamp(Job, name="stamp"):
    async def handle(self) -> float:
        return monotonic()


async def commit_rate(dsn: str, committed_at: dict[int, float] | None) -> float:
    """Commits a second. With `committed_at`, each transaction also dispatches a job, and notes when it committed."""
    commits, began = 0, monotonic()

    async def place_orders() -> None:
        nonlocal commits
        async with connect(dsn) as connection:
            while monotonic() < began + SECONDS:
                async with connection.transaction():
                    await connection.execute("INSERT INTO orders DEFAULT VALUES")
                    ref = None if committed_at is None else await Stamp().dispatch(connection=connection)
                if ref:
                    committed_at[ref.id] = monotonic()
                commits += 1

    await asyncio.gather(*(place_orders() for _ in range(CONNECTIONS)))
    return commits / (monotonic() - began)


async def main(server_dsn: str) -> None:
    async with fresh_database(server_dsn) as dsn:
        async with connect(dsn) as connection:
            name = await connection.fetchval("SELECT current_database()")
            await connection.execute(
                f"""ALTER DATABASE {name} SET commit_delay = 5000; ALTER DATABASE {name} SET commit_siblings = 0;
                    CREATE TABLE orders (id bigserial PRIMARY KEY)"""
            )
        committed_at: dict[int, float] = {}
        async with Queuety(dsn) as app, workers(app, __spec__.name, "--log-level", "warning"):
            alone, dispatching = await commit_rate(dsn, None), await commit_rate(dsn, committed_at)
            await until(app, "SELECT max(id) IS NULL FROM queuety.live")
            starts = json.loads(await value(app, "SELECT json_object_agg(id, result) FROM queuety.jobs"))
    delays = [1000 * (starts[str(id)] - moment) for id, moment in committed_at.items()]
    print(
        f"{CONNECTIONS} connections commit {alone:,.0f} a second, and {dispatching:,.0f} ({dispatching / alone:.0%}) "
        f"with a dispatch in each transaction.\nThe job starts {median(delays):.0f} ms after the commit, "
        f"and 99 in 100 within {quantiles(delays, n=100)[-1]:.0f} ms."
    )


if __name__ == "__main__":
    with server() as chosen:
        uvloop.run(main(chosen))
