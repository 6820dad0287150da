"""One run of one job: what `current_job()` returns."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, cast

import msgspec

from ..blocking.calls import Call
from ..blocking.views import ThreadView
from ..client.client import Client
from ..core.checks import Duration, printable, seconds_of
from ..core.context import App, JobContext, refuse_on_loop, running_loop
from ..core.errors import Cancel, Defer, JobTimeout, Return, Skip, Superseded, is_failure
from ..core.gates import FREE, Gate, Slot
from ..core.job import Job, Middleware, registry, result_type
from ..core.payload import encode_value
from ..limits import handovers
from ..limits.limiter import Limiter
from ..limits.owner import Owner
from ..postgres import callers
from .checkpoints import Checkpoints
from .locks import AdvisoryLocks
from .session import Session
from .thread_pool import ThreadPool
from .threads import outlast
from .time_limit import TimeLimit
from .wire import NO_DETAILS, Claimed, Head, read_details

EXPIRED = "it expired before it could start"
OVERRIDE_PAUSE = 60


@dataclass(frozen=True, slots=True)
class Services:
    """What a run needs of its worker."""

    app: App
    client: Client
    session: Session
    limiter: Limiter
    locks: AdvisoryLocks
    note_progress: Callable[[Run, object], None]
    threads: ThreadPool
    checkpoints: Checkpoints


class Suspend(Defer):
    """A run is interrupted with this so that its job waits, at `gate` or else until one of its steps may go on."""

    def __init__(self, reason: str, gate: Gate | None = None) -> None:
        super().__init__(0, reason)
        self.gate = gate


class Run(Owner):
    """Implements `JobContext`, where its public methods are described."""

    __slots__ = (  # noqa: RUF023
        "id", "claim", "name", "queue", "tenant", "payload", "attempt", "max_attempts", "waited", "is_ordered",
        "services", "claimed_at", "details", "job", "layers", "result", "locks", "asked_for_lock", "time_limits",
        "journal", "task", "deadline", "is_interruptible", "interruptions", "claimed_from", "__dict__", "__weakref__",
    )  # fmt: skip

    claimed_from: frozenset[Head]
    """Where its claim began in the lanes."""

    # Most runs never set these, so they cost nothing until then.
    stopped_by: str | None = None
    completing = False
    """Whether the handler has called `complete`."""
    threads: set[object] | None = None
    kept_locks: frozenset[int] = frozenset()
    """The ids of the gates that the job itself holds, since it was suspended while it held them."""
    steps_with_locks = 0
    """How many of its steps hold locks of their own just now."""
    is_being_buried = False
    has_reports = False
    """Whether it has reported progress, or a step's slots, which its outcome must not overtake."""
    failure_callbacks: tuple[Callable[[BaseException], Awaitable[object]], ...] = ()
    interrupted_at: float | None = None

    def __init__(self, job: Claimed, services: Services, claimed_at: float) -> None:
        (
            self.id,
            self.claim,
            self.name,
            self.queue,
            priority,
            self.tenant,
            self.payload,
            self.attempt,
            self.max_attempts,
            self.waited,
            self.is_ordered,
            details,
        ) = job
        Owner.__init__(self, services.limiter, priority)
        self.services = services
        self.claimed_at = claimed_at
        self.details = NO_DETAILS if details is None else read_details(details)
        self.job: Job | None = None
        self.layers: Sequence[Middleware] = ()
        self.result: Any = None
        self.locks: tuple[Slot, ...] = ()
        self.asked_for_lock = False
        self.time_limits: tuple[TimeLimit, ...] = ()
        self.journal: Any = None
        """The steps package keeps its record of this run here."""
        # The executor sets these. While the run is interruptible, an interruption cancels its task.
        self.task: asyncio.Task[None] | None = None
        self.deadline = math.inf
        self.is_interruptible = False
        self.interruptions: tuple[Exception, ...] = ()
        if details is not None and self.details.kept_locks:
            self._take_over_kept_locks()

    def _take_over_kept_locks(self) -> None:
        """Its layers find these slots at hand, and so do not ask for them."""
        for id, kind, key in self.details.kept_locks:
            gate = Gate(kind, key, limit=1)
            gate.id = id  # The key is stored as it is shown, which may be shortened.
            self.slots += (Slot(gate, FREE, asked_at=self.claimed_at),)
            self.kept_locks |= {id}
        self._layer_slots = self.slots

    def __str__(self) -> str:
        return f"{self.name} #{self.id} (attempt {self.attempt})"

    @property
    def handover_class(self) -> str | None:
        return self.name if self.deadline - self.claimed_at > 100 * handovers.PATIENCE else None

    @property
    def app(self) -> App:
        return self.services.app

    @property
    def may_be_skipped(self) -> bool:
        return not (self.details.losses or self.details.has_steps or self.journal)

    @property
    def losses(self) -> int:
        return self.details.losses

    @property
    def deferrals(self) -> int:
        return self.details.deferrals

    @property
    def excused_failures(self) -> int:
        return self.details.excused

    @property
    def trace(self) -> str | None:
        return self.details.trace

    @property
    def retry_time_left(self) -> float:
        """Seconds until its `retry_for` ends."""
        return math.inf if self.details.retry_in is None else self.claimed_at + self.details.retry_in - monotonic()

    @property
    def has_expired(self) -> bool:
        return self.details.expires_in is not None and self.claimed_at + self.details.expires_in <= monotonic()

    @property
    def holds_lock(self) -> bool:
        """The turn of an order key counts, since it too passes on if the worker is given up for dead."""
        return self.is_ordered or self.steps_with_locks > 0 or super().holds_lock

    @property
    def layer_locks(self) -> set[int]:
        return super().layer_locks | {lock.gate.id for lock in self.locks if lock}

    @property
    def timeout_error(self) -> Exception | None:
        for limit in self.time_limits:
            if limit.expired():
                return limit.error()
        return self.interruptions[0] if self.interruptions and isinstance(self.interruptions[0], JobTimeout) else None

    def refresh_attempts(self) -> None:
        """Follow the database, which gives a job fresh attempts as one of its steps finishes."""
        self.attempt = 1
        if (details := self.details).retry_for is not None or details.losses or details.deferrals:
            retry_in = details.retry_for and monotonic() - self.claimed_at + details.retry_for
            self.details = msgspec.structs.replace(
                details, losses=0, deferrals=0, excused=0, deferred=False, retry_in=retry_in
            )

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        for name, value in ("done", done), ("total", 0 if total is None else total):
            if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
                raise TypeError(f"{name} must be a finite number, not {value!r}")
        report = {
            "done": float(done),
            "total": None if total is None else float(total),
            "message": None if message is None else printable(str(message)),
        }
        self.services.note_progress(self, report)

    async def complete(self, connection: Any, result: Any = None) -> None:
        if self.interruptions and isinstance(self.interruptions[0], Suspend):
            raise Superseded(f"{self} has been suspended, so its transaction must not commit")
        text = None if result is None else encode_value(result, result_type(registry[self.name]))
        self.completing = True
        client, locks = self.services.client, [slot.gate.id for slot in self.held_locks()]
        arguments = self.id, self.claim, text, self.services.session.id, locks
        completed, transaction = await callers.fetch_row(
            connection, client.db.sql["complete"], *arguments, needs_transaction=True
        )
        client.announcer.follow(transaction)
        if not completed:
            raise Superseded(f"{self} no longer owns its job, so its transaction must not commit")

    def complete_sync(self, connection: Any, result: Any = None) -> None:
        refuse_on_loop("complete_sync()", "await current_job().complete(…)")
        callers.check_blocking(connection)
        Call(self.services.threads.loop, partial(self.complete, connection, result)).wait()

    def check_cancelled(self) -> None:
        if self.interruptions or self.is_over or self.timeout_error:
            raise asyncio.CancelledError

    def for_this_thread(self) -> JobContext:
        pool = self.services.threads
        # In a forked child, the loop would never answer.
        is_direct = running_loop() is pool.loop or os.getpid() != pool.pid
        return self if is_direct else cast(JobContext, ThreadView(self, pool.loop))

    def time_limit(self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False) -> TimeLimit:
        return TimeLimit(self, seconds_of("seconds", seconds), error, extend)

    def on_failure(self, callback: Callable[[BaseException], Awaitable[object]]) -> None:
        self.failure_callbacks += (callback,)

    async def reconsider(self, error: BaseException) -> BaseException:
        """What the run ends with, once those who asked to hear of a failure have."""
        if is_failure(error) and not isinstance(error, Cancel):
            for callback in self.failure_callbacks:
                try:
                    await callback(error)
                except Exception as replacement:
                    return replacement
        return error

    def try_lock(self, gate: Gate) -> asyncio.Future[Slot]:
        if gate.id in self.kept_locks:
            future: asyncio.Future[Slot] = asyncio.Future()
            future.set_result(Slot(gate, FREE))
            return future
        return self.services.locks.take(self, gate)

    def cost_is_over_override(self, message: str) -> Exception:
        return Defer(OVERRIDE_PAUSE, message)

    def held_locks(self) -> list[Slot]:
        return [slot for slot in self.slots + self.locks if slot and slot.gate.is_lock]

    def release_all(self) -> None:
        super().release_all()
        for lock in self.locks:
            lock.release()

    async def call_handler(self, job: Job) -> Any:
        if self.slots or self.locks or self.prepaid or self.is_ordered:
            if not self.services.session.is_freshly_trusted or (self.prepaid and self.prepaid.not_before):
                await self.confirm_grants()
            if self.details.expires_in is not None and self.has_expired:
                raise Skip(EXPIRED)
        if self.layers:
            self.start()
        else:
            self.started = True
        try:
            self.result = result = await (self.services.threads.call(job.handle) if job.__blocking__ else job.handle())
        finally:
            # What excludes other jobs must last for as long as any of this job's code runs.
            if self.threads is not None and (self.is_ordered or self.held_locks()):
                await outlast(self.threads)
        return result

    async def confirm_grants(self) -> None:
        """After a freeze or a lost connection, what was granted may have gone to others. A heartbeat will tell."""
        await self.wait_until_allowed()
        session = self.services.session
        while not session.is_freshly_trusted:
            if not session.is_trusted:
                raise Return("its worker may have been given up for dead, and its limits and locks with it")
            await asyncio.sleep(0.02)

    def declared_gates(self) -> list[Gate]:
        """The gates that the job's layers say they use, whether or not it has reached them."""
        try:
            gates = [gate(self.job) for layer in self.layers if (gate := getattr(layer, "gate", None))]
        except Exception:  # They only tell lines apart. The layer itself fails the job, if it is reached.
            return []
        return [gate for gate in gates if isinstance(gate, Gate)]

    def interrupt(self, cause: Exception) -> None:
        """Cancel the run, once for each kind of cause so that its clean-up may await. The first cause counts."""
        if not self.is_over and not any(type(earlier) is type(cause) for earlier in self.interruptions):
            self.interruptions += (cause,)
            self.interrupted_at = self.interrupted_at or monotonic()
            if self.is_interruptible and self.task is not None:
                self.task.cancel()
