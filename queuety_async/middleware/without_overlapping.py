from __future__ import annotations

from time import monotonic

from ..core.checks import Duration, key_of, seconds_of
from ..core.errors import Defer, LockExpired, Skip
from ..core.gates import Gate, Holder, Slot, Wait
from ..core.job import Job
from ..limits.guard import Guard, Scope


class WithoutOverlapping(Guard):
    """Run one job at a time per key, under a lock row that expires after `release_after` seconds.

    If the lock is held the job is skipped or, with `wait`, takes its turn. A holder that is still running
    at expiry is cancelled with `LockExpired`. `key` defaults to the job's name.
    """

    def __init__(self, key: str | None = None, release_after: Duration = 300, *, wait: bool = False) -> None:
        self.key = None if key is None else key_of("key", key)
        self.release_after = seconds_of("release_after", release_after)
        self.wait = self.waits = wait

    def gate(self, job: Job | None) -> Gate:
        # Keys that jobs wait for come again and again. The others are mostly one job's own.
        make = Gate.cached if self.wait else Gate
        return make("WithoutOverlapping", self.key_for(job), limit=1, expires=self.release_after)

    def refusal(self, slot: Slot, holder: Holder) -> Exception:
        # A job is only ever skipped for a holder that is known to be running, and a half-done one never.
        if slot.taken and not self.wait and holder.may_be_skipped:
            return Skip(f"locked by another job: {slot.gate}")
        return Wait(slot.gate)

    def admitted(self, slot: Slot, holder: Holder) -> Scope:
        # The lock's time has run since it was granted, which is long ago if the worker was frozen.
        held_for = monotonic() - slot.asked_at
        if held_for > max(self.release_after, 1):
            raise Defer(0, "its lock expired before it could start")
        return holder.time_limit(max(self.release_after - held_for, 0.001), self._error)

    def _error(self) -> LockExpired:
        return LockExpired(f"the job was still running when its lock expired, after {self.release_after:g} s")
