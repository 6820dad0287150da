import asyncio
import logging
from typing import ClassVar

from chancy import Chancy, Queue, Worker, job

from . import PythonContender


@job()
async def noop(*, number: int) -> None:
    Adapter.started(number)


class Adapter(PythonContender):
    package = "chancy"
    modes: ClassVar = {
        "plain": "async executor, eager polling, concurrency 5,000, `send_outgoing_interval=0.05`, no plugins"
    }
    share = 0.2
    busy = "SELECT EXISTS (SELECT FROM chancy_jobs WHERE queue = 'default' AND state = 'running')"
    queued = "SELECT count(*) FROM chancy_jobs WHERE state = 'pending'"
    succeeded = "SELECT count(*) FROM chancy_jobs WHERE state = 'succeeded'"

    async def connect(self) -> None:
        # Its own logger would print lines for every job.
        log = logging.getLogger(__name__)
        self.app = Chancy(self.dsn, min_connection_pool_size=10, no_default_plugins=True, log=log)
        await self.app.pool.open(wait=True)

    async def install(self) -> None:
        await self.app.migrate()
        executor = Chancy.Executor.Async
        await self.app.declare(Queue("default", concurrency=5000, executor=executor, eager_polling=True))

    async def dispatch(self, number: int) -> None:
        await self.app.push(noop.job.with_kwargs(number=number))

    async def dispatch_many(self, numbers: range) -> None:
        async for _ in self.app.push_many([noop.job.with_kwargs(number=number) for number in numbers]):
            pass

    async def work(self) -> None:
        worker = Worker(self.app, register_signal_handlers=False)
        worker.send_outgoing_interval = 0.05
        async with worker:
            await asyncio.Future()
