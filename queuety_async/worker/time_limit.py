"""`TimeLimit`: what `current_job().time_limit()` returns."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from types import TracebackType
from typing import Protocol

from ..core.logs import get_logger

log = get_logger("queuety_async.jobs")

ARM_WITHIN = 3.0  # The executor looks at every limit each second.


class Limited(Protocol):
    deadline: float
    time_limits: tuple[TimeLimit, ...]


class TimeLimit:
    """`asyncio.timeout`, with an error of its own that is raised even if the cancellation was swallowed."""

    __slots__ = ("_ends_at", "_extend", "_run", "_seconds", "_timeout", "error")

    def __init__(self, run: Limited, seconds: float, error: Callable[[], Exception], extend: bool) -> None:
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
