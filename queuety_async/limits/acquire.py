"""`acquire`: the guards around a block of code, anywhere that an app is open."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import Self, cast

from ..core.checks import Duration, priority_of, seconds_of
from ..core.context import current_app, running_job
from ..core.errors import Defer, LimitTimeout, LockExpired, SlowDown
from ..core.gates import Gate, Slot, Wait
from .callers import Callers
from .guard import Guard, Passage
from .lines import Line, needs_of
from .owner import Owner

# Callers outside any job take their turns at a gate as one tenant. No job can have this one, which is not printable.
CALLERS = "\x01callers"


def acquire(*guards: Guard, timeout: Duration | None = None, priority: int = 0) -> AbstractAsyncContextManager[Permit]:
    """Guard a block with limits, locks, throttles and breakers, whose state it shares with jobs.

    It waits in place for its turn at all of them, and raises `LimitTimeout` after `timeout` seconds.
    It raises `DatabaseError` if the database cannot be asked, and `ConfigurationError` for a guard with no key
    or if no app is open. A block that holds a lock is cancelled with `LockExpired` if it can no longer keep that.
    """
    permit: AbstractAsyncContextManager[Permit] = current_app().acquire(*guards, timeout=timeout, priority=priority)
    return permit


def check_guards(guards: Sequence[Guard]) -> list[Gate]:
    """Return the guards' gates. Raises `TypeError`, or `ConfigurationError` for a guard that has no key."""
    if not guards:
        raise TypeError("acquire needs at least one guard, such as RateLimited(10, 1, key='api')")
    for guard in guards:
        if not isinstance(guard, Guard):
            raise TypeError(f"acquire takes limits, locks, throttles and breakers, each as one argument, not {guard!r}")
    return [guard.gate(None) for guard in guards]


class _Free:
    """Keeps a slot that there is nothing to give back for."""

    def release(self, slot: Slot, count: int, success: bool) -> None:
        pass


class Permit(Owner):
    """What `acquire` yields. Use its `settle` to replace an estimated cost."""

    waits_in_place = True

    def __init__(self, callers: Callers, guards: Sequence[Guard], timeout: Duration | None, priority: int) -> None:
        gates = check_guards(guards)
        self._job = running_job.get()
        if self._job is not None:
            # A job would wait for ever at a lock that its own middleware holds.
            held = cast(Owner, self._job).layer_locks
            guards = [guard for guard, gate in zip(guards, gates, strict=True) if gate.id not in held]
        self._callers = callers
        self._guards = guards
        self._timeout = None if timeout is None else seconds_of("timeout", timeout, allow_zero=True)
        self._passage: Passage | None = None
        self._doubt: asyncio.Timeout | None = None
        self.limiter = callers.limiter
        self.priority = priority_of(priority)

    @property
    def can_retry(self) -> bool:
        return self._job is not None

    @property
    def deferrals(self) -> int:
        return 0 if self._job is None else self._job.deferrals

    async def __aenter__(self) -> Self:
        if self.started or self.is_over:
            raise RuntimeError("this permit has been used: call acquire() for each block")
        try:
            if self._guards:
                await self._pass_guards()
            if self.holds_lock:
                self._doubt = await asyncio.timeout(None).__aenter__()
                self._callers.watch_lock(self, self._doubt)
        except BaseException:
            self._end()
            raise
        self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            try:
                await self._end_doubt(kind, error, traceback)
            finally:
                if self._passage is not None:
                    await self._passage.__aexit__(kind, error, traceback)
        except Defer as deferral:
            # A guard has taken the error as a reason to try later. Only a job can, so others get the error itself.
            if self._job is not None or error is None or isinstance(deferral, SlowDown):
                raise
        finally:
            self._end()

    async def _end_doubt(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._doubt is not None:
            del self._callers.lock_holders[self]
            try:
                await self._doubt.__aexit__(kind, error, traceback)
            except TimeoutError:
                raise LockExpired("this process lost touch with the database, and with it the block's lock") from error

    def _end(self) -> None:
        self.is_over = True
        self.release_all()

    async def _pass_guards(self) -> None:
        """The first request is always heard out, so that even a timeout of 0 gets what is free."""
        loop = asyncio.get_running_loop()
        deadline = None if self._timeout is None else loop.time() + self._timeout
        while True:
            passage = Passage(self._guards, self, None)
            try:
                await passage.__aenter__()
            except Wait as wait:
                await self._wait_for(wait.gate, deadline)
            except Defer:
                continue  # A lock had expired before it could be used.
            else:
                if self._callers.is_trusted:
                    self._passage = passage
                    return
                await passage.__aexit__(Defer, Defer(), None)
            self.start_callbacks = self.needs = ()

    async def _wait_for(self, gate: Gate, deadline: float | None) -> None:
        line = Line.of(secrets.randbits(63), 0, gate, needs_of(self, gate))
        self.release_all()
        tenant = CALLERS if self._job is None else self._job.tenant
        try:
            async with asyncio.timeout_at(deadline):
                self.prepaid = await self._callers.wait_in_line(line.parking(self.priority, tenant))
        except TimeoutError:
            raise LimitTimeout(f"it waited {self._timeout:g} s for {gate}") from None

    @asynccontextmanager
    async def time_limit(
        self, seconds: Duration, error: Callable[[], Exception], *, extend: bool = False
    ) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds_of("seconds", seconds)) as timeout:
                yield
        except TimeoutError as raised:
            if timeout.expired():
                raise error() from raised
            raise

    async def try_lock(self, gate: Gate) -> Slot:
        """A caller cannot keep an advisory lock through a pooler. While it holds the gate, no job is granted one."""
        return Slot(gate, _Free()) if await self._callers.is_advisory_lock_free(gate) else Slot(gate, taken=True)

    def cost_is_over_override(self, message: str) -> Exception:
        return ValueError(message)
