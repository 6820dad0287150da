"""Works out when a waiting job will start, and when a backlog will clear. It reads nothing itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import msgspec

from .fleet import Fleet
from .limit_records import Estimate, Holder, Limit

# A holder counts as stuck once it has run this many times as long as is usual, and for this many seconds.
STUCK_FACTOR, STUCK_AFTER = 10, 5


class Waiters(msgspec.Struct):
    """The jobs of one class and queue at a limit or, with neither, its callers of `acquire`."""

    queue: str | None
    name: str | None
    waiters: int
    cost: float
    is_shelved: bool
    elsewhere: float


class Backlog(msgspec.Struct):
    """What waits at a limit or, if that has very many lines, in some of them.

    `coming_room` says in how many seconds each amount will leave the limit's window.
    """

    classes: list[Waiters] = []
    coming_room: list[tuple[float, int]] = []


@dataclass(frozen=True)
class Demand:
    """So many `waiters`, with this `cost` in all. Their other rate limits need `elsewhere` seconds to pass them."""

    waiters: float
    cost: float
    elsewhere: float
    is_shelved: bool

    @property
    def each_costs(self) -> float:
        return self.cost / max(self.waiters, 1)


@dataclass(frozen=True)
class Forecast:
    """How a limit will serve its backlog. `run_times` has the usual seconds of the classes that have lately run."""

    limit: Limit
    backlog: Backlog
    fleet: Fleet
    run_times: Mapping[str, float]

    def clears(self) -> Estimate | None:
        """When the last waiter will start, or None if there is none."""
        classes = self.backlog.classes
        if not classes:
            return Estimate(0, "the last are starting") if self.limit.waiters else None
        for each in classes:
            if each.queue and each.name and (obstacle := self.fleet.obstacle(each.queue, each.name)):
                return Estimate(None, obstacle)
        cost = self.limit.waiters * sum(each.cost for each in classes) / sum(each.waiters for each in classes)
        elsewhere = max(each.elsewhere for each in classes)
        return self.serves(Demand(self.limit.waiters, cost, elsewhere, any(each.is_shelved for each in classes)))

    def serves(self, demand: Demand) -> Estimate:
        """When the last of these waiters will start."""
        here = self._serves_here(demand)
        if here.seconds is not None and demand.elsewhere > here.seconds:
            return Estimate(demand.elsewhere, "at the rate of another limit on the way, which is slower")
        return here

    def _serves_here(self, demand: Demand) -> Estimate:
        limit, opens_in = self.limit, self.limit.opens_in or 0
        if limit.is_closed and limit.state != "paused":
            return Estimate(None, "it depends on whether the calls that are let through succeed")
        if demand.is_shelved and not limit.is_full:
            return Estimate(None, "the limit has room, and the workers have no free slot")
        if limit.capacity is None or limit.is_throttle or not demand.cost:
            return Estimate(opens_in, "when the pause ends" if opens_in else "the limit has room")
        if limit.window is None:
            return self._through_slots(demand, limit.capacity)
        if limit.rate is not None:
            seconds = opens_in + (demand.cost - demand.each_costs) * limit.window / limit.rate
            return Estimate(seconds, "at the rate that the limit has learned, which may change")
        seconds = self._through_window(demand, limit.capacity, limit.window)
        return Estimate(max(seconds, opens_in), "at the limit's rate")

    def _through_window(self, demand: Demand, capacity: int, window: float) -> float:
        """Room comes as the starts in the window leave it, and that pattern then repeats in every window."""
        per_window = max(capacity // demand.each_costs, 1) * demand.each_costs
        whole_windows = ceil(round(demand.cost / per_window, 6)) - 1
        missing = demand.cost - whole_windows * per_window - (capacity - self.limit.used)
        for seconds, amount in [(0, 0), *self.backlog.coming_room]:
            missing -= amount
            if missing < 0.001:
                return whole_windows * window + seconds
        return (whole_windows + 1) * window

    def _through_slots(self, demand: Demand, capacity: int) -> Estimate:
        """Slots come free as jobs end, apart from those of holders whose end cannot be foreseen."""
        holders = self.limit.holders
        if holders and all(holder.worker is None for holder in holders) and self.limit.is_full:
            who = "a suspended job" if any(holder.job for holder in holders) else "a caller of acquire()"
            return Estimate(None, f"it is held by {who}")
        jobs = [each for each in self.backlog.classes if each.name is not None]
        if unknown := [each.name for each in jobs if each.name not in self.run_times]:
            return Estimate(None, f"no {unknown[0]} has completed lately, to show how long one takes")
        if not (cost := sum(each.cost for each in jobs)):
            return Estimate(None, "it depends on how long the callers of acquire() take")
        usual = sum(each.cost * self.run_times[each.name or ""] for each in jobs) / cost
        stuck = [holder for holder in holders if self._is_stuck(holder, usual)]
        at_once = (capacity - sum(holder.slots for holder in stuck)) // demand.each_costs
        if at_once < 1 and stuck:
            return Estimate(None, f"job {stuck[0].job} has held it for far longer than is usual")
        first_free = min((self._time_left(holder, usual) for holder in holders if holder not in stuck), default=0)
        basis = "if jobs take as long as they lately have" + (f", and job {stuck[0].job} stays stuck" if stuck else "")
        return Estimate(first_free + (demand.waiters - 1) * usual / max(at_once, 1), basis)

    def _is_stuck(self, holder: Holder, usual: float) -> bool:
        return (holder.running_for or 0) > max(STUCK_FACTOR * self.run_times.get(holder.name or "", usual), STUCK_AFTER)

    def _time_left(self, holder: Holder, usual: float) -> float:
        return max(self.run_times.get(holder.name or "", usual) - (holder.running_for or 0), 0)
