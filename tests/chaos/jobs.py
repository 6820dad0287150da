"""The module that the workers load. A job's payload says which middleware it has and how it behaves."""

import asyncio
import signal
import time
from dataclasses import dataclass

from queuety_async import DatabaseError, Defer, Job, LimitTimeout, LockExpired, Queuety, Skip, acquire, current_job
from queuety_async.middleware import (
    BuryOn,
    ConcurrencyLimited,
    RateLimited,
    ThrottlesExceptions,
    Timeout,
    UniqueJob,
    WithoutOverlapping,
)

from . import steps  # noqa: F401 (the workers run its jobs too)
from .record import note

app = Queuety()
app.observers.append(lambda run, outcome, _: isinstance(run.job, Work) and note("outcome", run, outcome.kind))

BUSY_FOR = 4


@app.worker_lifespan
async def busy_on_request(_app):
    """After SIGUSR1, each turn of the event loop takes 0.6 s for a while, as when many jobs compute."""
    loop = asyncio.get_running_loop()

    def compute(until):
        if time.monotonic() < until:
            time.sleep(0.6)
            loop.call_soon(compute, until)

    loop.add_signal_handler(signal.SIGUSR1, lambda: compute(time.monotonic() + BUSY_FOR))
    yield


class Passing(Exception):
    pass


class Fatal(Exception):
    pass


@dataclass(frozen=True)
class Guard:
    kind: str
    key: str = ""
    limit: int = 1
    seconds: float = 3600
    wait: bool = True

    def layer(self):
        match self.kind:
            case "rate":
                return RateLimited(self.limit, self.seconds, self.key)
            case "concurrency":
                return ConcurrencyLimited(self.limit, self.key)
            case "unique":
                return UniqueJob(self.key, wait=self.wait)
            case "overlap":
                return WithoutOverlapping(self.key, self.seconds, wait=self.wait)
            case "throttle":
                return ThrottlesExceptions(self.limit, self.seconds / 60, self.key)
            case "timeout":
                return Timeout(self.seconds)
            case "bury":
                return BuryOn(Fatal)


class Work(Job, max_attempts=10, backoff=0.05):
    n: int
    guards: tuple[Guard, ...] = ()
    seconds: float = 0
    first: str = ""  # what it does the first time: "fail", "hang" or "defer"
    ending: str = "completed"
    is_caller: bool = False  # whether its handler passes its guards with acquire(), and not as middleware
    padding: str = ""

    @property
    def may_be_skipped(self):
        """Whether it gives way at a lock that another job may hold."""
        return any(not guard.wait and guard.key != f"own {self.n}" for guard in self.guards)

    def middleware(self):
        return [] if self.is_caller else [guard.layer() for guard in self.guards]

    async def handle(self):
        if not self.is_caller:
            return await self._work()
        # On its first claim it is impatient, so that callers are also cancelled in the middle of a hand-over.
        timeout = 0.02 if current_job().claim == 1 else None
        try:
            async with acquire(*(guard.layer() for guard in self.guards), timeout=timeout):
                return await self._work()
        except (DatabaseError, LimitTimeout, LockExpired):
            raise Defer(0.1) from None

    async def _work(self):
        run = current_job()
        note("start", run, time.time())
        try:
            if self.seconds:
                await asyncio.sleep(self.seconds)
            if self.first == "defer" and run.claim == 1:
                raise Defer(0.05)
            if self.first == "fail" and run.attempt == 1:
                raise Passing
            if self.first == "hang" and run.attempt == 1:
                await asyncio.Future()
            if self.ending != "completed":
                raise Skip if self.ending == "skipped" else Fatal
            return run.claim
        finally:
            note("end", run, time.time())


class Slow(Work):
    """Long enough to be running when a fault strikes, and to be running again when its first worker wakes."""


class Overrunning(Work, max_attempts=25):
    """On a loaded machine, merely asking for its lock may use up its short timeout."""


class Sprinter(Work):
    """Locks are only handed over within a class of short jobs, and only a success with no result is plain."""

    async def handle(self):
        await self._work()


class Doomed(Work, max_attempts=2):
    pass
