import asyncio
from typing import ClassVar

from oban import Job, Oban, worker
from oban.schema import install
from psycopg_pool import AsyncConnectionPool

from . import PythonContender


@worker()
class Noop:
    async def process(self, job: Job) -> None:
        Adapter.started(job.args["number"])


class Adapter(PythonContender):
    package = "oban"
    modes: ClassVar = {"plain": "concurrency 500, an autocommit pool of 10, no ANALYZE"}
    share = 0.1
    analyze = False
    busy = "SELECT EXISTS (SELECT FROM oban_jobs WHERE state = 'executing')"
    queued = "SELECT count(*) FROM oban_jobs WHERE state = 'available'"
    succeeded = "SELECT count(*) FROM oban_jobs WHERE state = 'completed'"

    async def connect(self) -> None:
        self.pool = AsyncConnectionPool(self.dsn, min_size=10, kwargs={"autocommit": True}, open=False)
        await self.pool.open(wait=True)
        self.app = Oban(pool=self.pool, queues={"default": 500})

    async def install(self) -> None:
        await install(self.pool)

    async def dispatch(self, number: int) -> None:
        await self.app.enqueue(Noop.new({"number": number}))

    async def dispatch_many(self, numbers: range) -> None:
        # Under autocommit alone, each row would be a commit of its own.
        async with self.pool.connection() as connection, connection.transaction():
            await self.app.enqueue_many([Noop.new({"number": n}) for n in numbers], conn=connection)

    async def work(self) -> None:
        async with self.app:
            await asyncio.Future()
