import asyncio
from dataclasses import dataclass
from typing import ClassVar

from awa import AsyncClient, Job

from . import PythonContender


@dataclass
class Noop:
    number: int


class Adapter(PythonContender):
    package = "awa-pg"
    modes: ClassVar = {"plain": "queue storage, 1,000 workers, no deadline, `enqueue_many_copy`"}
    share = 0.2
    queued = "SELECT count(*) FROM awa.ready_entries"
    # Completions are stored in batches, and only their count survives the rotation of its ring.
    succeeded = """
        SELECT (SELECT coalesce(sum(completed_count), 0) FROM awa.receipt_completion_batches)
             + (SELECT count(*) FROM awa.done_entries WHERE state = 'completed')
             + (SELECT coalesce(sum(pruned_completed_count), 0) FROM awa.queue_terminal_rollups)
    """
    busy = f"SELECT ({succeeded}) < {{jobs}}"

    async def connect(self) -> None:
        # Its driver refuses a URL with no host, though a socket in the query then takes precedence.
        self.client = AsyncClient(self.dsn.replace("@/", "@localhost/").replace(":///", "://localhost/"))

    async def install(self) -> None:
        await self.client.migrate()
        await self.client.install_queue_storage()

    async def dispatch(self, number: int) -> None:
        await self.client.insert(Noop(number))

    async def dispatch_many(self, numbers: range) -> None:
        await self.client.enqueue_many_copy([Noop(number) for number in numbers])

    async def work(self) -> None:
        @self.client.task(Noop)
        async def noop(job: Job) -> None:
            self.started(job.args.number)

        await self.client.start([{"name": "default", "max_workers": 1000, "deadline_duration_ms": 0}])
        await asyncio.Future()
