"""What `Admin` returns. Ages and waits are seconds, by the database's clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from ..core.info import JobInfo, Status
from ..flows import FlowInfo
from ..schedules import ScheduleInfo
from .filters import JobFilter
from .limit_records import BlockedKey, Estimate, Limit


@dataclass(frozen=True)
class QueueInfo:
    """`counts` has every status. `due` pending jobs could start now, and the first since `oldest_due` seconds."""

    name: str
    counts: dict[str, int]
    due: int
    oldest_due: float | None
    paused: bool
    workers: int = 0
    """How many live workers serve it."""
    undefined: list[str] = field(default_factory=list)
    """The classes of its unfinished jobs that none of those workers defines."""

    @property
    def state(self) -> Literal["paused", "no worker", "unknown jobs", "active"]:
        if self.paused or not self.workers:
            return "paused" if self.paused else "no worker"
        return "unknown jobs" if self.undefined else "active"


@dataclass(frozen=True)
class Throughput:
    """The `seconds` from `at`: jobs that were completed or skipped, and attempts that failed or were buried."""

    at: datetime
    finished: int
    failed: int
    seconds: int = 5


@dataclass(frozen=True)
class JobSummary:
    """A line of a list. `preview` is the start of the payload's JSON; it and `last_error` are cut at 200 characters."""

    id: int
    name: str
    queue: str
    status: Status
    priority: int
    attempts: int
    max_attempts: int
    preview: str
    reason: str | None
    last_error: str | None
    worker: int | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    tenant: str | None
    in_order: str | None
    can_retry: bool
    """False unless it is buried, or is cancelled or skipped outside a chain, and no twin holds its unique key."""


@dataclass(frozen=True)
class Reach:
    """A search that ran out of time has looked at the ids from `id` up: the jobs dispatched since about `at`."""

    id: int
    at: datetime


@dataclass(frozen=True)
class JobPage:
    """`next` is the `before`, or for a flow the `after`, of the following page. It is None on the last."""

    jobs: list[JobSummary]
    next: int | None
    reach: Reach | None = None
    """It is set if time ran out before the page was full. The search goes on from `next`."""
    by_id: JobSummary | None = None
    """The job whose id is the filter's `text`, if that job is not in the list. It need not match the filter."""


@dataclass(frozen=True)
class Tally:
    """The matches of a filter. `counts` has every status. With a `reach`, there may be more."""

    counts: dict[str, int]
    reach: Reach | None

    @property
    def total(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class Selection:
    """What a bulk action would take as of `at`. Unless it `is_whole`, these are only the newest matches."""

    filter: JobFilter
    count: int
    at: datetime
    is_whole: bool = True

    def __str__(self) -> str:
        return ("" if self.is_whole else "the newest ") + self.filter.describe(self.count)


@dataclass(frozen=True)
class ErrorGroup:
    """The jobs of one class whose last errors have one type and were raised at one `place`, whatever their messages.

    `count` is of jobs, of which some are `buried` and some `retrying`. The newest is `job`, which has this `message`.
    """

    name: str
    type: str
    place: str
    count: int
    buried: int
    retrying: int
    first_seen: datetime
    last_seen: datetime
    job: int
    message: str


@dataclass(frozen=True)
class ErrorPage:
    """With a `reach`, only the newest failures are in the groups."""

    groups: list[ErrorGroup]
    reach: Reach | None


@dataclass(frozen=True)
class FlowSummary(FlowInfo):
    """A chain or a batch. Its status says nothing of its callbacks, so those that are buried are named here."""

    buried_callbacks: list[str]
    pruned: int
    """How many of its jobs have been deleted since they finished. They are still in its counts."""
    can_retry: bool
    """Whether it has a buried job or callback that `Admin.retry_flow` would take."""


@dataclass(frozen=True)
class SchedulePage:
    """`next` is the `after` of the following page. It is None on the last."""

    schedules: list[ScheduleInfo]
    next: str | None


@dataclass(frozen=True)
class StepOutcome:
    """The first 200 characters of a step's result or signal, as JSON, and its children by status or "unfinished"."""

    result: str | None
    children: dict[str, int]


@dataclass(frozen=True)
class JobDetail:
    """`limit` is the one that the job waits at, and `flow` its chain or batch."""

    info: JobInfo
    limit: Limit | None
    flow: FlowInfo | None
    can_retry: bool
    starts: Estimate | None = None
    """When it will start or go on, if it is pending or waiting."""
    blocked: BlockedKey | None = None
    """Its `in_order` key, if the job blocks that or waits behind a job that does."""
    outcomes: dict[str, StepOutcome] = field(default_factory=dict)
    """What has come of its latest 200 steps and of those that wait, by name."""

    @property
    def awaited_signals(self) -> list[str]:
        """The names of the signals that it waits for, and that nobody has sent."""
        waits = [step.name for step in self.info.steps if (step.kind, step.status) == ("signal", "waiting")]
        unsent = [name for name in waits if name in self.outcomes and self.outcomes[name].result is None]
        return [] if self.info.status.is_final else unsent


@dataclass(frozen=True)
class WorkerInfo:
    """`queues` is None for every queue, and `names` are its job classes. One that is not `alive` awaits rescue."""

    id: int
    host: str
    pid: int
    queues: list[str] | None
    names: list[str]
    concurrency: int
    running: int
    started_at: datetime
    seen_at: datetime
    silent_for: float
    alive: bool
