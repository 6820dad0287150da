"""Deadlines that count only the time in which the event loop could have read an answer.

When jobs compute, one turn of the loop may take seconds, and a round trip takes several turns. By the wall clock a
healthy server would then look dead. So time is counted in ticks, and a tick that comes late still counts as one.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

TICK = 0.1


class Deadline:
    """Calls `on_expiry` when the time given to `start` has run out, unless `stop` comes first.

    It can be started again and again. Statements that follow each other closely share one timer.
    """

    def __init__(self, on_expiry: Callable[[], None]) -> None:
        self._on_expiry = on_expiry
        self._seconds_left: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        self._seconds_left = seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def stop(self) -> None:
        self._seconds_left = None

    def _tick(self) -> None:
        self._timer = None
        if self._seconds_left is None:
            return
        if self._seconds_left > 0:
            self.start(self._seconds_left - TICK)
        else:
            self.stop()
            self._on_expiry()


@asynccontextmanager
async def responsive_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, in the time that a `Deadline` counts. Raises `TimeoutError`."""
    async with asyncio.timeout(None) as timeout:
        deadline = Deadline(lambda: timeout.reschedule(0))
        deadline.start(seconds)
        try:
            yield
        finally:
            deadline.stop()
