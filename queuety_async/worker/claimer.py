"""Fills free slots with due jobs."""

from __future__ import annotations

import logging
from time import monotonic

from ..core.job import registry
from ..core.service import Alarm, Backoff
from ..postgres.batching import Batcher
from ..postgres.connection import Connection
from .executor import Executor
from .lanes import Head, Lanes, read_heads
from .ledger import Ledger
from .run import Run
from .session import Session

log = logging.getLogger("queuety_async")

MAX_CLAIM = 500
# Claiming faster than limits and locks are answered would only lengthen the line for them,
# and smaller batches of such jobs overlap better with the database's work on the ones before.
MAX_ASKING = 250
MAX_UNRECORDED = 2000
SUSPECT_LOSSES = 2
LOOK_FOR_STRAYS_AFTER = (0, 3, 10, 30, 60, 120, 300, 900)


class Claimer:
    def __init__(
        self, link: Connection, queues: list[str] | None, session: Session, executor: Executor, ledger: Ledger
    ) -> None:
        self._link = link
        self._queues = queues
        self._session = session
        self._executor = executor
        self._ledger = ledger
        self._lanes = Lanes()
        self._limit = MAX_CLAIM
        self._suspects_due = False
        self._suspect: Run | None = None
        self._stray_checks: list[float] = []
        self._backoff = Backoff("claiming jobs")
        self._stopping = False
        self.has_surveyed = False
        """Until then, a job that is announced could be claimed ahead of older ones that were not."""
        self.batcher = Batcher(self._flush)
        self._alarm = Alarm(self.batcher.wake)

    def note(self, head: Head) -> None:
        if self._queues is None or head.queue in self._queues:
            self._lanes.note(head)
            self.batcher.wake()

    async def survey(self, link: Connection) -> float:
        """Look at every lane from its start, in case a notification was missed."""
        began = monotonic()
        ((heads, self._suspects_due, wake_in),) = await link.fetch("survey", list(registry), self._queues)
        for head in read_heads(heads or "[]"):
            self._lanes.note(head)
        self.has_surveyed = True
        self.batcher.wake()
        self._ledger.sweep_in(wake_in)
        # Behind an old snapshot the start of the index is all dead rows, and the survey must not take over.
        return min(max(1, 20 * (monotonic() - began)), 30)

    async def _flush(self) -> None:
        if self._stopping or not self.has_surveyed or not self._session.is_connected:
            return
        try:
            # Here, between claims, the worker knows of every job that it has.
            if self._stray_checks and monotonic() >= self._stray_checks[0]:
                await self._return_strays()
            await self._claim()
        except Exception as error:
            # The claim may have committed, or may yet, or may have been too large to arrive in time.
            self._stray_checks = [monotonic() + delay for delay in LOOK_FOR_STRAYS_AFTER]
            self._limit = max(self._limit // 4, 1)
            await self._backoff.failed(error)
            self.batcher.wake()
        else:
            self._backoff.succeeded()

    async def _return_strays(self) -> None:
        mine = [run.id for run in self._ledger.unrecorded]
        ((returned,),) = await self._link.fetch("return_strays", self._session.id, mine)
        if returned:
            log.warning("returned %d jobs that were claimed, but that no worker was running", returned)
        del self._stray_checks[0]

    async def _claim(self) -> None:
        running, unrecorded = len(self._executor.running), self._ledger.unrecorded
        desk = self._ledger.desk
        wanted = min(self._executor.concurrency - running, self._limit, MAX_ASKING if desk.is_in_use else MAX_CLAIM)
        if wanted <= 0 or len(unrecorded) - running >= MAX_UNRECORDED or desk.asking > MAX_ASKING:
            return
        take_suspect = self._suspects_due and self._suspect not in unrecorded
        heads = self._lanes.take_due()
        if not heads and not take_suspect:
            if (delay := self._lanes.next_due_in()) is not None:
                self._alarm.set(delay)
            return

        columns = list(zip(*heads, strict=True))[:4] or [()] * 4
        try:
            *rows, last = await self._link.fetch(
                "claim", self._session.id, wanted, list(registry), self._queues, take_suspect, *columns
            )
        except BaseException:
            for head in heads:
                self._lanes.note(head)
            raise
        self._limit = min(self._limit * 2, MAX_CLAIM)
        # A head that is due and was not claimed is locked, perhaps for long. Do not spin on it.
        not_before = 0 if len(rows) == wanted else 0.002 if rows else 0.02
        for head in read_heads(last["payload"] or "[]"):
            self._lanes.note(head, not_before)
        self.batcher.wake()

        runs = [] if self._stopping else self._executor.start(rows)
        if runs:
            self._lanes.served(runs[-1].queue)
        if take_suspect:
            self._suspect = next((run for run in runs if run.losses >= SUSPECT_LOSSES), None)
            self._suspects_due = self._suspect is not None

    def stop(self) -> None:
        """What a claim still under way takes is never started, and goes back as the worker leaves."""
        self._stopping = True
        self._alarm.clear()
