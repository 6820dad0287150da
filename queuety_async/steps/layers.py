"""Runs a step inside middleware of its own."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any, cast
from weakref import WeakKeyDictionary

from ..core.checks import Duration
from ..core.context import JobContext, running_job
from ..core.errors import DatabaseError, Return, deciding
from ..core.gates import Gate, Slot, Wait
from ..core.job import Job, Middleware
from ..limits.callers import Callers
from ..limits.guard import Guard
from ..limits.lines import Line, needs_of
from ..limits.owner import Owner
from ..limits.requests import Need
from ..middleware.pipeline import Pipeline
from ..worker.run import Run, Suspend
from ..worker.threads import outlast
from .locks import callers_of
from .suspension import Blocked

_NO_RESULT = object()
_turns: WeakKeyDictionary[Run, asyncio.Lock] = WeakKeyDictionary()


class StepOwner(Owner):
    """What `current_job()` returns within a step's layers. Its slots and its start are its own, not the run's."""

    task: object = None
    locks: tuple[Slot, ...] = ()

    def __init__(self, run: Run, call: Callable[[], Awaitable[Any]]) -> None:
        self._run = run
        self._call = call
        self._result: Any = _NO_RESULT
        self._error: BaseException | None = None
        self._callers: Callers | None = None  # Once it has waited in place, these grant its room, and not the worker.
        super().__init__(run.limiter, run.priority)
        self.prepaid = run.prepaid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    @property
    def threads(self) -> set[object] | None:
        return self._run.threads

    @threads.setter
    def threads(self, threads: set[object] | None) -> None:
        self._run.threads = threads

    @property
    def asked_for_lock(self) -> bool:
        return self._run.asked_for_lock

    @asked_for_lock.setter
    def asked_for_lock(self, has_asked: bool) -> None:
        self._run.asked_for_lock = has_asked

    @property
    def losses(self) -> int:
        return self._run.losses

    @property
    def excused_failures(self) -> int:
        return self._run.excused_failures

    @property
    def timeout_error(self) -> Exception | None:
        return self._run.timeout_error

    @property
    def layer_locks(self) -> set[int]:
        return super().layer_locks | self._run.layer_locks

    def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AbstractAsyncContextManager[None]:
        return self._run.time_limit(seconds, error, extend=extend)

    def on_failure(self, callback: Callable[[BaseException], Awaitable[object]]) -> None:
        self._run.on_failure(callback)

    def for_this_thread(self) -> JobContext:
        return Run.for_this_thread(cast(Run, self))

    def try_lock(self, gate: Gate) -> Awaitable[Slot]:
        if gate.id in self._run.layer_locks:
            return self._run.try_lock(gate)
        return self._run.services.locks.take(self, gate)

    def cost_is_over_override(self, message: str) -> Exception:
        return self._run.cost_is_over_override(message)

    def settle(self, key: str, cost: float) -> None:
        is_the_jobs = all(s.gate.key != key for s in self.slots) and any(s.gate.key == key for s in self._run.slots)
        Owner.settle(self._run if is_the_jobs else self, key, cost)

    def release_all(self) -> None:
        # What is left of the run's prepaid room may be for another step.
        if self.prepaid is self._run.prepaid:
            self.prepaid = None
        super().release_all()
        for lock in self.locks:
            lock.release()

    def stop(self) -> None:
        self._run.interrupt(Return("its worker lost touch with the database, and with it a step's lock"))

    async def wait_in_place(self, gate: Gate, needs: list[Need], seconds: float | None) -> bool:
        """Wait in a line of its own, as a caller of `acquire` does. Returns whether it was granted its room."""
        if seconds is not None and seconds <= 0:
            return False
        run, callers = self._run, callers_of(self._run)
        parking = Line.of(secrets.randbits(63), 0, gate, needs).parking(run.priority, run.tenant)
        try:
            async with asyncio.timeout(seconds):
                self.prepaid = await callers.wait_in_line(parking, run.id)
        except (TimeoutError, DatabaseError):
            return False
        self.limiter, self._callers = callers.limiter, callers
        return True

    async def pass_layers(self, layers: Sequence[Middleware], job: Job) -> Any:
        token = running_job.set(cast(JobContext, self))
        try:
            await Pipeline(layers, self._call_function, self).run(job)
        finally:
            running_job.reset(token)
            self._end()
        if self._result is _NO_RESULT:
            raise self._error or RuntimeError("a step's middleware returned before its function had")
        return self._result

    def _end(self) -> None:
        self.is_over = self._run.has_reports = True
        self.release_all()
        if self._callers is not None:
            self._callers.lock_holders.discard(self)
        elif self.redeemed:
            self._run.redeemed += self.redeemed

    async def _call_function(self, _job: Job) -> Any:
        # The worker stops a run whose locks are in doubt, so the run must know of these.
        holds_lock = self.holds_lock
        self._run.steps_with_locks += holds_lock
        try:
            await self._confirm_grants()
            self.start()
            self._result = await self._call()
        except BaseException as error:
            self._error = error
            if holds_lock and self.threads is not None and isinstance(error, asyncio.CancelledError):
                await outlast(self.threads)
            raise
        finally:
            self._run.steps_with_locks -= holds_lock
        return self._result

    async def _confirm_grants(self) -> None:
        """Whoever granted its slots must still be trusted, and must be able to stop the run if it no longer is."""
        await self.wait_until_allowed()
        if self._callers is None:
            if self.slots:
                await self._run.confirm_grants()
        elif not self._callers.is_trusted:
            raise Return("its worker may have been given up for dead, and its limits and locks with it")
        elif self.holds_lock:
            self._callers.lock_holders.add(self)


async def run_within(
    run: Run, layers: Sequence[Middleware], call: Callable[[], Awaitable[Any]], patience: Callable[[], float]
) -> Any:
    """Return what `call` does. At a limit it waits in place for `patience()` seconds, and then raises `Blocked`."""
    job = cast(Job, run.job)
    if held := run.layer_locks:
        # A step would wait for ever at a lock that its job's middleware holds. So such steps take turns with that.
        own = [layer for layer in layers if not (isinstance(layer, Guard) and layer.gate(job).id in held)]
        if len(own) < len(layers):
            async with _turns.setdefault(run, asyncio.Lock()):
                return await run_within(run, own, call, patience)
    owner, began = StepOwner(run, call), monotonic()
    while True:
        try:
            return await owner.pass_layers(layers, job)
        except Exception as error:
            wait = deciding(error)
            if not isinstance(wait, Wait) or wait.spend_attempt:
                raise
        needs = needs_of(owner, wait.gate)
        if owner.started:
            raise Blocked(wait, needs)
        # Under a rate limit that its job has too, each run would use up the room before it got to this step.
        is_shared = any(gate.window and gate.limit and gate.id == its.id for gate, _ in needs for its, _ in run.needs)
        owner = StepOwner(run, call)
        if not await owner.wait_in_place(wait.gate, needs, None if is_shared else began + patience() - monotonic()):
            raise Blocked(Suspend(str(wait.gate), wait.gate), needs)
