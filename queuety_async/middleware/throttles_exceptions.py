from __future__ import annotations

from datetime import timedelta

from ..core.checks import exception_types, key_of, seconds_of, whole_number
from ..core.errors import failures_in
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job
from ..limits.guard import Guard


class Throttled(Wait, RuntimeError):
    """A `ThrottlesExceptions` job arrived after too many exceptions."""


class ThrottlesExceptions(Guard):
    """After `max_attempts` exceptions, hold jobs back until `decay_minutes` pass without a new one.

    Then at most `max_attempts` jobs are let in until one succeeds. Only exceptions of the types in `on` count.
    `key` defaults to the job's name. With `spend_attempt`, a refusal is a failed attempt instead of a wait.
    """

    def __init__(
        self,
        max_attempts: int = 10,
        decay_minutes: float | timedelta = 10,
        key: str | None = None,
        *,
        on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        spend_attempt: bool = False,
    ) -> None:
        self.max_attempts = whole_number("max_attempts", max_attempts)
        self.decay = seconds_of("decay_minutes", decay_minutes) * (1 if isinstance(decay_minutes, timedelta) else 60)
        self.key = None if key is None else key_of("key", key)
        self.on = (BaseException,) if on is BaseException else exception_types("on", on)
        self.spend_attempt = spend_attempt
        self.waits = not spend_attempt

    def gate(self, job: Job | None) -> Gate:
        return Gate.cached("ThrottlesExceptions", self.key_for(job), limit=self.max_attempts, decay=self.decay)

    def refusal(self, slot: Slot, holder: Holder) -> Exception:
        return Throttled(slot.gate, spend_attempt=self.spend_attempt)

    def ended(self, slot: Slot, holder: Holder, error: BaseException | None) -> None:
        # From inside, a timeout further out looks like any other cancellation.
        error = holder.timeout_error or error
        if error is None:
            slot.release(success=holder.started)
        else:
            slot.release(count=bool(failures_in(error, self.on)))
