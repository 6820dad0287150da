"""The part of `Admin` that explains one job: what it waits for, when it will start, and its steps."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from ..core.checks import MAX_ID, name_of, whole_number
from ..core.info import JobInfo, Status
from ..flows import flow_of
from .estimates import Demand
from .fleet import Fleet
from .limit_records import Estimate, Limit
from .limits import LimitsAdmin
from .records import JobDetail, JobPage, StepOutcome
from .search import SearchAdmin, page_size

STEPS_DESCRIBED = 200
RESULT_PREVIEW = 200
RECENT = 60
CHILD_STATUSES = ["unfinished", *(status for status in Status if status.is_final)]


class DetailsAdmin(LimitsAdmin, SearchAdmin):
    async def job(self, id: int) -> JobDetail:
        """One job in full. Raises `JobNotFound`."""
        info = await self.app.job(id).info()
        can_retry = any(job.can_retry for job in await self.summaries([id]))
        detail = JobDetail(info, None, await flow_of(self.app, id), can_retry, outcomes=await self._step_outcomes(info))
        if info.in_order is not None and info.status in (Status.WAITING, Status.BURIED):
            keys = (await self._blocked_keys(info.in_order, 1, 0)).keys
            if keys and (info.status == Status.WAITING or keys[0].job == id):
                detail = replace(detail, blocked=keys[0])
        if info.status not in (Status.PENDING, Status.WAITING):
            return detail
        fleet = await self._fleet()
        if info.status == Status.PENDING:
            limit, starts = None, await self._starts_from_queue(info, fleet)
        else:
            limit, starts = await self._starts_from_line(info) or (None, _starts_when_released(detail))
        return replace(detail, limit=limit, starts=_unless_prevented(starts, info, fleet))

    async def children(
        self, id: int, *, step: str | None = None, status: str | None = None, after: int = 0, limit: int = 50
    ) -> JobPage:
        """Up to `limit` of the jobs that a job's steps dispatched, in order, with ids above `after`.

        `status` is one that a job ends with, or "unfinished". Children that have been pruned are left out.
        """
        if status is not None and status not in CHILD_STATUSES:
            raise ValueError(f"a child's status must be one of {', '.join(CHILD_STATUSES)}, not {status!r}")
        id, after = whole_number("a job's id", id, 0, MAX_ID), whole_number("after", after, 0, MAX_ID)
        step = None if step is None else name_of("step", step)
        rows = await self._search("admin_children", id, step, status, after, page_size(limit) + 1)
        return await self._page([child for (child,) in rows], limit)

    async def signal(self, id: int, name: str, value: str = "null") -> bool:
        """Send a job a signal, whose `value` is JSON text. Returns false if it already has one of this name.

        Raises `ValueError` for bad JSON, `JobFinished` and `JobNotFound`.
        """
        try:
            decoded = msgspec.json.decode(value.encode(errors="surrogatepass"))
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(
                f'a signal\'s value must be JSON, such as true, 7, "text" or {{"by": "ada"}}: {error}'
            ) from None
        return await self._acting(self.app.job(id).signal(name, decoded))

    async def _step_outcomes(self, job: JobInfo) -> dict[str, StepOutcome]:
        names = [step.name for step in job.steps if step.status == "waiting"][:STEPS_DESCRIBED]
        names += [step.name for step in job.steps[-STEPS_DESCRIBED:]]
        rows = await self.app.db.fetch("admin_step_outcomes", job.id, names, RESULT_PREVIEW) if names else []
        return {name: StepOutcome(result, msgspec.json.decode(children)) for name, result, children in rows}

    async def _starts_from_line(self, job: JobInfo) -> tuple[Limit, Estimate] | None:
        """The limit that a job waits at, if any, and when its turn will come there."""
        for gate, waiters, *demand in await self._scans.fetch("admin_place_in_line", job.id):
            for forecast in (await self._forecasts({gate: waiters})).values():
                return forecast.limit, forecast.serves(Demand(*demand))
        return None

    async def _starts_from_queue(self, job: JobInfo, fleet: Fleet) -> Estimate:
        if (due_in := _seconds_until(job.run_at)) > 0:
            return Estimate(due_in, "when it is due")
        ((ahead,),) = await self._scans.fetch("admin_place_in_queue", job.id)
        if (to_end := _must_end_first(fleet, job.queue, ahead)) <= 0:
            return Estimate(0, "a worker has a free slot")
        steps = await self.throughput(RECENT, queue=job.queue)
        busy = [n for n, step in enumerate(steps) if step.finished or step.failed]
        if not busy:
            return Estimate(None, "the workers are busy, and no job of its queue has ended in the last minute")
        rate = sum(step.finished + step.failed for step in steps) / sum(step.seconds for step in steps[busy[0] :])
        return Estimate(to_end / rate, f"at its queue's rate in the last minute, with {ahead:,} ahead of it")


def _unless_prevented(starts: Estimate, job: JobInfo, fleet: Fleet) -> Estimate:
    """Whatever a job waits for, it also needs a worker, and must not have expired by then."""
    if obstacle := fleet.obstacle(job.queue, job.name):
        return Estimate(None, obstacle)
    if job.expires_at and not job.steps and (starts.seconds or 0) > _seconds_until(job.expires_at):
        return replace(starts, basis=f"{starts.basis}; but it expires before that")
    return starts


def _must_end_first(fleet: Fleet, queue: str, ahead: int) -> int:
    """How many runs must end before there is a slot for a job. Those `ahead` of it include the running ones."""
    workers = fleet.serving(queue)
    is_any_free = any(worker.running < worker.concurrency for worker in workers)
    return max(ahead + 1 - sum(worker.concurrency for worker in workers), 0 if is_any_free else 1)


def _starts_when_released(detail: JobDetail) -> Estimate:
    """For a job that waits for something other than a limit."""
    if detail.blocked:
        return Estimate(None, f"job {detail.blocked.job} must be retried or passed first")
    waits = [step for step in detail.info.steps if step.status == "waiting"]
    if not waits:
        return Estimate(None, "it depends on the jobs that come before it")
    if wake_ups := [step.due_at for step in waits if step.kind == "sleep" and step.due_at]:
        return Estimate(max(_seconds_until(min(wake_ups)), 0), "when its sleep ends")
    return Estimate(None, "it depends on " + ("a signal" if waits[0].kind == "signal" else "its children"))


def _seconds_until(moment: datetime) -> float:
    return (moment - datetime.now(UTC)).total_seconds()
