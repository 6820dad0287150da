"""The smallest set-up: `python jobs.py` dispatches a job, and `queuety-async worker` runs it.

Both find the database in QUEUETY_DSN. docker-compose.yml's workers serve this module.
"""

import asyncio

from queuety_async import Job, Queuety
from queuety_async.middleware import RateLimited


class Greet(Job):
    name: str

    def middleware(self):
        return [RateLimited(max=10, window=1)]

    async def handle(self) -> None:
        print(f"Hello, {self.name}!")


async def main() -> None:
    async with Queuety():
        ref = await Greet("world").dispatch()
        print(f"Dispatched job {ref.id}")


if __name__ == "__main__":
    asyncio.run(main())
