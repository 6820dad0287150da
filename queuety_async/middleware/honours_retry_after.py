from __future__ import annotations

from ..core.checks import Duration, key_of, seconds_of
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job
from ..limits.guard import Guard
from .slow_down import slow_down_in

FIRST_PAUSE = 0.5


class HonoursRetryAfter(Guard):
    """On a 429, a 503 with Retry-After or `SlowDown`, hold every user of the key for as long as it asks.

    If it names no time, the pause doubles from half a second until a call succeeds. No pause is longer than
    `max_wait` seconds. The job waits too, and spends no attempt. `key` defaults to the job's name.
    """

    def __init__(self, key: str | None = None, max_wait: Duration = 3600) -> None:
        self.key = None if key is None else key_of("key", key)
        self.max_wait = seconds_of("max_wait", max_wait)

    def gate(self, job: Job | None) -> Gate:
        return Gate.cached("HonoursRetryAfter", self.key_for(job))

    def ended(self, slot: Slot, holder: Holder, error: BaseException | None) -> None:
        if error is None:
            slot.release(success=holder.started)
        elif request := slow_down_in(error):
            if not request.retry_after:
                holder.back_off(slot.gate, FIRST_PAUSE, self.max_wait)
            else:
                holder.close(slot.gate, min(request.retry_after, self.max_wait))
            raise Wait(slot.gate) from error
