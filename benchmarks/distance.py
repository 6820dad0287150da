"""A tight rate limit, far from the database: `python -m benchmarks.distance`.

The limit allows ten starts a second. No two may be closer than its window, however early their room was granted.
"""

import asyncio
import logging
from itertools import pairwise
from time import monotonic

import uvloop

from queuety_async import Job, Queuety
from queuety_async.middleware import RateLimited

from .fleet import fresh_app
from .harness import server
from .proxy import distant

WINDOW = 0.1
SECONDS = 10
starts: list[float] = []


class Call(Job, name="call"):
    def middleware(self) -> list[RateLimited]:
        return [RateLimited(1, WINDOW)]

    async def handle(self) -> None:
        starts.append(monotonic())


async def measure(dsn: str, round_trip: float) -> None:
    async with fresh_app(dsn) as app, distant(app.dsn, round_trip) as far_dsn:
        await app.dispatch_many(Call() for _ in range(1000))
        async with Queuety(far_dsn).worker():
            await asyncio.sleep(2)  # The backlog parks, and the worker learns how far away it is.
            starts.clear()
            await asyncio.sleep(SECONDS)
    rate = (len(starts) - 1) / (starts[-1] - starts[0])
    shortest = min(later - earlier for earlier, later in pairwise(starts))
    print(f"| {round_trip * 1000:.0f} ms | {rate:.1f} | {shortest * 1000:.1f} ms |", flush=True)


async def main(dsn: str) -> None:
    logging.disable()
    print("| Round trip | Starts a second | Shortest gap |")
    print("|--:|--:|--:|")
    for round_trip in 0.002, 0.02, 0.05:
        await measure(dsn, round_trip)


if __name__ == "__main__":
    with server() as server_dsn:
        uvloop.run(main(server_dsn))
