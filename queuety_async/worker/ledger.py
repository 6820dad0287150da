"""Writes outcomes, progress and gate visits, in batches, and keeps them until the database has them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from ..core.service import Alarm, Backoff
from ..postgres.batching import Batcher
from ..postgres.connection import Connection
from .desk import Desk
from .outcome import FINAL, Outcome
from .session import Session

if TYPE_CHECKING:
    from .run import Run

log = logging.getLogger("queuety_async.jobs")

MAX_BATCH_BYTES = 16_000_000

Entry = tuple["Run", Outcome, str | None]


class Ledger:
    def __init__(self, link: Connection, session: Session) -> None:
        self._link = link
        self._session = session
        self._backoff = Backoff("recording outcomes")
        self._epoch = 0
        self._finished: list[Entry] = []
        self._requeued: list[Entry] = []
        self._progress: dict[Run, object] = {}
        self._sweep = False
        self.unrecorded: set[Run] = set()
        """Every run from its claim until its outcome is committed."""
        self.on_recorded: Callable[[], None] = lambda: None
        self.batcher = Batcher(self._flush)
        self.desk = Desk(self.batcher.wake)
        self._sweep_alarm = Alarm(self._sweep_now)
        self._progress_alarm = Alarm(self.batcher.wake)

    def record(self, run: Run, outcome: Outcome, error: str | None) -> None:
        (self._finished if outcome.kind in FINAL else self._requeued).append((run, outcome, error))
        if run.woken_by is not None or outcome.gate is not None:
            self.desk.note_departure(run, outcome.gate)
        self.batcher.wake()

    def note_progress(self, run: Run, report: object) -> None:
        self._progress[run] = report
        self._progress_alarm.set(0.1)

    def sweep_in(self, delay: float | None) -> None:
        """Visit the gates that are due by then, to wake their waiters."""
        if delay is not None:
            self._sweep_alarm.set(delay)

    def _sweep_now(self) -> None:
        self._sweep = True
        self.batcher.wake()

    async def _flush(self) -> None:
        finished, requeued, progress, sweep = (
            self._take_finished(),
            self._requeued,
            self._progress,
            self._sweep,
        )
        self._requeued, self._progress, self._sweep = [], {}, False
        visits = self.desk.collect()
        if not (finished or requeued or progress or visits or sweep):
            return
        reports = _json([(run.id, run.claim, report) for run, report in progress.items()])
        outcomes = (
            *_columns(finished, [o.kind for _, o, _ in finished], [o.result for _, o, _ in finished]),
            *_columns(requeued, [o.delay for _, o, _ in requeued], [o.gate and o.gate.id for _, o, _ in requeued]),
        )
        while True:
            try:
                ((known, recorded, answers, wake_in),) = await self._link.fetch(
                    "sync", self._session.id, self._epoch, reports, _json(visits), sweep, *outcomes
                )
                break
            except Exception as error:
                # Outcomes are fenced and held slots are a level, so both can be sent again. If the batch did
                # commit, its starts and exceptions count twice, which can only make a limit stricter.
                self._epoch += 1
                self.desk.turn_away(visits)
                await self._backoff.failed(error)
        self._backoff.succeeded()
        if not known:
            self.desk.turn_away(visits)
        elif self.desk.answer(answers):
            await asyncio.sleep(0)  # The refused join the line before a later job's request goes out.
        self.sweep_in(wake_in)
        runs = [run for run, _, _ in finished + requeued]
        self.unrecorded.difference_update(runs)
        self.on_recorded()
        if recorded is not None:
            _log_refused(runs, set(recorded))

    def _take_finished(self) -> list[Entry]:
        finished, size = self._finished, 0
        self._finished = []
        for n, (_, outcome, _) in enumerate(finished):
            if outcome.result is not None and (size := size + len(outcome.result)) > MAX_BATCH_BYTES:
                self._finished = finished[n:]
                self.batcher.wake()
                return finished[:n]
        return finished

    async def stop(self) -> None:
        self._sweep_alarm.clear()
        self._progress_alarm.clear()
        await self.batcher.stop()


def _columns(entries: list[Entry], third: list[Any], fourth: list[Any]) -> tuple[list[Any] | None, ...]:
    if not entries:
        return (None,) * 6
    ids, claims = [run.id for run, _, _ in entries], [run.claim for run, _, _ in entries]
    optional = fourth, [outcome.reason for _, outcome, _ in entries], [error for _, _, error in entries]
    return ids, claims, third, *(column if column.count(None) < len(column) else None for column in optional)


def _json(items: list[Any]) -> str | None:
    return msgspec.json.encode(items).decode() if items else None


def _log_refused(runs: list[Run], recorded: set[int]) -> None:
    for run in runs:
        if run.id not in recorded and not run.completing:
            log.warning("the outcome of %s was not recorded: the job has moved on without this run", run)
