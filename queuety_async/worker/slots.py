"""The worker's slots: which runs are under way, and which were claimed a little ahead of a free slot."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Iterable
from time import monotonic
from typing import Protocol

from ..core.errors import Return
from ..core.service import Alarm
from ..limits.limiter import Prepaid
from .run import Run
from .wire import Claimed, Head

# While jobs are so short that the round trip is most of their time, the worker claims as many ahead as it will start
# in AHEAD_FOR seconds. Whatever it has not started after GIVE_BACK_AFTER goes back, for other workers to run.
AHEAD_FOR = 0.02
GIVE_BACK_AFTER = 0.1
MIN_BURST = 32
# A worker with fewer slots than MIN_BURST, as one with only threads has, could never end as many.
SMALL_WORKERS_BURST = 16
MAX_AHEAD = 1000
MAX_AHEAD_BYTES = 4_000_000
NO_SLOT = "its worker had no free slot for it"


class Runner(Protocol):
    concurrency: int

    def new_runs(self, jobs: Iterable[Claimed]) -> list[Run]: ...
    def launch(self, run: Run) -> None: ...
    def park_backlog(self, runs: list[Run]) -> list[Run]: ...
    def give_back(self, run: Run, reason: str) -> None: ...


class Slots:
    runner: Runner

    def __init__(self) -> None:
        self._alarm = Alarm(self._give_back_stale)
        self._suspect: Run | None = None
        self._ahead = 0
        self._ended = 0
        self._seconds = 0.0
        self.running: set[Run] = set()
        self.ready: deque[Run] = deque()
        self.is_closed = False
        self.rewind_to: set[Head] = set()
        """Jobs are on their way back to lanes, after these heads. Any that is claimed meanwhile would overtake them."""

    @property
    def concurrency(self) -> int:
        return self.runner.concurrency

    @property
    def may_run_suspect(self) -> bool:
        return self._suspect is None

    def room(self) -> int:
        """How many more jobs to claim."""
        if self.rewind_to:
            return 0
        return self.runner.concurrency + self._ahead - len(self.running) - len(self.ready)

    def fill(
        self, jobs: Iterable[Claimed], prepaid: dict[int, Prepaid], heads: frozenset[Head], *, was_wanted: int
    ) -> list[Run]:
        """Start claimed jobs, or keep them ready. Those that already hold room at their limits go first."""
        runs = self.runner.new_runs(jobs)
        if was_wanted:
            self._plan_ahead(runs, is_backlog=2 * len(runs) >= was_wanted)
        for run in runs:
            run.claimed_from = heads
        for run in runs if prepaid else ():
            run.prepaid = prepaid.get(run.id)
        self._suspect = self._suspect or next((run for run in runs if run.details.is_suspect), None)
        self.ready.extendleft(reversed([run for run in runs if run.prepaid]) if prepaid else ())
        from_lanes = [run for run in runs if not run.prepaid] if prepaid else runs
        if self.rewind_to:
            self._return_to_lanes(from_lanes)
        else:
            self.ready.extend(from_lanes)
        if self.is_closed:
            self.give_back_ready("its worker shut down")
        if len(self.ready) > MIN_BURST:
            # The next statement is sent first, so that the database works while their tasks are made.
            asyncio.get_running_loop().call_soon(self._start_many)
        else:
            self._start_ready()
        if self.ready:
            self._alarm.set(GIVE_BACK_AFTER)
        return runs

    def free(self, run: Run, seconds: float) -> None:
        """Note that a run is over, having taken this long."""
        self.running.discard(run)
        self._ended += 1
        self._seconds += seconds
        if run is self._suspect:
            self._suspect = None
        if self.ready:
            self._start_ready()

    def give_back_ready(self, reason: str) -> None:
        runs, self.ready = self.ready, deque()
        self._give_back(runs, reason)

    def interrupt_all(self, reason: str, which: Callable[[Run], object] = bool) -> None:
        """Put jobs back, with no attempt spent."""
        self.give_back_ready(reason)
        for run in filter(which, self.running):
            run.interrupt(Return(reason))

    def close(self) -> None:
        """Start nothing more."""
        self.is_closed = True
        self._alarm.clear()
        self.give_back_ready("its worker shut down")

    def _start_many(self) -> None:
        claimed = len(self.ready)
        self.ready = deque(self.runner.park_backlog(list(self.ready)))
        self._ended += claimed - len(self.ready)
        self._start_ready()

    def _start_ready(self) -> None:
        runner, running, ready = self.runner, self.running, self.ready
        while ready and len(running) < runner.concurrency:
            running.add(run := ready.popleft())
            runner.launch(run)

    def _plan_ahead(self, claimed: list[Run], *, is_backlog: bool) -> None:
        burst = MIN_BURST if self.runner.concurrency >= MIN_BURST else SMALL_WORKERS_BURST
        if not is_backlog:
            self._ahead = 0
        elif self._ended >= burst:
            starts = self.runner.concurrency * AHEAD_FOR * self._ended / max(self._seconds, 1e-9)
            fit = MAX_AHEAD_BYTES * len(claimed) / max(sum([len(run.payload) for run in claimed]), 1)
            self._ahead = int(min(starts, fit, 4 * self._ended, MAX_AHEAD))
        elif not self._ahead:
            self._ended, self._seconds = 0, 0.0
        if self._ended >= burst:
            self._ended, self._seconds = 0, 0.0

    def _give_back_stale(self) -> None:
        if self.ready:
            age = monotonic() - min(run.claimed_at for run in self.ready)
            if age >= GIVE_BACK_AFTER:
                runs, self.ready = self.ready, deque()
                self._return_to_lanes(runs)
            else:
                self._alarm.set(GIVE_BACK_AFTER - age)

    def _return_to_lanes(self, runs: Collection[Run]) -> None:
        self.rewind_to.update(*{run.claimed_from for run in runs})
        self._give_back(runs, NO_SLOT)

    def _give_back(self, runs: Iterable[Run], reason: str) -> None:
        self._ahead = 0
        for run in runs:
            self._suspect = None if run is self._suspect else self._suspect
            self.runner.give_back(run, reason)
