"""What `Admin` returns. Ages and waits are seconds, by the database's clock."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..core.gates import rule_in_words
from ..core.info import JobInfo, Status
from ..flows import FlowInfo, FlowStatus
from ..schedules import ScheduleInfo
from .filters import JobFilter


@dataclass(frozen=True)
class QueueInfo:
    """`counts` has every status. `due` pending jobs could start now, and the first since `oldest_due` seconds."""

    name: str
    counts: dict[str, int]
    due: int
    oldest_due: float | None
    paused: bool


@dataclass(frozen=True)
class Throughput:
    """The five seconds from `at`: jobs that were completed or skipped, and attempts that failed or were buried."""

    at: datetime
    finished: int
    failed: int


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
    """The matches of a filter as of `at`. `counts` has every status. With a `reach`, there may be more."""

    counts: dict[str, int]
    at: datetime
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

    @property
    def can_retry(self) -> bool:
        """Whether `Admin.retry_flow` has anything to retry, unless that has been purged."""
        return bool(self.buried_callbacks or (self.buried and self.status != FlowStatus.CANCELLED))


@dataclass(frozen=True)
class SchedulePage:
    """`next` is the `after` of the following page. It is None on the last."""

    schedules: list[ScheduleInfo]
    next: str | None


@dataclass(frozen=True)
class Holder:
    """Slots at a limit. `worker` is None for a caller of `acquire`, and `job` until its worker's next heartbeat."""

    worker: int | None
    slots: int
    job: int | None

    def __str__(self) -> str:
        if self.worker is None:
            return "a caller of acquire"
        return f"{'a job' if self.job is None else f'job {self.job}'} on worker {self.worker}"


@dataclass(frozen=True)
class Limit:
    """A rate limit (it has a `window`), a throttle (it has a `decay`) or another guard, named by `kind`.

    `used`, out of `capacity`, counts starts in the window, exceptions, or slots held. `opens_in` is None
    if it has room, or if nothing but a holder's finishing will make room.
    """

    kind: str
    key: str
    capacity: int | None
    window: float | None
    decay: float | None
    used: int
    holders: list[Holder]
    waiters: int
    opens_in: float | None
    is_full: bool
    state: Literal["admitting", "full", "paused", "tripped", "probing", "probation"] = "admitting"
    """It is `paused` at an API's request, and `tripped` as a throttle or an open breaker that admits nobody. Then a
    breaker is `probing`, one call at a time. Either is on `probation` while it holds the backlog to a few at a time."""
    declared: int | None = None
    """The code's `max`, once that has been used. `capacity` is the `override` if there is one, and otherwise this."""
    override: int | None = None
    rate: float | None = None
    """What an adaptive limit has learned to allow in each window."""
    failure_rate: float | None = None
    """The share of failures at which a breaker opens."""

    @property
    def is_throttle(self) -> bool:
        return self.decay is not None

    @property
    def rule(self) -> str:
        """Its setting in words, such as "5 per 60 s"."""
        if self.failure_rate is not None:
            return f"under {100 * self.failure_rate:g}% failures in {self.window:g} s"
        words = rule_in_words(self.capacity, self.window, self.decay)
        if self.override is not None:
            code = "not used yet" if self.declared is None else f"the code says {self.declared:,}"
            words += f" (overridden; {code})"
        if self.rate is not None and self.rate < (self.capacity or 0):
            words += f", adapted to {round(self.rate, 1):,.10g}"
        return words


@dataclass(frozen=True)
class LimitPage:
    """Those with the most waiters first, then the full ones. `total` counts every page."""

    limits: list[Limit]
    total: int


@dataclass(frozen=True)
class JobDetail:
    """`limit` is the one that the job waits at, and `flow` its chain or batch."""

    info: JobInfo
    limit: Limit | None
    flow: FlowInfo | None
    can_retry: bool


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
