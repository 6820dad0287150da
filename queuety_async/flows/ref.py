"""What can be read of a dispatched chain or batch, and done to it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, cast

import msgspec

from ..client.ref import JobRef, Source
from ..client.results import Subject
from ..core.checks import MAX_ID, Duration, seconds_of, whole_number
from ..core.context import current_job, refuse_on_loop
from ..core.errors import QueuetyError

_FLOWS = Subject("flows", "flow_endings")


class FlowNotFound(QueuetyError, LookupError):
    """There is no such chain or batch: it was never committed, or has been pruned."""


class FlowStatus(StrEnum):
    """Where a chain or a batch is in its life. `blocked` is a chain that waits behind a buried job."""

    RUNNING = "running"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class FlowInfo:
    """A chain or a batch at one moment. The counts are of its jobs, without the callbacks."""

    id: int
    kind: str
    """`"chain"` or `"batch"`."""
    name: str
    status: FlowStatus
    total: int
    completed: int
    skipped: int
    buried: int
    cancelled: int
    allow_failures: bool
    callbacks: dict[str, int]
    """The job ids of those of `"then"`, `"catch"` and `"finally"` that have been dispatched."""
    created_at: datetime
    finished_at: datetime | None

    @property
    def unfinished(self) -> int:
        """How many jobs are pending, waiting or processing."""
        return self.total - self.completed - self.skipped - self.buried - self.cancelled

    @property
    def progress(self) -> float:
        """The share of the jobs that have ended, from 0 to 1."""
        return 1 - self.unfinished / self.total if self.total else 1.0


class FlowRef:
    """A handle on a dispatched chain or batch. Its methods raise `FlowNotFound` if that is not there."""

    def __init__(self, app: Source, id: int, job_ids: Sequence[int] | None = None) -> None:
        self._app = app
        self.id = whole_number("the id of a chain or batch", id, 0, MAX_ID)
        self._job_ids = job_ids

    def __repr__(self) -> str:
        return f"FlowRef({self.id})"

    @cached_property
    def jobs(self) -> list[JobRef[Any]]:
        """Its jobs, in the order given. Only the ref that `dispatch` returned has them; others have `job_ids()`."""
        if self._job_ids is None:
            raise AttributeError("only the ref that dispatch() returned has .jobs: use `await ref.job_ids()`")
        return [JobRef(self._app, id) for id in self._job_ids]

    async def job_ids(self, *, after: int = 0, limit: int = 1_000_000) -> list[int]:
        """The ids of its jobs in order, from the first that is greater than `after`. Some may have been pruned."""
        after, limit = whole_number("after", after, 0, MAX_ID - 1), whole_number("limit", limit)
        rows = await self._app.db.fetch("flow_jobs", self.id, after, limit)
        if not rows:
            await self.info()
        return [id for (id,) in rows]

    async def info(self) -> FlowInfo:
        """Its status and counts as they are now."""
        found = await _read(self._app, self.id, self.id, 1)
        if not found:
            raise self._not_found()
        return found[0]

    async def wait(self, timeout: Duration | None = None) -> FlowInfo:
        """Wait, through any outage, until it is no longer `running`. Its callbacks may still be to run.

        Raises `TimeoutError` after `timeout` seconds, which leaves the jobs alone.
        """
        seconds = None if timeout is None else seconds_of("timeout", timeout)
        try:
            async with asyncio.timeout(seconds):
                row = await self._app.results.wait(self.id, _FLOWS)
        except TimeoutError:
            raise TimeoutError(f"chain or batch {self.id} did not finish within {seconds:g} s") from None
        if row["status"] is None:
            raise self._not_found()
        return _info_of(row)

    def wait_sync(self, timeout: Duration | None = None) -> FlowInfo:
        """`wait`, for a thread with no event loop."""
        refuse_on_loop("wait_sync()", "await ref.wait()")
        return self._app.call_sync(self.wait, timeout)

    async def cancel(self) -> bool:
        """Cancel all of its unfinished jobs, running ones too. Returns false if it had already finished."""
        ((reached, more),) = await self._app.db.fetch("cancel_flow", self.id)
        if reached is None:
            raise self._not_found()
        while more:
            await asyncio.sleep(0.02)
            ((_, more),) = await self._app.db.fetch("cancel_flow", self.id)
        return bool(reached)

    def _not_found(self) -> FlowNotFound:
        return FlowNotFound(f"there is no chain or batch {self.id}: it was never committed, or has been pruned")


async def current_batch() -> FlowInfo:
    """The batch that the running job is a member or a callback of. Raises `LookupError` if there is none."""
    job = current_job()
    info = await flow_of(cast(Source, job.app), job.id)
    if info is None or info.kind != "batch":
        raise FlowNotFound(f"job {job.id} is not part of a batch: current_batch() is for its jobs and callbacks")
    return info


async def flow_of(app: Source, job_id: int) -> FlowInfo | None:
    """The chain or batch that a job is a member or a callback of, if any."""
    ((id,),) = await app.db.fetch("flow_of", whole_number("a job's id", job_id, 0, MAX_ID))
    return None if id is None else next(iter(await _read(app, id, id, 1)), None)


async def recent_flows(app: Source, *, limit: int = 50, before: int | None = None) -> list[FlowInfo]:
    """Chains and batches, newest first. For the next page, pass the last one's id as `before`."""
    highest = MAX_ID if before is None else whole_number("before", before, 0, MAX_ID) - 1
    return await _read(app, 0, highest, whole_number("limit", limit))


async def _read(app: Source, lowest: int, highest: int, limit: int) -> list[FlowInfo]:
    return [_info_of(row) for row in await app.db.fetch("flows", lowest, highest, limit)]


def _info_of(row: Any) -> FlowInfo:
    return msgspec.convert({**row, "callbacks": msgspec.json.decode(row["callbacks"])}, FlowInfo)
