"""The part of `Admin` that reads queues, their throughput and their workers."""

from __future__ import annotations

from collections import defaultdict
from math import ceil
from typing import Any

from ..core.checks import Duration, name_of, seconds_of
from ..core.info import Status
from ..worker.session import SILENCE
from .base import AdminBase
from .fleet import Fleet
from .records import QueueInfo, Throughput, WorkerInfo

# For how many seconds back the counts are kept in steps of each length. compact_job_counts() keeps them so.
STEPS = {900: 5, 3600: 60, 86_400: 900, 7 * 86_400: 7200}


class QueuesAdmin(AdminBase):
    async def queues(self) -> list[QueueInfo]:
        """Every queue that has jobs, is paused or is named by a worker, in order of name."""
        live: dict[str, list[Any]] = defaultdict(list)
        for row in await self._scans.fetch("admin_live_counts"):
            live[row["queue"]].append(row)
        finished: dict[str, dict[str, int]] = defaultdict(dict)
        rest = await self.app.db.fetch("admin_queues")
        for queue, status, count, _ in rest:
            if queue is not None:
                finished[queue][status] = count
        fleet, now = await self._fleet(), rest[0][3]
        return [_queue_info(name, live[name], finished[name], fleet, now) for name in sorted({*live, *finished})]

    async def queue_names(self) -> list[str]:
        """The queues that have finished jobs, are paused or are named by a worker. Unlike `queues`, it reads no job."""
        return sorted({queue for queue, *_ in await self.app.db.fetch("admin_queues") if queue is not None})

    async def throughput(self, seconds: Duration = 300, *, queue: str | None = None) -> list[Throughput]:
        """The last `seconds`, up to seven days, in whole steps, oldest first and with no gaps.

        A step is 5 s for up to 15 minutes, a minute for up to an hour, 15 minutes for up to a day, and then two hours.
        The step in progress comes last, unless steps are 5 s: then it is left out, since it would look like a drop.
        """
        seconds = min(seconds_of("seconds", seconds), max(STEPS))
        step = next(step for reach, step in STEPS.items() if seconds <= reach)
        queue = None if queue is None else name_of("queue", queue)
        rows = await self.app.db.fetch("admin_throughput", ceil(seconds / step), step, int(step == 5), queue)
        return [Throughput(at, finished, failed, step) for at, finished, failed in rows]

    async def workers(self) -> list[WorkerInfo]:
        """The workers as of their last heartbeat, oldest first."""
        return [WorkerInfo(*row) for row in await self.app.db.fetch("admin_workers", SILENCE)]

    async def _fleet(self) -> Fleet:
        return Fleet(await self.workers(), [queue for (queue,) in await self.app.db.fetch("admin_paused")])


def _queue_info(name: str, live: list[Any], finished: dict[str, int], fleet: Fleet, now: float) -> QueueInfo:
    counts = {status.value: finished.get(status, 0) for status in Status}
    for row in live:
        counts[row["status"]] += row["jobs"]
    due = [row for row in live if row["status"] == Status.PENDING and row["due"]]
    return QueueInfo(
        name,
        counts,
        due=sum(row["due"] for row in due),
        oldest_due=max((now - row["since"] for row in due), default=None),
        paused=name in fleet.paused,
        workers=len(fleet.serving(name)),
        undefined=fleet.undefined(name, [row["name"] for row in live if row["status"] != Status.PROCESSING]),
    )
