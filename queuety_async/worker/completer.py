"""Keeps outcomes and progress until the database has them, and keeps one bad outcome from holding up the rest."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection
from itertools import islice, takewhile
from time import monotonic
from typing import TypeVar

import msgspec

from ..core.logs import get_logger
from ..core.service import Alarm
from ..limits.lines import Line
from ..limits.wire import Parking, to_json
from ..postgres.arrays import array_text
from .lanes import Key
from .outcome import COMPLETED, FINAL, Outcome
from .run import Run
from .wire import FinishedRuns, RequeuedRuns, WorkArguments

log = get_logger("queuety_async.jobs")

T = TypeVar("T")

MAX_BATCH = 2000
MAX_BATCH_BYTES = 8_000_000
LONGEST_PAUSE = 5.0
PROGRESS_EVERY = 0.1
CHECK_LOCKS_EVERY = 0.25
LOCK_TIMEOUT = "55P03"
# These classes of SQLSTATE say that PostgreSQL will never take the data, as opposed to not now.
_REFUSED_DATA = ("22", "23", "54", "P0")


class Entry(msgspec.Struct, eq=False):
    """An outcome that is to be written. `error` is its error as that is stored."""

    run: Run
    outcome: Outcome
    error: str | None = None
    line: Line | None = None
    failures: int = 0
    retry_at: float = 0
    may_be_recorded: bool = False


class Completer:
    """After a statement fails, batches are halved until the outcome at fault is alone. That one is then set aside,
    and tried by itself from time to time. An outcome whose row someone has locked waits until the row is free."""

    def __init__(self, send_soon: Callable[[], None]) -> None:
        self._send_soon = send_soon
        self._alarm = Alarm(send_soon)
        self._entries: deque[Entry] = deque()
        self._set_aside: list[Entry] = []
        self._locked: list[Entry] = []
        self._check_locks_at = math.inf
        self._retry_at = 0.0  # Until then, no outcome that was set aside is tried.
        self._retry_began = 0.0
        self._progress: dict[Run, object] = {}
        self._batch_size = MAX_BATCH
        self.unrecorded: set[Run] = set()
        """Every run from its claim until its outcome is committed."""

    @property
    def backlog(self) -> int:
        """How many outcomes are waiting to be written. Each keeps a slot from being filled."""
        return len(self._entries) + max(len(self._set_aside) + len(self._locked) - 10, 0)

    @property
    def has_jobs_to_return(self) -> bool:
        """Whether any is waiting its turn to be put back. One that is set aside or locked does not count."""
        return any(entry.outcome.kind == "returned" for entry in self._entries)

    def add(self, entry: Entry) -> None:
        if not self._entries:
            self._send_soon()
        self._entries.append(entry)

    def note_progress(self, run: Run, report: object) -> None:
        self._progress[run], run.has_reports = report, True
        self._alarm.set(PROGRESS_EVERY)

    def take_batch(self, arguments: WorkArguments) -> list[Entry]:
        """Fill in the outcomes and the progress to write next. `succeeded` or `failed` must follow."""
        batch = self._take_set_aside()
        if not batch:
            batch = self._take_entries()
            if self._progress:
                reports = [{"id": run.id, "claim": run.claim, "progress": it} for run, it in self._progress.items()]
                arguments.progress, self._progress = to_json(reports), {}
        if finished := [entry for entry in batch if entry.outcome.kind in FINAL]:
            arguments.finished = _finished_runs(finished)
        if len(finished) < len(batch):
            arguments.requeued = _requeued_runs([entry for entry in batch if entry.outcome.kind not in FINAL])
        return batch

    def take_plain_successes(self, arguments: WorkArguments, least: int) -> list[Entry]:
        """The same for at least this many outcomes that need not commit with anything else, or else for none."""
        batch = list(takewhile(_is_plain_success, islice(self._entries, self._batch_size)))
        if len(batch) < least:
            return []
        for _ in batch:
            self._entries.popleft()
        arguments.finished = FinishedRuns(*_ids_and_claims(batch))
        return batch

    def succeeded(self, batch: list[Entry], refused: Collection[int] | None) -> None:
        self._batch_size = min(self._batch_size + (self._batch_size + 1) // 2, MAX_BATCH)
        self.unrecorded.difference_update([entry.run for entry in batch])
        for entry in batch if refused else ():
            if entry.run.id in (refused or ()) and not (entry.run.completing or entry.may_be_recorded):
                log.warning("the outcome of %s was not recorded: the job has moved on without this run", entry.run)

    def failed(self, batch: list[Entry], error: Exception) -> None:
        is_unsure, sqlstate = getattr(error, "may_have_committed", True), getattr(error, "sqlstate", None)
        was_sent = is_unsure or sqlstate is not None
        for entry in batch if is_unsure else ():
            entry.may_be_recorded = True
        if sqlstate == LOCK_TIMEOUT:
            self._check_locks_at = 0
        if was_sent and len(batch) == 1:
            self._put_aside(batch[0], error)
            return
        self._entries.extendleft(reversed(batch))
        if was_sent and batch:
            self._batch_size = len(batch) // 2

    def ids_to_check_for_locks(self) -> list[int]:
        """The jobs whose rows may be locked, if it is time to ask. `note_locked` takes the answer."""
        if self._check_locks_at == math.inf:
            return []
        if (delay := self._check_locks_at - monotonic()) > 0:
            self._alarm.set(delay)
            return []
        return [entry.run.id for entry in (*self._locked, *self._entries, *self._set_aside)]

    def note_locked(self, ids: Collection[int]) -> None:
        entries, set_aside = [*self._locked, *self._entries], self._set_aside
        self._locked = [entry for entry in entries + set_aside if entry.run.id in ids]
        self._entries = deque(entry for entry in entries if entry.run.id not in ids)
        self._set_aside = [entry for entry in set_aside if entry.run.id not in ids]
        for entry in self._locked:
            entry.failures = 0
        self._check_locks_at = monotonic() + CHECK_LOCKS_EVERY if self._locked else math.inf
        self._alarm.set(CHECK_LOCKS_EVERY)

    def stop(self) -> None:
        self._alarm.clear()

    def _take_entries(self) -> list[Entry]:
        entries, size = self._entries, 0
        batch: list[Entry] = []
        while entries and len(batch) < self._batch_size and size < MAX_BATCH_BYTES:
            batch.append(entry := entries.popleft())
            if entry.outcome is not COMPLETED:
                size += len(entry.outcome.result or "") + len(entry.error or "")
        if entries:
            self._send_soon()
        return batch

    def _take_set_aside(self) -> list[Entry]:
        if not self._set_aside:
            return []
        entry = min(self._set_aside, key=lambda entry: entry.retry_at)
        if (delay := max(entry.retry_at, self._retry_at) - monotonic()) > 0:
            self._alarm.set(delay)
            return []
        self._retry_began = monotonic()
        self._set_aside.remove(entry)
        self._send_soon()
        return [entry]

    def _put_aside(self, entry: Entry, error: Exception) -> None:
        if entry.failures:
            # However many are set aside, trying them takes a fifth of the time at most.
            self._retry_at = monotonic() + min(4 * (monotonic() - self._retry_began), LONGEST_PAUSE)
        entry.failures += 1
        entry.retry_at = monotonic() + min(0.02 * 4 ** min(entry.failures - 1, 10), LONGEST_PAUSE)
        self._set_aside.append(entry)
        if entry.failures == 2 and (getattr(error, "sqlstate", None) or "").startswith(_REFUSED_DATA):
            entry.outcome, entry.error = entry.outcome.without_data(str(error)), None
            log.error("the outcome of %s was refused, and is written without its details: %s", entry.run, error)
        elif entry.failures == 5:
            log.error("the outcome of %s cannot be written, and will be tried until it can: %s", entry.run, error)


def parkings_of(batch: list[Entry]) -> list[Parking]:
    """The lines that these jobs join, each with the first of them."""
    firsts: dict[int, tuple[Run, Line]] = {}
    for entry in batch:
        if (line := entry.line) is not None and (line.id not in firsts or entry.run.id < firsts[line.id][0].id):
            firsts[line.id] = entry.run, line
    parkings = []
    for run, line in firsts.values():
        parkings.append(parking := line.parking(run.priority, run.tenant))
        parking.queue, parking.name, parking.first_job = run.queue, run.name, run.id
    return parkings


def successor_lanes_of(batch: list[Entry]) -> set[Key]:
    """The lanes of the `in_order` jobs that these outcomes end. The next job of a key is usually in the same one."""
    ended = [entry.run for entry in batch if entry.run.is_ordered and entry.outcome.kind in FINAL]
    return {(run.queue, run.priority, run.tenant) for run in ended}


def _is_plain_success(entry: Entry) -> bool:
    return entry.outcome is COMPLETED and not (entry.run.slots or entry.run.prepaid or entry.run.has_reports)


def _ids_and_claims(entries: list[Entry]) -> tuple[str, str]:
    return array_text([entry.run.id for entry in entries]), array_text([entry.run.claim for entry in entries])


def _finished_runs(entries: list[Entry]) -> FinishedRuns:
    ids, claims = _ids_and_claims(entries)
    outcomes = [entry.outcome for entry in entries]
    if all(outcome is COMPLETED for outcome in outcomes):
        return FinishedRuns(ids, claims)
    return FinishedRuns(
        ids,
        claims,
        statuses=[outcome.kind for outcome in outcomes],
        results=_sparse([outcome.result for outcome in outcomes]),
        reasons=_sparse([outcome.reason for outcome in outcomes]),
        errors=_sparse([entry.error for entry in entries]),
    )


def _requeued_runs(entries: list[Entry]) -> RequeuedRuns:
    lines = [entry.line for entry in entries]
    costs = [line.costs if line else None for line in lines]
    return RequeuedRuns(
        *_ids_and_claims(entries),
        kinds=[_stored_kind(entry) for entry in entries],
        delays=_sparse([entry.outcome.delay for entry in entries]),
        reasons=_sparse([entry.outcome.reason for entry in entries]),
        errors=_sparse([entry.error for entry in entries]),
        lines=array_text([line.id if line else None for line in lines]) if any(lines) else None,
        stacks=array_text([line.stack if line else None for line in lines]) if any(lines) else None,
        costs=_sparse([array_text(each) if each else None for each in costs]),
    )


def _stored_kind(entry: Entry) -> str:
    if entry.outcome.is_suspension:
        return "suspended"
    if entry.outcome.is_excused:
        return "excused"
    # A wait that begins after the handler has, as for a 429, counts as a deferral.
    return "deferred" if entry.line and entry.run.started else entry.outcome.kind


def _sparse(column: list[T | None]) -> list[T | None] | None:
    return column if column.count(None) < len(column) else None
