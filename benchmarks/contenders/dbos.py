import asyncio
from typing import ClassVar

from dbos import DBOS

from . import STEPS, PythonContender


@DBOS.step()
def nothing() -> None:
    pass


@DBOS.workflow()
def workflow(number: int) -> None:
    for _ in range(STEPS):
        nothing()
    Adapter.started(number)


class Adapter(PythonContender):
    package = "dbos"
    modes: ClassVar = {"steps": "sync workflows, `max_executor_threads=4`, `polling_interval_sec=0.05`"}
    share = 0.025
    busy = "SELECT EXISTS (SELECT FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING'))"
    queued = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'ENQUEUED'"
    succeeded = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"

    async def connect(self) -> None:
        DBOS(
            config={
                "name": "bench",
                "system_database_url": self.dsn,
                "application_version": "1",
                "max_executor_threads": 4,
                "log_level": "WARNING",
            }
        )

    async def install(self) -> None:
        DBOS.listen_queues([])
        await asyncio.to_thread(DBOS.launch)
        self.queue = await DBOS.register_queue_async("bench", polling_interval_sec=0.05)

    async def dispatch(self, number: int) -> None:
        await asyncio.to_thread(self.queue.enqueue, workflow, number)

    async def dispatch_many(self, numbers: range) -> None:
        for number in numbers:
            await self.dispatch(number)

    async def work(self) -> None:
        await asyncio.to_thread(DBOS.launch)
        await asyncio.Future()
