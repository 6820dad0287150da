"""Speaks for a worker whose event loop is blocked, so that its jobs are not taken while they still run."""

from __future__ import annotations

import asyncio
import logging
import threading
from contextlib import suppress
from time import monotonic

from ..core.errors import DatabaseError
from ..postgres.database import Database
from .executor import Executor
from .session import BEAT_EVERY, SILENCE, TRUST_AFTER_BEAT

log = logging.getLogger("queuety_async")

# With the time since the last heartbeat, this is well within the 3 s after which an expired lock is taken over.
LOOK_EVERY, BLOCKED_AFTER = 0.25, 0.8


class Watchdog:
    """It stops once the blocking job is past its deadline: the worker then counts as frozen."""

    def __init__(self, db: Database, executor: Executor) -> None:
        self._db = db
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self._answered = threading.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="queuety-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._answered.set()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._stopped.wait(LOOK_EVERY):
                self._answered.clear()
                self._loop.call_soon_threadsafe(self._answered.set)
                # Two waits, since one would also run out if the whole process had been stopped.
                if not any(self._answered.wait(BLOCKED_AFTER / 2) for _ in range(2)) and self._loop.is_running():
                    asyncio.run(self._vouch())

    async def _vouch(self) -> None:
        executor, session = self._executor, self._executor.session
        task = asyncio.current_task(self._loop)
        run = next((run for run, its_task in executor.running.copy().items() if its_task is task), None)
        log.warning("%s is blocking the event loop, so no job can go on or be stopped", run or "something")
        until = max(monotonic() + SILENCE, run.deadline if run else monotonic() + executor.job_timeout)
        link = self._db.connection()
        try:
            while (sent_at := monotonic()) < until and not self._stopped.is_set():
                with suppress(DatabaseError):
                    if await link.fetch("vouch", session.id) and session.is_connected:
                        session.trusted_until = sent_at + TRUST_AFTER_BEAT
                if self._answered.wait(BEAT_EVERY):
                    break
        finally:
            link.close()
        self._answered.wait()
