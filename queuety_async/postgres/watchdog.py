"""Sends heartbeats from a thread while the event loop is blocked or too slow to, so that nothing is taken away."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

from ..core.errors import QueuetyError
from .database import Database

LOOK_EVERY = 0.25
SLOW_AFTER = 0.05
BLOCKED_AFTER = 0.8
# Heartbeats are sent each second. This is well within the 2 s after which others may act on the lack of one.
OVERDUE_AFTER = 1.25


class Lease(Protocol):
    """What the heartbeats keep alive. The watchdog uses all of this from its own thread."""

    @property
    def id(self) -> int | None: ...

    @property
    def renewed_at(self) -> float:
        """When the event loop last sent a heartbeat that was answered, or the present if none is needed."""

    def extend(self, sent_at: float) -> None:
        """The watchdog's own heartbeat has been answered."""


class Watchdog:
    """`query` is the heartbeat. It takes the lease's id, and returns a row if the lease still stands.

    `on_blocked` is called from the thread when the loop is blocked. It returns the time up to which to stand in for
    the loop, after which the process counts as frozen.
    """

    def __init__(self, db: Database, query: str, lease: Lease, on_blocked: Callable[[], float]) -> None:
        self._db = db
        self._query = query
        self._lease = lease
        self._on_blocked = on_blocked
        self._loop = asyncio.get_running_loop()
        self._pinged_at: float | None = None
        self._looks_unanswered = 0
        self._last_lag = 0.0
        self._give_up_at = float("inf")
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="queuety-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._stopped.wait(LOOK_EVERY):
                if self._is_needed():
                    asyncio.run(self._stand_in())

    def _is_needed(self) -> bool:
        now, pinged_at = monotonic(), self._pinged_at
        if pinged_at is None:
            self._pinged_at, self._looks_unanswered, self._give_up_at = now, 0, float("inf")
            self._loop.call_soon_threadsafe(self._answer, now)
        else:
            # Looks are counted, and not seconds, since those also pass while the whole process is stopped.
            self._looks_unanswered += 1
            if self._looks_unanswered == round(BLOCKED_AFTER / LOOK_EVERY) and self._loop.is_running():
                self._give_up_at = self._on_blocked()
        is_slow = pinged_at is not None or self._last_lag > SLOW_AFTER
        is_overdue = now - self._lease.renewed_at > OVERDUE_AFTER
        return is_slow and is_overdue and now < self._give_up_at and self._loop.is_running()

    def _answer(self, pinged_at: float) -> None:
        self._last_lag, self._pinged_at = monotonic() - pinged_at, None

    async def _stand_in(self) -> None:
        connection = self._db.connection()
        try:
            while True:
                sent_at = monotonic()
                with suppress(QueuetyError):
                    if await connection.fetch(self._query, self._lease.id):
                        self._lease.extend(sent_at)
                if self._stopped.wait(LOOK_EVERY) or not self._is_needed():
                    return
        finally:
            connection.close()
