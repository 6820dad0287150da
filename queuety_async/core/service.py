"""The shape of every long-lived service of a worker."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from .errors import DatabaseError
from .logs import get_logger

log = get_logger("queuety_async")


class Backoff:
    """Paces the retries of one activity. It warns once, not on every try, and of an outage only if no other has."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._failures = 0
        self._own_failures = 0  # Those that no outage explains.

    async def failed(self, error: Exception) -> None:
        if isinstance(error, DatabaseError):
            is_news = error.outage.claim_warning() if error.outage else self._own_failures % 120 == 0
            level = logging.WARNING if is_news else logging.DEBUG
            log.log(level, "failed while %s, and will keep trying: %s", self._activity, error)
            self._own_failures += error.outage is None
        else:
            log.critical("unexpected error while %s; trying again", self._activity, exc_info=error)
            self._own_failures += 1
            await asyncio.sleep(1)
        self._failures += 1
        # The cap is low because after a restart of the database, a worker has two seconds to reappear.
        await asyncio.sleep(min(0.02 * 2 ** min(self._failures, 5), 0.5))

    def succeeded(self) -> None:
        if self._own_failures:
            log.info("%s again", self._activity)
        self._failures = self._own_failures = 0


class Service:
    """Calls `step` for as long as the worker lives. It returns the seconds until it is next wanted."""

    def __init__(self, activity: str, step: Callable[[], Awaitable[float]]) -> None:
        self._step = step
        self._backoff = Backoff(activity)
        self._wanted = asyncio.Event()

    def wake(self) -> None:
        """Have the next step begin now."""
        self._wanted.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wanted.clear()
            try:
                delay = await self._step()
            except Exception as error:
                await self._backoff.failed(error)
                continue
            self._backoff.succeeded()
            timer = loop.call_later(delay, self._wanted.set)
            try:
                await self._wanted.wait()
            finally:
                timer.cancel()


class Alarm:
    """Rings once, at the earliest time that it has been set for."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._when = 0.0

    def set(self, delay: float) -> None:
        delay = max(delay, 0.001)
        when = self._loop.time() + delay
        if self._timer is None or when < self._when:
            self.clear()
            self._when = when
            self._timer = self._loop.call_later(delay, self._go_off)

    def clear(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _go_off(self) -> None:
        self._timer = None
        self._ring()
