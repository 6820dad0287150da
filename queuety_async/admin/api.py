"""`Admin`: the readings and the actions."""

from __future__ import annotations

from collections import defaultdict
from math import ceil

from ..core.checks import Duration, name_of, seconds_of
from ..core.info import Status
from ..flows import flow_of
from ..schedules import ScheduleInfo, list_schedules
from ..worker.session import SILENCE
from .flows import FlowsAdmin
from .limits import LimitsAdmin
from .records import JobDetail, QueueInfo, SchedulePage, Throughput, WorkerInfo
from .search import page_size


class Admin(FlowsAdmin, LimitsAdmin):
    """Reads and changes the jobs of an open app.

    With `polling`, a reading of `queues`, `jobs` or `limits` that was costly is reused for up to 15 s,
    or until this object acts. Use it for whatever refreshes itself.

    Any method may raise `DatabaseError`.
    """

    async def queues(self) -> list[QueueInfo]:
        """Every queue that has jobs, is paused or is named by a worker, in order of name."""
        counts: dict[str, dict[str, int]] = defaultdict(lambda: {status.value: 0 for status in Status})
        live = await self._scans.fetch("admin_live_counts")
        rest = await self.app.db.fetch("admin_queues")
        now = rest[0][3]
        for queue, status, count, *_ in live + rest:
            if queue is not None and status in counts[queue]:
                counts[queue][status] = count
        due = {queue: (n, now - since) for queue, status, _, n, since in live if status == Status.PENDING and n}
        paused = {queue for queue, status, *_ in rest if status == "paused"}
        return [QueueInfo(name, counts[name], *due.get(name, (0, None)), name in paused) for name in sorted(counts)]

    async def throughput(self, seconds: Duration = 300, *, queue: str | None = None) -> list[Throughput]:
        """The last `seconds`, up to 900, in whole steps of five seconds, oldest first and with no gaps."""
        steps = ceil(min(seconds_of("seconds", seconds), 900) / 5)
        rows = await self.app.db.fetch("admin_throughput", steps, None if queue is None else name_of("queue", queue))
        return [Throughput(*row) for row in rows]

    async def queue_names(self) -> list[str]:
        """The queues that have finished jobs, are paused or are named by a worker. Unlike `queues`, it reads no job."""
        return sorted({queue for queue, *_ in await self.app.db.fetch("admin_queues") if queue is not None})

    async def job(self, id: int) -> JobDetail:
        """One job in full. Raises `JobNotFound`."""
        info = await self.app.job(id).info()
        limits = []
        for (gate,) in await self.app.db.fetch("admin_gate_of", id):
            limits = (await self._limits(gate, "", 1, 0)).limits
        can_retry = any(job.can_retry for job in await self.summaries([id]))
        return JobDetail(info, limits[0] if limits else None, await flow_of(self.app, id), can_retry)

    async def schedules(self) -> list[ScheduleInfo]:
        """Every stored or declared schedule: the active ones first, by their next run."""
        return await list_schedules(self.app)

    async def schedule_page(self, *, after: str | None = None, limit: int = 50) -> SchedulePage:
        """The first `limit` schedules by name, of those above `after`. A page is ordered as `schedules` is."""
        found = await list_schedules(self.app, after=after, limit=page_size(limit) + 1)
        # A schedule has a row for each of its rules, and those stay on one page.
        names = sorted({each.name for each in found})
        if len(names) <= limit:
            return SchedulePage(found, None)
        return SchedulePage([each for each in found if each.name != names[-1]], names[-2])

    async def workers(self) -> list[WorkerInfo]:
        """The workers as of their last heartbeat, oldest first."""
        return [WorkerInfo(*row) for row in await self.app.db.fetch("admin_workers", SILENCE)]

    async def pause(self, queue: str, *, force: bool = False) -> bool:
        """Start no more of a queue's jobs. Returns false if it was paused already.

        Raises `NotFound` for a queue that nothing has used yet, unless `force`.
        """
        name_of("queue", queue)
        if not force:
            await self._check_queue(queue)
        return bool(await self._act("admin_pause", queue))

    async def resume(self, queue: str) -> bool:
        """Undo `pause`. Returns false if it was not paused. Raises `NotFound`."""
        await self._check_queue(name_of("queue", queue))
        return bool(await self._act("admin_resume", queue))

    async def unblock(self, key: str) -> bool:
        """Let the jobs of an `in_order` key go on past the buried one that blocks them. Returns false if none does."""
        return bool((await self._act("admin_unblock", name_of("key", key)))[0][0])
