from typing import ClassVar

import asyncpg
from pgqueuer import AsyncpgPoolDriver, Job, Queries, QueueManager

from . import PythonContender


async def skip_reset(connection: asyncpg.Connection) -> None:
    """By default the pool spends a round trip on resetting each connection that it takes back."""


class Adapter(PythonContender):
    package = "pgqueuer"
    modes: ClassVar = {
        "plain": "`batch_size=1000`, an asyncpg pool of 5 with no reset on release",
        "guarded": "`concurrency_limit=2000`, `batch_size=500`",
    }
    busy = "SELECT max(id) IS NOT NULL FROM pgqueuer"
    queued = "SELECT count(*) FROM pgqueuer"
    succeeded = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"

    async def connect(self) -> None:
        pool = await asyncpg.create_pool(self.dsn, min_size=5, max_size=5, reset=skip_reset)
        self.queries = Queries(AsyncpgPoolDriver(pool))

    async def install(self) -> None:
        await self.queries.install()

    async def dispatch(self, number: int) -> None:
        await self.queries.enqueue("noop", b"%d" % number)

    async def dispatch_many(self, numbers: range) -> None:
        count = len(numbers)
        await self.queries.enqueue(["noop"] * count, [b"%d" % number for number in numbers], [0] * count)

    async def work(self) -> None:
        limit, batch_size = (2000, 500) if self.mode == "guarded" else (0, 1000)
        manager = QueueManager(self.queries)

        @manager.entrypoint("noop", concurrency_limit=limit)
        async def noop(job: Job) -> None:
            self.started(int(job.payload))

        await manager.run(batch_size=batch_size)
