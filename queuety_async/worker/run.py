"""One run of one job: what `current_job()` returns."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ..core.checks import Duration, printable, seconds_of
from ..core.errors import JobTimeout, Superseded
from ..core.gates import Gate, Slot
from ..core.job import Job, Middleware
from ..core.payload import encode_value
from ..postgres import callers
from .outcome import Return
from .session import GRACE, TRUST_AFTER_BEAT

if TYPE_CHECKING:
    import asyncpg

    from ..app import Queuety
    from .executor import Executor

log = logging.getLogger("queuety_async.jobs")

FRESH_TRUST = TRUST_AFTER_BEAT - GRACE + 0.1
ARM_WITHIN = 3.0  # The executor looks at every limit each second.


class Run:
    """Implements `JobContext`, where its public methods are described."""

    # Most runs never set these, so they cost nothing until then.
    job: Job | None = None
    layers: Sequence[Middleware] = ()
    result: Any = None
    started = False
    stopped_by: str | None = None
    stoppable = False
    completing = False
    came_to_gate = False
    asked_for_lock = False
    interruptions: tuple[Exception, ...] = ()
    overdue_since: float | None = None
    slots: tuple[Slot, ...] = ()
    locks: tuple[Slot, ...] = ()
    time_limits: tuple[TimeLimit, ...] = ()
    start_callbacks: tuple[Callable[[], object], ...] = ()

    id: int
    name: str
    queue: str
    priority: int
    payload: str
    attempt: int
    max_attempts: int
    claim: int
    losses: int
    woken_by: int | None
    trace: str | None
    waited: float

    def __init__(self, row: asyncpg.Record, executor: Executor, deadline: float) -> None:
        (
            self.id,
            self.name,
            self.queue,
            self.priority,
            self.payload,
            self.attempt,
            self.max_attempts,
            self.claim,
            self.losses,
            self.woken_by,
            self.trace,
            self.waited,
        ) = row
        self.executor = executor
        self.deadline = deadline

    def __str__(self) -> str:
        return f"{self.name} #{self.id} (attempt {self.attempt})"

    @property
    def app(self) -> Queuety:
        return self.executor.app

    @property
    def timeout_error(self) -> Exception | None:
        for limit in self.time_limits:
            if limit.expired():
                return limit.error()
        return next((cause for cause in self.interruptions[:1] if isinstance(cause, JobTimeout)), None)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        for name, value in ("done", done), ("total", 0 if total is None else total):
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise TypeError(f"{name} must be a finite number, not {value!r}")
        report = {
            "done": float(done),
            "total": None if total is None else float(total),
            "message": None if message is None else printable(str(message)),
        }
        self.executor.ledger.note_progress(self, report)

    async def complete(self, connection: Any, result: Any = None) -> None:
        text = None if result is None else encode_value(result)
        self.completing = True
        query = self.app.db.sql["complete"]
        (moved,) = await callers.fetch_row(connection, query, self.id, self.claim, text, needs_transaction=True)
        if not moved:
            raise Superseded(f"{self} no longer owns its job, so its transaction must not commit")

    def time_limit(self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False) -> TimeLimit:
        return TimeLimit(self, seconds_of("seconds", seconds), error, extend)

    def on_start(self, callback: Callable[[], object]) -> None:
        self.start_callbacks += (callback,)

    def take(self, gate: Gate) -> asyncio.Future[Slot]:
        return self.executor.ledger.desk.take(self, gate)

    def try_lock(self, gate: Gate) -> asyncio.Future[Slot]:
        return self.executor.locks.take(self, gate)

    def close(self, gate: Gate, seconds: Duration) -> None:
        self.executor.ledger.desk.close(gate, seconds_of("seconds", seconds, allow_zero=True))

    async def call_handler(self, job: Job) -> Any:
        # After a freeze or a lost connection, what was granted may have gone to others. A heartbeat will tell.
        session = self.executor.session
        while (self.slots or self.locks) and session.trusted_until - monotonic() < FRESH_TRUST:
            if not session.is_trusted:
                raise Return("its worker may have been given up for dead, and its limits and locks with it")
            await asyncio.sleep(0.02)
        self.started = True
        callbacks, self.start_callbacks = self.start_callbacks, ()
        for callback in callbacks:
            callback()
        self.result = result = await job.handle()
        return result

    def gates(self) -> list[Gate]:
        """The gates that the job's layers say they use, whether or not it has reached them."""
        try:
            gates = [gate(self.job) for layer in self.layers if (gate := getattr(layer, "gate", None))]
        except Exception:  # They are only a hint. The layer itself fails the job, if it is reached.
            return []
        return [gate for gate in gates if isinstance(gate, Gate)]

    def interrupt(self, cause: Exception) -> None:
        """Cancel the run, once for each kind of cause so that its clean-up may await. The first cause counts."""
        task = self.executor.running.get(self)
        if task is not None and not any(type(earlier) is type(cause) for earlier in self.interruptions):
            self.interruptions += (cause,)
            self.overdue_since = self.overdue_since or monotonic()
            if self.stoppable:
                task.cancel()


class TimeLimit:
    """`asyncio.timeout`, with an error of its own that is raised even if the cancellation was swallowed."""

    __slots__ = ("_ends_at", "_extend", "_run", "_seconds", "_timeout", "error")

    def __init__(self, run: Run, seconds: float, error: Callable[[], Exception], extend: bool) -> None:
        self._run = run
        self._seconds = seconds
        self._extend = extend
        self.error = error

    def expired(self) -> bool:
        return self._timeout.expired()

    @property
    def overdue_for(self) -> float:
        return monotonic() - self._ends_at

    def arm_if_near(self) -> None:
        """A timer is the dearest part of a limit, and most limits are never approached."""
        if self._timeout.when() is None and (left := -self.overdue_for) < ARM_WITHIN:
            self._timeout.reschedule(asyncio.get_running_loop().time() + left)

    async def __aenter__(self) -> None:
        run = self._run
        self._ends_at = monotonic() + self._seconds
        if self._extend and self._ends_at > run.deadline - 0.05:
            run.deadline += self._seconds
        self._timeout = asyncio.timeout(self._seconds if self._seconds < ARM_WITHIN else None)
        await self._timeout.__aenter__()
        run.time_limits += (self,)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run = self._run
        limits = run.time_limits
        run.time_limits = limits[:-1] if limits[-1] is self else tuple(x for x in limits if x is not self)
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            raise self.error() from error
        expired = self._timeout.expired()
        if (overdue := self.overdue_for) > 0.1 or (expired and error is None):
            how = "ignored its cancellation" if expired else "blocked the event loop"
            log.warning("%s %s, and overran its limit of %g s by %.2f s", run, how, self._seconds, overdue)
        if expired and not isinstance(error, asyncio.CancelledError):
            raise self.error() from error
