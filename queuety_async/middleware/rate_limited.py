from __future__ import annotations

from ..core.checks import Duration, cost_of, flag_of, key_of, seconds_of, whole_number
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job
from ..limits.guard import Guard
from .slow_down import slow_down_in


class RateLimitExceeded(Wait):
    """A `RateLimited` job found no free slot."""


class RateLimited(Guard):
    """Start at most `max` handlers in any `window` seconds, across all workers; the rest wait.

    With `cost`, the costs of those that start add up to at most `max`. If `adaptive`, `max` is a ceiling: starts are
    spread over the window, at a rate that falls when the API asks for fewer calls and climbs while calls succeed.
    `key` defaults to the job's name. With `spend_attempt`, a refusal is a failed attempt instead of a wait.
    """

    def __init__(
        self,
        max: int,
        window: Duration,
        key: str | None = None,
        *,
        cost: float = 1,
        adaptive: bool = False,
        spend_attempt: bool = False,
    ) -> None:
        self.max = whole_number("max", max)
        self.window = seconds_of("window", window)
        self.key = None if key is None else key_of("key", key)
        self.cost = cost_of(cost, self.max)
        self.adaptive = adaptive is not False and flag_of("adaptive", adaptive)
        self.spend_attempt = spend_attempt
        self.waits = not spend_attempt

    def gate(self, job: Job | None) -> Gate:
        return Gate.cached("RateLimited", self.key_for(job), limit=self.max, window=self.window, adaptive=self.adaptive)

    def refusal(self, slot: Slot, holder: Holder) -> Exception:
        return RateLimitExceeded(slot.gate, spend_attempt=self.spend_attempt)

    def admitted(self, slot: Slot, holder: Holder) -> None:
        # The window opens when the handler starts, not when the slot was granted, so that no delay between
        # the two can bunch starts together. If it never starts, the slot goes back uncounted.
        holder.on_start(slot.count)

    def ended(self, slot: Slot, holder: Holder, error: BaseException | None) -> None:
        if not (self.adaptive and holder.started):
            return
        if error is None:
            holder.report(slot.gate, success=True, cost=slot.cost)
        elif slow_down_in(error):
            holder.report(slot.gate, success=False, cost=slot.cost)
            raise Wait(slot.gate) from error
