"""`Admin`: the readings and the actions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import ceil
from typing import Any

import msgspec

from ..core.checks import MAX_ID, Duration, name_of, seconds_of, whole_number
from ..core.info import Status
from ..flows import FlowInfo, flow_of, recent_flows
from ..schedules import ScheduleInfo, list_schedules
from ..worker.session import SILENCE
from .base import NotFound
from .limits import LimitsAdmin
from .records import JobDetail, JobPage, JobSummary, QueueInfo, SchedulePage, Throughput, WorkerInfo

BATCH = 1000
MAX_PAGE = 10_000
PREVIEW = 200
RETRYABLE = [Status.BURIED, Status.CANCELLED, Status.SKIPPED]
CANCELLED = "cancelled on request"

_Filter = tuple[Status | None, str | None, str | None, float | None]


class Admin(LimitsAdmin):
    """Reads and changes the jobs of an open app.

    With `polling`, a reading of `queues`, `jobs` or `limits` that was costly is reused for up to 15 s,
    or until this object acts. Use it for whatever refreshes itself.

    Filters are a `status`, a `queue`, a job's `name`, and `older_than`: seconds since a job finished or,
    if it has not, was dispatched. A bad one raises `ValueError`, and an unknown queue `NotFound`.
    Bulk actions commit a thousand jobs at a time. Any method may raise `DatabaseError`.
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

    async def jobs(
        self,
        *,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        before: int | None = None,
        limit: int = 50,
    ) -> JobPage:
        """Up to `limit` jobs, newest first, with ids below `before`."""
        where = _filter(status, queue, name)
        below = MAX_ID if before is None else whole_number("before", before, 0, MAX_ID)
        ((ids,),) = await self._scans.fetch("admin_find", *where, below, _page_size(limit) + 1)
        if not ids:
            await self._check_queue(queue)
        return await self._page(ids, limit)

    async def count(
        self,
        *,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        older_than: Duration | None = None,
    ) -> int:
        """How many jobs pass a filter. It may read every job, so it is for before a bulk action, not for polling."""
        where = _filter(status, queue, name, older_than)
        await self._check_queue(queue)
        return int((await self._search("admin_count", *where))[0][0])

    async def job(self, id: int) -> JobDetail:
        """One job in full. Raises `JobNotFound`."""
        info = await self.app.job(id).info()
        limits = []
        for (gate,) in await self.app.db.fetch("admin_gate_of", id):
            limits = (await self._limits(gate, "", 1, 0)).limits
        return JobDetail(info, limits[0] if limits else None, await flow_of(self.app, id))

    async def flows(self, *, before: int | None = None, limit: int = 50) -> list[FlowInfo]:
        """Up to `limit` chains and batches, newest first, with ids below `before`."""
        return await recent_flows(self.app, limit=_page_size(limit), before=before)

    async def flow(self, id: int) -> FlowInfo:
        """One chain or batch. Raises `FlowNotFound`."""
        return await self.app.flow(id).info()

    async def flow_jobs(self, id: int, *, after: int = 0, limit: int = 50) -> JobPage:
        """Up to `limit` of a chain's or batch's jobs in order, with ids above `after`. Raises `FlowNotFound`."""
        return await self._page(await self.app.flow(id).job_ids(after=after, limit=_page_size(limit) + 1), limit)

    async def schedules(self) -> list[ScheduleInfo]:
        """Every stored or declared schedule: the active ones first, by their next run."""
        return await list_schedules(self.app)

    async def schedule_page(self, *, after: str | None = None, limit: int = 50) -> SchedulePage:
        """The first `limit` schedules by name, of those above `after`. A page is ordered as `schedules` is."""
        found = await list_schedules(self.app, after=after, limit=_page_size(limit) + 1)
        # A schedule has a row for each of its rules, and those stay on one page.
        names = sorted({each.name for each in found})
        if len(names) <= limit:
            return SchedulePage(found, None)
        return SchedulePage([each for each in found if each.name != names[-1]], names[-2])

    async def workers(self) -> list[WorkerInfo]:
        """The workers as of their last heartbeat, oldest first."""
        return [WorkerInfo(*row) for row in await self.app.db.fetch("admin_workers", SILENCE)]

    async def retry(self, ids: Iterable[int], *, fresh: bool = False) -> list[int]:
        """Run buried, cancelled or skipped jobs again, with fresh attempts. Returns the ids that were retried.

        In a chain only a buried job is, since any other could run out of its turn. A job keeps its steps and
        signals, unless `fresh` is true.
        """
        return await self._act_on_ids(ids, "admin_retry_afresh" if fresh else "admin_retry", RETRYABLE)

    async def retry_buried(self, *, queue: str | None = None, name: str | None = None, fresh: bool = False) -> int:
        """Retry every buried job that passes the filter, once each. Returns how many."""
        query = "admin_retry_afresh" if fresh else "admin_retry"
        return await self._act_on_all(_filter(Status.BURIED, queue, name), query, [Status.BURIED])

    async def cancel(self, ids: Iterable[int]) -> list[int]:
        """Cancel jobs, running or not. Returns the ids of those that had not finished."""
        return await self._act_on_ids(ids, "cancel", CANCELLED)

    async def cancel_all(self, status: Status | str, *, queue: str | None = None, name: str | None = None) -> int:
        """Cancel the `pending`, `waiting` or `processing` jobs that pass the filter. Returns how many."""
        where = _filter(status, queue, name)
        if where[0] is None or where[0].is_final:
            raise ValueError(f"only pending, waiting and processing jobs can be cancelled, not {status} ones")
        return await self._act_on_all(where, "admin_cancel_if", status, CANCELLED)

    async def cancel_flow(self, id: int) -> bool:
        """Cancel a chain's or batch's unfinished jobs. Returns false if it had finished. Raises `FlowNotFound`."""
        try:
            return await self.app.flow(id).cancel()
        finally:
            self._scans.forget()

    async def purge(
        self,
        status: Status | str,
        *,
        queue: str | None = None,
        name: str | None = None,
        older_than: Duration | None = None,
    ) -> int:
        """Delete the jobs that pass the filter, for good. Returns how many. Running jobs cannot be purged."""
        where = _filter(status, queue, name, older_than)
        if where[0] in (None, Status.PROCESSING):
            raise ValueError("purge needs a status other than processing: cancel running jobs first")
        return await self._act_on_all(where, "admin_purge", status)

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

    async def _page(self, ids: list[int], limit: int) -> JobPage:
        rows = await self.app.db.fetch("admin_jobs", ids[:limit], PREVIEW)
        jobs = [msgspec.convert(dict(row), JobSummary) for row in rows]
        return JobPage(jobs, ids[limit - 1] if len(ids) > limit else None)

    async def _check_queue(self, queue: str | None) -> None:
        if queue is not None and not (await self.app.db.fetch("admin_has_queue", queue))[0][0]:
            raise NotFound(f"there is no queue {queue!r}: no job or worker names it")

    async def _act_on_ids(self, ids: Iterable[int], query: str, *args: Any) -> list[int]:
        wanted = sorted({whole_number("a job's id", id, 0, MAX_ID) for id in ids})
        done: list[int] = []
        for start in range(0, len(wanted), BATCH):
            done += (await self._act(query, wanted[start : start + BATCH], *args))[0][0]
        return sorted(done)

    async def _act_on_all(self, where: _Filter, query: str, *args: Any) -> int:
        """Goes down the ids, so it ends even if jobs keep arriving, or come back."""
        await self._check_queue(where[1])
        count, below = 0, MAX_ID
        while ids := (await self._search("admin_find", *where, below, BATCH))[0][0]:
            count += len(await self._act_on_ids(ids, query, *args))
            below = ids[-1]
        return count


def _page_size(limit: int) -> int:
    return whole_number("limit", limit, 1, MAX_PAGE)


def _filter(status: str | None, queue: str | None, name: str | None, older_than: Duration | None = None) -> _Filter:
    if status is not None and status not in list(Status):
        raise ValueError(f"there is no status {status!r}: choose from {', '.join(Status)}")
    return (
        None if status is None else Status(status),
        None if queue is None else name_of("queue", queue),
        None if name is None else name_of("name", name),
        None if older_than is None else seconds_of("older_than", older_than, allow_zero=True),
    )
