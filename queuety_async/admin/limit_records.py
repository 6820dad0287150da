"""What `Admin` returns about limits, and about whatever else holds jobs back. Times are seconds."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..core.gates import rule_in_words

WITHOUT_MAX = frozenset(("CircuitBreaker", "HonoursRetryAfter", "UniqueJob", "WithoutOverlapping"))


@dataclass(frozen=True)
class Estimate:
    """In about how many `seconds` something will happen if no more jobs arrive, and on what `basis`.

    If that cannot be known, `seconds` is None and `basis` says why.
    """

    seconds: float | None
    basis: str


@dataclass(frozen=True)
class Holder:
    """Slots at a limit, with the `job` that holds them, its `name` and how long it has run.

    Without a `job` they are a `worker`'s, for jobs that its last heartbeat did not name, or else those of a process
    that calls `acquire`. A job without a `worker` keeps a lock while it is suspended.
    """

    worker: int | None
    slots: int
    job: int | None
    name: str | None = None
    running_for: float | None = None

    def __str__(self) -> str:
        slots = f"{self.slots:,} slot{'' if self.slots == 1 else 's'}"
        if self.job is not None:
            return f"job {self.job} " + ("(suspended)" if self.worker is None else f"on worker {self.worker}")
        return f"{slots} of acquire()" if self.worker is None else f"{slots} on worker {self.worker}"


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
    at_a_time: int | None = None
    """How many it lets in at once while it is `probing` or on `probation`."""
    clears: Estimate | None = None
    """When the last of its waiters will start, if it has any."""

    @property
    def is_throttle(self) -> bool:
        return self.decay is not None

    @property
    def is_lock(self) -> bool:
        """Whether its room comes free as holders finish, as with a lock or a limit on concurrency."""
        return self.capacity is not None and self.window is None and self.decay is None

    @property
    def has_max(self) -> bool:
        """Whether it has a `max` that can be overridden."""
        return self.capacity is not None and self.kind not in WITHOUT_MAX

    @property
    def is_closed(self) -> bool:
        """Whether failures or an API's request have shut it, wholly or in part."""
        return self.state not in ("admitting", "full")

    @property
    def has_adapted(self) -> bool:
        return self.rate is not None and self.rate < (self.capacity or 0)

    @property
    def can_reopen(self) -> bool:
        """Whether `Admin.reopen` would change it."""
        return self.is_closed or self.has_adapted or (self.is_throttle and self.used > 0)

    @property
    def rule(self) -> str:
        """Its setting in words, such as "5 per 60 s"."""
        if self.failure_rate is not None:
            return f"under {100 * self.failure_rate:g}% failures in {self.window:g} s"
        if self.capacity is None:
            return "no limit, unless it is paused"
        words = rule_in_words(self.capacity, self.window, self.decay)
        if self.override is not None:
            code = "not used yet" if self.declared is None else f"the code says {self.declared:,}"
            words += f" (overridden; {code})"
        if self.rate is not None and self.has_adapted:
            words += f", adapted to {round(self.rate, 1):,.10g}"
        return words


@dataclass(frozen=True)
class LimitPage:
    """Those with the most waiters first, then those that are full, closed or overridden. `total` counts every page."""

    limits: list[Limit]
    total: int


@dataclass(frozen=True)
class TenantWaiters:
    """One tenant's `waiters` at a limit, of which some may be `callers` of `acquire`.

    `tenant` is None for the jobs that have none, which count as one, and for the callers outside any job, as another.
    """

    tenant: str | None
    waiters: int
    callers: int
    first_job: int | None

    @property
    def label(self) -> str:
        return self.tenant or ("(callers of acquire)" if self.first_job is None else "(no tenant)")


@dataclass(frozen=True)
class LimitDetail:
    """A limit with the `tenants` that have the most waiters there, out of `tenant_count`."""

    limit: Limit
    tenants: list[TenantWaiters]
    tenant_count: int


@dataclass(frozen=True)
class BlockedKey:
    """An `in_order` key whose `waiters` are behind a buried `job`, which has this `name` and ended with `error`."""

    key: str
    job: int
    name: str
    error: str | None
    since: datetime
    waiters: int


@dataclass(frozen=True)
class BlockedPage:
    """In the order in which their buried jobs were dispatched. `total` counts every page."""

    keys: list[BlockedKey]
    total: int
