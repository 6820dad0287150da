"""Passes a lock straight from one short job to the next on the same worker, while the database sees it as held.

A job that needs a lock which its own worker holds would be parked and claimed again, which costs far more than a short
job does. So it waits here instead. Only a lock that was granted with no line at its gate is passed on, and only for a
moment, so a waiter elsewhere is kept no longer than one slow holder would keep it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import monotonic

from ..core.gates import Slot
from ..core.service import Alarm
from .accounts import Accounts
from .requests import Request

# These are all seconds. A lock goes back to the database when it was granted TERM ago. A job waits here if those ahead
# of it should take less than SHORT_WAIT, and asks the database after all if it has waited for PATIENCE.
TERM = 0.1
SHORT_WAIT = 0.05
PATIENCE = 0.25
# Until one of a class of jobs has held a lock, it is taken to hold it for this long.
FIRST_GUESS = 0.00004


class HeldLock:
    """A lock that this worker holds or is asking for. It is the keeper of its holder's slot."""

    __slots__ = ("_handovers", "gate", "handover_class", "priority", "taken_at", "waiters")

    def __init__(self, handovers: Handovers, request: Request) -> None:
        self._handovers = handovers
        self.gate = request.needs[0][0]
        self.priority = request.priority
        self.handover_class = request.handover_class
        self.taken_at: float | None = None
        self.waiters: deque[Request] | None = None

    def suits(self, request: Request) -> bool:
        """Whether the lock was asked for on the terms that this request has."""
        gate = request.needs[0][0]
        return (gate.limit, gate.expires, request.priority) == (self.gate.limit, self.gate.expires, self.priority)

    def release(self, slot: Slot, count: int, success: bool) -> None:
        self._handovers.release(self, slot, count, success)


class Handovers:
    def __init__(self, accounts: Accounts, ask: Callable[[Request], None]) -> None:
        self._accounts = accounts
        self._ask = ask
        self._alarm = Alarm(self._end_overdue)
        self._locks: dict[int, HeldLock] = {}
        self._hold_times: dict[str | None, float] = {}

    def wait_or_ask(self, request: Request) -> None:
        """Take a request that needs all of one lock, and nothing else."""
        gate = request.needs[0][0]
        lock = self._locks.get(gate.id)
        if lock is None:
            request.keeper = self._locks[gate.id] = HeldLock(self, request)
        elif lock.suits(request) and self._is_short(len(lock.waiters or ()) + 1, request.handover_class):
            request.waiting_since = request.waiting_since or monotonic()
            if not lock.waiters:
                lock.waiters = deque()
                self._alarm.set(PATIENCE / 2)
            lock.waiters.append(request)
            return
        else:
            self.end(gate.id)  # It is going to join a line, so those who came before it go first.
        self._ask(request)

    def note_taken(self, request: Request) -> None:
        """A hold is timed from when its job goes on, so that the time in the event loop's queue is not counted."""
        if isinstance(request.keeper, HeldLock):
            request.keeper.taken_at = monotonic()

    def release(self, lock: HeldLock, slot: Slot, count: int, success: bool) -> None:
        now, waiters = monotonic(), lock.waiters
        if lock.taken_at is not None:
            self._note_hold(lock.handover_class, now - lock.taken_at)
            lock.taken_at = None
        while waiters and waiters[0].future.done():
            waiters.popleft().refuse()
        # The next holder's time runs from the first grant, so it may only lose a sliver of `expires`.
        is_fresh = waiters and now - slot.asked_at < min(TERM, (lock.gate.expires or TERM * 100) / 100)
        is_unchanged = slot.cost == lock.gate.limit and not (count or success)
        if waiters and is_fresh and is_unchanged and self._is_short(len(waiters), lock.handover_class):
            successor = waiters.popleft()
            successor.keeper, lock.handover_class = lock, successor.handover_class
            successor.grant(slot.asked_at)
            return
        self._accounts.release(slot, count, success)
        if self._locks.get(slot.gate.id) is lock:
            del self._locks[slot.gate.id]
        lock.waiters = None
        for request in waiters or ():
            self.wait_or_ask(request)

    def end(self, gate_id: int) -> None:
        """Pass this lock on no more. Those who wait for it ask the database."""
        if (lock := self._locks.pop(gate_id, None)) is not None:
            waiters, lock.waiters = lock.waiters, None
            for request in waiters or ():
                self._ask(request)

    def end_all(self) -> None:
        for gate_id in list(self._locks):
            self.end(gate_id)

    def _is_short(self, jobs_ahead: int, handover_class: str | None) -> bool:
        return jobs_ahead * self._hold_times.get(handover_class, FIRST_GUESS) <= SHORT_WAIT

    def _note_hold(self, handover_class: str | None, seconds: float) -> None:
        """It keeps a moving average, which one pause of the whole process can no more than double."""
        usual = self._hold_times.get(handover_class, FIRST_GUESS)
        self._hold_times[handover_class] = usual + (min(seconds, 9 * usual) - usual) / 8

    def _end_overdue(self) -> None:
        now = monotonic()
        for lock in [lock for lock in self._locks.values() if lock.waiters]:
            if lock.waiters and now - (lock.waiters[0].waiting_since or now) < PATIENCE:
                self._alarm.set(PATIENCE / 4)
                continue
            if lock.taken_at is not None and now - lock.taken_at > SHORT_WAIT:
                self._hold_times[lock.handover_class] = now - lock.taken_at
            self.end(lock.gate.id)
