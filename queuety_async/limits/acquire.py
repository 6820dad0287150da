"""`acquire`: the guards around a block of code, anywhere that an app is open."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from types import TracebackType
from typing import Protocol, Self, cast

import anyio

from ..core.checks import Duration, priority_of, seconds_of
from ..core.context import current_app, running_job
from ..core.errors import ConfigurationError, Defer, LimitTimeout, LockExpired
from ..core.gates import FREE, Gate, Slot, Wait
from . import nesting
from .callers import CLOSED, Callers
from .guard import Guard, Passage
from .lines import Line, needs_of
from .owner import Owner

# Callers outside any job take their turns at a gate as one tenant. No job can have this one, which is not printable.
CALLERS = "\x01callers"
# However short its timeout, a caller gives the database this many seconds to answer, so that it gets what is free.
LEAST_PATIENCE = 2.0

_FOR_EVER = nullcontext()


class Acquisition(AbstractAsyncContextManager["Permit", None], AbstractContextManager["Permit", None], Protocol):
    """What `acquire` returns. Enter it with `async with`, or with a plain `with` in a thread that has no loop."""


def acquire(*guards: Guard, timeout: Duration | None = None, priority: int = 0) -> Acquisition:
    """Guard a block with limits, locks, throttles and breakers, whose state it shares with jobs.

    It waits in place for its turn at all of them, and raises `LimitTimeout` after `timeout` seconds.
    It raises `DatabaseError` if the database cannot be asked, and `ConfigurationError` for a guard with no key
    or if no app is open. A block that holds a lock is cancelled with `LockExpired` if it can no longer keep that.
    """
    permit: Acquisition = current_app().acquire(*guards, timeout=timeout, priority=priority)
    return permit


def check_guards(guards: Sequence[Guard]) -> None:
    """Raises `TypeError`, or `ConfigurationError` for a guard that has no key."""
    if not guards:
        raise TypeError("acquire needs at least one guard, such as RateLimited(10, 1, key='api')")
    for guard in guards:
        if not isinstance(guard, Guard):
            raise TypeError(f"acquire takes limits, locks, throttles and breakers, each as one argument, not {guard!r}")
        if guard.key is None:
            guard.gate(None)


class Permit(Owner):
    """What `acquire` yields. Use its `settle` to replace an estimated cost."""

    waits_in_place = True

    # Most permits never set these, so they cost nothing until then.
    task: object = None
    _may_defer = True
    _passage: Passage | None = None
    _doubt: asyncio.Timeout | None = None
    _borrowed: tuple[anyio.CapacityLimiter, ...] = ()

    def __init__(self, callers: Callers, guards: Sequence[Guard], timeout: Duration | None, priority: int) -> None:
        check_guards(guards)
        super().__init__(callers.limiter, priority_of(priority))
        self._guards = guards
        self._callers = callers
        self._timeout = None if timeout is None else seconds_of("timeout", timeout, allow_zero=True)
        job = running_job.get()
        # A task may outlive the job that started it.
        self._job = None if job is None or cast(Owner, job).is_over else job

    def is_within(self, run: object) -> bool:
        """Whether its block is in the handler of this run."""
        return self._job is run

    @property
    def can_retry(self) -> bool:
        return self._job is not None and self._may_defer

    @property
    def excused_failures(self) -> int:
        return 0 if self._job is None else self._job.excused_failures

    @property
    def timeout_error(self) -> Exception | None:
        return None if self._job is None else self._job.timeout_error

    def __enter__(self) -> Self:
        """A thread with no loop is given another object, which can block."""
        raise RuntimeError("`with acquire(…)` would block the running event loop: write `async with acquire(…)`")

    def __exit__(self, *_: object) -> None:
        pass

    async def __aenter__(self) -> Self:
        if self.task is not None:
            raise RuntimeError("this permit has been used: call acquire() for each block")
        self.task = asyncio.current_task()
        deadline = None if self._timeout is None else asyncio.get_running_loop().time() + self._timeout
        try:
            if self._job is not None:
                await self._borrow_from(cast(Owner, self._job), deadline)
            await self._pass_guards(deadline)
        except BaseException:
            self._end()
            raise
        for slot in self.slots:
            # Rate limits alone, which are the common case, hold nothing once the block has begun.
            if slot.gate.window is None or slot.gate.limit is None:
                nesting.note_block(self.task, self)
                if self.holds_lock:
                    self._doubt = await asyncio.timeout(None).__aenter__()
                    self._callers.lock_holders.add(self)
                break
        self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.leave(error)

    async def leave(self, error: BaseException | None, *, may_defer: bool = True) -> Defer | None:
        """End the block, which raised `error`. Returns the deferral, if a guard took that as a reason to try later.

        In a job, and if it `may_defer`, it raises the deferral instead. Others are left with their error.
        """
        self._may_defer = may_defer
        kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
        try:
            try:
                if self._doubt is not None:
                    await self._end_doubt(self._doubt, error)
            finally:
                if self._passage is not None:
                    await self._passage.__aexit__(kind, error, traceback)
        except Defer as deferral:
            if error is None or self.can_retry:
                raise
            return deferral
        finally:
            self._end()
        return None

    def stop(self) -> None:
        """Cancel the block, once."""
        if self._doubt is not None and self._doubt.when() is None:
            self._doubt.reschedule(0)

    async def _end_doubt(self, doubt: asyncio.Timeout, error: BaseException | None) -> None:
        self._callers.lock_holders.discard(self)
        try:
            await doubt.__aexit__(None if error is None else type(error), error, None)
        except TimeoutError:
            cause = "its app was closed" if self._callers.is_closed else "this process lost touch with the database"
            raise LockExpired(f"the block could not keep its lock, since {cause}") from error

    def _end(self) -> None:
        self.is_over = True
        self._passage = None  # It refers back to this permit, which only the cycle collector could then free.
        self.release_all()
        for slot in self._borrowed:
            slot.release_on_behalf_of(self.task)

    async def _borrow_from(self, job: Owner, deadline: float | None) -> None:
        for gate in self._drop_guards(nesting.locks_of(job)):
            slot = nesting.slot_to_borrow(job, gate, self.task)
            try:
                slot.acquire_on_behalf_of_nowait(self.task)
            except anyio.WouldBlock:
                async with self._until(deadline, gate):
                    await slot.acquire_on_behalf_of(self.task)
            self._borrowed += (slot,)

    def _drop_guards(self, gate_ids: set[int]) -> list[Gate]:
        """Do without the guards of these gates. Returns the gates that were dropped, in order of id."""
        if not gate_ids:
            return []
        gates = [guard.gate(None) for guard in self._guards]
        self._guards = [guard for guard, gate in zip(self._guards, gates, strict=True) if gate.id not in gate_ids]
        return sorted({gate.id: gate for gate in gates if gate.id in gate_ids}.values(), key=lambda g: g.id)

    async def _pass_guards(self, deadline: float | None) -> None:
        if self.limiter.advances.by_gate:
            await asyncio.sleep(0)  # A loop of callers that advances serve at once would let nothing else run.
        while self._guards:
            if self._callers.is_closed:
                raise ConfigurationError(CLOSED)
            passage, refused_at = Passage(self._guards, self, None), None
            try:
                await (passage.__aenter__() if deadline is None else self._enter_by(deadline, passage))
            except Wait as wait:
                refused_at = wait.gate
            except Defer:
                pass  # A lock had expired before it could be used.
            else:
                if self._callers.is_trusted:
                    self._passage = passage
                    return
                await passage.__aexit__(Defer, Defer(), None)
            if refused_at and not self._drop_guards(nesting.trials_around(self, cast("Owner | None", self._job))):
                await self._wait_for(refused_at, deadline)
            self.start_callbacks = self.needs = ()

    async def _enter_by(self, deadline: float, passage: Passage) -> None:
        async with self._until(max(deadline, asyncio.get_running_loop().time() + LEAST_PATIENCE), "the database"):
            await passage.__aenter__()

    async def _wait_for(self, gate: Gate, deadline: float | None) -> None:
        line = Line.of(secrets.randbits(63), 0, gate, needs_of(self, gate))
        self.release_all()
        if deadline is not None and deadline <= asyncio.get_running_loop().time():
            raise self._timed_out(gate)
        nesting.check_own_locks(self, self.task, line.needs)
        tenant, job = (CALLERS, None) if self._job is None else (self._job.tenant, self._job.id)
        async with self._until(deadline, gate):
            self.prepaid = await self._callers.wait_in_line(line.parking(self.priority, tenant), job)

    def _until(self, deadline: float | None, awaited: object) -> AbstractAsyncContextManager[None]:
        if deadline is None:
            return _FOR_EVER
        return _time_limit(asyncio.timeout_at(deadline), partial(self._timed_out, awaited))

    def _timed_out(self, awaited: object) -> LimitTimeout:
        return LimitTimeout(f"its timeout of {self._timeout:g} s ran out as it waited for {awaited}")

    def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AbstractAsyncContextManager[None]:
        return _time_limit(asyncio.timeout(seconds_of("seconds", seconds)), error)

    def on_failure(self, callback: Callable[[BaseException], Awaitable[object]]) -> None:
        if self._job is not None:
            self._job.on_failure(callback)

    async def try_lock(self, gate: Gate) -> Slot:
        """A caller cannot keep an advisory lock through a pooler. While it holds the gate, no job is granted one."""
        return Slot(gate, FREE) if await self._callers.is_advisory_lock_free(gate) else Slot(gate, taken=True)

    def cost_is_over_override(self, message: str) -> Exception:
        return ValueError(message) if self._job is None else cast(Owner, self._job).cost_is_over_override(message)


@asynccontextmanager
async def _time_limit(timeout: asyncio.Timeout, error: Callable[[], Exception]) -> AsyncIterator[None]:
    try:
        async with timeout:
            yield
    except TimeoutError as raised:
        if timeout.expired():
            raise error() from raised
        raise
